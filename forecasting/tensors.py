"""Tensor functions that need no Keras import until a graph is traced.

A mask is 1 where a value is present and 0 where it is missing. Graphs use masks and arithmetic
instead of NaN and comparisons, which LiteRT runs several times slower.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Final

import numpy as np

from smogcast.domain.arrays import FloatArray

Arrays = dict[str, FloatArray]
Tensor = Any

MISSING_VALUE: Final = np.float32(-(2**30))
"""Stands for NaN in a graph's input. It is below every valid value."""


def get_ops(tensor: Tensor) -> Any:
    """Return the module that operates on `tensor`: NumPy for an array, otherwise `keras.ops`."""
    if isinstance(tensor, np.ndarray):
        return np
    from smogcast.forecasting.backend import keras

    return keras.ops


def encode_missing(values: FloatArray) -> FloatArray:
    """Return a contiguous copy of `values` with `MISSING_VALUE` in place of NaN."""
    # With a scalar operand, `fmax` takes twice as long.
    return np.fmax(values, np.full(values.shape[1:], MISSING_VALUE), order="C")


def _create_mask(encoded: Tensor) -> Tensor:
    # LiteRT fuses a clip to these limits into the subtraction.
    return get_ops(encoded).clip(encoded - MISSING_VALUE, -1.0, 1.0)


def split_missing(encoded: Tensor) -> tuple[Tensor, Tensor]:
    """Return the result of `encode_missing` with 0 for missing values, and its mask."""
    mask = _create_mask(encoded)
    return encoded * mask, mask


def split_concentrations(encoded: Tensor) -> tuple[Tensor, Tensor]:
    """Like `split_missing`, but negative values become 0 too."""
    return get_ops(encoded).maximum(encoded, 0.0), _create_mask(encoded)


def create_step_mask(differences: Tensor) -> Tensor:
    """Return 1 where `differences`, which are whole numbers, are positive, and otherwise 0."""
    return get_ops(differences).clip(differences, 0.0, 1.0)


def compute_sum(values: Tensor) -> Tensor:
    return get_ops(values).sum(values, axis=-1, keepdims=True)


def divide_by_count(totals: Tensor, counts: Tensor) -> Tensor:
    """Return the mean of `counts` values whose sum is `totals`; 0 for no values."""
    return totals / get_ops(counts).maximum(counts, 1.0)


def stack_rows(series: Sequence[Tensor]) -> Tensor:
    """Stack (samples, steps) to (samples, series, steps)."""
    ops = get_ops(series[0])
    return ops.reshape(ops.concatenate(series, axis=1), (-1, len(series), series[0].shape[1]))


def stack_columns(series: Sequence[Tensor]) -> Tensor:
    """Stack (samples, steps) to (samples, steps, series), without copying value by value."""
    return get_ops(series[0]).swapaxes(stack_rows(series), 1, 2)


def unstack_columns(values: Tensor, count: int) -> list[Tensor]:
    """Return the first `count` columns of (samples, steps, columns), each as (samples, steps)."""
    ops, (_, step_count, column_count) = get_ops(values), values.shape
    joined = ops.reshape(ops.swapaxes(values, 1, 2), (-1, column_count * step_count))
    return [joined[:, index * step_count : (index + 1) * step_count] for index in range(count)]


def split_periods(values: Tensor, period_hours: int = 24) -> Tensor:
    """Reshape (..., hours) to (..., periods, period_hours)."""
    period_count = values.shape[-1] // period_hours
    return get_ops(values).reshape(values, (-1, *values.shape[1:-1], period_count, period_hours))


def repeat_profile(profile: Tensor, hour_count: int) -> Tensor:
    """Repeat (..., 24) to (..., hour_count)."""
    repeated = get_ops(profile).concatenate([profile] * -(-hour_count // 24), axis=-1)
    return repeated[..., :hour_count] if hour_count % 24 else repeated


def sum_spans(values: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor:
    """Sum (..., hours) over each span, given as (start, end) hours before the last."""
    ops = get_ops(values)

    def multiply(series: Tensor, edges: Sequence[tuple[int, int]], step_hours: int) -> Tensor:
        starts, ends = np.array(edges).T
        ages = np.arange(series.shape[-1])[::-1, None] * step_hours
        return ops.matmul(series, ((ages < starts) & (ages >= ends)).astype(np.float32))

    # Leading spans of whole days are cheaper from daily sums, and leave few hours for the rest.
    day_spans = list(takewhile(lambda span: span[0] % 24 == span[1] % 24 == 0, spans))
    hour_spans, parts = spans[len(day_spans) :], []
    if len(day_spans) < 2 or values.shape[-1] % 24:
        hour_spans = spans
    else:
        parts.append(multiply(ops.sum(split_periods(values), axis=-1), day_spans, 24))
    if hour_spans:
        parts.append(multiply(values[..., -max(hour_spans)[0] :], hour_spans, 1))
    return ops.concatenate(parts, axis=-1)
