"""Scores archived or simulated alerts against the observed days of their stations and areas."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from smogcast.daemon.alerter.evaluators import Evaluator, PollutantEvaluator, create_evaluators
from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.alerts import Alert
from smogcast.domain.arrays import FloatArray, IntArray, compute_nanmean, create_nan_array
from smogcast.domain.averaging import Statistic, compute_day_statistic
from smogcast.domain.stations import StationRegistry, group_stations_by_area
from smogcast.domain.timestamps import DAY, to_unix_seconds
from smogcast.domain.variables import COLUMNS, Pollutant
from smogcast.forecasting.data.history import History
from smogcast.forecasting.evaluation.alert_scores import AlertScores, ObservedDays, score_rule
from smogcast.forecasting.evaluation.backtest import select_origins
from smogcast.runtime.settings.alerts import AlertSettings


class Condition(NamedTuple):
    """A day is an exceedance if this statistic is above the threshold, in µg/m³."""

    pollutant: Pollutant
    statistic: Statistic
    threshold: float


def _list_conditions(
    evaluator: Evaluator, index: AirQualityIndex, served: Collection[Pollutant]
) -> list[Condition]:
    if isinstance(evaluator, PollutantEvaluator):
        return [
            Condition(evaluator.pollutant, evaluator.statistic or "max_1h", evaluator.threshold)
        ]
    return [
        Condition(pollutant, index.get_statistic(pollutant), bounds[evaluator.level - 1])
        for pollutant in index.sub_index_pollutants
        if pollutant in served
        and len(bounds := index.get_upper_bounds(pollutant)) >= evaluator.level
    ]


class ScoredRules:
    """The rules that read `pollutant`, when the pollutants `served` are forecast."""

    def __init__(
        self, settings: AlertSettings, pollutant: Pollutant, served: Collection[Pollutant]
    ) -> None:
        self.index, self.pollutant, self.served = settings.get_index(), pollutant, served
        rules = {
            name: rule
            for name, rule in settings.rules.items()
            if rule.resolve_target(self.index, served) in (pollutant, "index")
        }
        self.settings = settings.model_copy(update={"rules": rules})
        self.evaluators = create_evaluators(self.settings, served)
        self.conditions = {
            name: conditions
            for name, evaluator in self.evaluators.items()
            if (conditions := _list_conditions(evaluator, self.index, served))
        }
        """A day is an exceedance of a rule if it meets any of the rule's conditions."""

    def list_thresholds(self, statistic: Statistic) -> list[float]:
        conditions = (item for items in self.conditions.values() for item in items)
        return [item.threshold for item in conditions if item[:2] == (self.pollutant, statistic)]


class AlertScorer:
    """Scores the local days that begin from Unix time `first` to `last`."""

    def __init__(
        self, rules: ScoredRules, stations: StationRegistry, first: int, last: int
    ) -> None:
        self._rules, self._stations, self._period = rules, stations, (first, last)
        self._dates = pd.to_datetime(np.arange(first // DAY - 1, last // DAY + 3), unit="D")
        self._edges_by_timezone: dict[str, IntArray] = {}
        self._values: dict[str, dict[Condition, FloatArray]] = {}

    def _get_edges(self, station: str) -> IntArray:
        if (timezone := self._stations.get_timezone_name(station)) not in self._edges_by_timezone:
            is_dst = np.ones(len(self._dates), bool)
            midnights = self._dates.tz_localize(timezone, is_dst, "shift_forward")
            self._edges_by_timezone[timezone] = to_unix_seconds(midnights.to_series())
        return self._edges_by_timezone[timezone]

    def add_observations(self, history: History, station_ids: Collection[str]) -> None:
        """Record the observed days of `station_ids`. Only the added stations are scored."""
        first, last = self._period
        conditions = {item for items in self._rules.conditions.values() for item in items}

        def get_midnights(station: str) -> IntArray:
            edges = self._get_edges(station)
            return edges[(edges >= first) & (edges <= last) & (station in station_ids)]

        starts, day_count = select_origins(history, get_midnights), len(self._dates) - 1
        for station, rows in pd.Series(starts.stations).groupby(starts.stations).indices.items():
            days = self._get_edges(str(station)).searchsorted(starts.times[rows])
            hours = history.get_spans(starts.rows[rows] + 1, 24)
            values = self._values[str(station)] = {}
            for condition in conditions:
                series, min_hours = (
                    hours[..., COLUMNS[condition.pollutant]],
                    self._rules.index.min_valid_hours,
                )
                values[condition] = create_nan_array(day_count)
                values[condition][days] = compute_day_statistic(
                    series, condition.statistic, min_hours
                )

    def _get_days(self, members: list[str], conditions: list[Condition]) -> ObservedDays:
        values = np.array([[self._values[id_][item] for item in conditions] for id_ in members])
        is_mean = self._rules.settings.area_method == "mean"
        combined = compute_nanmean(values, axis=0) if is_mean else np.fmax.reduce(values)
        thresholds = np.array([item.threshold for item in conditions], np.float32)[:, None]
        flags = np.isfinite(combined), combined > thresholds
        return ObservedDays(self._get_edges(members[0]), *(flag.any(axis=0) for flag in flags))

    def score_alerts(self, alerts: Iterable[Alert], description: str) -> AlertScores | None:
        """Return a row per rule that covers an added station or its area, or None."""
        series = defaultdict[tuple[str, str], list[Alert]](list)
        for alert in sorted(
            alerts, key=lambda alert: (alert.origin, alert.issued_at, alert.sequence)
        ):
            evaluator = self._rules.evaluators.get(alert.rule)
            if evaluator and evaluator.matches_alert(alert):
                series[alert.station, alert.rule].append(alert)
        areas = group_stations_by_area({id_: self._stations.sites[id_] for id_ in self._values})
        rows = []
        for name, conditions in self._rules.conditions.items():
            evaluator = self._rules.evaluators[name]
            is_area = evaluator.rule.scope == "area"
            subjects = [
                (series[subject, name], self._get_days(list(members), conditions))
                for subject, members in (
                    areas if is_area else {x: (x,) for x in self._values}
                ).items()
                if evaluator.covers_subject(subject, is_area=is_area)
            ]
            threshold = conditions[0].threshold if len(conditions) == 1 else np.nan
            if subjects:
                rows.append({"rule": name, "threshold": threshold, **score_rule(subjects)})
        return AlertScores(pd.DataFrame(rows), description) if rows else None
