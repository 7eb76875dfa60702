"""Turns a column per hour, or per station and variable, into rows."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
import pyarrow as pa

from smogcast.producers.reader.column_names import AliasIndex, normalize_name, split_unit
from smogcast.producers.reader.formats import FileFormat
from smogcast.producers.reader.header_rows import STATION_SEPARATOR
from smogcast.producers.reader.raw_table import RawTable, Row

_HOUR_NAME: Final = "hour of day"
STATION_NAME: Final = "station of heading"
_MERGED_HEADING: Final = rf"(?P<station>.+){re.escape(STATION_SEPARATOR)}(?P<variable>.+)"
_MAX_HEADING_LENGTH: Final = 200


class Unpivot(NamedTuple):
    """Each source row becomes one row per key: the shared cells, the key, and the key's cells."""

    header: Row
    file_format: FileFormat
    """The format that describes the new columns."""
    shared_columns: list[int]
    columns_by_key: dict[str, list[int]]

    def reshape_table(self, table: RawTable) -> RawTable:
        row_count, key_count = len(table), len(self.columns_by_key)
        rows, keys = np.divmod(np.arange(row_count * key_count), key_count)
        arrays = [table.cells.column(column).take(rows) for column in self.shared_columns]
        arrays.append(pa.array(self.columns_by_key, pa.string()).take(keys))
        for columns in zip(*self.columns_by_key.values(), strict=True):
            chunks = [chunk for column in columns for chunk in table.get_texts(column).chunks]
            arrays.append(pa.chunked_array(chunks, pa.string()).take(keys * row_count + rows))
        arrays += [cells.take(rows) for cells in table.cells.columns[len(table.column_names) :]]
        cells = pa.table(arrays, list(map(str, range(len(arrays)))))
        return RawTable(self.header, cells, table.row_numbers[rows], table.title_rows)


def plan_hours(header: Row, file_format: FileFormat) -> list[Unpivot]:
    """Plan for 24 hour columns. By default, 0 to 23 are starts and 1 to 24 are ends."""
    if len(header) < 25 or file_format.column_kind == "stations":
        return []
    hours = _number_columns(header, file_format.hour_pattern)
    if sorted(hours) not in (list(range(24)), list(range(1, 25))):
        return []
    flags = _number_columns(header, file_format.hour_flag_pattern)
    if len(flags) > 1 and flags.keys() != hours.keys():  # Invalid values would pass as valid.
        return []
    if len(flags) < len(hours):
        is_alternating = set(np.diff(sorted(hours.values()))) == {2}
        has_flags = is_alternating and max(hours.values()) + 1 < len(header)
        flags = {hour: column + 1 for hour, column in hours.items()} if has_flags else {}
    names = [_HOUR_NAME, "value"]
    dates = [*file_format.time_columns, "year + month + day"]
    changes: dict[str, object] = {
        "time_columns": [f"{date} + {_HOUR_NAME}" for date in dates],
        "start_columns": [],
        "end_columns": [],
        "value_columns": ["value"],
    }
    if "time_label" not in file_format.model_fields_set:
        changes["time_label"] = "start" if 0 in hours else "end"
    if flags:  # `N` and `0` are invalid only in a column of validity.
        names.append("validity" if header[flags[1]].lower().startswith("v") else "flag")
        changes["flag_columns"] = names[-1:]
    columns = {
        str(hour): [hours[hour], *([flags[hour]] if flags else [])] for hour in sorted(hours)
    }
    shared = sorted({*range(len(header))} - {*hours.values(), *flags.values()})
    new_header = [header[column] for column in shared] + names
    return [Unpivot(new_header, file_format.model_copy(update=changes), shared, columns)]


def plan_stations(header: Row, file_format: FileFormat) -> list[Unpivot]:
    """Plan for headings that name a station, once for each set of variables that stations have."""
    if file_format.column_kind == "stations":
        patterns = [_MERGED_HEADING, *file_format.heading_patterns]
    elif any(STATION_SEPARATOR in name for name in header):
        patterns = [_MERGED_HEADING]
    else:
        return []
    aliases = AliasIndex(file_format.variable_aliases)
    variables_by_station: dict[str, list[tuple[str, int]]] = {}
    ignored = set(map(normalize_name, file_format.ignored_columns))
    for column, name in enumerate(header):
        station, variable = _split_heading(name, patterns, file_format.fixed_variable)
        if station and aliases.match_name(variable) and normalize_name(name) not in ignored:
            variables_by_station.setdefault(station, []).append((variable, column))
    groups: dict[tuple[str, ...], dict[str, list[int]]] = {}
    for station, pairs in variables_by_station.items():
        variables, columns = zip(*pairs, strict=True)
        groups.setdefault(variables, {})[station] = list(columns)
    used = {column for pairs in variables_by_station.values() for _, column in pairs}
    shared = [column for column in range(len(header)) if column not in used]
    changes = {"station_columns": [STATION_NAME], "column_kind": "variables", "fixed_variable": ""}
    new_format = file_format.model_copy(update=changes)
    names = [*(header[column] for column in shared), STATION_NAME]
    return [Unpivot([*names, *key], new_format, shared, group) for key, group in groups.items()]


def _number_columns(header: Row, pattern: str) -> dict[int, int]:
    """Return each matching column by its captured number, or nothing if a number repeats."""
    matches = (re.fullmatch(pattern, name.strip(), re.IGNORECASE) for name in header)
    pairs = [(int(m[1]), i) for i, m in enumerate(matches) if m and (m[1] or "").isdecimal()]
    return dict(pairs) if len(dict(pairs)) == len(pairs) else {}


def _split_heading(heading: str, patterns: Sequence[str], default_variable: str) -> tuple[str, str]:
    """Return the station and the variable with its unit, or empty strings without a match."""
    name, unit = split_unit(heading[:_MAX_HEADING_LENGTH].strip())
    for pattern in patterns:
        if match := re.fullmatch(pattern, name, re.IGNORECASE):
            variable = match.groupdict().get("variable") or default_variable
            return (match["station"] or "").strip(), f"{variable} {unit}".strip()
    return "", ""
