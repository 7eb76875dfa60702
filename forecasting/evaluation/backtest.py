"""Forecasts from past origins, each from only the data that was available at its origin."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd

from smogcast.domain.arrays import BoolArray, FloatArray, IntArray, create_nan_array
from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, format_timestamp
from smogcast.domain.variables import LABELS
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History, SpatialHistory
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.inference.dataframes import create_hourly_table
from smogcast.forecasting.inference.predictor import INFERENCE_THREAD_COUNT, Prediction, Predictor


@dataclass(frozen=True)
class Origins:
    """For each origin: its station id, time and `History` row, and the row of the last value."""

    stations: np.ndarray
    times: IntArray
    rows: IntArray
    last_rows: IntArray

    def select(self, index: slice | np.ndarray) -> Origins:
        arrays = self.stations, self.times, self.rows, self.last_rows
        return Origins(*(array[index] for array in arrays))


def select_origins(history: History, get_times: Callable[[str], IntArray]) -> Origins:
    """Select each station's sorted `get_times(station)` that have a target value in their window.

    A time is rounded down to the end of one of the station's hours. The forecaster requires more
    history, but applying its rule would exclude the hardest samples. The result may be empty.
    """
    empty = np.zeros(0, np.int64)
    chunks = [(np.zeros(0, object), empty, empty, empty)]
    for station, readings in history.group_by_station().items():
        measured_times, times = history.times[readings], get_times(station)
        limits = measured_times[0], measured_times[-1] + WINDOW_HOURS * HOUR
        times = times[slice(*times.searchsorted(limits))]
        times = np.unique(times - (times - measured_times[0]) % HOUR)
        latest = measured_times.searchsorted(times, "right") - 1
        age_hours = (times - measured_times[latest]) // HOUR
        has_value = age_hours < WINDOW_HOURS
        last_rows = history.rows[readings[latest[has_value]]]
        stations = np.full(len(last_rows), station, object)
        chunks.append((stations, times[has_value], last_rows + age_hours[has_value], last_rows))
    return Origins(*map(np.concatenate, zip(*chunks, strict=True)))


def select_rolling_origins(
    history: History, start: int, end: int | None, interval_hours: int
) -> Origins:
    """Apply `select_origins` to every `interval_hours` from `start` to `end` or the last reading.

    Raises InsufficientDataError if that leaves no origin.
    """
    first_time, last_time = int(history.times.min()), int(history.times.max())
    grid = np.arange(start, min(end or last_time, last_time) + 1, interval_hours * HOUR)
    if not len((origins := select_origins(history, lambda station: grid)).times):
        raise InsufficientDataError(
            f"No origin in the period has {LABELS[history.pollutant]} in its window. The data "
            f"run from {format_timestamp(first_time)} to {format_timestamp(last_time)}."
        )
    return origins


@dataclass(frozen=True)
class BacktestResult:
    """Forecasts and observations in µg/m³, with a row for each origin."""

    origins: Origins
    hourly: FloatArray
    """(origins, leads, quantiles)."""
    observed: FloatArray
    persistence: FloatArray
    """(origins, 1): the last value."""
    had_weather: BoolArray
    tomorrow: dict[str, FloatArray]
    """(origins, quantiles) of the next local day: `mean`, and the maxima that the model has."""

    def to_dataframe(self) -> pd.DataFrame:
        return create_hourly_table(self.origins.stations, self.origins.times, self.hourly)


def create_input_batch(
    history: History,
    weather: WeatherArchive,
    stations: StationRegistry,
    spatial_history: SpatialHistory,
    origins: Origins,
    horizon: int,
) -> InputBatch:
    """Return what was known at each of `origins`."""
    station_ids, times = origins.stations.tolist(), origins.times
    past_weather, weather_inputs = weather.build_inputs(station_ids, times, horizon)
    region = spatial_history.get_sector_features(station_ids, times)
    windows, coordinates = history.get_windows(origins.rows), stations.get_coordinates(station_ids)
    return InputBatch.from_windows(
        times, windows, weather_inputs, region, past_weather, coordinates
    )


def run_backtest(
    predictor: Predictor,
    history: History,
    weather: WeatherArchive,
    stations: StationRegistry,
    origins: Origins,
    on_progress: Callable[[int], None] = lambda completed: None,
) -> BacktestResult:
    """Forecast from `origins`. `on_progress` receives the number of completed origins."""
    task, batch_size, count = predictor.task, predictor.max_batch_size, len(origins.times)
    spatial_history = SpatialHistory(history, stations, origins.times)

    def predict_batch(start: int) -> Prediction:
        chunk = origins.select(slice(start, start + batch_size))
        batch = create_input_batch(history, weather, stations, spatial_history, chunk, task.horizon)
        return predictor.predict(batch, [*map(stations.get_timezone_name, chunk.stations)])

    hourly = create_nan_array(count, task.horizon, len(QUANTILE_NAMES))
    had_weather, starts = np.zeros(count, bool), range(0, count, batch_size)
    tomorrow = defaultdict[str, FloatArray](lambda: create_nan_array(count, len(QUANTILE_NAMES)))
    with ThreadPoolExecutor(INFERENCE_THREAD_COUNT) as executor:
        for start, prediction in zip(starts, executor.map(predict_batch, starts), strict=True):
            chunk = slice(start, start + batch_size)
            hourly[chunk], had_weather[chunk] = prediction.hourly.round(2), prediction.had_weather
            for statistic, days in {"mean": prediction.daily, **prediction.daily_maxima}.items():
                tomorrow[statistic][chunk] = days[:, 1].round(2) if days.shape[1] > 1 else np.nan
            on_progress(min(start + batch_size, count))
    observed = history.get_future_targets(origins.rows, task.horizon)
    persistence = history.target[origins.last_rows, None]
    return BacktestResult(origins, hourly, observed, persistence, had_weather, dict(tomorrow))
