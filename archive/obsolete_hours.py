"""The archived hours that a reset removed from a station's window, and that were not sent again.

The readings table has no arrival times, so it cannot distinguish them from later backfill.
"""

from pathlib import Path
from typing import Final

import pyarrow as pa
import pyarrow.compute as pc

from smogcast.archive import parquet_table
from smogcast.archive.observations import READINGS_SPEC
from smogcast.archive.parquet_table import ArrowTable, ParquetTable
from smogcast.archive.station_changes import replace_station_ids

_KEY: Final = list(READINGS_SPEC.key)
_SCHEMA: Final = pa.schema(map(READINGS_SPEC.schema.field, _KEY))


def _subtract_keys(rows: ArrowTable, keys: ArrowTable) -> ArrowTable:
    return rows.join(keys.select(_KEY), _KEY, join_type="left anti") if len(keys) else rows


class ObsoleteHours:
    """Each change is idempotent, and its caller holds the maintenance lock."""

    def __init__(self, directory: Path, readings: ParquetTable) -> None:
        self._path, self._readings = directory / "obsolete_hours.parquet", readings

    def filter_readings(self, rows: ArrowTable) -> ArrowTable:
        """Return the `rows` of the readings table that are not obsolete, in any order."""
        return _subtract_keys(rows, self._read())

    def add_station(self, station_id: str, first_time: int) -> None:
        """Mark the station's archived hours from `first_time`, in Unix seconds."""
        others = self._read().filter(pc.field("station") != station_id)
        added = self._readings.read(first_time, None, [station_id], _KEY)
        parquet_table.write_parquet_file(self._path, pa.concat_tables([others, added]))

    def remove_readings(self, rows: ArrowTable) -> None:
        """Unmark the hours of `rows`, which have arrived since the reset."""
        if len(keys := self._read()) and len(remaining := _subtract_keys(keys, rows)) < len(keys):
            parquet_table.write_parquet_file(self._path, remaining)

    def rename_station(self, old_id: str, new_id: str) -> None:
        """Call before the readings are renamed. An hour that `new_id` has keeps its status."""
        keys, is_old = self._read(), pc.field("station") == old_id
        if len(moved := replace_station_ids(keys.filter(is_old), {old_id: new_id})):
            moved = _subtract_keys(moved, self._readings.read(None, None, [new_id], _KEY))
            keys = pa.concat_tables([keys.filter(~is_old), moved])
            parquet_table.write_parquet_file(self._path, keys)

    def _read(self) -> ArrowTable:
        if not self._path.exists():
            return _SCHEMA.empty_table()
        return parquet_table.read_parquet_file(self._path, _SCHEMA)
