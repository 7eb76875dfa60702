"""An ensemble of GRU decoders with attention over variables, time spans and sectors.

The `name` of each layer is its key in stored models, and must not change.
"""

from operator import itemgetter
from typing import Any, Final

import numpy as np

from smogcast.domain.spatial.grid import REGION_SHAPE
from smogcast.domain.spatial.sectors import SECTORS
from smogcast.domain.timestamps import WINDOW_HOURS
from smogcast.domain.variables import V1_VARIABLES, V1_WEATHER_VARIABLES
from smogcast.forecasting.backend import keras
from smogcast.forecasting.networks.base import GAPS_TO_OFFSETS, Tensor
from smogcast.forecasting.networks.conv_gru_attention import features
from smogcast.forecasting.networks.conv_gru_attention.features import CHANNELS, SPAN_COUNT
from smogcast.forecasting.tensors import unstack_columns

layers, ops = keras.layers, keras.ops

MEMBER_COUNT: Final = 2
HIDDEN_SIZE: Final = 48
LEADS_PER_STEP: Final = 3
UPWIND_BIAS: Final = 0.5
"""Added to the attention score of upwind sectors. It is not learned, because few training sets
have both wind and distant stations."""

_CHANNELS_TO_VARIABLES: Final = np.equal.outer(CHANNELS, V1_VARIABLES).astype(np.float32)


def _apply_masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return ops.softmax(scores + (mask - 1) * 30, axis=1)


