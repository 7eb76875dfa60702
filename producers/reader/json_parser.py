"""Parses JSON and JSON Lines, in UTF-8, into a raw table."""

import io
import json
from collections.abc import Iterator
from typing import Any

from smogcast.domain.errors import InputFileError
from smogcast.producers.reader import limits
from smogcast.producers.reader.raw_table import RawTable, Row, format_cell


def parse_json(content: bytes, stored_size: int, *, is_json_lines: bool) -> RawTable:
    """Parse records, or an API response that contains a list of them. Nested keys are dotted."""
    if len(content) > limits.MAX_JSON_BYTES:
        raise InputFileError(f"it exceeds the limit of {limits.MAX_JSON_BYTES:,} bytes for JSON")
    records = _iterate_lines(content) if is_json_lines else _iterate_largest_list(content)
    columns: dict[str, int] = {}
    rows: list[tuple[int, Row]] = []
    for number, record in records:
        cells = dict(_flatten_record(record))
        for name in cells:
            columns.setdefault(name, len(columns))
        limits.validate_table_size(len(rows) + 1, len(columns), stored_size, len(content))
        rows.append((number, [cells.get(name, "") for name in columns]))
    return RawTable.from_rows(list(columns), rows, [])


def _iterate_lines(content: bytes) -> Iterator[tuple[int, Any]]:
    for index, line in enumerate(io.TextIOWrapper(io.BytesIO(content), "utf-8")):
        if line := line.rstrip():
            yield index + 1, _load_json(line, index)


def _iterate_largest_list(content: bytes) -> Iterator[tuple[int, Any]]:
    document = _load_json(content.decode())
    members = document.values() if isinstance(document, dict) else [document]
    lists = [member for member in members if isinstance(member, list)] or [[document]]
    longest = max(lists, key=len)
    return enumerate(longest, 1)


def _load_json(text: str, line_offset: int = 0) -> Any:
    try:
        return json.loads(text)  # Unlike orjson, it accepts the NaN that Python programs write.
    except json.JSONDecodeError as error:
        raise InputFileError(f"row {line_offset + error.lineno}: not JSON ({error.msg})") from None


def _flatten_record(record: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    # A record that is not an object becomes a row without a time, which is reported later.
    for name, value in record.items() if isinstance(record, dict) else [("", record)]:
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{name[:100]}."[-200:])
        else:
            yield prefix + name, format_cell(value)
