"""Determines each row's UTC offset, including across daylight saving time (DST) transitions."""

import re
from dataclasses import dataclass
from datetime import UTC, timedelta, timezone, tzinfo
from typing import Final
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from smogcast.domain.arrays import IntArray
from smogcast.domain.errors import InputFileError
from smogcast.domain.timestamps import DAY, HOUR, VALID_YEARS, load_timezone
from smogcast.producers.reader.column_mapping import ColumnMapping
from smogcast.producers.reader.datetime_parsing import INVALID_TIME, Datetimes, Seconds
from smogcast.producers.reader.import_report import ImportReport
from smogcast.producers.reader.raw_table import RawTable

_OFFSET: Final = r"([+-])\s*(0?\d|1[0-4])(?::?([0-5]\d))?(?!\d)"
# A word of the heading, or its suffix as in `dateutc`; not the letters in `Dutch` or `mgmt_time`.
_HEADING_ZONE: Final = rf"(?:(?<![a-z])(?:utc|gmt)|(?:utc|gmt)(?![ _.-]?[a-z]))\s*(?:{_OFFSET})?"
# The zones without DST whose offset is not a whole number of hours.
_FRACTIONAL_ZONES: Final = {
    -9.5: "Pacific/Marquesas",
    3.5: "Asia/Tehran",
    4.5: "Asia/Kabul",
    5.5: "Asia/Kolkata",
    5.75: "Asia/Kathmandu",
    6.5: "Asia/Yangon",
    8.75: "Australia/Eucla",
    9.5: "Australia/Darwin",
}
_DST_HINT: Final = "if the clock ignores DST, specify a fixed offset such as --timezone UTC+1"
_MIN_TIME: Final = np.datetime64(str(VALID_YEARS.start), "s").astype(int) + DAY
_MAX_TIME: Final = np.datetime64(str(VALID_YEARS.stop), "s").astype(int) - DAY


def _create_fixed_timezone(sign: str, hours: str, minutes: str | None) -> tzinfo:
    return timezone(int(f"{sign}1") * timedelta(hours=int(hours), minutes=int(minutes or 0)))


def parse_timezone(name: str) -> tzinfo:
    """Parse an IANA name such as `Asia/Kolkata`, or a fixed offset such as `UTC+5:30`."""
    if name.lower() in ("utc", "gmt", "z"):
        return UTC
    match = re.fullmatch(rf"(?:utc|gmt)?{_OFFSET}", name.strip().lower())
    return _create_fixed_timezone(*match.groups()) if match else load_timezone(name)


def get_iana_name(name: str | None) -> str | None:
    """Return the IANA name of a `--timezone`, or None for UTC and offsets that no zone has."""
    zone = parse_timezone(name or "UTC")
    if isinstance(zone, ZoneInfo):
        return zone.key
    return _get_offset_name(int((zone.utcoffset(None) or timedelta()).total_seconds()))


def _get_offset_name(offset_seconds: int) -> str | None:
    hours, remainder = divmod(offset_seconds, HOUR)
    if remainder or not -12 <= hours <= 14:
        return _FRACTIONAL_ZONES.get(offset_seconds / HOUR)
    return f"Etc/GMT{-hours:+}" if hours else None  # Etc/ reverses the sign.


def compute_offset_candidates(zone: tzinfo, local_times: Seconds) -> tuple[Seconds, Seconds]:
    """Return the UTC offsets of each time's first and second occurrence. NaN in a DST gap."""
    if (fixed_offset := zone.utcoffset(None)) is not None:
        return (np.full(len(local_times), fixed_offset.total_seconds()),) * 2
    index = pd.DatetimeIndex(local_times.astype(np.int64).astype("M8[s]"))
    localized = (index.tz_localize(zone, np.full(len(index), dst), "NaT") for dst in (True, False))
    offsets = [(index - times.tz_convert(None)).total_seconds().to_numpy() for times in localized]
    return np.fmax(*offsets), np.fmin(*offsets)


