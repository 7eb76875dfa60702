"""kafka-python's clients, configured to lose no record and to read only committed ones."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Final, NamedTuple

from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaError
from kafka.partitioner.default import murmur2

from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import LogRestartedError, TransientConnectionError
from smogcast.streaming.kafka import workarounds
from smogcast.streaming.kafka.connection import build_client_options, check_access
from smogcast.streaming.kafka.errors import is_fatal
from smogcast.streaming.kafka.record_decoding import install_record_decoder
from smogcast.streaming.kafka.record_encoding import fill_open_batch
from smogcast.streaming.records import Message, Record

REQUEST_TIMEOUT_MS: Final = 15_000
ACCESS_CHECK_INTERVAL_SECONDS: Final = 10
DEFAULT_BATCH_BYTES: Final = 256 * 1024
"""Every topic's `max.message.bytes` must allow it."""
MAX_BATCH_BYTES: Final = 1_000_000
"""Under Kafka's default limits for a request and for a partition's share of a fetch."""


class TopicMetadata(NamedTuple):
    name: str
    partition_count: int
    id: str
    """Changes when the topic is deleted and created again."""

    @property
    def topic_partitions(self) -> list[TopicPartition]:
        return [self.get_topic_partition(index) for index in range(self.partition_count)]

    def get_topic_partition(self, partition: int) -> TopicPartition:
        return TopicPartition(self.name, partition)


type TopicOffsets = dict[TopicPartition, int]
type Topics = Mapping[str, TopicMetadata]
"""Indexed by the name without the prefix."""


@lru_cache(maxsize=2**18)
def compute_partition(key: bytes, partition_count: int) -> int:
    """Match the default partitioner of the Java client and of kafka-python."""
    return int(murmur2(key) & 0x7FFFFFFF) % partition_count


def create_consumer(settings: Settings, **overrides: Any) -> Any:
    options = build_client_options(settings) | {
        "isolation_level": "read_committed",
        "enable_auto_commit": False,
        "auto_offset_reset": "earliest",
        "allow_auto_create_topics": False,
        "metrics_enabled": False,
        "fetch_max_wait_ms": 1000,  # Halves idle traffic, and adds no latency.
        "max_poll_records": settings.batch,
    }
    consumer = KafkaConsumer(**options | overrides)
    install_record_decoder(consumer)
    return consumer


class RecordReader:
    """Polls a consumer of `topic`, and detects the failures that kafka-python does not report."""

    def __init__(self, consumer: Any, topic: TopicMetadata, settings: Settings) -> None:
        self._consumer, self._topic, self._settings = consumer, topic, settings
        self._connected_at = time.monotonic()

    def poll(self, timeout_seconds: float) -> list[Record]:
        """Raises ConfigurationError if the brokers no longer accept the credentials."""
        batches = self._consumer.poll(timeout_seconds * 1000)
        if workarounds.is_connected(self._consumer):
            self._connected_at = time.monotonic()
        elif time.monotonic() - self._connected_at > ACCESS_CHECK_INTERVAL_SECONDS:
            with suppress(TransientConnectionError):  # The consumer reconnects by itself.
                check_access(self._settings)
            self._connected_at = time.monotonic()
        return [record for batch in batches.values() for record in batch]

    def check_topic_unchanged(self, *, allow_missing: bool = False) -> None:
        """Raise TransientConnectionError if the topic's id or partition count has changed."""
        name, expected_count, expected_id = self._topic
        partition_count, topic_id = workarounds.get_cached_metadata(self._consumer, name)
        if partition_count and topic_id != expected_id:
            raise LogRestartedError(name)
        if partition_count != expected_count and (partition_count or not allow_missing):
            raise TransientConnectionError(
                f"{name} has changed from {expected_count} partitions to {partition_count}"
            )


class MessageSender:
    def __init__(
        self,
        settings: Settings,
        topics: Topics,
        batch_bytes: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        """`batch_bytes` replaces `DEFAULT_BATCH_BYTES`, by the topic's name with the prefix."""
        self._topics, self._batch_bytes = topics, batch_bytes or {}
        self.producer = KafkaProducer(
            **build_client_options(settings),
            allow_auto_create_topics=False,
            metrics_enabled=False,
            batch_size=DEFAULT_BATCH_BYTES,
            linger_ms=100,  # Every send ends in a flush, so no record waits this long.
            max_block_ms=REQUEST_TIMEOUT_MS,
            **options,
        )
        workarounds.retry_requests_after_coordinator_loss(self.producer)
        workarounds.disable_batch_splits(self.producer)

    def send(self, messages: Sequence[Message]) -> list[Any]:
        """Block until all `messages` are acknowledged.

        Returns the RecordMetadata of some of them, which for each partition ends with its last.
        """
        groups: defaultdict[tuple[str, int | None], list[Message]] = defaultdict(list)
        # A message without a key can go to any partition, so only the producer can group them.
        is_keyed = all(message.key is not None for message in messages)
        for message in messages:
            name, partition_count, _ = self._topics[message.topic]
            partition = compute_partition(message.key, partition_count) if is_keyed else None
            groups[name, partition].append(message)
        futures = [
            future
            for (name, partition), group in groups.items()
            for future in self._enqueue_messages(name, partition, group)
        ]
        self.producer.flush()
        # A flush also returns when a send has failed.
        failed = [future for future in futures if not future.succeeded()]
        # Fatal errors first: the other records of a refused batch fail with a generic error.
        for future in sorted(failed, key=lambda future: not is_fatal(future.exception)):
            future.get(REQUEST_TIMEOUT_MS / 1000)
        return [future.value for future in futures]

    def close(self) -> None:
        with suppress(KafkaError):
            self.producer.close(timeout=1)

    def _enqueue_messages(
        self, topic_name: str, partition: int | None, messages: Sequence[Message]
    ) -> Iterator[Any]:
        """Yield at least one future for each of the producer's batches."""
        index, batch_bytes = 0, self._batch_bytes.get(topic_name, DEFAULT_BATCH_BYTES)
        while index < len(messages):
            _, key, value, timestamp, _ = messages[index]
            yield (future := self.producer.send(topic_name, value, key, None, partition, timestamp))
            index += 1
            # The last message gets a future of its own, for its offset.
            following = range(index, len(messages) - 1)
            if following and partition is not None and timestamp is None:
                remaining = map(messages.__getitem__, following)
                index += fill_open_batch(self.producer, future, remaining, batch_bytes)
