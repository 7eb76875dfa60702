"""Sends time-ordered events to the readings topic, with pacing. Times are Unix seconds."""

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from operator import itemgetter
from threading import Event
from time import monotonic
from typing import Final, NamedTuple

from smogcast.domain.timestamps import HOUR, WINDOW_HOURS
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Message
from smogcast.streaming.topics import READINGS

SEND_BATCH_SIZE: Final = 2000
SEND_BATCH_BYTES: Final = 4 * 2**20
TimedEvent = tuple[int, str, bytes]
"""Time, station id and encoded event."""
OffsetWaiter = Callable[[Mapping[int, int]], bool]
"""Blocks until the forecaster has reached the offsets by partition. Returns False on timeout."""


class PauseSchedule(NamedTuple):
    times: frozenset[int] = frozenset()
    wait: Callable[[int, Mapping[int, int]], None] = lambda time, end_offsets: None
    """Called with each of `times` once its readings have been sent, and the offsets after them."""


NO_PAUSES: Final = PauseSchedule()


class _SendBuffer:
    def __init__(self, bus: Bus, stop: Event, on_progress: Callable[[int], None]) -> None:
        self._bus, self._stop, self._on_progress = bus, stop, on_progress
        self._messages: list[Message] = []
        self._byte_count = self._sent_count = 0
        self.end_offsets: dict[int, int] = {}

    def add_events(self, events: Iterable[TimedEvent]) -> None:
        for _, station, payload in events:
            self._messages.append(Message(READINGS, station.encode(), payload))
            self._byte_count += len(payload)
            if len(self._messages) >= SEND_BATCH_SIZE or self._byte_count >= SEND_BATCH_BYTES:
                self.flush()

    def flush(self) -> None:
        """Send the buffered messages, or discard them if `stop` is set."""
        if self._messages and not self._stop.is_set():
            self.end_offsets |= self._bus.send(self._messages)
            self._sent_count += len(self._messages)
            self._on_progress(self._sent_count)
        self._messages, self._byte_count = [], 0


def send_events(
    events: Iterable[TimedEvent],
    start_time: int,
    bus: Bus,
    speed: float | None,
    stop: Event,
    on_progress: Callable[[int], None],
    pauses: PauseSchedule,
    wait_for_offsets: OffsetWaiter | None,
) -> None:
    """Send all `events`, or until `stop` is set. `on_progress` receives the number sent so far.

    Hours from `start_time` on are live. They are sent at `speed` hours per second unless it is
    None and, with `wait_for_offsets`, only after the previous hour has been processed.
    """
    buffer, deadline, previous_time = _SendBuffer(bus, stop, on_progress), 0.0, 0
    for time, group in groupby(events, key=itemgetter(0)):
        is_live = time >= start_time
        if speed and is_live:
            hours, previous_time = (time - previous_time) / HOUR, time
            delay = (hours if hours <= WINDOW_HOURS else 1) / speed  # Skip a misdated gap.
            deadline = deadline + delay if deadline else monotonic()
            stop.wait(deadline - monotonic())
        if wait_for_offsets and is_live and not wait_for_offsets(buffer.end_offsets):
            wait_for_offsets = None
        buffer.add_events(group)
        # The first forecasts read the neighbors' last hour of backfill.
        is_synchronized = wait_for_offsets and time >= start_time - 2 * HOUR
        if (speed and is_live) or is_synchronized or time in pauses.times:
            buffer.flush()
        if stop.is_set():
            return
        if time in pauses.times:
            paused_at = monotonic()
            pauses.wait(time, buffer.end_offsets)
            deadline = deadline and deadline + monotonic() - paused_at
    buffer.flush()
