"""The papers' experiments. A result has `forecast` and `observed`, of shape (samples, leads)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import variants
from regressions import METHODS, Splits, predict_leads, summarize_windows

from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS
from smogcast.domain.variables import PM25_COLUMN, WEATHER_VARIABLES
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.data.training_dataset import DatasetSplit, TrainingDataset
from smogcast.forecasting.inference.predictor import MAX_CPU_BATCH_SIZE, Predictor
from smogcast.forecasting.networks.att_bilstm import AttBilstm
from smogcast.forecasting.networks.base import Network
from smogcast.forecasting.networks.cnn_bilstm_attention import CnnBilstmAttention
from smogcast.forecasting.networks.dense_attention.network import DenseAttention
from smogcast.forecasting.task import ForecastTask
from smogcast.forecasting.training import TrainingOptions, TrainingRun, train_network
from smogcast.model_store.model_directory import get_starter_directory, load_predictor

Result = dict[str, np.ndarray]
Plan = dict[str, Callable[[], Result]]
VALIDATION_COUNT = 7
JIANGXI_PERIOD = "2017-02-01T01:00+08:00", "2019-01-01T00:00+08:00"
CITIES = {
    "南昌": "Nanchang", "九江": "Jiujiang", "景德镇": "Jingdezhen", "萍乡": "Pingxiang",
    "新余": "Xinyu", "鹰潭": "Yingtan", "赣州": "Ganzhou", "吉安": "Ji'an", "宜春": "Yichun",
    "抚州": "Fuzhou", "上饶": "Shangrao",
}  # fmt: skip


class LongWindowHistory(History):
    """Supports the paper's 40-day window, which is longer than the daemon's."""

    def __init__(self, readings: pd.DataFrame, task: ForecastTask) -> None:
        super().__init__(readings, task.pollutant)
        self.window_hours = max(task.window, WINDOW_HOURS)

    def get_windows(self, rows: IntArray) -> FloatArray:
        return self.get_spans(rows - self.window_hours + 1, self.window_hours)


class RecordingRun(TrainingRun):
    """Validates `VALIDATION_COUNT` times, and records the training and validation losses."""

    def __init__(self, network: Network, dataset: TrainingDataset, steps: int) -> None:
        super().__init__(network, dataset, TrainingOptions(steps=steps))
        self.steps_per_epoch = math.ceil(steps / VALIDATION_COUNT)
        self.step_losses, self.epoch_losses = [], []

    def train_step(self, *arguments: Any) -> float:
        self.step_losses.append(loss := super().train_step(*arguments))
        return loss

    def compute_validation_loss(self) -> float:
        loss = super().compute_validation_loss()
        self.epoch_losses.append((np.mean(self.step_losses[-self.steps_per_epoch :]), loss))
        return loss


def _split_randomly(history: History) -> list[IntArray]:
    readings = np.random.default_rng(0).permutation(history.measured_indices[720:-48])
    return np.split(readings, [len(readings) * 8 // 10, len(readings) * 9 // 10])


class ShuffledDataset(TrainingDataset):
    def create_split(self, *, validate_on_tail: bool) -> DatasetSplit:
        training, validation, _ = _split_randomly(self.history)
        return DatasetSplit(training, training, validation, training)


@dataclass(frozen=True)
class Setup:
    """A training dataset, and the readings of `history` that are the test origins."""

    dataset: TrainingDataset
    history: History
    origins: IntArray

    @classmethod
    def split_by_time(cls, readings: pd.DataFrame, task: ForecastTask, stride: int = 5) -> Self:
        """Test on the last tenth, every `stride` hours. The default covers every hour of day."""
        cutoff = readings["time"].quantile(0.9, interpolation="lower")
        past = LongWindowHistory(readings[readings["time"] <= cutoff], task)
        history = LongWindowHistory(readings, task)
        times = history.times[history.measured_indices]
        mask = (times >= cutoff.timestamp()) & (times // HOUR % stride == 0)
        dataset = TrainingDataset(past, WeatherArchive(), task)
        return cls(dataset, history, history.measured_indices[mask])

    @classmethod
    def split_with_leakage(cls, readings: pd.DataFrame, task: ForecastTask) -> Self:
        """Split 80/10/10 at random, so that test windows overlap training windows."""
        history = History(readings, task.pollutant)
        dataset = ShuffledDataset(history, WeatherArchive(), task)
        return cls(dataset, history, _split_randomly(history)[2])

    def create_batches(self, history: History, readings: IntArray) -> list[InputBatch]:
        batches, horizon = [], self.dataset.task.horizon
        for chunk in np.array_split(readings, len(readings) // MAX_CPU_BATCH_SIZE + 1):
            weather = create_nan_array(len(chunk), horizon, len(WEATHER_VARIABLES))
            windows = history.get_windows(history.rows[chunk])
            batches.append(InputBatch.from_windows(history.times[chunk], windows, weather))
        return batches

    def create_result(self, forecast: np.ndarray, **extra_arrays: np.ndarray) -> Result:
        history, rows = self.history, self.history.rows[self.origins]
        return extra_arrays | {
            "forecast": forecast,
            "observed": history.get_future_targets(rows, self.dataset.task.horizon),
            "last": history.target[rows, None],
            "station": np.array(history.get_station_ids(self.origins)),
        }


def _evaluate_predictor(predictor: Predictor, setup: Setup, **extra_arrays: np.ndarray) -> Result:
    batches = setup.create_batches(setup.history, setup.origins)
    chunks = [predictor.predict_uncalibrated(batch) for batch in batches]
    outputs = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    values = outputs.pop("values")
    attention = {name: weights.mean(axis=0) for name, weights in outputs.items()}
    median = values[..., values.shape[2] // 2].clip(0)
    return setup.create_result(median, **extra_arrays, **attention)


def run_network(network_class: type[Network], setup: Setup, steps: int) -> Result:
    run = RecordingRun(network_class(setup.dataset.task), setup.dataset, steps)
    predictor = run.run(lambda completed, total: None)
    return _evaluate_predictor(predictor, setup, losses=np.array(run.epoch_losses))


def run_fine_tuned_starter(setup: Setup) -> Result:
    """The starter's own training data at both sites end before the test periods."""
    task = setup.dataset.task
    starter = load_predictor(get_starter_directory(task.pollutant))
    options = TrainingOptions(initial_predictor=starter)
    return _evaluate_predictor(train_network(DenseAttention(task), setup.dataset, options), setup)


