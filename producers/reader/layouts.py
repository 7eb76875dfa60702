"""Recognizes a table's format and layout, and reshapes it to one row per station and time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from smogcast.producers.reader import unpivoting
from smogcast.producers.reader.column_mapping import ColumnMapping
from smogcast.producers.reader.column_names import normalize_base_name, normalize_name
from smogcast.producers.reader.formats import FileFormat
from smogcast.producers.reader.header_rows import merge_header_rows
from smogcast.producers.reader.raw_table import MAX_HEADER_ROWS, MAX_TITLE_ROWS, RawTable, Row


class Layout(NamedTuple):
    mapping: ColumnMapping
    """Of the reshaped table."""
    unpivot: unpivoting.Unpivot | None = None
    body_start: int = 0
    """The number of leading rows that belong to the header."""

    @property
    def has_station_headings(self) -> bool:
        return self.mapping.format.station_columns == [unpivoting.STATION_NAME]

    def get_source_time_column(self) -> int:
        column = self.mapping.time_columns[0]
        return self.unpivot.shared_columns[column] if self.unpivot else column

    def reshape_table(self, table: RawTable) -> RawTable:
        rows = slice(self.body_start, None)
        table = replace(table, cells=table.cells[rows], row_numbers=table.row_numbers[rows])
        if self.unpivot:
            return self.unpivot.reshape_table(table)
        return replace(table, column_names=self.mapping.header)


def find_header_index(rows: list[Row], formats: Sequence[FileFormat]) -> int | None:
    """Return the index of the row that names the time column. A complete row takes precedence."""
    indices, unnamed_index = range(min(len(rows), MAX_TITLE_ROWS)), None
    for index in (index for index in indices if _may_be_header(rows[index])):
        if layouts := _detect_single_row_layouts(rows[index], rows[:index], formats):
            if rows[index][layouts[0].get_source_time_column()]:
                return index
            # Its time column has no name, unless an adjacent header row gives one.
            indices, unnamed_index = indices[max(index - 1, 0) : index + 2], index
            break
    for index in (index for index in indices if _may_be_header(rows[index])):
        next_rows = rows[index + 1 :][:MAX_HEADER_ROWS]
        if _detect_multi_row_layouts(rows[index], rows[:index], next_rows, formats):
            return index
    return unnamed_index


def iterate_sections(
    table: RawTable, formats: Sequence[FileFormat]
) -> Iterator[tuple[RawTable, Layout | None]]:
    """Yield the reshaped parts of `table`. The layout is None for an unrecognized header."""
    if not (layouts := _detect_layouts(table, formats)):
        return
    first, file_format = layouts[0], layouts[0].mapping.format
    is_merged = first.body_start or not (
        first.unpivot or first.mapping.header == table.column_names
    )
    uses_titles = bool(file_format.station_title or file_format.offset_title or is_merged)
    sections = table.split_sections(first.get_source_time_column(), uses_titles=uses_titles)
    for index, section in enumerate(sections):
        if not (layouts := _detect_layouts(section, formats) if index else layouts):
            yield section, None
        for layout in layouts:
            yield layout.reshape_table(section), layout


def _may_be_header(row: Row) -> bool:
    return len(row) > 1 and bool(re.search(r"[^\W\d]", "".join(row)))


def _detect_layouts(table: RawTable, formats: Sequence[FileFormat]) -> list[Layout]:
    header, title_rows = table.column_names, table.title_rows
    layouts = _detect_single_row_layouts(header, title_rows, formats)
    if layouts and layouts[0].mapping.find_duplicate_name() is None:
        return layouts
    next_rows = table.get_first_rows(MAX_HEADER_ROWS)
    return _detect_multi_row_layouts(header, title_rows, next_rows, formats) or layouts


def _detect_single_row_layouts(
    header: Row, title_rows: Sequence[Row], formats: Sequence[FileFormat]
) -> list[Layout]:
    candidates = (_map_header(header, f) for f in _identify_formats(header, title_rows, formats))
    return next(filter(None, candidates), [])


def _detect_multi_row_layouts(
    header: Row, title_rows: Sequence[Row], next_rows: Sequence[Row], formats: Sequence[FileFormat]
) -> list[Layout]:
    for file_format in _identify_formats(header, title_rows, formats):
        mapping = ColumnMapping(header, file_format)
        if not any(header[column] for column in mapping.time_columns):
            continue
        merged = merge_header_rows(mapping, title_rows, next_rows)
        if merged and (layouts := _map_header(merged.names, file_format)):
            return [layout._replace(body_start=merged.body_start) for layout in layouts]
    return []


def _map_header(header: Row, file_format: FileFormat) -> list[Layout]:
    """Return the layouts that together read every value column, or none without a match."""
    plans = unpivoting.plan_hours(header, file_format)
    plans = plans or unpivoting.plan_stations(header, file_format)
    layouts = [Layout(ColumnMapping(plan.header, plan.file_format), plan) for plan in plans]
    layouts = layouts or [Layout(ColumnMapping(header, file_format))]
    return [layout for layout in layouts if layout.mapping.value_columns]


def _identify_formats(
    header: Row, title_rows: Sequence[Row], formats: Sequence[FileFormat]
) -> Iterator[FileFormat]:
    """Yield the formats whose `marks` or `title_mark` match, and always the last."""
    keys = {*map(normalize_name, header), *map(normalize_base_name, header)}
    literal_names = {name.strip().lower().replace(" ", "_") for name in header}
    titles = " ".join(normalize_name(cell) for row in title_rows for cell in row[:20])

    def is_present(mark: str) -> bool:
        if mark.startswith("="):
            return mark[1:] in literal_names
        if mark.startswith("*"):
            return any(key.endswith(normalize_name(mark)) for key in keys)
        return (normalize_name(mark) in keys) != mark.startswith("!")

    for file_format in formats[:-1]:
        title = normalize_name(file_format.identifying_title)
        has_marks = any(all(map(is_present, marks)) for marks in file_format.identifying_headers)
        if has_marks or (title and title in titles):
            yield file_format
    yield formats[-1]
