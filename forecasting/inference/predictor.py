"""A trained model. The stream, the backtest and calibration all run it through `Predictor`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from typing import Final

import numpy as np

from smogcast.domain.arrays import BoolArray, FloatArray, IntArray, create_nan_array
from smogcast.domain.errors import SmogcastError
from smogcast.domain.sliding_window import allocate_windows
from smogcast.domain.spatial.sectors import SECTOR_RINGS
from smogcast.domain.timestamps import WINDOW_HOURS, get_local_days
from smogcast.domain.variables import VALID_RANGES, WEATHER_VARIABLES
from smogcast.forecasting.calibration.graph import CalibrationGraph
from smogcast.forecasting.calibration.maxima import AVERAGING_HOURS, HISTORY_HOURS
from smogcast.forecasting.data.input_batch import RING_INPUT_NAMES, InputBatch, list_weather_inputs
from smogcast.forecasting.inference.device import Runtime, is_gpu_available, select_runtime
from smogcast.forecasting.inference.graph import GraphDefinition, GraphRunner
from smogcast.forecasting.networks.base import Network
from smogcast.forecasting.task import ForecastTask
from smogcast.forecasting.tensors import Arrays, encode_missing

BATCH_SIZES: Final = (16, 256)
"""XLA compiles a graph once for each size, and batches are padded to the next one."""
MAX_CPU_BATCH_SIZE: Final = BATCH_SIZES[-1]
GPU_BATCH_SIZE: Final = 2048
LITERT_BATCH_SIZE: Final = 512
"""LiteRT pads almost nothing, so a larger batch only spreads the fixed cost of NumPy calls."""
INFERENCE_THREAD_COUNT: Final = 2
"""One batch runs in the runtime or NumPy while the other holds the GIL."""
MAX_OUTPUT_VALUE: Final = 1e30
"""Larger outputs count as not finite, because rounding them can overflow float32."""


def _get_batch_sizes(runtime: Runtime) -> tuple[int, ...]:
    if runtime is Runtime.LITERT:
        return BATCH_SIZES[0], LITERT_BATCH_SIZE
    return (*BATCH_SIZES, GPU_BATCH_SIZE) if is_gpu_available() else BATCH_SIZES


def _load_graph(definition: GraphDefinition, weights: Arrays, runtime: Runtime) -> GraphRunner:
    # The converter's process cannot import a network that a script defines.
    if runtime is Runtime.LITERT and definition.__module__.startswith("smogcast."):
        from smogcast.forecasting.inference.litert.runner import LitertRunner

        return LitertRunner(definition, weights)
    from smogcast.forecasting.inference.compiled_network import XlaRunner

    return XlaRunner(definition, weights, _get_batch_sizes(runtime))


@cache
def _load_calibration_graph(definition: CalibrationGraph, runtime: Runtime) -> GraphRunner:
    return _load_graph(definition, {}, runtime)


@dataclass(frozen=True)
class Prediction:
    hourly: FloatArray
    """(samples, leads, quantiles) in µg/m³."""
    daily: FloatArray
    """(samples, days, quantiles) in µg/m³."""
    daily_maxima: Arrays
    """`max_8h` and `max_1h`, shaped like `daily`. Empty if the model has no such calibration."""
    dates: list[tuple[date, ...]]
    midnights: IntArray
    """(samples, days + 1): the boundaries of the local days, in hours after the origin."""
    had_weather: BoolArray
    neighbour_counts: IntArray
    attention: Arrays
    """The network's attention weights by name, each of shape (samples, weights)."""
    is_finite: BoolArray
    """Whether all outputs of each sample are finite. If not, none of them may be used."""


