"""A stage's state in Redis, with the input offset that it reflects."""

import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any, Final

from redis import RedisCluster

from smogcast.domain.errors import CorruptStateError
from smogcast.streaming.errors import LogDiscontinuityError
from smogcast.streaming.records import Checkpoint, Counts, Patch, StoredState
from smogcast.streaming.redis_client import get_many, translate_redis_errors
from smogcast.streaming.state.counters import CounterWriter
from smogcast.streaming.state.heartbeat import HEARTBEAT_TTL_SECONDS
from smogcast.streaming.state.keys import (
    PartitionKeys,
    build_checkpoint_key,
    build_entry_key,
    build_group_id,
)

_CHECKPOINT_SCRIPT: Final = Path(__file__).with_name("checkpoint.lua").read_text(encoding="utf-8")
_MGET_BATCH_SIZE: Final = 256
_PATCHES_PER_CHUNK: Final = 256
"""Redis limits the size of one argument, and a snapshot can hold a whole partition."""
_NAME_HEADER: Final = struct.Struct("<I")
_DATA_HEADER: Final = struct.Struct("<iI")


def _encode_patches(patches: Iterable[Patch]) -> bytes:
    """Return a chunk for checkpoint.lua. redis-py spends over a microsecond on each argument."""
    parts: list[bytes] = []
    for name, byte_offset, data in patches:
        key = name.encode()
        header = _DATA_HEADER.pack(-1 if byte_offset is None else byte_offset, len(data))
        parts += _NAME_HEADER.pack(len(key)), key, header, data
    return b"".join(parts)


def format_source_id(topic_name: str, topic_id: str | None = None, partition_count: int = 1) -> str:
    """Identify a Kafka topic or, without `topic_id`, a Redis stream.

    Checkpoints store this text and are refused if it differs, so it must never be reworded.
    """
    if topic_id is None:
        return f"the Redis stream {topic_name}"
    return f"{topic_name} (id {topic_id}, {partition_count} partitions)"


