"""LightGBM: one untuned model per quantile, pooled over stations and leads."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

import lightgbm
import numpy as np

from smogcast.domain.arrays import FloatArray, compute_nanmean
from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.quantiles import QUANTILE_LEVELS
from smogcast.domain.timestamps import DAY, HORIZON_HOURS, HOUR, format_timestamp
from smogcast.domain.variables import COLUMNS
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.evaluation.backtest import Origins

from .task import PeerTask

TRAINING_ORIGIN_COUNT: Final = 20_000
MIN_TRAINING_HOURS: Final = 30 * 24
LEADS_PER_ORIGIN: Final = 6
BATCH_SIZE: Final = 1024
ROUND_COUNT: Final = 200
PARAMETERS: Final = {
    "objective": "quantile",
    "learning_rate": 0.05,
    "min_data_in_leaf": 100,
    "feature_fraction": 0.7,
    "force_col_wise": True,
    "deterministic": True,
    "verbose": -1,
}
MEAN_HOURS: Final = (1, 2, 3, 6, 12, 24, 72, 168)
WEATHER_MEAN_HOURS: Final = (1, 6, 24)


def _compute_levels(batch: InputBatch, column: int) -> FloatArray:
    """Return the log of the last day's mean or, without one, of the window's."""
    logs = np.log1p(batch.windows[..., column].clip(0))
    recent, overall = compute_nanmean(logs[:, -24:], axis=1), compute_nanmean(logs, axis=1)
    return np.nan_to_num(np.where(np.isnan(recent), overall, recent))


def _create_features(batch: InputBatch, column: int, leads: np.ndarray) -> FloatArray:
    """Return (samples * leads, features) for `leads` (samples, leads), which count from 1."""
    levels, rows = _compute_levels(batch, column)[:, None], np.arange(len(batch))[:, None]
    anomalies = np.log1p(batch.windows[..., column].clip(0)) - levels
    cycle = compute_nanmean(anomalies.reshape(len(batch), -1, 24), axis=1)
    means = [compute_nanmean(anomalies[:, -hours:], axis=1) for hours in (*MEAN_HOURS, 720)]
    neighbours = batch.region[..., 1:]
    per_origin = np.column_stack(
        [
            levels,
            *means,
            batch.windows[:, -1],
            neighbours[:, 0],
            compute_nanmean(neighbours, axis=1),
        ]
    )
    times = batch.origins[:, None] + leads * HOUR
    per_lead = [leads, times // HOUR % 24, times // DAY % 7, cycle[rows, (leads - 1) % 24]]
    per_lead.append(anomalies[:, -24:][rows, (leads - 1) % 24])

    angles = np.radians(batch.weather[..., -1:])
    weather = np.concatenate([batch.weather[..., :-1], np.sin(angles), np.cos(angles)], axis=-1)
    weather[..., :3] -= weather[:, :1, :3]  # Temperature, pressure and dew point become changes.
    weather_means = [
        compute_nanmean(
            weather[rows[..., None], (leads[..., None] - 1 - np.arange(hours)).clip(0)], axis=2
        )
        for hours in WEATHER_MEAN_HOURS
    ]
    repeated = np.broadcast_to(per_origin[:, None], (*leads.shape, per_origin.shape[1]))
    features = np.concatenate([repeated, np.stack(per_lead, axis=-1), *weather_means], axis=-1)
    return features.reshape(leads.size, -1).astype(np.float32)


def _iterate_batches(task: PeerTask) -> Iterator[tuple[Origins, InputBatch]]:
    for start in range(0, len(task.origins.times), BATCH_SIZE):
        origins = task.origins.select(slice(start, start + BATCH_SIZE))
        yield origins, task.create_batch(origins)


def _create_training_set(task: PeerTask) -> lightgbm.Dataset:
    """Sample origins whose last target is at or before the task's first origin."""
    history, rng, first_origin = task.history, np.random.default_rng(0), task.origins.times.min()
    readings = history.measured_indices
    readings = readings[history.times[readings] + HORIZON_HOURS * HOUR <= first_origin]
    if (hour_count := len(np.unique(history.times[readings]))) < MIN_TRAINING_HOURS:
        raise InsufficientDataError(
            f"LightGBM trains on the hours before {format_timestamp(int(first_origin))}: found "
            f"{hour_count}, expected {MIN_TRAINING_HOURS} or more. Choose a later --from."
        )
    readings = np.sort(rng.permutation(readings)[:TRAINING_ORIGIN_COUNT])
    station_ids, rows = np.array(history.get_station_ids(readings), object), history.rows[readings]
    training = replace(task, origins=Origins(station_ids, history.times[readings], rows, rows))
    column, features, targets = COLUMNS[history.pollutant], [], []
    for origins, batch in _iterate_batches(training):
        leads = rng.integers(1, HORIZON_HOURS + 1, (len(batch), LEADS_PER_ORIGIN))
        logs = np.log1p(history.target[origins.rows[:, None] + leads].clip(0))
        is_observed = np.isfinite(logs.ravel())
        features.append(_create_features(batch, column, leads)[is_observed])
        targets.append((logs - _compute_levels(batch, column)[:, None]).ravel()[is_observed])
    return lightgbm.Dataset(np.concatenate(features), np.concatenate(targets))


def forecast_lightgbm(task: PeerTask) -> FloatArray:
    """Train on the log ratio to the recent level, before the first origin, and forecast."""
    dataset, column = _create_training_set(task), COLUMNS[task.history.pollutant]
    models = [
        lightgbm.train(PARAMETERS | {"alpha": float(level)}, dataset, ROUND_COUNT)
        for level in QUANTILE_LEVELS
    ]
    chunks = []
    for _, batch in _iterate_batches(task):
        leads = np.tile(np.arange(1, HORIZON_HOURS + 1), (len(batch), 1))
        features = _create_features(batch, column, leads)
        ratios = np.stack(
            [model.predict(features).reshape(leads.shape) for model in models], axis=-1
        )
        chunks.append(np.expm1(ratios + _compute_levels(batch, column)[:, None, None]))
    return np.sort(np.concatenate(chunks)).clip(0).astype(np.float32)
