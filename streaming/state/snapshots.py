"""Copies of a stage's checkpoints on disk. After Redis loses its data, only their tail is replayed.

A snapshot is the state at an offset, and a stage is deterministic, so a snapshot and the records
after it give the state that the whole log would. Snapshots are a cache: a bad one is ignored.
"""

import struct
import time
from collections.abc import Iterator, Mapping
from compression import zstd
from pathlib import Path
from typing import Final

import structlog

from smogcast.domain.serialization import join_parts, split_parts
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS
from smogcast.runtime.filesystem import remove_temporary_files, write_atomically
from smogcast.streaming.records import StoredState
from smogcast.streaming.state.store import RedisStateStore

log = structlog.get_logger()
FORMAT_VERSION: Final = 1
MAX_AGE_SECONDS: Final = WINDOW_HOURS * HOUR
"""For this long, the log has a snapshot's tail, and a rebuild after `recover` is refused."""
MIN_TAIL_RECORDS: Final = 5000
TAIL_RECORDS_PER_ENTRY: Final = 8
"""A station has two to four entries, so this is about a day of its readings."""
_HEADER: Final = struct.Struct("<Bqq")
"""The format version, the offset, and the Unix time in seconds at which it was written."""
_COMPRESSION_OPTIONS: Final[Mapping[int, int]] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class SnapshotDirectory:
    """Has one file for each consumer group and partition."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load_snapshot(self, store: RedisStateStore, partition: int, max_offset: int) -> StoredState:
        """Return the snapshot if it is of the log of `store` and at most at `max_offset`."""
        path = self._get_path(store, partition)
        try:
            if (offset := _read_offset(path, store)) is None or offset > max_offset:
                return StoredState()
            content = memoryview(path.read_bytes())
            parts = split_parts(zstd.decompress(content[len(_encode_header(store, 0)) :]))
            entries = {name.decode(): data for name, data in zip(parts, parts, strict=True)}
        except (OSError, ValueError, struct.error, zstd.ZstdError) as error:
            log.warning("ignored a snapshot", path=str(path), reason=str(error))
            return StoredState()
        # The file may have been replaced since its header was read.
        is_unchanged = _HEADER.unpack_from(content)[1] == offset
        return StoredState(offset, entries) if is_unchanged else StoredState()

    def save_due_snapshots(self, store: RedisStateStore, partition_count: int) -> Iterator[int]:
        """Save and yield each partition whose snapshot has a long tail. Raises OSError."""
        for partition in range(partition_count):
            path, stored_offset = self._get_path(store, partition), store.get_offset(partition) or 0
            tail_length = abs(stored_offset - (_read_offset(path, store) or 0))
            limit = max(MIN_TAIL_RECORDS, TAIL_RECORDS_PER_ENTRY * store.count_entries(partition))
            if tail_length > limit and self.save_snapshot(store, partition):
                yield partition

    def save_snapshot(self, store: RedisStateStore, partition: int) -> bool:
        """Return False if the partition has no checkpoint, or stores one during the read.

        It does not retry, which under a backlog would read Redis without pause. Raises OSError.
        """
        offset, entries = store.try_load(partition) or StoredState()
        if offset is None:
            return False
        body = join_parts(part for name, data in entries.items() for part in (name.encode(), data))
        content = _encode_header(store, offset) + zstd.compress(body, options=_COMPRESSION_OPTIONS)
        write_atomically(self._get_path(store, partition), content)
        remove_temporary_files(self._directory)
        return True

    def _get_path(self, store: RedisStateStore, partition: int) -> Path:
        return self._directory / f"{store.group}-{partition}.snapshot"


def _encode_header(store: RedisStateStore, offset: int) -> bytes:
    fields = _HEADER.pack(FORMAT_VERSION, offset, int(time.time()))
    return fields + join_parts([store.source_id.encode()])


def _read_offset(path: Path, store: RedisStateStore) -> int | None:
    """Return None if the file is absent, truncated, too old, or of another log or version."""
    expected_header = _encode_header(store, 0)
    try:
        with path.open("rb") as file:
            header = file.read(len(expected_header))
    except FileNotFoundError:
        return None
    if header[_HEADER.size :] != expected_header[_HEADER.size :]:
        return None
    version, offset, written_at = _HEADER.unpack_from(header)
    is_usable = version == FORMAT_VERSION and time.time() - written_at < MAX_AGE_SECONDS
    return int(offset) if is_usable else None
