"""The alerts of a backtest: the daemon's alerter, run on a forecast from every hour."""

from collections.abc import Iterator
from typing import Final, Literal

import numpy as np

from smogcast.application.alert_verification import AlertScorer, ScoredRules
from smogcast.application.offline import ProgressCallback
from smogcast.daemon.alerter.simulation import simulate_alerts
from smogcast.domain.arrays import IntArray
from smogcast.domain.quality_control import has_enough_history
from smogcast.domain.stations import StationRegistry, group_stations_by_area
from smogcast.domain.variables import LABELS
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History
from smogcast.forecasting.evaluation.alert_scores import AlertScores
from smogcast.forecasting.evaluation.backtest import Origins
from smogcast.forecasting.inference.offline import generate_forecasts
from smogcast.forecasting.inference.predictor import Predictor

SAMPLE_FORECAST_COUNT: Final = 60_000
AlertScope = Literal["sample", "all", "none"]


def _select_hourly_origins(history: History, origins: Origins) -> dict[str, IntArray]:
    """Return each backtested station's readings in the period that the daemon forecasts from."""
    station_ids, first, last = set(origins.stations), origins.times.min(), origins.times.max()
    selected = {}
    for station, readings in history.group_by_station().items():
        times = history.times[readings]
        is_origin = has_enough_history(times) & (times >= first) & (times <= last)
        if station in station_ids and is_origin.any():
            selected[station] = readings[is_origin]
    return selected


def _sample_stations(
    readings: dict[str, IntArray], stations: StationRegistry, rules: ScoredRules
) -> list[str]:
    """Take every nth station or, with a rule for areas, every nth area, in order of name."""
    groups: list[tuple[str, ...]] = []
    if any(rule.scope == "area" for rule in rules.settings.rules.values()):
        groups += group_stations_by_area({id_: stations.sites[id_] for id_ in readings}).values()
    grouped_ids = {station for group in groups for station in group}
    groups += [(station,) for station in readings if station not in grouped_ids]
    step = -(-sum(map(len, readings.values())) // SAMPLE_FORECAST_COUNT)
    return [station for group in groups[::step] for station in group]


def simulate_and_score_alerts(
    predictor: Predictor,
    history: History,
    weather: WeatherArchive,
    stations: StationRegistry,
    origins: Origins,
    rules: ScoredRules,
    scope: AlertScope,
    on_progress: ProgressCallback,
) -> AlertScores | None:
    """Simulate the period of `origins`. Returns None if no rule applies to any of its days."""
    by_station = _select_hourly_origins(history, origins)
    if scope == "none" or not (by_station and rules.conditions):
        return None
    station_ids = [*by_station] if scope == "all" else _sample_stations(by_station, stations, rules)
    readings = np.concatenate([by_station[station] for station in station_ids])
    readings = readings[history.times[readings].argsort(kind="stable")]
    times = history.times[readings].tolist()

    def generate_messages() -> Iterator[bytes]:
        messages = generate_forecasts(predictor, history, weather, stations, readings, times)
        for count, message in enumerate(messages, 1):
            if count % 1000 == 0:
                on_progress(count, len(times))
            if message:
                yield message

    scorer = AlertScorer(rules, stations, times[0], times[-1])
    scorer.add_observations(history, set(station_ids))
    simulated = StationRegistry.from_sites({id_: stations.sites[id_] for id_ in station_ids})
    alerts = simulate_alerts(generate_messages(), rules.settings, simulated, rules.served)
    description = (
        f"Alerts that the rules would have sent, from hourly {LABELS[rules.pollutant]} forecasts"
    )
    if len(station_ids) < len(by_station):
        description += f" at {len(station_ids):,} of {len(by_station):,} stations (see --alerts)"
    return scorer.score_alerts(alerts, description)
