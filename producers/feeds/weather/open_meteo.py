"""Open-Meteo's forecasts and recent hours, fetched once per grid point for all its stations."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched
from threading import Lock
from typing import Any, Final, NamedTuple

import numpy as np
import structlog
from pydantic import BaseModel, TypeAdapter

from smogcast.domain.arrays import select_columns
from smogcast.domain.stations import Site
from smogcast.domain.timestamps import DAY, HOUR, WINDOW_HOURS
from smogcast.domain.variables import WEATHER_VARIABLES
from smogcast.domain.weather import WeatherRun, build_weather_inputs
from smogcast.producers.feeds.base import MINUTE, Clock, ExpiringMap, Values
from smogcast.producers.feeds.errors import FeedError
from smogcast.producers.feeds.http_client import HttpClient, HttpResponse
from smogcast.runtime.failures import clear_failure, report_failure
from smogcast.runtime.settings.feeds import Point

log = structlog.get_logger()

PARAMETERS: Final = {
    "temperature": "temperature_2m", "pressure": "surface_pressure", "dew_point": "dew_point_2m",
    "rain": "precipitation", "wind_speed": "wind_speed_10m", "wind_direction": "wind_direction_10m",
}  # fmt: skip
"""Open-Meteo's name for each weather variable. An unlisted variable is missing from its runs."""
COMPONENT: Final = "feed.weather"
FREE_RATE_LIMITS: Final = {MINUTE: 500, HOUR: 4500, DAY: 9500}
GRID_DEGREES: Final = 0.05
MAX_POINTS_PER_REQUEST: Final = 50
LOOKBACK_SECONDS: Final = 12 * HOUR
"""A published run starts this long before its issue time, because readings may be hours late."""


class _PointForecast(BaseModel):
    hourly: dict[str, list[float | None]]


_ADAPTER: Final = TypeAdapter[Any](_PointForecast | list[_PointForecast])


def get_grid_points(sites: Mapping[str, Site]) -> dict[str, Point]:
    """Return the nearest grid point of each station that has coordinates."""
    return {
        station: (_round_to_grid(site.latitude), _round_to_grid(site.longitude))
        for station, site in sites.items()
        if site.latitude is not None and site.longitude is not None
    }


def _round_to_grid(degrees: float) -> float:
    return round(round(degrees / GRID_DEGREES) * GRID_DEGREES, 2)


def fetch_runs(
    client: HttpClient, points: Sequence[Point], issued_at: int, forecast_days: int, **query: Any
) -> Iterator[tuple[Point, WeatherRun]]:
    """Fetch a run for each point. `query` holds additional API parameters. Raises FeedError."""
    query |= {"hourly": ",".join(PARAMETERS.values()), "forecast_days": forecast_days}
    query |= {"wind_speed_unit": "ms", "timeformat": "unixtime", "timezone": "GMT"}
    query |= {"apikey": client.api_key} if client.api_key else {}
    # The rate limit counts one request per point and per 14 days.
    cost_per_point = math.ceil((query.get("past_days", 0) + forecast_days) / 14)
    for batch in batched(points, MAX_POINTS_PER_REQUEST, strict=False):
        latitudes, longitudes = (",".join(map(str, axis)) for axis in zip(*batch, strict=True))
        params = {"latitude": latitudes, "longitude": longitudes, **query}
        parse = partial(_parse_runs, batch, issued_at)
        yield from client.fetch("/v1/forecast", parse, cost_per_point * len(batch), params=params)


def _parse_runs(
    points: Sequence[Point], issued_at: int, response: HttpResponse
) -> list[tuple[Point, WeatherRun]]:
    document, runs = _ADAPTER.validate_json(response.body), []
    for forecast in document if isinstance(document, list) else [document]:
        rows = np.array([forecast.hourly.get(key) for key in ("time", *PARAMETERS.values())], float)
        if rows.ndim != 2 or not (np.abs(rows[0] - issued_at) < 2 * WINDOW_HOURS * HOUR).all():
            raise ValueError("the response's times are outside the requested period")
        values = select_columns(rows[1:].T, tuple(PARAMETERS), WEATHER_VARIABLES)
        runs.append(WeatherRun.from_values(issued_at, rows[0].astype(np.int64), values, False))
    return list(zip(points, runs, strict=True))


