"""Merging of new rows into a table's files. Idempotent, so it can be repeated after a crash."""

from collections.abc import Container
from functools import lru_cache
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.archive import parquet_table
from smogcast.archive.parquet_table import ArrowTable, ParquetTable, TableSpec, to_unix_seconds
from smogcast.domain.arrays import BoolArray, IntArray

MAX_SPARSE_ROWS_PER_DAY: Final = 1000


class _Extent(NamedTuple):
    """A part's size, and the range of its time column in Unix seconds."""

    row_count: int
    first_time: int
    last_time: int


def _select_keys(spec: TableSpec, rows: ArrowTable) -> ArrowTable:
    return rows.select(spec.key).append_column("row", pa.array(np.arange(len(rows))))


def _deduplicate_rows(spec: TableSpec, rows: ArrowTable) -> ArrowTable:
    groups = _select_keys(spec, rows).group_by(spec.key, use_threads=False)
    first_rows = groups.aggregate([("row", "min")])["row_min"]
    if not spec.is_correctable:
        return rows if len(first_rows) == len(rows) else rows.take(first_rows)
    value_names = [name for name in rows.column_names if name not in spec.key]
    if len(first_rows) < len(rows):
        # Without threads the rows keep their order. `last` skips nulls, but not a retracting NaN.
        groups = rows.group_by(spec.key, use_threads=False)
        merged = groups.aggregate([(name, "last") for name in value_names])
        rows = merged.rename_columns({f"{name}_last": name for name in value_names})
    columns = {name: rows[name] for name in spec.key}
    for name in value_names:
        column = rows[name]
        columns[name] = pc.if_else(pc.is_null(column, nan_is_null=True), None, column)
    return pa.table(columns, spec.schema)


def _match_keys(spec: TableSpec, rows: ArrowTable, stored_keys: ArrowTable) -> BoolArray:
    matches = _select_keys(spec, rows).join(stored_keys, list(spec.key), join_type="left semi")
    return np.isin(np.arange(len(rows)), matches["row"].to_numpy())


@lru_cache(maxsize=4096)
def _read_extent(path: Path, time_column: str, file_version: tuple[int, ...]) -> _Extent:
    """`file_version` only distinguishes the cache entries of a replaced file."""
    schema = pa.schema({time_column: parquet_table.TIMESTAMP_TYPE})
    times = to_unix_seconds(parquet_table.read_parquet_file(path, schema)[0])
    return _Extent(len(times), int(times.min(initial=2**62)), int(times.max(initial=0)))


def _get_extent(path: Path, spec: TableSpec) -> _Extent:
    status = path.stat()
    return _read_extent(path, spec.time_column, (status.st_ino, status.st_size, status.st_ctime_ns))


def _accepts_new_keys(spec: TableSpec, stored_count: int, new_count: int) -> bool:
    """Two large sets of rows stay separate, so that a burst writes each row only once."""
    is_burst = min(stored_count, new_count) > spec.max_part_rows // 10 + 1
    return stored_count < spec.max_part_rows and not is_burst


def _merge_into_parts(
    table: ParquetTable, parts: list[Path], rows: ArrowTable, *, append: bool
) -> ArrowTable:
    """Merge `rows` into the parts that hold their keys, and return the remaining rows.

    With `append`, the last part takes all the remaining rows if it accepts new keys.
    """
    spec = table.spec
    for path in parts:
        extent, times = _get_extent(path, spec), to_unix_seconds(rows[spec.time_column])
        if append and path == parts[-1] and _accepts_new_keys(spec, extent.row_count, len(rows)):
            is_merged = np.ones(len(rows), bool)
        elif ((times >= extent.first_time) & (times <= extent.last_time)).any():
            keys = parquet_table.read_parquet_file(path, spec.schema, spec.key)
            is_merged = _match_keys(spec, rows, keys)
        else:
            continue
        if is_merged.any():
            tables = [parquet_table.read_parquet_file(path, spec.schema), rows.filter(is_merged)]
            table.write(path, _deduplicate_rows(spec, pa.concat_tables(tables)))
            rows = rows.filter(~is_merged)
    return rows


def _merge_day(table: ParquetTable, day: int | None, parts: list[Path], rows: ArrowTable) -> None:
    """Merge `rows` into the `parts` of `day`, which is None for the sparse parts."""
    if len(rows := _merge_into_parts(table, parts, rows, append=True)):
        part_number = int(parts[-1].stem[-4:]) + 1 if parts else 0
        table.write(table.get_part_path(day, part_number), _deduplicate_rows(table.spec, rows))


def _is_isolated(
    table: ParquetTable, day: int, new_rows: ArrowTable, stored_days: Container[int]
) -> bool:
    """Return whether `day`, with its `new_rows`, and the day before have at most one time each."""
    column = table.spec.time_column

    def read_times(queried_day: int) -> IntArray:
        if queried_day not in stored_days:
            return np.zeros(0, np.int64)
        first, last = parquet_table.get_day_range(queried_day)
        return to_unix_seconds(table.read(first, last, None, [column])[column])

    return (
        len(new_rows) <= MAX_SPARSE_ROWS_PER_DAY
        and len(np.union1d(read_times(day), to_unix_seconds(new_rows[column]))) == 1
        and len(np.unique(read_times(day - 1))) <= 1
    )


def merge_rows(table: ParquetTable, rows: ArrowTable) -> None:
    """Merge `rows`, which are in order of arrival.

    Isolated observations share the sparse parts, so that misdated ones do not create a file each.
    A key stays in the file that first received it.
    """
    sparse_parts = table.list_sparse_parts()
    rows = _merge_into_parts(table, sparse_parts, rows, append=False).combine_chunks()
    if len(rows) == 0:
        return
    days = table.spec.get_days(rows)
    order = np.argsort(days, kind="stable")
    changed_days, starts = np.unique(days[order], return_index=True)
    parts, stored_days, isolated_rows = table.list_parts(), set(table.list_days()), []
    for day, indices in zip(changed_days.tolist(), np.split(order, starts[1:]), strict=True):
        day_rows = rows.take(indices)
        may_be_sparse = table.spec.is_correctable and day not in parts
        if may_be_sparse and _is_isolated(table, day, day_rows, stored_days):
            isolated_rows.append(day_rows)
        else:
            _merge_day(table, day, parts.get(day, []), day_rows)
            stored_days.add(day)
    if isolated_rows:
        _merge_day(table, None, sparse_parts, pa.concat_tables(isolated_rows))
