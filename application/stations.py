"""Lists stations, and sends station events to a running daemon."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Final

import numpy as np
from pydantic import ValidationError

from smogcast.application.factories import create_connection_manager
from smogcast.daemon.monitoring.station_diagnosis import diagnose_station
from smogcast.daemon.monitoring.station_status import StationStatusTable
from smogcast.domain import station_events as events
from smogcast.domain.errors import SmogcastError, format_validation_error
from smogcast.domain.station_controls import NO_CONTROL, list_former_ids, resolve_station_id
from smogcast.domain.stations import Site
from smogcast.domain.timestamps import format_timestamp
from smogcast.domain.variables import Pollutant
from smogcast.runtime.settings import Settings
from smogcast.streaming.protocols import encode_station_event
from smogcast.streaming.state import keys
from smogcast.streaming.state.reader import StateReader
from smogcast.streaming.topics import FORECASTER

APPLY_TIMEOUT_SECONDS: Final = 30
_STATE_KINDS: Final = keys.WINDOW_KIND, keys.PENDING_READING_KIND, keys.TOMBSTONE_KIND


class StationAdministrator:
    """Each command raises SmogcastError if it is invalid, and then sends nothing.

    It returns whether the forecaster has applied the event. If not, the event is in the log.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._sites = settings, settings.load_stations().sites
        self._connections = create_connection_manager(settings)
        self._reader = StateReader(self._connections, settings.namespace)

    def close(self) -> None:
        self._connections.close()

    def list_stations(self, *, include_inactive: bool) -> list[dict[str, Any]]:
        """With `include_inactive`, add the retired, renamed and silent listed stations."""
        table = StationStatusTable(self._reader, self._settings.stale_hours)
        newest = np.max([column.summaries["origin"] for column in table.columns.values()], axis=0)
        origins = dict(zip(table.station_ids, newest.tolist(), strict=False))
        statuses: dict[str, str] = dict.fromkeys(self._sites if include_inactive else (), "no data")
        for station_id, control in self._reader.read_controls().items():
            if include_inactive or control.status == "reset":
                statuses[station_id] = control.status if control.status != "active" else "no data"
        statuses |= {key: table.get_status(row) for row, key in enumerate(table.station_ids)}
        return [
            {
                "station": station_id,
                "name": self._sites.get(station_id, Site()).name,
                "status": status,
                "origin": format_timestamp(origins[station_id]) if station_id in origins else None,
            }
            for station_id, status in sorted(statuses.items())
        ]

    def describe_station(self, station_id: str, selected: Pollutant | None) -> dict[str, Any]:
        """`forecasts` has, by pollutant, the latest `origin` or else a `cause` and a `reason`."""
        reader, controls = self._reader, self._reader.read_controls()
        (window,) = reader.read_windows([station_id])
        forecasts: dict[str, dict[str, str]] = {}
        for pollutant in [selected] if selected else self._settings.pollutants:
            if diagnosis := diagnose_station(reader, self._settings, station_id, pollutant):
                forecasts[pollutant] = diagnosis._asdict()
            elif forecast := reader.read_latest_forecast(station_id, pollutant):
                forecasts[pollutant] = {
                    "origin": format_timestamp(int(forecast.origin.timestamp()))
                }
        periods = controls.get(station_id, NO_CONTROL).maintenance
        return {
            "station": station_id,
            **self._sites.get(station_id, Site())._asdict(),
            "former_ids": list_former_ids(controls, station_id),
            "newest_reading": format_timestamp(window.newest_time) if window else None,
            "maintenance": ["/".join(map(format_timestamp, period)) for period in periods],
            "forecasts": forecasts,
        }

    def rename_station(self, old_id: str, new_id: str, *, merge: bool) -> bool:
        event = _create_event(events.StationRename, station=old_id, to=new_id)
        self._check_station(old_id)
        controls, allowed = self._reader.read_controls(), self._settings.load_allowed_stations()
        target = controls.get(new_id, NO_CONTROL)
        if target.renamed_to and (current_id := resolve_station_id(controls, new_id)) != old_id:
            raise SmogcastError(f"{new_id!r} is a former id of {current_id!r}. Reset it first.")
        if not (merge or target.renamed_to) and self._has_state(new_id):
            raise SmogcastError(
                f"Station {new_id!r} exists. With --merge, the history of {old_id!r} is added to "
                "it, which cannot be undone."
            )
        if new_id not in (allowed.sites if allowed else self._sites) and old_id in self._sites:
            raise SmogcastError(
                f"Add {new_id!r} to the stations file first, with the coordinates, time zone "
                f"and area of {old_id!r}."
            )

        def is_transferred() -> bool:
            return self._reader.read_controls().get(new_id, NO_CONTROL) != target

        return self._send_event(event) and self._wait_until(is_transferred)

    def retire_station(self, station_id: str) -> bool:
        self._check_station(station_id)
        return self._send_event(_create_event(events.StationRetirement, station=station_id))

    def reset_station(self, station_id: str) -> bool:
        self._check_station(station_id, allow_former_id=True)
        return self._send_event(_create_event(events.StationReset, station=station_id))

    def set_maintenance(self, station_id: str, start: int, end: int, *, cancel: bool) -> bool:
        """`start` and `end` are Unix seconds."""
        self._check_station(station_id)
        times = {
            "start": datetime.fromtimestamp(start, UTC),
            "end": datetime.fromtimestamp(end, UTC),
        }
        event = _create_event(events.StationMaintenance, station=station_id, cancel=cancel, **times)
        return self._send_event(event)

    def _has_state(self, station_id: str) -> bool:
        return any(self._reader.has_entry(kind, station_id) for kind in _STATE_KINDS)

    def _check_station(self, station_id: str, *, allow_former_id: bool = False) -> None:
        controls = self._reader.read_controls()
        if not (station_id in controls or station_id in self._sites or self._has_state(station_id)):
            raise SmogcastError(
                f"Station {station_id!r} is unknown. `smogcast stations list --all` has the ids."
            )
        current_id = resolve_station_id(controls, station_id)
        if current_id != station_id and not allow_former_id:
            raise SmogcastError(f"Station {station_id!r} was renamed to {current_id!r}.")

    def _send_event(self, event: events.StationEvent) -> bool:
        previous = self._reader.read_controls().get(event.station)
        with self._connections.use_bus() as bus:
            bus.send([encode_station_event(event)])
        return self._wait_until(lambda: self._reader.read_controls().get(event.station) != previous)

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + APPLY_TIMEOUT_SECONDS
        while not (is_met := condition()):
            if time.monotonic() > deadline or not self._reader.is_served(FORECASTER):
                break
            time.sleep(0.05)
        return is_met


def _create_event[E: events.StationEvent](event_type: type[E], **fields: Any) -> E:
    try:
        return event_type(**fields)
    except ValidationError as error:
        raise SmogcastError(f"Invalid command. {format_validation_error(error)}") from None
