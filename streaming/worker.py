"""The loop that runs a stage, so that each record takes effect exactly once."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from threading import Event
from typing import Final, NamedTuple

import structlog

from smogcast.domain.errors import CorruptStateError
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Checkpoint, Counts, Message, Offsets, Record, StoredState
from smogcast.streaming.stage import (
    AuditedStage,
    ConcurrentStage,
    CountingStage,
    Stage,
    StageState,
    TimedStage,
)
from smogcast.streaming.state.counters import CounterBuffer
from smogcast.streaming.state.snapshots import SnapshotDirectory
from smogcast.streaming.watchdog import repeat_heartbeat

log = structlog.get_logger()
HEARTBEAT_INTERVAL_SECONDS: Final = 1


@dataclass
class PartitionOffsets:
    """A worker's progress in one partition. Each field is the next offset to process."""

    stored: int | None
    """Of the state in Redis. None if there is no checkpoint."""
    applied: int
    """Of the state in memory."""
    committed: int
    """Of the published outputs."""


class WorkerOptions(NamedTuple):
    snapshots: SnapshotDirectory | None = None
    """Where to look for the state of a partition that has no checkpoint."""
    batch_size: int | None = None
    """A larger poll is split into batches, each processed while the previous one is committed."""
    stop: Event | None = None
    """Once it is set, the rest of a poll is dropped, and the worker must be closed."""


class _Transaction(NamedTuple):
    """What `Subscription.commit` stores together with the outputs."""

    next_offsets: Offsets
    checkpoints: list[Checkpoint]


def _get_next_offsets(records: Sequence[Record]) -> Offsets:
    return {record.partition: record.offset + 1 for record in records}


