"""Decides how many forecaster processes a daemon runs on Kafka."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from threading import Event
from typing import Final

from smogcast.application.factories import create_connection_manager
from smogcast.domain.errors import SmogcastError
from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.state.reader import StateReader
from smogcast.streaming.topics import READINGS

FORECASTS_PER_WORKER: Final = 5000
"""One worker forecasts this many in about a second, so another would only cost memory."""
CHECK_INTERVAL_SECONDS: Final = 15
CGROUP_CPU_PATH: Final = Path("/sys/fs/cgroup/cpu.max")


def count_available_cores() -> int:
    """Return the cores that this process may use, within a container's CPU quota."""
    core_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # Without a quota, the file is absent or begins "max".
        quota, period = map(int, CGROUP_CPU_PATH.read_text(encoding="ascii").split())
        core_count = min(core_count, max(quota // period, 1))
    return core_count


def compute_worker_count(forecast_count: int, partition_count: int, core_count: int) -> int:
    """`forecast_count` is the number of stations times the number of pollutants."""
    required_count = math.ceil(forecast_count / FORECASTS_PER_WORKER)
    return max(min(required_count, partition_count, core_count), 1)


def watch_worker_count(settings: Settings, core_count: int, stop: Event) -> Iterator[int]:
    """Yield the required number of workers at intervals, until it can no longer grow."""
    if settings.workers:
        yield settings.workers
        return
    with closing(create_connection_manager(settings)) as connections:
        reader, worker_count = StateReader(connections, settings.namespace), 1
        while worker_count < core_count and not stop.wait(CHECK_INTERVAL_SECONDS):
            with suppress(TransientConnectionError, SmogcastError):  # The forecaster reports it.
                count = len(reader.list_known_stations().active) * len(settings.pollutants)
                partition_count = connections.get_partitioner().get_partition_count(READINGS)
                core_count = min(core_count, partition_count)
                worker_count = compute_worker_count(count, partition_count, core_count)
            yield worker_count
