"""Time each network on this machine's device, and compare a GPU's forecasts with the CPU's.

    python benchmarks/device.py [NETWORK...] [--threads N] [--cpu-runtime xla]

Inference is timed in the graph, from windows to calibrated quantiles, and on to forecast messages.
Training includes batch preparation. The stations are synthetic, and have weather forecasts and
neighbours. With KERAS_BACKEND=jax and `--cpu-runtime xla`, a GPU needs no TensorFlow or LiteRT.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

import numpy as np
import pandas as pd
from speed.synthetic_data import (
    HISTORY_END_TIME,
    create_weather_run,
    get_window_values,
    stack_windows,
)

from smogcast.domain.spatial.grid import REGION_SHAPE
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import VARIABLES
from smogcast.domain.weather import WeatherArchive, build_weather_inputs
from smogcast.forecasting.data.history import History
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.data.training_dataset import TrainingDataset
from smogcast.forecasting.inference.device import Runtime, describe_device, is_gpu_available
from smogcast.forecasting.inference.predictor import BATCH_SIZES, INFERENCE_THREAD_COUNT, Predictor
from smogcast.forecasting.inference.serialization import ForecastRequest, create_forecast_messages
from smogcast.forecasting.networks.registry import NETWORKS, create_network
from smogcast.forecasting.task import ForecastTask
from smogcast.model_store.model_directory import (
    get_starter_directory,
    load_predictor,
    read_artifact,
    read_manifest,
    save_artifact,
)
from smogcast.model_store.serialization import deserialize_predictor, serialize_predictor

TRAINING_STEPS, TRAINING_MONTHS = 200, 6
COMPARED_FORECAST_COUNT = 2048
MAX_DIFFERENCE = 0.01
"""In µg/m³, between a GPU's quantiles and the CPU's."""


def measure_rate(function: Callable[[int], object], sample_count: int, thread_count: int) -> float:
    """Return samples per second: the median of five repeats, after a round that compiles.

    Each thread calls `function` with its own index.
    """
    with ThreadPoolExecutor(thread_count) as executor:

        def run_round(call_count: int) -> None:
            def repeat_calls(index: int) -> None:
                for _ in range(call_count):
                    function(index)

            list(executor.map(repeat_calls, range(thread_count)))

        function(0)
        run_round(1)
        call_count = 1 + int(0.2 / timeit.timeit(lambda: run_round(1), number=1))
        seconds = np.median(timeit.repeat(lambda: run_round(call_count), repeat=5, number=1))
    return sample_count * call_count * thread_count / float(seconds)


def create_inputs(first: int, count: int) -> tuple[list[ForecastRequest], np.ndarray, np.ndarray]:
    """Return requests, windows and regions for the stations `first` to `first + count - 1`."""
    indices, now, run = range(first, first + count), HISTORY_END_TIME, create_weather_run()
    requests = [ForecastRequest(str(index), now, now, "UTC", run) for index in indices]
    regions = np.float32([np.random.default_rng(i).normal(0, 0.3, REGION_SHAPE) for i in indices])
    regions[..., 0] = 3  # Neighbours in each sector.
    return requests, stack_windows(indices), regions


def create_batch(predictor: Predictor, windows: np.ndarray, regions: np.ndarray) -> InputBatch:
    origins, runs = np.full(len(windows), HISTORY_END_TIME), [create_weather_run()] * len(windows)
    weather = build_weather_inputs(runs, origins, predictor.task.horizon)
    return InputBatch.from_windows(origins, windows, weather, regions)


def predict_quantiles(predictor: Predictor, windows: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return all calibrated quantiles in µg/m³, of shape (forecasts, steps, quantiles)."""
    result = predictor.predict(create_batch(predictor, windows, regions), ["UTC"] * len(windows))
    return np.concatenate([result.hourly, result.daily, *result.daily_maxima.values()], axis=1)


def compute_compared_quantiles(predictor: Predictor, batch_size: int) -> np.ndarray:
    starts = range(0, COMPARED_FORECAST_COUNT, batch_size)
    batches = (create_inputs(start, batch_size)[1:] for start in starts)
    return np.concatenate([predict_quantiles(predictor, *batch) for batch in batches])


