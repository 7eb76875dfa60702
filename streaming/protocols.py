"""The contract of the Kafka and Redis Streams buses. tests/streaming/test_bus.py runs on both.

Methods that do I/O block. They raise TransientConnectionError if reconnecting may help, and
SmogcastError otherwise. No object is thread-safe, but a stage may use
its Bus while another thread commits.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Protocol

from smogcast.domain.station_controls import decode_controls
from smogcast.domain.station_events import StationControl, StationEvent
from smogcast.streaming.records import (
    Checkpoint,
    Counts,
    Message,
    Offsets,
    PollResult,
    Record,
    RestorePolicy,
)
from smogcast.streaming.state.keys import CONTROLS_ENTRY
from smogcast.streaming.state.store import RedisStateStore
from smogcast.streaming.topics import FORECASTER, READINGS


class Subscription(Protocol):
    """One worker's membership of a stage's consumer group. After any error it must be closed."""

    store: RedisStateStore

    def poll(self, timeout_seconds: float) -> PollResult:
        """Return the next records, waiting up to `timeout_seconds`, or else a new assignment.

        An assignment replaces the previous one, and may take longer than `timeout_seconds`. It
        raises LogDiscontinuityError if the stage cannot resume from its offsets.
        """

    def seek(self, partition: int, offset: int) -> None:
        """Set the next offset to read. Required for each partition of a new assignment."""

    def commit(
        self, outputs: Sequence[Message], offsets: Offsets, checkpoints: Sequence[Checkpoint]
    ) -> list[int]:
        """Publish `outputs` and the next input `offsets` atomically, and store `checkpoints`.

        Returns the partitions whose outputs were published but whose checkpoint was refused.
        After an error the outcome is unknown, until the next assignment reports the offsets.
        """

    def send_heartbeat(self, stored_offsets: Mapping[int, int | None], counts: Counts) -> list[int]:
        """Mark the assigned partitions as served, and add `counts` to the stage's counters.

        Returns the partitions to reconcile, because Redis is not at `stored_offsets`. Another
        thread may call it, as long as no method other than `commit` is running.
        """

    def close(self) -> None:
        """Abort any open transaction and release the partitions."""


class Follower(Protocol):
    """Reads a topic's committed records outside any consumer group, and stores no offsets."""

    def poll(self, timeout_seconds: float) -> list[Record]:
        """Return the next records, waiting up to `timeout_seconds`.

        Raises LogRestartedError if the topic was recreated: reconnect, and follow from the start.
        """

    def is_at_end(self) -> bool:
        """Return whether `poll` has returned every record that is committed now."""

    def close(self) -> None: ...


class Partitioner(Protocol):
    """The topics' layout at connection time. Does no I/O, and stays usable after `Bus.close`."""

    def get_partition(self, key: bytes, topic: str = READINGS) -> int: ...

    def get_partition_count(self, topic: str) -> int: ...


class Bus(Partitioner, Protocol):
    """A connection to the topics of one deployment. `topic` is always a name without the prefix."""

    def get_topic_name(self, topic: str) -> str:
        """Return the name with the deployment's prefix."""

    def send(self, messages: Sequence[Message]) -> dict[int, int]:
        """Block until `messages` are stored. After an error, some of them may be stored.

        Returns, for each partition that was written, the offset after its last message.
        """

    def read_remote_state(
        self, stage: str, topic: str, entry_names: Sequence[str], skipped_partitions: Container[int]
    ) -> list[list[bytes]]:
        """Return, for each entry name, its values in all but `skipped_partitions`."""

    def subscribe(
        self,
        stage: str,
        topic: str,
        *,
        exclusive: bool = False,
        restore_policy: RestorePolicy = ...,
    ) -> Subscription:
        """Join the consumer group of `stage`. The first assignment arrives through `poll`.

        With `exclusive`, no second worker gets a partition while the first is connected. Use it
        for external side effects, which a refused commit cannot undo.
        """

    def follow_topic(self, topic: str, *, from_start: bool) -> Follower:
        """Start reading at the oldest retained record, or at the current end."""

    def read_history(self, topic: str, start_offsets: Offsets | None = None) -> Iterator[Record]:
        """Yield the retained records, waiting for the transactions that are open now.

        A partition in `start_offsets` is read from that offset, and any other from its start.
        """

    def open_store(self, stage: str, topic: str) -> RedisStateStore:
        """Return the state store of `stage`, which reads `topic`, without joining its group."""

    def get_log_id(self, topic: str) -> str:
        """Return an identifier that changes when the topic is recreated and its offsets restart.

        It identifies the log that this connection's subscription to `topic` reads.
        """

    def get_end_offsets(self, topic: str) -> dict[int, int]:
        """Return, for each partition, the offset after its last committed record."""

    def close(self) -> None:
        """Release the connection. Close subscriptions and followers first."""


def encode_station_event(event: StationEvent) -> Message:
    return Message(READINGS, event.station.encode(), event.model_dump_json().encode())


def read_station_controls(bus: Bus) -> dict[str, StationControl]:
    """Return the controls in the forecaster's last checkpoints. One round trip to Redis."""
    return decode_controls(bus.read_remote_state(FORECASTER, READINGS, [CONTROLS_ENTRY], ())[0])


def filter_correctly_partitioned(records: Sequence[Record], topic: str, bus: Bus) -> list[Record]:
    """Drop the records whose key has moved to another partition since `topic` was enlarged."""
    return [
        record
        for record in records
        if not record.key or bus.get_partition(record.key, topic) == record.partition
    ]
