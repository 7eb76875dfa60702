"""Sensor.Community: the last five minutes from its API, and past days from its archive."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Final

import structlog
from pydantic import AliasPath, BaseModel, Field, TypeAdapter, ValidationError

from smogcast.domain.stations import Site
from smogcast.domain.timestamps import DAY, HOUR, WINDOW_HOURS
from smogcast.producers.feeds import base
from smogcast.producers.feeds.averaging import Series, average_series
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.errors import FeedError, PermanentFeedError
from smogcast.producers.feeds.http_client import HttpResponse, decompress_body
from smogcast.producers.feeds.sample_buffer import Sample, SampleBuffer
from smogcast.producers.feeds.station_catalog import create_site
from smogcast.runtime.settings.feeds import NetworkFeed

log = structlog.get_logger()

RATE_LIMITS: Final = {1: 5}
"""Self-imposed: the volunteer-run servers publish no limit."""
VALUE_TYPES: Final = {"pm25": "P2", "pm10": "P1"}
ARCHIVE_BUDGET_SECONDS: Final = base.MINUTE
"""After this, a poll starts no further sensor's backfill, or it would miss live samples."""
_ROWS_ADAPTER: Final = TypeAdapter(list[dict[str, Any]])


class _Measurement(BaseModel):
    timestamp: datetime
    sensor_id: int = Field(validation_alias=AliasPath("sensor", "id"))
    sensor_type: str = Field(validation_alias=AliasPath("sensor", "sensor_type", "name"))
    location: dict[str, Any]
    items: list[dict[str, Any]] = Field(validation_alias="sensordatavalues")

    @property
    def values(self) -> base.Values:
        return _parse_values({item.get("value_type"): item.get("value") for item in self.items})

    @property
    def site(self) -> Site:
        degrees = map(base.parse_finite_float, map(self.location.get, ("latitude", "longitude")))
        return create_site(f"{self.sensor_type} {self.sensor_id}", next(degrees), next(degrees))


