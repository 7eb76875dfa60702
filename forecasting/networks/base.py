"""The interface between a network and the code that trains, stores and runs it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Final, Self

import numpy as np

from smogcast.domain.arrays import FloatArray, IntArray
from smogcast.domain.quantiles import MEDIAN_INDEX, QUANTILE_LEVELS
from smogcast.domain.spatial.sectors import DIRECTIONS, SECTOR_RINGS
from smogcast.domain.variables import POLLUTANTS, V1_VARIABLES, VARIABLE_SPECS
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.task import ForecastTask
from smogcast.forecasting.tensors import Arrays as Arrays
from smogcast.forecasting.tensors import Tensor as Tensor

SPAN_EDGES_HOURS: Final = (720, 504, 336, 168, 144, 120, 96, 72, 48, 42, 36, 30, 24, 21, 18, 15,
                           12, 9, 6, 5, 4, 3, 2, 1, 0)  # fmt: skip
"""A window is averaged between consecutive edges, which count hours before the origin."""
TYPICAL_LEVELS: Final = np.array(
    [VARIABLE_SPECS[name].typical_level for name in POLLUTANTS], np.float32
)
_BEARINGS: Final = (np.arange(len(SECTOR_RINGS)) - 1) * 2 * np.pi / len(DIRECTIONS)
SECTOR_VECTORS: Final = np.stack([np.sin(_BEARINGS), np.cos(_BEARINGS)]) * (SECTOR_RINGS > 0)
"""(east and north, sectors): the unit vector towards each sector, and 0 for `here`."""
_GAPS, _QUANTILES = np.ogrid[: len(QUANTILE_LEVELS) - 1, : len(QUANTILE_LEVELS)]
GAPS_TO_OFFSETS: Final = np.asarray((_GAPS < _QUANTILES) * 1 - (_GAPS < MEDIAN_INDEX), np.float32)
"""Sums the gaps between adjacent quantiles outwards from the median."""


@dataclass(frozen=True)
class TrainingConfig:
    batch_size: int
    epochs: int
    max_steps: int | None = None
    """Selects AdamW with warm-up and cosine decay. Without it, Adam runs at a constant rate."""
    early_stopping_epochs: int | None = None
    """Selects early stopping, after this many epochs without a lower validation loss."""
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    validate_on_tail: bool = False
    requires_complete_windows: bool = False
    augment: bool = False
    weather_dropout_rate: float = 0.35
    """With `augment`, the fraction of samples that lose their weather forecast."""
    interval_margins: tuple[float, float] = (1, 1)
    """Factors on the calibrated intervals, without and with a weather forecast. Errors in service
    are larger than on the validation set."""


@dataclass(frozen=True)
class Network(ABC):
    """A stateless network definition. A `Predictor` holds the weights and the fitted scaling.

    Inference is `create_inputs`, the graph from `build`, then `decode`. Training replaces `decode`
    with `encode_targets` and `compute_loss`. Only `build` and `compute_loss` may import Keras, and
    the graph must not depend on the pollutant.
    """

    task: ForecastTask
    variables: tuple[str, ...] = V1_VARIABLES
    """The columns of every array passed to this network: pollutants, then weather. The manifest
    records them, so the variable registry can grow without affecting stored models."""
    name: ClassVar[str]
    """The key in `registry.NETWORKS`."""
    training_config: ClassVar[TrainingConfig]
    feature_names: ClassVar[tuple[str, ...]]
    """The inputs that it reads, in the order of its `variables` attention weights, if any."""
    uses_exogenous_inputs: ClassVar[bool] = False
    """Whether it reads the weather forecast and the neighbours."""

    @property
    def target_column(self) -> int:
        return self.variables.index(self.task.pollutant)

    def get_graph_key(self) -> Self:
        """Return an instance with the same graph. Networks with equal keys are compiled once."""
        return replace(self, task=replace(self.task, pollutant=POLLUTANTS[0]))

    def get_time_spans(self) -> tuple[int, ...]:
        """Return the edges of the `time` attention weights' spans, in hours before the origin."""
        return SPAN_EDGES_HOURS

    def fit_scaling(self, times: IntArray, values: FloatArray, is_located: bool = False) -> Arrays:
        """Fit arrays to store with the model, from training `values` (readings, variables).

        `is_located` is whether any training station has coordinates.
        """
        return {}

    @abstractmethod
    def build(self) -> Any:
        """Return a Keras model that maps a dict of inputs to a dict of outputs.

        `raw` is required. Attention weights of shape (samples, weights) are optional: `variables`,
        `time` and `region`. Name each layer that has weights: the name is its key in `arrays.npz`.
        """

    @abstractmethod
    def create_inputs(self, batch: InputBatch, scaling: Arrays) -> Arrays:
        """Return the graph's inputs, without modifying `batch`.

        Additional entries are passed only to `encode_targets` and `decode`.
        """

    @abstractmethod
    def encode_targets(self, observed: FloatArray, inputs: Arrays, scaling: Arrays) -> FloatArray:
        """Convert `observed` (samples, leads) from µg/m³ to the scale of `raw`, keeping NaN."""

    @abstractmethod
    def compute_loss(self, targets: Tensor, raw: Tensor) -> Tensor:
        """Return the loss of each sample. NaN targets must contribute nothing."""

    @abstractmethod
    def decode(self, raw: FloatArray, inputs: Arrays, scaling: Arrays) -> FloatArray:
        """Return uncalibrated forecasts in µg/m³, of shape (samples, leads, 1 or quantiles)."""
