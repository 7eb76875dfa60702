"""The effect of renames and retirements on stored rows, and on rows that arrive later."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.archive import parquet_table
from smogcast.archive.compaction import merge_rows
from smogcast.archive.parquet_table import ArrowTable, ParquetTable, to_unix_seconds


def replace_station_ids(rows: ArrowTable, aliases: Mapping[str, str]) -> ArrowTable:
    """Replace each key of `aliases` with its value in the `station` column, if there is one.

    An area alert is not changed, because its `station` is the area's name.
    """
    if not aliases or "station" not in rows.column_names:
        return rows
    indices = pc.index_in(rows["station"], pa.array(list(aliases)))
    stations = pc.coalesce(pa.array(list(aliases.values())).take(indices), rows["station"])
    if "area" in rows.column_names:
        stations = pc.if_else(rows["area"].is_null(), stations, rows["station"])
    return rows.set_column(rows.column_names.index("station"), "station", stations)


def drop_retired_readings(rows: ArrowTable, retired_at: Mapping[str, int]) -> ArrowTable:
    """Drop the hours after a station's retirement. Earlier hours can still be corrected."""
    if not retired_at:
        return rows
    indices = pc.index_in(rows["station"], pa.array(list(retired_at))).fill_null(-1).to_numpy()
    limits = np.array([*retired_at.values(), np.inf])
    return rows.filter(to_unix_seconds(rows["time"]) <= limits[indices])


def rename_station(table: ParquetTable, old_id: str, new_id: str) -> Iterator[set[int]]:
    """Rewrite the files that hold `old_id`, newest first. `table` must not mask any values.

    Yields after each file, with the days on which both ids had rows. There the values of `new_id`
    take precedence. The rewrite can be abandoned at any point, and repeated.
    """
    spec, is_old = table.spec, _create_station_filter(table, old_id)
    new_days = set(spec.get_days(table.read(None, None, [new_id], spec.key)).tolist())
    parts = [path for paths in table.list_parts().values() for path in paths]
    for path in [*reversed(parts), *table.list_sparse_parts()]:
        old_keys = parquet_table.read_parquet_file(path, spec.schema, spec.key, is_old)
        if shared_days := new_days.intersection(spec.get_days(old_keys).tolist()):
            _merge_renamed_rows(table, path, old_id, new_id)
        elif len(old_keys):
            rows = parquet_table.read_parquet_file(path, spec.schema)
            table.write(path, replace_station_ids(rows, {old_id: new_id}))
        yield shared_days


def _create_station_filter(table: ParquetTable, station_id: str) -> Any:
    """Return an expression that matches the rows of `station_id`, but no area alert."""
    has_id = pc.field("station") == station_id
    return has_id & pc.field("area").is_null() if "area" in table.spec.schema.names else has_id


def _merge_renamed_rows(table: ParquetTable, path: Path, old_id: str, new_id: str) -> None:
    schema, is_old = table.spec.schema, _create_station_filter(table, old_id)
    old_rows = parquet_table.read_parquet_file(path, schema, None, is_old)
    times = to_unix_seconds(old_rows[table.spec.time_column])
    new_rows = table.read(int(times.min()), int(times.max()), [new_id])
    merge_rows(table, pa.concat_tables([replace_station_ids(old_rows, {old_id: new_id}), new_rows]))
    table.write(path, parquet_table.read_parquet_file(path, schema).filter(~is_old))
