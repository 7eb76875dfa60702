"""The forecast quantiles of each local day's statistics, as arrays."""

from collections.abc import Iterable, Sequence
from datetime import date
from itertools import pairwise

import numpy as np

from smogcast.domain.averaging import STATISTICS
from smogcast.domain.events import Forecast, list_quantile_values
from smogcast.domain.index_tables import DoubleArray
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.sensor_health import HEALTHY
from smogcast.domain.timestamps import get_local_days
from smogcast.domain.variables import COLUMNS, POLLUTANTS


def _approximate_maxima(forecast: Forecast, hour_count: int) -> DoubleArray:
    """Return each quantile's highest running mean in each day's leads: (quantiles, days)."""
    hourly, daily = np.array(list_quantile_values(forecast.quantiles)), forecast.daily
    _, midnights = get_local_days(
        int(forecast.origin.timestamp()), daily.timezone, len(daily.dates)
    )
    maxima = []
    for start, end in pairwise(midnights):
        leads = hourly[:, min(max(start, 0), hourly.shape[1] - 1) : end]
        spans = np.lib.stride_tricks.sliding_window_view(leads, min(hour_count, leads.shape[1]), 1)
        maxima.append(spans.mean(axis=-1).max(axis=-1))
    return np.stack(maxima, axis=-1)


def list_day_quantiles(forecast: Forecast) -> list[tuple[float, ...]]:
    """Return each day's (STATISTICS, quantiles) in µg/m³, flattened.

    A model without a calibration for daily maxima gets the maxima of its hourly quantiles, which
    understate them. Raises ValueError for inconsistent lengths.
    """
    daily = forecast.daily
    series = [*list_quantile_values(daily.quantiles)]
    for maxima, hour_count in ((daily.max_8h, 8), (daily.max_1h, 1)):
        if maxima:
            series += list_quantile_values(maxima)
        else:
            series += _approximate_maxima(forecast, hour_count).tolist()
    if len(days := list(zip(*series, strict=True))) != len(daily.dates):
        raise ValueError(f"daily has {len(days)} values for {len(daily.dates)} dates")
    return days


def get_day_quantiles(forecast: Forecast) -> DoubleArray:
    """Return the result of `list_day_quantiles` with the shape (days, STATISTICS, quantiles)."""
    return np.reshape(list_day_quantiles(forecast), (-1, len(STATISTICS), len(QUANTILE_NAMES)))


def stack_forecasts(
    forecasts_by_station: Sequence[Iterable[Forecast]], dates: Sequence[date]
) -> DoubleArray:
    """Return (stations, dates, POLLUTANTS, STATISTICS, quantiles) in µg/m³.

    It is NaN where no forecast from a healthy sensor covers the local date.
    """
    shape = len(dates), len(POLLUTANTS), len(STATISTICS), len(QUANTILE_NAMES)
    stacked = np.full((len(forecasts_by_station), *shape), np.nan)
    for row, forecasts in enumerate(forecasts_by_station):
        for forecast in forecasts:
            if (forecast.inputs.health or HEALTHY).state != "ok":
                continue
            for day, values in zip(forecast.daily.dates, get_day_quantiles(forecast), strict=True):
                if day in dates:
                    stacked[row, dates.index(day), COLUMNS[forecast.pollutant]] = values
    return stacked
