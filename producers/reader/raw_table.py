"""Unparsed cells under their header, with vectorized lookups and errors that identify a row."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import batched, pairwise, zip_longest
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.errors import InputFileError
from smogcast.producers.reader.column_names import normalize_name
from smogcast.producers.reader.remedies import AmbiguousFormatError

MAX_TITLE_ROWS: Final = 100
MAX_HEADER_ROWS: Final = 6
"""The rows of a header on either side of the row that names the time column."""
HEAD_ROW_COUNT: Final = MAX_TITLE_ROWS + 20
_MAX_EXTRA_COLUMNS: Final = 100
_BATCH_CELL_COUNT: Final = 2_000_000
_WHITESPACE: Final = " \t\r\n\0\xa0\u200b\ufeff"
_TEXT_TYPES: Final = pa.string(), pa.dictionary(pa.int32(), pa.string())
Row = list[str]
HeaderFinder = Callable[[list[Row]], int | None]
"""Returns the index of the header among a table's first `HEAD_ROW_COUNT` rows."""


def format_cell(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, timedelta):  # Excel stores 24:00 as a duration.
        minutes = round(cell.total_seconds() / 60)
        return f"{minutes // 60}:{minutes % 60:02}"
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return "" if cell is None else str(cell)


def expand_codes(values: NDArray[Any], code_chunks: Sequence[IntArray]) -> NDArray[Any]:
    """Return `values[concatenate(code_chunks)]` without building the concatenated codes."""
    result, offset = np.empty(sum(map(len, code_chunks)), values.dtype), 0
    for codes in code_chunks:
        values.take(codes, out=result[offset : offset + len(codes)], mode="clip")
        offset += len(codes)
    return result


def contains_date(row: Row) -> bool:
    return any(re.match(r"\d+[-/.:]\d+[-/.:]?\d", cell) for cell in row)


def _create_cells(rows: list[Row], width: int) -> pa.Table:
    clipped = (row[: width + _MAX_EXTRA_COLUMNS] for row in rows)
    columns = enumerate(zip_longest([""] * width, *clipped, fillvalue=""))
    return pa.table({str(index): pa.array(column[1:], pa.string()) for index, column in columns})


