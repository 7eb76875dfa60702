"""The combined forecast of an area, or of one station's pollutants, at one origin."""

from collections import Counter
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from itertools import groupby
from operator import attrgetter

import numpy as np

from smogcast.daemon.alerter.evaluators import Evaluator, IndexRuleEvaluator
from smogcast.daemon.alerter.exceedance import get_day_edges
from smogcast.daemon.alerter.rules import Periods
from smogcast.domain.averaging import STATISTICS, Statistic
from smogcast.domain.day_statistics import stack_forecasts
from smogcast.domain.events import Forecast, list_quantile_values
from smogcast.domain.index_ratings import rate_areas
from smogcast.domain.index_tables import DoubleArray
from smogcast.domain.joint_probability import combine_stations
from smogcast.domain.quantiles import MEDIAN_INDEX, QUANTILE_NAMES, compute_exceedance_probability
from smogcast.domain.ratings import DayRating
from smogcast.domain.sensor_health import HEALTHY
from smogcast.domain.timestamps import HOUR, get_local_days
from smogcast.domain.variables import COLUMNS, Pollutant
from smogcast.runtime.settings.indices import IndexSettings

_Q90_INDEX = QUANTILE_NAMES.index("q90")


class Snapshot:
    """Results are computed on first use. Only forecasts from healthy sensors contribute."""

    def __init__(self, origin: int, forecasts: Sequence[Forecast], settings: IndexSettings) -> None:
        """`forecasts` is sorted by station, is not empty, and has no origin after `origin`."""
        self.origin, self.index, self.method = origin, settings.get_index(), settings.area_method
        self.timezone = Counter(f.daily.timezone for f in forecasts).most_common(1)[0][0]
        day_count = max(len(forecast.daily.dates) for forecast in forecasts)
        self.dates: tuple[date, ...] = get_local_days(origin, self.timezone, day_count)[0]
        self.forecasts = [f for f in forecasts if (f.inputs.health or HEALTHY).state == "ok"]
        self.pollutants = {forecast.pollutant for forecast in self.forecasts}
        weather_count = sum(forecast.inputs.weather_forecast for forecast in self.forecasts)
        self.has_weather = 2 * weather_count > len(self.forecasts)
        self._ratings: dict[date, DayRating] | None = None
        self._results: dict[object, tuple[Periods, list[float]]] = {}
        self._combined: dict[tuple[Pollutant, Statistic | None], DoubleArray] = {}

    @cached_property
    def _day_quantiles(self) -> DoubleArray:
        by_station = groupby(self.forecasts, attrgetter("station"))
        return stack_forecasts([list(forecasts) for _, forecasts in by_station], self.dates)

    @staticmethod
    def rate_all(snapshots: Sequence[Snapshot]) -> None:
        """Compute the `ratings` of `snapshots`, which have the same settings."""
        usable = sorted((item for item in snapshots if item.forecasts), key=_count_days)
        for _, items in groupby(usable, _count_days):
            batch = list(items)
            quantiles, dates = (
                [item._day_quantiles for item in batch],
                [item.dates for item in batch],
            )
            results = rate_areas(batch[0].index, quantiles, dates, batch[0].method)
            for item, ratings in zip(batch, results, strict=True):
                item._ratings = {rating.date: rating for rating in ratings}

    @property
    def ratings(self) -> list[DayRating | None]:
        """One for each of `dates`. None where the index lacks its inputs."""
        if self._ratings is None:
            self.rate_all([self])
        return list(map((self._ratings or {}).get, self.dates))

    def get_quantiles(self, pollutant: Pollutant, statistic: Statistic | None) -> DoubleArray:
        """Return (periods, quantiles) in µg/m³: for `dates` or, without `statistic`, for each lead.

        `pollutant` must be in `pollutants`. A period that no forecast covers is NaN.
        """
        if (key := (pollutant, statistic)) not in self._combined:
            if statistic:
                members = self._day_quantiles[:, :, COLUMNS[pollutant], STATISTICS.index(statistic)]
            else:
                members = self._stack_hours(pollutant)
            combined = combine_stations(members, self.method, is_hourly=statistic is None)
            self._combined[key] = combined.round(2)
        return self._combined[key]

    def evaluate_rule(self, evaluator: Evaluator) -> tuple[Periods, list[float]] | None:
        """Return the periods and their exceedance probabilities, or None without usable input."""
        edges: Sequence[int] = get_day_edges(self.dates, self.timezone)
        if isinstance(evaluator, IndexRuleEvaluator):
            if not any(self.ratings):
                return None
            category_probabilities = [
                day.chances[evaluator.level - 1] if day else 0.0 for day in self.ratings
            ]
            return Periods(edges, (), (), self.ratings), category_probabilities
        if evaluator.pollutant not in self.pollutants:
            return None
        if (
            key := (evaluator.pollutant, evaluator.statistic, evaluator.threshold)
        ) in self._results:
            return self._results[key]
        quantiles = np.nan_to_num(self.get_quantiles(evaluator.pollutant, evaluator.statistic))
        if evaluator.averaging == "hourly":
            edges = range(self.origin, self.origin + (len(quantiles) + 1) * HOUR, HOUR)
        q50, q90 = quantiles[:, MEDIAN_INDEX].tolist(), quantiles[:, _Q90_INDEX].tolist()
        probabilities = compute_exceedance_probability(quantiles, evaluator.threshold)
        return self._results.setdefault(key, (Periods(edges, q50, q90), probabilities.tolist()))

    def _stack_hours(self, pollutant: Pollutant) -> DoubleArray:
        """Return (stations, leads, quantiles), with older forecasts shifted to `origin`."""
        tables = [
            np.array(list_quantile_values(forecast.quantiles)).T[
                round((self.origin - forecast.origin.timestamp()) / HOUR) :
            ]
            for forecast in self.forecasts
            if forecast.pollutant == pollutant
        ]
        stacked = np.full((len(tables), max(map(len, tables)), len(QUANTILE_NAMES)), np.nan)
        for row, table in zip(stacked, tables, strict=True):
            row[: len(table)] = table
        return stacked


def _count_days(snapshot: Snapshot) -> int:
    return len(snapshot.dates)
