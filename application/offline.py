"""Forecasting and training without a server."""

from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
import pandas as pd
import structlog

from smogcast.application.inputs import Inputs, truncate_readings
from smogcast.application.model_selection import SelectedModel, select_model
from smogcast.application.offline_data import load_offline_data
from smogcast.application.reading_selection import select_recent_readings
from smogcast.domain.arrays import IntArray
from smogcast.domain.errors import SmogcastError
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import DAY
from smogcast.domain.variables import Pollutant
from smogcast.forecasting.data.history import History
from smogcast.forecasting.data.training_dataset import TrainingDataset
from smogcast.forecasting.inference.offline import generate_latest_forecasts
from smogcast.forecasting.networks.registry import DEFAULT_NETWORK, create_network, get_network_spec
from smogcast.forecasting.task import ForecastTask
from smogcast.model_store import model_directory
from smogcast.model_store.manifest import Manifest, TrainingSpan
from smogcast.model_store.serialization import serialize_predictor

log = structlog.get_logger()
MAX_FINE_TUNING_DAYS: Final = 730
"""By default, a shorter record fine-tunes the starter and a longer one trains from scratch."""

type ProgressCallback = Callable[[int, int], None]
"""Called with the completed count and the total count."""


def ignore_progress(completed: int, total: int) -> None:
    pass


class LatestForecasts(NamedTuple):
    messages: Iterator[bytes]
    """A JSON `Forecast` for each station."""
    readings: pd.DataFrame
    """The readings of the forecasts' windows."""


def generate_forecasts(
    inputs: Inputs,
    stations: StationRegistry,
    model: SelectedModel,
    end_time: datetime | None = None,
) -> LatestForecasts:
    """Forecast from each station's latest reading up to `end_time`, which may be local."""
    task = model.manifest.task
    data = load_offline_data(inputs, stations, task.pollutant)
    readings = truncate_readings(data.readings, data.resolve_end_time(end_time))
    readings = select_recent_readings(readings, task.pollutant)
    history, predictor = History(readings, task.pollutant), model.load_predictor()
    weather = inputs.load_weather(data.readings, task.horizon)
    messages = generate_latest_forecasts(predictor, history, weather, data.stations)
    return LatestForecasts(messages, readings)


def find_in_sample_origins(manifest: Manifest, stations: np.ndarray, times: IntArray) -> IntArray:
    """Return those of the origin `times` whose hours were in the model's training data."""
    groups = pd.Series(times).groupby(stations)
    return np.concatenate(
        [group[manifest.has_seen(str(station), group.to_numpy())] for station, group in groups]
    )


class TrainingRequest(NamedTuple):
    """A network or task field that is None takes the parent model's value, or the default."""

    network: str | None
    pollutant: Pollutant | None
    window: int | None
    horizon: int | None
    parent: str | None
    """The model to fine-tune, as for `select_model`."""
    end_time: datetime | None
    steps: int | None
    seed: int
    domain_randomization: bool


def _resolve_network(request: TrainingRequest, parent: Manifest | None) -> tuple[str, ForecastTask]:
    name = request.network or (parent.network if parent else DEFAULT_NETWORK)
    if parent and parent.network != name:
        raise SmogcastError(
            f"{request.parent} has the network {parent.network}, not {name}. Omit --network."
        )
    default_window = get_network_spec(name).default_window
    base = parent.task if parent else ForecastTask("pm25", window=default_window)
    pollutant, window = request.pollutant or base.pollutant, request.window or base.window
    task = ForecastTask(pollutant, window, request.horizon or base.horizon)
    if parent and task != base:
        raise SmogcastError(
            f"{request.parent} has pollutant={base.pollutant}, window={base.window} and "
            f"horizon={base.horizon}, which fine-tuning cannot change. Omit --start-from."
        )
    return name, task


def should_fine_tune_starter(request: TrainingRequest, history: History, starter: Manifest) -> bool:
    """Return whether `request` leaves the design open, and `history` is short and mostly new."""
    if request.network or request.parent or request.domain_randomization:
        return False
    if request.window not in (None, starter.window) or request.horizon not in (
        None,
        starter.horizon,
    ):
        return False
    times = history.times[history.measured_indices]
    if not len(times) or np.ptp(times) >= MAX_FINE_TUNING_DAYS * DAY:
        return False
    return bool(starter.find_seen_readings(history).sum() < len(times) / 2)


def train_model(
    inputs: Inputs,
    stations: StationRegistry,
    request: TrainingRequest,
    output_directory: Path,
    on_progress: ProgressCallback = ignore_progress,
) -> str:
    """Train one model on all stations, save it in `output_directory`, and return its name."""
    model_directory.validate_output_directory(output_directory)
    model = select_model(request.parent, request.pollutant) if request.parent else None
    network, task = _resolve_network(request, model.manifest if model else None)
    data = load_offline_data(inputs, stations, task.pollutant)
    readings = truncate_readings(data.readings, data.resolve_end_time(request.end_time))
    history = History(readings, task.pollutant)
    starter = select_model(None, task.pollutant)
    if should_fine_tune_starter(request, history, starter.manifest):
        model, network, task = starter, starter.manifest.network, starter.manifest.task
        log.info("fine-tuning the starter; set --network to train from scratch", network=network)
    parent = model.manifest if model else None
    dataset = TrainingDataset(history, inputs.load_weather(readings), task, data.stations)
    dataset.create_split(validate_on_tail=False)  # Rejects too little data before Keras loads.

    from smogcast.forecasting.training import TrainingOptions, train_network

    options = TrainingOptions(
        request.seed,
        request.steps,
        initial_predictor=model.load_predictor() if model else None,
        seen_mask=parent.find_seen_readings(history) if parent else None,
        domain_randomization=request.domain_randomization,
    )
    predictor = train_network(create_network(network, task), dataset, options, on_progress)
    artifact = serialize_predictor(predictor, TrainingSpan.from_history(history), parent)
    model_directory.save_artifact(artifact, output_directory)
    return artifact.manifest.name
