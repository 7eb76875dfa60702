"""A ridge regression of the target on the weather of the last week, fitted inside the graph.

The effect of humidity or of a wind direction has opposite signs in different climates. The
station's own week shows which applies, so this term transfers to regions that training never saw.
"""

from typing import Final

import numpy as np

from smogcast.domain.arrays import FloatArray
from smogcast.forecasting.backend import keras
from smogcast.forecasting.networks.base import Tensor
from smogcast.forecasting.networks.dense_attention.tensors import (
    clip_features,
    compute_mean,
    create_constant,
)
from smogcast.forecasting.tensors import compute_sum, repeat_profile

ops = keras.ops

STEP_HOURS: Final = 3
SMOOTHING_RATES: Final = (0.8, 0.15)
"""For each step. Pollution responds both to the present weather and to that of the last day."""
AUTOCORRELATION: Final = 0.42
"""Of the regression's errors at consecutive steps. It is removed before fitting."""
DAYLIGHT_CHANNELS: Final = (0, 4)
"""Temperature and wind speed, whose effects differ between day and night."""
RIDGE_PENALTY: Final = 10
SOLVER_ITERATIONS: Final = 5
MEMORY_STEPS: Final = 8
"""The latest readings already contain the effect of past weather, which fades at this rate."""


def _sum_steps(hourly: Tensor) -> Tensor:
    """Sum by a product with each day, because a sum over a short last axis is slow."""
    hour_count = hourly.shape[-1]
    if missing_hours := -hour_count % 24:
        hourly = ops.pad(hourly, [(0, 0), (0, 0), (0, missing_hours)])
    pooling = np.eye(24 // STEP_HOURS, dtype=np.float32).repeat(STEP_HOURS, axis=0)
    steps = ops.matmul(ops.reshape(hourly, (-1, 24)), pooling)
    steps = ops.reshape(steps, (-1, hourly.shape[1], hourly.shape[2] // STEP_HOURS))
    return steps[..., : -(-hour_count // STEP_HOURS)]


def _append_daylight_terms(weather: Tensor, sun: Tensor) -> Tensor:
    """Append each of `DAYLIGHT_CHANNELS` times the sun's deviation from its daily mean."""
    sun = sun[..., :24] - ops.mean(sun[..., :24], axis=-1, keepdims=True)
    step_count = weather.shape[-1]
    daylight = _sum_steps(repeat_profile(sun / STEP_HOURS, step_count * STEP_HOURS))
    products = [weather[:, channel : channel + 1] * daylight for channel in DAYLIGHT_CHANNELS]
    return ops.concatenate([weather, *products], axis=1)


def _create_filters(rate: float, past_count: int, step_count: int) -> tuple[FloatArray, FloatArray]:
    """Return matrices from past steps to whitened ones, and from all steps to later changes."""
    steps = np.arange(step_count)
    lags = steps - steps[:, None]
    averages = (lags >= 0) * rate * (1 - rate) ** np.abs(lags) / STEP_HOURS
    past, future = averages[:, :past_count], averages[:, past_count:]
    memory = np.exp(-np.arange(1, step_count - past_count + 1) / MEMORY_STEPS)
    whitened = past[:past_count, 1:] - AUTOCORRELATION * past[:past_count, :-1]
    return create_constant(whitened), create_constant(future - memory * past[:, -1:])


def _solve_ridge(regressors: Tensor, target: Tensor) -> Tensor:
    """Return (samples, 1, regressors) by conjugate gradients, as LiteRT has no linear solver."""
    count = regressors.shape[1]
    products = ops.einsum("bik,bjk->bij", ops.concatenate([regressors, target], 1), regressors)
    gram = products[:, :count] + create_constant(RIDGE_PENALTY * np.eye(count))
    residual = direction = products[:, count:]
    solution, norm = 0.0, compute_sum(residual * residual) + 1e-6
    for _ in range(SOLVER_ITERATIONS):
        product = ops.matmul(direction, gram)
        step = norm / (compute_sum(direction * product) + 1e-4)
        solution, residual = solution + step * direction, residual - step * product
        previous_norm, norm = norm, compute_sum(residual * residual) + 1e-6
        direction = residual + norm / previous_norm * direction
    return solution


def create_regression_features(
    past: Tensor, future: Tensor, target: Tensor, mask: Tensor, sun: Tensor
) -> Tensor:
    """Return (samples, features, steps): smoothed weather changes, and their fitted effects.

    `past` and `future` are standardized anomalies of shape (samples, channels, hours). `target`
    and its `mask` have one channel, and the hours of `past`. `sun` has one, and those of `future`.
    """
    past, counts = _sum_steps(past), _sum_steps(mask)
    weather = _append_daylight_terms(ops.concatenate([past, _sum_steps(future)], axis=-1), sun)
    channel_count, past_count, rate_count = weather.shape[1], past.shape[2], len(SMOOTHING_RATES)
    past = weather[..., :past_count]
    filters = [_create_filters(rate, past_count, weather.shape[-1]) for rate in SMOOTHING_RATES]
    regressors = ops.matmul(past, np.hstack([whitening for whitening, _ in filters]))
    regressors = ops.reshape(regressors, (-1, channel_count * rate_count, past_count - 1))
    changes = [ops.matmul(weather, change_filter) for _, change_filter in filters]

    target, mask = _sum_steps(target) / (counts + 1e-6), ops.minimum(counts, 1.0)
    target = target[..., 1:] - AUTOCORRELATION * target[..., :-1]
    mask = mask[..., 1:] * mask[..., :-1]
    regressors = (regressors - compute_mean(regressors * mask, mask)) * mask
    solution = ops.reshape(_solve_ridge(regressors, target), (-1, channel_count, rate_count))
    terms = [solution[..., index : index + 1] * change for index, change in enumerate(changes)]
    effects = sum(terms[1:], terms[0])
    return clip_features(ops.concatenate([*changes, effects], axis=1))


def interpolate_steps(steps: Tensor, horizon: int) -> Tensor:
    """Expand (samples, steps) to (samples, leads)."""
    centres = np.arange(steps.shape[-1]) * STEP_HOURS + (STEP_HOURS - 1) / 2
    weights = [np.interp(np.arange(horizon), centres, unit) for unit in np.eye(len(centres))]
    return ops.matmul(steps, create_constant(weights))
