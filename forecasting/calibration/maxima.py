"""Quantiles of each local day's highest hour and highest 8-hour mean.

The highest hourly quantile understates them, because any one of the hours may be the high one. As
for the daily mean, the hourly quantiles are only predictors. The location and the scale of the log
maximum are linear in them and in the station's recent variability, and the quantiles of the
normalized residual are fitted on the validation set.

An 8-hour mean belongs to a day if all its hours do, which gives 17 means in 24 hours, ending at
08:00 to 24:00. It requires 6 measured hours.
"""

import math
from collections.abc import Mapping
from typing import Final

import numpy as np

from smogcast.domain.arrays import FloatArray
from smogcast.domain.quantiles import MEDIAN_INDEX, QUANTILE_LEVELS
from smogcast.forecasting.calibration.daily import (
    MIN_DAILY_COVERAGE,
    create_day_masks,
    create_elapsed_mask,
    select_first_day,
)
from smogcast.forecasting.tensors import (
    Tensor,
    compute_sum,
    create_step_mask,
    divide_by_count,
    encode_missing,
    get_ops,
    split_concentrations,
)

AVERAGING_HOURS: Final = {"max_8h": 8, "max_1h": 1}
"""By statistic. The names are keys of both `Predictor.calibration` and `Forecast.daily`."""
HISTORY_HOURS: Final = 168
"""The measured hours from which a station's variability is estimated."""
FEATURE_COUNT: Final = 4
PARAMETER_COUNT: Final = 2 * FEATURE_COUNT + len(QUANTILE_LEVELS)
RIDGE_PENALTY: Final = 0.001
"""Shrinks the coefficient of a feature that hardly varies, as in a fit on one station."""
MIN_SCALE: Final = 0.02
_PATH_INDICES: Final = (1, MEDIAN_INDEX, len(QUANTILE_LEVELS) - 2)
"""q10, q50 and q90."""


def _sum_running(values: Tensor, hours: int) -> Tensor:
    """Sum each `hours` consecutive values of the last axis. `hours` is a power of two."""
    for exponent in range(hours.bit_length() - 1):
        values = values[..., 2**exponent :] + values[..., : -(2**exponent)]
    return values


def _compute_running_means(measured: Tensor, hours: int) -> tuple[Tensor, Tensor]:
    """Return the means of `hours` consecutive values, and a mask of those with enough values."""
    totals, counts = (_sum_running(tensor, hours) for tensor in split_concentrations(measured))
    min_count = math.ceil(MIN_DAILY_COVERAGE * hours)
    return divide_by_count(totals, counts), create_step_mask(counts - (min_count - 1))


def _compute_roughness(measured: Tensor) -> Tensor:
    """Return the mean change between hours relative to the mean value: (samples, 1, 1)."""
    ops, (values, mask) = get_ops(measured), split_concentrations(measured[:, -HISTORY_HOURS:])
    step_mask = mask[:, 1:] * mask[:, :-1]
    steps = ops.abs(values[:, 1:] - values[:, :-1]) * step_mask
    change = divide_by_count(compute_sum(steps), compute_sum(step_mask))
    mean = divide_by_count(compute_sum(values), compute_sum(mask))
    return ops.log(1 + change / (1 + mean))[:, None]


def _create_paths(hourly: Tensor, measured: Tensor, hours: int) -> Tensor:
    """Return the running means of q10, q50 and q90 that end at each lead: (samples, 3, leads).

    The first means include measured hours, among which a missing one takes the value of lead 1.
    """
    ops = get_ops(hourly)
    rows = ops.swapaxes(hourly, 1, 2)
    future = ops.concatenate([rows[:, index : index + 1] for index in _PATH_INDICES], axis=1)
    if hours == 1:
        return future
    values, mask = split_concentrations(measured[:, 1 - hours :][:, None])
    past = values + (1 - mask) * future[..., :1]
    return _sum_running(ops.concatenate([past, future], axis=-1), hours) / hours


