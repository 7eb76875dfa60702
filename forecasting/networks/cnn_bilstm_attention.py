"""The network of "PM2.5 Concentration Prediction Based on CNN-BiLSTM and Attention Mechanism".

docs/concepts/papers.md lists the choices that the paper leaves open.
"""

from typing import Any, Final

import numpy as np

from smogcast.domain.arrays import FloatArray, IntArray
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import V1_VARIABLES
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.networks.base import Arrays, TrainingConfig
from smogcast.forecasting.networks.min_max_scaling import MinMaxNetwork

_VARIABLE_COUNT: Final = V1_VARIABLES.index("wind_direction")
"""The paper uses the variables that precede the wind direction."""


def _compute_year_and_month(times: IntArray) -> FloatArray:
    months = times.astype("datetime64[s]").astype("datetime64[M]").astype(np.int32)
    return np.stack([1970 + months // 12, 1 + months % 12], axis=-1).astype(np.float32)


class CnnBilstmAttention(MinMaxNetwork):
    name = "cnn-bilstm-attention"
    training_config = TrainingConfig(
        batch_size=150, epochs=50, early_stopping_epochs=3, validate_on_tail=True
    )
    feature_names = (*V1_VARIABLES[:_VARIABLE_COUNT], "year", "month")
    scaled_minimum = 0

    def fit_scaling(self, times: IntArray, values: FloatArray, is_located: bool = False) -> Arrays:
        calendar = _compute_year_and_month(times)
        scaling = self.fit_min_max(np.concatenate([values[:, :_VARIABLE_COUNT], calendar], axis=1))
        # In service, the year always leaves its training range, and the month may.
        scaling["minimum"][_VARIABLE_COUNT:] = calendar.min(axis=0)
        scaling["maximum"][_VARIABLE_COUNT:] = calendar.max(axis=0)
        return scaling

    def create_inputs(self, batch: InputBatch, scaling: Arrays) -> Arrays:
        hours = self.task.window
        # Most samples of a batch share their origin.
        origins, indices = np.unique(batch.origins, return_inverse=True)
        calendar = _compute_year_and_month(origins[:, None] + np.arange(1 - hours, 1) * HOUR)
        values = np.concatenate([batch.windows[:, -hours:, :_VARIABLE_COUNT], calendar[indices]], 2)
        self.clip_inputs(values, scaling)
        return {"window": self.scale_inputs(values, scaling["mean"], scaling)}

    def build(self) -> Any:
        from smogcast.forecasting.backend import keras

        layers, ops = keras.layers, keras.ops
        feature_count = len(self.feature_names)
        window = keras.Input((self.task.window, feature_count), name="window")
        hidden = layers.Conv1D(12, 64, padding="same", activation="relu", name="cnn")(window)
        hidden = layers.Dropout(0.2)(
            layers.Bidirectional(layers.LSTM(4, return_sequences=True), name="bilstm")(hidden)
        )
        # Equations 2 to 4 require a state for each feature, and give one value for each hour.
        states = window + layers.Dense(feature_count, name="states")(hidden)
        weights = ops.softmax(ops.tanh(layers.Dense(feature_count, name="scores")(states)), axis=-1)
        context = ops.sum(weights * states, axis=-1)
        hidden = layers.Dense(128, activation="relu", name="dense")(layers.Dropout(0.5)(context))
        raw = layers.Dense(self.task.horizon, name="leads")(hidden)
        return keras.Model({"window": window}, {"raw": raw, "variables": ops.mean(weights, axis=1)})
