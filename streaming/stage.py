"""The protocols that a stage implements. The worker calls all methods from one thread."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Counts, Message, Patch, Record, RestorePolicy


class StageState(Protocol):
    """A stage's in-memory state for one partition."""

    def take_patches(self, *, snapshot: bool) -> list[Patch]:
        """Return the changes since the previous call or, with `snapshot`, every entry."""


class Stage[S: StageState](Protocol):
    """A deterministic map from records and state to outputs and new state.

    It never reads the clock, and its result does not depend on how the input is batched. If a
    method raises, the worker and its states are discarded, and the batch is not committed.
    """

    name: str
    topic: str
    restore_policy: RestorePolicy

    def restore_state(self, entries: Mapping[str, bytes]) -> S:
        """Decode a partition's state on assignment. `entries` is empty if nothing is stored."""

    def process_batch(
        self, records: Sequence[Record], states: Mapping[int, S], bus: Bus, *, publish: bool
    ) -> list[Message]:
        """Apply `records` to `states`, which is indexed by partition, and return the outputs.

        `publish` is False while state is rebuilt from committed records: outputs are discarded.
        """


@runtime_checkable
class ConcurrentStage(Protocol):
    """A stage that computes its outputs in other threads, while the next batch is applied."""

    def start_batch(
        self, records: Sequence[Record], states: Mapping[int, Any], bus: Bus
    ) -> Callable[[], list[Message]]:
        """Like `process_batch` with `publish`, but return as soon as `states` is up to date.

        The returned function waits for the outputs. It may be called from any thread.
        """


@runtime_checkable
class TimedStage(Protocol):
    """A stage that also emits messages on a timer."""

    timer_interval_seconds: float

    def handle_timer(self, now: int, states: Mapping[int, Any]) -> list[Message]:
        """Called at each interval, unless there is a backlog. `now` is Unix time in seconds."""

    def restore_from_outputs(self, states: Mapping[int, Any], bus: Bus) -> None:
        """Called after `restore_state`, to reapply timer outputs, which no input reproduces."""


@runtime_checkable
class CountingStage(Protocol):
    """A stage with counters of its own, in addition to those of its outputs."""

    batch_counts: Counts
    """The increments of the last `process_batch`. They are added once that batch is committed."""


@runtime_checkable
class AuditedStage(Protocol):
    """A stage that checks its published outputs against another stage's stored state."""

    audit_interval_seconds: float

    def audit_outputs(self, now: int, states: Mapping[int, Any], bus: Bus) -> list[Message]:
        """Called at each interval, even during a backlog. `now` is Unix time in seconds."""