@dataclass
class Predictor:
    """A network with its fitted arrays. Thread-safe; a batch has at most `max_batch_size` samples.

    Construction raises CorruptStateError if `weights` do not fit `network`, and BackendError if
    the graph cannot be converted or compiled.
    """

    network: Network
    weights: Arrays
    scaling: Arrays
    trained_inputs: frozenset[str]
    """The subset of `list_input_names(network.variables)` that varied in training."""
    calibration: Arrays = field(default_factory=dict)
    """`hourly`, `daily` and, in newer models, `max_8h` and `max_1h`. Each has the shape (without
    and with weather, leads, parameters)."""
    name: str = ""
    runtime: Runtime = field(default_factory=select_runtime)

    def __post_init__(self) -> None:
        self._graph = _load_graph(self.network.get_graph_key(), self.weights, self.runtime)
        self._has_finite_weights = all(np.isfinite(array).all() for array in self.weights.values())

    @property
    def task(self) -> ForecastTask:
        return self.network.task

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return _get_batch_sizes(self.runtime)

    @property
    def max_batch_size(self) -> int:
        return self.batch_sizes[-1]

    def forward(self, inputs: Arrays) -> Arrays:
        """Run only the graph, on the result of `Network.create_inputs`."""
        return self._graph.run(inputs)

    def predict_uncalibrated(self, batch: InputBatch) -> Arrays:
        """Return `values`, the result of `Network.decode`, and the attention weights."""
        batch = batch.select_inputs(self.network.variables, self.trained_inputs)
        inputs = self.network.create_inputs(batch, self.scaling)
        outputs = self.forward(inputs)
        raw = outputs.pop("raw")
        values = self.network.decode(raw, inputs, self.scaling)
        # Decoding would turn -inf into a valid concentration, and LiteRT can discard NaN.
        is_finite = np.isfinite(raw.reshape(len(raw), -1)).all(axis=1) & self._has_finite_weights
        values[~is_finite] = np.nan
        return {"values": values, **outputs}

    def predict(self, batch: InputBatch, timezones: Sequence[str]) -> Prediction:
        """Forecast with each sample's local days. Raises SmogcastError unless all is finite."""
        prediction = self.predict_unchecked(batch, timezones)
        if not prediction.is_finite.all():
            raise SmogcastError(f"The output of model {self.name!r} is not a number.")
        return prediction

    @np.errstate(over="ignore", invalid="ignore")
    def predict_unchecked(self, batch: InputBatch, timezones: Sequence[str]) -> Prediction:
        """Like `predict`, but report failed samples in `Prediction.is_finite`."""
        outputs = self.predict_uncalibrated(batch)
        had_weather = self.detect_weather_forecasts(batch)
        is_trained_sector = self._get_trained_mask(RING_INPUT_NAMES)[SECTOR_RINGS]
        neighbour_counts = np.nansum(batch.region[:, is_trained_sector, 0], axis=1).astype(int)

        days = [
            get_local_days(origin, timezone, self.task.horizon // 24)
            for origin, timezone in zip(batch.origins.tolist(), timezones, strict=True)
        ]
        dates, midnights = [dates for dates, _ in days], np.array([edges for _, edges in days])
        values = outputs.pop("values")
        statistics = self._calibrate_values(values, batch, midnights, had_weather)
        # `values` is included because the graph's minimum and maximum can discard NaN.
        checked = (values, *statistics.values(), *outputs.values())
        arrays = (array.reshape(len(batch), -1) for array in checked)
        is_finite = np.all([array.max(axis=1) < MAX_OUTPUT_VALUE for array in arrays], axis=0)
        # Clipping follows the check, so that it cannot turn an overflow into a valid forecast.
        for quantiles in statistics.values():
            np.minimum(quantiles, VALID_RANGES[self.task.pollutant][1], out=quantiles)
        maxima = {name: array.swapaxes(1, 2) for name, array in statistics.items()}
        return Prediction(
            maxima.pop("hourly"),
            maxima.pop("daily"),
            maxima,
            dates,
            midnights,
            had_weather,
            neighbour_counts,
            outputs,
            is_finite,
        )

    def _calibrate_values(
        self, values: FloatArray, batch: InputBatch, midnights: IntArray, had_weather: BoolArray
    ) -> Arrays:
        """Return the outputs of `CalibrationGraph`."""
        has_maxima = AVERAGING_HOURS.keys() <= self.calibration.keys()
        set_indices = had_weather.astype(int)
        rows = set_indices[:, None], midnights[:, 1:].clip(1, self.task.horizon) - 1
        daily_names = ["daily", *AVERAGING_HOURS] if has_maxima else ["daily"]
        inputs = {
            "values": values,
            "measured": encode_missing(batch.windows[:, -HISTORY_HOURS:, self.task.column]),
            "midnights": midnights.astype(np.float32),
            "hourly": self.calibration["hourly"][set_indices],
            **{name: self.calibration[name][rows] for name in daily_names},
        }
        definition = CalibrationGraph(self.task.horizon, values.shape[2] == 1, has_maxima)
        return _load_calibration_graph(definition, self.runtime).run(inputs)

    def detect_weather_forecasts(self, batch: InputBatch) -> BoolArray:
        """Return whether each sample has a forecast of a weather variable that the model reads."""
        is_trained = self._get_trained_mask(list_weather_inputs(batch.variables))
        return np.asarray((np.isfinite(batch.weather) & is_trained).any(axis=(1, 2)))

    def _get_trained_mask(self, input_names: Sequence[str]) -> BoolArray:
        return np.array([name in self.trained_inputs for name in input_names])

    def warm_up(self, size_count: int | None = None) -> None:
        """Run the `size_count` smallest batch sizes, or all. Raises like `predict`."""
        for size in self.batch_sizes[:size_count]:
            windows = allocate_windows(size)
            windows.fill(np.nan)
            windows[..., self.task.column] = 30 + np.arange(WINDOW_HOURS) % 5
            weather = create_nan_array(size, self.task.horizon, len(WEATHER_VARIABLES))
            weather[::2] = 1
            batch = InputBatch.from_windows(np.zeros(size, np.int64), windows, weather)
            self.predict(batch, ["UTC"] * size)
