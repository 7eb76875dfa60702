"""The forecaster's start: with its state in Redis, with none, and after Redis has lost it."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from smogcast.domain.timestamps import WINDOW_HOURS
from smogcast.streaming.state import snapshots
from smogcast.streaming.state.keys import WINDOW_KIND
from smogcast.streaming.topics import FORECASTS
from speed.harness import (
    FORECASTER_ARGUMENTS,
    Deployment,
    ResultRow,
    open_deployment,
    scale_count,
    start_warm_deployment,
)
from speed.versions import CURRENT, list_versions

TAIL_HOURS = 3 * snapshots.TAIL_RECORDS_PER_ENTRY
"""The longest tail of a snapshot whose stations have a window, weather and activity."""


def measure_restart(scale: float) -> Iterator[ResultRow]:
    count = scale_count(10_000, scale)
    for version in list_versions():
        program = version.extend(*FORECASTER_ARGUMENTS)
        with open_deployment(0) as deployment:
            deployment.start_program(program)
            deployment.wait_for_members(1)
            deployment.wait_until_idle(5)  # The last batch size is warmed up after 4 s.
            size_gb = deployment.processes[0].memory_info().rss / 1e9
        yield (
            f"a forecaster's resident memory with no stations: {version.name}",
            f"{size_gb:.2f} GB",
        )
        with (
            start_warm_deployment(count, program, warm_up_count=100) as deployment,
            closing(deployment.bus.follow_topic(FORECASTS, from_start=False)) as follower,
        ):
            deployment.stop_programs()
            deployment.bus.send(deployment.create_readings(1, 1))
            start = time.monotonic()
            deployment.start_program(program)
            deployment.wait_until(partial(follower.poll, 1))
            seconds = time.monotonic() - start
        yield f"restart to first forecast, {count:,} stations: {version.name}", f"{seconds:.1f} s"


def _hash_windows(deployment: Deployment) -> dict[str, bytes]:
    return {
        name: hashlib.sha256(data).digest()
        for partition in range(deployment.settings.partitions)
        for name, data in deployment.store.read_entries(partition).items()
        if name.startswith(f"{WINDOW_KIND}:")
    }


def _time_rebuild(deployment: Deployment) -> str:
    """Delete the state, restart the last program, and check that it rebuilds the same windows."""
    (program,), expected = deployment.stop_programs(), _hash_windows(deployment)
    deployment.delete_keys()
    start = time.monotonic()
    deployment.start_program(program)
    deployment.wait_for_checkpoints()
    seconds = time.monotonic() - start
    if len(expected) != len(deployment.stations) or _hash_windows(deployment) != expected:
        raise RuntimeError("the rebuilt windows differ from the lost ones")
    return f"{seconds:.0f} s"


def measure_rebuild(scale: float) -> Iterator[ResultRow]:
    """The release, which replays the whole log, gets a twentieth of the stations."""
    with open_deployment(count := scale_count(500, scale, minimum=5)) as deployment:
        deployment.start_program(list_versions()[0].extend(*FORECASTER_ARGUMENTS))
        deployment.process_hours(WINDOW_HOURS, backfill=True)
        deployment.wait_for_checkpoints()
        yield f"{count:,} windows rebuilt from the log: 1b05fd9", _time_rebuild(deployment)
    count, program = scale_count(10_000, scale), CURRENT.extend(*FORECASTER_ARGUMENTS)
    with start_warm_deployment(count, program) as deployment:
        deployment.wait_for_checkpoints()
        directory = snapshots.SnapshotDirectory(deployment.settings.snapshot_directory)
        for partition in range(deployment.settings.partitions):
            directory.save_snapshot(deployment.store, partition)
        deployment.process_hours(TAIL_HOURS, backfill=True)
        deployment.wait_for_checkpoints()
        label = f"{count:,} windows rebuilt from a snapshot and {TAIL_HOURS} hours: current"
        yield label, _time_rebuild(deployment)
