"""`conv-gru-attention`: its inputs, loss and decoding."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from smogcast.domain.arrays import FloatArray, compute_nanmean
from smogcast.domain.quantiles import QUANTILE_LEVELS
from smogcast.domain.timestamps import WINDOW_HOURS
from smogcast.domain.variables import POLLUTANTS, V1_VARIABLES
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.networks.base import TYPICAL_LEVELS, Network, TrainingConfig
from smogcast.forecasting.networks.conv_gru_attention.window_statistics import (
    from_log_ratio,
    to_log_ratio,
)
from smogcast.forecasting.tensors import MISSING_VALUE, Arrays, Tensor, encode_missing, get_ops


class ConvGruAttention(Network):
    name = "conv-gru-attention"
    training_config = TrainingConfig(
        batch_size=256,
        epochs=10,
        max_steps=2400,
        learning_rate=4e-3,
        weight_decay=0.7,
        augment=True,
        interval_margins=(1.12, 1.03),
    )
    feature_names = V1_VARIABLES
    uses_exogenous_inputs = True

    def get_graph_key(self) -> Self:
        return replace(self, task=replace(self.task, pollutant=POLLUTANTS[0], window=WINDOW_HOURS))

    def create_inputs(self, batch: InputBatch, scaling: Arrays) -> Arrays:
        windows = encode_missing(batch.windows.swapaxes(1, 2))
        windows[..., : -self.task.window] = MISSING_VALUE
        target = batch.windows[:, -self.task.window :, self.target_column]
        level = compute_nanmean(target, axis=1).clip(0)[:, None]
        return {
            "windows": windows,
            "target": windows[:, self.target_column],
            "level": np.nan_to_num(level, nan=TYPICAL_LEVELS[self.target_column] / 2),
            "weather": encode_missing(batch.weather),
            "region": encode_missing(batch.region),
        }

    def build(self) -> Any:
        from smogcast.forecasting.networks.conv_gru_attention.graph import build_graph

        return build_graph(self.task.horizon)

    def encode_targets(self, observed: FloatArray, inputs: Arrays, scaling: Arrays) -> FloatArray:
        return np.asarray(to_log_ratio(observed, inputs["level"]))

    def compute_loss(self, targets: Tensor, raw: Tensor) -> Tensor:
        """Return the pinball loss, computed for each member separately to keep them diverse."""
        ops, targets = get_ops(raw), targets[:, None, :, None]
        is_missing = ops.isnan(targets)
        # Quantiles are invariant under monotonic transforms. A log scale would underweight
        # pollution episodes, and a linear scale everything else.
        power = 0.3
        targets = ops.where(is_missing, 0.0, targets)
        error = (ops.exp(power * targets) - ops.exp(power * raw)) / power
        loss = ops.maximum(error * QUANTILE_LEVELS, error * (QUANTILE_LEVELS - 1))
        # Errors at short leads are small, and would otherwise contribute little.
        lead_weights = 1 + 4 / np.arange(1, raw.shape[2] + 1, dtype=np.float32)[:, None]
        return ops.mean(ops.where(is_missing, 0.0, loss) * lead_weights, axis=(1, 2, 3))

    def decode(self, raw: FloatArray, inputs: Arrays, scaling: Arrays) -> FloatArray:
        return np.asarray(from_log_ratio(raw.mean(axis=1), inputs["level"][..., None]))
