"""Builds the verification report, from a backtest or from the archive."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np

from smogcast.application.alert_verification import ScoredRules
from smogcast.application.comparison_files import ComparisonSource, read_external_forecasts
from smogcast.domain.arrays import IntArray
from smogcast.domain.averaging import Statistic
from smogcast.domain.errors import ConfigurationError, InsufficientDataError
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import format_timestamp
from smogcast.forecasting.evaluation.alert_scores import AlertScores
from smogcast.forecasting.evaluation.cases import BASELINES, Cases, DayRule, Forecasts, get_median
from smogcast.forecasting.evaluation.external_forecasts import ExternalForecasts
from smogcast.forecasting.evaluation.report import Report
from smogcast.forecasting.evaluation.verification import Verification
from smogcast.forecasting.inference.dataframes import find_rated_statistic

MODEL_METHOD: Final = "smogcast"
MAX_MEAN_RATIO: Final = 5
"""A compared forecast whose mean differs more from the observed one may have another unit."""


@dataclass(frozen=True)
class VerificationOptions:
    """Raises ConfigurationError for an invalid name or threshold."""

    comparisons: Mapping[str, ComparisonSource]
    thresholds: Sequence[float]
    """In µg/m³. By default, those of the alert rules and of the index's bands."""
    statistic: Statistic | None
    """Of tomorrow's hours. By default that of a daily comparison, or else of the index."""

    def __post_init__(self) -> None:
        reserved = MODEL_METHOD, *BASELINES
        for name in self.comparisons:
            if name in reserved or not re.fullmatch(r"[^\W_][\w .+-]{0,39}", name):
                raise ConfigurationError(
                    f"--compare has the name {name[:50]!r}; expected up to 40 letters, digits and "
                    f"`._+-`, and none of {', '.join(reserved)}."
                )
        if invalid := [value for value in self.thresholds if not 0 < value < np.inf]:
            raise ConfigurationError(f"--threshold must be positive, got {invalid[0]}.")


class ModelForecasts(NamedTuple):
    """smogcast's forecasts for `cases`, and what a report says about them."""

    title: str
    cases: Cases
    forecasts: Forecasts
    weather_fraction: float
    caveats: list[str]


class Verifier:
    """Reads the compared files on construction, and raises InputFileError if one is invalid."""

    def __init__(
        self,
        options: VerificationOptions,
        rules: ScoredRules,
        station_ids: list[str],
        stations: StationRegistry,
    ) -> None:
        self._options, self._rules, self._stations = options, rules, stations
        self._index, self._pollutant = rules.index, rules.pollutant
        self._comparisons = [
            read_external_forecasts(name, source, rules.pollutant, station_ids, stations)
            for name, source in options.comparisons.items()
        ]
        statistics = {item.name: item.statistic for item in self._comparisons if item.statistic}
        statistics |= {"--statistic": options.statistic} if options.statistic else {}
        if len(set(statistics.values())) > 1:
            details = ", ".join(f"{name} has {value}" for name, value in statistics.items())
            raise ConfigurationError(
                f"The daily statistics differ: {details}. A daily file holds means, unless it has "
                "a column `statistic`."
            )
        self._statistic = next(iter(statistics.values()), None)

    def list_issue_times(self) -> dict[str, IntArray]:
        """Return each station's sorted times at which any compared forecast was issued."""
        times: dict[str, IntArray] = {}
        for comparison in self._comparisons:
            for station, issue_times in comparison.list_issue_times().items():
                times[station] = np.union1d(times.get(station, issue_times), issue_times)
        return times

    def select_day_rule(self, available: Collection[str]) -> DayRule:
        """Select the statistic among those that the model forecasts. Raises ConfigurationError."""
        if self._statistic and self._statistic not in available:
            raise ConfigurationError(f"The model has no forecast of the daily {self._statistic}.")
        rated = find_rated_statistic(self._index, self._pollutant)
        statistic = self._statistic or (rated if rated and rated in available else "mean")
        return DayRule(statistic, self._index.min_valid_hours)

    def create_report(
        self, model: ModelForecasts, day_rule: DayRule, alerts: AlertScores | None
    ) -> Report:
        """Raises InsufficientDataError if a compared forecast has no case in common."""
        cases, caveats, methods = model.cases, list(model.caveats), {MODEL_METHOD: model.forecasts}
        for comparison in self._comparisons:
            methods[comparison.name] = forecasts = comparison.align_to_cases(cases, day_rule)
            caveats += _check_comparison(comparison, forecasts, cases)
        sites = self._stations.sites
        areas = {station: site.area for station, site in sites.items() if site.area}
        verification = Verification(cases, methods | cases.get_baselines(), areas)
        if not (verification.hourly.count or verification.tomorrow.count):
            caveats.append("No observed hour has a forecast from every method, so none is scored.")
        thresholds = self._options.thresholds or self._list_thresholds(verification, day_rule)
        return Report(
            model.title,
            self._pollutant,
            day_rule.statistic,
            self._index,
            sorted(set(thresholds)),
            verification,
            model.weather_fraction,
            alerts,
            caveats,
        )

    def _list_thresholds(self, verification: Verification, day_rule: DayRule) -> list[float]:
        """Return the thresholds of the alert rules, and the band edges that were crossed."""
        thresholds = self._rules.list_thresholds(day_rule.statistic)
        if day_rule.statistic == find_rated_statistic(self._index, self._pollutant):
            observed = verification.tomorrow.observed
            bounds = self._index.get_upper_bounds(self._pollutant)
            thresholds += [x for x in bounds if (observed > x).any() and (observed <= x).any()]
        return thresholds


def _check_comparison(source: ExternalForecasts, forecasts: Forecasts, cases: Cases) -> list[str]:
    """Return the caveats of one compared forecast."""
    name, array = source.name, forecasts.tomorrow if source.statistic else forecasts.hourly
    assert array is not None
    observed = cases.observed_tomorrow if source.statistic else cases.observed
    is_common = np.isfinite(observed) & np.isfinite(values := get_median(array))
    if not is_common.any():
        kind = "time" if source.issue_times is None else "issue time"
        times = source.times if source.issue_times is None else source.issue_times
        first, last, first_origin, last_origin = (
            format_timestamp(int(limit))
            for x in (times, cases.origins)
            for limit in (x.min(), x.max())
        )
        raise InsufficientDataError(
            f"{name} has no forecast of an observed {'tomorrow' if source.statistic else 'hour'}. "
            f"Its {kind}s run from {first} to {last}, and the origins from {first_origin} to "
            f"{last_origin}."
        )
    caveats = []
    if (fraction := is_common.sum() / np.isfinite(observed).sum()) < 0.95:
        caveats.append(
            f"{name} covers {fraction:.0%} of the cases. No method is scored on the rest."
        )
    if forecasts.tomorrow is None:
        caveats.append(f"{name} has too few of tomorrow's hours, so it is scored only by the hour.")
    if source.issue_times is None:
        caveats.append(
            f"{name} has no column issued_at, so its lead is unknown and may be shorter."
        )
    elif (age_hours := source.compute_mean_age(cases)) >= 1:
        caveats.append(
            f"{name} was issued {age_hours:.0f} h before the origin on average, which favours "
            f"{MODEL_METHOD}. Compare it alone and without --every, to use its own issue times."
        )
    means = values[is_common].mean(), observed[is_common].mean()
    if max(means) > MAX_MEAN_RATIO * min(means):
        caveats.append(
            f"{name} has a mean of {means[0]:.3g} µg/m³, and the observations {means[1]:.3g}. "
            "If it has another unit, add that to its heading, as in `co (mg/m3)`."
        )
    return caveats
