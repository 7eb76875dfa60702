"""Evaluates an alert rule on a forecast, and decides whether a change justifies an update."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple, Self

from smogcast.domain.air_quality_index import AirQualityIndex, Averaging
from smogcast.domain.alerts import Alert, Outlook
from smogcast.domain.averaging import Statistic
from smogcast.domain.ratings import DayRating
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import Pollutant
from smogcast.runtime.settings.alerts import Rule

# The smallest changes that cause an update. Consecutive forecasts usually differ by less.
MIN_START_SHIFT_SECONDS: Final = 6 * HOUR
MIN_END_SHIFT_SECONDS: Final = 12 * HOUR
MIN_PEAK_RATIO: Final = 1.5
MIN_PROBABILITY_SHIFT: Final = 0.4


class Periods(NamedTuple):
    """A forecast's n hours or days: n + 1 boundaries in Unix seconds, and n values in µg/m³."""

    edges: Sequence[int]
    q50: Sequence[float]
    q90: Sequence[float]
    ratings: Sequence[DayRating | None] = ()
    """For a rule on the whole index, each day's rating."""


class Risk(NamedTuple):
    """The forecast-dependent fields of an `Outlook`, in Unix seconds and cheaper to construct."""

    start: int
    end: int
    probability: float
    peak: float
    peak_q90: float
    peak_start: int
    category: str | None = None
    pollutant: Pollutant | None = None
    statistic: Statistic | None = None

    @classmethod
    def from_outlook(cls, outlook: Outlook) -> Self:
        times = outlook.start, outlook.end, outlook.peak_start
        start, end, peak_start = (int(time.timestamp()) for time in times)
        peak = outlook.peak, outlook.peak_high, peak_start, outlook.category
        return cls(start, end, outlook.probability, *peak, outlook.pollutant, outlook.statistic)


class RuleEvaluator(ABC):
    """The logic that rules on one pollutant share with rules on the whole index."""

    averaging: Averaging = "daily"

    def __init__(self, name: str, rule: Rule, index: AirQualityIndex) -> None:
        self.name, self.rule, self._index = name, rule, index

    def covers_subject(self, subject: str, *, is_area: bool = False) -> bool:
        """Return whether the rule applies to the station id or area name `subject`."""
        names = self.rule.areas or self.rule.stations
        return is_area == (self.rule.scope == "area") and (names is None or subject in names)

    def matches_alert(self, alert: Alert) -> bool:
        """Return False if the rule has changed its meaning since `alert` was published."""
        is_covered = self.covers_subject(alert.station, is_area=alert.area is not None)
        return is_covered and alert.outlook is not None and self._matches_outlook(alert.outlook)

    def compute_risk(
        self,
        origin: int,
        periods: Periods,
        probabilities: Sequence[float],
        min_probability: float,
        published: Risk | None,
    ) -> Risk | None:
        """Summarize the periods within the rule's leads that reach `min_probability`, if any.

        Periods of the `published` risk count at any lead, down to `clear_ratio * min_probability`.
        """
        rule, edges = self.rule, periods.edges
        after, before = origin + (rule.leads[0] - 1) * HOUR, origin + rule.leads[1] * HOUR
        clear_probability = min_probability * rule.clear_ratio
        published_times = range(published.start, published.end) if published else ()
        indices = [
            i
            for i, probability in enumerate(probabilities)
            if (probability >= min_probability and edges[i + 1] > after and edges[i] < before)
            or (probability >= clear_probability and edges[i] in published_times)
        ]
        if not indices:
            return None
        start, end = edges[indices[0]], edges[indices[-1] + 1]
        if published and indices[0] == 0 and published.start <= start <= published.end:
            start = published.start  # The episode is in progress.
        probability = round(max(map(probabilities.__getitem__, indices)), 3)
        return self._create_risk(start, end, probability, periods, indices)

    def requires_update(self, published: Risk, risk: Risk, periods: Periods) -> bool:
        now = periods.edges[0]
        # After the peak, a lower level and probability are expected and are not published.
        is_peak_ahead = published.peak_start >= now
        return (
            abs(risk.start - published.start) >= MIN_START_SHIFT_SECONDS
            or abs(risk.end - published.end) >= MIN_END_SHIFT_SECONDS
            or published.end <= now
            or self.has_peak_risen(published, risk)
            or risk.probability - published.probability >= MIN_PROBABILITY_SHIFT
            or (is_peak_ahead and self._has_peak_fallen(published, risk))
            or (is_peak_ahead and published.probability - risk.probability >= MIN_PROBABILITY_SHIFT)
        )

    def create_outlook(self, risk: Risk) -> Outlook:
        return Outlook(
            averaging=self.averaging,
            probability=risk.probability,
            start=datetime.fromtimestamp(risk.start, UTC),
            end=datetime.fromtimestamp(risk.end, UTC),
            peak=risk.peak,
            peak_high=risk.peak_q90,
            peak_start=datetime.fromtimestamp(risk.peak_start, UTC),
            index=self._index.name,
            statistic=None if risk.statistic == "mean" else risk.statistic,
            **self._describe_condition(risk),
        )

    @abstractmethod
    def has_peak_risen(self, published: Risk, risk: Risk) -> bool:
        """Return whether the peak of `risk` is significantly above the `published` one."""

    @abstractmethod
    def _has_peak_fallen(self, published: Risk, risk: Risk) -> bool: ...

    @abstractmethod
    def _matches_outlook(self, outlook: Outlook) -> bool: ...

    @abstractmethod
    def _create_risk(
        self, start: int, end: int, probability: float, periods: Periods, indices: Sequence[int]
    ) -> Risk:
        """Add the peak of the periods at `indices`."""

    @abstractmethod
    def _describe_condition(self, risk: Risk) -> dict[str, Any]:
        """Return the `threshold`, `category`, `pollutant` and `min_category` of an `Outlook`."""