def trim_run(run: WeatherRun, start_time: int) -> WeatherRun:
    """Drop the hours before `start_time`, but keep at least one."""
    count = min(max((start_time - run.start) // HOUR, 0), len(run.values) - 1)
    return WeatherRun(run.issued_at, run.start + count * HOUR, run.values[count:])


class WeatherSeries(NamedTuple):
    """The modeled weather at one grid point, from 30 days ago to the end of the forecast."""

    run: WeatherRun

    @property
    def forecast(self) -> WeatherRun:
        return trim_run(self.run, self.run.issued_at - LOOKBACK_SECONDS)

    def get_values(self, time: int) -> Values:
        """Return the available values for the hour that ends at `time`."""
        row = build_weather_inputs([self.run], np.array([time - HOUR]), 1)[0, 0]
        pairs = zip(WEATHER_VARIABLES, row.tolist(), strict=True)
        return {name: round(value, 2) for name, value in pairs if not math.isnan(value)}

    def impute_values(self, time: int, measured_names: Container[str]) -> Values:
        """Return the values to add to a reading: only of variables that the station never measures.

        A model is biased relative to an instrument, so it must not fill that instrument's gaps.
        """
        values = self.get_values(time)
        return {name: value for name, value in values.items() if name not in measured_names}

    def merge_run(self, new_run: WeatherRun) -> WeatherSeries:
        runs = trim_run(self.run, new_run.issued_at - (WINDOW_HOURS + 24) * HOUR), new_run
        times = np.concatenate([run.start + HOUR * np.arange(len(run.values)) for run in runs])
        values = np.concatenate([run.values for run in runs])
        return WeatherSeries(WeatherRun.from_values(new_run.issued_at, times, values, False))


class WeatherCache:
    def __init__(self, client: HttpClient, forecast_days: int, clock: Clock) -> None:
        self._client, self._forecast_days, self._clock = client, forecast_days, clock
        self._series = ExpiringMap[Point, WeatherSeries](clock, 7 * DAY)
        self._lock, self._retry_at = Lock(), 0.0
        self.last_error: FeedError | None = None

    def fetch_series(self, sites: Mapping[str, Site]) -> dict[str, WeatherSeries]:
        """Return the series by station. An outage leaves them stale and sets `last_error`."""
        points = get_grid_points(sites)
        with self._lock:
            if self._clock.get_time() >= self._retry_at:
                try:
                    self._refresh_points(set(points.values()))
                    self.last_error = None
                    if points:
                        clear_failure(COMPONENT)
                except FeedError as error:
                    log.warning("weather refresh failed", reason=str(error))
                    report_failure(COMPONENT, str(error))
                    self.last_error, self._retry_at = error, self._clock.get_time() + 5 * MINUTE
            return {name: self._series[p] for name, p in points.items() if p in self._series}

    def _refresh_points(self, points: set[Point]) -> None:
        now, cache = int(self._clock.get_time()), self._series
        # Refresh hourly, or as often as the free tier's daily limit allows.
        max_age = max(50 * MINUTE, 0 if self._client.api_key else len(cache) * DAY // 7000)
        ages = {p: now - cache[p].run.issued_at if p in cache else now for p in points}
        if stale_points := sorted(point for point, age in ages.items() if age >= max_age):
            days = min(max(ages.values()) // DAY + 1, WINDOW_HOURS // 24 + 1)
            runs = fetch_runs(self._client, stale_points, now, self._forecast_days, past_days=days)
            for point, run in runs:
                cache[point] = cache[point].merge_run(run) if point in cache else WeatherSeries(run)
