"""Features of `conv-gru-attention`. Changing one requires a new revision in the registry.

Concentrations are log ratios to the window's mean, and the daily cycle is estimated from the
window and not from the clock, so one set of weights fits any level, time zone and hemisphere.
They are part of the graph. A feature whose input is missing is 0.
"""

from typing import Final

import numpy as np

from smogcast.domain.spatial.station_features import FEATURE_COUNT
from smogcast.domain.timestamps import WINDOW_HOURS
from smogcast.domain.variables import V1_VARIABLES
from smogcast.forecasting.networks.base import SECTOR_VECTORS, SPAN_EDGES_HOURS, TYPICAL_LEVELS
from smogcast.forecasting.networks.conv_gru_attention.window_statistics import (
    DEW_POINT,
    NO2,
    O3,
    POLLUTANTS,
    PRESSURE,
    SPEED,
    TEMPERATURE,
    WEATHER,
    WindowStatistics,
    compute_masked_mean,
    compute_wind_vector,
    to_log_ratio,
)
from smogcast.forecasting.tensors import (
    Tensor,
    compute_sum,
    create_step_mask,
    get_ops,
    repeat_profile,
    split_missing,
)

SPAN_COUNT: Final = len(SPAN_EDGES_HOURS) - 1
CHANNELS: Final = (*V1_VARIABLES, "wind_direction")
"""The direction takes two channels: the east and north components of the wind."""
FUTURE_FEATURE_COUNT: Final = 29
CYCLE_MASK: Final = (np.arange(FUTURE_FEATURE_COUNT) < 6).astype(np.float32)
"""1 for the future features that are daily cycles."""
LEVEL_MASK: Final = np.isin(np.arange(FUTURE_FEATURE_COUNT), [6, 7, 9, 11]).astype(np.float32)
"""1 for the future features that compare the weather with a fixed level."""
_ABOVE_ANY_DEW_POINT: Final = 1000


def _join_features(parts: list[Tensor], axis: int) -> Tensor:
    ops = get_ops(parts[0])
    return ops.clip(ops.concatenate(parts, axis=axis), -6.0, 6.0)


def _split_channels(values: Tensor) -> list[Tensor]:
    return [values[:, index : index + 1] for index in range(values.shape[1])]


def _find_last_value(values: Tensor, mask: Tensor, *, reverse: bool = False) -> list[Tensor]:
    """Return the last present value, or with `reverse` the first; its age in steps; its mask."""
    ops, step_count = get_ops(values), values.shape[-1]
    ranks = np.arange(1, step_count + 1, dtype=np.float32)[:: -1 if reverse else 1].copy()
    last_rank = ops.max(mask * ranks, axis=-1, keepdims=True)
    value = compute_sum(values * create_step_mask(-last_rank + (ranks + 1)))
    is_present = create_step_mask(last_rank)
    return [value, (step_count - last_rank) * is_present, is_present]


def _accumulate_minimum(values: Tensor) -> Tensor:
    ops = get_ops(values)
    for shift in (2**exponent for exponent in range((values.shape[-1] - 1).bit_length())):
        later = ops.minimum(values[..., shift:], values[..., :-shift])
        values = ops.concatenate([values[..., :shift], later], axis=-1)
    return values


