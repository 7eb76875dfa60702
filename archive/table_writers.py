"""Writes a sequence of tables with one schema to a CSV or Parquet file."""

from collections.abc import Iterable
from itertools import chain
from typing import IO, Any, Final

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from smogcast.archive.parquet_table import ArrowTable, to_unix_seconds
from smogcast.domain.spreadsheet import escape_formula
from smogcast.domain.timestamps import format_timestamp

ROW_GROUP_ROWS: Final = 250_000
"""The writer keeps each row group's metadata until the end, so small tables are combined."""
_MAX_BUFFERED_TABLES: Final = 256


def write_csv(tables: Iterable[ArrowTable], file: IO[bytes]) -> int:
    """Return the row count. Times are ISO 8601, and text is escaped for spreadsheets."""
    row_count = 0
    for index, table in enumerate(tables):
        if index == 0:
            file.write(",".join(table.column_names).encode() + b"\n")
        rows = pa.table([*map(_format_column, table.columns)], table.column_names)
        pyarrow.csv.write_csv(rows, file, pyarrow.csv.WriteOptions(include_header=False))
        row_count += len(table)
    return row_count


def write_parquet(tables: Iterable[ArrowTable], file: IO[bytes]) -> int:
    """Return the row count. `tables` must not be empty."""
    remaining_tables = iter(tables)
    first_table, row_count, buffered = next(remaining_tables), 0, []
    with pq.ParquetWriter(file, first_table.schema, compression="zstd") as writer:
        for table in chain([first_table], remaining_tables):
            buffered.append(table)
            row_count += len(table)
            if sum(map(len, buffered)) >= ROW_GROUP_ROWS or len(buffered) >= _MAX_BUFFERED_TABLES:
                writer.write_table(pa.concat_tables(buffered))
                buffered.clear()
        if buffered:
            writer.write_table(pa.concat_tables(buffered))
    return row_count


def _format_column(column: Any) -> Any:
    """Format each distinct value only once."""
    if not (pa.types.is_timestamp(column.type) or pa.types.is_string(column.type)):
        return column
    encoded = column.combine_chunks().dictionary_encode()
    if pa.types.is_timestamp(column.type):
        texts = map(format_timestamp, to_unix_seconds(encoded.dictionary).tolist())
    else:
        texts = map(escape_formula, encoded.dictionary.to_pylist())
    return pc.take(pa.array(list(texts), pa.string()), encoded.indices)
