"""Aggregates of a window that several features of `conv-gru-attention` share.

Series have shape (samples, variables, steps). An unknown value is 0, and so is its mask.
"""

from itertools import pairwise
from typing import Final

import numpy as np

from smogcast.domain.variables import V1_VARIABLES
from smogcast.forecasting.networks.base import SPAN_EDGES_HOURS
from smogcast.forecasting.tensors import (
    Tensor,
    compute_sum,
    create_step_mask,
    divide_by_count,
    get_ops,
    split_missing,
    split_periods,
    sum_spans,
)

NO2, O3, TEMPERATURE, PRESSURE, DEW_POINT, RAIN, SPEED = (
    np.s_[:, V1_VARIABLES.index(name) : V1_VARIABLES.index(name) + 1]
    for name in ("no2", "o3", "temperature", "pressure", "dew_point", "rain", "wind_speed")
)
POLLUTANTS: Final = np.s_[:, : TEMPERATURE[1].start]
DIRECTION: Final = np.s_[:, SPEED[1].stop :]
WEATHER: Final = np.s_[:, TEMPERATURE[1].start :]
WIND_HOURS: Final = 168
"""Wind that is more than a week old has no predictive value."""
_ADDITIVE: Final = np.s_[:, TEMPERATURE[1].start : RAIN[1].start]
_SPANS: Final = list(pairwise(SPAN_EDGES_HOURS))


def _compute_log_offset(mean: Tensor) -> Tensor:
    """Return the offset that keeps noise near zero from dominating a logarithm."""
    return 0.1 * mean + 0.5


def to_log_ratio(values: Tensor, mean: Tensor) -> Tensor:
    ops, offset = get_ops(values), _compute_log_offset(mean)
    return ops.log((ops.maximum(values, 0.0) + offset) / (mean + offset))


def from_log_ratio(log_ratios: Tensor, mean: Tensor) -> Tensor:
    offset = _compute_log_offset(mean)
    return (mean + offset) * get_ops(log_ratios).exp(log_ratios) - offset


def compute_masked_mean(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean over the last axis, and its mask."""
    count = compute_sum(mask)
    return divide_by_count(compute_sum(values), count), create_step_mask(count)


def compute_wind_vector(speed: Tensor, direction: Tensor, mask: Tensor) -> Tensor:
    """Return the upwind vector (samples, east and north, hours), of length √speed."""
    ops, angle = get_ops(speed), direction * (np.pi / 180)
    length = ops.sqrt(ops.maximum(speed, 0.0)) * mask
    return ops.concatenate([ops.sin(angle), ops.cos(angle)], axis=1) * length


class WindowStatistics:
    """`inputs` are those of `ConvGruAttention.create_inputs`."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        ops = get_ops(inputs["windows"])
        values, mask = split_missing(inputs["windows"])
        sums, counts = sum_spans(values, _SPANS), sum_spans(mask, _SPANS)
        self.spans, self.span_mask = divide_by_count(sums, counts), create_step_mask(counts)
        mean, self.mean_mask = compute_masked_mean(sums, counts)
        self.mean = ops.concatenate([ops.maximum(mean[POLLUTANTS], 0.0), mean[WEATHER]], axis=1)
        # A window consists of whole days, so it starts at the same hour of day as the first lead.
        sums, counts = (ops.sum(split_periods(tensor), axis=2) for tensor in (values, mask))
        self.cycles = self.normalize_columns(
            divide_by_count(sums, counts), create_step_mask(counts)
        )

        measured, self.mask = split_missing(inputs["target"])
        self.series = to_log_ratio(measured, inputs["level"]) * self.mask
        self.series_mean, _ = compute_masked_mean(self.series, self.mask)
        self.anomaly = (self.series - self.series_mean) * self.mask
        days, day_mask = split_periods(self.anomaly), split_periods(self.mask)
        self.daily_anomaly, self.daily_mask = compute_masked_mean(days, day_mask)
        residuals = days - self.daily_anomaly * day_mask
        # The pseudo-count of 2 shrinks a cycle that is estimated from few days.
        month_and_week = [
            ops.sum(residuals[:, start:], axis=1, keepdims=True)
            / (ops.sum(day_mask[:, start:], axis=1, keepdims=True) + 2)
            for start in (0, -7)
        ]
        self.target_cycles = ops.concatenate(month_and_week, axis=1)

        wind_mask = mask[SPEED] * mask[DIRECTION]
        wind = compute_wind_vector(values[SPEED], values[DIRECTION], wind_mask)
        spans = [(min(start, WIND_HOURS), end) for start, end in _SPANS]
        sums, counts = (sum_spans(tensor[..., -WIND_HOURS:], spans) for tensor in (wind, wind_mask))
        self.wind, self.wind_mask = divide_by_count(sums, counts), create_step_mask(counts)
        covariance = 4 * compute_sum(wind * self.anomaly[:, None])
        self.wind_anomaly_covariance = covariance / (compute_sum(wind_mask) + 100)

    def normalize_columns(self, values: Tensor, mask: Tensor) -> Tensor:
        """Relate `values` to the window means, and drop the direction."""
        ops, mean = get_ops(values), self.mean
        normalized = [
            to_log_ratio(values[POLLUTANTS], mean[POLLUTANTS]),
            (values[_ADDITIVE] - mean[_ADDITIVE]) / 6,
            ops.log(1 + 2 * values[RAIN]),
            ops.log((values[SPEED] + 0.5) / (mean[SPEED] + 0.5)),
        ]
        return ops.concatenate(normalized, axis=1) * mask[:, :-1]