def run_regression(name: str, setup: Setup, stride: int = 5, leak: bool = False) -> Result:
    """With `leak`, the inputs include the other variables of the first forecast hour."""
    past, network = setup.dataset.history, CnnBilstmAttention(setup.dataset.task)
    split = setup.dataset.create_split(validate_on_tail=True)
    readings = split.scaling_readings
    scaling = network.fit_scaling(past.times[readings], past.values[past.rows[readings]])
    sources = [(past, split.training[::stride]), (past, split.validation[::stride])]
    inputs, observed = [], []
    for history, readings in (*sources, (setup.history, setup.origins)):
        batches = setup.create_batches(history, readings)
        windows = (network.create_inputs(batch, scaling)["window"] for batch in batches)
        features = np.concatenate([*map(summarize_windows, windows)])
        next_hour = np.delete(history.values[history.rows[readings] + 1], PM25_COLUMN, axis=1)
        inputs.append(np.concatenate([features, next_hour], axis=1) if leak else features)
        observed.append(history.get_future_targets(history.rows[readings], network.task.horizon))
    return setup.create_result(predict_leads(METHODS[name], Splits(*inputs), Splits(*observed)))


def plan_shunyi_experiments(readings: pd.DataFrame, steps: int) -> Plan:
    split = partial(Setup.split_by_time, readings)
    setups = {days: split(ForecastTask("pm25", 24 * days, 144)) for days in (10, 20, 30, 40)}
    month, one_hour = setups.pop(30), split(ForecastTask("pm25", horizon=1), stride=1)
    shuffled = Setup.split_with_leakage(readings, ForecastTask("pm25"))
    networks = {
        "CNN-BiLSTM-Attention": (CnnBilstmAttention, month),
        "CNN-BiLSTM": (variants.CnnBilstm, month),
        "CNN-LSTM": (variants.CnnLstm, month),
        "shuffled CNN-BiLSTM-Attention": (CnnBilstmAttention, shuffled),
        **{f"{days} days": (CnnBilstmAttention, setup) for days, setup in setups.items()},
    }
    return {
        **{name: partial(run_regression, name, month) for name in METHODS},
        "smogcast": partial(run_fine_tuned_starter, month),
        "ozone": partial(run_fine_tuned_starter, split(ForecastTask("o3"))),
        "shuffled XGBoost": partial(run_regression, "XGBoost", shuffled, stride=2),
        "leaking XGBoost": partial(run_regression, "XGBoost", one_hour, stride=2, leak=True),
        **{name: partial(run_network, *arguments, steps) for name, arguments in networks.items()},
    }


def compute_city_means(readings: pd.DataFrame, stations: pd.DataFrame) -> pd.DataFrame:
    """Return each city's hourly means in the paper's period. `stations` has a `city` column."""
    cities = readings["station"].astype(str).map(stations.set_index("station")["city"].map(CITIES))
    readings = readings.assign(station=cities)[readings["time"].between(*JIANGXI_PERIOD)]
    return readings.groupby(["station", "time"], as_index=False).mean()


def plan_jiangxi_experiments(readings: pd.DataFrame, steps: int) -> Plan:
    """All methods are tested on the same origins: those that end 24 hours without a gap."""
    day = Setup.split_by_time(readings, ForecastTask("pm25", window=24, horizon=1), stride=1)
    test_set, features = replace(day.dataset, history=day.history), AttBilstm.feature_names
    day = replace(day, origins=test_set.filter_complete_windows(day.origins, features))
    month = replace(day, dataset=replace(day.dataset, task=ForecastTask("pm25")))
    networks = {
        "ATT-Bi-LSTM": (AttBilstm, day),
        "BI-ATT-LSTM": (variants.BiAttLstm, day),
        "Bi-LSTM": (variants.Bilstm, day),
        "ATT-LSTM": (variants.AttLstm, day),
    }
    plan = {name: partial(run_network, *arguments, steps) for name, arguments in networks.items()}
    return plan | {"smogcast": partial(run_fine_tuned_starter, month)}
