"""The backtest: forecasts from past origins, and their verification report."""

from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
import pandas as pd

from smogcast.application.alert_simulation import AlertScope, simulate_and_score_alerts
from smogcast.application.alert_verification import ScoredRules
from smogcast.application.inputs import Inputs
from smogcast.application.model_selection import SelectedModel
from smogcast.application.offline import ProgressCallback, find_in_sample_origins, ignore_progress
from smogcast.application.offline_data import load_offline_data
from smogcast.application.verification import ModelForecasts, VerificationOptions, Verifier
from smogcast.domain.errors import ConfigurationError, InsufficientDataError, SmogcastError
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import HOUR, format_timestamp
from smogcast.forecasting.data.history import History
from smogcast.forecasting.evaluation import backtest
from smogcast.forecasting.evaluation.cases import Cases, Forecasts
from smogcast.forecasting.evaluation.report import Report
from smogcast.forecasting.inference.dataframes import TABLE_SUFFIXES, save_table
from smogcast.model_store.manifest import Manifest
from smogcast.runtime.settings.alerts import AlertSettings

DEFAULT_INTERVAL_HOURS: Final = 23


class BacktestRequest(NamedTuple):
    """Times without a UTC offset are local."""

    model: SelectedModel
    start_time: datetime
    end_time: datetime | None
    interval_hours: int | None
    """None selects the issue times of the compared forecasts, or `DEFAULT_INTERVAL_HOURS`."""
    allow_in_sample: bool
    include_observed: bool
    alert_scope: AlertScope
    options: VerificationOptions


class Backtest(NamedTuple):
    forecasts: pd.DataFrame
    """A row per `station`, `origin` and `time`, with the quantiles and optionally `observed`."""
    report: Report

    def save(self, output_path: str | PathLike[str]) -> Path:
        """Write a .parquet or .csv file, and the report beside it. Returns the report's path."""
        if (output_path := Path(output_path)).suffix not in TABLE_SUFFIXES:
            raise ConfigurationError(f"{output_path} must end in {' or '.join(TABLE_SUFFIXES)}.")
        save_table(self.forecasts, output_path)
        self.report.save_html(report_path := output_path.with_suffix(".html"))
        return report_path


def _select_origins(
    history: History, verifier: Verifier, start: int, end: int | None, interval_hours: int | None
) -> backtest.Origins:
    if interval_hours or not (issue_times := verifier.list_issue_times()):
        interval_hours = interval_hours or DEFAULT_INTERVAL_HOURS
        return backtest.select_rolling_origins(history, start, end, interval_hours)
    last = min(end or np.inf, history.times.max())
    selected = {id_: x[(x >= start) & (x < last + HOUR)] for id_, x in issue_times.items()}
    origins = backtest.select_origins(history, lambda id_: selected.get(id_, np.zeros(0, np.int64)))
    if not len(origins.times):
        times = np.concatenate([*issue_times.values()])
        raise InsufficientDataError(
            f"No compared forecast was issued from {format_timestamp(start)} to "
            f"{format_timestamp(int(last))} at a station with readings. Their issue times run "
            f"from {format_timestamp(int(times.min()))} to {format_timestamp(int(times.max()))}."
        )
    return origins


def _check_in_sample(manifest: Manifest, origins: backtest.Origins, is_allowed: bool) -> list[str]:
    if not len(times := find_in_sample_origins(manifest, origins.stations, origins.times)):
        return []
    caveat = (
        f"{manifest.name} was trained on the hours of {len(times):,} of these forecasts, from "
        f"{format_timestamp(int(times.min()))} to {format_timestamp(int(times.max()))}, so its "
        "scores are optimistic."
    )
    if not is_allowed:
        raise SmogcastError(f"{caveat} Choose a later --from, or add --allow-seen.")
    return [caveat]


def backtest_model(
    inputs: Inputs,
    stations: StationRegistry,
    settings: AlertSettings,
    request: BacktestRequest,
    on_progress: ProgressCallback = ignore_progress,
) -> Backtest:
    """Raises SmogcastError if the model was trained on any origin, unless `allow_in_sample`."""
    manifest, end_time = request.model.manifest, request.end_time
    data = load_offline_data(inputs, stations, manifest.pollutant)
    history, stations = History(data.readings, manifest.pollutant), data.stations
    rules = ScoredRules(settings, manifest.pollutant, [manifest.pollutant])
    verifier = Verifier(request.options, rules, history.stations, stations)
    start, end = data.resolve_time(request.start_time), data.resolve_end_time(end_time)
    origins = _select_origins(history, verifier, start, end, request.interval_hours)
    caveats = _check_in_sample(manifest, origins, request.allow_in_sample)

    weather = inputs.load_weather(data.readings, manifest.horizon)
    predictor, total = request.model.load_predictor(), len(origins.times)
    result = backtest.run_backtest(
        predictor, history, weather, stations, origins, lambda count: on_progress(count, total)
    )
    table = result.to_dataframe()
    if request.include_observed:
        table["observed"] = result.observed.ravel()
    if inputs.simulated_weather and result.had_weather.any():
        caveats.append("These scores use simulated weather forecasts. Real ones may help less.")
        table["weather_simulated"] = True

    day_rule = verifier.select_day_rule(result.tomorrow)
    model = ModelForecasts(
        f"Backtest of {manifest.name}",
        Cases.from_history(history, origins, stations, manifest.horizon, day_rule),
        Forecasts(result.hourly, result.tomorrow[day_rule.statistic]),
        float(result.had_weather.mean()),
        caveats,
    )
    alerts = simulate_and_score_alerts(
        predictor, history, weather, stations, origins, rules, request.alert_scope, on_progress
    )
    return Backtest(table, verifier.create_report(model, day_rule, alerts))
