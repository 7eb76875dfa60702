"""All workers' offsets and counters, in one Redis hash so that any process can report them.

A field is named "STAGE NAME LABEL".
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from smogcast.domain.timestamps import DAY
from smogcast.streaming.records import Counts, Message
from smogcast.streaming.state.heartbeat import HEARTBEAT_TTL_SECONDS
from smogcast.streaming.state.keys import build_counters_key
from smogcast.streaming.topics import DELIVERED_TOPICS, FORECASTS, READINGS

STAGE_RETENTION_SECONDS: Final = 7 * DAY
"""How long a stage's counters are kept after its last heartbeat."""
DELIVERY_HEARTBEAT_TTL_SECONDS: Final = 120
"""A delivery worker sends no heartbeat while it waits for its receiver."""
MODEL_RETENTION_SECONDS: Final = 35 * DAY
"""How long a model version's forecast counter is kept after its last increment."""
_OFFSET_FIELD: Final = "at"
_LAST_USED_FIELD: Final = "last_used"


class CounterBuffer:
    """Accumulates a worker's increments between two heartbeats."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], float] = defaultdict(float)

    @contextmanager
    def time_step(self, step: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self._counts["seconds", step] += time.perf_counter() - start_time

    def count_batch(self, record_count: int) -> None:
        self._counts["records", ""] += record_count
        self._counts["batches", ""] += 1

    def count_outputs(self, outputs: Sequence[Message]) -> None:
        for message in outputs:
            if message.topic != READINGS:  # A forwarded reading is counted when it is consumed.
                self._counts[message.topic, message.label] += 1

    def take_counts(self) -> Counts:
        counts, self._counts = self._counts, defaultdict(float)
        return counts


class CounterWriter(NamedTuple):
    namespace: str
    stage: str
    topic: str

    def queue_update(self, pipeline: Any, offsets: Mapping[int, int], counts: Counts) -> None:
        """Queue the commands that store the next `offsets` and add `counts`."""
        key, stage, now = build_counters_key(self.namespace), self.stage, int(time.time())
        for partition, offset in offsets.items():
            value = f"{self.topic} {offset} {now}"
            pipeline.hset(key, f"{stage} {_OFFSET_FIELD} {partition}", value)
        for (name, label), count in counts.items():
            pipeline.hincrbyfloat(key, f"{stage} {name} {label}", count)
            if name == FORECASTS:
                pipeline.hset(key, f"{stage} {_LAST_USED_FIELD} {label}", now)


@dataclass
class StageCounters:
    """`offsets` and `last_heartbeat_times` are indexed by partition. Times are Unix seconds."""

    topic: str = ""
    offsets: dict[int, int] = field(default_factory=dict)
    last_heartbeat_times: dict[int, float] = field(default_factory=dict)
    counts: dict[tuple[str, str], float] = field(default_factory=dict)
    models_used_at: dict[str, int] = field(default_factory=dict)
    """For each model version, the time of its last forecast."""

    def get_served_partitions(self) -> set[int]:
        is_delivery = self.topic in DELIVERED_TOPICS
        ttl = DELIVERY_HEARTBEAT_TTL_SECONDS if is_delivery else HEARTBEAT_TTL_SECONDS
        heartbeats = self.last_heartbeat_times.items()
        return {partition for partition, sent_at in heartbeats if sent_at > time.time() - ttl}

    def is_expired(self) -> bool:
        last_heartbeat_time = max(self.last_heartbeat_times.values(), default=0)
        return last_heartbeat_time < time.time() - STAGE_RETENTION_SECONDS


def read_counters(client: Any, namespace: str) -> dict[str, StageCounters]:
    """Return the counters of the stages that have not expired, sorted by stage name."""
    stages = _parse_fields(client.hgetall(build_counters_key(namespace)))
    return {name: stage for name, stage in sorted(stages.items()) if not stage.is_expired()}


def prune_counters(client: Any, namespace: str) -> None:
    """Delete the fields of expired stages, and of model versions that no longer serve."""
    key, now = build_counters_key(namespace), int(time.time())
    fields = client.hgetall(key)
    stages = _parse_fields(fields)
    pipeline = client.pipeline(transaction=False)
    for field_name in fields:
        stage_name, name, label = field_name.decode().split(" ", 2)
        stage = stages[stage_name]
        used_at = stage.models_used_at.get(label) if name in (FORECASTS, _LAST_USED_FIELD) else now
        if stage.is_expired() or (used_at or now) < now - MODEL_RETENTION_SECONDS:
            pipeline.hdel(key, field_name)
        elif used_at is None:  # A counter without a timestamp starts its retention now.
            pipeline.hsetnx(key, f"{stage_name} {_LAST_USED_FIELD} {label}", now)
    pipeline.execute()


def count_lag(
    topic: str, offsets: Mapping[int, int], end_offsets: Mapping[int, int], *, on_kafka: bool
) -> int:
    """Count the records between `offsets` and `end_offsets`, in the partitions that both have."""
    # A transaction's marker takes an offset. Most readings have none, so there the last offset
    # counts until the worker's position has passed it.
    marker_count = int(on_kafka and topic != READINGS)
    lags = (end - offsets.get(partition, end) for partition, end in end_offsets.items())
    return sum(max(0, lag - marker_count) for lag in lags)


def _parse_fields(fields: Mapping[bytes, bytes]) -> dict[str, StageCounters]:
    stages: dict[str, StageCounters] = defaultdict(StageCounters)
    for field_name, value in fields.items():
        stage_name, name, label = field_name.decode().split(" ", 2)
        stage = stages[stage_name]
        if name == _OFFSET_FIELD:
            stage.topic, offset, sent_at = value.decode().split()
            stage.offsets[int(label)] = int(offset)
            stage.last_heartbeat_times[int(label)] = int(sent_at)
        elif name == _LAST_USED_FIELD:
            stage.models_used_at[label] = int(value)
        else:
            stage.counts[name, label] = float(value)
    return stages
