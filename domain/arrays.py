"""Array types and helpers. NaN denotes a missing value."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]


def create_nan_array(*shape: int) -> FloatArray:
    values = np.empty(shape, np.float32)
    values.fill(np.nan)  # `np.full` has more overhead.
    return values


def compute_nanmean(values: FloatArray, axis: int) -> FloatArray:
    """Equivalent to `np.nanmean`, but without a warning for an all-NaN slice."""
    is_missing = np.isnan(values)
    count = (~is_missing).sum(axis, dtype=np.float32)
    with np.errstate(invalid="ignore"):
        mean: FloatArray = np.where(is_missing, np.float32(0), values).sum(axis) / count
    return mean


def select_columns(
    values: FloatArray, source_names: Sequence[str], target_names: Sequence[str]
) -> FloatArray:
    """Reindex the last axis by name, with NaN for absent names. No copy if the names are equal."""
    if tuple(source_names) == tuple(target_names):
        return values
    selected = create_nan_array(*values.shape[:-1], len(target_names))
    for column, name in enumerate(target_names):
        if name in source_names:
            selected[..., column] = values[..., source_names.index(name)]
    return selected
