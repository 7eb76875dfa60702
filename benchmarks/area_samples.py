"""The starter's forecasts of tomorrow for the stations of a city, with the observations."""

from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
import pandas as pd

from smogcast.domain.arrays import FloatArray
from smogcast.domain.averaging import STATISTICS, compute_day_statistic
from smogcast.domain.day_statistics import get_day_quantiles
from smogcast.domain.events import Forecast
from smogcast.domain.index_tables import DoubleArray
from smogcast.domain.quality_control import has_enough_history
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.sensor_health import HEALTHY
from smogcast.domain.stations import StationRegistry
from smogcast.domain.variables import COLUMNS, POLLUTANTS, VARIABLES, Pollutant
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History
from smogcast.forecasting.inference.offline import generate_forecasts
from smogcast.forecasting.inference.predictor import Predictor
from smogcast.model_store.model_directory import get_starter_directory, load_predictor

RADIUS_KM: Final = 40
MAX_STATION_COUNT: Final = 12
PERIOD_DAYS: Final = 365
ORIGIN_HOUR: Final = 8
MIN_VALID_HOURS: Final = 20


class City(NamedTuple):
    file: str
    latitude: float
    longitude: float
    end: str = "2100-01-01"
    """Readings from this UTC date onwards are excluded."""


class Samples(NamedTuple):
    """A pollutant is NaN in all arrays unless it has a forecast and a valid observed day."""

    quantiles: DoubleArray
    """(stations, days, POLLUTANTS, STATISTICS, quantiles)."""
    hours: FloatArray
    """(stations, days, 24, POLLUTANTS): the forecast day's measurements."""
    previous_hours: FloatArray
    """Likewise for the last complete day before the origin, which is the persistence baseline."""

    def compute_observed_statistics(self) -> FloatArray:
        """Return (stations, days, POLLUTANTS, STATISTICS)."""
        series = self.hours.swapaxes(-1, -2)
        return np.stack([compute_day_statistic(series, name, 1) for name in STATISTICS], axis=-1)


@cache
def _load_starter(pollutant: Pollutant) -> Predictor:
    return load_predictor(get_starter_directory(pollutant))


def _read_city(directory: Path, city: City) -> pd.DataFrame:
    """Return the last year of the stations near the centre that have the most values."""
    sites = pd.read_csv(directory / "stations.csv")
    east = (sites["longitude"] - city.longitude) * np.cos(np.radians(city.latitude))
    nearby = sites["station"][111 * np.hypot(east, sites["latitude"] - city.latitude) < RADIUS_KM]
    filters = [("station", "in", list(nearby)), ("time", "<", pd.Timestamp(city.end, tz="UTC"))]
    table = pd.read_parquet(directory / city.file, filters=filters)
    table = table.reindex(columns=["station", "time", *VARIABLES]).astype({"station": str})
    table = table[table["time"] > table["time"].max() - timedelta(PERIOD_DAYS + 30)]
    counts = table.groupby("station")[list(POLLUTANTS)].count().sum(axis=1)
    return table[table["station"].isin(counts.nlargest(MAX_STATION_COUNT).index)]


def create_samples(directory: Path, city: City) -> Samples:
    """Forecast from 08:00 local time each day, without weather forecasts."""
    history = History(_read_city(directory, city), "pm25")
    registry = StationRegistry(directory / "stations.csv")
    timezone = registry.get_timezone_name(history.stations[0])
    local_times = pd.to_datetime(history.times, unit="s", utc=True).tz_convert(timezone)
    days = np.asarray((local_times.tz_localize(None) - local_times.min().tz_localize(None)).days)
    days -= days.max() - PERIOD_DAYS
    is_origin = (local_times.hour == ORIGIN_HOUR) & (days >= 0)
    shape = len(history.stations), PERIOD_DAYS + 1
    quantiles = np.full((*shape, len(POLLUTANTS), len(STATISTICS), len(QUANTILE_NAMES)), np.nan)
    for pollutant in POLLUTANTS:
        history.select_target(pollutant)
        groups = history.group_by_station().values()
        usable = [group[has_enough_history(history.times[group])] for group in groups]
        readings = np.concatenate([np.zeros(0, int), *usable])
        if len(readings := readings[is_origin[readings]]) == 0:
            continue
        predictor, times = _load_starter(pollutant), history.times[readings].tolist()
        inputs = history, WeatherArchive(), registry, readings, times
        for reading, message in zip(readings, generate_forecasts(predictor, *inputs), strict=True):
            forecast = Forecast.model_validate_json(message or b"")
            if (forecast.inputs.health or HEALTHY).state == "ok":
                position = history.station_indices[reading], days[reading], COLUMNS[pollutant]
                quantiles[position] = get_day_quantiles(forecast)[1]

    hours = np.full((2, *shape, 24, len(POLLUTANTS)), np.nan, np.float32)
    first_hours = history.rows[is_origin] - ORIGIN_HOUR + 1
    for array, offset in zip(hours, (24, -24), strict=True):
        spans = history.get_spans(first_hours + offset, 24)[..., : len(POLLUTANTS)]
        array[history.station_indices[is_origin], days[is_origin]] = spans
    is_valid = (np.isfinite(hours).sum(axis=3) >= MIN_VALID_HOURS).all(axis=0)
    is_valid &= np.isfinite(quantiles[..., 0, 0])
    quantiles[~is_valid] = np.nan
    return Samples(quantiles, *np.where(is_valid[:, :, None], hours, np.float32(np.nan)))


def load_samples(directory: Path, city: City, cache_path: Path) -> Samples:
    if not cache_path.exists():
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(cache_path, *create_samples(directory, city))
    return Samples(*np.load(cache_path).values())
