"""Publishes station updates as events: the weather forecast first, then each changed hour."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, Final

import numpy as np
import structlog

from smogcast.domain import quality_control
from smogcast.domain.stations import Site
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, format_timestamp
from smogcast.domain.validation import is_in_range
from smogcast.domain.variables import POLLUTANTS
from smogcast.producers.feeds.base import ExpiringMap, HourlyValues, UpdateBatch, Values
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.unit_check import UnitCheck
from smogcast.producers.feeds.weather.open_meteo import WeatherSeries, get_grid_points
from smogcast.producers.serialization import encode_reading, encode_weather_run

log = structlog.get_logger()

STALE_SECONDS: Final = 6 * HOUR
MODELED_MARKER: Final = "modelled"
"""Stored among an hour's sent values once its modeled weather has been sent."""


class ReadingPublisher:
    def __init__(self, context: FeedContext) -> None:
        self._context, self._store, self._clock = context, context.store, context.clock
        self._last_warnings = ExpiringMap[tuple[str, str], str | None](context.clock)
        self._unit_check = UnitCheck(context.clock)

    def publish_updates(self, updates: UpdateBatch) -> None:
        """Send the values that differ from those sent before. Blocks until they are stored."""
        weather = self.fetch_weather({station: update.site for station, update in updates.items()})
        for station, update in updates.items():
            sent = self._publish_station(station, update.hours, weather.get(station))
            self.check_history(station, {time for time in sent if "pm25" in sent[time]})

    def fetch_weather(self, sites: Mapping[str, Site]) -> dict[str, WeatherSeries]:
        """Register `sites` and return their weather, which `WeatherFeed` then leaves to us."""
        sites = self._context.catalog.register_stations(sites)
        if not self._context.weather:
            return {}
        for station in sites.keys() - get_grid_points(sites).keys():
            self._warn_once("no weather", station, "the stations file has no coordinates for it")
        for station in sites:
            self._store.update_fields(f"fed:{station}", {"weather": True}, ttl_seconds=3 * HOUR)
        return self._context.weather.fetch_series(sites)

    def check_history(self, station: str, pm25_times: set[int]) -> None:
        """Log the reason if the PM2.5 sent for `pm25_times` cannot yield a current forecast."""
        min_count = quality_control.MIN_RECENT_VALUE_COUNT
        if _count_recent_hours(pm25_times) < min_count:  # Another producer may have sent more.
            window = self._context.read_window_values(station)
            pm25_times = pm25_times | {time for time in window if "pm25" in window[time]}
        newest_time, reason = max(pm25_times, default=0), None
        if not pm25_times:
            reason = "the provider has reported no valid hour of PM2.5"
        elif (count := _count_recent_hours(pm25_times)) < min_count:
            requirement = quality_control.describe_history_requirement("pm25")
            reason = f"{requirement}, and it has {count} up to {format_timestamp(newest_time)}"
        elif self._clock.get_time() - newest_time > STALE_SECONDS:
            reason = f"the newest complete hour of PM2.5 ended at {format_timestamp(newest_time)}"
        self._warn_once("no current forecast", station, reason)

    def _publish_station(
        self, station: str, hours: HourlyValues, weather: WeatherSeries | None
    ) -> HourlyValues:
        """Return all values sent for the station in the last 30 days, including these."""
        state_name, now = f"sent:{station}", self._clock.get_time()
        sent = {int(time): values for time, values in self._store.get_fields(state_name).items()}
        previous_origin, _ = _find_live_times(sent)
        hours, mismatches = self._unit_check.filter_hours(station, hours, sent)
        problems = [
            f"{m.describe_problem()}, but plausible in {' or '.join(m.alternatives)}"
            for m in mismatches
        ]
        self._warn_once("withheld values", station, "; ".join(problems))
        changes: dict[int, dict[str, Any]] = {}
        invalid_counts: Counter[str] = Counter()
        for time, values in hours.items():
            sent_values = sent.get(time, {})
            if time <= now and (fields := _apply_changes(sent_values, values, invalid_counts)):
                sent[time], changes[time] = sent_values, fields
        if weather:
            measured = set[str]().union(*sent.values())
            for time, sent_values in sent.items():
                if MODELED_MARKER not in sent_values and weather.get_values(time):
                    sent_values[MODELED_MARKER] = True
                    changes[time] = changes.get(time, {}) | weather.impute_values(time, measured)

        origin, live_times = _find_live_times(sent)
        events = []
        if weather and origin > previous_origin:
            events.append((station, encode_weather_run(station, weather.forecast)))
        for time, fields in sorted(changes.items()):
            if fields:
                is_backfill = time < origin and time not in live_times
                events.append((station, encode_reading(station, time, fields, is_backfill)))
        # A crash between sending and saving only resends the same values.
        self._context.send_events(events)
        cutoff = max(sent, default=0) - (WINDOW_HOURS + 24) * HOUR
        expired_times = [time for time in sent if time < cutoff]
        self._store.update_fields(state_name, {time: sent[time] for time in changes}, expired_times)
        if events:
            details = {"out_of_range": dict(invalid_counts)} if invalid_counts else {}
            newest = format_timestamp(max(changes))
            log.info("sent readings", station=station, hours=len(changes), to=newest, **details)
        return sent

    def _warn_once(self, event: str, station: str, reason: str | None) -> None:
        if reason and reason != self._last_warnings.get((event, station)):
            log.warning(event, station=station, reason=reason)
        self._last_warnings[event, station] = reason


def _apply_changes(sent: Values, values: Values, invalid_counts: Counter[str]) -> dict[str, Any]:
    """Update `sent` with `values`, and return the reading fields that have the same effect."""
    fields: dict[str, Any] = {}
    for name, value in values.items():
        if is_in_range(name, value):
            if sent.get(name) != (rounded := round(float(value), 3)):
                sent[name] = fields[name] = rounded
            continue
        if not math.isnan(value):
            invalid_counts[name] += 1
        if sent.pop(name, None) is not None:
            fields.setdefault("retract", []).append(name)
    return fields


def _find_live_times(sent: HourlyValues) -> tuple[int, set[int]]:
    """Return the newest hour of PM2.5 (else of any pollutant), and each pollutant's unless stale.

    A pollutant that lags behind the others still needs a forecast from its newest hour.
    """
    newest = {name: max((t for t in sent if name in sent[t]), default=0) for name in POLLUTANTS}
    origin = newest["pm25"] or max(newest.values())
    return origin, {time for time in newest.values() if time > origin - STALE_SECONDS}


def _count_recent_hours(times: Collection[int]) -> int:
    array = np.array(sorted(times), np.int64)
    return int(quality_control.count_recent_values(array, array[-1:]).sum())
