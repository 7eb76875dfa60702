"""Pretrains one set of `dense-attention` weights on many regions and all six pollutants."""

import copy
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.random import Generator

from smogcast.domain.arrays import FloatArray, IntArray, compute_nanmean
from smogcast.domain.errors import InsufficientDataError, SmogcastError
from smogcast.domain.stations import StationRegistry
from smogcast.domain.variables import POLLUTANTS, Pollutant
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.backend import keras
from smogcast.forecasting.calibration.fitting import fit_calibration
from smogcast.forecasting.data import augmentation
from smogcast.forecasting.data.history import History
from smogcast.forecasting.data.input_batch import InputBatch, list_input_names
from smogcast.forecasting.data.training_dataset import TrainingDataset
from smogcast.forecasting.inference.graph import read_weights
from smogcast.forecasting.inference.predictor import MAX_CPU_BATCH_SIZE, Predictor
from smogcast.forecasting.networks.base import Arrays
from smogcast.forecasting.networks.dense_attention.network import DenseAttention
from smogcast.forecasting.networks.dense_attention.weather_decoders import LOCATION_GAINS
from smogcast.forecasting.task import ForecastTask
from smogcast.forecasting.training import compile_graph
from smogcast.runtime.filesystem import write_atomically

BATCH_SIZE: Final = 256
STEPS_PER_CHUNK: Final = 100
"""The samples of a chunk are built together and shuffled. A checkpoint follows each chunk."""
LEARNING_RATE: Final = 2e-3
WEIGHT_DECAY: Final = 0.1
POLLUTANT_WEIGHTS: Final = {"pm25": 1, "pm10": 0.3, "so2": 0.12, "no2": 0.3, "co": 0.12, "o3": 0.3}
WEATHER_REGION_WEIGHT: Final = 2
"""Forecasts from history alone converge early, so regions with wind are drawn more often."""
MIN_READING_COUNT: Final = 5000
MAX_ORIGIN_COUNT: Final = 300_000
"""For each region's PM2.5. It limits the hours for which the neighbours' grid is built."""
REGRESSION_STEPS: Final = 600
REGRESSION_LEARNING_RATE: Final = 1e-2
WEATHER_TERM_FACTORS: Final = {"weather_head": 0.4, "regression_head": 0.65}
"""The weights of the two weather terms, each of which is trained without the other. The recurrent
term is the better one in a known climate, and the regression in an unseen one."""
CALIBRATION_SAMPLE_COUNT: Final = 8000
INTERVAL_MARGINS: Final = (1.02, 1.08)
"""Without and with weather. Errors in an unseen region exceed those on held-out weeks."""


@dataclass(frozen=True)
class Source:
    """One pollutant in one region, with reading indices for training and for calibration."""

    dataset: TrainingDataset
    training: IntArray
    validation: IntArray
    weight: float
    regression_weight: float


