"""Runs an exported graph on the calling thread, without holding the GIL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Final

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from smogcast.domain.arrays import FloatArray
from smogcast.forecasting.inference.graph import GraphDefinition, flatten_weights, pad_batch
from smogcast.forecasting.inference.litert.cache import load_export
from smogcast.forecasting.tensors import Arrays

MIN_PADDED_FRACTION: Final = 0.2
"""Fewer rows than this fraction of a batch are faster in the next smaller batch size."""
_DELEGATE_NOTICE: Final = b"INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\n"
_first_allocation: Final = Lock()


@contextmanager
def _filter_delegate_notice() -> Iterator[None]:
    """Drop the line that LiteRT prints once per process, which would break JSON logs."""
    if not _first_allocation.acquire(blocking=False):
        yield
        return
    standard_error, (read_end, write_end) = os.dup(2), os.pipe()
    os.set_blocking(read_end, False)
    os.dup2(write_end, 2)
    try:
        yield
    finally:
        os.dup2(standard_error, 2)
        with os.fdopen(read_end, "rb") as pipe:
            os.write(2, (pipe.read() or b"").replace(_DELEGATE_NOTICE, b""))
        os.close(write_end)
        os.close(standard_error)


class _Session:
    """An interpreter, which one thread at a time may use."""

    def __init__(self, content: bytes) -> None:
        self._interpreter = interpreter = Interpreter(model_content=content, num_threads=1)
        with _filter_delegate_notice():
            interpreter.allocate_tensors()
        self._input_indices = [details["index"] for details in interpreter.get_input_details()]
        self._output_indices = [details["index"] for details in interpreter.get_output_details()]

    def run_batch(self, inputs: list[FloatArray]) -> list[FloatArray]:
        """Return copies of the outputs. `inputs` must have the interpreter's batch size."""
        # These copies hold the GIL. NumPy's would release it, and each cost a thread switch.
        for index, array in zip(self._input_indices, inputs, strict=True):
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()
        return [*map(self._interpreter.get_tensor, self._output_indices)]


class LitertRunner:
    """A `GraphRunner`. Construction raises BackendError, or CorruptStateError for `weights`."""

    def __init__(self, definition: GraphDefinition, weights: Arrays) -> None:
        self._export = export = load_export(definition)
        flat_weights = flatten_weights(weights, export.weight_shapes, definition.name)
        self._models = {
            size: template.link_weights(flat_weights) for size, template in export.templates.items()
        }
        self._idle_sessions: dict[int, list[_Session]] = {size: [] for size in self._models}

    def run(self, inputs: Arrays) -> Arrays:
        arrays = [inputs[name] for name in self._export.input_names]
        results = []
        start, row_count = 0, len(arrays[0])
        while start < row_count:
            size = max(
                size for size in self._models if row_count - start >= MIN_PADDED_FRACTION * size
            )
            try:
                session = self._idle_sessions[size].pop()
            except IndexError:
                session = _Session(self._models[size])
            chunk = [pad_batch(array[start : start + size], size) for array in arrays]
            results.append(session.run_batch(chunk))
            self._idle_sessions[size].append(session)
            start += size
        outputs = zip(self._export.output_names, zip(*results, strict=True), strict=True)
        return {name: np.concatenate(parts)[:row_count] for name, parts in outputs}
