"""Layers and lead curves that the decoders of `dense-attention` share."""

from typing import Final

import numpy as np

from smogcast.domain.arrays import FloatArray
from smogcast.forecasting.backend import keras
from smogcast.forecasting.networks.base import (
    SPAN_EDGES_HOURS,
    Tensor,
)
from smogcast.forecasting.networks.dense_attention.tensors import (
    clip_features,
    create_constant,
)

layers, ops = keras.layers, keras.ops

DROPOUT_RATE: Final = 0.1


class LeadCurves:
    """Fixed functions of the lead. Rows are curves, and columns are leads."""

    def __init__(self, horizon: int) -> None:
        self.leads = leads = np.arange(1, horizon + 1, dtype=np.float32)
        self.error_growth = leads / (leads + 4)
        decays = [np.exp((1 - leads) / hours) for hours in (2, 6, 16, 48, np.inf)]
        waves = [wave(leads * np.pi / 12) * np.exp(-leads / 48) for wave in (np.sin, np.cos)]
        self.decays, self.median_basis = create_constant(decays), create_constant([*decays, *waves])
        self.gap_basis = self.decays[[1, 4]]
        self.positions = create_constant([*decays[:4], *waves, np.exp(2 - 2 * leads)])

    def compute_magnitude_basis(self) -> FloatArray:
        """Return a matrix from the coefficients of the median's and the gaps' curves to a vector.

        Its norm is the root mean square of the median's term, without expanding that to all leads.
        """
        factor = np.linalg.qr(self.median_basis.T.astype(float), "r").T / np.sqrt(len(self.leads))
        return create_constant(np.pad(factor, [(0, len(self.gap_basis)), (0, 0)]))

    def compute_span_logits(self) -> FloatArray:
        """Return (spans, leads), such that the untrained network fades from persistence."""
        edges, leads = np.array(SPAN_EDGES_HOURS), self.leads[:, None]
        ages = (edges[:-1] + edges[1:] - 1) / 2
        logits = np.log(-np.diff(edges)) - (1.4 + 1.1 / leads) * np.log(ages + leads)
        return create_constant(logits.T)


def apply_dense(inputs: Tensor, width: int, name: str, activation: str | None = None) -> Tensor:
    return layers.Dense(width, activation, name=name)(inputs)


def apply_head(inputs: Tensor, width: int, name: str) -> Tensor:
    """Apply a dense layer whose output is 0 before training."""
    return layers.Dense(width, kernel_initializer="zeros", name=name)(inputs)


def append_constants(inputs: Tensor, constants: FloatArray, axis: int) -> Tensor:
    """Append the matrix `constants` to each sample of `inputs`, along `axis` 1 or 2."""
    return ops.concatenate([inputs, ops.zeros_like(inputs[:, :1, :1]) + constants], axis)


def swap_last_axes(tensor: Tensor) -> Tensor:
    """Dense layers need features last. All other operators are faster on a long last axis."""
    return ops.swapaxes(tensor, -1, -2)


def create_tokens(parts: list[Tensor], positions: FloatArray) -> Tensor:
    """Join `parts` of shape (samples, features, tokens) to (samples, tokens, features)."""
    features = append_constants(ops.concatenate(parts, axis=1), positions, axis=1)
    return clip_features(swap_last_axes(features))
