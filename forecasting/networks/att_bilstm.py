"""ATT-Bi-LSTM: temporal attention between two bidirectional LSTMs.

docs/concepts/papers.md lists the choices that the paper leaves open.
"""

from typing import Any

import numpy as np

from smogcast.domain.arrays import FloatArray, IntArray, compute_nanmean
from smogcast.domain.variables import V1_VARIABLES
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.networks.base import Arrays, Tensor, TrainingConfig
from smogcast.forecasting.networks.min_max_scaling import MinMaxNetwork


def apply_bilstm(series: Tensor, units: int, name: str, *, return_sequences: bool) -> Tensor:
    from smogcast.forecasting.backend import keras

    layers = keras.layers
    layer = layers.Bidirectional(layers.LSTM(units, return_sequences=return_sequences), name=name)
    return layers.Dropout(0.2)(layers.LeakyReLU()(layer(series)))


def apply_attention(series: Tensor) -> tuple[Tensor, Tensor]:
    """Return the context (samples, 1, features) and the attention weights (samples, hours)."""
    from smogcast.forecasting.backend import keras

    weights = keras.ops.softmax(keras.layers.Dense(1, name="scores")(series), axis=1)
    return keras.layers.Dot(axes=1)([weights, series]), weights[..., 0]


class AttBilstm(MinMaxNetwork):
    name = "att-bilstm"
    training_config = TrainingConfig(
        batch_size=128,
        epochs=50,
        early_stopping_epochs=3,
        validate_on_tail=True,
        requires_complete_windows=True,
    )
    feature_names = V1_VARIABLES[: V1_VARIABLES.index("temperature")]
    scaled_minimum = -1

    def fit_scaling(self, times: IntArray, values: FloatArray, is_located: bool = False) -> Arrays:
        return self.fit_min_max(values[:, : len(self.feature_names)])

    def create_inputs(self, batch: InputBatch, scaling: Arrays) -> Arrays:
        values = batch.windows[:, -self.task.window :, : len(self.feature_names)].copy()
        self.clip_inputs(values, scaling)
        # Training skips windows with gaps, but inference must impute them.
        window_means = compute_nanmean(values, axis=1)
        fill = np.where(np.isnan(window_means), scaling["mean"], window_means)
        return {"window": self.scale_inputs(values, fill, scaling)}

    def get_time_spans(self) -> tuple[int, ...]:
        return tuple(range(self.task.window, -1, -1))

    def build(self) -> Any:
        from smogcast.forecasting.backend import keras

        window = keras.Input((self.task.window, len(self.feature_names)), name="window")
        hidden = apply_bilstm(window, 128, "hours", return_sequences=True)
        context, weights = apply_attention(hidden)
        hidden = apply_bilstm(context, 256, "context", return_sequences=False)
        raw = keras.layers.Dense(self.task.horizon, name="leads")(hidden)
        return keras.Model({"window": window}, {"raw": raw, "time": weights})
