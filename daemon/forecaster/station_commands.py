"""Applies station events to a partition, and renews them before the log deletes them."""

from collections.abc import Iterator
from typing import Final

import orjson

from smogcast.daemon.forecaster.output_batch import OutputBatch
from smogcast.daemon.forecaster.partition_state import PartitionState
from smogcast.daemon.forecaster.rejections import describe_forwarding_loop
from smogcast.daemon.forecaster.station import Station
from smogcast.domain.errors import CorruptStateError
from smogcast.domain.rejections import MalformedMessageError
from smogcast.domain.station_controls import apply_station_event
from smogcast.domain.station_events import (
    StationEvent,
    StationRename,
    StationRenewal,
    StationReset,
    StationTransfer,
)
from smogcast.domain.timestamps import DAY, get_record_time
from smogcast.streaming.protocols import encode_station_event
from smogcast.streaming.records import Message, Record
from smogcast.streaming.state import keys
from smogcast.streaming.topics import READINGS

RENEWAL_AGE_SECONDS: Final = 7 * DAY
"""Far below the retention of the readings topic, so that a long outage loses no control."""
MAX_FORWARD_COUNT: Final = 16
"""Former ids form a cycle if the transfer of a reversed rename is lost."""
_TRANSFERRED_KINDS: Final = frozenset(
    [keys.WINDOW_KIND, keys.ORIGINS_KIND, keys.DEFERRED_KIND, keys.WEATHER_KIND,
     keys.PAST_WEATHER_KIND]
)  # fmt: skip


def forward_record(record: Record, station_id: str, batch: OutputBatch) -> None:
    """Forward the valid reading, history or weather in `record`, or reject it at the limit."""
    fields = orjson.loads(record.value)
    if (count := fields.pop("forward_count", 0)) < MAX_FORWARD_COUNT:
        batch.forward_message(_readdress_record(record, station_id, count + 1))
    else:  # Without `forward_count`, so that a resent message is forwarded again.
        description = describe_forwarding_loop(fields["station"], MAX_FORWARD_COUNT)
        batch.reject_record(record._replace(value=orjson.dumps(fields)), description)


def _readdress_record(record: Record, station_id: str, forward_count: int = 1) -> Message:
    changes = {"station": station_id, "forward_count": forward_count}
    value = orjson.dumps(orjson.loads(record.value) | changes)
    return Message(READINGS, station_id.encode(), value, max(record.timestamp, 0) or None)


def apply_command(
    state: PartitionState, record: Record, event: StationEvent, batch: OutputBatch
) -> None:
    """Raises MalformedMessageError, with `state` unchanged, if a transfer cannot be decoded."""
    station_id, record_time = event.station, get_record_time(record.timestamp) or 0
    source = _decode_transfer(event) if isinstance(event, StationTransfer) else None
    if isinstance(event, StationRename):
        for message in _create_transfer(state, event):
            batch.forward_message(message)
    control = apply_station_event(state.controls.get(station_id), event, record_time, record.offset)
    state.set_control(station_id, control)
    if control.status in ("retired", "renamed"):
        state.evict_station(station_id)
    elif isinstance(event, StationReset) and (station := state.get_station_for_update(station_id)):
        station.clear_readings()
    elif source:
        station = state.get_station_for_update(station_id) or state.add_station(station_id)
        state.record_activity(station, record_time)
        station.merge_station(source, record, batch)


def create_renewals(state: PartitionState, now: int) -> Iterator[Message]:
    """Yield a renewal for each control that has an effect and is due one at the Unix time `now`."""
    for station_id, control in state.controls.items():
        has_effect = control.status != "active" or control.maintenance
        if has_effect and abs(now - control.logged_at) > RENEWAL_AGE_SECONDS:
            yield encode_station_event(StationRenewal(station=station_id, control=control))


def _create_transfer(state: PartitionState, event: StationRename) -> Iterator[Message]:
    """Yield the station's state, and then any pending reading, as messages for its new id."""
    old_id, entries = event.station, {}
    station = state.stations.get(old_id)
    if station is None and old_id in state.tombstones:
        station = state.add_station(old_id)
    if station:
        station.raise_origin_ceilings(station.get_highest_origins())
        for name, _, data in station.take_patches(old_id, snapshot=True):
            if data and (kind := name.partition(":")[0]) in _TRANSFERRED_KINDS:
                entries[kind] = data
    periods = control.maintenance if (control := state.controls.get(old_id)) else ()
    yield encode_station_event(
        StationTransfer(station=event.to, previous=old_id, maintenance=periods, entries=entries)
    )
    if station and station.pending_reading:
        yield _readdress_record(station.pending_reading.record, event.to)


def _decode_transfer(event: StationTransfer) -> Station | None:
    if unknown_kinds := event.entries.keys() - _TRANSFERRED_KINDS:
        raise MalformedMessageError(f"entries has the unknown kind {min(unknown_kinds)!r}")
    try:
        station = Station(event.entries, event.previous)
    except CorruptStateError as error:
        raise MalformedMessageError(f"entries is invalid: {error.__cause__}") from None
    if station.window and not station.window.has_valid_times():
        raise MalformedMessageError("entries has a window whose times are out of range")
    return station if event.entries else None
