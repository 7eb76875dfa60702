"""Selects the runtime for inference. Without an NVIDIA GPU, this imports no backend."""

import ctypes
from enum import StrEnum
from functools import cache


class Runtime(StrEnum):
    LITERT = "litert"
    XLA = "xla"
    """Runs on the device that the Keras backend selects."""


def _has_cuda_device() -> bool:
    """Ask the NVIDIA driver, which honours CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return status == 0 and count.value > 0


@cache
def is_gpu_available() -> bool:
    """Return whether Keras can use a GPU. Raises BackendError if it cannot be imported."""
    if not _has_cuda_device():
        return False
    from smogcast.forecasting.backend import is_on_gpu

    return is_on_gpu()


def select_runtime() -> Runtime:
    return Runtime.XLA if is_gpu_available() else Runtime.LITERT


def describe_device() -> str:
    """Return the device and the library that run inference, such as `cpu (litert)`."""
    if select_runtime() is Runtime.LITERT:
        return f"cpu ({Runtime.LITERT})"
    from smogcast.forecasting import backend

    return backend.describe_device()
