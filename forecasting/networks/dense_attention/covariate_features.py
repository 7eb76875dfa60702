"""Features of the other pollutants, the weather and the neighbouring stations.

Series have shape (samples, variables, hours). Each one is compared with its own last week, which
cancels the steady bias of a sensor or of a weather provider.
"""

from itertools import pairwise
from typing import Final

import numpy as np

from smogcast.domain.spatial.station_features import FEATURE_WINDOW_HOURS, MAX_LOG_RATIO
from smogcast.domain.variables import POLLUTANTS
from smogcast.forecasting.backend import keras
from smogcast.forecasting.networks.base import (
    SECTOR_VECTORS,
    SPAN_EDGES_HOURS,
    TYPICAL_LEVELS,
    Tensor,
)
from smogcast.forecasting.networks.dense_attention.target_features import TargetFeatures
from smogcast.forecasting.networks.dense_attention.tensors import (
    MAX_FEATURE,
    WEEK_HOURS,
    clip_features,
    compute_log_offset,
    compute_mean,
    create_constant,
    join_features,
    join_periods,
    pool_spans,
    sum_periods,
)
from smogcast.forecasting.networks.dense_attention.weather_regression import (
    create_regression_features,
)
from smogcast.forecasting.tensors import (
    compute_sum,
    create_step_mask,
    repeat_profile,
    split_concentrations,
    split_missing,
    split_periods,
    stack_columns,
)

ops = keras.ops

MIN_REFERENCE_HOURS: Final = 20
"""A weather variable needs this many past hours to serve as the forecast's reference."""


_TEMPERATURE, _PRESSURE, _DEW_POINT, _RAIN, _SPEED = (
    np.s_[:, channel : channel + 1] for channel in range(5)
)
_WIND: Final = np.s_[:, 5:]
_SMOOTH: Final = np.s_[:, :3]
"""Temperature, pressure and dew point, which vary little between a station and its grid cell."""
_CHANNEL_SCALES: Final = np.array([4, 4, 4, 0.3, 0.6, 1, 1], np.float32)[:, None]
"""The typical anomaly of each weather channel."""
_IS_PRESSURE: Final = (np.arange(len(_CHANNEL_SCALES))[:, None] == 1).astype(np.float32)
_MEASURES_SKILL: Final = (np.arange(len(_CHANNEL_SCALES))[:, None] < 3).astype(np.float32)
"""The channels in which disagreement with the station reveals a useless provider. A station's wind
is too local for that."""
_SUMMARY_CHANNELS: Final = np.array([0, 1, 2, 4, 5])
"""Without rain, which few stations measure: its presence would identify the training region."""


