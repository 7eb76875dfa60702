"""Calibration of hourly quantiles."""

from typing import Final

import numpy as np

from smogcast.domain.arrays import FloatArray
from smogcast.domain.quantiles import MEDIAN_INDEX, QUANTILE_LEVELS
from smogcast.forecasting.tensors import Tensor, get_ops

FULL_WEIGHT_DAYS: Final = 14
"""With fewer validation days, the factors are shrunk towards 1."""


def fit_hourly_calibration(
    predicted: FloatArray, observed: FloatArray, day_count: float
) -> FloatArray:
    """Return parameters of shape (leads, quantiles), from `day_count` days of validation data.

    `predicted` has shape (samples, leads, 1 or quantiles), and `observed` (samples, leads). For a
    point forecast, the parameters are quantiles of its error. For a quantile forecast, they scale
    each central interval to its nominal coverage. The median is not corrected, because the bias
    of a few weeks does not persist.
    """
    if predicted.shape[2] == 1:
        errors = np.nanquantile(observed - predicted[..., 0], QUANTILE_LEVELS, axis=0)
        return np.ascontiguousarray(errors.T, np.float32)
    logs = np.log1p(predicted.clip(0))
    widths = np.abs(logs - logs[..., MEDIAN_INDEX, None]) + 1e-4
    residuals = np.log1p(observed.clip(0)) - logs[..., MEDIAN_INDEX]
    factors = np.ones((observed.shape[1], len(QUANTILE_LEVELS)), np.float32)
    for lower, level in enumerate(QUANTILE_LEVELS[:MEDIAN_INDEX]):
        upper = -1 - lower
        required = np.maximum(-residuals / widths[..., lower], residuals / widths[..., upper])
        factors[:, lower] = factors[:, upper] = np.nanquantile(required, 1 - 2 * level, axis=0)
    return np.asarray(factors.clip(0.5, 2) ** min(1.0, day_count / FULL_WEIGHT_DAYS))


def apply_hourly_calibration(predicted: Tensor, parameters: Tensor) -> Tensor:
    """Return sorted, non-negative quantiles of shape (samples, leads, quantiles).

    `parameters` has shape ([samples,] leads, quantiles).
    """
    ops = get_ops(predicted)
    # Vector instructions need a long last axis.
    predicted, parameters = ops.swapaxes(predicted, -1, -2), ops.swapaxes(parameters, -1, -2)
    if predicted.shape[1] == 1:
        quantiles = predicted + parameters
    else:
        logs = ops.log(1 + ops.maximum(predicted, 0.0))
        median = logs[:, MEDIAN_INDEX : MEDIAN_INDEX + 1]
        quantiles = ops.exp(median + (logs - median) * parameters) - 1
    quantiles = ops.maximum(quantiles, 0.0)
    # An insertion sort of whole rows, because LiteRT sorts one short vector at a time.
    rows = [quantiles[:, index : index + 1] for index in range(len(QUANTILE_LEVELS))]
    for end in range(1, len(rows)):
        for index in range(end, 0, -1):
            pair = rows[index - 1 : index + 1]
            rows[index - 1 : index + 1] = ops.minimum(*pair), ops.maximum(*pair)
    return ops.swapaxes(ops.concatenate(rows, axis=1), 1, 2)
