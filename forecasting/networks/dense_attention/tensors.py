"""Masked statistics over the last axis of a tensor, which is time.

A mask is 1 where a value is present and 0 where it is missing. Missing values are 0.
"""

from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np
from numpy.typing import ArrayLike

from smogcast.domain.arrays import FloatArray
from smogcast.forecasting.networks.base import Tensor
from smogcast.forecasting.tensors import compute_sum, get_ops, sum_spans

WEEK_HOURS: Final = 168
MAX_FEATURE: Final = 5
LOCATION_WIDTH: Final = 32


def create_constant(values: ArrayLike) -> FloatArray:
    return np.asarray(values, np.float32)


def compute_log_offset(level: Tensor) -> Tensor:
    """Return the concentration added before a logarithm, so that noise near 0 does not dominate."""
    return 0.25 * level + 0.5


def clip_features(values: Tensor) -> Tensor:
    return get_ops(values).clip(values, -MAX_FEATURE, MAX_FEATURE)


def join_features(parts: Sequence[Tensor], axis: int = -1) -> Tensor:
    return clip_features(get_ops(parts[0]).concatenate(parts, axis))


def compute_mean(values: Tensor, mask: Tensor, prior_count: float = 1e-6) -> Tensor:
    """Return the mean, shrunk towards 0 as if `prior_count` zeros had been observed too."""
    return compute_sum(values) / (compute_sum(mask) + prior_count)


def pool_spans(
    values: Tensor, mask: Tensor, spans: Iterable[tuple[int, int]]
) -> tuple[Tensor, Tensor]:
    """Return the mean and the mask of each span, given as (start, end) hours before the last."""
    spans = list(spans)
    counts = sum_spans(mask, spans)
    return sum_spans(values, spans) / (counts + 1e-6), get_ops(counts).minimum(counts, 1.0)


def sum_periods(periods: Tensor) -> Tensor:
    """Sum the result of `split_periods` by hour of the period. Index 0 has the phase of lead 1."""
    return get_ops(periods).sum(periods, axis=-2)


def join_periods(periods: Tensor) -> Tensor:
    """Invert `split_periods`."""
    *outer_sizes, period_count, period_hours = periods.shape[1:]
    return get_ops(periods).reshape(periods, (-1, *outer_sizes, period_count * period_hours))
