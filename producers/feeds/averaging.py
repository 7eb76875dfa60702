"""Hourly means of a feed's samples, which have separate times for each quantity."""

import math

import numpy as np

from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array
from smogcast.domain.variables import COLUMNS, PM25_COLUMN, VARIABLES
from smogcast.producers.feeds.base import HourlyValues
from smogcast.producers.plausibility import find_multi_hour_samples
from smogcast.producers.resampling import compute_hourly_means

Series = dict[str, dict[int, float]]
"""By variable, then by Unix time."""


def average_quantity(
    quantity: str, times: IntArray, values: FloatArray, offset: int = 0, step: int | None = None
) -> tuple[IntArray, FloatArray]:
    """Apply `compute_hourly_means` to one variable, or to humidity. Returns hour ends and means."""
    column = COLUMNS.get(quantity, PM25_COLUMN)  # Humidity needs only an arithmetic mean.
    table = create_nan_array(len(times), len(VARIABLES))
    table[:, column] = values
    ends, means = compute_hourly_means(times, table, step, offset)
    return ends, means[:, column]


def average_series(series: Series, offset: int = 0, step: int | None = None) -> HourlyValues:
    """Apply `compute_hourly_means` to each variable, since each may have its own sample times.

    Without `step`, the seconds per sample, samples that represent several hours are ignored.
    """
    if step is None:
        series = {name: _remove_multi_hour_samples(name, series[name]) for name in series}
    groups = [[name] for name in series if series[name]]
    if series.get("wind_speed", {}).keys() & series.get("wind_direction", {}).keys():
        groups.append(["wind_speed", "wind_direction"])  # The vector mean replaces the scalar ones.
    hours: HourlyValues = {}
    for names in groups:
        times = list({time for name in names for time in series[name]})
        values = create_nan_array(len(times), len(VARIABLES))
        for name in names:
            values[:, COLUMNS[name]] = [series[name].get(time, np.nan) for time in times]
        ends, means = compute_hourly_means(np.array(times, np.int64), values, step, offset)
        for name in names:
            for end, mean in zip(ends.tolist(), means[:, COLUMNS[name]].tolist(), strict=True):
                if not math.isnan(mean):
                    hours.setdefault(end, {})[name] = mean
    return hours


def _remove_multi_hour_samples(variable: str, samples: dict[int, float]) -> dict[int, float]:
    times = np.array(sorted(samples), np.int64)
    hourly_times = times[~find_multi_hour_samples(variable, times)].tolist()
    return {time: samples[time] for time in hourly_times}
