"""Another system's forecasts, and their alignment with the origins that are scored."""

from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np
import pandas as pd

from smogcast.domain.arrays import FloatArray, IntArray
from smogcast.domain.averaging import Statistic
from smogcast.domain.timestamps import DAY, HOUR, TIME_KEY_STRIDE, to_unix_seconds
from smogcast.forecasting.evaluation.cases import Cases, DayRule, Forecasts, get_median

MAX_AGE_HOURS: Final = 23
"""An older run is not scored: a daily forecast has been superseded by then."""


@dataclass(frozen=True)
class ExternalForecasts:
    """Arrays with a row for each station, issue time and valid time. Those keys are unique."""

    name: str
    stations: np.ndarray
    issue_times: IntArray | None
    """None if the file has no issue times. Each value then counts at every origin."""
    times: IntArray
    """The end of the hour or, in a daily forecast, the local date as a UTC midnight."""
    values: FloatArray
    """(rows, 7 or 1), as in `Forecasts`."""
    statistic: Statistic | None
    """What the values of a daily forecast are. None for an hourly one."""

    @cached_property
    def _runs(self) -> tuple[pd.DataFrame, IntArray]:
        """The runs' `station`, `issued_at` and `run` index, by issue time; and each row's run."""
        issue_times = np.zeros_like(self.times) if self.issue_times is None else self.issue_times
        keys = pd.DataFrame({"issued_at": issue_times, "station": pd.array(self.stations, "str")})
        groups = keys.groupby(["issued_at", "station"])
        runs = groups.size().index.to_frame(index=False)
        return runs.assign(run=runs.index), groups.ngroup().to_numpy().astype(np.int64)

    def list_issue_times(self) -> dict[str, IntArray]:
        """Return each station's sorted issue times. Empty if the file has none."""
        if self.issue_times is None:
            return {}
        groups = self._runs[0].groupby("station")["issued_at"]
        return {str(station): times.to_numpy() for station, times in groups}

    def _select_runs(self, cases: Cases) -> pd.DataFrame:
        """Return the `run` and `issued_at` of each case, or NaN.

        That is the newest run that was issued before the next origin, so no later reading than
        the origin's was available to it.
        """
        deadlines = {"station": pd.array(cases.stations, "str"), "end": cases.origins + HOUR - 1}
        ordered = pd.DataFrame(deadlines).sort_values("end")
        tolerance = None if self.issue_times is None else (MAX_AGE_HOURS + 1) * HOUR - 1
        runs = pd.merge_asof(
            ordered,
            self._runs[0],
            left_on="end",
            right_on="issued_at",
            by="station",
            tolerance=tolerance,
        )
        return runs.set_axis(ordered.index).sort_index()

    def compute_mean_age(self, cases: Cases) -> float:
        """Return the mean hours from a case's run to its origin. NaN without issue times."""
        ages = (cases.origins - self._select_runs(cases)["issued_at"]).clip(0) / HOUR
        return np.nan if self.issue_times is None else float(ages.mean())

    def _get_values(self, runs: IntArray, times: IntArray) -> FloatArray:
        """Return the values of `runs` (cases,) at `times` (cases, n). Run -1 has only NaN."""
        keys = pd.Index(self._runs[1] * TIME_KEY_STRIDE + self.times)
        rows = keys.get_indexer(pd.Index((runs[:, None] * TIME_KEY_STRIDE + times).ravel()))
        values = np.where(rows[:, None] < 0, np.float32(np.nan), self.values[rows])
        return values.reshape(*times.shape, -1)

    def align_to_cases(self, cases: Cases, day_rule: DayRule) -> Forecasts:
        """Return the forecasts for `cases`.

        Hourly values also give a point forecast of tomorrow, unless they never cover it.
        """
        runs = self._select_runs(cases)["run"].fillna(-1).to_numpy(np.int64)
        if self.statistic:
            dates = to_unix_seconds(pd.Series(cases.dates)) + DAY
            return Forecasts(None, self._get_values(runs, dates[:, None])[:, 0])
        origins, leads = cases.origins[:, None], np.arange(1, cases.observed.shape[1] + 1)
        tomorrow_times = origins + (cases.midnights[:, None] + np.arange(1, 25)) * HOUR
        tomorrow = day_rule.reduce_hours(get_median(self._get_values(runs, tomorrow_times)))
        hourly = self._get_values(runs, origins + leads * HOUR)
        return Forecasts(hourly, tomorrow[:, None] if np.isfinite(tomorrow).any() else None)
