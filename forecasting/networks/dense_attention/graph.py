"""The layers of `dense-attention`.

The median is a sum of terms: one from the target's history, one from each other variable, one from
each sector, and two from the weather forecast. A missing input contributes exactly 0, and an
input's attention weight is its term's share of the total magnitude.
"""

from typing import Any, Final

import numpy as np

from smogcast.domain.arrays import FloatArray
from smogcast.domain.quantiles import QUANTILE_LEVELS
from smogcast.domain.spatial.grid import REGION_SHAPE
from smogcast.domain.spatial.sectors import SECTOR_RINGS
from smogcast.domain.timestamps import WINDOW_HOURS
from smogcast.domain.variables import POLLUTANTS, V1_VARIABLES, V1_WEATHER_VARIABLES
from smogcast.forecasting.backend import keras
from smogcast.forecasting.networks.base import (
    GAPS_TO_OFFSETS,
    SECTOR_VECTORS,
    TYPICAL_LEVELS,
    Tensor,
)
from smogcast.forecasting.networks.dense_attention.blocks import (
    DROPOUT_RATE,
    LeadCurves,
    apply_dense,
    apply_head,
    create_tokens,
    swap_last_axes,
)
from smogcast.forecasting.networks.dense_attention.covariate_features import (
    CovariateFeatures,
)
from smogcast.forecasting.networks.dense_attention.target_features import (
    TargetFeatures,
    create_calendar_features,
)
from smogcast.forecasting.networks.dense_attention.tensors import (
    LOCATION_WIDTH,
    WEEK_HOURS,
    create_constant,
    join_features,
)
from smogcast.forecasting.networks.dense_attention.weather_decoders import (
    decode_forecast,
    decode_regression,
)
from smogcast.forecasting.tensors import compute_sum, stack_rows

layers, ops = keras.layers, keras.ops

ENCODER_WIDTH: Final = 192
LEAD_WIDTH: Final = 32
TOKEN_WIDTH: Final = 24

_GAP_COUNT: Final = len(QUANTILE_LEVELS) - 1
_SECTOR_POSITIONS: Final = create_constant(
    np.vstack([np.eye(4)[:, SECTOR_RINGS], SECTOR_VECTORS[:1]])
)
_CYCLE_PRIORS: Final = create_constant([1.0, 0.2, 0.0, 0.0, 0.0])[:, None]
_GAP_FACTORS: Final = 0.9 * create_constant([0.6, 1, 1, 1, 1, 0.6])[:, None]
_TERMS_TO_QUANTILES: Final = create_constant([np.ones(len(QUANTILE_LEVELS)), *GAPS_TO_OFFSETS])
"""The terms are the median, then the gaps."""


def _pad_to_variables(by_pollutant: Tensor) -> Tensor:
    return ops.pad(by_pollutant, [(0, 0), (0, len(V1_WEATHER_VARIABLES))])


