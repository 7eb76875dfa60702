"""Merges a header of several rows, with stations, variables and units, into one row."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Final, NamedTuple

from smogcast.domain.units import parse_unit
from smogcast.producers.reader.column_mapping import ColumnMapping
from smogcast.producers.reader.raw_table import Row

STATION_SEPARATOR: Final = " | "
"""A merged heading is `STATION | VARIABLE (UNIT)`."""
_MAX_ROWS_ABOVE: Final = 3


class MergedHeader(NamedTuple):
    names: Row
    body_start: int
    """The number of header rows below the one that names the time column."""


def merge_header_rows(
    mapping: ColumnMapping, title_rows: Sequence[Row], next_rows: Sequence[Row]
) -> MergedHeader | None:
    """Merge the header of `mapping`, which names the time column, with the rows around it.

    Returns None unless one of those rows names variables.
    """
    header, aliases, time_column = (
        [name.strip() for name in mapping.header],
        mapping.aliases,
        mapping.time_columns[0],
    )
    width, above = len(header), title_rows[-_MAX_ROWS_ABOVE:]
    below = list(
        takewhile(lambda row: not re.search(r"\d", "".join(row[time_column:][:1])), next_rows)
    )
    rows = [[cell.strip() for cell in row[:width]] for row in (*above, header, *below)]
    rows, header_index = [row + [""] * (width - len(row)) for row in rows], len(above)
    columns = [column for column in range(width) if column not in mapping.time_columns]
    matches = [{i: m for i in columns if (m := aliases.match_name(row[i]))} for row in rows]
    variable_index = max(range(len(rows)), key=lambda i: (len(matches[i]), -abs(i - header_index)))
    if not (variables := matches[variable_index]):
        return None
    unit_row = next((row for row in rows if any(parse_unit(row[i]) for i in variables)), None)
    is_title = variable_index < header_index and not unit_row
    if is_title and any(header[i] for i in variables):  # As in `Pollutant,PM2.5` above a table.
        return None

    first, stations = min(variables), [""] * width
    label_rows = [row for row in rows[:variable_index] if row[first] and row is not unit_row]
    if label_rows:  # A merged cell names a station only above its first variable.
        for i in range(first, width):
            stations[i] = label_rows[-1][i] or stations[i - 1]
    is_repeated = len({rows[variable_index][i] for i in variables}) < len(variables)
    is_one_station = label_rows[-1:] == [header] and len({stations[i] for i in variables}) == 1
    has_stations = is_repeated or is_one_station or mapping.format.column_kind == "stations"

    names = [
        name if i < first or i in mapping.time_columns else rows[variable_index][i] or name
        for i, name in enumerate(header)
    ]
    for i, match in variables.items():
        unit = f" ({unit_row[i]})" if unit_row and unit_row[i] and not match.unit else ""
        prefix = stations[i] + STATION_SEPARATOR if has_stations and stations[i] else ""
        names[i] = prefix + rows[variable_index][i] + re.sub(r"\([(\[](.*)[)\]]\)", r"(\1)", unit)
    return MergedHeader(names, len(below))
