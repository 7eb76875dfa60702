"""Bounds on a Redis stream: trimming by age and size, and backpressure on producers.

A running stage slows producers down. A stopped or failing stage does not: the records that it has
not read are spilled to disk. Only the forecaster's process trims, so all segments are on one disk.
"""

import math
import time
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Final, NamedTuple

import structlog

from smogcast.domain.timestamps import DAY, get_record_time
from smogcast.runtime.failures import clear_failure, report_failure
from smogcast.runtime.filesystem import acquire_file_lock
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.records import Record
from smogcast.streaming.redis_streams.groups import Group, GroupRegistry
from smogcast.streaming.redis_streams.segments import Segment, list_segments
from smogcast.streaming.redis_streams.stream_log import StreamExtent, StreamLog
from smogcast.streaming.topics import (
    ALERTS,
    AREAS,
    BULLETINS,
    FORECASTS,
    READINGS,
    REJECTED,
    RETENTION_DAYS,
)

log = structlog.get_logger()
MIB: Final = 2**20
BACKPRESSURE_TOPICS: Final = (READINGS, FORECASTS, REJECTED, AREAS)
"""Excludes alerts and bulletins: an unreachable receiver must not block readings."""
HISTORY_TOPICS: Final = (ALERTS, REJECTED, BULLETINS)
"""Every record is kept until it expires, whether or not a stage still needs it."""
SEGMENT_RETENTION_DAYS: Final = 35
_EXPIRY_BATCH_RECORDS: Final = 1000


class StreamLimits(NamedTuple):
    max_stream_bytes: Mapping[str, int] = {
        READINGS: 8 * MIB,
        FORECASTS: 64 * MIB,
        ALERTS: 128 * MIB,
        REJECTED: 8 * MIB,
        BULLETINS: 16 * MIB,
        AREAS: 16 * MIB,
    }
    """The Redis memory that each stream is trimmed to, unless a running stage needs more."""
    max_excess_bytes: int = 64 * MIB
    """Producers block while a stream exceeds `max_stream_bytes` by this much."""
    max_lag_records: int = 20_000
    """Producers block while a running stage is this many records behind."""
    max_segment_records: int = 2000
    backpressure_timeout_seconds: float = 60
    startup_seconds: float = 30
    """The time that stages have to subscribe after the first one, without missing a record."""


