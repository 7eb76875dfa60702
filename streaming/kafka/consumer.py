"""The Subscription and Follower on Kafka."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Final

import structlog
from kafka import ConsumerRebalanceListener, TopicPartition
from kafka.admin import TransactionState
from kafka.errors import KafkaError, NoOffsetForPartitionError, OffsetOutOfRangeError
from kafka.structs import MemberState

from smogcast.runtime.settings import Settings
from smogcast.runtime.threads import run_in_daemon_thread
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.kafka import workarounds
from smogcast.streaming.kafka.clients import (
    REQUEST_TIMEOUT_MS,
    MessageSender,
    RecordReader,
    TopicMetadata,
    Topics,
    create_consumer,
)
from smogcast.streaming.kafka.errors import translate_kafka_errors
from smogcast.streaming.kafka.offsets import OffsetManager
from smogcast.streaming.kafka.transaction_monitor import TransactionMonitor
from smogcast.streaming.kafka.transactions import build_worker_id
from smogcast.streaming.records import (
    Checkpoint,
    Counts,
    Message,
    Offsets,
    PollResult,
    Record,
    RestorePolicy,
)
from smogcast.streaming.state.store import RedisStateStore

log = structlog.get_logger()

SESSION_TIMEOUT_MS: Final = 8000
TRANSACTION_TIMEOUT_MS: Final = 15_000
MAX_POLL_INTERVAL_MS: Final = 120_000
"""A broker that restarts after a crash may also wait this long for former group members."""
METADATA_MAX_AGE_MS: Final = 10_000
"""Bounds the delay until added partitions are detected."""
REBALANCE_TIMEOUT_SECONDS: Final = 60
"""kafka-python can lose the result of a join that ends between two polls, and wait forever."""
STALL_TIMEOUT_SECONDS: Final = 45
"""Longer than a broker takes to abort a dead worker's transaction."""


def _call_with_timeout(operation: Callable[[], None], timeout_seconds: float) -> None:
    """kafka-python's transactional calls have no timeout of their own."""
    try:
        run_in_daemon_thread(operation).result(timeout_seconds)
    except TimeoutError:
        message = f"Kafka did not respond within {timeout_seconds:.0f} s"
        raise TransientConnectionError(message) from None


class _AssignmentListener(ConsumerRebalanceListener):  # type: ignore[misc]
    """Runs on the client's I/O thread, where blocking consumer calls raise."""

    def __init__(self) -> None:
        self.partitions: list[TopicPartition] = []
        """Each rebalance creates a new list, so a change of identity signals one."""

    def on_partitions_revoked(self, revoked: Any) -> None:
        self.partitions = []

    def on_partitions_assigned(self, assigned: Any) -> None:
        self.partitions = list(assigned)


