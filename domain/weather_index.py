"""Finds, for any origin, the newest weather run that covers each hour up to that origin."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Final, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS
from smogcast.domain.variables import WEATHER_VARIABLES

if TYPE_CHECKING:
    from smogcast.domain.weather import WeatherRun

MAX_LEAD_HOURS: Final = WINDOW_HOURS
"""An hour further than this from its run's issue time is misdated, and is not past weather."""


def round_to_hour[T: (int, IntArray)](time: T) -> T:
    """Return the nearest hour since the epoch, which aligns runs whose hours end differently."""
    return (time + HOUR // 2) // HOUR


def clip_run(run: WeatherRun, min_hour: int = 0) -> tuple[int, FloatArray]:
    """Return the first hour and the values from `min_hour` on that are within `MAX_LEAD_HOURS`."""
    first_hour, issue_hour = round_to_hour(run.start), round_to_hour(run.issued_at)
    start = max(max(issue_hour - MAX_LEAD_HOURS, min_hour) - first_hour, 0)
    end = max(issue_hour + MAX_LEAD_HOURS + 1 - first_hour, 0)
    return first_hour + start, run.values[start:end]


def find_covered_hours(values: FloatArray) -> IntArray | slice:
    """Return the index of the rows of `values` that have any value."""
    if np.count_nonzero(np.isnan(values[:, 0])):  # A reduction over each row is slower.
        return np.flatnonzero(~np.isnan(values).all(axis=1))
    return slice(None)


class WeatherRows(NamedTuple):
    """Columns with a row for each hour that a run covers, which means has any value for."""

    issued_at: IntArray
    hours: IntArray
    """In hours since the epoch."""
    values: FloatArray

    @classmethod
    def from_run(cls, run: WeatherRun) -> Self:
        first_hour, values = clip_run(run)
        covered = find_covered_hours(values)
        hours = np.arange(first_hour, first_hour + len(values))[covered]
        return cls(np.full(len(hours), run.issued_at), hours, values[covered])

    def append_runs(self, runs: Iterable[WeatherRun]) -> Self:
        """Return these rows, followed by those of `runs` in order."""
        return type(self)(*map(np.concatenate, zip(self, *map(self.from_run, runs), strict=True)))

    def select_rows(self, indices: IntArray) -> Self:
        issued_at, hours, values = self
        return type(self)(issued_at[indices], hours[indices], values.take(indices, axis=0))


NO_WEATHER_ROWS: Final = WeatherRows(
    np.zeros(0, np.int64), np.zeros(0, np.int64), create_nan_array(0, len(WEATHER_VARIABLES))
)


class PastWeatherIndex:
    """All stations' hours on one axis of slots, each with a linked list of rows, newest first.

    Long gaps between runs are shortened, and a row that no origin can read is omitted. Runs that
    start after their issue time therefore leave one row for each hour.
    """

    def __init__(self, runs: Mapping[str, Sequence[WeatherRun]], hour_count: int) -> None:
        """Index the `hour_count` hours up to any origin. `runs` are sorted by issue time."""
        self._hour_count, self._max_gap_hours = hour_count, MAX_LEAD_HOURS + hour_count
        self._run_slots: dict[str, dict[int, int]] = {}
        """The slot of each run's issue hour, by station and issue time."""
        # Row 0 is NaN, precedes every origin and ends every list. The first slots stay empty.
        issue_times, row_slots = [np.array([np.iinfo(np.int64).min])], [np.array([-1])]
        values, first_slot = [create_nan_array(1, len(WEATHER_VARIABLES))], 2 * hour_count
        for station, station_runs in runs.items():
            if unique_runs := {run.issued_at: run for run in station_runs}:
                run_slots, slots, rows = self._assign_slots([*unique_runs.values()], first_slot)
                self._run_slots[station] = dict(zip(unique_runs, run_slots.tolist(), strict=True))
                issue_times.append(rows.issued_at)
                values.append(rows.values)
                row_slots.append(slots)
                first_slot = int(run_slots[-1]) + self._max_gap_hours + hour_count
        self._issued_at, self._values = np.concatenate(issue_times), np.concatenate(values)
        slots = np.concatenate(row_slots)
        indices = np.arange(len(slots), dtype=np.int32)
        self._previous_rows = np.where(np.diff(slots, prepend=-2) == 0, indices - 1, 0)
        newest_rows = np.zeros(first_slot, np.int32)
        np.maximum.at(newest_rows, slots, indices)
        self._windows = sliding_window_view(newest_rows, hour_count)

    def _assign_slots(
        self, runs: Sequence[WeatherRun], first_slot: int
    ) -> tuple[IntArray, IntArray, WeatherRows]:
        """Return the slots of one station's runs, the slots of its readable rows, and the rows."""
        issue_times = np.array([run.issued_at for run in runs], np.int64)
        gaps = np.diff(issue_hours := round_to_hour(issue_times), prepend=issue_hours[0])
        run_slots = first_slot + gaps.clip(max=self._max_gap_hours).cumsum()
        rows = NO_WEATHER_ROWS.append_runs(runs)
        leads = rows.hours - round_to_hour(rows.issued_at)
        slots = run_slots[issue_times.searchsorted(rows.issued_at)] + leads
        order = slots.argsort(kind="stable")
        order = order[leads[order] > -self._hour_count]
        # A newer run that was issued before the hour overrides the row at every later origin.
        is_overridden = np.zeros(len(order), bool)
        is_overridden[:-1] = (np.diff(slots[order]) == 0) & (leads[order[1:]] > 0)
        order = order[~is_overridden]
        return run_slots, slots[order], rows.select_rows(order)

    def get_values(
        self, stations: Sequence[str], origins: IntArray, runs: Sequence[WeatherRun]
    ) -> FloatArray:
        """Return (origins, hours, weather variables). `runs` are the newest at `origins`."""
        run_slots = np.array(
            [
                self._run_slots[station][run.issued_at] if len(run.values) else 0
                for station, run in zip(stations, runs, strict=True)
            ],
            np.int64,
        )
        issue_times = np.array([run.issued_at for run in runs], np.int64)
        ages = (round_to_hour(origins) - round_to_hour(issue_times)).clip(max=self._max_gap_hours)
        rows = self._windows[np.where(run_slots, run_slots + ages - self._hour_count + 1, 0)]
        samples, hours = np.nonzero(self._issued_at.take(rows) > origins[:, None])
        while len(samples):
            rows[samples, hours] = previous_rows = self._previous_rows[rows[samples, hours]]
            is_after_origin = self._issued_at[previous_rows] > origins[samples]
            samples, hours = samples[is_after_origin], hours[is_after_origin]
        return self._values.take(rows, axis=0)
