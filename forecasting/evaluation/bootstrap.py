"""Confidence intervals from a circular block bootstrap over days."""

import math
from statistics import NormalDist
from typing import Final

import numpy as np

from smogcast.domain.arrays import IntArray
from smogcast.domain.timestamps import DAY

CONFIDENCE: Final = 0.975
"""One-sided, so an interval has a confidence of 95%."""
RESAMPLE_COUNT: Final = 4000


def sum_by_day(origins: IntArray, values: np.ndarray) -> np.ndarray:
    """Sum `values` (origins, ...) over each day that has an origin, in order, ignoring NaN."""
    _, days = np.unique((origins - origins.min()) // DAY, return_inverse=True)
    return np.bincount(days, np.nansum(values.reshape(len(origins), -1), axis=1))


def _compute_small_sample_factor(block_count: float) -> float:
    """Return the factor by which a bootstrap interval from `block_count` blocks is too narrow.

    It combines Bessel's correction and the ratio of Student's t quantile to the normal one, to
    first order. Overlapping blocks have 1.5 times the degrees of freedom of disjoint ones.
    """
    degrees, z = max(block_count - 1, 1), NormalDist().inv_cdf(CONFIDENCE)
    return math.sqrt(1 + 1 / degrees) * (1 + (z**2 + 1) / (4 * 1.5 * degrees))


def compute_ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> tuple[float, float]:
    """Return the bounds of `numerators.sum() / denominators.sum()`. Both have a value per day."""
    day_count, ratio = len(numerators), numerators.sum() / denominators.sum()
    # Forecasts overlap and weather persists, so consecutive days are resampled together.
    block_days = max(1, min(math.isqrt(day_count), day_count // 4))
    shape = RESAMPLE_COUNT, -(-day_count // block_days), 1
    blocks = np.random.default_rng(0).integers(day_count, size=shape) + np.arange(block_days)
    days = blocks.reshape(RESAMPLE_COUNT, -1)[:, :day_count] % day_count
    ratios = numerators[days].sum(axis=1) / denominators[days].sum(axis=1)
    deviations = np.nanquantile(ratios, [1 - CONFIDENCE, CONFIDENCE]) - ratio
    lower, upper = ratio + _compute_small_sample_factor(day_count / block_days) * deviations
    return float(lower), float(upper)
