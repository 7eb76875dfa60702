"""An index of each station's first and latest forecast, derived from the forecasts table."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

import pyarrow as pa
import pyarrow.compute as pc

from smogcast.archive import parquet_table
from smogcast.archive.parquet_table import TIMESTAMP_TYPE, ArrowTable, ParquetTable
from smogcast.archive.station_changes import replace_station_ids
from smogcast.domain.errors import CorruptStateError
from smogcast.domain.event_time import MAX_CLOCK_SKEW_SECONDS

_TIME_COLUMNS: Final = ("first_origin", "origin", "issued_at")
_SCHEMA: Final = pa.schema({"station": pa.string()} | dict.fromkeys(_TIME_COLUMNS, TIMESTAMP_TYPE))
_SOURCE_COLUMNS: Final = ("station", "origin", "issued_at")


def _add_forecasts(index: ArrowTable, forecasts: ArrowTable) -> ArrowTable:
    # A future origin would hide the station's valid origins after its clock is corrected.
    limit = pa.scalar(int(time.time() + MAX_CLOCK_SKEW_SECONDS) * 1000, TIMESTAMP_TYPE)
    plausible = forecasts.select(_SOURCE_COLUMNS).filter(pc.field("origin") <= limit)
    added = plausible.add_column(1, "first_origin", plausible["origin"])
    return _group_by_station(pa.concat_tables([index, added]))


def _group_by_station(rows: ArrowTable) -> ArrowTable:
    grouped = rows.group_by("station", use_threads=False)
    merged = grouped.aggregate([("first_origin", "min"), ("origin", "max"), ("issued_at", "max")])
    names = "station", "first_origin_min", "origin_max", "issued_at_max"
    return pa.table([merged[name] for name in names], _SCHEMA)


class OriginIndex:
    def __init__(self, directory: Path, forecasts: ParquetTable) -> None:
        self._path, self._forecasts = directory / "origins.parquet", forecasts

    def read(self) -> ArrowTable:
        """Return `first_origin`, and the latest `origin` and `issued_at`, for each `station`.

        Scans the forecasts table if the index file is missing or corrupt.
        """
        with suppress(FileNotFoundError, CorruptStateError):
            return parquet_table.read_parquet_file(self._path, _SCHEMA)
        index = _SCHEMA.empty_table()
        for forecasts in self._forecasts.scan(columns=_SOURCE_COLUMNS):
            index = _add_forecasts(index, forecasts)
        return index

    def add_forecasts(self, forecasts: ArrowTable) -> None:
        """Idempotent. The caller holds the maintenance lock."""
        parquet_table.write_parquet_file(self._path, _add_forecasts(self.read(), forecasts))

    def rename_stations(self, aliases: Mapping[str, str]) -> None:
        """Idempotent. The caller holds the maintenance lock."""
        index = _group_by_station(replace_station_ids(self.read(), aliases))
        parquet_table.write_parquet_file(self._path, index)

    def create_if_missing(self) -> None:
        """The caller holds the maintenance lock."""
        if not self._path.exists() and self._forecasts.list_parts():
            parquet_table.write_parquet_file(self._path, self.read())
