"""Averages sub-hourly samples to hours. Times are Unix seconds."""

from typing import Final

import numpy as np

from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array
from smogcast.domain.quality_control import mask_out_of_range
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.domain.variables import COLUMNS, VARIABLE_SPECS, VARIABLES

MIN_COVERAGE: Final = 0.75
"""The fraction of an hour that its samples must cover, as regulators require."""
_MIN_COVERED_SECONDS: Final = MIN_COVERAGE * HOUR - 15  # Allows for timing jitter.
MIN_HOURLY_STEP: Final = 0.9 * HOUR
"""Samples that are further apart are hourly values with timing jitter."""
_MIN_REGULAR_STEP_COUNT: Final = 5
_SPEED, _DIRECTION = COLUMNS["wind_speed"], COLUMNS["wind_direction"]


def compute_hour_ends(times: IntArray, hour_offset: int = 0) -> IntArray:
    """Return the end of each time's hour. Hours end `hour_offset` seconds after UTC hours."""
    ends: IntArray = times + (hour_offset - times) % HOUR
    return ends


def estimate_sampling_interval(times: IntArray) -> int:
    """Return the 20th percentile of the steps, since most may be gaps; 0 for a single time."""
    steps = np.sort(np.diff(np.unique(times)))
    return int(steps[len(steps) // 5]) if len(steps) else 0


def estimate_intervals(
    times: IntArray, default: int | None = None, *, is_start: bool = False
) -> IntArray:
    """Return the sampling interval at each of the sorted `times`, which end or start their periods.

    Networks change their rates, so a run of equal steps gives its own interval. Other samples get
    their day's estimate or, if no day has enough samples, `default` or the overall estimate.
    """
    day_starts = np.flatnonzero(np.diff((times - 1) // DAY)) + 1
    if days := [day for day in np.split(times, day_starts) if len(day) >= 12]:
        day_indices = np.maximum(np.searchsorted([day[0] for day in days], times, "right") - 1, 0)
        intervals: IntArray = np.array(list(map(estimate_sampling_interval, days)))[day_indices]
    else:
        default = estimate_sampling_interval(times) if default is None else default
        intervals = np.full(len(times), default)
    if len(steps := np.diff(times)) < 2:
        return intervals
    run_ids = np.cumsum(np.abs(np.diff(steps, prepend=steps[0])) > steps // 50)
    is_hourly_edge = (steps == HOUR) & ((run_ids == 0) | (run_ids == run_ids[-1]))
    is_regular = np.bincount(run_ids)[run_ids] >= np.where(
        is_hourly_edge, 2, _MIN_REGULAR_STEP_COUNT
    )
    is_regular &= (steps > 0) & (steps < 1.1 * HOUR)
    # A step is the period of one of its two samples. The other takes it only as a run's boundary.
    own, other = (intervals[:-1], intervals[1:]) if is_start else (intervals[1:], intervals[:-1])
    other[is_regular] = steps[is_regular]
    is_own = is_regular | ((own > MIN_HOURLY_STEP) & (steps > 0) & (steps < HOUR / 2))
    own[is_own] = steps[is_own]
    return intervals


def compute_hourly_means(
    times: IntArray,
    values: FloatArray,
    interval_seconds: int | IntArray | None = None,
    hour_offset: int = 0,
) -> tuple[IntArray, FloatArray]:
    """Return one station's sorted hour ends, and means (hours, variables) or NaN if undercovered.

    `times` are the distinct end times of `values` (samples, variables), in any order. Each sample
    covers `interval_seconds`, by default its variable's estimated interval. Out-of-range samples
    are ignored, rain is summed, and wind is averaged as a vector.
    """
    ends, hour_indices = np.unique(compute_hour_ends(times, hour_offset), return_inverse=True)
    default_interval, order = estimate_sampling_interval(times), np.argsort(times)
    mask_out_of_range(values := values.copy())

    def aggregate_column(samples: FloatArray, *, is_sum: bool = False) -> FloatArray:
        is_present, intervals = ~np.isnan(samples), interval_seconds
        if intervals is None:
            rows, intervals = order[is_present[order]], np.zeros(len(times), np.int64)
            intervals[rows] = estimate_intervals(times[rows], default_interval)
        weights = np.where(is_present, np.minimum(intervals, HOUR), 0)
        coverage = np.bincount(hour_indices, weights, len(ends))
        terms = np.where(is_present, samples, 0) * (1 if is_sum else weights)
        result = np.bincount(hour_indices, terms, len(ends)) / (1 if is_sum else coverage.clip(1))
        return np.where(coverage >= _MIN_COVERED_SECONDS, result, np.nan).astype(np.float32)

    means = create_nan_array(len(ends), len(VARIABLES))
    for column in np.flatnonzero(~np.isnan(values).all(axis=0)):
        is_sum = VARIABLE_SPECS[VARIABLES[column]].is_accumulated
        means[:, column] = aggregate_column(values[:, column], is_sum=is_sum)

    # A calm needs no direction. In an hour without speeds, directions are unit vectors.
    has_speed, angles = ~np.isnan(means[:, _SPEED]), np.radians(values[:, _DIRECTION])
    speeds = np.where(has_speed[hour_indices], values[:, _SPEED], 1)
    east = aggregate_column(np.where(speeds == 0, 0, speeds * np.sin(angles)))
    north = aggregate_column(np.where(speeds == 0, 0, speeds * np.cos(angles)))
    resultant, direction = np.hypot(east, north), np.degrees(np.arctan2(east, north)).round(2) % 360
    means[:, _DIRECTION] = np.where(resultant > 1e-4, direction, np.nan)
    means[:, _SPEED] = np.where(has_speed & ~np.isnan(resultant), resultant, means[:, _SPEED])
    return ends, means.astype(float).round(3).astype(np.float32)
