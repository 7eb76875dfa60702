"""Parses delimited text, in UTF-8, into a raw table."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Final

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from smogcast.domain.errors import InputFileError
from smogcast.producers.reader import limits
from smogcast.producers.reader.raw_table import HEAD_ROW_COUNT, HeaderFinder, RawTable, Row

DELIMITERS: Final = ",;\t|"


def parse_csv(
    content: bytes, stored_size: int, declared_header: Row, find_header: HeaderFinder
) -> list[RawTable]:
    """Return the table under the first header row, or none without a header."""
    head, sample = content[: 2 * limits.MAX_LINE_BYTES], content[:100_000]
    for delimiter in sorted(DELIMITERS, key=lambda d: sample.count(d.encode()), reverse=True):
        lines, rows = [], []
        with suppress(csv.Error):  # With the wrong delimiter, a cell can exceed `csv`'s limit.
            for line, row in islice(_iterate_rows(head, delimiter), HEAD_ROW_COUNT):
                limits.validate_column_count(len(row))
                lines.append(line)
                rows.append(row)
        if declared_header and any(len(row) == len(declared_header) for row in rows):
            header, header_line, title_rows = declared_header, 0, []
        elif (index := find_header(rows)) is not None:
            header = [name.strip() for name in rows[index]]
            header_line, title_rows = lines[index], rows[:index]
        else:
            continue
        line_count = limits.count_lines(content)
        limits.validate_table_size(line_count, len(header), stored_size, len(content))
        cells = _parse_regular_rows(content, delimiter, len(header), header_line)
        if cells is not None and (len(cells) + header_line == line_count or b'"' not in content):
            return [RawTable(header, cells, np.arange(len(cells)) + header_line + 1, title_rows)]
        body = _iterate_body(content, delimiter, len(header), header_line)
        return [RawTable.from_rows(header, body, title_rows)]
    return []


def _iterate_rows(content: bytes, delimiter: str) -> Iterator[tuple[int, Row]]:
    """Yield the number of each row's last line, and the row."""
    # A file's head may end within a character.
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", "ignore", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader)


def _iterate_body(
    content: bytes, delimiter: str, width: int, header_line: int
) -> Iterator[tuple[int, Row]]:
    """Yield the number of the first line of each non-empty row after the header, and the row."""
    last_line = header_line
    try:
        for line, row in _iterate_rows(content, delimiter):
            is_multiline = line > last_line + 1
            if is_multiline and any(cell.count(delimiter) >= width - 1 for cell in row):
                raise csv.Error  # A quoted cell contains entire rows.
            if line > header_line:
                if row:
                    yield last_line + 1, row
                last_line = line
    except csv.Error:
        problem = f"or a cell exceeds the limit of {csv.field_size_limit():,} characters"
        raise InputFileError(
            f"row {last_line + 1}: a quotation mark is never closed, {problem}"
        ) from None


def _parse_regular_rows(content: bytes, delimiter: str, width: int, skip: int) -> pa.Table | None:
    """Parse with Arrow, which is several times faster than `csv`, or return None if it cannot.

    It needs one full row per line after the first `skip`, and no space before an opening quote.
    """
    if b'"' in content and b" " in content and f'{delimiter} "'.encode() in content:
        return None
    names = list(map(str, range(width)))
    try:
        return arrow_csv.read_csv(
            pa.BufferReader(content),
            arrow_csv.ReadOptions(skip_rows=skip, column_names=names),
            arrow_csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