class StreamRetention:
    def __init__(
        self, topic: str, stream: StreamLog, forecaster_group: str, limits: StreamLimits
    ) -> None:
        self._topic, self._stream, self._registry = topic, stream, GroupRegistry(stream)
        self._forecaster_group, self._limits = forecaster_group, limits

    def wait_for_capacity(self) -> None:
        """Block a producer. Raise TransientConnectionError after a timeout without progress."""
        last_progress, deadline = None, 0.0
        while backpressure := self._find_backpressure():
            progress, message = backpressure
            if progress != last_progress:
                last_progress = progress
                deadline = time.monotonic() + self._limits.backpressure_timeout_seconds
            elif time.monotonic() > deadline:
                raise TransientConnectionError(message)
            time.sleep(0.1)  # Each check runs MEMORY USAGE over the stream.

    def trim_stream(self, uptime_seconds: float) -> None:
        """Apply the age and size bounds. `uptime_seconds` is the age of the caller's connection."""
        groups = self._registry.list_groups()
        if self._topic not in HISTORY_TOPICS and self._is_waiting_for_stage(groups):
            return
        extent = self._stream.get_extent()
        trim_limit = unread_offset = extent.end_offset - 1
        if self._topic in BACKPRESSURE_TOPICS:
            running = self._filter_running(groups)
            trim_limit = min([trim_limit, *(group.offset for group in running)])
            unread_offset = min([unread_offset, *(group.offset for group in groups)])
        # Segments precede the stream, and must expire first to keep the log contiguous.
        if not self._stream.list_segments():
            self._trim_expired(range(extent.first_offset, unread_offset))
        required_offset = 0 if self._topic in HISTORY_TOPICS else unread_offset
        component = f"stream.{self._topic}"
        try:
            # After a long downtime of the whole daemon, every stage looks stopped at first.
            can_expire = uptime_seconds >= self._limits.startup_seconds
            self._delete_segments(required_offset, groups, can_expire=can_expire)
            self._trim_to_size(required_offset, trim_limit)
        except OSError as error:
            report_failure(component, f"Cannot write to {self._stream.directory}: {error}")
        else:
            clear_failure(component)

    def _filter_running(self, groups: Sequence[Group]) -> list[Group]:
        """The forecaster always counts as running: without it, nothing is trimmed or forecast."""
        return [
            group for group in groups if group.is_running or group.name == self._forecaster_group
        ]

    def _is_waiting_for_stage(self, groups: Sequence[Group]) -> bool:
        """Whether a stage that has never subscribed may be starting."""
        has_forecaster = any(group.name == self._forecaster_group for group in groups)
        is_forecaster_missing = self._topic == READINGS and not has_forecaster
        return is_forecaster_missing or self._registry.is_starting(self._limits.startup_seconds)

    def _find_backpressure(self) -> tuple[object, str] | None:
        """Return a value that changes with any progress and an error message, or None."""
        name, extent = self._stream.name, self._stream.get_extent()
        running = self._filter_running(self._registry.list_groups())
        if slowest := min(running, key=lambda group: group.offset, default=None):
            lag = extent.end_offset - slowest.offset
            if lag >= self._limits.max_lag_records:
                return (slowest.name, slowest.offset), (
                    f"{slowest.name} has stopped reading {name}, {lag:,} records from its end. "
                    "Check the daemon with `smogcast status`."
                )
        max_bytes = self._limits.max_stream_bytes[self._topic] + self._limits.max_excess_bytes
        is_full = extent.size_bytes > max_bytes and extent.record_count > 1
        if is_full and not self._registry.is_starting(self._limits.startup_seconds):
            return (extent.first_offset, slowest and slowest.offset), (
                f"{name} uses {extent.size_bytes / MIB:.0f} MiB of Redis memory (limit: "
                f"{max_bytes / MIB:.0f} MiB). Check with `smogcast status` that the forecaster is "
                "running and can write to its home directory."
            )
        return None

    def _trim_expired(self, offsets: range) -> None:
        """Trim the prefix of `offsets` that is older than the topic's retention."""
        cutoff = time.time() - RETENTION_DAYS[self._topic] * DAY

        def is_expired(record: Record) -> bool:
            return (get_record_time(record.timestamp) or 0) < cutoff

        if offsets and all(map(is_expired, self._stream.read_range(offsets[:1]))):
            records = self._stream.read_range(offsets[:_EXPIRY_BATCH_RECORDS])
            if expired := list(takewhile(is_expired, records)):
                self._stream.trim_before(expired[-1].offset + 1)

    def _trim_to_size(self, required_offset: int, trim_limit: int) -> None:
        """Trim no further than `trim_limit`, and spill the records from `required_offset` on."""
        while offsets := self._get_excess(self._stream.get_extent(), trim_limit):
            if offsets.start < required_offset:
                self._stream.trim_before(min(offsets.stop, required_offset))
                continue
            self._stream.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with acquire_file_lock(self._stream.directory / "lock", blocking=False) as lock:
                if lock is None:
                    return
                # Read again under the lock: a second forecaster may have spilled meanwhile.
                if offsets := range(self._stream.get_extent().first_offset, trim_limit):
                    self._stream.spill_records(offsets[: self._limits.max_segment_records])

    def _get_excess(self, extent: StreamExtent, trim_limit: int) -> range:
        """Estimate the offsets to remove from the mean record size."""
        excess_fraction = 1 - self._limits.max_stream_bytes[self._topic] / max(extent.size_bytes, 1)
        excess_count = math.ceil(extent.record_count * excess_fraction)
        return range(extent.first_offset, min(extent.first_offset + excess_count, trim_limit))

    def _delete_segments(
        self, required_offset: int, groups: Sequence[Group], *, can_expire: bool
    ) -> None:
        for segment in self._stream.list_segments():
            if segment.end_offset > required_offset:
                if not (can_expire and _is_expired(segment)):
                    break
                if self._topic not in HISTORY_TOPICS:
                    self._unregister_stopped(groups, segment.end_offset)
                    break
            segment.path.unlink(missing_ok=True)
        for segment in list_segments(self._stream.directory):
            if segment.log_id != self._stream.id and _is_expired(segment):
                segment.path.unlink(missing_ok=True)
        self._stream.publish_spill_offset()

    def _unregister_stopped(self, groups: Sequence[Group], expired_end: int) -> None:
        """The next trim then deletes the segments that only these groups needed."""
        running = self._filter_running(groups)
        for group in groups:
            if group.offset < expired_end and group not in running and not group.is_retrying:
                self._registry.unregister_group(group.name)
                log.warning(
                    "stopped stage unregistered; deleting its unread records",
                    group=group.name,
                    offset=group.offset,
                    retention_days=SEGMENT_RETENTION_DAYS,
                )


def _is_expired(segment: Segment) -> bool:
    """Use the file's modification time, because producers set the record timestamps."""
    return time.time() - segment.path.stat().st_mtime > SEGMENT_RETENTION_DAYS * DAY
