"""The two kinds of rule: on one pollutant's concentration, and on the whole index."""

import math
from collections.abc import Collection, Sequence
from typing import Any, Final, cast

from smogcast.daemon.alerter.rules import MIN_PEAK_RATIO, Periods, Risk, RuleEvaluator
from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.alerts import Outlook
from smogcast.domain.averaging import Statistic
from smogcast.domain.errors import ConfigurationError
from smogcast.domain.variables import Pollutant
from smogcast.runtime.settings.alerts import AlertSettings, Rule

MIN_HIGHER_BAND_RATIO: Final = 1.15
"""A peak that moves into a worse band must rise by this factor to cause an update."""
PM25_ONLY: Final[tuple[Pollutant, ...]] = ("pm25",)


class PollutantEvaluator(RuleEvaluator):
    """A rule on one pollutant. Its unset threshold and averaging are taken from the index."""

    def __init__(self, name: str, rule: Rule, index: AirQualityIndex, pollutant: Pollutant) -> None:
        super().__init__(name, rule, index)
        self.pollutant = pollutant
        self.threshold = rule.get_concentration_threshold(index, pollutant)
        self._has_bands = pollutant in index.sub_index_pollutants
        index_statistic = index.get_statistic(pollutant) if self._has_bands else "mean"
        is_daily = rule.statistic or not self._has_bands
        self.averaging = rule.averaging or ("daily" if is_daily else index.averaging)
        self.statistic: Statistic | None = None
        """None for hourly averaging."""
        if self.averaging == "daily":
            is_particulate = pollutant in ("pm25", "pm10")
            self.statistic = rule.statistic or ("mean" if is_particulate else index_statistic)
        self._is_rated = self._has_bands and (self.statistic or "max_1h") == index_statistic
        self.needs_one_forecast = (
            rule.scope == "station" and pollutant == "pm25" and self.statistic in (None, "mean")
        )
        """Whether the `Alerter` evaluates the rule. The `AreaAlerter` evaluates all others."""

    def reads_pollutant(self, pollutant: Pollutant) -> bool:
        return pollutant == self.pollutant

    def has_peak_risen(self, published: Risk, risk: Risk) -> bool:
        if risk.peak > published.peak * MIN_PEAK_RATIO:
            return True
        if not (self._has_bands and risk.peak > published.peak * MIN_HIGHER_BAND_RATIO):
            return False
        peaks = risk.peak / MIN_HIGHER_BAND_RATIO, max(published.peak, self.threshold + 1)
        level, published_level = self._index.get_scale(self.pollutant).compute_levels(peaks)
        return bool(level > published_level)

    def _has_peak_fallen(self, published: Risk, risk: Risk) -> bool:
        return risk.peak * MIN_PEAK_RATIO < published.peak

    def _matches_outlook(self, outlook: Outlook) -> bool:
        return (
            outlook.threshold == self.threshold
            and outlook.averaging == self.averaging
            and (outlook.pollutant or "pm25") == self.pollutant
            and (outlook.statistic or "mean") == (self.statistic or "mean")
            and outlook.min_category is None
        )

    def _create_risk(
        self, start: int, end: int, probability: float, periods: Periods, indices: Sequence[int]
    ) -> Risk:
        i = max(indices, key=periods.q50.__getitem__)
        peak = periods.q50[i], periods.q90[i], periods.edges[i]
        return Risk(start, end, probability, *peak, None, self.pollutant, self.statistic)

    def _describe_condition(self, risk: Risk) -> dict[str, Any]:
        band = self._index.get_band(risk.peak, self.pollutant) if self._is_rated else None
        return {
            "threshold": self.threshold,
            "category": band.name if band else None,
            "pollutant": None if self.needs_one_forecast else self.pollutant,
        }


