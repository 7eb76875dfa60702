"""Folds station events into `StationControl`s, for every stage, and serializes the result."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Final

from pydantic import TypeAdapter

from smogcast.domain import station_events as events
from smogcast.domain.serialization import check_format_version, wrap_decode_errors
from smogcast.domain.station_events import MAX_PERIOD_COUNT, Period, StationControl, StationEvent
from smogcast.domain.stations import Site

FORMAT_VERSION: Final = 1
NO_CONTROL: Final = StationControl()
"""The control of a station that has had no event."""
type StationControls = Mapping[str, StationControl]
_ADAPTER: Final = TypeAdapter(dict[str, StationControl])


def apply_station_event(
    control: StationControl | None, event: StationEvent, record_time: int, offset: int
) -> StationControl:
    """Return the control of `event.station` after `event`. `control` is None before any event.

    `record_time` (Unix seconds) and `offset` are those of the event's record.
    """
    if isinstance(event, events.StationRenewal):
        if control and control.command_offset > event.control.command_offset:
            return control  # A command has superseded the renewal.
        return event.control.model_copy(update={"logged_at": record_time})
    control = control or StationControl(logged_at=record_time)
    changes: dict[str, object]
    match event:
        case events.StationRename():
            changes = {"status": "renamed", "renamed_to": event.to, "maintenance": ()}
        case events.StationRetirement():
            changes = {"status": "retired", "renamed_to": None}
        case events.StationReset():
            changes = {"status": "reset", "renamed_to": None, "reset_at": record_time}
        case events.StationTransfer():
            periods = _merge_periods([*control.maintenance, *event.maintenance])
            changes = {"status": "active", "renamed_to": None, "maintenance": periods}
        case events.StationMaintenance():
            start, end = int(event.start.timestamp()), int(event.end.timestamp())
            # The parts of the existing periods before `start` and after `end`.
            parts = [(first, min(last, start)) for first, last in control.maintenance]
            parts += [(max(first, end), last) for first, last in control.maintenance]
            added = [] if event.cancel else [(start, end)]
            changes = {"maintenance": _merge_periods(parts + added)}
    return control.model_copy(update=changes | {"command_offset": offset})


def _merge_periods(periods: Iterable[Period]) -> tuple[Period, ...]:
    merged: list[Period] = []
    for start, end in sorted(period for period in periods if period[0] < period[1]):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return tuple(merged[-MAX_PERIOD_COUNT:])


def resolve_station_id(controls: StationControls, station_id: str) -> str:
    """Return the id that `station_id` has after all renames."""
    visited_ids = {station_id}  # While a rename is being reversed, the ids form a cycle.
    while (target := controls.get(station_id, NO_CONTROL).renamed_to) and target not in visited_ids:
        visited_ids.add(station_id := target)
    return station_id


def list_former_ids(controls: StationControls, station_id: str) -> list[str]:
    """Return the ids that were renamed to `station_id`, directly or not."""
    others = (other for other in controls if other != station_id)
    return [other for other in others if resolve_station_id(controls, other) == station_id]


def assign_areas(sites: Mapping[str, Site], controls: StationControls) -> Mapping[str, Site]:
    """Return `sites` with no area for a retired or former id.

    A renamed station without an area of its own inherits that of a former id.
    """
    changes: dict[str, Site] = {}
    for station_id, control in sorted(controls.items()):
        site = sites.get(station_id)
        if site and site.area and control.status in ("retired", "renamed"):
            changes[station_id] = site._replace(area=None)
            current_id = resolve_station_id(controls, station_id)
            current = sites.get(current_id, site._replace(area=None))
            is_active = controls.get(current_id, NO_CONTROL).status in ("active", "reset")
            if is_active and not current.area:
                changes[current_id] = current._replace(area=site.area)
    return {**sites, **changes} if changes else sites


def encode_controls(controls: StationControls) -> bytes:
    """The result is empty if `controls` is, which deletes a state entry."""
    encoded = _ADAPTER.dump_json(dict(controls), exclude_defaults=True)
    return bytes([FORMAT_VERSION]) + encoded if controls else b""


def decode_controls(entries: Iterable[bytes]) -> dict[str, StationControl]:
    """Merge the results of `encode_controls`, such as one for each partition.

    Raises CorruptStateError.
    """
    controls: dict[str, StationControl] = {}
    for entry in filter(None, entries):
        controls |= _decode_entry(entry)
    return controls


@lru_cache(maxsize=256)
def _decode_entry(entry: bytes) -> StationControls:
    with wrap_decode_errors("the stations' controls"):
        check_format_version(entry[0], FORMAT_VERSION)
        return _ADAPTER.validate_json(entry[1:])
