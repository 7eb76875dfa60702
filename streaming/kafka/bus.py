"""The Bus on Kafka, and the maintenance operations that only Kafka needs."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache
from typing import Any

from kafka import KafkaAdminClient, TopicPartition
from kafka.errors import TopicAuthorizationFailedError

from smogcast.runtime.settings import Settings
from smogcast.streaming.kafka import clients, topic_admin, transactions
from smogcast.streaming.kafka.connection import build_client_options, check_access
from smogcast.streaming.kafka.consumer import KafkaFollower, KafkaSubscription
from smogcast.streaming.kafka.errors import translate_kafka_errors
from smogcast.streaming.kafka.offsets import OffsetManager
from smogcast.streaming.records import NO_RESTORE_CHECKS, Message, Offsets, Record, RestorePolicy
from smogcast.streaming.state.keys import build_group_id
from smogcast.streaming.state.store import RedisStateStore, format_source_id
from smogcast.streaming.topics import FORECASTER, FORECASTS, READINGS, RETENTION_DAYS


class KafkaBus:
    @translate_kafka_errors()
    def __init__(self, settings: Settings, connect_redis: Callable[[], Any]) -> None:
        """Create any missing topics. `connect_redis` is called only when stage state is needed."""
        self._settings, self._get_redis = settings, cache(connect_redis)
        self._sender: clients.MessageSender | None = None
        self._topics: dict[str, clients.TopicMetadata] = {}
        # Before any client exists: one that fails to start leaks its thread.
        check_access(settings, probe_tls=True)
        with self._connect_admin() as admin:
            topic_admin.check_broker_apis(admin)
            existing_names = admin.list_topics()
            for topic in RETENTION_DAYS:
                name = self.get_topic_name(topic)
                if name not in existing_names:
                    topic_admin.create_topic(admin, topic, name, settings)
                self._topics[topic] = topic_admin.describe_topic(admin, name)

    def get_topic_name(self, topic: str) -> str:
        return f"{self._settings.topic_prefix}.{topic}"

    def get_log_id(self, topic: str) -> str:
        return self._topics[topic].id

    def get_partition(self, key: bytes, topic: str = READINGS) -> int:
        return clients.compute_partition(key, self._topics[topic].partition_count)

    def get_partition_count(self, topic: str) -> int:
        return self._topics[topic].partition_count

    @translate_kafka_errors()
    def send(self, messages: Sequence[Message]) -> dict[int, int]:
        self._sender = self._sender or clients.MessageSender(self._settings, self._topics)
        return {sent.partition: sent.offset + 1 for sent in self._sender.send(messages)}

    def read_remote_state(
        self, stage: str, topic: str, entry_names: Sequence[str], skipped_partitions: Container[int]
    ) -> list[list[bytes]]:
        partitions = range(self.get_partition_count(topic))
        remote = [partition for partition in partitions if partition not in skipped_partitions]
        return self.open_store(stage, topic).read_across_partitions(remote, entry_names)

    @translate_kafka_errors()
    def subscribe(
        self,
        stage: str,
        topic: str,
        *,
        exclusive: bool = False,
        restore_policy: RestorePolicy = NO_RESTORE_CHECKS,
    ) -> KafkaSubscription:
        """A consumer group is always exclusive."""
        name, batch_bytes = self.get_topic_name(topic), {}
        with self._connect_admin() as admin:
            if stage == FORECASTER:
                output_name = self.get_topic_name(FORECASTS)
                batch_bytes[output_name] = topic_admin.fetch_batch_bytes(admin, output_name)
            if changes := topic_admin.check_topic_config(admin, topic, name):
                topic_admin.upgrade_topic_config(admin, name, changes)
        store = self.open_store(stage, topic)
        return KafkaSubscription(self._settings, self._topics, store, restore_policy, batch_bytes)

    @translate_kafka_errors()
    def follow_topic(self, topic: str, *, from_start: bool) -> KafkaFollower:
        return KafkaFollower(self._settings, self._topics[topic], from_start=from_start)

    def read_history(self, topic: str, start_offsets: Offsets | None = None) -> Iterator[Record]:
        with translate_kafka_errors():
            # The last stable offset would exclude everything after the first open transaction.
            end_offsets = self._fetch_end_offsets(topic, "read_uncommitted")
            if any(end_offsets.values()):
                with closing(self.follow_topic(topic, from_start=True)) as follower:
                    follower.skip_to(start_offsets or {})
                    yield from follower.read_until(end_offsets)

    @translate_kafka_errors()
    def get_end_offsets(self, topic: str) -> dict[int, int]:
        end_offsets = self._fetch_end_offsets(topic, "read_committed")
        return {partition.partition: offset for partition, offset in end_offsets.items()}

    def close(self) -> None:
        if self._sender:
            self._sender.close()

    def open_store(self, stage: str, topic: str) -> RedisStateStore:
        name, partition_count, topic_id = self._topics[topic]
        source_id = format_source_id(name, topic_id, partition_count)
        return RedisStateStore(self._get_redis(), self._settings.namespace, stage, topic, source_id)

    @translate_kafka_errors()
    def open_offsets(self, stage: str, topic: str, restore_policy: RestorePolicy) -> OffsetManager:
        """Access the offsets of `stage` without joining its group. The caller closes the result."""
        store = self.open_store(stage, topic)
        consumer = clients.create_consumer(self._settings, group_id=store.group)
        return OffsetManager(consumer, self._settings, self._topics, store, restore_policy)

    @translate_kafka_errors()
    def check_topic_configs(self) -> dict[str, dict[str, str]]:
        """Validate every topic, and return the recommended changes by topic name."""
        with self._connect_admin() as admin:
            return {
                metadata.name: changes
                for topic, metadata in self._topics.items()
                if (changes := topic_admin.check_topic_config(admin, topic, metadata.name))
            }

    @translate_kafka_errors()
    def repair_transactions(
        self, stages: Iterable[str], *, dry_run: bool
    ) -> list[transactions.HangingTransaction]:
        """Complete and return the hanging transactions in the topics and the offsets of `stages`.

        Partitions that the Kafka user cannot read are skipped.
        """
        namespace, hanging = self._settings.namespace, []
        partitions = set().union(*(topic.topic_partitions for topic in self._topics.values()))
        groups = [build_group_id(namespace, stage) for stage in stages]
        with self._connect_admin() as admin:
            partitions |= {transactions.get_offsets_partition(admin, group) for group in groups}
            for partition in sorted(partitions - {None}):
                with suppress(TopicAuthorizationFailedError):
                    hanging += transactions.find_hanging_transactions(admin, partition, namespace)
            if not dry_run:
                for transaction in hanging:
                    transactions.write_marker(admin, transaction)
        return hanging

    def _connect_admin(self) -> closing[Any]:
        return closing(KafkaAdminClient(**build_client_options(self._settings)))

    def _fetch_end_offsets(self, topic: str, isolation_level: str) -> dict[TopicPartition, int]:
        partitions = self._topics[topic].topic_partitions
        consumer = clients.create_consumer(self._settings, isolation_level=isolation_level)
        with closing(consumer):
            return dict(consumer.end_offsets(partitions, clients.REQUEST_TIMEOUT_MS))