class IndexRuleEvaluator(RuleEvaluator):
    """A rule on a day's overall index. The peak is that of the worst day's dominant pollutant."""

    def __init__(self, name: str, rule: Rule, index: AirQualityIndex) -> None:
        super().__init__(name, rule, index)
        self.level = rule.get_level(index)
        self._levels = {band.name: level for level, band in enumerate(index.bands)}

    def reads_pollutant(self, pollutant: Pollutant) -> bool:
        return pollutant in self._index.pollutants

    def has_peak_risen(self, published: Risk, risk: Risk) -> bool:
        if self._get_level(risk) > max(self._get_level(published), self.level):
            ratio = MIN_HIGHER_BAND_RATIO
            return not _is_comparable(published, risk) or risk.peak > published.peak * ratio
        return _is_comparable(published, risk) and risk.peak > published.peak * MIN_PEAK_RATIO

    def _has_peak_fallen(self, published: Risk, risk: Risk) -> bool:
        if _is_comparable(published, risk):
            return risk.peak * MIN_PEAK_RATIO < published.peak
        return self._get_level(risk) < self._get_level(published) > self.level

    def _get_level(self, risk: Risk) -> int:
        return self._levels.get(risk.category or "", 0)

    def _matches_outlook(self, outlook: Outlook) -> bool:
        category = self._index.bands[self.level].name
        return outlook.index == self._index.name and outlook.min_category == category

    def _create_risk(
        self, start: int, end: int, probability: float, periods: Periods, indices: Sequence[int]
    ) -> Risk:
        rated = ((i, rating) for i in indices if (rating := periods.ratings[i]))
        i, day = max(rated, key=lambda pair: (pair[1].level, pair[1].value, pair[1].chances[::-1]))
        peak = day.concentration, day.high, periods.edges[i], day.category, day.pollutant
        return Risk(start, end, probability, *peak, cast(Statistic, day.averaging))

    def _describe_condition(self, risk: Risk) -> dict[str, Any]:
        thresholds = (
            round(float(scale.band_bounds[self.level - 1]) * scale.unit_size, 2)
            for table, scale in self._index.scales.items()
            if (table.pollutant, table.day) == (risk.pollutant, risk.statistic)
        )
        return {
            "threshold": next(filter(math.isfinite, thresholds), None),
            "category": risk.category,
            "pollutant": risk.pollutant,
            "min_category": self._index.bands[self.level].name,
        }


def _is_comparable(first: Risk, second: Risk) -> bool:
    is_same_statistic = (first.statistic or "mean") == (second.statistic or "mean")
    return first.pollutant == second.pollutant and is_same_statistic


type Evaluator = PollutantEvaluator | IndexRuleEvaluator


def create_evaluators(
    settings: AlertSettings, served: Collection[Pollutant] = PM25_ONLY
) -> dict[str, Evaluator]:
    """Return each rule's evaluator. Raises ConfigurationError if its pollutant is not `served`."""
    index = settings.get_index()
    evaluators: dict[str, Evaluator] = {}
    for name, rule in settings.rules.items():
        if (target := rule.resolve_target(index, served)) == "index":
            evaluators[name] = IndexRuleEvaluator(name, rule, index)
        elif rule.pollutant and target not in served:
            raise ConfigurationError(
                f"rules.{name}: pollutant={target!r} is not in pollutants={list(served)}."
            )
        else:
            evaluators[name] = PollutantEvaluator(name, rule, index, target)
    return evaluators


def split_evaluators(
    settings: AlertSettings, served: Collection[Pollutant]
) -> tuple[dict[str, PollutantEvaluator], dict[str, Evaluator]]:
    """Return the evaluators of the `Alerter`, and those of the `AreaAlerter`."""
    evaluators = create_evaluators(settings, served)
    direct = {
        name: evaluator
        for name, evaluator in evaluators.items()
        if isinstance(evaluator, PollutantEvaluator) and evaluator.needs_one_forecast
    }
    return direct, {name: evaluators[name] for name in evaluators if name not in direct}
