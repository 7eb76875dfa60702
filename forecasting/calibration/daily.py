"""Quantiles of daily means.

The mean of the hourly quantiles is correct only if hourly errors are perfectly correlated. It is
therefore used only as location and scale, with residual quantiles fitted on the validation set.
"""

from typing import Final

import numpy as np

from smogcast.domain.arrays import FloatArray, compute_nanmean
from smogcast.domain.quantiles import MEDIAN_INDEX, QUANTILE_LEVELS
from smogcast.forecasting.tensors import (
    Tensor,
    compute_sum,
    create_step_mask,
    divide_by_count,
    get_ops,
    split_missing,
)

MIN_DAILY_COVERAGE: Final = 0.75
"""The fraction of a day's hours that a valid daily mean requires."""


def create_day_masks(midnights: Tensor, lead_count: int, skipped_hours: int = 0) -> Tensor:
    """Return (samples, days, leads): 1 for the leads of a day after its first `skipped_hours`."""
    leads = np.arange(lead_count, dtype=np.float32)
    starts, ends = midnights[:, :-1, None], midnights[:, 1:, None]
    return create_step_mask(-starts + (leads + 1 - skipped_hours)) * create_step_mask(ends - leads)


def create_elapsed_mask(midnights: Tensor) -> Tensor:
    """Return (samples, 24): 1 for the hours up to the origin that belong to the first day."""
    return create_step_mask(-midnights[:, :1] + np.arange(-23, 1, dtype=np.float32))


def select_first_day(values: Tensor, day_count: int) -> Tensor:
    """Expand (samples, 1) to (samples, days, 1), with 0 for the later days."""
    return values[:, None] * np.eye(day_count, 1, dtype=np.float32)


def _compute_daily_scale(hourly: Tensor, day_masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log of each day's mean q50, and its distance to q10 and q90."""
    ops = get_ops(hourly)
    logs = ops.log(1 + ops.matmul(day_masks, hourly) / compute_sum(day_masks))
    median = logs[..., MEDIAN_INDEX : MEDIAN_INDEX + 1]
    return median, median - logs[..., 1:2] + 1e-3, logs[..., -2:-1] - median + 1e-3


def fit_daily_calibration(hourly: FloatArray, observed: FloatArray) -> FloatArray:
    """Fit quantiles of the normalized residual of the daily mean.

    `hourly` has shape (samples, leads, quantiles), and `observed` (samples, leads). Returns an
    array of shape (leads, quantiles), indexed by the last lead of the day.
    """
    parameters = []
    for end in range(1, hourly.shape[1] + 1):
        start = max(0, end - 24)
        mean = np.log1p(compute_nanmean(observed[:, start:end], axis=1).clip(0))
        day_mask = create_day_masks(np.array([[start, end]], np.float32), hourly.shape[1])
        median, below, above = map(np.ravel, _compute_daily_scale(hourly, day_mask))
        residuals = (mean - median) / np.where(mean < median, below, above)
        is_valid = np.isfinite(observed[:, start:end]).mean(axis=1) >= MIN_DAILY_COVERAGE
        residuals = residuals[is_valid if is_valid.any() else np.isfinite(residuals)]
        quantiles = np.quantile(residuals, QUANTILE_LEVELS)
        bias = quantiles[MEDIAN_INDEX]
        parameters.append(quantiles - bias + np.clip(bias, -0.2, 0.2))
    return np.array(parameters, np.float32)


def apply_daily_calibration(
    hourly: Tensor, measured: Tensor, midnights: Tensor, parameters: Tensor
) -> Tensor:
    """Return quantiles of the daily mean, of shape (samples, days, quantiles).

    `measured` is from `encode_missing`, has shape (samples, hours) and ends at the origin.
    `midnights` has shape (samples, days + 1), in hours after the origin. `parameters` has shape
    (samples, days, quantiles): the fitted row of each day's last lead.
    """
    ops, day_masks = get_ops(hourly), create_day_masks(midnights, hourly.shape[1])
    median, below, above = _compute_daily_scale(hourly, day_masks)
    residuals = ops.minimum(parameters, 0.0) * below + ops.maximum(parameters, 0.0) * above
    means = ops.exp(median + residuals) - 1

    # The elapsed hours of the first day contribute their measured mean.
    values, mask = split_missing(measured[:, -24:])
    mask = mask * create_elapsed_mask(midnights)
    count, elapsed_hours = compute_sum(mask), -midnights[:, :1]
    elapsed_mean = divide_by_count(compute_sum(values * mask), count)
    day_hours = elapsed_hours + compute_sum(day_masks)[:, 0]
    weights = select_first_day(create_step_mask(count) * elapsed_hours / day_hours, means.shape[1])
    return ops.maximum(means + weights * (elapsed_mean[:, None] - means), 0.0)
