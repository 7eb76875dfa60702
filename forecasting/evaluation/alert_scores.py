"""Scores alert messages against the observed days, as a subscriber experiences them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import numpy as np
import pandas as pd

from smogcast.domain.alerts import Alert
from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.timestamps import HOUR

COUNT_COLUMNS: Final = (
    *("episodes", "episodes_warned", "days", "days_warned", "days_late"),
    *("alerts", "false_alerts", "messages"),
)


class AlertScores(NamedTuple):
    table: pd.DataFrame
    """A row per `rule`, with its `threshold`, `COUNT_COLUMNS` and the median `notice_hours`."""
    description: str
    """Which forecasts the alerts are from."""


class ObservedDays(NamedTuple):
    """Consecutive local days of one station or area."""

    edges: IntArray
    """The days' boundaries in Unix seconds, one more than there are days."""
    is_observed: BoolArray
    is_exceeded: BoolArray


def _get_covered_days(alert: Alert, edges: IntArray) -> range:
    """Return the indices of the days that overlap the period of an open alert."""
    if not (alert.is_open and alert.outlook):
        return range(0)
    start, end = alert.outlook.start.timestamp(), alert.outlook.end.timestamp()
    return range(int(edges[1:].searchsorted(start, "right")), int(edges[:-1].searchsorted(end)))


def _score_subject(alerts: Sequence[Alert], days: ObservedDays) -> tuple[Counter[str], list[float]]:
    """Return the counts, and each episode's notice in hours. `alerts` are in order of origin."""
    origins = [alert.origin.timestamp() for alert in alerts]
    covered = [_get_covered_days(alert, days.edges) for alert in alerts]
    raised_at: dict[str, float] = {}
    named_days: dict[str, set[int]] = {}
    for alert, origin, indices in zip(alerts, origins, covered, strict=True):
        raised_at.setdefault(alert.episode, origin)
        named_days.setdefault(alert.episode, set()).update(indices)
    counts = Counter(messages=len(alerts), alerts=len(raised_at))
    for named in map(list, named_days.values()):
        counts["false_alerts"] += bool(
            days.is_observed[named].any() > days.is_exceeded[named].any()
        )

    notices: dict[int, float] = {}
    for day in np.flatnonzero(days.is_exceeded).tolist():
        counts["days"] += 1
        counts["episodes"] += not (day and days.is_exceeded[day - 1])
        start, end = days.edges[day : day + 2].tolist()
        earlier_count = bisect_right(origins, start)
        if earlier_count and day in covered[earlier_count - 1]:
            counts["days_warned"] += 1
            notice_hours = (start - raised_at[alerts[earlier_count - 1].episode]) / HOUR
            notices.setdefault(counts["episodes"], notice_hours)
        else:
            same_day = covered[earlier_count : bisect_right(origins, end - 1)]
            counts["days_late"] += any(day in indices for indices in same_day)
    counts["episodes_warned"] = len(notices)
    return counts, list(notices.values())


def score_rule(subjects: Iterable[tuple[Sequence[Alert], ObservedDays]]) -> dict[str, float]:
    """Return `COUNT_COLUMNS` and `notice_hours` of one rule, over its stations or areas.

    An episode's notice runs from the raising of the alert to its first day that was warned of.
    """
    totals, notices = Counter[str](), list[float]()
    for alerts, days in subjects:
        counts, subject_notices = _score_subject(alerts, days)
        totals += counts
        notices += subject_notices
    notice_hours = float(np.median(notices)) if notices else np.nan
    return {**{name: totals[name] for name in COUNT_COLUMNS}, "notice_hours": notice_hours}
