"""PurpleAir's API: outdoor sensors with two PM2.5 channels, corrected by the US EPA's equation."""

import math
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
import structlog
from numpy.typing import NDArray
from pydantic import BaseModel

from smogcast.domain.spatial.sectors import EARTH_RADIUS_KM
from smogcast.domain.stations import Site
from smogcast.domain.timestamps import DAY, HOUR, WINDOW_HOURS, format_timestamp
from smogcast.producers.feeds import base
from smogcast.producers.feeds.averaging import average_quantity
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.errors import FeedError, PermanentFeedError
from smogcast.producers.feeds.http_client import HttpResponse
from smogcast.producers.feeds.station_catalog import compute_distance_km, create_site
from smogcast.producers.plausibility import combine_channels
from smogcast.runtime.settings.feeds import NetworkFeed, Point

log = structlog.get_logger()

RATE_LIMITS: Final = {2: 1}
SAMPLE_SECONDS: Final = 10 * base.MINUTE
"""PurpleAir's own hourly means would not show how much of the hour they cover."""
GRACE_SECONDS: Final = 3 * base.MINUTE
"""Sensors upload every two minutes."""
RETRY_SECONDS: Final = 20 * base.MINUTE
"""An incomplete hour is requested by each poll for this long, and then with the next hour."""
MAX_NEAR_COUNT: Final = 100
"""Every row costs API points, and a city can have thousands of sensors."""
HISTORY_FIELDS: Final = ("pm2.5_atm_a", "pm2.5_atm_b", "humidity")
DEFAULT_HUMIDITY_PERCENT: Final = 50
_REMEDIES: Final = {
    402: ". Add points to the key at https://develop.purpleair.com.",
    403: ". Check SMOGCAST_PURPLEAIR_KEY, which must be a read key.",
}
Row = dict[str, Any]


class _Table(BaseModel):
    fields: list[str]
    data: list[list[float | str | None]]


class _Sensor(BaseModel):
    sensor_index: int
    name: str | None = None
    latitude: float | None = None
    longitude: float | None = None


def correct_pm25(pm25_atm: NDArray[Any], humidity: NDArray[Any]) -> NDArray[Any]:
    """Apply the equation of EPA's Fire and Smoke Map to hourly µg/m³ and the sensor's own % RH.

    A humidity that is NaN or out of range is replaced, which errs by at most 4.3 µg/m³.
    """
    humidity = np.where((humidity >= 0) & (humidity <= 100), humidity, DEFAULT_HUMIDITY_PERCENT)
    ambient = np.interp(pm25_atm, (30, 50), (0.524, 0.786)) * pm25_atm - 0.0862 * humidity + 5.75
    smoke = 2.966 + 0.69 * pm25_atm + 8.84e-4 * pm25_atm**2
    smoke_weight = np.interp(pm25_atm, (210, 260), (0, 1))
    corrected: NDArray[Any] = ambient + smoke_weight * (smoke - ambient)
    return corrected


