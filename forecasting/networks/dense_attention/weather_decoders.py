"""The two terms of `dense-attention` that read the weather forecast."""

from typing import Final

import numpy as np

from smogcast.domain.quantiles import MEDIAN_INDEX
from smogcast.forecasting.backend import keras
from smogcast.forecasting.networks.base import (
    Tensor,
)
from smogcast.forecasting.networks.dense_attention.blocks import (
    DROPOUT_RATE,
    LeadCurves,
    append_constants,
    apply_dense,
    apply_head,
    swap_last_axes,
)
from smogcast.forecasting.networks.dense_attention.tensors import (
    clip_features,
)
from smogcast.forecasting.networks.dense_attention.weather_regression import interpolate_steps
from smogcast.forecasting.tensors import stack_rows

layers, ops = keras.layers, keras.ops

WEATHER_WIDTH: Final = 48
LEADS_PER_STEP: Final = 3
LOCATION_GAINS: Final = {"location_query": 4, "location_coefficients": 0.7}
"""These layers adapt the weather terms to each station. Pretraining leaves them at 0, so their
inputs are scaled for the few small steps of fine-tuning."""


def _embed_location(features: dict[str, Tensor], width: int, name: str) -> Tensor:
    return apply_head(LOCATION_GAINS[name] * features["location"], width, name)


class _GatedAverage(layers.Layer):  # type: ignore[name-defined,misc]
    """A moving average over steps with a learned rate, as in a box model of accumulation."""

    def call(self, inputs: Tensor) -> Tensor:
        logits, values = ops.split(ops.transpose(inputs, (1, 0, 2)), 2, axis=-1)
        rates = ops.sigmoid(logits + np.linspace(-2.5, 1, WEATHER_WIDTH, dtype=np.float32))
        retentions, inflows = (
            ops.split(tensor, inputs.shape[1]) for tensor in (1 - rates, rates * values)
        )
        states = [inflows[0]]
        for retention, inflow in zip(retentions[1:], inflows[1:], strict=True):
            states.append(retention * states[-1] + inflow)
        return ops.transpose(ops.concatenate(states), (1, 0, 2))


def decode_forecast(
    features: dict[str, Tensor], context: Tensor, median: Tensor, curves: LeadCurves
) -> tuple[Tensor, Tensor]:
    """Return what the weather forecast adds to the median and to the gap logits."""
    horizon, profile = median.shape[1], features["profile"]
    step_count = -(-horizon // LEADS_PER_STEP)
    provider = ops.concatenate([features["provider"], context], axis=-1)
    provider = apply_dense(provider, WEATHER_WIDTH, "provider", "silu")
    baseline = clip_features(stack_rows([median, 2 * profile]))
    steps = swap_last_axes(ops.concatenate([features["forecast"], baseline, features["sun"]], 1))
    steps = ops.pad(steps, [(0, 0), (0, -horizon % LEADS_PER_STEP), (0, 0)])
    steps = layers.Reshape((step_count, -1))(steps)
    steps = append_constants(steps, curves.positions.T[::LEADS_PER_STEP, :4], axis=2)
    steps = apply_dense(steps, WEATHER_WIDTH, "weather_in")
    query = apply_dense(provider, WEATHER_WIDTH, "weather_query")
    query += _embed_location(features, WEATHER_WIDTH, "location_query")
    steps = ops.silu(steps + query[:, None])

    # Fronts arrive early or late, so each step also reads the adjacent ones.
    padded = ops.pad(steps, [(0, 0), (1, 1), (0, 0)])
    adjacent = ops.concatenate([padded[:, :-2], steps, padded[:, 2:]], axis=-1)
    adjacent = apply_dense(adjacent, WEATHER_WIDTH, "weather_adjacent", "silu")
    steps += layers.Dropout(DROPOUT_RATE, (None, 1, WEATHER_WIDTH))(adjacent)
    averages = _GatedAverage()(apply_dense(steps, 2 * WEATHER_WIDTH, "weather_rates"))
    steps = ops.concatenate([steps, averages], axis=-1)
    steps = apply_dense(steps, WEATHER_WIDTH, "weather_block", "silu")
    steps *= 1 + apply_head(provider, WEATHER_WIDTH, "weather_gain")[:, None]

    head = layers.Reshape((-1, 5))(apply_head(steps, LEADS_PER_STEP * 5, "weather_head"))
    trust = 2 * ops.sigmoid(apply_head(provider, 1, "weather_trust")) * features["credibility"]
    head = swap_last_axes(head[:, :horizon] * trust[..., None])
    shift = head[:, 0] + (head[:, 1] * median + head[:, 2] * profile) / 2
    below, above = head[:, 3:4], head[:, 4:]
    gaps = ops.concatenate([below] * MEDIAN_INDEX + [above] * MEDIAN_INDEX, axis=1)
    return shift * curves.error_growth, gaps


def decode_regression(
    features: dict[str, Tensor], is_target: Tensor, median: Tensor, curves: LeadCurves
) -> Tensor:
    """Return what the weather regression adds to the median.

    Its coefficients do not depend on the station's history, so they cannot memorize a region.
    """
    regression, has_past = features["regression"], features["has_provider_past"]
    conditions = ops.concatenate([is_target / 2, 1 - has_past], axis=-1)
    coefficients = apply_head(conditions, regression.shape[1] + 1, "regression_head")
    coefficients += _embed_location(features, coefficients.shape[1], "location_coefficients")
    steps = ops.sum(coefficients[:, 1:, None] * regression, axis=1)
    shift = interpolate_steps(steps, median.shape[1])
    shift += coefficients[:, :1] * clip_features(median - features["profile"])
    trust = 2 * ops.sigmoid(apply_head(features["provider"] / 3, 1, "regression_trust"))
    return shift * (trust * features["credibility"]) * curves.error_growth
