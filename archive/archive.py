"""The archive directory and its Parquet tables, which docs/reference/archive.md describes."""

import json
import time
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Final

import pyarrow as pa
import pyarrow.compute as pc

from smogcast.archive.forecasts import FORECASTS_SPEC
from smogcast.archive.masked_readings import MaskedReadingsTable
from smogcast.archive.observations import READINGS_SPEC, WEATHER_SPEC
from smogcast.archive.obsolete_hours import ObsoleteHours
from smogcast.archive.origin_index import OriginIndex
from smogcast.archive.parquet_table import ArrowTable, ParquetTable, to_unix_seconds
from smogcast.archive.published_messages import ALERTS_SPEC, BULLETINS_SPEC
from smogcast.archive.station_ledger import LedgerFile
from smogcast.archive.verification import SKILL_SPEC
from smogcast.archive.write_ahead_log import WriteAheadLog
from smogcast.domain.event_time import compute_event_time
from smogcast.domain.serialization import check_format_version, wrap_decode_errors
from smogcast.domain.station_events import StationControl
from smogcast.domain.timestamps import DAY
from smogcast.domain.variables import VARIABLES, Pollutant
from smogcast.runtime.filesystem import write_atomically

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION: Final = 1
METADATA_FILE: Final = "archive.json"


def convert_readings(rows: ArrowTable) -> pd.DataFrame:
    """Convert rows of the readings table to a data frame sorted by time, without empty rows."""
    ordered = rows.sort_by([("time", "ascending"), ("station", "ascending")])
    table: pd.DataFrame = ordered.to_pandas().astype(dict.fromkeys(VARIABLES, "float32"))
    return table.dropna(how="all", subset=list(VARIABLES), ignore_index=True)


class Archive:
    """Opening writes nothing, and a missing directory is an empty archive."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.work_directory = directory, directory / "_work"
        self.readings_table = MaskedReadingsTable(directory)
        self.unmasked_readings_table = ParquetTable(directory, READINGS_SPEC)
        self.weather_table = ParquetTable(directory, WEATHER_SPEC)
        self.forecasts_table = ParquetTable(directory, FORECASTS_SPEC)
        self.skill_table = ParquetTable(directory, SKILL_SPEC)
        self.alerts_table = ParquetTable(directory, ALERTS_SPEC)
        self.bulletins_table = ParquetTable(directory, BULLETINS_SPEC)
        self.ledger_file = LedgerFile(directory)
        self.origin_index = OriginIndex(self.work_directory, self.forecasts_table)
        self.obsolete_hours = ObsoleteHours(self.work_directory, self.unmasked_readings_table)
        self.lock_path = self.work_directory / "upkeep.lock"
        """Held by whoever changes the tables."""
        self._metadata_path = directory / METADATA_FILE
        if self._metadata_path.exists():
            self.get_or_create_id()

    def get_or_create_id(self) -> str:
        """Return the archive's unique id. Raises CorruptStateError for an unsupported format."""
        if not self._metadata_path.exists():
            metadata = {"format": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]}
            with suppress(FileExistsError):
                write_atomically(self._metadata_path, json.dumps(metadata).encode(), exclusive=True)
        with wrap_decode_errors(str(self._metadata_path)):
            stored = json.loads(self._metadata_path.read_bytes())
            check_format_version(stored["format"], FORMAT_VERSION)
            return str(stored["id"])

    def record_recovery(self) -> None:
        write_atomically(self.work_directory / "recovered", str(time.time_ns() // 10**6).encode())

    def read_recovery_time_ms(self) -> int:
        """Return the last recovery's Unix time, or 0. Partitioning may have differed before it."""
        with suppress(FileNotFoundError):
            return int((self.work_directory / "recovered").read_bytes())
        return 0

    def list_logged_tables(self) -> list[ParquetTable]:
        """List the tables that are copied from a topic, in the order of compaction."""
        outputs = self.forecasts_table, self.alerts_table, self.bulletins_table
        return [self.readings_table, self.weather_table, *outputs]

    def read_station_controls(self) -> dict[str, StationControl]:
        """Return the effect of the station events that have been compacted."""
        return dict(self.ledger_file.read().controls)

    def get_write_ahead_log(self, table: ParquetTable) -> WriteAheadLog:
        return WriteAheadLog(self.work_directory / table.spec.name, table.spec)

    def get_event_time(self) -> int | None:
        """Return the network's event time, or None if no forecast has a plausible origin."""
        retired_ids = pa.array(list(self.ledger_file.read().retired_at), pa.string())
        index = self.origin_index.read().filter(~pc.field("station").isin(retired_ids))
        origins, issued_at = to_unix_seconds(index["origin"]), to_unix_seconds(index["issued_at"])
        return compute_event_time(origins, issued_at, time.time())

    def read_readings(
        self,
        first: int | None = None,
        last: int | None = None,
        stations: Collection[str] | None = None,
    ) -> pd.DataFrame:
        """Return `station`, `time` and the variables, from `first` to `last` inclusive."""
        return convert_readings(self.readings_table.read(first, last, stations))

    def read_forecasts(
        self,
        first: int | None = None,
        last: int | None = None,
        stations: Collection[str] | None = None,
        *,
        pollutant: Pollutant,
        columns: Sequence[str] | None = None,
    ) -> ArrowTable:
        """Return the forecasts with origins from `first` to `last`, by origin and station."""
        columns = columns and list({"origin", "station", "pollutant", *columns})
        rows = self.forecasts_table.read(first, last, stations, columns)
        rows = rows.filter(pc.field("pollutant") == pollutant)
        return rows.sort_by([("origin", "ascending"), ("station", "ascending")])

    def read_bulletins(self, area: str, local_date: date) -> list[bytes]:
        """Return the published JSON of each revision of a bulletin, oldest first."""
        midnight = (local_date - date(1970, 1, 1)).days * DAY
        rows = self.bulletins_table.read(midnight, midnight, [area], ["revision", "event"])
        return [event.encode() for event in rows.sort_by("revision")["event"].to_pylist()]
