"""Benchmarks that need no server: whole commands, and the steps of inference."""

import os
import subprocess
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from smogcast.domain.timestamps import WINDOW_HOURS, format_timestamp
from smogcast.domain.weather import build_weather_inputs
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.inference.serialization import ForecastRequest, create_forecast_messages
from smogcast.model_store.model_directory import get_starter_directory, load_predictor
from smogcast.producers.datasets import SAMPLE_PATH
from smogcast.runtime.settings import Settings
from speed.harness import ResultRow, get_child_cpu_seconds, scale_count
from speed.synthetic_data import (
    HISTORY_END_TIME,
    create_history_table,
    create_weather_run,
    stack_windows,
)
from speed.versions import SMOGCAST, list_versions


def _time_function(function: Callable[[], object], number: int = 1, repeat: int = 1) -> float:
    return float(np.median(timeit.repeat(function, number=number, repeat=repeat))) / number


def _time_process(*command: str | Path, repeat: int = 1, **environment: str) -> float:
    options = {"env": os.environ | environment, "capture_output": True}
    return _time_function(lambda: subprocess.run(command, check=True, **options), 1, repeat)


def measure_forecast_command(scale: float) -> Iterator[ResultRow]:
    for name, command, environment in list_versions():
        seconds = _time_process(*command, "forecast", SAMPLE_PATH, **environment)
        yield f"`forecast` on the sample: {name}", f"{seconds:.1f} s"


def measure_training(scale: float) -> Iterator[ResultRow]:
    count, home = scale_count(5, scale, minimum=1), Settings().home
    create_history_table(count, 14 * 730).to_parquet(path := home / "training.parquet")
    for name, command, environment in list_versions():
        cpu_seconds = get_child_cpu_seconds()
        seconds = _time_process(*command, "train", path, "--out", home / name, **environment)
        result = f"{seconds:.0f} s, {get_child_cpu_seconds() - cpu_seconds:.0f} s CPU"
        yield f"`train` on {count} stations, 14 months: {name}", result


def measure_commands(scale: float) -> Iterator[ResultRow]:
    for label, arguments in {
        "--help": ["--help"],
        "models list": ["models", "list"],
        "read, the sample": ["read", SAMPLE_PATH],
        "skill, with no archive": ["skill"],
    }.items():
        yield label, f"{_time_process(SMOGCAST, *arguments, repeat=5):.2f} s"

    table = create_history_table(scale_count(100, scale, minimum=2), WINDOW_HOURS)
    table.to_csv(path := Settings().home / "readings.csv", index=False)
    yield f"read, {len(table):,} rows", f"{_time_process(SMOGCAST, 'read', path, repeat=3):.2f} s"
    options = "--from", format_timestamp(HISTORY_END_TIME), "--every", "1", "--alerts", "none"
    options += "--out", path.with_name("backtest.parquet")
    seconds = _time_process(SMOGCAST, "backtest", path, *options)
    yield f"backtest, {len(table):,} forecasts", f"{seconds:.1f} s, {len(table) / seconds:,.0f}/s"


def measure_inference_steps(scale: float) -> Iterator[ResultRow]:
    model = load_predictor(get_starter_directory())
    model.warm_up()
    size, origin, run = model.max_batch_size, HISTORY_END_TIME, create_weather_run()
    requests = [ForecastRequest(str(index), origin, origin, "UTC", run) for index in range(size)]
    windows = stack_windows(range(size))
    origins = np.full(size, origin)
    batch = InputBatch.from_windows(
        origins, windows, build_weather_inputs([run] * size, origins, 48)
    )
    for label, step in {
        "inputs": lambda: model.network.create_inputs(batch, model.scaling),
        "with the network": lambda: model.predict_uncalibrated(batch),
        "with calibration and days": lambda: model.predict(batch, ["UTC"] * size),
        "with stuck sensors and JSON": lambda: create_forecast_messages(model, requests, windows),
    }.items():
        microseconds = 1e6 * _time_function(step, 5, 9) / size
        yield f"one thread, per forecast: {label}", f"{microseconds:.0f} µs"
