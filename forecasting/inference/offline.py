"""Forecast messages from a `History`, for use without a stream."""

import time
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Final

import numpy as np
import structlog

from smogcast.domain.arrays import IntArray
from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.quality_control import (
    count_recent_values,
    describe_history_requirement,
    has_enough_history,
)
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import DAY, format_timestamp
from smogcast.domain.weather import NO_WEATHER_RUN, WeatherArchive
from smogcast.forecasting.data.history import History, SpatialHistory
from smogcast.forecasting.inference.predictor import Predictor
from smogcast.forecasting.inference.serialization import ForecastRequest, create_forecast_messages

log = structlog.get_logger()
MAX_LOGGED_STATIONS: Final = 20


def find_stale_stations(origins: Mapping[str, int]) -> dict[str, int]:
    """Return the age in days of each origin that is a day or more before the latest one."""
    latest = max(origins.values())
    ages = {station: (latest - origin) // DAY for station, origin in origins.items()}
    return {station: age for station, age in ages.items() if age}


def _select_last_readings(history: History) -> dict[str, int]:
    """Return the reading index of each station's last value, if a forecast can start from it."""
    last_readings, skipped = {}, {}
    for station, readings in history.group_by_station().items():
        times = history.times[readings]
        if has_enough_history(times, times[-1:])[0]:
            last_readings[station] = int(readings[-1])
        else:
            count, last_time = count_recent_values(times, times[-1:])[0], int(times[-1])
            skipped[station] = f"{station!r} has {count} up to {format_timestamp(last_time)}"
    requirement = describe_history_requirement(history.pollutant)
    details = "; ".join(islice(skipped.values(), MAX_LOGGED_STATIONS))
    if not last_readings:
        remedy = f" {details}. To forecast from an earlier hour, set --until." if details else ""
        raise InsufficientDataError(f"No station has enough readings: {requirement}.{remedy}")
    if skipped:
        log.warning(f"skipped stations: {requirement}", count=len(skipped), stations=details)
    return last_readings


def generate_latest_forecasts(
    predictor: Predictor, history: History, weather: WeatherArchive, stations: StationRegistry
) -> Iterator[bytes]:
    """Yield a forecast from each station's last reading, and log skipped and stale stations.

    Raises InsufficientDataError if no station has enough recent readings.
    """
    readings = np.array(list(_select_last_readings(history).values()))
    issue_times = [int(time.time())] * len(readings)
    requests = _create_requests(history, weather, stations, readings, issue_times)
    if ages := find_stale_stations({request.station: request.origin for request in requests}):
        details = (f"{station!r} by {age} d" for station, age in ages.items())
        log.warning(
            "the readings of these stations ended before the others', so their forecasts are stale",
            count=len(ages),
            stations="; ".join(islice(details, MAX_LOGGED_STATIONS)),
        )
    if weather.runs and (count := sum(request.weather is NO_WEATHER_RUN for request in requests)):
        log.warning("no weather forecast was issued at or before the origin", stations=count)
    messages = _generate_messages(predictor, history, weather, stations, readings, requests)
    for request, message in zip(requests, messages, strict=True):
        if message:
            yield message
        else:
            log.error("skipped station: its forecast is not a number", station=request.station)


def generate_forecasts(
    predictor: Predictor,
    history: History,
    weather: WeatherArchive,
    stations: StationRegistry,
    readings: IntArray,
    issue_times: list[int],
) -> Iterator[bytes | None]:
    """Yield the result of `create_forecast_messages` with each of `readings` as the origin."""
    requests = _create_requests(history, weather, stations, readings, issue_times)
    return _generate_messages(predictor, history, weather, stations, readings, requests)


def _create_requests(
    history: History,
    weather: WeatherArchive,
    stations: StationRegistry,
    readings: IntArray,
    issue_times: list[int],
) -> list[ForecastRequest]:
    station_ids, origins = history.get_station_ids(readings), history.times[readings]
    timezones = map(stations.get_timezone_name, station_ids)
    runs = weather.select_runs(station_ids, origins)
    fields = zip(station_ids, origins.tolist(), issue_times, timezones, runs, strict=True)
    return [ForecastRequest(*values) for values in fields]


def _generate_messages(
    predictor: Predictor,
    history: History,
    weather: WeatherArchive,
    stations: StationRegistry,
    readings: IntArray,
    requests: list[ForecastRequest],
) -> Iterator[bytes | None]:
    spatial_history = SpatialHistory(history, stations, history.times[readings])
    for start in range(0, len(readings), predictor.max_batch_size):
        chunk = slice(start, start + predictor.max_batch_size)
        batch, origins = requests[chunk], history.times[readings[chunk]]
        station_ids = [request.station for request in batch]
        windows = history.get_windows(history.rows[readings[chunk]])
        region = spatial_history.get_sector_features(station_ids, origins)
        runs = [request.weather for request in batch]
        past_weather = weather.get_past_weather(station_ids, origins, runs)
        coordinates = stations.get_coordinates(station_ids)
        yield from create_forecast_messages(
            predictor, batch, windows, region, past_weather, coordinates
        )