class Worker[S: StageState]:
    """Subscribes `stage` to its topic. After any error, close it and create another."""

    def __init__(self, stage: Stage[S], bus: Bus, options: WorkerOptions | None = None) -> None:
        self._stage, self._bus, self._options = stage, bus, options or WorkerOptions()
        policy = stage.restore_policy
        self._subscription = bus.subscribe(stage.name, stage.topic, restore_policy=policy)
        self.offsets: dict[int, PartitionOffsets] = {}
        self._states: dict[int, S] = {}
        self._concurrent_stage = stage if isinstance(stage, ConcurrentStage) else None
        self._timed_stage = stage if isinstance(stage, TimedStage) else None
        self._audited_stage = stage if isinstance(stage, AuditedStage) else None
        self._last_timer_time = self._last_heartbeat_time = self._last_audit_time = 0.0
        self._counters = CounterBuffer()
        self._stage_counts: Counter[tuple[str, str]] = Counter()

    def run_once(self, timeout_seconds: float) -> int:
        """Poll, process and commit one batch, and run the tasks that are due. Return its size."""
        records, assigned = self._subscription.poll(timeout_seconds)
        if assigned is not None:
            # It sends no heartbeat, or a stage that fails every batch would look served.
            self._assign_partitions(assigned)
            return 0
        self._process_records(records)
        if self.offsets:
            self._run_periodic_tasks(records)
        return len(records)

    def run_timer(self, now: float) -> None:
        """Call a TimedStage with the Unix time `now`, and commit its outputs."""
        self._last_timer_time = time.monotonic()
        if stage := self._timed_stage:
            self._commit_periodic_outputs(stage.handle_timer(int(now), self._states))

    def close(self) -> None:
        self._subscription.close()

    def _process_records(self, records: Sequence[Record]) -> None:
        # Records that were committed but not checkpointed only bring the state up to date.
        committed = {partition: offsets.committed for partition, offsets in self.offsets.items()}
        replayed = [record for record in records if record.offset < committed[record.partition]]
        new = [record for record in records if record.offset >= committed[record.partition]]
        if replayed:
            with self._counters.time_step("rebuild"), repeat_heartbeat(self._send_heartbeat):
                self._stage.process_batch(replayed, self._states, self._bus, publish=False)
            self._advance_offsets(replayed)
        batch_size, stop = self._options.batch_size or len(new) or 1, self._options.stop
        if len(new) > batch_size:
            self._process_pipelined(batched(new, batch_size, strict=False), stop or Event())
            return
        outputs = []
        if new:
            with repeat_heartbeat(self._send_heartbeat), self._counters.time_step("apply"):
                outputs = self._apply_batch(new)()
        if transaction := self._prepare_batch(new, is_idle=not records):
            self._reconcile_states(self._commit(outputs, transaction))

    def _process_pipelined(self, batches: Iterable[Sequence[Record]], stop: Event) -> None:
        """Commit the batches in order, one at a time, and none after a failed one."""
        refused_partitions: set[int] = set()
        commit: Future[list[int]] | None = None

        def commit_batch(collect: Callable[[], list[Message]], batch: _Transaction) -> list[int]:
            return self._commit(collect(), batch)

        with repeat_heartbeat(self._send_heartbeat), ThreadPoolExecutor(1, "commit") as executor:
            for batch in batches:
                with self._counters.time_step("apply"):
                    collect_outputs = self._apply_batch(batch)
                refused_partitions.update(commit.result() if commit else ())
                if transaction := self._prepare_batch(batch):
                    commit = executor.submit(commit_batch, collect_outputs, transaction)
                if stop.is_set():
                    break
            refused_partitions.update(commit.result() if commit else ())
        self._reconcile_states(refused_partitions)

    def _apply_batch(self, records: Sequence[Record]) -> Callable[[], list[Message]]:
        """Update the states, and return a function that waits for the outputs."""
        if stage := self._concurrent_stage:
            collect_outputs = stage.start_batch(records, self._states, self._bus)
        else:
            outputs = self._stage.process_batch(records, self._states, self._bus, publish=True)
            collect_outputs = outputs.copy
        self._advance_offsets(records)
        return collect_outputs

    def _advance_offsets(self, records: Sequence[Record]) -> None:
        for partition, offset in _get_next_offsets(records).items():
            self.offsets[partition].applied = offset

    def _prepare_batch(
        self, records: Sequence[Record], *, is_idle: bool = False
    ) -> _Transaction | None:
        """Return None if no partition needs a checkpoint."""
        # A rebuild is checkpointed once, when it ends, and not after each batch.
        partitions = [
            partition
            for partition, offsets in self.offsets.items()
            if offsets.applied != (offsets.stored or 0)
            and (offsets.applied >= offsets.committed or is_idle)
        ]
        if not partitions:
            return None
        self._counters.count_batch(len(records))
        if records and isinstance(self._stage, CountingStage):
            self._stage_counts.update(self._stage.batch_counts)
        return self._prepare_transaction(_get_next_offsets(records), partitions)

    def _prepare_transaction(self, next_offsets: Offsets, partitions: list[int]) -> _Transaction:
        """Advance the offsets already, since a failed commit discards the worker."""
        checkpoints = [self._build_checkpoint(partition) for partition in partitions]
        for partition in partitions:
            offsets = self.offsets[partition]
            offsets.stored = offsets.applied
            offsets.committed = max(offsets.applied, offsets.committed)
        return _Transaction(next_offsets, checkpoints)

    def _commit(self, outputs: list[Message], transaction: _Transaction) -> list[int]:
        """Return the partitions whose checkpoint was refused."""
        self._counters.count_outputs(outputs)
        with self._counters.time_step("commit"):
            return self._subscription.commit(outputs, *transaction)

    def _commit_periodic_outputs(self, outputs: list[Message]) -> None:
        if outputs:
            committed = {index: offsets.committed for index, offsets in self.offsets.items()}
            transaction = self._prepare_transaction(committed, list(committed))
            self._reconcile_states(self._commit(outputs, transaction))

    def _reconcile_states(self, partitions: Iterable[int]) -> None:
        for partition in partitions:
            self._reconcile_state(partition)

    def _send_heartbeat(self, counts: Counts) -> list[int]:
        stored_offsets = {partition: offsets.stored for partition, offsets in self.offsets.items()}
        return self._subscription.send_heartbeat(stored_offsets, counts)

    def _run_periodic_tasks(self, records: Sequence[Record]) -> None:
        if time.monotonic() - self._last_heartbeat_time > HEARTBEAT_INTERVAL_SECONDS:
            self._last_heartbeat_time = time.monotonic()
            counts = {**self._counters.take_counts(), **self._stage_counts}
            self._stage_counts.clear()
            self._reconcile_states(self._send_heartbeat(counts))
        audited, timed = self._audited_stage, self._timed_stage
        if audited and time.monotonic() - self._last_audit_time > audited.audit_interval_seconds:
            self._last_audit_time = time.monotonic()
            outputs = audited.audit_outputs(int(time.time()), self._states, self._bus)
            self._commit_periodic_outputs(outputs)
        if timed and time.monotonic() - self._last_timer_time > timed.timer_interval_seconds:
            # During a backlog, a station that appears silent may only have unread records.
            backlog_cutoff = time.time() - timed.timer_interval_seconds
            if all(record.timestamp / 1000 > backlog_cutoff for record in records):
                self.run_timer(time.time())

    def _assign_partitions(self, committed_offsets: Offsets) -> None:
        self.offsets, self._states = {}, {}
        if committed_offsets:
            self._load_states(committed_offsets)
            log.info("serving", stage=self._stage.name, partitions=sorted(committed_offsets))
        # Delay the first timer call by one interval, so that upstream stages can catch up.
        self._last_timer_time = time.monotonic()

    def _load_states(self, committed_offsets: Offsets) -> None:
        for partition, committed in committed_offsets.items():
            stored, _ = state = self._subscription.store.load(partition)
            if stored is None and committed and (snapshots := self._options.snapshots):
                state = snapshots.load_snapshot(self._subscription.store, partition, committed)
            try:
                self._states[partition] = self._stage.restore_state(state.entries)
            except CorruptStateError as error:
                if stored is not None:
                    raise
                # A snapshot copies the entries in Redis without decoding them.
                log.warning("ignored a snapshot", partition=partition, reason=str(error))
                state, self._states[partition] = StoredState(), self._stage.restore_state({})
            applied = state.offset or 0
            self.offsets[partition] = PartitionOffsets(stored, applied, max(committed, applied))
            self._subscription.seek(partition, applied)
        if self._timed_stage:
            states = {partition: self._states[partition] for partition in committed_offsets}
            self._timed_stage.restore_from_outputs(states, self._bus)

    def _build_checkpoint(self, partition: int, *, force_snapshot: bool = False) -> Checkpoint:
        offsets = self.offsets[partition]
        is_snapshot = force_snapshot or offsets.stored is None
        patches = self._states[partition].take_patches(snapshot=is_snapshot)
        return Checkpoint(partition, offsets.stored, offsets.applied, patches, is_snapshot)

    def _reconcile_state(self, partition: int) -> None:
        """Overwrite the state in Redis if it is behind the one in memory, or else reload it."""
        store, offsets = self._subscription.store, self.offsets[partition]
        offsets.stored = stored = store.get_offset(partition)
        log.warning(
            "reconciling stored state", partition=partition, stored=stored, expected=offsets.applied
        )
        is_behind = stored is None or stored < offsets.applied
        if is_behind and store.save(self._build_checkpoint(partition, force_snapshot=True)):
            offsets.stored = offsets.applied
        else:
            self._load_states({partition: offsets.committed})