def _create_features(peaks: Tensor, roughness: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log of the median path's maximum, and the features, for each sample and day.

    `peaks` has shape (samples, days, 3) and holds the maxima of the paths.
    """
    ops = get_ops(peaks)
    logs = ops.log(1 + peaks)
    low, median, high = (logs[..., index : index + 1] for index in range(3))
    ones = ops.ones_like(median)
    return median, ops.concatenate([ones, median - low, high - median, ones * roughness], axis=-1)


def _fit_ridge(features: FloatArray, targets: FloatArray) -> FloatArray:
    """Return the coefficients of a ridge regression. The first, the intercept, is unpenalized."""
    penalties = np.diag([0] + [RIDGE_PENALTY * len(targets)] * (FEATURE_COUNT - 1))
    design = features.astype(float)
    return np.linalg.solve(design.T @ design + penalties, design.T @ targets).astype(np.float32)


def _fit_distribution(features: FloatArray, errors: FloatArray) -> FloatArray:
    location = _fit_ridge(features, errors)
    residuals = errors - features @ location
    scale = _fit_ridge(features, np.abs(residuals))
    normalized = residuals / np.maximum(features @ scale, MIN_SCALE)
    return np.concatenate([location, scale, np.quantile(normalized, QUANTILE_LEVELS)])


def fit_maximum_calibration(
    hourly: FloatArray, measured: FloatArray, observed: FloatArray, hours: int
) -> FloatArray:
    """Fit the distribution of the highest mean of `hours` hours that ends after the origin.

    `hourly` has shape (samples, leads, quantiles), `observed` (samples, leads), and `measured`
    (samples, hours up to the origin). Returns a row for each last lead of a day: the location's
    coefficients, the scale's coefficients and the quantiles of the normalized residual.
    """
    series = encode_missing(np.concatenate([measured, observed], axis=1))
    measured = series[:, : measured.shape[1]]
    paths, roughness = _create_paths(hourly, measured, hours), _compute_roughness(measured)
    means, mask = _compute_running_means(series, hours)
    means = np.where(mask, means, np.nan)[:, -observed.shape[1] :]
    parameters = np.zeros((observed.shape[1], PARAMETER_COUNT), np.float32)
    for end in range(1, observed.shape[1] + 1):
        leads = slice(max(0, end - 24 + hours - 1), end)
        median, features = _create_features(paths[:, None, :, leads].max(axis=-1), roughness)
        errors = np.log(1 + np.fmax.reduce(means[:, leads], axis=1)) - median.ravel()
        is_valid = np.isfinite(means[:, leads]).mean(axis=1) >= MIN_DAILY_COVERAGE
        is_valid = is_valid if is_valid.any() else np.isfinite(errors)
        if is_valid.any():
            parameters[end - 1] = _fit_distribution(features[is_valid, 0], errors[is_valid])
    return parameters


def _reduce_daily_maxima(paths: Tensor, midnights: Tensor, hours: int) -> Tensor:
    """Reduce non-negative running means (samples, paths, leads) to (samples, days, paths)."""
    day_masks = create_day_masks(midnights, paths.shape[2], skipped_hours=hours - 1)
    return get_ops(paths).max(paths[:, None] * day_masks[:, :, None], axis=-1)


def _compute_measured_maxima(measured: Tensor, midnights: Tensor, hours: int) -> Tensor:
    """Return the highest mean of the first day that is already complete, or 0: (samples, 1)."""
    means, mask = _compute_running_means(measured[:, -24:], hours)
    is_today = create_elapsed_mask(midnights)[:, : means.shape[1]]
    return get_ops(means).max(means * mask * is_today, axis=1, keepdims=True)


def apply_maximum_calibration(
    hourly: Tensor,
    measured: Tensor,
    midnights: Tensor,
    daily_means: Tensor,
    parameters: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """Return the quantiles (samples, days, quantiles) of each statistic in `AVERAGING_HOURS`.

    `measured` and `midnights` are as in `apply_daily_calibration`, and `daily_means` is its result.
    `parameters` has shape (samples, days, parameters): the fitted row of each day's last lead.
    """
    ops, roughness = get_ops(hourly), _compute_roughness(measured)
    maxima, lower_bound = {}, daily_means
    for name, hours in AVERAGING_HOURS.items():
        peaks = _reduce_daily_maxima(_create_paths(hourly, measured, hours), midnights, hours)
        median, features = _create_features(peaks, roughness)
        location = parameters[name][..., :FEATURE_COUNT]
        scale = parameters[name][..., FEATURE_COUNT : 2 * FEATURE_COUNT]
        residuals = parameters[name][..., 2 * FEATURE_COUNT :]
        spread = ops.maximum(compute_sum(features * scale), MIN_SCALE)
        quantiles = ops.exp(median + compute_sum(features * location) + spread * residuals) - 1
        measured_maxima = _compute_measured_maxima(measured, midnights, hours)
        quantiles = ops.maximum(quantiles, select_first_day(measured_maxima, peaks.shape[1]))
        # The mean of a day, or of 8 hours, is at most the highest mean of its parts.
        maxima[name] = lower_bound = ops.maximum(quantiles, lower_bound)
    # The highest hour exceeds a level at least as often as any one hour does.
    hourly_peaks = _reduce_daily_maxima(ops.swapaxes(hourly, 1, 2), midnights, 1)
    maxima["max_1h"] = ops.maximum(maxima["max_1h"], hourly_peaks)
    return maxima
