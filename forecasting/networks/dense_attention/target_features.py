"""Features of the target pollutant's own history, and of the calendar.

The target is a log ratio to its 30-day mean, standardized within the window. The same weights
therefore serve every pollutant and level.
"""

from itertools import pairwise
from typing import Final

import numpy as np

from smogcast.forecasting.backend import keras
from smogcast.forecasting.networks.base import SPAN_EDGES_HOURS, Tensor
from smogcast.forecasting.networks.dense_attention.tensors import (
    WEEK_HOURS,
    clip_features,
    compute_log_offset,
    compute_mean,
    join_features,
    join_periods,
    pool_spans,
    sum_periods,
)
from smogcast.forecasting.tensors import (
    compute_sum,
    repeat_profile,
    split_concentrations,
    split_periods,
    stack_rows,
)

ops = keras.ops

MIN_SCALE: Final = 0.15
"""Of the log ratio. It keeps the quantiles of a nearly constant series apart."""
_AUTOCORRELATION_LAGS: Final = (3, 6, 12, 24, 48)


def _create_smoothing_kernel(horizon: int, width_hours: float) -> Tensor:
    distances = np.abs(np.arange(WEEK_HOURS)[:, None] - np.arange(horizon))
    kernel = np.exp(-0.5 * (np.minimum(distances, WEEK_HOURS - distances) / width_hours) ** 2)
    return (kernel / kernel.sum(axis=0)).astype(np.float32)


def _compute_recent_means(values: Tensor, mask: Tensor, hour_counts: tuple[int, ...]) -> Tensor:
    """Return the mean of all hours, then that of the last hours for each of `hour_counts`."""
    recent = [compute_mean(values[:, -count:], mask[:, -count:]) for count in hour_counts]
    return ops.concatenate([compute_mean(values, mask), *recent], axis=1)


