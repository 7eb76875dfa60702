"""Resends a receiver's dead letters without overwriting a newer alert with an older one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from smogcast.daemon.delivery.dead_letters import DeadLetter, DeadLetterStore
from smogcast.daemon.delivery.senders import (
    DeliveryError,
    FailureScope,
    Notification,
    Sender,
    parse_notifications,
)
from smogcast.streaming.protocols import Follower
from smogcast.streaming.topics import ALERTS


class ResendOutcome(StrEnum):
    DELIVERED = "delivered"
    OUT_OF_ORDER = "delivered out of order"
    SUPERSEDED = "superseded"
    MISSING = "no longer on the topic"
    FAILED = "failed"


class ResendResult(NamedTuple):
    letter: DeadLetter
    outcome: ResendOutcome
    detail: str | None = None
    """The error message, or the id of the superseding alert."""


class DeadLetterIndex:
    """The alert of each dead letter, and the message that supersedes it, if any.

    A message is superseded by a later one with the same `series` that is not a dead letter
    itself, because the receiver has received that one or will receive it.
    """

    def __init__(
        self, letters: Sequence[DeadLetter], follower: Follower, topic: str = ALERTS
    ) -> None:
        """Block until `follower`, which starts at the beginning of `topic`, is at its end."""
        self._follower, self._topic = follower, topic
        self._alert_ids = {letter.alert_id for letter in letters}
        self._keys = {letter.station.encode() for letter in letters}
        self._current_ids: dict[tuple[str, str], list[str]] = defaultdict(list)
        self.alerts: dict[str, Notification] = {}
        """By id, in the topic's order."""
        self.superseded_by: dict[str, str] = {}
        self.read_to_end()

    def read_to_end(self) -> None:
        while not self._follower.is_at_end():
            records = [record for record in self._follower.poll(0.1) if record.key in self._keys]
            for alert in parse_notifications(self._topic, records):
                series = alert.series
                if alert.id in self._alert_ids:
                    self.alerts[alert.id] = alert
                    self._current_ids[series].append(alert.id)
                else:
                    self.superseded_by |= dict.fromkeys(self._current_ids.pop(series, ()), alert.id)

    def sort_letters(self, letters: Sequence[DeadLetter]) -> list[DeadLetter]:
        """Return `letters` in the topic's order, after those that are no longer on it."""
        positions = {alert_id: position for position, alert_id in enumerate(self.alerts)}
        return sorted(letters, key=lambda letter: positions.get(letter.alert_id, -1))


def resend_letters(
    letters: Sequence[DeadLetter],
    index: DeadLetterIndex,
    dead_letters: DeadLetterStore,
    send: Sender,
    *,
    include_superseded: bool,
) -> Iterator[ResendResult]:
    """Send `letters` in the topic's order, and remove each one that the receiver accepts.

    After a failure with `FailureScope.RECEIVER`, the remaining letters fail without a request.
    """
    receiver_error: DeliveryError | None = None
    for letter in index.sort_letters(letters):
        newer_id = index.superseded_by.get(letter.alert_id)
        if (alert := index.alerts.get(letter.alert_id)) is None:
            yield ResendResult(letter, ResendOutcome.MISSING)
        elif newer_id and not include_superseded:
            yield ResendResult(letter, ResendOutcome.SUPERSEDED, newer_id)
        elif receiver_error:
            yield ResendResult(letter, ResendOutcome.FAILED, str(receiver_error))
        else:
            try:
                send(alert)
            except DeliveryError as error:
                receiver_error = error if error.scope is FailureScope.RECEIVER else None
                index.read_to_end()
                yield ResendResult(letter, ResendOutcome.FAILED, str(error))
                continue
            dead_letters.remove([alert.id])
            # The daemon may have delivered a newer message during the request.
            index.read_to_end()
            newer_id = index.superseded_by.get(alert.id)
            outcome = ResendOutcome.OUT_OF_ORDER if newer_id else ResendOutcome.DELIVERED
            yield ResendResult(letter, outcome, newer_id)
