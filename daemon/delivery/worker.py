"""Delivers alerts or bulletins to one receiver, at least once and in order for each record key.

The topic is the queue, and the receiver has its own offset in it. So a receiver that is down blocks
no other, and on Kafka its consumer group gives each alert to one daemon. An alert that is refused
or expires is set aside (stored as a dead letter) before its offset is committed.
"""

import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from threading import Event
from typing import Final, Literal

import structlog

from smogcast.daemon.delivery.dead_letters import RETENTION_SECONDS, DeadLetter, DeadLetterStore
from smogcast.daemon.delivery.senders import (
    DeliveryError,
    FailureScope,
    Notification,
    Sender,
    parse_notifications,
)
from smogcast.domain.alerts import Alert
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.runtime.failures import clear_failure, report_failure
from smogcast.runtime.settings.alerts import Receiver
from smogcast.runtime.threads import run_in_daemon_thread
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Checkpoint, Record
from smogcast.streaming.topics import ALERTS

log = structlog.get_logger()
INITIAL_BACKOFF_SECONDS: Final = 1.0
MAX_BACKOFF_SECONDS: Final = 60
SEND_TIMEOUT_SECONDS: Final = 45
"""The limit for all requests that one alert causes, including a probe."""
MAX_BATCH_SECONDS: Final = 5
"""Sending time between polls. With one backoff and one send, below Kafka's max poll interval."""
FAILURES_BEFORE_PROBE: Final = 2
MAX_RETRY_SECONDS: Final = RETENTION_SECONDS - 5 * DAY
"""With `include_past` no alert expires, so it is set aside before the topic deletes it."""