class TargetFeatures:
    """Decomposes `target` (samples, hours) into centre, scale, daily profile and residuals."""

    def __init__(self, target: Tensor, level: Tensor) -> None:
        self.values, self.mask = values, mask = split_concentrations(target)
        offset = compute_log_offset(level)
        logs = ops.log((values + offset) / (level + offset))
        self.centre = compute_mean(logs * mask, mask)
        anomalies = (logs - self.centre) * mask
        self.scale = ops.sqrt(compute_mean(anomalies**2, mask) + MIN_SCALE**2)

        days, day_masks = split_periods(anomalies / self.scale), split_periods(mask)
        self._daily_means = compute_mean(days, day_masks)
        cycles = (days - self._daily_means) * day_masks
        counts = sum_periods(day_masks) + 2  # Shrinks a profile that rests on few days.
        self._profile = sum_periods(cycles) / counts
        week_profile = sum_periods(cycles[:, -7:]) / (sum_periods(day_masks[:, -7:]) + 2)
        self._profile_change = week_profile - self._profile
        expected = self._profile[:, None] * day_masks
        deviations = cycles - expected
        self._last_deviations = clip_features(join_periods(deviations[:, -1:]))
        self._scatter = sum_periods(ops.abs(deviations)) / counts

        residuals = join_periods(days - expected)
        # The spans are not clipped, so that the forecast can follow smoke far above the mean.
        self.spans, self.span_mask = pool_spans(residuals, mask, pairwise(SPAN_EDGES_HOURS))
        self.residuals = clip_features(residuals)
        self._step_mask = mask[:, 1:] * mask[:, :-1]
        self.steps = (self.residuals[:, 1:] - self.residuals[:, :-1]) * self._step_mask
        self._squares = self.residuals**2
        self.power = compute_sum(self._squares) + 1

    def create_history_features(self) -> list[Tensor]:
        """Return tensors of shape (samples, features) for the encoder."""
        residuals, mask = self.residuals[:, -WEEK_HOURS:], self.mask[:, -WEEK_HOURS:]
        earlier, _ = pool_spans(
            residuals[:, :-48], mask[:, :-48], pairwise(range(WEEK_HOURS - 48, -1, -6))
        )
        series = [residuals[:, -48:], 2 * self.steps[:, -6:], earlier, self._daily_means[..., 0]]
        profiles = [2 * self._profile, 2 * self._profile_change]
        return [*series, self.spans, self.span_mask - 1, *profiles, *self._compute_statistics()]

    def _compute_statistics(self) -> list[Tensor]:
        residuals, mask, steps = self.residuals, self.mask, self.steps
        products = [
            compute_sum(residuals[:, lag:] * residuals[:, :-lag]) for lag in _AUTOCORRELATION_LAGS
        ]
        mean_steps = _compute_recent_means(ops.abs(steps), self._step_mask, (72, 12))
        variances = _compute_recent_means(self._squares, mask, (WEEK_HOURS,))
        return [
            2 * ops.log(2 * self.scale),
            2 * self.centre,
            ops.log(compute_sum(mask) / mask.shape[1] + 0.02),
            3 * ops.concatenate(products, axis=1) / self.power - 1,
            1.5 * ops.log(mean_steps + 0.05) + 1.5,
            # Negative for instrument noise, and positive for trends that last several hours.
            4 * compute_sum(steps[:, 1:] * steps[:, :-1]) / (compute_sum(steps**2) + 0.1),
            compute_mean(self._squares * residuals, mask),
            ops.log(variances + 0.05),
        ]

    def create_cycles(self, horizon: int) -> list[Tensor]:
        """Return (samples, leads) each: daily and weekly patterns, the daily profile first."""
        sums, counts = (
            sum_periods(split_periods(tensor[:, -4 * WEEK_HOURS :], WEEK_HOURS))
            for tensor in (self.residuals, self.mask)
        )
        weekly = sums / (counts + 1)
        weekly -= ops.mean(weekly, axis=1, keepdims=True)
        daily = self._profile, self._profile_change, self._last_deviations
        cycles = [repeat_profile(profile, horizon) for profile in daily]
        cycles += [ops.matmul(weekly, _create_smoothing_kernel(horizon, width)) for width in (1, 4)]
        return cycles

    def create_spread_features(self, horizon: int) -> list[Tensor]:
        """Return (samples, leads) each: the daily profile's slope, and the scatter around it."""
        slope = self._profile - ops.roll(self._profile, 1, axis=1)
        scatter = self._scatter - ops.mean(self._scatter, axis=1, keepdims=True)
        return [repeat_profile(4 * tensor, horizon) for tensor in (slope, scatter)]


def create_calendar_features(calendar: Tensor, horizon: int) -> tuple[Tensor, Tensor]:
    """Return features of shape (samples, features) and (samples, features, leads), the sun first.

    `calendar` holds solar days since Monday, and the angles of year and latitude in radians. All
    features are 0 where it is NaN. There is no date, by which episodes could be memorized.
    """
    is_known = ops.equal(calendar, calendar)
    day, year_angle, latitude = ops.split(ops.where(is_known, calendar, 0.0), 3, axis=1)
    mask = ops.cast(is_known[:, :1], "float32")
    days = day + (np.arange(horizon, dtype=np.float32) + 0.5) / 24
    angle, declination = 2 * np.pi * days, -0.41 * ops.cos(year_angle)
    sun = ops.sin(latitude) * ops.sin(declination)
    sun -= ops.cos(latitude) * ops.cos(declination) * ops.cos(angle)
    weekday = ops.floor(days - 3 / 24)  # Traffic changes its pattern at about 03:00.
    weekday -= 7 * ops.floor((weekday + 0.5) / 7)
    by_lead = [2 * ops.maximum(sun, 0), ops.sin(angle), ops.cos(angle)]
    by_lead += [ops.sin(2 * angle), ops.cos(2 * angle)]
    by_lead += [2 * ops.relu(1 - ops.abs(weekday - index)) for index in (5, 6)]
    week_angle = 2 * np.pi * day / 7
    static = [mask, by_lead[1][:, :1], by_lead[2][:, :1], ops.sin(week_angle), ops.cos(week_angle)]
    season = [5 * latitude * declination, 2 * latitude * ops.sin(year_angle)]
    static += [2 * ops.abs(latitude) - 1, *season]
    return join_features(static) * mask, stack_rows(by_lead) * mask[..., None]
