"""Lockstep: delays each hour of a replay until the forecaster has stored the previous one.

Workers read each Kafka partition in long runs, which would put neighbouring stations days apart.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from threading import Event
from typing import Final

import structlog

from smogcast.application.factories import create_connection_manager
from smogcast.domain.spatial.sectors import NO_CELL
from smogcast.producers.replay.plan import ReplayPlan
from smogcast.producers.replay.sender import OffsetWaiter
from smogcast.producers.replay.spool import SpooledPlan
from smogcast.runtime.settings import Settings
from smogcast.streaming.connection_manager import ConnectionManager
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.state.heartbeat import read_progress
from smogcast.streaming.state.keys import build_group_id
from smogcast.streaming.topics import FORECASTER

log = structlog.get_logger()
_DISABLED_EVENT: Final = "lockstep disabled; forecasts will use fewer neighbouring stations"
FORECASTER_TIMEOUT_SECONDS: Final = 60
"""Allows for a forecaster's startup, or a rebalance."""


@contextmanager
def synchronize_with_forecaster(
    plan: ReplayPlan | SpooledPlan, settings: Settings, stop: Event
) -> Iterator[OffsetWaiter | None]:
    """Yield the `wait_for_offsets` of `plan.send`, or None if it is unnecessary or impossible."""
    cells = settings.load_stations().get_cells(plan.stations)
    has_neighbours = (cells != NO_CELL).sum() > 1
    is_needed = settings.kafka and has_neighbours and plan.has_live_readings
    if is_needed and not settings.redis:
        log.warning(_DISABLED_EVENT, reason="SMOGCAST_REDIS is not set")

    def wait_for_offsets(end_offsets: Mapping[int, int]) -> bool:
        try:
            wait_for_forecaster(connections, settings, end_offsets, stop)
        except TransientConnectionError as error:
            log.warning(_DISABLED_EVENT, reason=str(error))
            return False
        return True

    with closing(create_connection_manager(settings)) as connections:
        yield wait_for_offsets if is_needed and settings.redis else None


def wait_for_forecaster(
    connections: ConnectionManager, settings: Settings, end_offsets: Mapping[int, int], stop: Event
) -> None:
    """Block until it has stored `end_offsets`. Raises TransientConnectionError if none runs."""
    group_id, served_at = build_group_id(settings.namespace, FORECASTER), time.monotonic()
    while not stop.is_set():
        with connections.use_redis() as client:
            progress = read_progress(client, group_id, end_offsets)
        lagging_have_worker = [
            has_worker
            for partition, (offset, has_worker) in progress.items()
            if offset < end_offsets[partition]
        ]
        if not lagging_have_worker:
            return
        if all(lagging_have_worker):
            served_at = time.monotonic()
        elif time.monotonic() - served_at > FORECASTER_TIMEOUT_SECONDS:
            raise TransientConnectionError("no forecaster is running")
        stop.wait(0.002)
