"""Runs both of the alerter's stages in memory, without a bus, for backtests and benchmarks."""

import math
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from itertools import batched
from typing import Final, cast

from smogcast.daemon.alerter.area_processor import AreaAlerter
from smogcast.daemon.alerter.evaluators import PM25_ONLY
from smogcast.daemon.alerter.processor import Alerter
from smogcast.domain.alerts import Alert
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.stations import StationRegistry
from smogcast.domain.variables import Pollutant
from smogcast.runtime.settings.alerts import AlertSettings
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Message, Record
from smogcast.streaming.topics import ALERTS, AREAS

BATCH_SIZE: Final = 2000


class _DetachedBus:
    """The part of `Bus` that `process_batch` uses: one partition, and no other stage's state."""

    def get_partition(self, key: bytes, topic: str) -> int:
        return 0

    def read_remote_state(
        self, stage: str, topic: str, entry_names: Sequence[str], skipped_partitions: Container[int]
    ) -> list[list[bytes]]:
        return [[] for _ in entry_names]


def _create_records(messages: Iterable[tuple[bytes | None, bytes]]) -> list[Record]:
    # Without a timestamp, a stage takes the forecast's origin as the time.
    return [Record(0, offset, 0, key, value) for offset, (key, value) in enumerate(messages)]


def _parse_outputs(messages: Iterable[Message]) -> Iterator[Alert | Bulletin]:
    for topic, _, value, *_ in messages:
        if topic != AREAS:
            yield (Alert if topic == ALERTS else Bulletin).model_validate_json(value)


def simulate_events(
    forecasts: Iterable[bytes],
    settings: AlertSettings,
    stations: StationRegistry,
    served: Collection[Pollutant] = PM25_ONLY,
) -> Iterator[Alert | Bulletin]:
    """Yield what the daemon publishes if each JSON forecast arrives at its origin.

    `forecasts` is sorted by origin, and `served` lists its pollutants. No alert is raised for a
    silent station. Each station's and area's messages for a rule are in order.
    """
    bus = cast(Bus, _DetachedBus())
    alerter = Alerter(settings, stations, served)
    area_alerter = AreaAlerter(settings, stations, served)
    states, area_states = {0: alerter.restore_state({})}, {0: area_alerter.restore_state({})}
    for batch in batched(forecasts, BATCH_SIZE, strict=False):
        records = _create_records((None, forecast) for forecast in batch)
        outputs = alerter.process_batch(records, states, bus, publish=True)
        records = _create_records(
            (key, value) for topic, key, value, *_ in outputs if topic == AREAS
        )
        outputs += area_alerter.process_batch(records, area_states, bus, publish=True)
        yield from _parse_outputs(outputs)
        for state in (states[0], area_states[0]):
            state.take_patches(snapshot=False)
    origins = [entry.origin for group in area_states[0].groups.values() for entry in group.buffer]
    if origins:
        end_time = max(origins) + math.ceil(settings.area_wait_minutes * 60)
        yield from _parse_outputs(area_alerter.handle_timer(end_time, area_states))


def simulate_alerts(
    forecasts: Iterable[bytes],
    settings: AlertSettings,
    stations: StationRegistry,
    served: Collection[Pollutant] = PM25_ONLY,
) -> Iterator[Alert]:
    """Yield the alerts of `simulate_events`."""
    events = simulate_events(forecasts, settings, stations, served)
    return (event for event in events if isinstance(event, Alert))