class DeliveryWorker:
    """Consumes `topic` for the channel `name`. Closing it also closes `dead_letters`."""

    def __init__(
        self,
        name: str,
        receiver: Receiver,
        send: Sender,
        bus: Bus,
        dead_letters: DeadLetterStore,
        stop: Event,
        topic: str = ALERTS,
    ) -> None:
        self._receiver, self._send, self._stop = receiver, send, stop
        self._dead_letters, self._topic = dead_letters, topic
        self._log, self._component = log.bind(receiver=name), f"receiver.{name}"
        self._subscription = bus.subscribe(dead_letters.stage_name, topic, exclusive=True)
        self._uncommitted_offsets: dict[int, int] = {}
        self._stored_offsets: dict[int, int | None] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._delivered_probes: set[Record] = set()
        self._failure_count = self._start_time = 0
        self._backoff_seconds = self._next_cleanup_time = 0.0

    def run_once(self, timeout_seconds: float) -> int:
        """Handle one batch, and return the number of records that the offsets advanced by."""
        poll = self._subscription.poll(timeout_seconds)
        if poll.assigned is not None:
            self._assign_partitions(poll.assigned)
        pending, deadline, failure = deque(poll.records), time.monotonic() + MAX_BATCH_SECONDS, None
        while pending and not self._stop.is_set() and time.monotonic() < deadline:
            try:
                had_effect = self._handle_first_record(pending)
            except DeliveryError as error:
                failure = error
                break
            record = pending.popleft()
            self._uncommitted_offsets[record.partition] = record.offset + 1
            if had_effect:
                self._reset_backoff()
                self._commit_offsets()
        self._commit_offsets()
        retry_offsets = {record.partition: record.offset for record in reversed(pending)}
        for partition, offset in retry_offsets.items():
            self._subscription.seek(partition, offset)
        self._counts["records", ""] = handled_count = len(poll.records) - len(pending)
        # The stored offsets are used only on Redis Streams, so they never need to be repaired.
        self._subscription.send_heartbeat(self._stored_offsets, self._counts)
        self._counts = Counter()
        if time.monotonic() >= self._next_cleanup_time:
            self._next_cleanup_time = time.monotonic() + HOUR
            self._dead_letters.remove_expired()
        if failure and not self._stop.is_set():
            self._wait_before_retry(failure)
        return handled_count

    def close(self) -> None:
        clear_failure(self._component)
        self._subscription.close()
        self._dead_letters.close()

    def _assign_partitions(self, committed: Mapping[int, int]) -> None:
        self._reset_backoff()
        self._delivered_probes.clear()
        for partition, offset in committed.items():
            self._stored_offsets[partition] = self._subscription.store.get_offset(partition)
            self._subscription.seek(partition, offset)
        if committed:
            is_new = not any(committed.values())
            self._start_time = self._dead_letters.load_start_time(int(time.time()) if is_new else 0)

    def _handle_first_record(self, pending: deque[Record]) -> bool:
        """Deliver or set aside `pending[0]` and return True, or skip it and return False.

        Raises DeliveryError if it must be retried.
        """
        record = pending[0]
        if record in self._delivered_probes:
            self._delivered_probes.remove(record)
            return False
        if (alert := self._parse_if_selected(record)) is None:
            return False
        if self._is_expired(alert):
            # Not a loss if it came from a replay, or expired before the receiver was added.
            is_loss = alert.expires.timestamp() > max(alert.issued_at.timestamp(), self._start_time)
            if is_loss:
                self._set_aside(record, alert, "expired", "expired before it could be delivered")
            return is_loss
        deadline = time.monotonic() + SEND_TIMEOUT_SECONDS
        failure = self._try_send(alert, deadline)
        scope = failure.scope if failure else None
        is_refused = scope is FailureScope.ALERT
        if scope is FailureScope.UNKNOWN and self._send_probe(alert.subject, pending, deadline):
            failure = self._try_send(alert, deadline)  # The receiver may have just recovered.
            is_refused = failure is not None and failure.scope is not FailureScope.RECEIVER
        if failure:
            if not is_refused and time.time() - record.timestamp / 1000 <= MAX_RETRY_SECONDS:
                raise failure
            self._set_aside(record, alert, "set_aside" if is_refused else "expired", str(failure))
        return True

    def _send_probe(self, blocked_subject: str, pending: Iterable[Record], deadline: float) -> bool:
        """Send another key's next record, and return whether the receiver accepted it."""
        if self._failure_count < FAILURES_BEFORE_PROBE:
            return False
        candidates: dict[str, tuple[Record, Notification]] = {}
        for record in pending:
            alert = None if record in self._delivered_probes else self._parse_if_selected(record)
            if alert and alert.subject != blocked_subject and not self._is_expired(alert):
                candidates.setdefault(alert.subject, (record, alert))
        if not candidates:
            return False
        # Round-robin, because the receiver may refuse a candidate too.
        record, alert = list(candidates.values())[self._failure_count % len(candidates)]
        if self._try_send(alert, deadline):
            return False
        self._delivered_probes.add(record)
        return True

    def _parse_if_selected(self, record: Record) -> Notification | None:
        """Return the record's event if it passes the receiver's filters."""
        if (event := next(parse_notifications(self._topic, [record]), None)) is None:
            return None
        rules = self._receiver.rules
        if isinstance(event, Alert) and rules and event.rule not in rules:
            return None
        is_area = event.area is not None
        return event if self._receiver.is_subscribed(event.subject, is_area=is_area) else None

    def _is_expired(self, alert: Notification) -> bool:
        return not self._receiver.include_past and alert.expires.timestamp() <= time.time()

    def _try_send(self, alert: Notification, deadline: float) -> DeliveryError | None:
        """Return the failure, if any. Stops waiting at the monotonic `deadline`, or on shutdown."""
        request = run_in_daemon_thread(lambda: self._send(alert))
        while not wait([request], 1).done:
            if self._stop.is_set() or time.monotonic() > deadline:
                return DeliveryError("timed out waiting for a response", FailureScope.RECEIVER)
        try:
            request.result()
        except DeliveryError as error:
            return error
        self._counts["deliveries", "delivered"] += 1
        self._log.info("delivered", alert=alert.id, station=alert.subject, status=alert.status)
        return None

    def _set_aside(
        self,
        record: Record,
        alert: Notification,
        outcome: Literal["set_aside", "expired"],
        reason: str,
    ) -> None:
        letter = DeadLetter(record.timestamp // 1000, alert.id, alert.subject, reason)
        self._dead_letters.add(letter)
        self._counts["deliveries", outcome] += 1
        self._log.error("set aside", alert=alert.id, station=alert.subject, reason=reason)

    def _wait_before_retry(self, failure: DeliveryError) -> None:
        self._failure_count += 1
        delay = max(2 * self._backoff_seconds, INITIAL_BACKOFF_SECONDS, failure.retry_after_seconds)
        self._backoff_seconds = delay = min(delay, MAX_BACKOFF_SECONDS)
        report_failure(self._component, f"delivery failed and will be retried: {failure}")
        self._log.warning("retrying delivery", reason=str(failure), wait_seconds=delay)
        self._stop.wait(delay)

    def _reset_backoff(self) -> None:
        self._backoff_seconds = self._failure_count = 0
        clear_failure(self._component)

    def _commit_offsets(self) -> None:
        if offsets := self._uncommitted_offsets:
            checkpoints = [
                Checkpoint(partition, self._stored_offsets[partition], offset, [])
                for partition, offset in offsets.items()
            ]
            self._subscription.commit([], offsets, checkpoints)
            self._uncommitted_offsets, self._stored_offsets = {}, self._stored_offsets | offsets