@dataclass(frozen=True)
class OffsetResolver:
    table: RawTable
    mapping: ColumnMapping
    timezone_name: str | None
    """The value of `--timezone`."""
    report: ImportReport

    def resolve_offsets(
        self, columns: list[int], datetimes: Datetimes, series_ids: IntArray
    ) -> tuple[Seconds, str]:
        """Return each row's UTC offset (NaN if DST leaves it undetermined), and their source.

        Only rows with different `series_ids` are expected to share a time.
        """
        table, offsets = self.table, datetimes.utc_offsets
        local_times = datetimes.to_local_times(table, columns)
        table.reject_rows(np.isnan(local_times), columns, INVALID_TIME)
        is_outside = (local_times < _MIN_TIME) | (local_times > _MAX_TIME)
        table.reject_rows(is_outside, columns, f"is outside {VALID_YEARS[0]}-{VALID_YEARS[-1]}")
        if not (is_naive := np.isnan(offsets)).all():
            table.reject_rows(is_naive, columns, "has no UTC offset, though other rows do")
            # A range such as 08:00-09:00 parses as a time with an offset.
            if np.ptp(offsets) and np.mean(offsets == -datetimes.times_of_day - HOUR) > 0.5:
                table.reject_rows(~is_naive, columns, "is a range; keep only the end of each hour")
            if self.timezone_name:
                note = "the times state their UTC offset, so --timezone did not change them"
                self.report.notes[note] += 1
            return offsets, "at its own UTC offset"
        if (zone := self._select_timezone(columns)) is None:
            table.reject_rows(is_naive, columns, "has no UTC offset; specify --timezone")

        first, second = compute_offset_candidates(zone or UTC, local_times)
        self._check_options(zone or UTC, local_times, first)
        if "dst_gap" not in self.mapping.format.repairs and (is_in_gap := np.isnan(first)).any():
            # A calendar-style export may list the nonexistent hour without values.
            gap_rows = table.filter_rows(is_in_gap)
            value_columns = [value.column for value in self.mapping.value_columns]
            has_value = gap_rows.match_cells(value_columns, r"\d").max(axis=0)
            gap_rows.reject_rows(has_value, columns, f"does not exist in {zone}; {_DST_HINT}")
        offsets = self._resolve_repeated_hours(local_times, series_ids, first, second)
        if (is_repeated := first > second).any() and (offsets == first)[is_repeated].all():
            self.report.warn(f"assumed the first of the repeated DST hours in {zone}; {_DST_HINT}")
        return offsets, f"in {zone}"

    def get_zone_names(
        self, datetimes: Datetimes, station_codes: IntArray, times: IntArray, offsets: IntArray
    ) -> dict[int, str]:
        """Return the IANA zone of each station code, unless it is UTC or has no name.

        `offsets` are those at `times`. Where they vary, a station's latest is used.
        """
        is_naive = np.isnan(datetimes.utc_offsets[0])
        zone = self._select_timezone(self.mapping.time_columns) if is_naive else None
        rows = np.argsort(times, kind="stable") if zone is None and np.ptp(offsets) else slice(None)
        latest = np.full(station_codes.max() + 1, -DAY)
        latest[station_codes[rows]] = offsets[rows]
        names = {
            code: zone.key if isinstance(zone, ZoneInfo) else _get_offset_name(offset)
            for code, offset in enumerate(latest.tolist())
            if offset != -DAY
        }
        return {code: name for code, name in names.items() if name}

    def _check_options(self, zone: tzinfo, local_times: Seconds, offsets: Seconds) -> None:
        """Record whether `timezone=` applies, and warn if `zone` overrules `--timezone`."""

        def is_equivalent(name: str) -> bool:
            if (other := parse_timezone(name)) == zone:
                return True
            return np.array_equal(compute_offset_candidates(other, local_times)[0], offsets, True)

        declared = self.mapping.format.timezone
        if is_declared := bool(declared) and is_equivalent(declared):
            self.report.used_keys.add("timezone")
        if self.timezone_name and not is_equivalent(self.timezone_name):
            source = f"the format {self.mapping.format.name}" if is_declared else "the header"
            problem = f"--timezone {self.timezone_name} was not used to read the times"
            problem += f", because {source} specifies {zone}"
            if is_declared:
                self.report.warn(f"{problem}; to use it", f"timezone={self.timezone_name}")
            else:
                self.report.warn(problem)

    def _select_timezone(self, columns: list[int]) -> tzinfo | None:
        """Precedence: the file, the format's `timezone`, `--timezone`, its `usual_timezone`."""
        file_format = self.mapping.format
        for column in columns:
            words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.table.column_names[column]).lower()
            if match := re.search(_HEADING_ZONE, words):
                return _create_fixed_timezone(*match.groups()) if match[1] else UTC
        texts = self.table.get_title_column(file_format.offset_title)
        if offsets := sorted({int(text) for text in texts if re.fullmatch(r"-?\d{1,5}", text)}):
            if len(offsets) > 1:
                raise InputFileError(f"found several UTC offsets {offsets}; download it in GMT")
            return timezone(timedelta(seconds=offsets[0]))
        name = file_format.timezone or self.timezone_name or file_format.default_timezone
        return parse_timezone(name) if name else None

    def _resolve_repeated_hours(
        self, local_times: Seconds, series_ids: IntArray, first: Seconds, second: Seconds
    ) -> Seconds:
        """Choose between the `first` and `second` offsets by the row order of each series.

        In a repeated hour, duplicate rows and all rows of an unsorted series get NaN.
        """
        offsets, is_repeated = first.copy(), first > second
        for transition_time in np.unique(local_times[is_repeated] // HOUR) * HOUR:
            is_nearby = np.abs(local_times - transition_time) <= DAY / 2
            rows = np.flatnonzero(is_nearby)
            # Equal rows in that hour are two readings, unless other rows are duplicated too.
            is_copy = self.table.filter_rows(is_nearby).cells.to_pandas().duplicated().to_numpy()
            if is_copy[~is_repeated[rows]].any():
                offsets[rows[is_copy & is_repeated[rows]]] = np.nan
                rows = rows[~is_copy]
            for _, group in pd.Series(rows).groupby(series_ids[rows]):
                series_rows = group.to_numpy()
                mask = is_repeated[series_rows]
                directions = np.sign(np.diff(local_times[series_rows]))[~(mask[1:] & mask[:-1])]
                repeated_rows = series_rows[mask][:: -1 if directions.sum() < 0 else 1]
                if directions.min(initial=0) < 0 < directions.max(initial=0):
                    offsets[repeated_rows] = np.nan
                    continue
                is_step_back = np.diff(local_times[repeated_rows], prepend=-np.inf) <= 0
                later_rows = repeated_rows[np.cumsum(is_step_back) > 0]
                offsets[later_rows] = second[later_rows]
        return offsets
