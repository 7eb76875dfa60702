"""Scores the demo's forecasts against the replayed readings."""

from typing import NamedTuple

import numpy as np

from smogcast.application.offline import find_in_sample_origins
from smogcast.domain import scores
from smogcast.domain.arrays import FloatArray
from smogcast.domain.events import Forecast
from smogcast.domain.quantiles import MEDIAN_INDEX, QUANTILE_NAMES
from smogcast.forecasting.data.history import History
from smogcast.model_store.manifest import Manifest


class DemoScores(NamedTuple):
    forecast_count: int
    in_sample_count: int
    mae_by_method: dict[str, tuple[FloatArray, float]]
    """In µg/m³: for each lead, and over all leads. NaN without observations."""
    coverage_80: float


class Scoreboard:
    """Scores forecasts against the readings that followed."""

    def __init__(self, history: History, manifest: Manifest) -> None:
        self.history, self._manifest = history, manifest
        self.model_names: dict[str, None] = {}
        self.used_simulated_weather = False
        self._readings = {
            station: (history.times[indices], history.rows[indices])
            for station, indices in history.group_by_station().items()
        }
        self._entries: list[tuple[str, int, int, FloatArray]] = []

    def add(self, forecast: Forecast) -> float | None:
        """Return the value at the forecast's origin, or None if it is not from the history."""
        origin = int(forecast.origin.timestamp())
        times, rows = self._readings.get(forecast.station, (np.empty(0), np.empty(0)))
        if (index := times.searchsorted(origin)) == len(times) or times[index] != origin:
            return None
        quantiles = np.array([getattr(forecast.quantiles, name) for name in QUANTILE_NAMES], "f4")
        self._entries.append((forecast.station, origin, rows[index], quantiles.T))
        self.model_names[forecast.model] = None
        self.used_simulated_weather |= forecast.inputs.weather_simulated
        return float(self.history.target[rows[index]])

    def compute_scores(self) -> DemoScores | None:
        """Return None if no forecast was added."""
        if not self._entries:
            return None
        stations, origins, rows, quantiles = map(np.array, zip(*self._entries, strict=True))
        observed = self.history.get_future_targets(rows, quantiles.shape[1])
        medians = {
            "smogcast": quantiles[..., MEDIAN_INDEX],
            "persistence": np.broadcast_to(self.history.target[rows, None], observed.shape),
        }
        errors = {}
        for name, median in medians.items():
            overall = scores.compute_point_scores(median, observed)["mae"]
            errors[name] = scores.compute_mae_by_lead(median, observed), overall
        in_sample = find_in_sample_origins(self._manifest, stations, origins)
        coverage = scores.compute_quantile_scores(quantiles, observed)["coverage_80"]
        return DemoScores(len(rows), len(in_sample), errors, coverage)
