"""`dense-attention`: its inputs, loss and decoding."""

from dataclasses import replace
from typing import Any, Final, Self

import numpy as np

from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array
from smogcast.domain.quantiles import QUANTILE_LEVELS
from smogcast.domain.timestamps import DAY, WINDOW_HOURS
from smogcast.domain.variables import POLLUTANTS, V1_VARIABLES
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.networks.base import (
    TYPICAL_LEVELS,
    Arrays,
    Network,
    Tensor,
    TrainingConfig,
)
from smogcast.forecasting.networks.dense_attention.tensors import (
    LOCATION_WIDTH,
    WEEK_HOURS,
    compute_log_offset,
)
from smogcast.forecasting.tensors import MISSING_VALUE, encode_missing, get_ops

LOSS_EXPONENT: Final = 0.5
"""The loss compares square roots. Logarithms would neglect smog, and µg/m³ everything else."""
_WAVELENGTHS_DEGREES: Final = np.geomspace(0.1, 0.4, LOCATION_WIDTH // 2)
_WAVE_ANGLES: Final = 2.4 * np.arange(LOCATION_WIDTH // 2)  # The golden angle spreads them evenly.
_WAVE_VECTORS: Final = np.array([np.cos(_WAVE_ANGLES), np.sin(_WAVE_ANGLES)]) / _WAVELENGTHS_DEGREES


def _encode_location(coordinates: FloatArray) -> FloatArray:
    """Return Fourier features that distinguish stations a few km apart; 0 without coordinates."""
    phases = 2 * np.pi * (coordinates[..., None] * _WAVE_VECTORS).sum(axis=1)
    return np.nan_to_num(np.hstack([np.sin(phases), np.cos(phases)], dtype=np.float32))


def _create_calendar(batch: InputBatch) -> FloatArray:
    """Return solar days since Monday, the angle since the December solstice, and the latitude."""
    days, (latitude, longitude) = batch.origins / DAY, batch.coordinates.T
    weekday = (days + 3 + longitude / 360) % 7  # 1970-01-01 was a Thursday.
    year_angle = 2 * np.pi * ((days + 10) / 365.25 % 1)
    return np.stack([weekday, year_angle, np.radians(latitude)], axis=1, dtype=np.float32)


def _compute_level(target: FloatArray, default: float) -> FloatArray:
    """Return (samples, 1): the mean of the encoded `target`, or `default` if it has no value."""
    counts = (target > MISSING_VALUE).sum(axis=1, dtype=np.int16, keepdims=True)
    means = target.clip(0).sum(axis=1, keepdims=True) / counts.clip(1)
    return np.where(counts, means, default)


class DenseAttention(Network):
    name = "dense-attention"
    training_config = TrainingConfig(
        batch_size=256,
        epochs=10,
        max_steps=400,  # A longer run memorizes the episodes of a single region.
        learning_rate=1e-3,
        weight_decay=0.1,
        augment=True,
        weather_dropout_rate=0,  # The loss covers the forecast without weather too.
        interval_margins=(1.02, 1.02),
    )
    feature_names = (*V1_VARIABLES, "weather_forecast")
    uses_exogenous_inputs = True

    def get_graph_key(self) -> Self:
        return replace(self, task=replace(self.task, pollutant=POLLUTANTS[0], window=WINDOW_HOURS))

    def fit_scaling(self, times: IntArray, values: FloatArray, is_located: bool = False) -> Arrays:
        """Without coordinates, the calendar's weights stay random, so it must stay masked."""
        return {} if is_located else {"calendar_mask": create_nan_array(1)}

    def build(self) -> Any:
        from smogcast.forecasting.networks.dense_attention.graph import build_graph

        return build_graph(self.task.horizon)

    def create_inputs(self, batch: InputBatch, scaling: Arrays) -> Arrays:
        target = encode_missing(batch.windows[..., self.target_column])
        week = encode_missing(batch.windows[:, -WEEK_HOURS:].swapaxes(1, 2))
        target[:, : -self.task.window] = week[..., : -self.task.window] = MISSING_VALUE
        is_target = np.arange(len(POLLUTANTS)) == self.target_column
        return {
            "target": target,
            "level": _compute_level(target, TYPICAL_LEVELS[self.target_column] / 2),
            "pollutant": np.tile(is_target.astype(np.float32), (len(batch), 1)),
            "week": week,
            "past_weather": encode_missing(batch.past_weather),
            "weather": encode_missing(batch.weather),
            "region": encode_missing(batch.region),
            # It keeps NaN, so that an unknown latitude does not compare as southern.
            "calendar": _create_calendar(batch) * scaling.get("calendar_mask", 1),
            "location": _encode_location(batch.coordinates),
        }

    def encode_targets(self, observed: FloatArray, inputs: Arrays, scaling: Arrays) -> FloatArray:
        offset = compute_log_offset(inputs["level"])
        return np.asarray(np.log((observed.clip(0) + offset) / (inputs["level"] + offset)))

    def compute_loss(self, targets: Tensor, raw: Tensor) -> Tensor:
        """Return the pinball loss, averaged over the forecasts without and with weather."""
        ops, targets = get_ops(raw), targets[:, None, :, None]
        is_missing = ops.isnan(targets)
        observed = ops.exp(LOSS_EXPONENT * ops.where(is_missing, 0.0, targets))
        errors = (observed - ops.exp(LOSS_EXPONENT * ops.minimum(raw, 8.0))) / LOSS_EXPONENT
        pinball = ops.maximum(errors * QUANTILE_LEVELS, errors * (QUANTILE_LEVELS - 1))
        # Errors at the first leads are small, and would otherwise have little influence.
        lead_weights = 1 + 4 / np.arange(1, raw.shape[2] + 1, dtype=np.float32)[:, None]
        return ops.mean(ops.where(is_missing, 0.0, pinball) * lead_weights, axis=(1, 2, 3))

    def decode(self, raw: FloatArray, inputs: Arrays, scaling: Arrays) -> FloatArray:
        level = inputs["level"][..., None]
        offset = compute_log_offset(level)
        return np.asarray((level + offset) * np.exp(raw[:, 1]) - offset)
