"""Parses dates and times of day as written, before a time zone is applied."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.producers.reader.column_names import normalize_name
from smogcast.producers.reader.formats import FileFormat
from smogcast.producers.reader.raw_table import RawTable

Seconds = NDArray[np.float64]
"""NaN marks a missing element."""

INVALID_TIME: Final = "is not a date and time such as 2017-01-31T08:00+08:00 or 31/01/2017 8:00 AM"
_MONTHS: Final = "jan feb mar apr may jun jul aug sep oct nov dec"
_MONTH_NUMBERS: Final = {name: number for number, name in enumerate(_MONTHS.split(), 1)}
_MONTH: Final = f"(?:{_MONTHS.replace(' ', '|')})[a-z]*"
_DATETIME: Final = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?(?P<date>"
    r"\d{4}[-/.年] ?\d\d?[-/.月] ?\d\d?日?|\d\d?[-/.] ?\d\d?[-/.] ?(?:\d{4}|\d\d)"
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?|\d\d?(?:st|nd|rd|th)?[-/. ]*{_MONTH}[-/., ]*(?:\d{{4}}|\d\d)"
    rf"|{_MONTH}[-. ]+\d\d?(?:st|nd|rd|th)?[-, ]+\d{{4}}|\d{{8}}|)(?P<time>(?s).*)$"
)
# Six digits are a date only in the first time column; in a later one they are a time of day.
_DATETIME_OR_SHORT_DATE: Final = _DATETIME.replace(r"|\d{8}|", r"|\d{8}|\d{6}\b|")
_HEADING_DATE_ORDERS: Final = {"yymmdd": "ymd", "ddmmyy": "dmy", "mmddyy": "mdy"}
_TIME_OF_DAY: Final = re.compile(
    r"(?:[t\s,_@:-]|at)*(\d\d?)(?:\.0|[:.h]?([0-5]\d)(?:[:.]?([0-5]\d(?:[.,]\d+)?))?)?\s?h?"
    r"(?:([ap])\.?m\.?)?\s?(z|utc|gmt)?(?:([+-])(\d\d?):?([0-5]\d)?)?"
)
_COMPACT_DATETIME: Final = r"^(19|20)\d\d[01]\d[0-3]\d(\d\d){0,3}$"
_UNORDERED_DATE: Final = r"\d\d?\D ?\d|\d{6}$|\d{4}(19|20)\d\d$"
_EXCEL_DAYS_TO_1970: Final = 25_569


class Datetimes(NamedTuple):
    dates: Seconds
    """Local midnight, in seconds since 1970."""
    times_of_day: Seconds
    """Seconds since midnight. Infinite for text that is not a time of day."""
    utc_offsets: Seconds

    @classmethod
    def from_local_times(cls, local_times: Seconds, utc_offsets: Seconds) -> Datetimes:
        times_of_day = local_times.round() % DAY
        return cls(local_times.round() - times_of_day, times_of_day, utc_offsets)

    def filter_rows(self, mask: BoolArray) -> Datetimes:
        return self if mask.all() else Datetimes(*(array[mask] for array in self))

    def to_local_times(self, table: RawTable, columns: list[int]) -> Seconds:
        """Return local seconds since 1970. Raises InputFileError if no row has a time of day."""
        has_date, times_of_day = np.isfinite(self.dates), self.times_of_day
        if np.isnan(times_of_day[has_date]).all():
            table.reject_rows(has_date, columns, "has no time of day; hourly data is required")
        # Excel omits the time of day at midnight.
        return np.where(np.isinf(times_of_day), np.nan, self.dates + np.fmax(times_of_day, 0))


def parse_datetimes(table: RawTable, columns: Sequence[int], file_format: FileFormat) -> Datetimes:
    """Parse `columns`: (datetime), (date, time[, minute]) or (year, month, day, time[, minute])."""
    if len(columns) > 3:
        year_month_day = (table.map_cells(column, _parse_field, float) for column in columns[:3])
        dates = _compute_midnights(*year_month_day)
        first, time_columns = Datetimes(dates, dates * np.nan, dates * np.nan), columns[3:]
    else:
        first, time_columns = _parse_column(table, columns[0], file_format), columns[1:]
    if not time_columns or (np.isfinite(first.times_of_day) & (first.times_of_day > 0)).any():
        return first
    second = _parse_column(table, time_columns[0], file_format, is_first=False)
    if np.isfinite(second.dates).any():
        return second
    minutes = table.map_cells(time_columns[1], _parse_field, float) if time_columns[1:] else 0
    times_of_day = np.nan_to_num(second.times_of_day + 60 * minutes, nan=np.inf, posinf=np.inf)
    return Datetimes(first.dates, times_of_day, second.utc_offsets)


def _parse_field(text: str) -> float:
    """Parse an integer or a month name. Anything else is NaN."""
    if re.fullmatch(r"\d{1,4}(\.0)?", text):
        return float(text)
    return _MONTH_NUMBERS.get(text[:3].lower(), np.nan)


def _compute_midnights(years: Seconds, months: Seconds, days: Seconds) -> Seconds:
    is_valid = (years >= 1000) & (months >= 1) & (months <= 12) & (days >= 1)
    epoch_months = np.where(is_valid, (years - 1970) * 12 + months - 1, 0).astype(np.int64)
    month_range = np.arange(epoch_months.min(initial=0), epoch_months.max(initial=0) + 2)
    first_days = month_range.astype("M8[M]").astype("M8[D]").astype(int)
    indices = epoch_months - month_range[0]
    epoch_days = first_days[indices] + days - 1
    return np.where(is_valid & (epoch_days < first_days[indices + 1]), epoch_days * DAY, np.nan)


def _parse_column(
    table: RawTable, column: int, file_format: FileFormat, *, is_first: bool = True
) -> Datetimes:
    cells = table.cells.column(column)
    if pa.types.is_timestamp(cells.type):
        utc, local = (
            (array.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")
            for array in (cells, pc.local_timestamp(cells) if cells.type.tz != "UTC" else cells)
        )
        offsets = (local - utc).round() + (0.0 if cells.type.tz else np.nan)
        return Datetimes.from_local_times(local, offsets)

    codes, texts = table.factorize_column(column)
    texts, heading = pc.utf8_trim(texts, "'\"=’"), normalize_name(table.column_names[column])
    texts = pc.replace_substring_regex(texts, r"^(\d+)\.0$", r"\1")  # pandas' integers with gaps.
    heading_order = next((o for key, o in _HEADING_DATE_ORDERS.items() if key in heading), None)
    order = file_format.date_order or heading_order
    if is_first and heading_order and "yyyy" not in heading:  # Spreadsheets drop leading zeros.
        texts = _pad_integers(texts, 6)
    elif not is_first and ("hhmm" in heading or _has_compact_times(texts)):
        texts = _pad_integers(texts, 4)
    is_epoch_based = pc.and_not(
        pc.match_substring_regex(texts, r"^(\d{5}([.,]\d+)?|\d{9,13}(\.\d+)?|\d{16}|\d{19})$"),
        pc.match_substring_regex(texts, _COMPACT_DATETIME),
    )
    has_digit = pc.match_substring_regex(texts, r"\d")
    if (
        is_first
        and 2 * pc.sum(is_epoch_based, min_count=0).as_py() > pc.sum(has_digit, min_count=0).as_py()
    ):
        # By magnitude: Excel's serial days (local), or Unix time in s, ms, µs or ns.
        numerals = pc.if_else(pc.match_substring_regex(texts, r"^\d+([.,]\d+)?$"), texts, None)
        numbers = np.array(pc.replace_substring(numerals, ",", ".").cast(pa.float64()))[codes]
        unix_times = numbers / 1000.0 ** np.digitize(numbers, [1e11, 1e14, 1e17])
        times = np.where(numbers < 1e5, (numbers - _EXCEL_DAYS_TO_1970) * DAY, unix_times)
        return Datetimes.from_local_times(times, np.where(numbers < 1e5, np.nan, 0.0))

    groups = pc.extract_regex(
        pc.utf8_lower(texts), _DATETIME_OR_SHORT_DATE if is_first else _DATETIME
    )
    dates, times = (groups.field(name).dictionary_encode() for name in ("date", "time"))
    date_codes, time_codes = (array.indices.to_numpy()[codes] for array in (dates, times))
    parsed = np.array(list(map(_parse_time_of_day, times.dictionary.to_pylist()))).reshape(-1, 2)
    midnights = _parse_dates(
        table,
        column,
        dates.dictionary.to_pylist(),
        date_codes,
        order,
        file_format.default_date_order,
    )
    return Datetimes(midnights[date_codes], parsed[time_codes, 0], parsed[time_codes, 1])


def _has_compact_times(texts: pa.Array) -> bool:
    """Return whether times such as `100` show that `15` means 00:15."""
    return bool(pc.any(pc.match_substring_regex(texts, r"^[1-9][0-5]\d$")).as_py())


def _pad_integers(texts: pa.Array, width: int) -> pa.Array:
    is_integer = pc.match_substring_regex(texts, r"^\d+$")
    return pc.if_else(is_integer, pc.utf8_lpad(texts, width, "0"), texts)


def _parse_time_of_day(text: str) -> tuple[float, float]:
    """Return the seconds since midnight and the UTC offset, encoded as in `Datetimes`."""
    if not (match := _TIME_OF_DAY.fullmatch(text)):
        return np.inf if text else np.nan, np.nan
    hour, minute, second, meridiem, utc, sign, offset_hours, offset_minutes = match.groups("")
    hours = int(hour) % 12 + 12 * (meridiem == "p") if meridiem and int(hour) <= 12 else int(hour)
    seconds = hours * HOUR + int(minute or 0) * 60 + round(float(second.replace(",", ".") or 0))
    offset = int(f"{sign}1") * (int(offset_hours or 0) * HOUR + int(offset_minutes or 0) * 60)
    is_range = len(offset_hours) == 1 and offset_minutes and not utc  # 8:00-9:00
    if is_range or seconds > DAY or not -12 * HOUR <= offset <= 14 * HOUR:
        return np.inf, np.nan
    return seconds, offset if utc or sign else np.nan


def _split_date(text: str, order: str) -> tuple[float, ...]:
    """Return (year, month, day). A leading four-digit year or a month name overrides `order`."""
    fields = re.findall(rf"\d+|{_MONTH}", text)
    if len(text) == 6 and text.isdigit():
        fields = [text[:2], text[2:4], text[4:]]
    elif text.isdigit():
        is_year_first = re.match(r"(19|20)\d\d(0\d|1[0-2])", text)
        year_first = [text[:4], text[4:6], text[6:]]
        fields = year_first if is_year_first else [text[:2], text[2:4], text[4:]]
    if len(fields) != 3:
        return (np.nan,) * 3
    if len(fields[0]) == 4:
        order = "ymd"
    elif fields[0].isalpha() or fields[1].isalpha():
        order = "mdy" if fields[0].isalpha() else "dmy"
    year, month, day = (_parse_field(fields[order.index(letter)]) for letter in "ymd")
    return year + (0 if year > 99 else 1900 if year > 70 else 2000), month, day


def _parse_dates(
    table: RawTable,
    column: int,
    texts: list[str],
    codes: IntArray,
    declared_order: str | None,
    default: str | None,
) -> Seconds:
    """Return each text's midnight under the one field order that parses the most `texts`."""
    orders = [declared_order or "dmy"]  # Dotted dates are day first.
    has_undotted = any(re.match(_UNORDERED_DATE, text) and "." not in text for text in texts)
    if has_undotted and not declared_order:
        orders = ["dmy", "mdy", "ymd"]
    candidates = {}
    for order in orders:
        fields = np.array([_split_date(text, order) for text in texts]).reshape(-1, 3)
        candidates[order] = _compute_midnights(*fields.T)
    valid = {order: dates[np.isfinite(dates)] for order, dates in candidates.items()}
    count = max(map(len, valid.values()))
    spans = {o: np.ptp(dates) if count else 0 for o, dates in valid.items() if len(dates) == count}
    # If a spreadsheet swapped day and month, the default order puts the dates months apart.
    if default and spans.get(default) == min(spans.values()):
        return candidates[default]
    if spans.get("ymd", 0) > min(spans.values()) + 180 * DAY:
        del spans["ymd"]  # 01/03/24 to 31/03/24 would span thirty years.
    midnights, *alternatives = (candidates[order] for order in spans)
    for alternative in alternatives:
        is_ambiguous = np.nan_to_num(alternative - midnights)[codes] != 0
        options = (f"dates={order}" for order in spans)
        table.reject_rows(is_ambiguous, [column], "may have its day or its month first", *options)
    return midnights
