"""Why a station has no usable forecast, for the API and for `smogcast stations show`."""

import time
from collections.abc import Collection
from functools import cache
from math import ceil
from pathlib import Path
from typing import Final, Literal, NamedTuple

import numpy as np

from smogcast.domain.quality_control import MIN_RECENT_VALUE_COUNT, RECENT_HOURS
from smogcast.domain.sensor_health import HEALTHY
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.station_controls import NO_CONTROL, StationControls, resolve_station_id
from smogcast.domain.station_events import StationControl
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import WINDOW_HOURS, format_timestamp
from smogcast.domain.variables import COLUMNS, LABELS, POLLUTANTS, Pollutant
from smogcast.runtime.settings import Settings
from smogcast.streaming.state.keys import PENDING_READING_KIND
from smogcast.streaming.state.reader import StateReader

NoForecastCause = Literal[
    "renamed", "retired", "unlisted", "unknown", "unconfirmed_reading", "maintenance",
    "pollutant_not_measured", "pollutant_disabled", "insufficient_history", "awaiting_reading",
    "faulty_sensor",
]  # fmt: skip
_load_registry: Final = cache(StationRegistry)


class Diagnosis(NamedTuple):
    cause: NoForecastCause
    reason: str
    """Completes the sentence "The station has no forecast: ...", without the full stop."""


def diagnose_station(
    reader: StateReader, settings: Settings, station_id: str, pollutant: Pollutant
) -> Diagnosis | None:
    """Return why the station's newest hour has no usable forecast, or None if it has one.

    With `maintenance`, `faulty_sensor` and `insufficient_history`, an earlier or unreliable
    forecast may be stored.
    """
    controls = reader.read_controls()
    if diagnosis := _diagnose_control(controls, station_id):
        return diagnosis
    if settings.listed_stations_only and not _is_listed(settings.stations, station_id):
        reason = "it is not in the stations file, and `listed_stations_only` is set"
        return Diagnosis("unlisted", reason)
    control = controls.get(station_id, NO_CONTROL)
    (window,) = reader.read_windows([station_id])
    if window is None:
        return _diagnose_missing_window(reader, station_id, control)
    forecast = reader.read_latest_forecast(station_id, pollutant)
    enabled = [pollutant] if forecast else settings.pollutants
    if diagnosis := _diagnose_window(window, control, pollutant, enabled):
        return diagnosis
    if forecast is None or control.status == "reset":
        return Diagnosis(
            "awaiting_reading",
            f"it has enough history, and the first {LABELS[pollutant]} reading after "
            f"{format_timestamp(window.origins[COLUMNS[pollutant]] or window.newest_time)} "
            "without `backfill` will be forecast",
        )
    if (health := forecast.inputs.health or HEALTHY).state == "faulty":
        reason = f"its {LABELS[pollutant]} sensor is faulty (cause={health.cause})"
        return Diagnosis("faulty_sensor", f"{reason}, so the published forecast is unreliable")
    return None


def _is_listed(stations_path: Path | None, station_id: str) -> bool:
    (registry := _load_registry(stations_path)).refresh()
    return station_id in registry.sites


def _diagnose_control(controls: StationControls, station_id: str) -> Diagnosis | None:
    match controls.get(station_id, NO_CONTROL).status:
        case "renamed":
            current_id = resolve_station_id(controls, station_id)
            return Diagnosis("renamed", f"it was renamed to {current_id!r}")
        case "retired":
            return Diagnosis("retired", "it is retired; `smogcast stations reset` reactivates it")
    return None


def _diagnose_missing_window(
    reader: StateReader, station_id: str, control: StationControl
) -> Diagnosis:
    if reader.has_entry(PENDING_READING_KIND, station_id):
        reason = "its first reading awaits confirmation by a reading for another hour"
        return Diagnosis("unconfirmed_reading", reason)
    if control.status == "reset":
        reason = f"it was reset, and has 0 of {MIN_RECENT_VALUE_COUNT} hours so far"
        return Diagnosis("insufficient_history", reason)
    return Diagnosis("unknown", "it is unknown: the forecaster holds no reading with this id")


def _diagnose_window(
    window: SlidingWindow,
    control: StationControl,
    pollutant: Pollutant,
    enabled_pollutants: Collection[Pollutant],
) -> Diagnosis | None:
    newest_time, label = window.newest_time, LABELS[pollutant]
    # A station may be switched off, so that its newest hour precedes the period.
    period = control.find_maintenance(newest_time) or control.find_maintenance(ceil(time.time()))
    if period:
        start, end = map(format_timestamp, period)
        return Diagnosis("maintenance", f"it is in maintenance from {start} to {end}")
    values = window.to_array(newest_time)
    is_measured = dict(zip(POLLUTANTS, (~np.isnan(values)).any(axis=0), strict=False))
    if not is_measured[pollutant]:
        names = ", ".join(LABELS[name] for name in POLLUTANTS if is_measured[name])
        reason = f"it has reported no {label} in {WINDOW_HOURS} hours"
        return Diagnosis("pollutant_not_measured", f"{reason}, only {names or 'weather'}")
    if pollutant not in enabled_pollutants:
        reason = f"{pollutant} is not in the setting pollutants={','.join(enabled_pollutants)}"
        return Diagnosis("pollutant_disabled", reason)
    control.mask_maintenance(values, newest_time)
    count = int((~np.isnan(values[-RECENT_HOURS:, COLUMNS[pollutant]])).sum())
    if count < MIN_RECENT_VALUE_COUNT:
        return Diagnosis(
            "insufficient_history",
            f"it has {count} of {MIN_RECENT_VALUE_COUNT} hours so far; a forecast needs {label} "
            f"for {MIN_RECENT_VALUE_COUNT} of the last {RECENT_HOURS} hours",
        )
    return None
