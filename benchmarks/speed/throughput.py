"""The forecaster's throughput and latency."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import orjson

from smogcast.application.forecaster_pool import compute_worker_count, count_available_cores
from smogcast.domain.variables import POLLUTANTS
from smogcast.model_store.model_directory import get_starter_directory
from smogcast.runtime.settings import Settings
from smogcast.streaming.topics import FORECASTS
from speed.harness import (
    FORECASTER_ARGUMENTS,
    Deployment,
    ResultRow,
    iterate_buses,
    open_deployment,
    scale_count,
    start_warm_deployment,
)
from speed.versions import CURRENT, Program, export_release, list_versions

ROUND_COUNT = 3
COMPARED_STATION_COUNT = 40
FORECASTER = CURRENT.extend(*FORECASTER_ARGUMENTS)
QUIX_PATH = os.pathsep.join(
    [str(Path(sys.prefix, "peers")), str(Path(__file__).parents[1]), os.getenv("PYTHONPATH", "")]
)
"""Quix Streams needs older libraries than smogcast, so `make speed` installs it separately."""
QUIX = Program(
    "Quix Streams", (sys.executable, "-m", "speed.quix_worker"), {"PYTHONPATH": QUIX_PATH}
)
PASSTHROUGH = Program("floor", (sys.executable, "-m", "speed.passthrough_worker"))


def read_forecast(deployment: Deployment) -> str:
    return next(iter(deployment.bus.read_history(FORECASTS))).value.decode()


def _read_quantiles(deployment: Deployment) -> list[list[list[float]]]:
    """Return the quantiles of the only forecast of the first stations."""
    count, values = min(COMPARED_STATION_COUNT, len(deployment.stations)), defaultdict(list)
    for record in deployment.bus.read_history(FORECASTS):
        if int(record.key) < count:
            values[record.key].append(record.value)
    return [[*orjson.loads(values[key][0])["quantiles"].values()] for key in sorted(values)]


def measure_rates(deployments: dict[str, Deployment], hour_count: int) -> dict[str, np.ndarray]:
    """Return each one's readings per second and CPU seconds per reading, of shape (rounds, 2).

    Alternates between the deployments, so that background load affects all alike.
    """
    rounds = defaultdict(list)
    for _ in range(ROUND_COUNT):
        for name, deployment in deployments.items():
            count, cpu_seconds = hour_count * len(deployment.stations), deployment.get_cpu_seconds()
            rate = count / deployment.process_hours(hour_count)
            rounds[name].append((rate, (deployment.get_cpu_seconds() - cpu_seconds) / count))
    return {name: np.array(values) for name, values in rounds.items()}


def compute_rate_ratio(first_rounds: np.ndarray, second_rounds: np.ndarray) -> float:
    """Return the median ratio of the rates in two results of `measure_rates`, round by round."""
    return float(np.median(first_rounds[:, 0] / second_rounds[:, 0]))


def format_rates(rounds: np.ndarray) -> str:
    (rate, cpu_seconds), rates = np.median(rounds, axis=0), rounds[:, 0]
    return (
        f"{rate:,.0f}/s ({rates.min():,.0f} to {rates.max():,.0f}), {1e6 * cpu_seconds:.0f} µs CPU"
    )


def compare_peers(scale: float) -> Iterator[ResultRow]:
    count, release = scale_count(10_000, scale), list_versions()[0].extend(*FORECASTER_ARGUMENTS)
    models = {"new": get_starter_directory(), "released": export_release() / "model_store/starter"}
    deployments, ratios = (
        {},
        [("current, new model", release.name), ("current, new model", "floor")],
    )
    with ExitStack() as stack:

        def add_deployment(name: str, program: Program, *, has_state: bool = True) -> Deployment:
            deployment = start_warm_deployment(count, program, has_state=has_state)
            deployments[name] = stack.enter_context(deployment)
            return deployment

        add_deployment(release.name, release)
        for label, path in models.items():
            names = f"current, {label} model", f"Quix Streams, {label} model"
            add_deployment(names[0], FORECASTER.extend("--model", path))
            add_deployment(names[1], QUIX.extend(path), has_state=False)
            ratios.append(names)
        forecast = read_forecast(deployments["current, new model"])
        add_deployment("floor", PASSTHROUGH.extend(FORECAST=forecast), has_state=False)
        for names in [*ratios[2:], ("current, released model", release.name)]:
            np.testing.assert_allclose(
                *(_read_quantiles(deployments[name]) for name in names), atol=0.02
            )
        rates = measure_rates(deployments, 2)
    for name, rounds in rates.items():
        yield f"one process, {count:,} stations: {name}", format_rates(rounds)
    for first, second in [*ratios, ("current, released model", release.name)]:
        yield f"{first} ÷ {second}", f"{compute_rate_ratio(rates[first], rates[second]):.2f}"


def compare_pollutant_counts(scale: float) -> Iterator[ResultRow]:
    count, program = (
        scale_count(5000, scale),
        FORECASTER.extend("--pollutant", ",".join(POLLUTANTS)),
    )
    with (
        start_warm_deployment(count, FORECASTER) as one_pollutant,
        start_warm_deployment(count, program) as six_pollutants,
    ):
        rates = measure_rates({"one pollutant": one_pollutant, "six pollutants": six_pollutants}, 1)
    for name, rounds in rates.items():
        yield f"readings, {count:,} stations: {name}", format_rates(rounds)
    ratio = compute_rate_ratio(rates["one pollutant"], rates["six pollutants"])
    yield "time for six pollutants ÷ for one", f"{ratio:.1f}"


def _time_two_hours(deployment: Deployment, version: Program, process_count: int) -> list[float]:
    """Start `version` on the stored state. Return the seconds for its first and second hour."""
    models = deployment.settings.home / f"models-{version.name}"  # Each has its own starter.
    environment = {"SMOGCAST_MODELS": str(models), "SMOGCAST_WORKERS": str(process_count)}
    deployment.start_program(version.extend(*FORECASTER_ARGUMENTS, **environment))
    deployment.wait_for_members(process_count)
    deployment.process_hours(1, 200)  # Ends once every partition is loaded.
    deployment.wait_until_idle()
    seconds = [deployment.process_hours(1) for _ in range(2)]
    deployment.stop_programs()
    return seconds


def measure_burst(scale: float) -> Iterator[ResultRow]:
    """The versions use the same state in turn. The working tree has its default process count."""
    release, current = list_versions()
    with open_deployment(count := scale_count(100_000, scale)) as deployment:
        deployment.store_initial_windows()
        partition_count = deployment.settings.partitions
        worker_count = compute_worker_count(count, partition_count, count_available_cores())
        turns = [(release, 1), (current, worker_count)]
        rounds = [
            [_time_two_hours(deployment, *turn) for turn in turns] for _ in range(ROUND_COUNT)
        ]
    for label, seconds in zip(("first", "second"), np.array(rounds).T, strict=True):
        prefix = f"the {label} hour of {count:,} stations"
        for (version, process_count), values in zip(turns, seconds, strict=True):
            result = f"{np.median(values):.1f} s (rounds: {values.round(1).tolist()})"
            yield f"{prefix}: {version.name}, processes={process_count}", result
        yield (
            f"{prefix}: {current.name} ÷ {release.name}",
            f"{np.median(seconds[1] / seconds[0]):.2f}",
        )


def compare_spatial_context(scale: float) -> Iterator[ResultRow]:
    """Stations are uniform over 20 by 25 degrees, so that nearly every cell in range has one."""
    count = scale_count(10_000, scale)
    points = np.random.default_rng(0).uniform((22, 97), (42, 122), (count, 2))
    rows = (f"{index},{point[0]:.3f},{point[1]:.3f}" for index, point in enumerate(points))
    stations_path = Settings().home / "uniform.csv"
    stations_path.write_text("\n".join(["station,latitude,longitude", *rows]))
    with (
        start_warm_deployment(count, FORECASTER.extend("--stations", stations_path)) as spatial,
        start_warm_deployment(count, FORECASTER) as plain,
    ):
        rates = measure_rates({"with coordinates": spatial, "without": plain}, 2)
    for name, rounds in rates.items():
        yield f"one process, {count:,} stations: {name}", format_rates(rounds)


def measure_latency(scale: float) -> Iterator[ResultRow]:
    for name in iterate_buses():
        with start_warm_deployment(scale_count(10_000, scale), FORECASTER) as deployment:
            deployment.wait_until_idle()
            bus, latencies_ms = deployment.bus, []
            with closing(bus.follow_topic(FORECASTS, from_start=False)) as follower:
                for message in deployment.create_readings(1, 330):
                    start = time.monotonic()
                    bus.send([message])
                    while not any(record.key == message.key for record in follower.poll(1)):
                        pass
                    latencies_ms.append(1000 * (time.monotonic() - start))
                    time.sleep(0.03)
        median, p99 = np.quantile(latencies_ms[len(latencies_ms) // 11 :], [0.5, 0.99])
        yield f"reading to forecast: {name}", f"{median:.0f} ms, and {p99:.0f} at p99"
