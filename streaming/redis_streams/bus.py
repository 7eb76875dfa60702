"""The Bus on Redis Streams."""

import time
from collections.abc import Container, Iterator, Sequence
from typing import Any

from redis import RedisCluster

from smogcast.domain.errors import ConfigurationError
from smogcast.runtime.settings import Settings
from smogcast.streaming.records import NO_RESTORE_CHECKS, Message, Offsets, Record, RestorePolicy
from smogcast.streaming.redis_client import translate_redis_errors
from smogcast.streaming.redis_streams.consumer import StreamFollower, StreamSubscription
from smogcast.streaming.redis_streams.retention import (
    BACKPRESSURE_TOPICS,
    StreamLimits,
    StreamRetention,
)
from smogcast.streaming.redis_streams.stream_log import StreamLog, read_end_offset
from smogcast.streaming.state.keys import build_group_id
from smogcast.streaming.state.store import RedisStateStore, format_source_id
from smogcast.streaming.topics import FORECASTER, READINGS, RETENTION_DAYS


class RedisStreamsBus:
    """Each topic is one stream. It closes `client`."""

    def __init__(self, client: Any, settings: Settings) -> None:
        if isinstance(client, RedisCluster):  # One script writes a stage's state and every topic.
            raise ConfigurationError(
                "A Redis Cluster can hold the stages' state, but not the topics. Set "
                "SMOGCAST_KAFKA too, or give SMOGCAST_REDIS a single server."
            )
        self.client, self.settings, self.limits = client, settings, StreamLimits()
        self._connected_at = time.monotonic()
        self._subscribed_log_ids: dict[str, str] = {}

    def get_topic_name(self, topic: str) -> str:
        return f"{self.settings.topic_prefix}.{topic}"

    def get_partition(self, key: bytes, topic: str = READINGS) -> int:
        return 0

    def get_partition_count(self, topic: str) -> int:
        return 1

    @translate_redis_errors()
    def send(self, messages: Sequence[Message]) -> dict[int, int]:
        # Stages commit without backpressure, so producers also wait for the downstream topics.
        for topic in BACKPRESSURE_TOPICS:
            self._open_retention(topic).wait_for_capacity()
        now_ms = int(time.time() * 1000)
        pipeline = self.client.pipeline()
        for topic, key, value, timestamp, _ in messages:
            fields = ("t", timestamp or now_ms, "k", key or b"", "v", value)
            pipeline.execute_command("XADD", self.get_topic_name(topic), "0-*", *fields)
        entry_ids = pipeline.execute()
        return {0: int(entry_ids[-1][2:])} if entry_ids else {}

    def read_remote_state(
        self, stage: str, topic: str, entry_names: Sequence[str], skipped_partitions: Container[int]
    ) -> list[list[bytes]]:
        remote = [] if 0 in skipped_partitions else [0]
        return self.open_store(stage, topic).read_across_partitions(remote, entry_names)

    def subscribe(
        self,
        stage: str,
        topic: str,
        *,
        exclusive: bool = False,
        restore_policy: RestorePolicy = NO_RESTORE_CHECKS,
    ) -> StreamSubscription:
        """`restore_policy` does not apply, because the log and the state share one Redis."""
        stream = self._open_log(topic)
        self._subscribed_log_ids[topic] = stream.id
        return StreamSubscription(self, stream, self.open_store(stage, topic), exclusive=exclusive)

    def follow_topic(self, topic: str, *, from_start: bool) -> StreamFollower:
        stream = self._open_log(topic)
        return StreamFollower(stream, 0 if from_start else stream.get_end_offset())

    def read_history(self, topic: str, start_offsets: Offsets | None = None) -> Iterator[Record]:
        follower = StreamFollower(self._open_log(topic), (start_offsets or {}).get(0, 0))
        while records := follower.poll(0):
            yield from records

    def get_log_id(self, topic: str) -> str:
        return self._subscribed_log_ids.get(topic) or self._open_log(topic).id

    def get_end_offsets(self, topic: str) -> dict[int, int]:
        return {0: read_end_offset(self.client, self.get_topic_name(topic))}

    def close(self) -> None:
        self.client.close()

    def trim_topics(self) -> None:
        """Apply every topic's age and size bounds. Called by the forecaster's subscription."""
        for topic in RETENTION_DAYS:
            self._open_retention(topic).trim_stream(time.monotonic() - self._connected_at)

    def open_store(self, stage: str, topic: str) -> RedisStateStore:
        source_id = format_source_id(self.get_topic_name(topic))
        return RedisStateStore(self.client, self.settings.namespace, stage, topic, source_id)

    def _open_log(self, topic: str) -> StreamLog:
        name = self.get_topic_name(topic)
        return StreamLog(self.client, name, self.settings.home / "streams" / name)

    def _open_retention(self, topic: str) -> StreamRetention:
        forecaster_group = build_group_id(self.settings.namespace, FORECASTER)
        return StreamRetention(topic, self._open_log(topic), forecaster_group, self.limits)