class PurpleAirFeed(base.BaseNetworkFeed):
    poll_interval_seconds = 5 * base.MINUTE

    def __init__(self, config: NetworkFeed, context: FeedContext) -> None:
        super().__init__(config, context)
        url, api_key = context.settings.purpleair_url, context.settings.purpleair_key
        self._client = context.get_http_client("PurpleAir", url, RATE_LIMITS, api_key)
        self._sites, self._discovered_at = dict[str, Site](), 0.0

    def discover_stations(self) -> dict[str, Site]:
        config, near = self._config, self._config.near
        query: Row = {
            "show_only": ",".join(config.stations),
            "max_age": 0,
        }  # 0 disables the filter.
        if near:
            query = _compute_bounding_box(near, config.radius_km) | {"max_age": DAY}
        rows = self._fetch_rows("/v1/sensors", "name,latitude,longitude", location_type=0, **query)
        self._sites = {
            str(sensor.sensor_index): create_site(sensor.name, sensor.latitude, sensor.longitude)
            for sensor in map(_Sensor.model_validate, rows)
            if not near
            or compute_distance_km(near, sensor.latitude, sensor.longitude) <= config.radius_km
        }
        self._discovered_at = self._clock.get_time()
        for sensor_id in sorted(set(config.stations) - self._sites.keys()):
            reason = "it does not exist, or is private or indoors"
            log.warning("unknown station", source=config.source, station=sensor_id, reason=reason)
        return dict(self._sites)

    def get_measured_variables(self, source_id: str) -> set[str]:
        return {"pm25"}

    def poll(self) -> Iterator[base.UpdateBatch]:
        if not self._sites or self._clock.get_time() > self._discovered_at + DAY:
            self.discover_stations()
        if not self._sites:
            raise PermanentFeedError("PurpleAir has no public outdoor sensor for this feed")
        if self._config.near and len(self._sites) > MAX_NEAR_COUNT:
            raise PermanentFeedError(
                f"radius_km={self._config.radius_km:g} selects {len(self._sites)} sensors, "
                f"over the limit of {MAX_NEAR_COUNT}. Reduce it, or list the `stations`."
            )
        failures = list[FeedError]()
        for sensor_id in self._sites:
            try:
                yield from self._sync_sensor(sensor_id)
            except FeedError as error:  # One failing sensor must not block the others.
                if isinstance(error, PermanentFeedError) and error.status != 404:
                    raise
                failures.append(FeedError(f"sensor {sensor_id}: {error}"))
        if failures:
            raise failures[0]

    def _sync_sensor(self, sensor_id: str) -> Iterator[base.UpdateBatch]:
        """Request the hours after the last complete one, so that no row is paid for twice."""
        station, now = self._config.get_station_id(sensor_id), int(self._clock.get_time())
        state = self._store.get_fields(state_name := f"purpleair:{sensor_id}:{station}")
        end = (now - GRACE_SECONDS) // HOUR * HOUR
        start = max(state.get("complete_until", 0), end - WINDOW_HOURS * HOUR)
        if start >= end or state.get("checked_at", 0) >= end + RETRY_SECONDS:
            return
        rows = self._fetch_rows(
            f"/v1/sensors/{sensor_id}/history",
            ",".join(HISTORY_FIELDS),
            start_timestamp=start,
            end_timestamp=end,
            average=SAMPLE_SECONDS // base.MINUTE,
        )
        # `time_stamp` is the start of a row's period, and the rows are unsorted.
        samples = {
            int(time) + SAMPLE_SECONDS: [
                base.parse_finite_float(row[key]) for key in HISTORY_FIELDS
            ]
            for row in rows
            if (time := base.parse_finite_float(row.get("time_stamp"))) and start <= time < end
        }
        yield {
            station: base.StationUpdate(_compute_hours(station, samples), self._sites[sensor_id])
        }
        complete_until = max(samples, default=start) // HOUR * HOUR
        self._store.update_fields(state_name, {"complete_until": complete_until, "checked_at": now})

    def _fetch_rows(self, path: str, fields: str, **query: Any) -> list[Row]:
        if not self._client.api_key:
            remedy = "Create one at https://develop.purpleair.com."
            raise PermanentFeedError(f"PurpleAir needs a key in SMOGCAST_PURPLEAIR_KEY. {remedy}")

        def parse_rows(response: HttpResponse) -> list[Row]:
            table = _Table.model_validate_json(response.body)
            if missing := set(fields.split(",")).difference(table.fields):
                raise ValueError(f"the response lacks the fields {sorted(missing)}")
            return [dict(zip(table.fields, row, strict=True)) for row in table.data]

        params, headers = query | {"fields": fields}, {"X-API-Key": self._client.api_key}
        try:
            return self._client.fetch(path, parse_rows, params=params, headers=headers)
        except PermanentFeedError as error:
            remedy = _REMEDIES.get(error.status or 0, "")
            raise PermanentFeedError(f"{error}{remedy}", error.status) from None


def _compute_bounding_box(center: Point, radius_km: float) -> dict[str, float]:
    (latitude, longitude), half_height = center, math.degrees(radius_km / EARTH_RADIUS_KM)
    half_width = half_height / max(math.cos(math.radians(abs(latitude) + half_height)), 1e-6)
    return {
        "nwlat": min(latitude + half_height, 90),
        "selat": max(latitude - half_height, -90),
        "nwlng": max(longitude - half_width, -180),
        "selng": min(longitude + half_width, 180),
    }


def _compute_hours(station: str, samples: dict[int, list[float | None]]) -> base.HourlyValues:
    """Average `samples`, the `HISTORY_FIELDS` by end time, and then check and correct the hours."""
    if not samples:
        return {}
    times, columns = np.array(list(samples), np.int64), np.array(list(samples.values()), np.float32)
    (ends, channel_a), (_, channel_b), (_, humidity) = (
        average_quantity(quantity, times, column, step=SAMPLE_SECONDS)
        for quantity, column in zip(("pm25", "pm25", "humidity"), columns.T, strict=True)
    )
    means, is_disagreeing = combine_channels(channel_a, channel_b)
    if is_disagreeing.any():
        hour_count, newest = (
            int(is_disagreeing.sum()),
            format_timestamp(int(ends[is_disagreeing][-1])),
        )
        log.warning("channels disagree", station=station, hours=hour_count, to=newest)
    corrected = correct_pm25(means, humidity).tolist()
    return {end: {"pm25": value} for end, value in zip(ends.tolist(), corrected, strict=True)}