def create_sources(history: History, stations: StationRegistry) -> Iterator[Source]:
    """Yield a source for each pollutant of which `history` has enough readings."""
    has_wind = np.isfinite(history.values[history.rows, -1]).mean() > 0.3
    climate_count = len(np.unique(stations.get_coordinates(history.stations) // 5, axis=0))
    for pollutant in POLLUTANTS:
        history = copy.copy(history)
        history.select_target(pollutant)
        if len(history.measured_indices) < MIN_READING_COUNT:
            continue
        dataset = TrainingDataset(history, WeatherArchive(), ForecastTask(pollutant), stations)
        try:
            split = dataset.create_split(validate_on_tail=False)
        except InsufficientDataError:
            continue
        hours, counts = np.unique(history.times[split.all_usable], return_counts=True)
        fraction = MAX_ORIGIN_COUNT * POLLUTANT_WEIGHTS[pollutant] / len(split.training)
        hours = hours[np.random.default_rng(0).random(len(hours)) < fraction]
        training, validation = (
            readings[np.isin(history.times[readings], hours)]
            for readings in (split.training, split.validation)
        )
        # The n readings of one hour are correlated, and count as √n.
        weight = np.sqrt(counts).sum() ** 0.6 * POLLUTANT_WEIGHTS[pollutant]
        weight *= WEATHER_REGION_WEIGHT if has_wind else 1
        regression_weight = has_wind * climate_count**0.3 * POLLUTANT_WEIGHTS[pollutant]
        dataset = replace(dataset, origins=hours)
        yield Source(dataset, training, validation, weight, regression_weight)


def _draw_batches(
    sources: Sequence[Source], count: int, rng: Generator, *, is_validation: bool
) -> Iterator[tuple[Pollutant, InputBatch, FloatArray]]:
    weights = np.array([source.weight for source in sources])
    for source, size in zip(sources, rng.multinomial(count, weights / weights.sum()), strict=True):
        readings = rng.choice(source.validation if is_validation else source.training, size)
        for start in range(0, size, MAX_CPU_BATCH_SIZE):
            chunk = readings[start : start + MAX_CPU_BATCH_SIZE]
            yield source.dataset.task.pollutant, *source.dataset.create_batch(chunk, rng)


def _randomize_station(
    batch: InputBatch, observed: FloatArray, column: int, rng: Generator
) -> None:
    """Vary the level, variability and temperature slightly, and rotate some maps, in place."""
    amplitude, gain = rng.lognormal(0, [[[0.15]], [[0.3]]], (2, len(batch), 1)).astype(np.float32)
    mean = np.nan_to_num(compute_nanmean(batch.windows[..., column].clip(0), axis=1))[:, None] + 1
    with np.errstate(divide="ignore"):
        for series in (batch.windows[..., column], observed):
            series[:] = gain * mean * np.exp(amplitude * np.log(series.clip(0) / mean))
    batch.region[..., 1:] *= amplitude[..., None]
    warming = rng.normal(0, 3, (len(batch), 1)).astype(np.float32)
    for name in ("temperature", "dew_point"):
        for series in augmentation.get_weather_views(batch, name):
            series += warming
    has_weather = np.isfinite(batch.weather[:, 0]).any(axis=1)
    augmentation.rotate_directions(batch, has_weather & (rng.random(len(batch)) < 0.25), rng)


def _create_chunk(sources: Sequence[Source], rng: Generator) -> Iterator[tuple[Arrays, FloatArray]]:
    parts, count = [], STEPS_PER_CHUNK * BATCH_SIZE
    for pollutant, batch, observed in _draw_batches(sources, count, rng, is_validation=False):
        network = DenseAttention(ForecastTask(pollutant))
        batch = batch.select_inputs(network.variables, list_input_names(network.variables))
        _randomize_station(batch, observed, network.target_column, rng)
        augmentation.apply_input_faults(batch, pollutant, rng, weather_dropout_rate=0)
        inputs = network.create_inputs(batch, {})
        parts.append(inputs | {"targets": network.encode_targets(observed, inputs, {})})
    arrays = {name: np.concatenate([inputs[name] for inputs in parts]) for name in parts[0]}
    for indices in rng.permutation(count).reshape(STEPS_PER_CHUNK, -1):
        inputs = {name: array[indices] for name, array in arrays.items()}
        targets = inputs.pop("targets")
        yield inputs, targets


def _save_checkpoint(path: Path, step: int, variables: Sequence[Any]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, *(variable.numpy() for variable in variables), step=step)
    write_atomically(path, buffer.getvalue())


def _restore_checkpoint(path: Path, variables: Sequence[Any]) -> int:
    """Return the number of completed steps."""
    if not path.exists():
        return 0
    with np.load(path) as checkpoint:
        for index, variable in enumerate(variables):
            variable.assign(checkpoint[f"arr_{index}"])
        return int(checkpoint["step"])


def _train_layers(
    graph: Any,
    layer_filter: Callable[[str], bool],
    sources: Sequence[Source],
    learning_rates: FloatArray,
    seed: int,
    checkpoint_path: Path,
) -> None:
    """Train the layers whose name passes `layer_filter`, one step for each of `learning_rates`."""
    for layer in graph.layers:
        layer.trainable = layer_filter(layer.name)
    model = compile_graph(DenseAttention(ForecastTask("pm25")), graph, WEIGHT_DECAY)
    variables = [*graph.variables, *model.optimizer.variables]
    step = _restore_checkpoint(checkpoint_path, variables)
    while step < len(learning_rates):
        model.reset_metrics()
        for inputs, targets in _create_chunk(sources, np.random.default_rng([seed, step])):
            model.optimizer.learning_rate.assign(learning_rates[step])
            mean_loss = float(model.train_on_batch(inputs, targets))
            step += 1
        if not np.isfinite(mean_loss):
            raise SmogcastError(f"The training loss at step {step} is not a number.")
        _save_checkpoint(checkpoint_path, step, variables)
        print(f"step {step} of {len(learning_rates)}: loss {mean_loss:.5f}", flush=True)


def _plan_rates(peak_rate: float, step_count: int) -> FloatArray:
    steps = np.arange(1, step_count + 1, dtype=np.float32)
    return peak_rate * np.minimum(steps / 100, (1 - steps / step_count) / 0.7 + 0.01).clip(max=1)


def _is_regression_layer(name: str) -> bool:
    return name.startswith("regression_")


def _is_network_layer(name: str) -> bool:
    """The location layers would memorize the corpus's stations."""
    return not (_is_regression_layer(name) or name in LOCATION_GAINS)


def add_regression_term(
    graph: Any, sources: Sequence[Source], seed: int, checkpoint_path: Path
) -> Arrays:
    """Train the regression term with the recurrent one off, and return the weights of their mix."""
    network_weights = read_weights(graph)
    for variable in graph.get_layer("weather_head").weights:
        variable.assign(np.zeros(variable.shape, np.float32))
    sources = [replace(source, weight=source.regression_weight) for source in sources]
    rates = _plan_rates(REGRESSION_LEARNING_RATE, REGRESSION_STEPS)
    _train_layers(graph, _is_regression_layer, sources, rates, seed, checkpoint_path)
    weights = network_weights | {
        name: array for name, array in read_weights(graph).items() if _is_regression_layer(name)
    }
    return {
        name: array * WEATHER_TERM_FACTORS.get(name.partition("/")[0], 1)
        for name, array in weights.items()
    }


def pretrain_weights(
    sources: Sequence[Source], step_count: int, seed: int, checkpoint_directory: Path
) -> Arrays:
    """Train for `step_count`, a multiple of `STEPS_PER_CHUNK`. Resumes from the checkpoints."""
    keras.utils.set_random_seed(seed)
    graph = DenseAttention(ForecastTask("pm25")).build()
    rates, path = _plan_rates(LEARNING_RATE, step_count), checkpoint_directory / "network.npz"
    _train_layers(graph, _is_network_layer, sources, rates, seed, path)
    return add_regression_term(graph, sources, seed, checkpoint_directory / "regression.npz")


def _draw_validation_batches(sources: Sequence[Source]) -> Iterator[tuple[InputBatch, FloatArray]]:
    rng = np.random.default_rng(0)
    batches = _draw_batches(sources, CALIBRATION_SAMPLE_COUNT, rng, is_validation=True)
    return ((batch, observed) for _, batch, observed in batches)


def create_predictor(sources: Sequence[Source], weights: Arrays, pollutant: Pollutant) -> Predictor:
    """Return a predictor for `pollutant`, calibrated on the held-out weeks of all regions."""
    network = DenseAttention(ForecastTask(pollutant))
    predictor = Predictor(network, weights, {}, frozenset(list_input_names(network.variables)))
    sources = [source for source in sources if source.dataset.task.pollutant == pollutant]
    create_batches = partial(_draw_validation_batches, sources)
    calibration = fit_calibration(predictor, create_batches, INTERVAL_MARGINS, day_count=365)
    return replace(predictor, calibration=calibration)
