"""The readings table as its readers see it: without the values of maintenance periods."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from smogcast.archive.observations import READINGS_SPEC
from smogcast.archive.parquet_table import ArrowTable, ParquetTable, to_unix_seconds
from smogcast.archive.station_ledger import LedgerFile
from smogcast.domain.timestamps import HOUR


class MaskedReadingsTable(ParquetTable):
    """The files keep the values, so that a cancelled maintenance period restores them."""

    def __init__(self, archive_directory: Path) -> None:
        super().__init__(archive_directory, READINGS_SPEC)
        self._ledger_file = LedgerFile(archive_directory)

    def _read_file(self, path: Path, columns: Sequence[str] | None, row_filter: Any) -> ArrowTable:
        controls = self._ledger_file.read().controls
        periods = [
            (station, *period) for station in controls for period in controls[station].maintenance
        ]
        names = list(columns or self.spec.schema.names)
        value_names = [name for name in names if name not in self.spec.key]
        if not (periods and value_names):
            return super()._read_file(path, columns, row_filter)
        rows = super()._read_file(path, [*self.spec.key, *value_names], row_filter)
        times, is_masked = to_unix_seconds(rows["time"]), np.zeros(len(rows), bool)
        first, last = int(times.min(initial=2**62)), int(times.max(initial=0))
        for station, start, end in periods:
            if start < last and first < end + HOUR:
                is_station = pc.equal(rows["station"], station).to_numpy()
                is_masked |= is_station & (times > start) & (times < end + HOUR)
        for index, name in enumerate(value_names if is_masked.any() else (), len(self.spec.key)):
            rows = rows.set_column(index, name, pc.if_else(is_masked, None, rows[name]))
        return rows.select(names)
