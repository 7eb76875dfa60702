"""Selects the parser for a file, and decodes text."""

import re
from collections.abc import Sequence
from typing import Final

from smogcast.domain.errors import InputFileError
from smogcast.producers.reader import limits
from smogcast.producers.reader.csv_parser import DELIMITERS, parse_csv
from smogcast.producers.reader.file_discovery import JSON_SUFFIXES, WORKBOOK_SUFFIXES, InputFile
from smogcast.producers.reader.formats import FileFormat
from smogcast.producers.reader.json_parser import parse_json
from smogcast.producers.reader.parquet_parser import parse_parquet
from smogcast.producers.reader.raw_table import HeaderFinder, RawTable
from smogcast.producers.reader.workbook_parser import parse_workbook

BINARY_SUFFIXES: Final = (*WORKBOOK_SUFFIXES, ".parquet")
_SAMPLE_ROW_COUNT: Final = 20


class DecodingError(InputFileError):
    """The file is not text in the declared encoding."""


def parse_tables(
    file: InputFile, formats: Sequence[FileFormat], find_header: HeaderFinder
) -> list[RawTable]:
    """Return the table under the first header row (one per sheet), or none without a header."""
    if file.suffix in WORKBOOK_SUFFIXES:
        return list(parse_workbook(file, find_header))
    if file.suffix == ".parquet":
        table = parse_parquet(file)
    else:
        if file.suffix != ".json":
            limits.validate_line_lengths(file.content)
        encoding = _select_encoding(file.content, formats)
        try:
            content = file.content.decode(encoding).encode()
        except UnicodeDecodeError as error:
            raise DecodingError(f"byte {error.start} is invalid for encoding={encoding}") from None
        if file.suffix not in JSON_SUFFIXES:
            return parse_csv(content, file.stored_size, formats[-1].header, find_header)
        table = parse_json(content, file.stored_size, is_json_lines=file.suffix != ".json")
    head = [table.column_names, *table.get_first_rows(_SAMPLE_ROW_COUNT)]
    return [table] if find_header(head) == 0 else []


def _select_encoding(content: bytes, formats: Sequence[FileFormat]) -> str:
    """Return the encoding of the first format whose `marks` are cells, else that of the last."""
    cells = {cell.strip() for cell in re.split(f'[{DELIMITERS}"\r\n]'.encode(), content[:4096])}
    for file_format in formats:
        for names in file_format.identifying_headers:
            if {name.encode(file_format.encoding, "replace") for name in names} <= cells:
                return file_format.encoding
    return formats[-1].encoding