@dataclass(frozen=True)
class RawTable:
    """Columns are addressed by index, because their names may repeat."""

    column_names: Row
    cells: pa.Table
    row_numbers: IntArray
    """1-based positions in the file, for error messages."""
    title_rows: list[Row] = field(default_factory=list)

    @classmethod
    def from_rows(
        cls, header: Row, rows: Iterable[tuple[int, Row]], title_rows: list[Row]
    ) -> RawTable:
        """Build a table from numbered, ragged rows. Extra cells go into unnamed columns."""
        width, tables, numbers = len(header), [], [np.zeros(0, np.int64)]
        batch_size = _BATCH_CELL_COUNT // (width + _MAX_EXTRA_COLUMNS)
        for batch in batched(rows, batch_size, strict=False):
            numbers.append(np.array([number for number, _ in batch]))
            tables.append(_create_cells([row for _, row in batch], width))
        cells = pa.concat_tables(tables or [_create_cells([], width)], promote_options="default")
        return cls(header, cells, np.concatenate(numbers), title_rows)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def filter_rows(self, mask: BoolArray) -> RawTable:
        if mask.all():
            return self
        return replace(self, cells=self.cells.filter(mask), row_numbers=self.row_numbers[mask])

    def take_rows(self, indices: IntArray) -> RawTable:
        return replace(self, cells=self.cells.take(indices), row_numbers=self.row_numbers[indices])

    def replace_column(self, column: int, cells: pa.Array) -> RawTable:
        return replace(self, cells=self.cells.set_column(column, str(column), cells))

    def get_texts(self, column: int) -> pa.ChunkedArray:
        return pc.utf8_trim(self.cells.column(column).cast(pa.string()).fill_null(""), _WHITESPACE)

    def factorize_column(self, column: int) -> tuple[IntArray, pa.Array]:
        """Return each cell's code, and the trimmed texts that the codes index."""
        code_chunks, texts = self.factorize_chunks([column])
        return np.concatenate([np.zeros(0, np.int32), *code_chunks]), texts

    def factorize_chunks(self, columns: Sequence[int]) -> tuple[list[IntArray], pa.Array]:
        """Factorize the concatenated `columns`, with the codes in cache-sized chunks.

        Files repeat their times, names and values, so callers parse each distinct text only once.
        """
        arrays = (self.cells.column(column).cast(pa.string()) for column in columns)
        cells = pa.chunked_array([chunk for array in arrays for chunk in array.chunks], pa.string())
        chunks = cells.dictionary_encode("encode").chunks
        texts = chunks[-1].dictionary.fill_null("") if chunks else pa.array([], pa.string())
        return [chunk.indices.to_numpy() for chunk in chunks], pc.utf8_trim(texts, _WHITESPACE)

    def map_cells(self, column: int, parse: Callable[[str], Any], dtype: DTypeLike) -> NDArray[Any]:
        code_chunks, texts = self.factorize_chunks([column])
        return expand_codes(np.array(list(map(parse, texts.to_pylist())), dtype), code_chunks)

    def match_cells(self, columns: Sequence[int], pattern: str) -> BoolArray:
        """Return a mask of shape (columns, rows) of the cells that contain the RE2 `pattern`."""
        code_chunks, texts = self.factorize_chunks(columns)
        is_match = np.array(pc.match_substring_regex(texts, pattern), bool)
        return expand_codes(is_match, code_chunks).reshape(len(columns), len(self))

    def get_row(self, index: int) -> Row:
        cells = (column[index].as_py() for column in self.cells.columns)
        return ["" if cell is None else str(cell).strip(_WHITESPACE) for cell in cells]

    def get_first_rows(self, count: int) -> list[Row]:
        columns = (column.to_pylist() for column in self.cells.slice(0, count).columns)
        rows = zip(*columns, strict=True)
        return [[format_cell(cell).strip(_WHITESPACE) for cell in row] for row in rows]

    def reject_rows(self, mask: BoolArray, columns: list[int], problem: str, *options: str) -> None:
        """Raise InputFileError for the first row in `mask`, if any, quoting its `columns`."""
        if mask.any():
            message = self.describe_row(mask, columns, problem)
            raise AmbiguousFormatError(message, *options) if options else InputFileError(message)

    def describe_row(self, mask: BoolArray, columns: list[int], problem: str) -> str:
        index = int(mask.argmax())
        names = " + ".join(self.column_names[column] for column in columns)
        cells = " ".join(self.get_row(index)[column] for column in columns)
        return f"row {self.row_numbers[index]}: {names[:80]} {cells[:60]!r} {problem}"

    def get_title_value(self, label: str) -> str | None:
        """Return the first other cell of the last title row that contains `label`."""
        key = normalize_name(label)
        for row in reversed(self.title_rows if label else []):
            if key in map(normalize_name, row):
                values = (cell.strip() for cell in row if normalize_name(cell) not in ("", key))
                return next(values, None)
        return None

    def get_title_column(self, label: str) -> set[str]:
        """Return the values under `label`, where the title rows form a table themselves."""
        for index, row in enumerate(self.title_rows if label else []):
            if normalize_name(label) in (keys := list(map(normalize_name, row))):
                column, value_rows = keys.index(normalize_name(label)), self.title_rows[index + 1 :]
                return {cells[column].strip() for cells in value_rows if cells[column:]} - {""}
        return set()

    def split_sections(self, time_column: int, *, uses_titles: bool) -> Iterator[RawTable]:
        """Split concatenated files or blocks at each row that repeats the time column's name.

        Identical headers start no section, unless the format reads their title rows.
        """
        header, title_rows = self.column_names, self.title_rows
        time_name, width, candidates = header[time_column], len(header), {}
        if time_name and self.cells.column(time_column).type in _TEXT_TYPES:
            is_text = self.match_cells([time_column], r"^\pL")[0]
            all_columns = range(self.cells.num_columns)
            has_name = self.filter_rows(is_text).match_cells(all_columns, f"^\\Q{time_name}\\E$")
            indices = np.flatnonzero(is_text)[has_name.any(axis=0)].tolist()
            candidates = {index: self.get_row(index) for index in indices}
        headers = {index: row for index, row in candidates.items() if not contains_date(row)}
        if not uses_titles and all(row[:width] == header for row in headers.values()):
            headers = {}
        for header_index, end_index in pairwise([-1, *headers, len(self)]):
            if header_index >= 0:
                header = headers[header_index]
                while header[width:] and not header[-1]:
                    header.pop()
                preceding_rows = map(self.get_row, range(max(header_index - 20, 0), header_index))
                new_titles = [row for row in preceding_rows if not contains_date(row)]
                title_rows = title_rows[-MAX_TITLE_ROWS:] + new_titles
            body = slice(header_index + 1, end_index)
            yield RawTable(header, self.cells[body], self.row_numbers[body], title_rows)
