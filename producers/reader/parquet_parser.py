"""Parses a Parquet file into a raw table."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.producers.reader import limits
from smogcast.producers.reader.file_discovery import InputFile
from smogcast.producers.reader.raw_table import RawTable


def parse_parquet(file: InputFile) -> RawTable:
    """Check the sizes in the metadata, and then read every column that is not nested."""
    from pyarrow import parquet

    metadata = parquet.read_metadata(pa.BufferReader(file.content))
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row_count = sum(group.num_rows for group in groups)
    limits.validate_table_size(row_count, metadata.num_columns, file.stored_size)
    limits.validate_expanded_size(sum(group.total_byte_size for group in groups), file.stored_size)
    schema = metadata.schema.to_arrow_schema()
    names = [field.name for field in schema if not pa.types.is_nested(field.type)]
    reader = parquet.ParquetFile(pa.BufferReader(file.content), read_dictionary=names)
    cells = reader.read(names if len(names) < len(schema) else None)
    # A text that repeats is stored once, so the metadata do not show its expanded size.
    limits.validate_expanded_size(sum(map(_measure_text_bytes, cells.columns)), file.stored_size)
    # pandas saves an unnamed index as __index_level_0__.
    header = [
        "ts"
        if field.name == "__index_level_0__" and pa.types.is_timestamp(field.type)
        else field.name
        for field in cells.schema
    ]
    return RawTable(header, cells, np.arange(len(cells)) + 1)


def _measure_text_bytes(column: pa.ChunkedArray) -> int:
    if not pa.types.is_dictionary(column.type):
        return 0
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(chunk_lengths).as_py() or 0 for chunk_lengths in lengths)
