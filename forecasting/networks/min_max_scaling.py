"""The base class of the papers' networks: min-max scaling and a point forecast by squared error."""

from typing import ClassVar

import numpy as np

from smogcast.domain.arrays import FloatArray
from smogcast.forecasting.networks.base import Arrays, Network, Tensor
from smogcast.forecasting.tensors import get_ops


class MinMaxNetwork(Network):
    scaled_minimum: ClassVar[float]
    """The training range of each feature is mapped to [scaled_minimum, 1]."""

    def fit_min_max(self, values: FloatArray) -> Arrays:
        """Fit the scaling to `values` (readings, features). The keys are stored in `arrays.npz`.

        A value is `origin + unit * scaled`. Both are NaN for a feature that never occurs.
        `minimum` and `maximum` are the limits for `clip_inputs`: the training value for a constant
        feature, and infinite for the others.
        """
        lowest, highest = np.fmin.reduce(values), np.fmax.reduce(values)
        is_constant = highest == lowest
        unit = np.where(is_constant, np.float32(1), highest - lowest) / (1 - self.scaled_minimum)
        with np.errstate(invalid="ignore"):
            mean = np.nansum(values, axis=0, dtype=np.float64) / (~np.isnan(values)).sum(axis=0)
        return {
            "mean": mean.astype(np.float32),
            "origin": lowest - self.scaled_minimum * unit,
            "unit": unit,
            "minimum": np.where(is_constant, lowest, np.float32(-np.inf)),
            "maximum": np.where(is_constant, highest, np.float32(np.inf)),
        }

    def clip_inputs(self, values: FloatArray, scaling: Arrays) -> None:
        """Clip `values` (samples, hours, features) in place. NaN stays NaN.

        The weights of an input that was constant in training keep their random initial values.
        """
        for index in np.flatnonzero(np.isfinite(scaling["maximum"])):
            series = values[..., index]
            series.clip(scaling["minimum"][index], scaling["maximum"][index], out=series)

    def scale_inputs(self, values: FloatArray, fill: FloatArray, scaling: Arrays) -> FloatArray:
        """Replace NaN with `fill`, of shape ([samples,] features), and scale, in place."""
        # Windows are flattened, because NumPy is slow when the innermost axis is short.
        rows = values.reshape(len(values), -1)
        fill, origin, unit = (
            np.tile(array, values.shape[1]) for array in (fill, scaling["origin"], scaling["unit"])
        )
        np.copyto(rows, fill, where=np.isnan(rows))
        rows -= origin
        rows /= unit
        rows[:, np.isnan(unit)] = 0
        return rows.reshape(values.shape)

    def encode_targets(self, observed: FloatArray, inputs: Arrays, scaling: Arrays) -> FloatArray:
        column = self.target_column
        return np.asarray((observed - scaling["origin"][column]) / scaling["unit"][column])

    def compute_loss(self, targets: Tensor, raw: Tensor) -> Tensor:
        ops = get_ops(raw)
        is_missing = ops.isnan(targets)
        error = ops.where(is_missing, 0.0, raw - ops.where(is_missing, 0.0, targets))
        return ops.mean(ops.square(error), axis=-1)

    def decode(self, raw: FloatArray, inputs: Arrays, scaling: Arrays) -> FloatArray:
        column = self.target_column
        return np.asarray(raw[..., None] * scaling["unit"][column] + scaling["origin"][column])
