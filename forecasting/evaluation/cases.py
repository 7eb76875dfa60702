"""The observations and the forecasts of several methods, aligned on the same origins."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Final, NamedTuple, Self

import numpy as np

from smogcast.domain.arrays import BoolArray, FloatArray, IntArray, compute_nanmean
from smogcast.domain.averaging import Statistic, compute_day_statistic
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import WINDOW_HOURS, get_local_days
from smogcast.forecasting.data.history import History
from smogcast.forecasting.evaluation.backtest import Origins

BASELINES: Final = ("persistence", "climatology")
_CHUNK_SIZE: Final = 4096


class DayRule(NamedTuple):
    """How a local day's 24 hours are reduced to the value that is scored."""

    statistic: Statistic
    min_valid_hours: int

    def reduce_hours(self, hours: FloatArray) -> FloatArray:
        """Reduce the last axis. The result is NaN if too many hours are."""
        return compute_day_statistic(hours, self.statistic, self.min_valid_hours)


class Forecasts(NamedTuple):
    """One method's forecasts in µg/m³, NaN where it has none.

    The last axis has the seven quantiles, or only the value of a point forecast.
    """

    hourly: FloatArray | None
    """(origins, leads, 7 or 1), or None for a daily forecast."""
    tomorrow: FloatArray | None
    """(origins, 7 or 1): the next local day."""


def get_median(forecast: FloatArray) -> FloatArray:
    """Return the point forecast of an array of `Forecasts`."""
    return forecast[..., forecast.shape[-1] // 2]


def _compute_climatology(history: History, rows: IntArray, horizon: int) -> FloatArray:
    """Return the window's mean for each lead's hour of the day, of shape (rows, horizon)."""
    cycles = []
    for chunk in np.array_split(rows, len(rows) // _CHUNK_SIZE + 1):
        windows = history.get_future_targets(chunk - WINDOW_HOURS, WINDOW_HOURS)
        cycles.append(compute_nanmean(windows.reshape(-1, WINDOW_HOURS // 24, 24), axis=1))
    return np.concatenate(cycles)[:, np.arange(horizon) % 24]


@dataclass(frozen=True)
class Cases:
    """Each array has a row per station and origin. Concentrations are NaN if not observed."""

    stations: np.ndarray
    origins: IntArray
    dates: np.ndarray
    """The local date of lead 1, which is today, as `datetime64[D]`."""
    midnights: IntArray
    """The start of tomorrow, in hours after the origin."""
    observed: FloatArray
    """(origins, leads)."""
    observed_tomorrow: FloatArray
    observed_yesterday: FloatArray
    last_values: FloatArray
    climatology: FloatArray
    """(origins, leads)."""

    @classmethod
    def from_history(
        cls,
        history: History,
        origins: Origins,
        stations: StationRegistry,
        horizon: int,
        day_rule: DayRule,
    ) -> Self:
        pairs = zip(origins.times.tolist(), origins.stations, strict=True)
        days = [get_local_days(time, stations.get_timezone_name(name), 1) for time, name in pairs]
        midnights = np.array([edges for _, edges in days], np.int64).reshape(-1, 2)
        rows, last_values = origins.rows, history.target[origins.last_rows]
        climatology = _compute_climatology(history, rows, horizon)
        return cls(
            origins.stations,
            origins.times,
            np.array([dates[0] for dates, _ in days], "datetime64[D]"),
            midnights[:, 1],
            history.get_future_targets(rows, horizon),
            day_rule.reduce_hours(history.get_future_targets(rows + midnights[:, 1], 24)),
            day_rule.reduce_hours(history.get_future_targets(rows + midnights[:, 0] - 24, 24)),
            last_values,
            np.where(np.isnan(climatology), last_values[:, None], climatology),
        )

    @classmethod
    def concatenate_parts(cls, parts: Sequence[Self]) -> Self:
        names = (field.name for field in fields(cls))
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    def select(self, mask: BoolArray) -> Self:
        return type(self)(*(getattr(self, field.name)[mask] for field in fields(self)))

    def get_baselines(self) -> dict[str, Forecasts]:
        """Persistence repeats the last value and, for tomorrow, the last complete day."""
        hourly = np.broadcast_to(self.last_values[:, None], self.observed.shape)
        persistence = Forecasts(hourly[..., None], self.observed_yesterday[:, None])
        climatology = Forecasts(self.climatology[..., None], None)
        return dict(zip(BASELINES, (persistence, climatology), strict=True))
