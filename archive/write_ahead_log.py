"""Rows that await compaction: one file for each batch, named by its log and offsets."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple, Protocol, cast

import pyarrow as pa

from smogcast.archive import parquet_table
from smogcast.archive.parquet_table import ArrowTable, TableSpec
from smogcast.domain.event_time import MAX_CLOCK_SKEW_SECONDS
from smogcast.domain.station_events import StationEvent, parse_station_event
from smogcast.domain.timestamps import get_record_time
from smogcast.runtime.filesystem import write_atomically

CHUNK_BYTES: Final = 16 * 2**20
_ARROW_MAGIC: Final = b"ARROW1"
_EVENT_COLUMN: Final = "station_event"


class SourceRecord(Protocol):
    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def timestamp(self) -> int: ...


class LoggedEvent(NamedTuple):
    event: StationEvent
    record_time: int
    """Unix seconds, or 0 if the record has no plausible timestamp."""
    offset: int

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> LoggedEvent:
        event = cast(StationEvent, parse_station_event(row[_EVENT_COLUMN]))
        return cls(event, get_record_time(row["sent"]) or 0, row["offset"])


def build_station_event_row(event: StationEvent) -> ArrowTable:
    """Return `rows` for `WriteAheadLog.append`, which `drain` yields as a LoggedEvent."""
    return pa.table({_EVENT_COLUMN: [event.model_dump_json(exclude={"entries"}).encode()]})


class _Entry(NamedTuple):
    first_offset: int
    last_offset: int
    partition_id: str
    """A log id and a partition number. Offsets are comparable only within one."""
    path: Path
    written_at_ms: int


class _Watermark(NamedTuple):
    """The compaction progress of one partition of one log."""

    next_offset: int = 0
    timestamp_ms: int = 0
    """The latest record timestamp, capped at the time when its entry was written."""


class WriteAheadLog:
    def __init__(self, directory: Path, spec: TableSpec) -> None:
        self._directory, self._watermarks_path = directory, directory / "merged.json"
        self._schema = pa.schema([*spec.schema, ("offset", pa.int64()), ("sent", pa.int64())])
        self._is_correctable = spec.is_correctable

    def append(self, log_id: str, records: Sequence[SourceRecord], rows: ArrowTable) -> None:
        """Write `rows` durably. `records` has each row's source record, all of one partition.

        `log_id` is part of a file name, and must change when the topic is recreated.
        """
        first, last = records[0], records[-1]
        offsets = pa.array([record.offset for record in records], pa.int64())
        timestamps = pa.array([record.timestamp for record in records], pa.int64())
        rows = rows.append_column("offset", offsets).append_column("sent", timestamps)
        name = f"{log_id}@{first.partition}+{first.offset}+{last.offset}+{last.timestamp}.journal"
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_file(buffer, rows.schema) as writer:
            writer.write_table(rows)
        write_atomically(self._directory / name, buffer.getvalue())

    def drain(self) -> Iterator[ArrowTable | LoggedEvent]:
        """Yield chunks of rows, and station events, in log order.

        An item is deleted when the next is requested.
        """
        if not (entries := self._list_in_log_order()):
            return
        watermarks = self._read_watermarks()
        chunk: list[ArrowTable] = []
        paths: list[Path] = []

        def flush_chunk() -> Iterator[ArrowTable]:
            if chunk:
                yield pa.concat_tables(chunk)
            write_atomically(self._watermarks_path, json.dumps(watermarks).encode())
            for path in paths:
                path.unlink()
            chunk.clear()
            paths.clear()

        chunk_bytes = 0
        for entry in entries:
            rows = self._read_entry(entry.path)
            if is_event := _EVENT_COLUMN in rows.column_names:
                yield from flush_chunk()
            new_rows = self._drop_redelivered(rows, entry, watermarks)
            if is_event:
                yield from map(LoggedEvent.from_row, new_rows.to_pylist())
            elif len(new_rows):
                chunk.append(new_rows.drop_columns(["offset", "sent"]))
            paths.append(entry.path)
            chunk_bytes += rows.nbytes
            if is_event or chunk_bytes >= CHUNK_BYTES or entry is entries[-1]:
                yield from flush_chunk()
                chunk_bytes = 0

    def is_empty(self) -> bool:
        return not any(self._directory.glob("*.journal"))

    def _read_entry(self, path: Path) -> ArrowTable:
        """Read an Arrow IPC file, or the Parquet file of an earlier version."""
        if not (content := path.read_bytes()).startswith(_ARROW_MAGIC):
            return parquet_table.read_parquet_file(path, self._schema)
        with parquet_table.wrap_corruption_errors(path):
            rows = pa.ipc.open_file(content).read_all()
            rows.validate(full=True)
            is_event = _EVENT_COLUMN in rows.column_names
            return rows if is_event else parquet_table.conform_rows(rows, self._schema)

    def _drop_redelivered(
        self, rows: ArrowTable, entry: _Entry, watermarks: dict[str, _Watermark]
    ) -> ArrowTable:
        """Filter out records that were merged before, and advance the entry's watermark.

        Records are redelivered after a crash or a rebalance, and would undo later corrections.
        """
        if not self._is_correctable:
            return rows  # The merge keeps the first row for each key.
        watermark = watermarks.get(entry.partition_id, _Watermark())
        timestamps = rows["sent"].to_numpy()
        is_new = rows["offset"].to_numpy() >= watermark.next_offset
        # A log that is restored from a backup keeps its id, and reuses offsets for later records.
        is_new |= (timestamps > watermark.timestamp_ms) & (timestamps <= entry.written_at_ms)
        if is_new.any():
            latest_ms = min(int(timestamps.max()), entry.written_at_ms)
            watermarks[entry.partition_id] = _Watermark(
                entry.last_offset + 1, max(latest_ms, watermark.timestamp_ms)
            )
        return rows if is_new.all() else rows.filter(is_new)

    def _read_watermarks(self) -> dict[str, _Watermark]:
        path, limit_ms = self._watermarks_path, (time.time() + MAX_CLOCK_SKEW_SECONDS) * 1000
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        # An earlier version stored uncapped timestamps, such as one in microseconds.
        return {
            partition_id: _Watermark(offset, timestamp_ms if timestamp_ms <= limit_ms else 0)
            for partition_id, (offset, timestamp_ms) in stored.items()
        }

    def _list_in_log_order(self) -> list[_Entry]:
        """List entries by offset, with those of a deleted topic before those of its successor."""
        # A listing can omit a concurrently created file but include a later one. A second listing
        # includes every file that precedes those of the first.
        max_offsets = {entry.partition_id: entry.first_offset for entry in self._list_entries()}
        entries = [
            entry
            for entry in self._list_entries()
            if entry.first_offset <= max_offsets.get(entry.partition_id, -1)
        ]
        started_at_ms = {entry.partition_id: entry.written_at_ms for entry in reversed(entries)}
        return sorted(entries, key=lambda entry: started_at_ms[entry.partition_id])

    def _list_entries(self) -> list[_Entry]:
        entries = []
        for name in os.listdir(self._directory) if self._directory.exists() else ():  # noqa: PTH208
            if name.endswith(".journal"):
                partition_id, first, last, _ = name.rsplit("+", 3)
                path = self._directory / name
                written_at_ms = path.stat().st_mtime_ns // 10**6
                entries.append(_Entry(int(first), int(last), partition_id, path, written_at_ms))
        return sorted(entries)