def _encode_past(past: Tensor, static: Tensor, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the hidden state, and the attention weights of the channels and of the spans."""
    values, mask = past[:, :, :SPAN_COUNT], past[:, :, SPAN_COUNT : 2 * SPAN_COUNT]
    count = len(CHANNELS)
    embed = layers.EinsumDense("bcs,cse->bce", (count, 16), "silu", "ce", name=f"{name}_channels")
    channels = embed(past)
    scores = layers.EinsumDense("bce,ce->bc", count, bias_axes="c", name=f"{name}_pick")(channels)
    channel_weights = _apply_masked_softmax(scores, ops.max(mask, axis=2))
    gate = 4 * channel_weights[:, :, None]

    series = ops.transpose(values * gate, (0, 2, 1))
    spans = layers.Conv1D(16, 3, padding="causal", activation="silu", name=f"{name}_spans")(series)
    scores = layers.EinsumDense("bse,se->bs", SPAN_COUNT, bias_axes="s", name=f"{name}_when")(spans)
    span_weights = _apply_masked_softmax(scores, ops.max(mask, axis=1))

    contexts = [layers.Flatten()(channels * gate), ops.sum(spans * span_weights[:, :, None], 1)]
    context = ops.concatenate([layers.Dropout(0.5)(ops.concatenate(contexts, 1)), static], 1)
    state = layers.Dense(HIDDEN_SIZE, "silu", name=f"{name}_state")(context)
    return state, channel_weights, span_weights


def _encode_region(region: Tensor, horizon: int, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return offsets to the hidden state and to each lead, and the sectors' attention weights.

    No layer after the gate has a bias, so both offsets are zero without neighbours.
    """
    mask, upwind, values = region[..., 0], region[..., 1], region[..., 2:]
    count = len(SECTORS)
    embed = layers.EinsumDense("bsf,fe->bse", (count, 16), "silu", "se", name=f"{name}_sectors")
    sectors = embed(values)
    scores = layers.EinsumDense("bse,e->bs", count, bias_axes="s", name=f"{name}_where")(sectors)
    weights = _apply_masked_softmax(scores + UPWIND_BIAS * upwind, mask)
    gate = weights * mask * (2.5 * ops.sqrt(ops.sum(mask, axis=1, keepdims=True)))
    context = layers.Flatten()(ops.concatenate([values, sectors[..., :4]], 2) * gate[:, :, None])
    context = layers.Dropout(0.3)(context)
    state = layers.Dense(HIDDEN_SIZE, "silu", False, name=f"{name}_region")(context)
    bottleneck = layers.Dense(6, use_bias=False, name=f"{name}_arriving")(context)
    shift = layers.Dense(horizon, None, False, "zeros", name=f"{name}_shift")(bottleneck)
    return 0.5 * state, 0.1 * shift[:, :, None], weights


def _decode_leads(state: Tensor, future: Tensor, anchor: Tensor, name: str) -> Tensor:
    """Return log ratios of shape (samples, leads, quantiles)."""
    horizon = future.shape[1]
    future = ops.pad(future, [(0, 0), (0, -horizon % LEADS_PER_STEP), (0, 0)])
    lead_count, step_count = future.shape[1], future.shape[1] // LEADS_PER_STEP
    # Active only in training, where exact levels and cycles would identify the episode.
    noise = layers.GaussianNoise(0.4)
    level_noise = noise(future[:, :1] * 0) * features.LEVEL_MASK
    steps = future + level_noise + noise(future * 0) * features.CYCLE_MASK
    steps = layers.Reshape((step_count, LEADS_PER_STEP * features.FUTURE_FEATURE_COUNT))(steps)
    steps = layers.Dense(32, "silu", name=f"{name}_hours")(steps)
    backward = layers.GRU(16, return_sequences=True, go_backwards=True, name=f"{name}_later")(steps)
    steps = ops.concatenate([steps, ops.flip(backward, axis=1)], axis=2)
    # Weather forecasts have timing errors, so each step also reads the adjacent steps.
    steps = layers.Conv1D(HIDDEN_SIZE, 3, padding="same", name=f"{name}_weather")(steps)
    steps = ops.silu(steps + layers.Dense(HIDDEN_SIZE, name=f"{name}_setting")(state)[:, None])
    steps = layers.Dropout(0.2)(steps)
    initial_state = layers.Dense(HIDDEN_SIZE, "tanh", name=f"{name}_start")(state)
    gru = layers.GRU(HIDDEN_SIZE, return_sequences=True, name=f"{name}_gru")
    hidden = ops.concatenate([gru(steps, initial_state=initial_state), steps], axis=2)

    # For each lead: the decay, cycle, trend and shift terms, then the gaps between quantiles.
    term_count = 4 + len(GAPS_TO_OFFSETS)
    shape = (step_count, LEADS_PER_STEP * term_count)
    head = layers.EinsumDense(
        "bsw,wt->bst", shape, bias_axes="st", kernel_initializer="zeros", name=f"{name}_head"
    )
    terms = layers.Reshape((lead_count, term_count))(head(hidden))
    decay_logits, cycle_gains, trend_gains, shifts = unstack_columns(terms, 4)

    # With zero terms, the forecast is persistence that decays into the mean daily cycle.
    leads = np.arange(1, lead_count + 1, dtype=np.float32)[None]
    ramp = leads / (leads + 4)
    decay = ops.sigmoid(decay_logits + np.log(leads / 12)) * (1 + ramp) / 2
    cycle = unstack_columns(future, 1)[0] / 3
    median = (
        (1 - decay) * anchor[:, :1]
        + (cycle - (1 - decay) * cycle[:, 23:24]) * (0.5 + cycle_gains)
        + trend_gains * anchor[:, 1:]
        + shifts * (2 * ramp)
    )
    gaps = ops.softplus(terms[..., 4:]) * (0.5 * ramp[..., None])
    return (median[..., None] + ops.matmul(gaps, GAPS_TO_OFFSETS))[:, :horizon]


class _FeatureLayer(layers.Layer):  # type: ignore[name-defined,misc]
    def call(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return features.compute_features(inputs)


def build_graph(horizon: int) -> Any:
    """Return the Keras model. `raw` holds log ratios: (samples, members, leads, quantiles)."""
    shapes = {
        "windows": (len(V1_VARIABLES), WINDOW_HOURS),
        "target": (WINDOW_HOURS,),
        "level": (1,),
        "weather": (horizon, len(V1_WEATHER_VARIABLES)),
        "region": REGION_SHAPE,
    }
    inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    past, static, future, anchor, region = itemgetter(
        "past", "static", "future", "anchor", "region"
    )(_FeatureLayer()(inputs))
    members = []
    for name in (f"m{index}" for index in range(MEMBER_COUNT)):
        state, channel_weights, span_weights = _encode_past(past, static, name)
        state_offset, shift, sector_weights = _encode_region(region, horizon, name)
        raw = _decode_leads(state + state_offset, future, anchor, name) + shift
        members.append((raw, channel_weights, span_weights, sector_weights))
    raw, channel_weights, span_weights, sector_weights = (
        ops.stack(list(tensors), 1) for tensors in zip(*members, strict=True)
    )
    outputs = {
        "raw": raw,
        "variables": ops.matmul(ops.mean(channel_weights, axis=1), _CHANNELS_TO_VARIABLES),
        "time": ops.mean(span_weights, axis=1),
        "region": ops.mean(sector_weights, axis=1),
    }
    return keras.Model(inputs, outputs)