def _convert_weather(weather: Tensor, hemisphere: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values and mask of 7 channels: direction becomes east and poleward components."""
    values, mask = split_missing(weather)
    speed, angle = ops.maximum(values[_SPEED], 0), values[_WIND] * (np.pi / 180)
    wind_mask = mask[_SPEED] * mask[_WIND]
    length = ops.sqrt(speed) * wind_mask  # The root keeps gales from dominating.
    channels = [values[:, :3], ops.log(1 + 2 * ops.maximum(values[_RAIN], 0))]
    channels += [ops.log(speed + 0.5) * mask[_SPEED], length * ops.sin(angle)]
    channels += [length * ops.cos(angle) * hemisphere[..., None]]
    return ops.concatenate(channels, 1), ops.concatenate([mask[:, :5], wind_mask, wind_mask], 1)


def _has_reference(hour_counts: Tensor) -> Tensor:
    return create_step_mask(hour_counts - (MIN_REFERENCE_HOURS - 1))


def _compute_correlation(first: Tensor, second: Tensor, common_mask: Tensor) -> Tensor:
    """Return the correlation of standardized residuals, shrunk towards 0."""
    return compute_mean(first * second, common_mask, prior_count=48)


def _flatten_channels(values: Tensor) -> Tensor:
    return ops.reshape(values, (-1, values.shape[1] * values.shape[2]))


class _Week:
    """A week of series, decomposed into mean, daily profile and standardized residuals."""

    def __init__(self, values: Tensor, mask: Tensor, min_scale: Tensor) -> None:
        self.values, self.mask = values, mask
        days, day_masks = split_periods(values), split_periods(mask)
        sums, counts = sum_periods(days), sum_periods(day_masks)
        self.count, self.mean = compute_sum(counts), compute_mean(sums, counts)
        self.profile = (sums - self.mean * counts) / (counts + 1)
        residuals = join_periods(days - (self.mean + self.profile)[:, :, None]) * mask
        self.scale = ops.sqrt(compute_mean(residuals**2, counts) + min_scale**2)
        self.residuals = clip_features(residuals / self.scale)


class CovariateFeatures:
    """`inputs` are those of `DenseAttention.create_inputs`."""

    def __init__(self, target: TargetFeatures, inputs: dict[str, Tensor]) -> None:
        # -1 south of the equator, else 1. Air from the pole is usually the cleaner.
        hemisphere = self._hemisphere = ops.where(inputs["calendar"][:, 2:] < 0, -1.0, 1.0)
        self._target, self._target_mask = target, target.mask[:, -WEEK_HOURS:][:, None]
        self._target_week = target.residuals[:, -WEEK_HOURS:][:, None]
        factor = ops.sqrt((compute_sum(target.mask) + 1) / target.power)[:, None]
        residuals = self._target_week * factor
        mean = compute_mean(residuals, self._target_mask)
        self._target_residuals = (residuals - mean) * self._target_mask

        week = inputs["week"]
        self._pollutants = week[:, : len(POLLUTANTS)]
        values, mask = _convert_weather(week[:, len(POLLUTANTS) :], hemisphere)
        station = self._station = _Week(values, mask, _CHANNEL_SCALES / 3)
        (values, mask), (self._forecast, self._forecast_mask) = (
            _convert_weather(ops.swapaxes(inputs[name], 1, 2), hemisphere)
            for name in ("past_weather", "weather")
        )
        has_past = self._has_past = _has_reference(compute_sum(mask))
        self._reference = _Week(
            has_past * values + (1 - has_past) * station.values,
            has_past * mask + (1 - has_past) * station.mask,
            _CHANNEL_SCALES / 3,
        )
        self._common_mask = self._reference.mask * station.mask

    def create_variable_features(self) -> tuple[Tensor, Tensor]:
        """Return (samples, variables, features) and their mask. They include the target."""
        (values, mask), station = split_concentrations(self._pollutants), self._station
        level = compute_mean(values, mask)
        # The logarithm needs no reference level, because `_Week` subtracts its mean.
        others = _Week(ops.log(values + compute_log_offset(level)) * mask, mask, 0.1)
        # The direction enters as its alignment with the winds that brought pollution this week.
        wind, wind_mask = station.residuals[_WIND], station.mask[:, -1:]
        polluted_wind = _compute_correlation(
            wind, self._target_residuals, wind_mask * self._target_mask
        )
        alignment = clip_features(ops.sum(wind * (3 * polluted_wind), axis=1, keepdims=True))
        series = ops.concatenate([others.residuals, station.residuals[:, :5], alignment], 1)
        mask = ops.concatenate([mask, station.mask[:, :6]], 1)
        edges = [edge for edge in SPAN_EDGES_HOURS if edge <= WEEK_HOURS]
        spans, span_mask = pool_spans(series, mask, pairwise(edges))

        weather_levels = (
            station.mean[:, :6] * create_constant([1 / 15, 0, 1 / 15, 1, 1, 0])[:, None]
        )
        levels = [ops.log((level + 1) / TYPICAL_LEVELS[:, None]) / 1.5, weather_levels]
        scales = [2 * others.scale, station.scale[:, :6] / _CHANNEL_SCALES[:6]]
        counts = ops.concatenate([others.count, station.count[:, :6]], 1)
        correlations = compute_sum(series * self._target_residuals) / (counts + 24)
        mask_rows, day_index = ops.swapaxes(span_mask, 1, 2), edges.index(24)
        scalars = [mask_rows[:, -1:], mask_rows[:, day_index : day_index + 1]]
        scalars += [ops.concatenate(levels, 1), ops.log(ops.concatenate(scales, 1))]
        columns = stack_columns([*map(_flatten_channels, [*scalars, 3 * correlations])])
        return join_features([spans, columns]), _flatten_channels(create_step_mask(counts))

    def create_forecast_features(self, sun: Tensor) -> dict[str, Tensor]:
        """Return `forecast` and `regression`, with time as the last axis, and static features."""
        forecast, mask, reference = self._forecast, self._forecast_mask, self._reference
        profile = repeat_profile(reference.profile, forecast.shape[-1])
        centred = (forecast - compute_mean(forecast, mask)) * mask
        # A station's pressure is no reference: the provider's may be for another altitude.
        has_reference = _has_reference(reference.count)
        is_comparable = has_reference * (1 - _IS_PRESSURE * (1 - self._has_past))
        anomalies = is_comparable * (forecast - reference.mean - profile) * mask
        anomalies += (1 - is_comparable) * centred
        scale = ops.sqrt((reference.scale**2 + _CHANNEL_SCALES**2 / 2) / 1.5)
        anomalies = clip_features(anomalies / scale)

        correlations = _compute_correlation(
            reference.residuals, self._target_residuals, reference.mask * self._target_mask
        )
        effects = 3 * correlations * anomalies
        depression = ops.maximum(forecast[_TEMPERATURE] - forecast[_DEW_POINT], 0)
        humidity = (4 * ops.exp(-depression / 15) - 2) * mask[_TEMPERATURE] * mask[_DEW_POINT]
        lead_mask = ops.max(mask, axis=1, keepdims=True)
        by_lead = [
            anomalies,
            *(effects[channel] for channel in (_TEMPERATURE, _DEW_POINT, _SPEED)),
            ops.sum(effects[_WIND], axis=1, keepdims=True),
            (forecast[_TEMPERATURE] / 15 - 1) * mask[_TEMPERATURE],
            humidity,
            forecast[_RAIN],
            (2 * forecast[_SPEED] - 2) * mask[_SPEED],
            centred[_TEMPERATURE] / 4,
            2 * centred[_SPEED],
            forecast[_WIND] / 1.5,
            profile[_TEMPERATURE] / 4,
            3 * profile[_SPEED],
            lead_mask - 1,
        ]

        recent_spans = pairwise((48, 24, 6, 0))
        recent, _ = pool_spans(reference.residuals, reference.mask, recent_spans)
        skill = _compute_correlation(
            reference.residuals, self._station.residuals, self._common_mask
        )
        sizes = compute_mean(ops.abs(anomalies), mask)
        by_channel = [
            3 * correlations,
            2.5 * self._has_past * skill * _MEASURES_SKILL,
            self._has_past,
            self._has_past * _has_reference(compute_sum(self._common_mask)),
            has_reference,
            create_step_mask(compute_sum(mask)),
            ops.log(reference.scale / _CHANNEL_SCALES),
            sizes,
        ]
        summary = stack_columns([*map(_flatten_channels, by_channel)])
        summary = ops.take(summary, _SUMMARY_CHANNELS, axis=1)
        static = [recent * is_comparable, summary, reference.mean[_SPEED]]
        regression = create_regression_features(
            reference.residuals * (reference.scale / scale * is_comparable),
            anomalies * is_comparable,
            self._target_week,
            self._target_mask,
            sun,
        )
        return {
            "forecast": join_features(by_lead, 1),
            "provider": join_features([*map(_flatten_channels, static)]),
            "credibility": ops.max(lead_mask, -1) * self._compute_credibility(sizes),
            "has_provider_past": self._has_past[_SPEED][..., 0],
            "regression": regression,
        }

    def _compute_credibility(self, anomaly_sizes: Tensor) -> Tensor:
        """Return 1 for a usable forecast, falling to 0 for a wrong location or absurd values."""
        provider, station = self._reference.residuals, self._station.residuals
        mask = self._common_mask[_SMOOTH]
        sums = [compute_sum(provider * station)[_SMOOTH]]
        sums += [compute_sum((series[_SMOOTH] * mask) ** 2) for series in (provider, station)]
        # The constant is a prior of perfect agreement, for a station that measures little weather.
        product, provider_power, station_power = (ops.sum(tensor, axis=1) + 5 for tensor in sums)
        correlation = product / ops.sqrt(provider_power * station_power)
        size = ops.max(anomaly_sizes[_SMOOTH], axis=1)
        is_plausible = ops.clip(MAX_FEATURE - 0.25 - size, 0.0, 1.0)
        return ops.clip((correlation - 0.15) / 0.2, 0.0, 1.0) * is_plausible

    def create_sector_features(self, region: Tensor) -> tuple[Tensor, Tensor]:
        """Return unclipped (samples, features, sectors) and a mask, from `InputBatch.region`."""
        region, mask = split_missing(ops.swapaxes(region, 1, 2))
        counts, ratios, mask = region[:, :1], region[:, 1:], mask[:, :1]
        # The station's own values over the neighbours' spans, which end an hour before the origin.
        hour_count, target = FEATURE_WINDOW_HOURS + 1, self._target
        spans = (2, 1), (9, 3), (25, 1), (49, 25), (1, 0), (hour_count, 1)
        recent = target.values[:, -hour_count:], target.mask[:, -hour_count:]
        means, span_mask = pool_spans(*recent, spans)
        logs = ops.log(means + 0.1 * means[:, -1:] + 0.5)
        own_ratios = ops.clip(logs - logs[:, -1:], -MAX_LOG_RATIO, MAX_LOG_RATIO) * span_mask
        own_ratios, regional = own_ratios[..., None], compute_mean(ratios, mask)
        differences = [
            ratios,
            2 * (ratios - own_ratios[:, :4]),
            2 * (ratios[:, :1] - own_ratios[:, 4:5]),
            3 * (ratios[:, :1] - ratios[:, 1:2]),
            2 * (ratios - regional)[:, :3],
        ]
        reference = self._reference
        winds = (
            compute_mean(reference.values[:, 5:, -12:], reference.mask[:, 5:, -12:]),
            compute_mean(self._forecast[:, 5:, :24], self._forecast_mask[:, 5:, :24]),
        )
        east, north = create_constant(SECTOR_VECTORS)
        poleward = (self._hemisphere * north)[:, None]
        upwind = [ops.tanh(wind[:, :1] * east + wind[:, 1:] * poleward) for wind in winds]
        features = [ops.concatenate(differences, axis=1) / target.scale[:, None]]
        features += [ops.log(counts + 1) - 1, *upwind, poleward]
        return ops.concatenate(features, axis=1) * mask, _flatten_channels(mask)
