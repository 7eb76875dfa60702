"""Scores a subscriber's alerts against the event "tomorrow's mean PM2.5 is above a threshold"."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from hourly_forecasts import Period

from smogcast.domain.alerts import Alert
from smogcast.domain.timestamps import HOUR, to_unix_seconds

MIN_VALID_HOURS = 18


def compute_daily_means(readings: pd.DataFrame, timezone: str) -> pd.DataFrame:
    """Return each station's (columns) mean of each local day (rows). NaN if it is too sparse."""
    hourly = readings.pivot(index="time", columns="station", values="pm25")
    days = hourly.groupby(_to_local_day(hourly.index - pd.Timedelta(minutes=30), timezone))
    return days.mean().where(days.count() >= MIN_VALID_HOURS).asfreq("D")


def _to_local_day(times: pd.DatetimeIndex, timezone: str) -> pd.DatetimeIndex:
    return times.tz_convert(timezone).tz_localize(None).normalize()


def group_alerts(alerts: Iterable[Alert]) -> dict[str, dict[str, list[Alert]]]:
    """Return the pollution alerts by rule, and then by station or area."""
    groups: dict[str, dict[str, list[Alert]]] = defaultdict(lambda: defaultdict(list))
    for alert in alerts:
        if alert.outlook:
            groups[alert.rule][alert.station].append(alert)
    return groups


class Scorer:
    """A sample is an hour of `period`. It is alerted if an open alert then covers the next day."""

    def __init__(self, period: Period, timezone: str) -> None:
        hours = pd.date_range(*period, freq="h")
        self._origins = to_unix_seconds(hours.to_series())
        self._days = _to_local_day(hours, timezone) + pd.Timedelta(days=1)
        noons = (self._days + pd.Timedelta(hours=12)).tz_localize(timezone)
        self._noons = to_unix_seconds(noons.to_series())

    def count_outcomes(
        self, series: Sequence[Sequence[Alert]], daily_values: pd.Series, threshold: float
    ) -> pd.Series:
        """Count for a subscriber to all of `series`. A real episode is a run of event days."""
        is_alerted = np.zeros(len(self._origins), bool)
        for alerts in series:
            is_alerted |= self._find_alerted(alerts)
        is_exceeded = daily_values.dropna() > threshold
        labels = (is_exceeded & ~is_exceeded.shift(fill_value=False)).cumsum()[is_exceeded]
        episodes = labels.reindex(self._days).to_numpy()
        is_event = ~np.isnan(episodes)
        is_known = daily_values.reindex(self._days).notna().to_numpy()
        return pd.Series(
            {
                "hits": (is_alerted & is_event).sum(),
                "misses": (~is_alerted & is_event).sum(),
                "false alarms": (is_alerted & is_known & ~is_event).sum(),
                "episodes": len(set(episodes[is_event])),
                "detected": len(set(episodes[is_event & is_alerted])),
                "raised": sum(alert.status == "raised" for alerts in series for alert in alerts),
                "messages": sum(map(len, series)),
            }
        )

    def _find_alerted(self, alerts: Sequence[Alert]) -> np.ndarray:
        rows = [(0, 0, 0)] + [
            (
                a.origin.timestamp(),
                a.outlook.start.timestamp(),
                a.outlook.end.timestamp() * a.is_open,
            )
            for a in alerts
        ]
        origins, starts, ends = np.array(rows).T
        latest = np.searchsorted(origins, self._origins, "right") - 1
        return (starts[latest] <= self._noons) & (self._noons + HOUR <= ends[latest])


def add_ratios(counts: pd.DataFrame) -> pd.DataFrame:
    """Add scores to rows from `Scorer.count_outcomes`."""
    hits, misses, false_alarms = (counts[name] for name in ("hits", "misses", "false alarms"))
    return counts.assign(
        POD=hits / (hits + misses),
        FAR=false_alarms / (hits + false_alarms),
        CSI=hits / (hits + misses + false_alarms),
        raised_per_episode=counts["raised"] / counts["episodes"],
        detected_share=counts["detected"] / counts["episodes"],
    )
