"""Scores several methods on the same cases. Backtests and live skill share it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Final, Literal

import numpy as np
import pandas as pd

from smogcast.domain import scores
from smogcast.domain.arrays import BoolArray, FloatArray
from smogcast.domain.quantiles import compute_pinball_loss
from smogcast.forecasting.evaluation.bootstrap import compute_ratio_interval, sum_by_day
from smogcast.forecasting.evaluation.cases import Cases, Forecasts, get_median

MIN_INTERVAL_DAYS: Final = 10
"""With fewer days of origins, a difference has no confidence interval."""
_QUANTILE_SCORES: Final = ("pinball", "coverage_50", "coverage_80", "coverage_90")

Grouping = Literal["lead", "station", "area", "month", "day"]


def _compute_scores(forecast: FloatArray, observed: FloatArray) -> dict[str, Any]:
    result = {"cases": int(np.isfinite(observed).sum())} | dict.fromkeys(_QUANTILE_SCORES, np.nan)
    result |= scores.compute_point_scores(get_median(forecast), observed)
    if forecast.shape[-1] > 1:
        result |= scores.compute_quantile_scores(forecast, observed)
    return {
        name: result[name] for name in ("cases", "mae", "rmse", "r2", "bias", *_QUANTILE_SCORES)
    }


def _judge_interval(lower: float, upper: float) -> str:
    if np.isnan(lower):
        return "undecided: too few days"
    return "better" if upper < 0 else "worse" if lower > 0 else "not distinguishable"


@dataclass(frozen=True)
class Sample:
    """The forecasts of each method, and observations that are NaN where any method has none."""

    forecasts: dict[str, FloatArray]
    observed: FloatArray

    @classmethod
    def from_common_cases(
        cls, forecasts: Mapping[str, FloatArray | None], observed: FloatArray
    ) -> Sample:
        arrays = {name: array for name, array in forecasts.items() if array is not None}
        is_common: BoolArray = np.isfinite(observed)
        for array in arrays.values():
            is_common &= np.isfinite(get_median(array))
        return cls(arrays, np.where(is_common, observed, np.float32(np.nan)))

    @property
    def count(self) -> int:
        return int(np.isfinite(self.observed).sum())

    def select(self, index: Any) -> Sample:
        """Index the origins, or the origins and leads."""
        forecasts = {name: array[index] for name, array in self.forecasts.items()}
        return Sample(forecasts, self.observed[index])

    def iterate_scores(self) -> Iterator[dict[str, Any]]:
        for method, forecast in self.forecasts.items():
            yield {"method": method, **_compute_scores(forecast, self.observed)}

    def compute_losses(self, method: str) -> dict[str, FloatArray]:
        """Return each case's absolute error and, if `method` has q10 to q90, its pinball loss."""
        forecast = self.forecasts[method]
        losses = {"mae": np.abs(get_median(forecast) - self.observed)}
        if forecast.shape[-1] > 1:
            pinball = compute_pinball_loss(forecast, self.observed)
            if np.isfinite(pinball).sum() == self.count:
                losses["pinball"] = pinball
        return losses


@dataclass(frozen=True)
class Verification:
    """The first of `methods` is the reference, against which the others are compared."""

    cases: Cases
    methods: Mapping[str, Forecasts]
    areas: Mapping[str, str] = field(default_factory=dict)
    """The area of each station that has one."""

    @property
    def reference(self) -> str:
        return next(iter(self.methods))

    @cached_property
    def hourly(self) -> Sample:
        forecasts = {name: method.hourly for name, method in self.methods.items()}
        return Sample.from_common_cases(forecasts, self.cases.observed)

    @cached_property
    def tomorrow(self) -> Sample:
        forecasts = {name: method.tomorrow for name, method in self.methods.items()}
        return Sample.from_common_cases(forecasts, self.cases.observed_tomorrow)

    def _list_samples(self) -> list[tuple[str, Sample]]:
        samples = ("hourly", self.hourly), ("tomorrow", self.tomorrow)
        return [(period, sample) for period, sample in samples if sample.count]

    def tabulate_scores(self) -> pd.DataFrame:
        """Return a row for each `period` (`hourly` or `tomorrow`) and `method`."""
        rows = [
            {"period": period, **row}
            for period, sample in self._list_samples()
            for row in sample.iterate_scores()
        ]
        return pd.DataFrame(rows, columns=None if rows else ["period", "method"])

    def tabulate_groups(self, grouping: Grouping) -> pd.DataFrame:
        """Return the scores of each group, period and method. Dates are those of lead 1."""
        samples, cases = self._list_samples(), self.cases
        indices: dict[Any, Any]
        if grouping == "lead":
            samples = [(period, sample) for period, sample in samples if period == "hourly"]
            indices = {lead + 1: np.s_[:, lead] for lead in range(cases.observed.shape[1])}
        else:
            if grouping in ("month", "day"):
                labels = pd.Series(cases.dates.astype(f"M8[{grouping[0].upper()}]").astype(str))
            else:
                labels = pd.Series(cases.stations)
                labels = labels.map(self.areas) if grouping == "area" else labels
            indices = dict(sorted(labels.groupby(labels).indices.items()))
        rows = [
            {grouping: label, "period": period, **row}
            for period, sample in samples
            for label, index in indices.items()
            if (group := sample.select(index)).count
            for row in group.iterate_scores()
        ]
        return pd.DataFrame(rows, columns=None if rows else [grouping, "period", "method"])

    def tabulate_differences(self) -> pd.DataFrame:
        """Return the reference's score minus each other method's, with a 95% interval.

        A negative `difference` means that the reference is better.
        """
        rows, origins = [], self.cases.origins
        for period, sample in self._list_samples():
            if self.reference not in sample.forecasts:
                continue
            counts = sum_by_day(origins, np.isfinite(sample.observed))
            days, own_losses = counts > 0, sample.compute_losses(self.reference)
            for method in list(sample.forecasts)[1:]:
                losses = sample.compute_losses(method)
                for score in (score for score in own_losses if score in losses):
                    sums = sum_by_day(origins, own_losses[score] - losses[score])[days]
                    interval = np.nan, np.nan
                    if len(sums) >= MIN_INTERVAL_DAYS:
                        interval = compute_ratio_interval(sums, counts[days])
                    difference = sums.sum() / counts.sum()
                    verdict = _judge_interval(*interval)
                    rows.append((period, method, score, difference, *interval, len(sums), verdict))
        columns = ["period", "method", "score", "difference", "lower", "upper", "days", "verdict"]
        return pd.DataFrame(rows, columns=columns)

    def compute_fairmode_indicators(self) -> pd.DataFrame:
        """Return the indicator of each station (rows) and method, for daily means of PM2.5."""
        is_scored = np.isfinite(self.tomorrow.observed)
        sample, stations = self.tomorrow.select(is_scored), self.cases.stations[is_scored]
        persistence = self.cases.observed_yesterday[is_scored]
        indicators = {
            method: {
                station: scores.compute_fairmode_indicator(
                    get_median(forecast[rows]), sample.observed[rows], persistence[rows]
                )
                for station, rows in pd.Series(stations).groupby(stations).indices.items()
            }
            for method, forecast in sample.forecasts.items()
        }
        return pd.DataFrame(indicators)
