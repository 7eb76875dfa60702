"""Forecast verification scores. NaN observations are ignored; without any, a score is NaN."""

import math

import numpy as np

from smogcast.domain.arrays import BoolArray, FloatArray, compute_nanmean
from smogcast.domain.quantiles import compute_pinball_loss, is_covered


def _divide_or_nan(numerator: float | np.number, denominator: float | np.number) -> float:
    return float(numerator / denominator) if denominator else math.nan


def _compute_mean(values: np.ndarray) -> float:
    return _divide_or_nan(values.sum(dtype=float), values.size)


def compute_point_scores(forecast: FloatArray, observed: FloatArray) -> dict[str, float]:
    """Return `mae`, `rmse`, `r2` and `bias`. `forecast` must broadcast to `observed`."""
    is_observed = np.isfinite(observed)
    errors, observed = (forecast - observed)[is_observed], observed[is_observed]
    mse = _compute_mean(errors**2)
    return {
        "mae": _compute_mean(np.abs(errors)),
        "rmse": math.sqrt(mse),
        "r2": 1 - _divide_or_nan(mse, _compute_mean((observed - _compute_mean(observed)) ** 2)),
        "bias": _compute_mean(errors),
    }


def compute_mae_by_lead(forecast: FloatArray, observed: FloatArray) -> FloatArray:
    """Return the mean absolute error of each lead. `observed` has shape (samples, leads)."""
    return compute_nanmean(np.abs(forecast - observed), axis=0)


def compute_quantile_scores(quantiles: FloatArray, observed: FloatArray) -> dict[str, float]:
    """Return `pinball`, and `coverage_50`, `coverage_80` and `coverage_90` as fractions.

    A score is NaN if a quantile that it requires is.
    """
    quantiles, observed = quantiles[np.isfinite(observed)], observed[np.isfinite(observed)]
    scores = {"pinball": _compute_mean(compute_pinball_loss(quantiles, observed))}
    for percent, lower in (50, 2), (80, 1), (90, 0):
        coverage = _compute_mean(is_covered(quantiles, observed, percent))
        is_missing = np.isnan(quantiles[:, [lower, -1 - lower]]).any()
        scores[f"coverage_{percent}"] = math.nan if is_missing else coverage
    return scores


def compute_exceedance_scores(predicted: BoolArray, observed: BoolArray) -> dict[str, float]:
    """Return the probability of detection, false alarm ratio and critical success index."""
    hit_count = int((predicted & observed).sum())
    return {
        "pod": _divide_or_nan(hit_count, observed.sum()),
        "far": _divide_or_nan(predicted.sum() - hit_count, predicted.sum()),
        "csi": _divide_or_nan(hit_count, (predicted | observed).sum()),
    }


def compute_brier_score(probabilities: np.ndarray, observed: BoolArray) -> float:
    """Return the mean squared difference between `probabilities` and the outcomes."""
    return _compute_mean((probabilities.astype(float) - observed) ** 2)


def compute_fairmode_indicator(
    forecast: FloatArray, observed: FloatArray, persistence: FloatArray
) -> float:
    """Score one station's daily PM2.5 means, without NaN. FAIRMODE's objective is at most 1."""
    uncertainty = 0.36 * np.sqrt(0.75 * persistence**2 + 0.25 * 25**2)
    reference_mse = _compute_mean((np.abs(observed - persistence) + uncertainty) ** 2)
    return math.sqrt(_divide_or_nan(_compute_mean((forecast - observed) ** 2), reference_mse))
