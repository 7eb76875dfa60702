"""Chooses the first origin of a replay. Times are Unix seconds."""

from collections.abc import Callable, Iterable
from typing import Final

import numpy as np
import pandas as pd
import structlog

from smogcast.domain.arrays import IntArray
from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.quality_control import MIN_RECENT_VALUE_COUNT
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, format_timestamp, to_unix_seconds

MAX_GAP_SECONDS: Final = WINDOW_HOURS * HOUR
type TableSource = Callable[[], Iterable[pd.DataFrame]]
"""Returns tables of readings, each sorted by time and with all the rows of its stations."""


def select_start_time(
    read_tables: TableSource, start: int | None, end: int | None, last_hours: int | None = None
) -> int:
    """Return `start`, or else the first of the `last_hours` up to `end`.

    Without either, the backfill is the first 30 days, or all but the newest hour. Raises
    InsufficientDataError if the period has no readings.
    """

    def read_until_end() -> Iterable[pd.DataFrame]:
        for table in read_tables():
            if len(rows := table if end is None else table[to_unix_seconds(table["time"]) <= end]):
                yield rows

    if not any(to_unix_seconds(rows["time"])[-1] >= (start or 0) for rows in read_until_end()):
        bounds = [to_unix_seconds(table["time"])[[0, -1]] for table in read_tables() if len(table)]
        span = " to ".join(format_timestamp(int(bound(bounds))) for bound in (np.min, np.max))
        raise InsufficientDataError(f"The selected period has no readings. They span {span}.")
    if start is not None:
        return start
    first, last = _find_time_range(read_until_end)
    return last - (last_hours - 1) * HOUR if last_hours else min(first + MAX_GAP_SECONDS, last)


def _list_runs(readings: pd.DataFrame) -> IntArray:
    """Return shape (runs, 3): the length, first time and last time of each station's runs."""
    codes = pd.factorize(readings["station"])[0]
    order = np.argsort(codes, kind="stable")
    times = to_unix_seconds(readings["time"])[order]
    is_run_end = (np.diff(codes[order]) != 0) | (np.diff(times) > MAX_GAP_SECONDS)
    ends = np.append(np.flatnonzero(is_run_end), len(times) - 1)
    lengths = np.diff(ends, prepend=-1)
    return np.column_stack([lengths, times[ends - lengths + 1], times[ends]])


def _find_time_range(read_tables: TableSource) -> tuple[int, int]:
    """Return the first and last time of the readings, without the outliers, which are logged.

    An outlier is over 30 days before or after all runs of readings that suffice for a forecast.
    """
    runs = np.concatenate([*map(_list_runs, read_tables())])
    run_times = runs[runs[:, 0] >= min(MIN_RECENT_VALUE_COUNT, runs[:, 0].max()), 1:]
    lower, upper = run_times.min() - MAX_GAP_SECONDS, run_times.max() + MAX_GAP_SECONDS
    first, last, outlier_count, examples = upper, lower, 0, list[str]()
    for table in read_tables():
        times, stations = to_unix_seconds(table["time"]), table["station"].iloc
        is_outlier = (times < lower) | (times > upper)
        first, last = times[~is_outlier].min(initial=first), times[~is_outlier].max(initial=last)
        outlier_count += int(is_outlier.sum())
        rows = np.flatnonzero(is_outlier)[: 3 - len(examples)].tolist()
        examples += [f"{stations[row]} {format_timestamp(int(times[row]))}" for row in rows]
    if outlier_count:
        event = "excluded outlying readings from the period; check their dates"
        structlog.get_logger().warning(event, count=outlier_count, examples=examples)
    return int(first), int(last)
