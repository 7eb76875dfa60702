"""Synthetic stations that report every variable. Their ids are decimal numbers."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import orjson

from smogcast.domain.arrays import FloatArray
from smogcast.domain.sliding_window import allocate_windows
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, format_timestamp
from smogcast.domain.variables import POLLUTANTS, VARIABLES
from smogcast.domain.weather import WeatherRun

if TYPE_CHECKING:
    import pandas as pd

HISTORY_END_TIME = 1_500_001_200
"""Unix time of hour 0, the last of each station's initial window."""
MAX_HOURS = 400
SERIES_COUNT = 97
TYPICAL_VALUES = np.array([60, 90, 10, 40, 900, 50, 12, 1010, 4, 0, 2, 180])
LOG_DEVIATIONS = np.array([0.5, 0.5, 0.4, 0.4, 0.3, 0.5, 0.2, 0.005, 0.5, 0, 0.5, 0.15])


@cache
def _generate_series() -> FloatArray:
    shape = SERIES_COUNT, WINDOW_HOURS + MAX_HOURS + 11, len(TYPICAL_VALUES)
    noise = np.random.default_rng(0).normal(size=shape)
    smooth = np.lib.stride_tricks.sliding_window_view(noise, 12, axis=1).sum(axis=3) / 12**0.5
    return (TYPICAL_VALUES * np.exp(LOG_DEVIATIONS * smooth)).round(1).astype(np.float32)


def get_window_values(station: str) -> FloatArray:
    return _generate_series()[int(station) % SERIES_COUNT, :WINDOW_HOURS]


def stack_windows(indices: range) -> FloatArray:
    """Return the windows of the stations at `indices`, in the forecaster's memory layout."""
    windows = allocate_windows(len(indices))
    return np.stack([get_window_values(str(index)) for index in indices], out=windows)


@cache
def create_weather_run() -> WeatherRun:
    """Return a run of 108 hours, like those of the Open-Meteo feed."""
    values = _generate_series()[0, :108, len(POLLUTANTS) :].copy()
    return WeatherRun(HISTORY_END_TIME, HISTORY_END_TIME - 11 * HOUR, values)


@cache
def _create_fields(series_index: int, hour: int) -> dict[str, float | str]:
    values = (
        _generate_series()[series_index, (WINDOW_HOURS - 1 + hour) % (WINDOW_HOURS + MAX_HOURS)]
        .astype(float)
        .round(1)
    )
    time = format_timestamp(HISTORY_END_TIME + hour * HOUR)
    return dict(zip(VARIABLES, values.tolist(), strict=True), time=time)


def encode_synthetic_reading(station: str, hour: int, *, backfill: bool = False) -> bytes:
    fields = {"station": station, "backfill": True} if backfill else {"station": station}
    return orjson.dumps(fields | _create_fields(int(station) % SERIES_COUNT, hour))


def create_history_table(station_count: int, hour_count: int) -> pd.DataFrame:
    """Return readings from `HISTORY_END_TIME` on. Each series repeats after about seven weeks."""
    import pandas as pd  # Not for the workers.

    series, stations = _generate_series(), np.arange(station_count).repeat(hour_count)
    hours = np.tile(np.arange(hour_count), station_count)
    table = pd.DataFrame(series[stations % SERIES_COUNT, hours % series.shape[1]], None, VARIABLES)
    times = pd.to_datetime(HISTORY_END_TIME + hours * HOUR, unit="s", utc=True)
    return table.assign(station=stations.astype(str), time=times)
