"""The hours of a station's dropped weather runs that later forecasts read as past weather."""

import struct
from collections.abc import Sequence
from typing import Final, Self

import numpy as np

from smogcast.domain.arrays import IntArray, create_nan_array
from smogcast.domain.serialization import MatrixCodec
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import V1_WEATHER_VARIABLES, WEATHER_VARIABLES
from smogcast.domain.weather import PAST_WEATHER_HOURS, WeatherRun
from smogcast.domain.weather_index import (
    NO_WEATHER_ROWS,
    WeatherRows,
    clip_run,
    find_covered_hours,
    round_to_hour,
)

_CODEC: Final = MatrixCodec(WEATHER_VARIABLES, V1_WEATHER_VARIABLES)
_HEADER: Final = struct.Struct("<BI")
"""The format version and the row count. Each row's two int32 times follow, then the values."""


def _find_newest_rows(rows: WeatherRows, keys: IntArray) -> IntArray:
    """Return the index of the newest row for each of `keys`. On a tie, the later row wins."""
    order = np.lexsort((rows.issued_at, keys))
    is_newest = np.ones(len(order), bool)
    is_newest[:-1] = keys[order[:-1]] != keys[order[1:]]
    return order[is_newest]


class PastWeather:
    """About one row for each hour, with its issue time, so that runs may arrive in any order."""

    __slots__ = ("_rows",)

    def __init__(self, rows: WeatherRows = NO_WEATHER_ROWS) -> None:
        self._rows = rows

    def add_runs(self, dropped: Sequence[WeatherRun], retained: Sequence[WeatherRun]) -> None:
        """Merge `dropped`, and delete the rows that no origin served by `retained` can read.

        `retained` is sorted by issue time and not empty.
        """
        # With `retained[0]`, the hours that it covers are not stored twice.
        rows = self._rows.append_runs([*dropped, retained[0]])
        # A row is first read when the next retained run is issued. Rows compete and expire within
        # such a group, so that a run which is dated far ahead cannot erase the current rows.
        issue_times = np.array([run.issued_at for run in retained])
        groups = issue_times.searchsorted(rows.issued_at)
        first_read_times = issue_times.take(groups, mode="clip")
        is_recent = rows.hours > round_to_hour(first_read_times) - PAST_WEATHER_HOURS
        is_readable = is_recent & (rows.issued_at < first_read_times)
        newest = _find_newest_rows(rows, keys=rows.hours * (len(retained) + 1) + groups)
        self._rows = rows.select_rows(newest[is_readable[newest]])

    def combine_runs(self, runs: Sequence[WeatherRun]) -> WeatherRun:
        """Return the past weather of every origin at which the last of `runs` is the newest."""
        issued_at, rows = runs[-1].issued_at, self._rows
        first_hour = round_to_hour(issued_at) - PAST_WEATHER_HOURS + 1
        clipped = [clip_run(run, first_hour) for run in runs]
        ends = [hour + len(values) for hour, values in clipped if len(values)]
        if has_rows := len(rows.hours) > 0:
            is_pending = (rows.hours >= first_hour) & (rows.issued_at <= issued_at)
            ends.append(int(rows.hours[is_pending].max(initial=first_hour)) + 1)
        combined = create_nan_array(
            max(ends, default=first_hour) - first_hour, len(WEATHER_VARIABLES)
        )
        # Rows and runs overwrite each other in issue order, in which an hour's rows are stored.
        for run, (hour, values) in zip(runs, clipped, strict=True):
            if has_rows:
                (due,) = (is_pending & (rows.issued_at <= run.issued_at)).nonzero()
                combined[rows.hours[due] - first_hour] = rows.values.take(due, axis=0)
                is_pending[due] = False
            covered = find_covered_hours(values)
            combined[hour - first_hour :][: len(values)][covered] = values[covered]
        return WeatherRun(issued_at, first_hour * HOUR, combined)

    def to_bytes(self) -> bytes:
        """The result is empty if there are no rows, which deletes the entry."""
        issued_at, hours, values = self._rows
        if not len(hours):
            return b""
        times = np.array([hours, hours * HOUR - issued_at], "<i4").tobytes()
        return _HEADER.pack(_CODEC.format_version, len(hours)) + times + _CODEC.encode(values)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        version, row_count = _HEADER.unpack_from(stored)
        times = np.frombuffer(stored, "<i4", 2 * row_count, _HEADER.size)
        values = _CODEC.decode(version, stored[_HEADER.size + times.nbytes :])
        if len(values) != row_count:
            raise ValueError(f"expected {row_count} rows, got {len(values)}")
        hours, lead_seconds = times.astype(np.int64).reshape(2, row_count)
        return cls(WeatherRows(hours * HOUR - lead_seconds, hours, values))
