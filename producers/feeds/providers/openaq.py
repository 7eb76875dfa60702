"""The OpenAQ v3 API: a location has sensors, and a sensor has hourly means."""

import math
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
import structlog
from pydantic import BaseModel

from smogcast.domain.stations import Site
from smogcast.domain.timestamps import DAY, HOUR, WINDOW_HOURS, format_timestamp
from smogcast.producers.feeds import base
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.errors import FeedError, PermanentFeedError
from smogcast.producers.feeds.providers import openaq_series
from smogcast.producers.feeds.providers.openaq_responses import (
    PAGE_SIZE,
    Flag,
    HourlyMean,
    Location,
    Page,
    Sensor,
)
from smogcast.producers.feeds.providers.openaq_series import SensorSeries
from smogcast.producers.plausibility import find_multi_hour_samples
from smogcast.runtime.settings.feeds import NetworkFeed

log = structlog.get_logger()

RATE_LIMITS: Final = {base.MINUTE: 55, HOUR: 1900}
MAX_PAGES: Final = 100
PM25_PARAMETER_ID: Final = 2
REVISION_HOURS: Final = 72
"""Each poll requests this many hours. Once a day, it requests the entire window."""


class OpenAqFeed(base.BaseNetworkFeed):
    poll_interval_seconds = 15 * base.MINUTE

    def __init__(self, config: NetworkFeed, context: FeedContext) -> None:
        super().__init__(config, context)
        url, api_key = context.settings.openaq_url, context.settings.openaq_key
        self._client = context.get_http_client("OpenAQ", url, RATE_LIMITS, api_key)
        self._locations, self._discovered_at = list[Location](), 0.0
        self._multi_hour_sensor_ids = set[int]()

    def discover_stations(self) -> dict[str, Site]:
        config, now, locations = self._config, self._clock.get_time(), list[Location]()
        if config.near:
            center, meters = "{:.4f},{:.4f}".format(*config.near), math.ceil(config.radius_km * 1e3)
            query = {"coordinates": center, "radius": meters, "parameters_id": PM25_PARAMETER_ID}
            for location in self._fetch_pages("/v3/locations", Location, mobile="false", **query):
                if location.last_time and location.last_time.timestamp() > now - 7 * DAY:
                    locations.append(location)
        for location_id in config.stations:
            if not (results := self._fetch_pages(f"/v3/locations/{location_id}", Location)):
                log.warning("unknown station", source=config.source, station=location_id)
            locations += results
        self._locations, self._discovered_at = locations, now
        return {str(location.id): location.site for location in locations}

    def get_measured_variables(self, source_id: str) -> set[str]:
        locations = (location for location in self._locations if str(location.id) == source_id)
        return {sensor.parameter for location in locations for sensor in location.sensors}

    def poll(self) -> Iterator[base.UpdateBatch]:
        if not self._locations or self._clock.get_time() > self._discovered_at + DAY:
            self.discover_stations()
        if not self._locations:
            raise PermanentFeedError("OpenAQ has none of these locations, or no PM2.5 nearby")
        synced_at, failures = self._store.get_fields("openaq"), list[FeedError]()
        cutoff = self._clock.get_time() - 2 * DAY
        expired = [station for station, time in synced_at.items() if time < cutoff]
        self._store.update_fields("openaq", {}, deleted_fields=expired)
        for location in self._locations:
            station, now = self._config.get_station_id(location.id), int(self._clock.get_time())
            is_full_sync, failure_count = now >= synced_at.get(station, 0) + DAY, len(failures)
            start = now - (WINDOW_HOURS if is_full_sync else REVISION_HOURS) * HOUR
            hours = self._fetch_hours(location, start, now, failures)
            yield {station: base.StationUpdate(hours, location.site)}
            if is_full_sync and len(failures) == failure_count:
                self._store.update_fields("openaq", {station: now})
        if failures:
            raise failures[0]

    def _fetch_hours(
        self, location: Location, start: int, end: int, failures: list[FeedError]
    ) -> base.HourlyValues:
        query = {"datetime_from": format_timestamp(start), "datetime_to": format_timestamp(end)}
        responses = []
        for sensor in location.sensors:
            if quantity := openaq_series.find_quantity(sensor.id, sensor.parameter, sensor.unit):
                path = f"/v3/sensors/{sensor.id}/hours"
                means = self._fetch_or_record(
                    f"sensor {sensor.id}", path, HourlyMean, query, failures
                )
                responses.append((sensor, quantity, means or []))
        flags: list[Flag] | None = []
        if any(mean.is_flagged for _, _, means in responses for mean in means):
            # The sensors' own route omits the flags of the entire location.
            path = f"/v3/locations/{location.id}/flags"
            query["datetime_from"] = format_timestamp(start - HOUR)
            flags = self._fetch_or_record(f"flags of {location.id}", path, Flag, query, failures)
        is_cpcb = location.is_monitor and openaq_series.is_in_india(location.site)
        sensors = [self._create_series(*response, flags, is_cpcb) for response in responses]
        return openaq_series.merge_series(openaq_series.convert_series(sensors, is_cpcb=is_cpcb))

    def _create_series(
        self,
        sensor: Sensor,
        quantity: str,
        means: list[HourlyMean],
        flags: list[Flag] | None,
        is_cpcb: bool,
    ) -> SensorSeries:
        """If `flags` is None, flagged hours are omitted: they are neither sent nor retracted."""
        means = [mean for mean in means if flags is not None or not mean.is_flagged]
        flags = [f for f in flags or () if not f.sensor_ids or sensor.id in f.sensor_ids]
        times = np.array([mean.end_time.timestamp() for mean in means], np.int64)
        values = np.array([mean.get_valid_value(flags) for mean in means], float)
        # Some providers declare daily means as hourly, which only their spacing reveals.
        is_coarse = find_multi_hour_samples(quantity, times)
        values[is_coarse] = math.nan
        is_multi_hour = is_coarse.any() or any(mean.is_multi_hour for mean in means)
        if is_multi_hour and sensor.id not in self._multi_hour_sensor_ids:
            self._multi_hour_sensor_ids.add(sensor.id)
            reason = f"its {quantity} values represent more than an hour each"
            log.warning("skipped sensor", sensor=sensor.id, reason=reason)
        series = SensorSeries(sensor.id, quantity, sensor.unit, times, values)
        maxima = np.array([mean.maximum or mean.value for mean in means], float)
        return openaq_series.mask_cpcb_faults(series, maxima) if is_cpcb else series

    def _fetch_or_record[T: BaseModel](
        self,
        label: str,
        path: str,
        model: type[T],
        query: dict[str, str],
        failures: list[FeedError],
    ) -> list[T] | None:
        """Append an error of this request alone to `failures`, so that it blocks no other."""
        try:
            return self._fetch_pages(path, model, **query)
        except FeedError as error:
            if isinstance(error, PermanentFeedError) and error.status not in (400, 422):
                raise
            failures.append(FeedError(f"{label}: {error}"))
            return None

    def _fetch_pages[T: BaseModel](self, path: str, model: type[T], **query: Any) -> list[T]:
        if not self._client.api_key:
            remedy = "Get a free one at https://explore.openaq.org/register."
            raise PermanentFeedError(f"OpenAQ needs an API key in SMOGCAST_OPENAQ_KEY. {remedy}")
        results: list[T] = []
        page_model = Page[model]  # type: ignore[valid-type]
        for page_number in range(1, MAX_PAGES + 1):
            try:
                page = self._client.fetch(
                    path,
                    lambda response: page_model.model_validate_json(response.body),
                    params=query | {"limit": PAGE_SIZE, "page": page_number},
                    headers={"X-API-Key": self._client.api_key},
                )
            except PermanentFeedError as error:
                if error.status == 404:
                    return results
                hint = ". Check SMOGCAST_OPENAQ_KEY." if error.status in (401, 403) else ""
                raise PermanentFeedError(f"{error}{hint}", error.status) from None
            if page.results == results:  # The route of flags ignores `limit` and `page`.
                return results
            results += page.results
            # `meta.found` may be text such as ">1000", so only a short page marks the end.
            if len(page.results) < page.limit:
                return results
        raise FeedError(f"OpenAQ returned more than {MAX_PAGES} pages for {path}")
