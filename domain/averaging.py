"""Averages of hourly measurements over the periods that air-quality indices specify."""

from typing import Final, Literal, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from smogcast.domain.arrays import FloatArray, compute_nanmean

Statistic = Literal["mean", "max_8h", "max_1h"]
"""Of a local day: its mean, its highest mean of 8 hours within the day, or its highest hour."""
STATISTICS: Final[tuple[Statistic, ...]] = get_args(Statistic)
Period = Literal["1h", "3h", "8h", "24h", "nowcast"]
"""The average that rates the present."""
NOWCAST_HOURS: Final = 12
MAX_PERIOD_HOURS: Final = 24
_MIN_VALID_HOURS: Final = {1: 1, 3: 2, 8: 6}


def compute_nowcast(series: FloatArray) -> FloatArray:
    """Return the EPA NowCast of `series` (..., hours). NaN unless 2 of the last 3 hours exist."""
    recent = series[..., : -NOWCAST_HOURS - 1 : -1].astype(float)
    is_present = np.isfinite(recent)
    minimum = np.fmin.reduce(recent, axis=-1, keepdims=True)
    maximum = np.fmax.reduce(recent, axis=-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        decay = np.where(maximum > 0, minimum / maximum, 1).clip(0.5)
        weights = is_present * decay ** np.arange(recent.shape[-1])
        mean = (weights * np.nan_to_num(recent)).sum(axis=-1) / weights.sum(axis=-1)
    return np.where(is_present[..., :3].sum(axis=-1) >= 2, mean, np.nan).astype(np.float32)


def _discard_sparse(values: FloatArray, series: FloatArray, min_count: int) -> FloatArray:
    return np.where(np.isfinite(series).sum(axis=-1) >= min_count, values, np.float32(np.nan))


def _compute_valid_mean(series: FloatArray, min_count: int) -> FloatArray:
    return _discard_sparse(compute_nanmean(series, axis=-1), series, min_count)


def compute_running_means(series: FloatArray, hour_count: int) -> FloatArray:
    """Return each mean of 1, 3 or 8 consecutive hours. NaN if under 1, 2 or 6 are measured."""
    spans = sliding_window_view(series, hour_count, axis=-1)
    return _compute_valid_mean(spans, _MIN_VALID_HOURS[hour_count])


def compute_current_average(series: FloatArray, period: Period, min_day_hours: int) -> FloatArray:
    """Average `series` (..., hours) up to its last hour. NaN if too few hours are measured."""
    if period == "nowcast":
        return compute_nowcast(series)
    hour_count = int(period.removesuffix("h"))
    min_count = _MIN_VALID_HOURS.get(hour_count, min_day_hours)
    return _compute_valid_mean(series[..., -hour_count:], min_count)


def compute_day_statistic(day: FloatArray, statistic: Statistic, min_day_hours: int) -> FloatArray:
    """Reduce `day` (..., hours). NaN if fewer than `min_day_hours` are measured."""
    if statistic == "mean":
        return _compute_valid_mean(day, min_day_hours)
    means = compute_running_means(day, 8 if statistic == "max_8h" else 1)
    return _discard_sparse(np.fmax.reduce(means, axis=-1), day, min_day_hours)