class _FeatureLayer(layers.Layer):  # type: ignore[name-defined,misc]
    """Computes all features inside the graph, where they are compiled and can run on a GPU."""

    def call(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        horizon = inputs["weather"].shape[1]
        level, is_target = inputs["level"], inputs["pollutant"]
        target = TargetFeatures(inputs["target"], level)
        calendar, clock = create_calendar_features(inputs["calendar"], horizon)
        covariates = CovariateFeatures(target, inputs)
        variables, variable_mask = covariates.create_variable_features()
        sectors, sector_mask = covariates.create_sector_features(inputs["region"])
        log_level = ops.log((level + 1) / compute_sum(is_target * TYPICAL_LEVELS)) / 1.5
        history = [*target.create_history_features(), log_level, 2 * is_target, calendar]
        cycles, spread = target.create_cycles(horizon), target.create_spread_features(horizon)
        leads = [2 * stack_rows(cycles), stack_rows(spread), clock]
        return {
            "centre": target.centre,
            "scale": target.scale,
            "history": join_features(history),
            "spans": target.spans,
            "span_mask": target.span_mask,
            "trend": ops.tanh(target.steps[:, -1:]),
            "cycles": stack_rows(cycles),
            "profile": cycles[0],
            "leads": create_tokens(leads, LeadCurves(horizon).positions),
            "sun": clock[:, :1],
            "location": inputs["location"],
            "variables": variables,
            "variable_mask": variable_mask * (1 - _pad_to_variables(is_target)),
            "sectors": create_tokens([sectors], _SECTOR_POSITIONS),
            "sector_mask": sector_mask,
            **covariates.create_forecast_features(clock[:, :1]),
        }


def _compute_magnitude(terms: Tensor) -> Tensor:
    return ops.sqrt(ops.mean(terms**2, axis=-1))


def _normalize_weights(magnitudes: Tensor) -> Tensor:
    return magnitudes / compute_sum(magnitudes)


def _encode_history(history: Tensor) -> Tensor:
    state = apply_dense(history, ENCODER_WIDTH, "embedding")
    for block in ("block0", "block1"):
        hidden = layers.LayerNormalization(name=f"{block}_norm")(state)
        hidden = apply_dense(hidden, ENCODER_WIDTH, f"{block}_in", "silu")
        state += apply_dense(layers.Dropout(DROPOUT_RATE)(hidden), ENCODER_WIDTH, f"{block}_out")
    return layers.LayerNormalization(name="encoder_norm")(state)


def _project_onto_leads(coefficients: Tensor, basis: FloatArray) -> Tensor:
    """Expand (samples, curves * width) to (samples, width, leads)."""
    return ops.matmul(swap_last_axes(layers.Reshape((len(basis), -1))(coefficients)), basis)


def _weight_spans(span_mask: Tensor, state: Tensor, curves: LeadCurves) -> Tensor:
    """Return (samples, spans, leads): a softmax over the spans that have values."""
    queries = apply_head(state, 4 * span_mask.shape[1], "span_queries")
    coefficients = ops.concatenate([queries / 2, (span_mask - 1) * 30], axis=1)
    logits = _project_onto_leads(coefficients, curves.decays[[0, 1, 2, 4, 4]])
    logits += curves.compute_span_logits()
    # LiteRT's softmax needs the spans last, where it is several times slower.
    weights = ops.exp(logits - ops.stop_gradient(ops.max(logits, axis=1, keepdims=True)))
    return weights / ops.sum(weights, axis=1, keepdims=True)


def _decode_history(
    features: dict[str, Tensor], state: Tensor, curves: LeadCurves
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the median (samples, leads), gap logits (samples, gaps, leads) and span weights."""
    code = apply_dense(state, 3 * LEAD_WIDTH, "code")
    code = swap_last_axes(_project_onto_leads(code, curves.decays[[1, 3, 4]]))
    hidden = apply_dense(features["leads"], LEAD_WIDTH, "lead")
    hidden = ops.silu(hidden + code) * (1 + apply_head(state, LEAD_WIDTH, "lead_gain")[:, None])
    hidden += apply_dense(hidden, LEAD_WIDTH, "lead_block", "silu")
    head = swap_last_axes(apply_head(hidden, len(_CYCLE_PRIORS) + 2 + _GAP_COUNT, "lead_head"))
    gains, trend, shift, gaps = head[:, :5], head[:, 5], head[:, 6], head[:, 7:]

    # A weighted mean of past values cannot amplify a spike.
    weights = _weight_spans(features["span_mask"], state, curves)
    median = ops.sum(weights * features["spans"][..., None], axis=1)
    median += ops.sum(features["cycles"] * (gains / 2 + _CYCLE_PRIORS), axis=1)
    median += trend / 2 * features["trend"] + shift * curves.error_growth
    return median, gaps, ops.mean(weights, axis=-1)


def _decode_variables(features: dict[str, Tensor], context: Tensor, curve_count: int) -> Tensor:
    """Return each variable's coefficients of the lead curves: (samples, variables, curves)."""
    count, mask = len(V1_VARIABLES), features["variable_mask"]
    tokens = layers.EinsumDense(
        "bvf,vfw->bvw",
        (count, TOKEN_WIDTH),
        bias_axes="vw",
        kernel_initializer=keras.initializers.RandomNormal(stddev=0.15),
        name="variable_in",
    )(features["variables"])
    queries = apply_dense(context, count * TOKEN_WIDTH, "variable_queries")
    tokens = ops.silu(tokens + layers.Reshape((count, TOKEN_WIDTH))(queries))
    coefficients = layers.EinsumDense(
        "bvw,vwk->bvk", (count, curve_count), kernel_initializer="zeros", name="variable_head"
    )(tokens)
    return coefficients * (0.3 * mask / ops.sqrt(compute_sum(mask) + 1))[..., None]


def _decode_sectors(features: dict[str, Tensor], context: Tensor, curve_count: int) -> Tensor:
    """Return each sector's coefficients of the lead curves: (samples, sectors, curves)."""
    tokens = apply_dense(features["sectors"], TOKEN_WIDTH, "sector_in")
    tokens = ops.silu(tokens + apply_dense(context, TOKEN_WIDTH, "sector_query")[:, None])
    head = apply_head(tokens, curve_count + 1, "sector_head")
    gates = ops.exp(
        ops.clip(swap_last_axes(head)[:, -1], -6, 6) + create_constant(SECTOR_RINGS == 0)
    )
    gates *= features["sector_mask"]
    return head[..., :-1] * (gates / (compute_sum(gates) + 2))[..., None]


def build_graph(horizon: int) -> Any:
    """Return the Keras model. `raw` holds log ratios, without and with the weather forecast.

    Its shape is (samples, 2, leads, quantiles).
    """
    shapes = {
        "target": (WINDOW_HOURS,),
        "level": (1,),
        "pollutant": (len(POLLUTANTS),),
        "week": (len(V1_VARIABLES), WEEK_HOURS),
        "past_weather": (WEEK_HOURS, len(V1_WEATHER_VARIABLES)),
        "weather": (horizon, len(V1_WEATHER_VARIABLES)),
        "region": REGION_SHAPE,
        "calendar": (3,),
        "location": (LOCATION_WIDTH,),
    }
    inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    features, curves = _FeatureLayer()(inputs), LeadCurves(horizon)
    state = _encode_history(features["history"])
    history_median, gaps, span_weights = _decode_history(features, state, curves)

    context, basis = apply_dense(state, LEAD_WIDTH, "context"), curves.median_basis
    curve_count = len(basis) + len(curves.gap_basis)
    by_variable = _decode_variables(features, context, curve_count)
    by_sector = _decode_sectors(features, context, curve_count)
    coefficients = ops.sum(by_variable, axis=1) + ops.sum(by_sector, axis=1)
    median = history_median + ops.matmul(coefficients[:, : len(basis)], basis)
    gaps += ops.matmul(coefficients[:, len(basis) :], curves.gap_basis)[:, None]
    weather_shift, weather_gaps = decode_forecast(features, context, median, curves)
    weather_shift += decode_regression(features, inputs["pollutant"], median, curves)

    medians = stack_rows([median, median + weather_shift])[:, :, None]
    gaps = ops.softplus(ops.stack([gaps, gaps + weather_gaps], axis=1))
    terms = ops.concatenate([medians, gaps * (_GAP_FACTORS * curves.error_growth)], axis=2)
    standardized = ops.matmul(swap_last_axes(terms), _TERMS_TO_QUANTILES)
    raw = standardized * features["scale"][..., None, None] + features["centre"][..., None, None]

    variables, sectors = (
        ops.sqrt(ops.sum(ops.matmul(terms, curves.compute_magnitude_basis()) ** 2, axis=-1))
        for terms in (by_variable, by_sector)
    )
    is_target = _pad_to_variables(inputs["pollutant"])
    variables += is_target * (_compute_magnitude(history_median)[:, None] + 1e-6)
    variables = ops.concatenate([variables, _compute_magnitude(weather_shift)[:, None]], axis=-1)
    attention = {
        "variables": _normalize_weights(variables),
        "time": span_weights,
        "region": _normalize_weights(sectors + features["sector_mask"] * 1e-9 + 1e-20),
    }
    return keras.Model(inputs, {"raw": raw, **attention})