def compute_features(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the inputs of the layers, from those of `ConvGruAttention.create_inputs`."""
    ops, statistics = get_ops(inputs["target"]), WindowStatistics(inputs)
    series, mask = statistics.series, statistics.mask
    anchor, age, _ = _find_last_value(series, mask)
    # A last value more than a day old is rare in training, so the network would overweight it.
    anchor = anchor * ops.exp(ops.minimum(1 - age / 24, 0.0))
    trend = (series[:, -1:] - series[:, -2:-1]) * mask[:, -1:] * mask[:, -2:-1]
    span_mask, wind_mask = statistics.span_mask, statistics.wind_mask
    channels = [statistics.normalize_columns(statistics.spans, span_mask), statistics.wind]
    past = [
        ops.concatenate(channels, axis=1),
        ops.concatenate([span_mask[:, :-1], wind_mask, wind_mask], axis=1),
        *_compute_level_features(statistics),
    ]
    weather = _WeatherForecast(inputs["weather"])
    return {
        "past": _join_features(past, axis=2),
        "static": _join_features([anchor, ops.log(1 + age), *_summarize_target(statistics)], 1),
        "future": ops.swapaxes(_compute_future_features(statistics, weather), 1, 2),
        "anchor": ops.concatenate([anchor, trend], axis=1),
        "region": _compute_sector_features(statistics, weather, inputs["region"], anchor),
    }


def _compute_level_features(statistics: WindowStatistics) -> list[Tensor]:
    """Return (samples, channels, 1) each: the absolute level, and the cycle at leads 0 and 1."""
    ops, mean, mean_mask = get_ops(statistics.mean), statistics.mean, statistics.mean_mask
    last_hour, last_mask = statistics.spans[..., -1:], statistics.span_mask[..., -1:]
    depression = (last_hour[TEMPERATURE] - last_hour[DEW_POINT]) / 10
    zeros = ops.zeros_like(depression)
    levels = [
        to_log_ratio(mean[POLLUTANTS], TYPICAL_LEVELS[:, None]) / 2 * mean_mask[POLLUTANTS],
        (mean[TEMPERATURE] / 15 - 1) * mean_mask[TEMPERATURE],
        zeros,
        depression * last_mask[TEMPERATURE] * last_mask[DEW_POINT],
        zeros,
        ops.log(mean[SPEED] + 0.5) * mean_mask[SPEED],
        statistics.wind_anomaly_covariance,
    ]
    cycles = ops.pad(statistics.cycles, [(0, 0), (0, 2), (0, 0)])
    return [ops.concatenate(levels, axis=1), cycles[..., -1:], cycles[..., :1]]


def _summarize_target(statistics: WindowStatistics) -> list[Tensor]:
    """Return (samples, 1) each: coverage, variance and autocorrelation."""
    ops, anomaly, mask = get_ops(statistics.mask), statistics.anomaly, statistics.mask
    power = compute_sum(anomaly * anomaly)
    daily_anomaly, daily_mask = statistics.daily_anomaly[..., 0], statistics.daily_mask[..., 0]
    step_mask = mask[:, -168:] * mask[:, -169:-1]
    steps = (statistics.series[:, -168:] - statistics.series[:, -169:-1]) * step_mask
    return [
        compute_sum(mask) / WINDOW_HOURS - 1,
        statistics.series_mean,
        ops.sqrt(compute_masked_mean(power, mask)[0]),
        ops.sqrt(compute_masked_mean(daily_anomaly * daily_anomaly, daily_mask)[0]),
        *(compute_sum(anomaly[:, lag:] * anomaly[:, :-lag]) / (power + 1) for lag in (6, 24, 48)),
        4 * compute_masked_mean(ops.abs(steps), step_mask)[0],
        4 * compute_masked_mean(ops.abs(steps[:, -12:]), step_mask[:, -12:])[0],
        # Negative for instrument noise, positive for persistent trends.
        3 * compute_sum(steps[:, 1:] * steps[:, :-1]) / (compute_sum(steps * steps) + 0.1),
    ]


class _WeatherForecast:
    """`values` and `mask` have shape (samples, weather variables, leads)."""

    def __init__(self, encoded: Tensor) -> None:
        self.values, self.mask = split_missing(get_ops(encoded).swapaxes(encoded, 1, 2))
        self.wind_mask = self.mask[:, -2:-1] * self.mask[:, -1:]
        self.wind = compute_wind_vector(self.values[:, -2:-1], self.values[:, -1:], self.wind_mask)


def _compute_future_features(statistics: WindowStatistics, weather: _WeatherForecast) -> Tensor:
    """Return (samples, FUTURE_FEATURE_COUNT, leads): daily cycles, weather forecast, its mask."""
    ops, horizon = get_ops(weather.values), weather.values.shape[2]
    temperature, pressure, dew_point, rain, speed, _ = _split_channels(weather.values)
    has_temperature, has_pressure, has_dew_point, _, has_speed, _ = _split_channels(weather.mask)
    cycles = [
        3 * statistics.target_cycles,
        *(statistics.cycles[channel] for channel in (NO2, O3, TEMPERATURE)),
        statistics.series[:, -24:][:, None],
    ]
    # If the station measures no weather, the forecast's own mean is the reference.
    forecast_mean, _ = compute_masked_mean(weather.values, weather.mask)
    reference = statistics.mean[WEATHER] + (1 - statistics.mean_mask[WEATHER]) * forecast_mean
    mean_temperature, _, mean_dew_point, _, mean_speed, _ = _split_channels(reference)
    # Forecast pressure may refer to another altitude, so only its change is used.
    pressure_change = pressure - _find_last_value(pressure, has_pressure, reverse=True)[0]
    spans, span_mask = statistics.spans, statistics.span_mask
    last_pressure, *_ = _find_last_value(spans[PRESSURE], span_mask[PRESSURE])
    last_dew_point, _, has_last_dew_point = _find_last_value(
        spans[DEW_POINT][..., -6:], span_mask[DEW_POINT][..., -6:]
    )
    depression, has_depression = temperature - dew_point, has_temperature * has_dew_point
    lowest_dew_point = _accumulate_minimum(dew_point + (1 - has_dew_point) * _ABOVE_ANY_DEW_POINT)
    cumulation = np.triu(np.ones((horizon, horizon), np.float32))
    features = [
        repeat_profile(ops.concatenate(cycles, axis=1), horizon),
        (temperature / 15 - 1) * has_temperature,
        (temperature - mean_temperature) / 6 * has_temperature,
        (temperature - forecast_mean[:, :1]) / 4 * has_temperature,
        (pressure_change + (last_pressure - statistics.mean[PRESSURE])) / 6 * has_pressure,
        pressure_change / 5 * has_pressure,
        (dew_point - mean_dew_point) / 6 * has_dew_point,
        (dew_point - last_dew_point) / 5 * has_dew_point * has_last_dew_point,
        (depression / 8 - 1) * has_depression,
        (2 * ops.exp(ops.maximum(depression, 0.0) / -15) - 1) * has_depression,  # About humidity.
        ops.log(1 + 2 * rain),
        (ops.log(speed + 0.5) * 2 - 1) * has_speed,
        ops.log((speed + 0.5) / (mean_speed + 0.5)) * has_speed,
        weather.wind,
        ops.sum(weather.wind * statistics.wind_anomaly_covariance, axis=1, keepdims=True),
        ops.log(1 + ops.matmul(ops.maximum(speed - 1.5, 0.0), cumulation)) / 2,  # Ventilation.
        (dew_point - lowest_dew_point) / 6 * has_dew_point,
        weather.mask,
    ]
    return _join_features(features, axis=1)


def _compute_sector_features(
    statistics: WindowStatistics, weather: _WeatherForecast, region: Tensor, anchor: Tensor
) -> Tensor:
    """Return (samples, sectors, 4 + FEATURE_COUNT), with zeros for sectors without stations."""
    ops = get_ops(region)
    # The mean wind of the next 24 hours if it is forecast, otherwise of the last 6.
    forecast, is_forecast = compute_masked_mean(weather.wind[..., :24], weather.wind_mask[..., :24])
    recent, _ = compute_masked_mean(statistics.wind[..., -6:], statistics.wind_mask[..., -6:])
    wind = ops.swapaxes(forecast + (1 - is_forecast) * recent, 1, 2)

    values, mask = split_missing(ops.swapaxes(region, 1, 2))
    current, earlier, has_stations = values[:, 1:2], values[:, 2:3], mask[:, 1:2]
    features = [
        has_stations,
        ops.tanh(ops.matmul(wind, SECTOR_VECTORS.astype(np.float32))),  # Positive upwind.
        2 * (current - ops.clip(anchor[:, None], -3.0, 3.0)),
        4 * (current - earlier),
        2 * values[:, 1 : 1 + FEATURE_COUNT],
    ]
    return ops.swapaxes(ops.concatenate(features, axis=1) * has_stations, 1, 2)