class RedisStateStore:
    """`source_id` identifies the log that the offsets refer to."""

    def __init__(self, client: Any, namespace: str, stage: str, topic: str, source_id: str) -> None:
        self.client, self.source_id = client, source_id
        self.stage, self.topic, self.group = stage, topic, build_group_id(namespace, stage)
        self._counters = CounterWriter(namespace, stage, topic)
        self._script = client.register_script(_CHECKPOINT_SCRIPT)

    def load(self, partition: int) -> StoredState:
        """Return a consistent snapshot of the entries and their offset."""
        while (state := self.try_load(partition)) is None:
            pass  # The partition's previous owner has written in between.
        return state

    def try_load(self, partition: int) -> StoredState | None:
        """Like `load`, but return None if a checkpoint was stored during the read."""
        offset = self.get_offset(partition)
        expected_count, entries = self._fetch_entries(partition)
        if self.get_offset(partition) != offset:
            return None
        if offset is None:
            return StoredState()
        if len(entries) < expected_count:
            raise CorruptStateError(
                f"Redis has evicted {expected_count - len(entries)} of {expected_count} state "
                "entries. Set its maxmemory-policy to noeviction, and delete the key "
                f"{build_checkpoint_key(self.group, partition)} to have them rebuilt."
            )
        return StoredState(offset, entries)

    def get_offset(self, partition: int) -> int | None:
        """Return the checkpoint's offset. Raises LogDiscontinuityError if it is of another log."""
        source_id, offset = self.get_source_and_offset(partition)
        if source_id not in (None, self.source_id):
            raise LogDiscontinuityError(
                f"The state of {self.group} in Redis was built from {source_id}, but it now reads "
                f"{self.source_id}"
            )
        return offset

    def get_recoverable_offset(self, partition: int) -> int | None:
        """Return the stored offset if it refers to this topic, whatever its partition count was."""
        source_id, offset = self.get_source_and_offset(partition)
        is_same_log = source_id and source_id.split(",")[0] == self.source_id.split(",")[0]
        return offset if is_same_log else None

    @translate_redis_errors()
    def get_source_and_offset(self, partition: int) -> tuple[str | None, int | None]:
        key = build_checkpoint_key(self.group, partition)
        source_id, offset = self.client.hmget(key, "source", "offset")
        return (None, None) if offset is None else (source_id.decode(), int(offset))

    @translate_redis_errors()
    def save(
        self,
        checkpoint: Checkpoint,
        stream_names: Sequence[str] = (),
        outputs: Iterable[tuple[int, bytes, bytes]] = (),
        revision: int | None = None,
    ) -> bool:
        """Store `checkpoint` atomically. Return False if its `previous_offset` is out of date.

        The same script appends `outputs`, each (index in `stream_names`, key, value).
        If `revision` is given, it must equal the stored revision, which is then incremented. This
        detects a concurrent commit that did not advance the offset, such as a timer's.
        """
        partition, previous_offset, offset, patches, is_snapshot = checkpoint
        chunks = [*map(_encode_patches, batched(patches, _PATCHES_PER_CHUNK, strict=False))]
        header = [previous_offset, offset, self.source_id, int(is_snapshot)]
        header += [int(time.time() * 1000), revision, len(chunks)]
        arguments: list[Any] = ["" if value is None else value for value in header]
        arguments += chain(chunks, *outputs)
        keys = PartitionKeys(self.group, partition)
        script_keys = [keys.checkpoint, keys.entry_names, *stream_names]
        if isinstance(self.client, RedisCluster):
            # During a slot migration, Redis then refuses the script instead of failing midway.
            script_keys += {build_entry_key(keys.checkpoint, patch.name) for patch in patches}
        return bool(self._script(script_keys, arguments))

    @translate_redis_errors()
    def load_revision(self, partition: int) -> int:
        """Return the number of commits, creating the field so that its loss fails the next one."""
        return int(self.client.hincrby(build_checkpoint_key(self.group, partition), "revision", 0))

    @translate_redis_errors()
    def send_heartbeat(self, positions: Mapping[int, int], counts: Counts) -> dict[int, int | None]:
        """Mark the partitions in `positions` as served, and return their stored offsets."""
        pipeline = self.client.pipeline(transaction=False)
        for partition in positions:
            keys = PartitionKeys(self.group, partition)
            pipeline.set(keys.heartbeat, 1, ex=HEARTBEAT_TTL_SECONDS)
            pipeline.hget(keys.checkpoint, "offset")
        self._counters.queue_update(pipeline, positions, counts)
        replies = zip(positions, pipeline.execute()[1::2], strict=False)
        return {partition: None if offset is None else int(offset) for partition, offset in replies}

    @translate_redis_errors()
    def count_entries(self, partition: int) -> int:
        return int(self.client.scard(PartitionKeys(self.group, partition).entry_names))

    def read_entries(self, partition: int) -> dict[str, bytes]:
        """Return the entries that exist, without checking their source or completeness."""
        return self._fetch_entries(partition)[1]

    @translate_redis_errors()
    def read_across_partitions(
        self, partitions: Sequence[int], entry_names: Sequence[str]
    ) -> list[list[bytes]]:
        """Return, for each of `entry_names`, the values that exist in `partitions`."""
        prefixes = [build_checkpoint_key(self.group, partition) for partition in partitions]
        keys = [build_entry_key(prefix, name) for name in entry_names for prefix in prefixes]
        values = iter(get_many(self.client, keys))
        return [[*filter(None, islice(values, len(partitions)))] for _ in entry_names]

    @translate_redis_errors()
    def list_partitions(self) -> set[int]:
        """Return the partitions that have a checkpoint."""
        pattern = build_checkpoint_key(self.group, "*")
        prefix, _, suffix = pattern.rpartition("*")
        keys = self.client.scan_iter(pattern, count=10_000)
        indices = (key.decode().removeprefix(prefix).removesuffix(suffix) for key in keys)
        return {int(index) for index in indices if index.isdigit()}

    @translate_redis_errors()
    def delete_partition(self, partition: int) -> None:
        _, offset = self.get_source_and_offset(partition)
        self.save(Checkpoint(partition, offset, 0, [], is_snapshot=True))
        self.client.delete(build_checkpoint_key(self.group, partition))

    @translate_redis_errors()
    def _fetch_entries(self, partition: int) -> tuple[int, dict[str, bytes]]:
        """Return the number of registered entries, and those that exist."""
        keys = PartitionKeys(self.group, partition)
        names = [name.decode() for name in self.client.smembers(keys.entry_names)]
        values = []
        for batch in batched(names, _MGET_BATCH_SIZE, strict=False):
            values += self.client.mget(build_entry_key(keys.checkpoint, name) for name in batch)
        return len(names), {name: data for name, data in zip(names, values, strict=True) if data}