class KafkaSubscription:
    """Commits outputs and offsets in one transaction, and then the checkpoints to Redis.

    After any error it must be closed: an aborted producer leaks offsets into its next commit.
    """

    def __init__(
        self,
        settings: Settings,
        topics: Topics,
        store: RedisStateStore,
        policy: RestorePolicy,
        batch_bytes: Mapping[str, int],
    ) -> None:
        self.store, self._topic = store, topics[store.topic]
        self._positions: dict[int, int] = {}
        self._in_transaction = False
        self._group_metadata: Any = None
        self._stable_at = time.monotonic()
        self._listener = _AssignmentListener()
        self._partitions = self._listener.partitions
        worker_id = build_worker_id(store.group, settings.transactional_id or uuid.uuid4().hex)
        with ExitStack() as cleanup:
            self._sender = MessageSender(
                settings,
                topics,
                batch_bytes,
                transactional_id=worker_id,
                transaction_timeout_ms=TRANSACTION_TIMEOUT_MS,
            )
            cleanup.callback(self._sender.close)
            self._monitor = TransactionMonitor(settings, topics, worker_id)
            cleanup.callback(self._monitor.close)
            self._init_transactions(is_id_reused=settings.transactional_id is not None)
            self._consumer = create_consumer(
                settings,
                group_id=store.group,
                client_id=worker_id,
                session_timeout_ms=SESSION_TIMEOUT_MS,
                heartbeat_interval_ms=SESSION_TIMEOUT_MS // 8,
                max_poll_interval_ms=MAX_POLL_INTERVAL_MS,
                metadata_max_age_ms=METADATA_MAX_AGE_MS,
                auto_offset_reset="none",  # A gap in the log must raise.
            )
            cleanup.callback(self._leave_group)
            self._consumer.subscribe([self._topic.name], listener=self._listener)
            # A group leader that joins before it has the topic's metadata assigns nothing.
            self._consumer.partitions_for_topic(self._topic.name)
            cleanup.pop_all()
        self._reader = RecordReader(self._consumer, self._topic, settings)
        self._offsets = OffsetManager(self._consumer, settings, topics, store, policy)

    @translate_kafka_errors()
    def poll(self, timeout_seconds: float) -> PollResult:
        self._monitor.check_topics()
        records = self._read_records(timeout_seconds)
        # Read now, so that the broker refuses the commit of `records` after a rebalance.
        self._group_metadata = self._consumer.group_metadata()
        if self._group_metadata.state == MemberState.STABLE:
            self._stable_at = time.monotonic()
        elif time.monotonic() - self._stable_at > REBALANCE_TIMEOUT_SECONDS:
            raise TransientConnectionError(
                f"{self.store.group} did not rebalance within {REBALANCE_TIMEOUT_SECONDS} s"
            )
        partitions = self._listener.partitions
        if not records:
            self._monitor.verify_commit()
        if partitions is self._partitions:
            self._positions |= {record.partition: record.offset + 1 for record in records}
            if not records:  # The consumer also passes transaction markers and aborted records.
                positions = workarounds.get_positions(self._consumer)
                self._positions = {
                    index: positions.get(index, offset) for index, offset in self._positions.items()
                }
            return PollResult(records)
        self._partitions, self._positions = partitions, {}
        if not partitions:
            return PollResult(assigned={})
        self._monitor.complete_earlier_transactions(partitions)
        committed = self._offsets.load_committed_offsets(index for _, index in partitions)
        self._offsets.commit_initial_offsets(committed)
        return PollResult(assigned=committed)

    @translate_kafka_errors()
    def seek(self, partition: int, offset: int) -> None:
        target = self._topic.get_topic_partition(partition)
        start = self._consumer.beginning_offsets([target], REQUEST_TIMEOUT_MS)[target]
        if 0 < offset < start:
            log.warning("offsets have expired", partition=partition, first=offset, last=start - 1)
        self._positions[partition] = max(offset, start)
        try:
            self._consumer.seek(target, self._positions[partition])
        except ValueError as error:
            raise TransientConnectionError(f"partition {partition} was reassigned") from error

    @translate_kafka_errors()
    def commit(
        self, outputs: Sequence[Message], offsets: Offsets, checkpoints: Sequence[Checkpoint]
    ) -> list[int]:
        if offsets:
            # The broker does not fence a commit with generation -1.
            if self._group_metadata.generation_id < 0:
                raise TransientConnectionError(f"this worker was evicted from {self.store.group}")
            self._monitor.verify_commit()
            timeout_seconds = 2 * TRANSACTION_TIMEOUT_MS / 1000
            _call_with_timeout(lambda: self._run_transaction(outputs, offsets), timeout_seconds)
        refused = [checkpoint for checkpoint in checkpoints if not self.store.save(checkpoint)]
        return [checkpoint.partition for checkpoint in refused]

    def send_heartbeat(self, stored_offsets: Mapping[int, int | None], counts: Counts) -> list[int]:
        actual = self.store.send_heartbeat(self._positions, counts)
        return [partition for partition in actual if actual[partition] != stored_offsets[partition]]

    def close(self) -> None:
        if self._in_transaction:
            # The broker would abort it after the timeout, but readers are blocked until then.
            with suppress(KafkaError, TransientConnectionError):
                _call_with_timeout(self._sender.producer.abort_transaction, 1)
        self._sender.close()
        self._leave_group()
        self._monitor.close()

    def _init_transactions(self, *, is_id_reused: bool) -> None:
        previous_state = self._monitor.get_own_state() if is_id_reused else None
        # Initialization erases the previous outcome, which a missing marker has to be written from.
        if previous_state not in (None, TransactionState.ONGOING):
            self._monitor.verify_own_markers(self._topic.topic_partitions)
        self._sender.producer.init_transactions()
        # It aborts an ongoing transaction, whose unmarked records the next commit would publish.
        if previous_state is TransactionState.ONGOING:
            self._monitor.verify_own_markers(self._topic.topic_partitions)

    def _read_records(self, timeout_seconds: float) -> list[Record]:
        records = []
        try:
            records = self._reader.poll(timeout_seconds)
        except NoOffsetForPartitionError:
            pass  # A newly assigned partition has no position until `seek`.
        except OffsetOutOfRangeError:
            if self._listener.partitions is self._partitions:
                raise
        self._reader.check_topic_unchanged()
        return records

    def _run_transaction(self, outputs: Sequence[Message], offsets: Offsets) -> None:
        producer = self._sender.producer
        producer.begin_transaction()
        self._in_transaction = True
        sent = self._sender.send(outputs)
        encoded_offsets = self._offsets.encode_offsets(offsets)
        producer.send_offsets_to_transaction(encoded_offsets, self._group_metadata)
        if sent:
            self._offsets.intents.save(offsets, sent[-1])
        producer.commit_transaction()
        self._in_transaction = False
        self._monitor.record_commit(sent, self._topic.get_topic_partition(next(iter(offsets))))

    def _leave_group(self) -> None:
        with suppress(KafkaError):
            self._consumer.close(autocommit=False, timeout_ms=1000)


