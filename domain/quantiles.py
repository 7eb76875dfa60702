"""Elementwise functions of quantile forecasts, of shape (..., quantiles) in µg/m³."""

from typing import Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smogcast.domain.arrays import BoolArray, FloatArray

QUANTILE_NAMES: Final = ("q05", "q10", "q25", "q50", "q75", "q90", "q95")
QUANTILE_LEVELS: Final = np.array([int(name[1:]) / 100 for name in QUANTILE_NAMES], np.float32)
MEDIAN_INDEX: Final = QUANTILE_NAMES.index("q50")
LOG_ODDS: Final = np.log(QUANTILE_LEVELS / (1 - QUANTILE_LEVELS)).astype(float)


def compute_pinball_loss(quantiles: FloatArray, observed: FloatArray) -> FloatArray:
    """Return the mean loss over q10 to q90, of shape (...); NaN where `observed` is NaN.

    For a point forecast such as persistence, it equals half the absolute error.
    """
    errors = observed[..., None] - quantiles
    losses: FloatArray = np.maximum(QUANTILE_LEVELS * errors, (QUANTILE_LEVELS - 1) * errors)
    return np.asarray(losses[..., 1:-1].mean(axis=-1))


def is_covered(quantiles: FloatArray, observed: FloatArray, percent: int = 80) -> BoolArray:
    """Return whether `observed` is in the central interval of 50, 80 or 90%. False for NaN."""
    lower = QUANTILE_NAMES.index(f"q{(100 - percent) // 2:02}")
    return (quantiles[..., lower] <= observed) & (observed <= quantiles[..., -1 - lower])


def compute_exceedance_probability(
    quantiles: ArrayLike, threshold: ArrayLike
) -> NDArray[np.float64]:
    """Return P(concentration > `threshold`), of shape (...), against which `threshold` broadcasts.

    Concentrations are approximately log-logistic, so the log-odds are interpolated linearly in the
    log concentration, and extrapolated from the outermost pairs of quantiles.
    """
    gaps = np.log1p(quantiles, dtype=float) - np.log1p(threshold, dtype=float)[..., None]
    lower = ((gaps <= 0).sum(axis=-1, keepdims=True) - 1).clip(0, len(QUANTILE_LEVELS) - 2)
    low, high = np.take_along_axis(gaps, lower, -1), np.take_along_axis(gaps, lower + 1, -1)
    fraction = -low / np.maximum(high - low, 1e-9)
    log_odds = LOG_ODDS[lower] + fraction * np.diff(LOG_ODDS)[lower]
    probability: NDArray[np.float64] = 1 / (1 + np.exp(log_odds[..., 0].clip(-30, 30)))
    return probability
