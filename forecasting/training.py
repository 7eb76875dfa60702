"""Trains and calibrates any `Network`."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any, Final

import numpy as np
from numpy.random import Generator

from smogcast.domain.arrays import BoolArray, FloatArray, IntArray, select_columns
from smogcast.domain.errors import InsufficientDataError, SmogcastError
from smogcast.domain.variables import VARIABLES
from smogcast.forecasting.backend import keras
from smogcast.forecasting.calibration.fitting import fit_calibration
from smogcast.forecasting.data.augmentation import apply_domain_randomization, apply_input_faults
from smogcast.forecasting.data.input_batch import InputBatch, list_input_names
from smogcast.forecasting.data.training_dataset import MIN_VALIDATION_HOURS, TrainingDataset
from smogcast.forecasting.fine_tuning import BlendFractions, blend_weights, select_blend_fractions
from smogcast.forecasting.inference.graph import get_weight_variables, read_weights
from smogcast.forecasting.inference.predictor import MAX_CPU_BATCH_SIZE, Predictor
from smogcast.forecasting.networks.base import Arrays, Network
from smogcast.runtime.processes import retain_freed_memory

MAX_VALIDATION_SAMPLES: Final = 12_000
BLENDING_BATCH_COUNT: Final = 12
MIN_STEPS: Final = 100
HOURS_PER_STEP: Final = 6
"""Limits the steps by the length of the record. A short one overfits, however many stations."""
ARCHIVED_WEATHER_FRACTION: Final = 0.5
"""The other samples use simulated weather forecasts, whose errors cannot be memorized."""
FINE_TUNING_ARCHIVED_WEATHER_FRACTION: Final = 0.8
FINE_TUNING_RATE_FACTOR: Final = 0.25


@dataclass(frozen=True)
class TrainingOptions:
    seed: int = 0
    steps: int | None = None
    """Overrides the step count that follows from the `TrainingConfig` and the dataset."""
    max_steps: int | None = None
    initial_predictor: Predictor | None = None
    """The model to fine-tune. Its columns and scaling are kept."""
    seen_mask: BoolArray | None = None
    """The readings that `initial_predictor` was trained on, which validation must exclude."""
    domain_randomization: bool = False
    """Trades accuracy at the training stations for accuracy at dissimilar ones."""


def train_network(
    network: Network,
    dataset: TrainingDataset,
    options: TrainingOptions,
    on_progress: Callable[[int, int], None] = lambda completed, total: None,
) -> Predictor:
    """Return a calibrated predictor. `on_progress` receives the completed and total step counts.

    Raises InsufficientDataError, or SmogcastError if the loss diverges. Not thread-safe.
    """
    training_run = TrainingRun(network, dataset, options)
    with retain_freed_memory():  # XLA allocates its buffers again in every step.
        return training_run.run(on_progress)


def compile_graph(network: Network, graph: Any, weight_decay: float) -> Any:
    """Return a compiled model of the `raw` output of `graph`, which `network` built."""
    if network.training_config.max_steps:
        optimizer = keras.optimizers.AdamW(weight_decay=weight_decay, beta_2=0.99)
    else:
        optimizer = keras.optimizers.Adam()
    model = keras.Model(graph.input, graph.output["raw"])
    model.compile(optimizer, network.compute_loss, jit_compile=True)
    optimizer.build(model.trainable_variables)  # Otherwise the first step is traced twice.
    return model


@lru_cache(maxsize=4)
def compile_for_training(network: Network, weight_decay: float) -> tuple[Any, Any]:
    """Return a new graph and its compiled model. Cached, as compiling is slow."""
    graph = network.build()
    return graph, compile_graph(network, graph, weight_decay)


class TrainingRun:
    """The state of one `train_network` call. Construction splits the data and sets the weights."""

    def __init__(
        self, network: Network, dataset: TrainingDataset, options: TrainingOptions
    ) -> None:
        if parent := options.initial_predictor:
            network = replace(network, variables=parent.network.variables)
        self.network, self.dataset, self.options = network, dataset, options
        self.config, self.rng = network.training_config, np.random.default_rng(options.seed)
        self.split = dataset.create_split(validate_on_tail=self.config.validate_on_tail)
        self.training = self.split.training
        if self.config.requires_complete_windows:
            self.training = dataset.filter_complete_windows(self.training, network.feature_names)
        self.steps_per_epoch = math.ceil(len(self.training) / self.config.batch_size)
        self.validation, self.validation_hours = self._sample_validation_set()

        self.graph, self.model = compile_for_training(
            network.get_graph_key(), self.config.weight_decay
        )
        keras.utils.set_random_seed(options.seed)
        for variable, initial in zip(self.graph.variables, network.build().variables, strict=True):
            variable.assign(initial)
        inputs = dataset.find_trained_inputs(uses_exogenous_inputs=network.uses_exogenous_inputs)
        self.trained_inputs = inputs.intersection(list_input_names(network.variables))
        if parent:
            self.scaling = parent.scaling
            self.trained_inputs |= parent.trained_inputs
            for name, variable in get_weight_variables(self.graph).items():
                variable.assign(parent.weights[name])
        else:
            history, readings = dataset.history, self.split.scaling_readings
            values = history.values[history.rows[readings]]
            values = select_columns(values, VARIABLES, network.variables)
            is_located = np.isfinite(dataset.stations.get_coordinates(history.stations)).any()
            self.scaling = network.fit_scaling(history.times[readings], values, bool(is_located))

    def run(self, on_progress: Callable[[int, int], None]) -> Predictor:
        step_count = self.options.steps or self._plan_step_count()
        if self.config.early_stopping_epochs:
            self.fit(self.training, step_count, lambda step: on_progress(step, step_count))
            self._blend_with_parent(self._select_blend_fractions())
            return self._create_predictor(self._fit_calibration())

        # Pollution episodes are too rare to hold any out. A shorter run on the training set fits
        # the blend and the calibration, and then training restarts on all data.
        trial_steps = min(step_count, self.config.max_steps or step_count) // 2 + 1
        total, initial_weights = trial_steps + step_count, self.graph.get_weights()
        # The blend carries over only if both runs move the weights equally far.
        rate_factor = 2 if self.options.initial_predictor else 1
        self.fit(self.training, trial_steps, lambda step: on_progress(step, total), rate_factor)
        self._blend_with_parent(fractions := self._select_blend_fractions())
        calibration = self._fit_calibration()
        self.graph.set_weights(initial_weights)
        readings = self.split.all_usable
        self.fit(readings, step_count, lambda step: on_progress(trial_steps + step, total))
        self._blend_with_parent(fractions)
        return self._create_predictor(calibration)

    def fit(
        self,
        readings: IntArray,
        step_count: int,
        on_step: Callable[[int], None],
        rate_factor: float = 1,
    ) -> None:
        """Train from a reset optimizer. With early stopping, end with the best weights."""
        config, epoch_steps = self.config, self.steps_per_epoch
        samples = self.dataset.sample_readings(readings, step_count * config.batch_size, self.rng)
        batches = samples.reshape(step_count, -1)
        learning_rates = rate_factor * self._plan_rates(step_count)
        for variable in self.model.optimizer.variables:
            variable.assign(np.zeros(variable.shape, variable.dtype))

        encode = partial(self._encode_batch, self.rng, config.augment)
        best_loss, best_step, best_weights = math.inf, 0, None
        with ThreadPoolExecutor(1) as executor:
            pending = executor.submit(encode, batches[0])
            for step in range(1, step_count + 1):
                batch = pending.result()
                pending = executor.submit(encode, batches[step % step_count])
                if not math.isfinite(self.train_step(*batch, learning_rates[step - 1])):
                    raise SmogcastError(f"The training loss at step {step} is not a number.")
                on_step(step)
                if config.early_stopping_epochs and (step % epoch_steps == 0 or step == step_count):
                    if (loss := self.compute_validation_loss()) < best_loss:
                        best_loss, best_step, best_weights = loss, step, self.graph.get_weights()
                    elif step - best_step >= config.early_stopping_epochs * epoch_steps:
                        break
        if best_weights:
            self.graph.set_weights(best_weights)

    def train_step(self, inputs: Arrays, targets: FloatArray, learning_rate: float) -> float:
        """Update the weights, and return the loss of the batch."""
        self.model.optimizer.learning_rate.assign(learning_rate)
        self.model.reset_metrics()
        return float(self.model.train_on_batch(inputs, targets))

    def compute_validation_loss(self) -> float:
        rng, total = np.random.default_rng(self.options.seed), 0.0
        for readings in self._split_validation_set(self.config.batch_size):
            self.model.reset_metrics()
            batch = self._encode_batch(rng, augment=False, readings=readings)
            total += self.model.test_on_batch(*batch) * len(readings)
        return total / len(self.validation)

    def _sample_validation_set(self) -> tuple[IntArray, int]:
        """Return the validation readings, and the number of distinct hours they are drawn from."""
        readings = self.split.validation
        if self.options.seen_mask is not None:
            readings = readings[~self.options.seen_mask[readings]]
        hour_count = len(np.unique(self.dataset.history.times[readings]))
        if hour_count < MIN_VALIDATION_HOURS:
            raise InsufficientDataError(
                f"Fine-tuning requires {MIN_VALIDATION_HOURS} validation hours that the initial "
                f"model was not trained on, got {hour_count}."
            )
        sample_count = min(len(readings), MAX_VALIDATION_SAMPLES)
        return self.dataset.sample_readings(readings, sample_count, self.rng), hour_count

    def _split_validation_set(self, batch_size: int) -> list[IntArray]:
        return np.split(self.validation, range(batch_size, len(self.validation), batch_size))

    def _plan_step_count(self) -> int:
        count = self.config.epochs * self.steps_per_epoch
        count = min(count, self.config.max_steps or count)
        if self.config.max_steps and not self.options.initial_predictor:
            hours = np.unique(self.dataset.history.times[self.split.all_usable])
            count = min(count, len(hours) // HOURS_PER_STEP)
        count = max(count, MIN_STEPS)
        return min(count, self.options.max_steps or count)

    def _plan_rates(self, step_count: int) -> FloatArray:
        """Return each step's learning rate. A Keras schedule would recompile for every run."""
        factor = FINE_TUNING_RATE_FACTOR if self.options.initial_predictor else 1
        rates = np.full(step_count, factor * self.config.learning_rate)
        if self.config.max_steps:
            steps, warm_up_steps = np.arange(step_count), step_count // 20 + 1
            decay = (1 + np.cos(np.pi * (steps - warm_up_steps) / step_count)) / 2
            rates *= np.where(steps < warm_up_steps, steps / warm_up_steps, decay)
        return rates.astype(np.float32)

    def _encode_batch(
        self, rng: Generator, augment: bool, readings: IntArray
    ) -> tuple[Arrays, FloatArray]:
        network, archived_fraction = self.network, ARCHIVED_WEATHER_FRACTION
        if self.options.initial_predictor:
            archived_fraction = FINE_TUNING_ARCHIVED_WEATHER_FRACTION
        batch, observed = self.dataset.create_batch(readings, rng, archived_fraction)
        batch = batch.select_inputs(network.variables, self.trained_inputs)
        if augment:
            if self.options.domain_randomization:
                apply_domain_randomization(batch, observed, network.task.pollutant, rng)
            apply_input_faults(batch, network.task.pollutant, rng, self.config.weather_dropout_rate)
        inputs = network.create_inputs(batch, self.scaling)
        graph_inputs = {name: inputs[name] for name in self.graph.input}
        return graph_inputs, network.encode_targets(observed, inputs, self.scaling)

    def _create_validation_batches(self) -> Iterator[tuple[InputBatch, FloatArray]]:
        rng = np.random.default_rng(self.options.seed)
        for readings in self._split_validation_set(MAX_CPU_BATCH_SIZE):
            yield self.dataset.create_batch(readings, rng)

    def _select_blend_fractions(self) -> BlendFractions | None:
        """Return None for a model without a parent."""
        if not (parent := self.options.initial_predictor):
            return None
        batches = list(islice(self._create_validation_batches(), BLENDING_BATCH_COUNT))
        return select_blend_fractions(parent.weights, self._create_predictor({}), batches)

    def _blend_with_parent(self, fractions: BlendFractions | None) -> None:
        if fractions and (parent := self.options.initial_predictor):
            weights = blend_weights(parent.weights, read_weights(self.graph), fractions)
            for name, variable in get_weight_variables(self.graph).items():
                variable.assign(weights[name])

    def _fit_calibration(self) -> Arrays:
        predictor, day_count = self._create_predictor({}), self.validation_hours / 24
        margins = self.config.interval_margins
        return fit_calibration(predictor, self._create_validation_batches, margins, day_count)

    def _create_predictor(self, calibration: Arrays) -> Predictor:
        weights = read_weights(self.graph)
        return Predictor(self.network, weights, self.scaling, self.trained_inputs, calibration)
