"""Determines the period that each row represents: its end in UTC and its duration."""

import re
from fnmatch import fnmatchcase
from typing import Final, NamedTuple

import numpy as np

from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.producers import resampling
from smogcast.producers.reader import repairs, timezones
from smogcast.producers.reader.datetime_parsing import Datetimes, parse_datetimes
from smogcast.producers.reader.formats import UNTIL_NEXT, FileFormat
from smogcast.producers.reader.remedies import (
    AmbiguousFormatError,
)

_UNIT_SECONDS: Final = {"s": 1, "m": 60, "h": HOUR, "d": DAY, "w": 7 * DAY, "y": 365 * DAY}
_MAX_HOLD_SECONDS: Final = 6 * HOUR


class Intervals(NamedTuple):
    end_times: IntArray
    durations: IntArray
    """In seconds; 0 if the file states none and the rows are at least an hour apart."""
    hour_offsets: IntArray
    utc_offsets: IntArray
    """As written, or as implied by the time zone."""
    is_ambiguous: BoolArray
    """Whether a DST transition leaves the time undetermined."""
    source_rows: IntArray | None = None
    """Each interval's row, if rows were split or reordered."""


def compute_intervals(
    resolver: timezones.OffsetResolver, datetimes: Datetimes, series_ids: IntArray
) -> Intervals:
    """`datetimes` are those of the mapping's `time_columns`."""
    table, mapping = resolver.table, resolver.mapping
    file_format, columns = mapping.format, mapping.time_columns
    is_held = file_format.interval == UNTIL_NEXT
    if (
        not (duration := _parse_duration(file_format.interval))
        and file_format.interval
        and not is_held
    ):
        problem = f"interval={file_format.interval!r} is not a duration"
        raise AmbiguousFormatError(problem, "interval=15min")
    durations = np.full(len(table), duration)
    if mapping.start_columns and mapping.end_columns:
        # DST transitions occur at the end of an hour, so the start time is less ambiguous.
        ends = datetimes.to_local_times(table, columns) - np.nan_to_num(datetimes.utc_offsets)
        columns = mapping.start_columns
        datetimes = parse_datetimes(table, columns, file_format)
        starts = datetimes.to_local_times(table, columns) - np.nan_to_num(datetimes.utc_offsets)
        spans = ends - starts
        spans[spans == HOUR - DAY] = HOUR  # One date for 23:00 to 00:00.
        table.reject_rows(spans < 0, [*columns, *mapping.end_columns], "ends before it starts")
        durations = (np.ceil(np.nan_to_num(spans) / 60) * 60).astype(np.int64)  # Round up 08:59:59.
    elif (column := mapping.duration_column) is not None:
        stated = table.map_cells(column, lambda text: _parse_cell(text, file_format), np.int64)
        durations = np.where(stated > 0, stated, durations)

    offsets, offset_source = resolver.resolve_offsets(columns, datetimes, series_ids)
    label = "start" if is_held or not mapping.end_columns else "end"
    names = " + ".join(table.column_names[column] for column in mapping.time_columns)
    description = f"{file_format.name}, with each period's {label} in {names}, {offset_source}"
    resolver.report.formats[description] += 1
    is_ambiguous = np.isnan(offsets)
    offsets = np.nan_to_num(offsets, nan=offsets[~is_ambiguous].max(initial=-DAY / 2))
    times = (datetimes.to_local_times(table, columns) - offsets).astype(np.int64)
    if "dst_labels" in file_format.repairs:
        times = repairs.repair_dst_labels(times, series_ids, resolver.report)
    utc_offsets = offsets.astype(np.int64)
    if resolver.timezone_name and not offsets.any():  # The file is in UTC, but the station is not.
        zone = timezones.parse_timezone(resolver.timezone_name)
        zone_offset, _ = timezones.compute_offset_candidates(zone, times[:1].astype(np.float64))
        offsets = np.full(len(times), np.nan_to_num(zone_offset))
    hour_offsets = -offsets.astype(np.int64) % HOUR
    table.reject_rows(hour_offsets % (HOUR // 4) != 0, columns, "has no quarter-hour UTC offset")
    if is_held:
        rows, times, durations = _split_held_values(times, series_ids, hour_offsets)
        return Intervals(
            times, durations, hour_offsets[rows], utc_offsets[rows], is_ambiguous[rows], rows
        )
    if mapping.start_columns:
        lengths = durations
        if not durations.all():
            lengths = np.where(durations > 0, durations, _estimate_durations(times, series_ids))
        times, durations = times + lengths, np.where(lengths < HOUR, lengths, durations)
    return Intervals(times, durations, hour_offsets, utc_offsets, is_ambiguous)


def _parse_cell(text: str, file_format: FileFormat) -> int:
    is_long = any(fnmatchcase(text.lower(), p.lower()) for p in file_format.multi_hour_durations)
    return DAY if is_long else _parse_duration(text)


def _parse_duration(text: str) -> int:
    """Return the seconds in `1 Hr`, `24 HOUR`, `day` or `00:30:00`, or 0 for other text."""
    if match := re.fullmatch(r"(\d{1,4}):(\d\d)(?::(\d\d))?", text):
        hours, minutes, seconds = map(int, match.groups("0"))
        return hours * HOUR + minutes * 60 + seconds
    units = r"(s(?:ec|$)|m(?:in|onth|$)|h(?:r|our|$)|d(?:a[iy]|$)|week|year)"
    if match := re.match(rf"(\d{{0,4}})[ -]*{units}", text.lower()):
        unit_seconds = 30 * DAY if match[2] == "month" else _UNIT_SECONDS[match[2][0]]
        return int(match[1] or 1) * unit_seconds
    return 0


def _estimate_durations(starts: IntArray, series_ids: IntArray) -> IntArray:
    """Return the sampling interval of each row's series at that time, at most one hour."""
    durations = np.full(len(starts), HOUR)
    if ((starts - starts[0]) % HOUR).any():
        order = np.argsort(series_ids, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(series_ids[order])) + 1):
            times, indices = np.unique(starts[rows], return_inverse=True)
            durations[rows] = resampling.estimate_intervals(times, is_start=True)[indices]
    return np.where((durations > 0) & (durations < resampling.MIN_HOURLY_STEP), durations, HOUR)


def _split_held_values(
    starts: IntArray, series_ids: IntArray, hour_offsets: IntArray
) -> tuple[IntArray, IntArray, IntArray]:
    """Extend each row to the next of its series, and split it at the hour boundaries.

    Returns the row, the end and the duration of each part.
    """
    order = np.lexsort((starts, series_ids))
    starts, has_next = starts[order], np.diff(series_ids[order], append=-1) == 0
    ends = starts + np.where(has_next, np.diff(starts, append=0).clip(0, _MAX_HOLD_SECONDS), 1)
    first_hours = starts - (starts - hour_offsets[order]) % HOUR
    counts = np.where(ends > starts, -((first_hours - ends) // HOUR), 0)
    indices = np.arange(len(starts)).repeat(counts)
    part_numbers = np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]
    hour_starts = first_hours[indices] + part_numbers * HOUR
    part_ends = np.minimum(ends[indices], hour_starts + HOUR)
    return order[indices], part_ends, part_ends - np.maximum(starts[indices], hour_starts)
