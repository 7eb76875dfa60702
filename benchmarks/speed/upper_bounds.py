"""Upper bounds on the throughput of any design, from workers that omit parts of the work."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product

from smogcast.application.forecaster_pool import count_available_cores
from smogcast.domain.variables import POLLUTANTS
from smogcast.model_store.model_directory import get_starter_directory
from speed.harness import (
    FORECASTER_ARGUMENTS,
    ResultRow,
    open_deployment,
    scale_count,
    start_warm_deployment,
)
from speed.throughput import (
    FORECASTER,
    PASSTHROUGH,
    QUIX,
    compute_rate_ratio,
    format_rates,
    measure_burst,
    measure_rates,
    read_forecast,
)
from speed.versions import RELEASED_COMMIT, Program, export_release, list_versions

MINIMAL = Program("minimal", (sys.executable, "-m", "speed.minimal_worker"))
NO_STATE, LIBRARIES_ONLY = "no state", "libraries only"


def _compare_programs(
    station_count: int, programs: dict[str, Program], ratios: list[tuple[str, str]]
) -> Iterator[ResultRow]:
    """`ratios` holds pairs of the names in `programs`."""
    deployments = {}
    with ExitStack() as stack:
        for name, program in programs.items():
            has_state = name == RELEASED_COMMIT
            deployment = start_warm_deployment(station_count, program, has_state=has_state)
            deployments[name] = stack.enter_context(deployment)
        rates = measure_rates(deployments, 2)
    for name, rounds in rates.items():
        yield f"readings: {name}", format_rates(rounds)
    for first, second in ratios:
        yield f"{first} ÷ {second}", f"{compute_rate_ratio(rates[first], rates[second]):.2f}"


def _create_constant_forecast() -> dict[str, str]:
    """Return the environment that reduces a worker's inference to its library calls."""
    with start_warm_deployment(1, FORECASTER) as deployment:
        return {"FORECAST": read_forecast(deployment)}


def measure_upper_bounds(scale: float) -> Iterator[ResultRow]:
    count, constant = scale_count(10_000, scale), _create_constant_forecast()
    model, six_name = get_starter_directory(), f"{LIBRARIES_ONLY}, six pollutants"
    programs = {
        RELEASED_COMMIT: list_versions()[0].extend(*FORECASTER_ARGUMENTS),
        NO_STATE: MINIMAL.extend(model, "1"),
        LIBRARIES_ONLY: MINIMAL.extend(model, "1", **constant),
        six_name: MINIMAL.extend(model, str(len(POLLUTANTS)), **constant),
        PASSTHROUGH.name: PASSTHROUGH.extend(**constant),
    }
    ratios = [*product((NO_STATE, LIBRARIES_ONLY), (RELEASED_COMMIT, PASSTHROUGH.name))]
    yield from _compare_programs(count, programs, [*ratios, (LIBRARIES_ONLY, six_name)])

    model = export_release() / "model_store/starter"
    for label, environment in {NO_STATE: {}, LIBRARIES_ONLY: constant}.items():
        name, peer_name = f"{label}, released model", f"{QUIX.name} with that inference"
        programs = {
            name: MINIMAL.extend(model, "1", **environment),
            peer_name: QUIX.extend(model, **environment),
        }
        yield from _compare_programs(count, programs, [(name, peer_name)])


def measure_burst_bounds(scale: float) -> Iterator[ResultRow]:
    """Follows `throughput.measure_burst`, with a process for each core."""
    yield from measure_burst(scale)
    count, process_count = scale_count(100_000, scale), count_available_cores()
    for label, environment in {NO_STATE: {}, LIBRARIES_ONLY: _create_constant_forecast()}.items():
        with open_deployment(count) as deployment:
            for _ in range(process_count):
                program = MINIMAL.extend(get_starter_directory(), "1", **environment)
                deployment.start_program(program.extend(THREAD_COUNT="1"))
            deployment.wait_for_members(process_count)
            deployment.process_hours(1)
            deployment.wait_until_idle()
            seconds = deployment.process_hours(1)
        yield f"an hour of {count:,} stations: {label}", f"{seconds:.1f} s"
