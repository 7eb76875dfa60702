"""Parses Excel and OpenDocument workbooks into raw tables."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import chain, islice
from typing import Final

from smogcast.domain.errors import InputFileError
from smogcast.producers.reader import limits
from smogcast.producers.reader.file_discovery import InputFile
from smogcast.producers.reader.raw_table import HEAD_ROW_COUNT, HeaderFinder, RawTable, format_cell

_BASE_SHEET_CELLS: Final = 5_000_000
_MAX_CELLS_PER_VALUE: Final = 20
# These match opening tags only: an empty cell, which may have a style, closes itself.
_XLSX_CELL: Final = rb"""r=["']([A-Z]{1,7})(\d{1,10})["'][^<>/]*+>"""
_XLSX_STRING_INDEX: Final = rb"""t=["']s["'][^<>]*>\s*<(?:\w+:)?v>(\d{1,10})"""
_ODS_ELEMENT: Final = rb"<table:(table|table-row|table-cell|covered-table-cell)([\s/][^<>]*)?>"


def parse_workbook(file: InputFile, find_header: HeaderFinder) -> Iterator[RawTable]:
    """Yield the table under the first header row of each sheet."""
    from python_calamine import CalamineError, CalamineWorkbook

    if zipfile.is_zipfile(io.BytesIO(file.content)):
        _validate_package(file)
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(file.content))
        for name in book.sheet_names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            if sheet.end is None:
                continue
            # The rows begin at the sheet's first row, but at its first column that has a value.
            rows = (list(map(format_cell, row)) for row in sheet.iter_rows())
            head = list(islice(rows, HEAD_ROW_COUNT))
            if (index := find_header(head)) is not None:
                body = enumerate(chain(head[index + 1 :], rows), index + 2)
                header = [cell.strip() for cell in head[index]]
                yield RawTable.from_rows(header, (row for row in body if any(row[1])), head[:index])
    except CalamineError as error:
        raise InputFileError(f"cannot open the workbook ({error})") from None


def _validate_package(file: InputFile) -> None:
    """Check the XML first, because Calamine allocates a sheet's entire bounding rectangle."""
    with zipfile.ZipFile(io.BytesIO(file.content)) as package:
        size = sum(member.file_size for member in package.infolist())
        limits.validate_expanded_size(size, file.stored_size)
        parts = {name: package.read(name) for name in package.namelist() if name.endswith(".xml")}
    strings = b"".join(xml for name, xml in parts.items() if "sharedstrings" in name.lower())
    string_sizes = dict(enumerate(map(len, re.split(rb"<(?:\w+:)?si[\s>]", strings)[1:])))
    for name, xml in parts.items():
        if name == "content.xml":
            _validate_ods_extent(xml)
        elif b"sheetData" in xml:
            _validate_xlsx_extent(xml)
            # Calamine copies a shared string into each cell that refers to it.
            uses = Counter(re.findall(_XLSX_STRING_INDEX, xml))
            size += sum(string_sizes.get(int(index), 0) * count for index, count in uses.items())
            limits.validate_expanded_size(size, file.stored_size)


def _validate_xlsx_extent(xml: bytes) -> None:
    if cells := re.findall(_XLSX_CELL, xml):
        columns, rows = {cell[0] for cell in cells}, {cell[1] for cell in cells}
        letters = max(columns, key=lambda column: (len(column), column))
        column_count = reduce(lambda total, letter: 26 * total + letter - ord("@"), letters, 0)
        _validate_extent(max(map(int, rows)), column_count, len(cells))


def _validate_ods_extent(xml: bytes) -> None:
    row = column = row_count = column_count = value_count = 0
    for match in re.finditer(_ODS_ELEMENT, xml):
        element, attributes = match.groups(b"")
        repeat = re.search(rb"-repeated=.(\d{1,10})", attributes)
        repeat_count = int(repeat[1]) if repeat else 1
        if element == b"table":
            _validate_extent(row_count, column_count, value_count)
            row = row_count = column_count = value_count = 0
        elif element == b"table-row":
            row, column = row + repeat_count, 0
        else:
            column += repeat_count
            if b"value" in attributes or b"formula" in attributes:
                row_count, column_count = row, max(column, column_count)
                value_count += 1
    _validate_extent(row_count, column_count, value_count)


def _validate_extent(row_count: int, column_count: int, value_count: int) -> None:
    limit = max(_BASE_SHEET_CELLS, _MAX_CELLS_PER_VALUE * value_count)
    if row_count * column_count > limit:
        raise InputFileError(
            f"a sheet with {value_count:,} values extends to row {row_count:,} and column "
            f"{column_count:,}, over the limit of {limit:,} cells; delete the stray cells"
        )