def measure_inference(predictor: Predictor, thread_count: int) -> str:
    network, size = predictor.network, predictor.max_batch_size
    arguments = [create_inputs(0, size) for _ in range(thread_count)]
    batch = create_batch(predictor, *arguments[0][1:])
    batch = batch.select_inputs(network.variables, predictor.trained_inputs)
    inputs = network.create_inputs(batch, predictor.scaling)
    functions: dict[str, Callable[[int], object]] = {
        "in the graph": lambda _: predictor.forward(inputs),
        "from windows to quantiles": lambda i: predict_quantiles(predictor, *arguments[i][1:]),
        "to messages": lambda i: create_forecast_messages(predictor, *arguments[i]),
    }
    rates = (
        f"{measure_rate(function, size, thread_count):,.0f} {label}"
        for label, function in functions.items()
    )
    return f"forecasts/s on {thread_count} thread(s): {', '.join(rates)}"


def measure_training(name: str) -> tuple[Predictor, float]:
    """Return a network trained for `TRAINING_STEPS`, and samples per second at the median step."""
    from smogcast.forecasting.training import TrainingOptions, train_network

    values = np.concatenate([get_window_values(str(index)) for index in range(TRAINING_MONTHS)])
    times = pd.to_datetime(HISTORY_END_TIME + HOUR * np.arange(len(values)), unit="s", utc=True)
    readings = pd.DataFrame(values, columns=list(VARIABLES)).assign(station="0", time=times)
    network = create_network(name, ForecastTask("pm25", NETWORKS[name].default_window))
    dataset = TrainingDataset(History(readings, "pm25"), WeatherArchive(), network.task)
    options, step_times = TrainingOptions(steps=TRAINING_STEPS), []
    predictor = train_network(network, dataset, options, lambda *_: step_times.append(monotonic()))
    return predictor, network.training_config.batch_size / float(np.median(np.diff(step_times)))


def write_cpu_reference(directory: Path, runtime: Runtime) -> None:
    predictor = deserialize_predictor(read_artifact(directory / "model"), runtime)
    quantiles = compute_compared_quantiles(predictor, predictor.max_batch_size)
    np.save(directory / "quantiles.npy", quantiles)
    print(f"  one CPU core ({runtime}): {measure_inference(predictor, 1)}", flush=True)


def compare_with_cpu(predictor: Predictor, runtime: Runtime) -> bool:
    """Time one CPU core in a child process. Return whether `predictor` gives its quantiles."""
    with tempfile.TemporaryDirectory() as directory:
        save_artifact(serialize_predictor(predictor, []), Path(directory, "model"))
        command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, __file__]
        command += ["--cpu-reference", directory, "--cpu-runtime", runtime]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        subprocess.run(command, env=environment, check=True)
        expected = np.load(Path(directory, "quantiles.npy"))
    differences = []
    for size in (BATCH_SIZES[0], predictor.max_batch_size):
        differences.append(np.abs(compute_compared_quantiles(predictor, size) - expected).max())
        print(f"  batches of {size}: within {differences[-1]:.4f} µg/m³ of the CPU", flush=True)
    return bool(max(differences) <= MAX_DIFFERENCE)


def run_benchmark(network_names: list[str], thread_count: int, cpu_runtime: Runtime) -> None:
    from smogcast.forecasting import backend

    mismatches = []
    for name in network_names:
        predictor, training_rate = measure_training(name)
        if name == read_manifest(get_starter_directory()).network:
            predictor = load_predictor(get_starter_directory())
        print(f"{name}\n  {backend.describe_device()}: trains on {training_rate:,.0f} samples/s")
        for count in sorted({1, thread_count}):
            print(f"  {describe_device()}: {measure_inference(predictor, count)}", flush=True)
        if is_gpu_available() and not compare_with_cpu(predictor, cpu_runtime):
            mismatches.append(name)
    if mismatches:
        sys.exit(f"The GPU differs from the CPU by over {MAX_DIFFERENCE} µg/m³ for {mismatches}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("--threads", type=int, default=INFERENCE_THREAD_COUNT)
    parser.add_argument("--cpu-runtime", type=Runtime, choices=Runtime, default=Runtime.LITERT)
    parser.add_argument("--cpu-reference", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cpu_reference:
        write_cpu_reference(args.cpu_reference, args.cpu_runtime)
    else:
        run_benchmark(args.networks, args.threads, args.cpu_runtime)