class KafkaFollower:
    def __init__(self, settings: Settings, topic: TopicMetadata, *, from_start: bool) -> None:
        consumer = create_consumer(settings, metadata_max_age_ms=METADATA_MAX_AGE_MS)
        self._consumer, self._topic = consumer, topic
        self._reader = RecordReader(consumer, topic, settings)
        consumer.assign(topic.topic_partitions)
        fetch_offsets = consumer.beginning_offsets if from_start else consumer.end_offsets
        for partition, offset in fetch_offsets(topic.topic_partitions, REQUEST_TIMEOUT_MS).items():
            consumer.seek(partition, offset)

    @translate_kafka_errors()
    def poll(self, timeout_seconds: float) -> list[Record]:
        records = self._reader.poll(timeout_seconds)
        # A deleted topic is reported once it has been created again, with its new id.
        self._reader.check_topic_unchanged(allow_missing=True)
        return records

    @translate_kafka_errors()
    def is_at_end(self) -> bool:
        partitions = self._topic.topic_partitions
        return self._has_reached(self._consumer.end_offsets(partitions, REQUEST_TIMEOUT_MS))

    def skip_to(self, offsets: Offsets) -> None:
        """Seek forward to `offsets`. An offset before the current position is ignored."""
        for index, offset in offsets.items():
            partition = self._topic.get_topic_partition(index)
            if offset > self._consumer.position(partition, REQUEST_TIMEOUT_MS):
                self._consumer.seek(partition, offset)

    def read_until(self, end_offsets: Mapping[TopicPartition, int]) -> Iterator[Record]:
        last_record_time = time.monotonic()
        while not self._has_reached(end_offsets):
            if records := self.poll(0.1):
                yield from records
                last_record_time = time.monotonic()
            elif time.monotonic() - last_record_time > STALL_TIMEOUT_SECONDS:
                raise TransientConnectionError(
                    f"{self._topic.name} stalled for {STALL_TIMEOUT_SECONDS} s before its end"
                )

    def close(self) -> None:
        self._consumer.close()

    def _has_reached(self, end_offsets: Mapping[TopicPartition, int]) -> bool:
        return all(
            self._consumer.position(partition, REQUEST_TIMEOUT_MS) >= end_offset
            for partition, end_offset in end_offsets.items()
        )
