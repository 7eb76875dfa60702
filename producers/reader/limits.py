"""Size limits, which keep the reader's time and memory in proportion to the bytes on disk."""

from typing import Final

from smogcast.domain.errors import InputFileError

MIB: Final = 1 << 20
MAX_FILE_BYTES: Final = 4096 * MIB
MAX_JSON_BYTES: Final = 512 * MIB
MAX_LINE_BYTES: Final = MIB
MAX_COLUMNS: Final = 20_000
MAX_CELLS: Final = 500_000_000
MAX_EXPANSION_RATIO: Final = 250
"""Agencies' zipped CSV files expand by up to about a hundred times."""
# The limits that are relative to a file's size apply only above these amounts.
_BASE_BYTES: Final = 32 * MIB
_BASE_ROWS: Final = 2_000_000
_BASE_CELLS: Final = 20_000_000
_MAX_ROWS_PER_BYTE: Final = 5
_MAX_CELLS_PER_BYTE: Final = 100


def get_max_expanded_size(stored_size: int) -> int:
    return min(max(_BASE_BYTES, MAX_EXPANSION_RATIO * stored_size), MAX_FILE_BYTES)


def validate_expanded_size(size: int, stored_size: int) -> None:
    """Raise InputFileError if `stored_size` bytes on disk must not expand to `size` bytes."""
    if size > (limit := get_max_expanded_size(stored_size)):
        remedy = "split it" if limit == MAX_FILE_BYTES else "save it uncompressed, as CSV"
        raise InputFileError(
            f"its content exceeds the limit of {limit // MIB:,} MiB for a file of "
            f"{stored_size:,} bytes; {remedy}"
        )


def validate_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InputFileError(f"found {column_count:,} columns, over the limit of {MAX_COLUMNS:,}")


def validate_table_size(
    row_count: int, column_count: int, stored_size: int, text_size: int = MAX_FILE_BYTES
) -> None:
    """Raise InputFileError for an oversized table. `text_size` is that of the decompressed text."""
    validate_column_count(column_count)
    proportional_cells = min(_MAX_CELLS_PER_BYTE * stored_size, 2 * text_size)
    max_cells = min(max(_BASE_CELLS, proportional_cells), MAX_CELLS)
    max_rows = max(_BASE_ROWS, _MAX_ROWS_PER_BYTE * stored_size)
    if row_count * column_count > max_cells or row_count > max_rows:
        limit = f"{max_rows:,} rows" if row_count > max_rows else f"{max_cells:,} cells"
        raise InputFileError(
            f"{row_count:,} rows of {column_count:,} columns exceed the limit of {limit} for a "
            f"file of {stored_size:,} bytes; remove unused rows and columns, or split it"
        )


def validate_line_lengths(content: bytes) -> None:
    start = 0
    while (end := start + MAX_LINE_BYTES + 1) <= len(content):
        line_end = content.rfind(b"\n", start, end)
        if line_end < 0 and (line_end := content.rfind(b"\r", start, end)) < 0:
            line_number = content.count(b"\n", 0, start) + 1
            raise InputFileError(f"row {line_number} exceeds the limit of {MAX_LINE_BYTES:,} bytes")
        start = line_end + 1


def count_lines(content: bytes) -> int:
    """Count the lines, which all end in LF, CRLF or CR."""
    count = max(content.count(b"\n"), content.count(b"\r") if b"\r" in content else 0)
    return count + (not content.endswith((b"\n", b"\r")))