class SensorCommunityFeed(base.BaseNetworkFeed):
    poll_interval_seconds = 3 * base.MINUTE

    def __init__(self, config: NetworkFeed, context: FeedContext) -> None:
        super().__init__(config, context)
        settings, get_client = context.settings, context.get_http_client
        self._api = get_client("Sensor.Community", settings.sensor_community_url, RATE_LIMITS)
        archive_url = settings.sensor_community_archive_url
        self._archive = get_client("Sensor.Community's archive", archive_url, RATE_LIMITS)
        self._buffer, self._checked_ids = SampleBuffer(config.name, context), set[str]()
        self._sensors = base.ExpiringMap[str, _Measurement](context.clock, 7 * DAY)
        self._synced_at = base.ExpiringMap[str, float](context.clock)
        self._discovered_values: dict[str, base.Values] = {}

    def discover_stations(self) -> dict[str, Site]:
        rows = {str(row.sensor_id): row for row in self._fetch_latest([])}
        self._discovered_values = {sensor_id: row.values for sensor_id, row in rows.items()}
        return {sensor_id: row.site for sensor_id, row in rows.items()}

    def get_measured_variables(self, source_id: str) -> set[str]:
        values = self._discovered_values.get(source_id, {})
        return {name for name, value in values.items() if math.isfinite(value)}

    def poll(self) -> Iterator[base.UpdateBatch]:
        started_at, failures = self._clock.get_time(), list[FeedError]()
        rows = [(self._config.get_station_id(r.sensor_id), r) for r in self._fetch_latest(failures)]
        self._buffer.add_samples(
            Sample(station, _to_unix_time(row.timestamp), row.values) for station, row in rows
        )
        self._sensors.update(rows)
        sites = {station: row.site for station, row in self._sensors.items()}
        yield from self._buffer.close_hours(started_at, sites)
        deadline = self._clock.get_time() + ARCHIVE_BUDGET_SECONDS
        for station in sorted(sites, key=lambda station: self._synced_at.get(station, 0)):
            now = self._clock.get_time()
            if self._synced_at.get(station, 0) + HOUR <= now < deadline:
                self._synced_at[station] = now
                yield from self._sync_archive(station, failures)
        if failures:
            raise failures[0]
        if not sites:
            raise FeedError("Sensor.Community has no outdoor PM2.5 in the last five minutes")

    def _fetch_latest(self, failures: list[FeedError]) -> list[_Measurement]:
        config, measurements = self._config, []
        if config.near:
            area = ",".join(map(str, (*config.near, config.radius_km)))
            measurements = self._api.fetch(f"/airrohr/v1/filter/area={area}", _parse_measurements)
        for sensor_id in config.stations:
            try:
                rows = self._api.fetch(f"/airrohr/v1/sensor/{sensor_id}/", _parse_measurements)
            except FeedError as error:
                failures.append(FeedError(f"sensor {sensor_id}: {error}"))
                continue
            measurements += rows
            if sensor_id not in self._checked_ids and (not rows or rows[0].location.get("indoor")):
                reason = "the sensor is indoors" if rows else "no PM2.5 in the last five minutes"
                station = config.get_station_id(sensor_id)
                log.warning("no current forecast", station=station, reason=reason)
            self._checked_ids.add(sensor_id)
        return [row for row in measurements if not row.location.get("indoor")]

    def _sync_archive(self, station: str, failures: list[FeedError]) -> Iterator[base.UpdateBatch]:
        """Read new archive files. Each appears a day later, and fills in missed hours."""
        now, sensor = int(self._clock.get_time()), self._sensors[station]
        today, state_name = now // DAY * DAY, f"archived:{station}"
        fetched_days = set(map(int, self._store.get_fields(state_name)))
        days = range(today - WINDOW_HOURS * HOUR, today, DAY)
        series: Series = defaultdict(dict)
        final_days, max_failures = {}, len(failures) + 3
        for day in reversed(days):
            if day in fetched_days or len(failures) >= max_failures:
                continue
            try:
                samples = self._fetch_day(sensor, day, now)
            except FeedError as error:  # One bad file must not block the others.
                failures.append(error)
                continue
            for time, values in samples:
                for name, value in values.items():
                    series[name][time] = value
            if samples or day < today - 2 * DAY:
                final_days[day] = True
        hours = average_series(series, self._buffer.get_hour_offset(station))
        yield {station: base.StationUpdate(hours, sensor.site)}
        self._store.update_fields(state_name, final_days, fetched_days.difference(days))

    def _fetch_day(self, sensor: _Measurement, day: int, now: int) -> list[tuple[int, base.Values]]:
        date, today = (datetime.fromtimestamp(time, UTC).date() for time in (day, now))
        path = f"/{date}/{date}_{sensor.sensor_type.lower()}_sensor_{sensor.sensor_id}.csv"
        # Some time after New Year, the previous year is compressed and moved to a directory.
        for candidate in [path] if date.year == today.year else [path, f"/{date.year}{path}.gz"]:
            try:
                return self._archive.fetch(candidate, _parse_day_file)
            except PermanentFeedError as error:
                if error.status != 404:
                    raise FeedError(str(error)) from None
        return []


def _parse_values(row: dict[Any, Any]) -> base.Values:
    numbers = {name: base.parse_finite_float(row.get(key)) for name, key in VALUE_TYPES.items()}
    return {name: value for name, value in numbers.items() if value is not None}


def _to_unix_time(time: datetime) -> int:
    return int(time.replace(tzinfo=time.tzinfo or UTC).timestamp())


def _parse_measurements(response: HttpResponse) -> list[_Measurement]:
    measurements = []
    for row in _ROWS_ADAPTER.validate_json(response.body):
        try:
            measurements.append(_Measurement.model_validate(row))
        except ValidationError:  # Anyone can post, so one malformed row must not fail the others.
            log.warning("skipped malformed measurement", source="sensor-community")
    return [measurement for measurement in measurements if "pm25" in measurement.values]


def _parse_day_file(response: HttpResponse) -> list[tuple[int, base.Values]]:
    text = decompress_body(response.body).decode()
    try:
        rows = list(csv.DictReader(io.StringIO(text), delimiter=";"))
        if not rows or None in rows[-1].values():
            raise ValueError("truncated CSV")
        times = [_to_unix_time(datetime.fromisoformat(row["timestamp"])) for row in rows]
        return list(zip(times, map(_parse_values, rows), strict=True))
    except (csv.Error, KeyError, TypeError) as error:
        raise ValueError("malformed archive file") from error
