"""Guesses the roles of unrecognized columns from their cells. Guesses are only ever advice."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Final, NamedTuple

import numpy as np

from smogcast.domain.variables import POLLUTANTS
from smogcast.producers.reader.column_names import get_default_aliases
from smogcast.producers.reader.import_report import format_truncated_list
from smogcast.producers.reader.raw_table import MAX_HEADER_ROWS, Row
from smogcast.producers.reader.remedies import format_assignment

_LIKELY_PM25: Final = (
    r"(?i)(pm|mp|matter)\W*_?2[\W_p]?5|^pm(?![\W_]?\d|[a-z])|fsp|dust|fine.?part|feinstaub"
)
_NOT_PM25: Final = (
    r"(?i)aqi|index|flag|status|unit|count|nowcast|rolling|(8|24)[ -]?h|(pm|mp)[\W_]?1"
)
_STATION_NAME: Final = r"(?i)station|site|sensor|device|estaci|code|name|id\b"
_DATE: Final = (
    r"""['"]?((\d{1,4}[-/.年] ?\w{1,9}[-/.月] ?\d|\w+,? \w+,? \d{4}).*|\d{6}|\d{8,19}(\.\d+)?)"""
)
_SERIAL_DAY: Final = r"[34]\d{4}(\.\d+)?"
_YEAR: Final = r"(19|20)\d\d"
_CLOCK_TIME: Final = r"""['"]?\d\d?(:\d\d){1,2}['"]?( ?[AaPp][Mm]|Z|[+-][\d:]+)?"""
_NUMBER: Final = r"[-+]?[\d.,]*\d( ?\D{1,3}(/m.)?)?"
_MAX_CANDIDATES: Final = 6
_MAX_COLUMNS: Final = 500
_SAMPLE_ROW_COUNT: Final = 30


class Column(NamedTuple):
    names: Row
    """Its non-empty header cells, from the last header row upwards."""
    cells: Row
    """Its non-empty cells in the first data rows."""

    @property
    def name(self) -> str:
        return self.names[0]

    def matches(self, pattern: str) -> bool:
        """Return whether at least half of the cells match."""
        return 2 * sum(bool(re.fullmatch(pattern, c)) for c in self.cells) >= len(self.cells) > 0


def list_likely_names(names: Iterable[str]) -> list[str]:
    """Return the `names` that probably denote a PM2.5 concentration."""
    return [n for n in names if re.search(_LIKELY_PM25, n) and not re.search(_NOT_PM25, n)]


def profile_columns(rows: list[Row]) -> list[Column]:
    """Split a file's first `rows` into header and data at the first with a date and a number."""
    rows = [row for row in rows if any(row)]
    width = int(np.median([len(row) for row in rows[-20:]] or [0]))
    rows = [row for row in rows if 2 * len(row) > width]
    start = next((index for index, row in enumerate(rows) if index and _is_data_row(row)), 1)
    header_rows, data_rows = rows[:start][-MAX_HEADER_ROWS:], rows[start:][:_SAMPLE_ROW_COUNT]
    indices = range(min(max(map(len, header_rows), default=0), _MAX_COLUMNS))
    columns = (Column(_get_cells(header_rows[::-1], i), _get_cells(data_rows, i)) for i in indices)
    return [column for column in columns if column.names]


def _is_data_row(row: Row) -> bool:
    patterns = _NUMBER, f"{_DATE}|{_YEAR}|{_SERIAL_DAY}"
    return all(any(re.fullmatch(pattern, cell) for cell in row) for pattern in patterns)


def _get_cells(rows: list[Row], column: int) -> Row:
    return [row[column] for row in rows if column < len(row) and row[column]]


def list_time_names(columns: list[Column]) -> list[Row]:
    """Return the candidates for `time=`, each a list of column names."""
    candidates = []
    for index, column in enumerate(columns):
        following = columns[index + 1 : index + 4]
        if column.matches(_YEAR) and len(following) == 3:
            candidates.append([part.name for part in (column, *following)])
        elif column.matches(f"{_DATE}|{_SERIAL_DAY}"):
            if following and _is_time_of_day(following[0], column):
                candidates.append([column.name, following[0].name])
            candidates += [[name] for name in column.names]
    return candidates[:_MAX_CANDIDATES]


def _is_time_of_day(column: Column, dates: Column) -> bool:
    if column.matches(_CLOCK_TIME):
        return True
    is_varying = len(set(column.cells)) > len(set(dates.cells))
    return is_varying and column.matches(r"\d{1,4}") and not re.search(_STATION_NAME, column.name)


def iterate_value_options(columns: list[Column], file_name: str) -> Iterator[tuple[str, str]]:
    """Yield what each candidate reads, and its keys, from the most to the least probable."""
    named = re.search(r"(?i)pm[\W_]?10|no2|so2|(?<![a-z])o3", PurePath(file_name).name)
    pollutant = re.sub(r"[\W_]", "", named[0].lower()) if named else "pm25"
    time_names = next(iter(list_time_names(columns)), [])
    numeric = [
        c
        for c in columns
        if c.matches(_NUMBER) and not c.matches(_DATE) and c.name not in time_names
    ]
    stations = f"columns=stations,measures={pollutant}"
    yield "it", ""
    likely = list_likely_names(name for column in numeric for name in column.names)
    if sum(bool(re.match(r"(?i)pm[ _][a-z]", name)) for name in likely) > 1:
        yield f"each of {format_truncated_list(likely)} as a station", stations
    for name in likely[:_MAX_CANDIDATES]:
        yield f"{name!r} as pm25", format_assignment("variables.pm25", name)
    values = [column for column in numeric if not re.search(_STATION_NAME, column.name)]
    yield from _iterate_long_options(columns, values)
    yield f"its values as {pollutant}", f"measures={pollutant}"
    unknown = [c.name for c in values if not get_default_aliases().match_name(c.name)]
    if len(unknown) > 1 and len(unknown) == len(values):
        yield f"each of {format_truncated_list(unknown)} as a station's {pollutant}", stations
    for name in unknown[:_MAX_CANDIDATES]:
        yield f"{name!r} as {pollutant}", format_assignment(f"variables.{pollutant}", name)


def _iterate_long_options(columns: list[Column], values: list[Column]) -> Iterator[tuple[str, str]]:
    """Yield the candidates for a table in which a column names each row's variable."""
    for column in columns:
        option = format_assignment("variable", column.name)
        matches = map(get_default_aliases().match_name, column.cells)
        if not any(match and match.quantity in POLLUTANTS for match in matches):
            if not (likely := list_likely_names(column.cells)):
                continue
            option += "," + format_assignment("variables.pm25", likely[0])
        purpose = f"the variables in {column.name!r}"
        yield purpose, option
        if values:
            most_varied = max(values, key=lambda value: len(set(value.cells)))
            yield purpose, f"{option},{format_assignment('value', most_varied.name)}"


def guess_station_option(columns: list[Column], unused_names: Row) -> str:
    """Return `station=NAME`, or an empty string if no unused column has ids."""
    unused = [column for column in columns if column.cells and column.name in unused_names]
    named = [column for column in unused if re.search(_STATION_NAME, column.name)]
    candidates = named or [column for column in unused if column.matches(r"[^\W\d].*")]
    return format_assignment("station", candidates[0].name) if candidates else ""
