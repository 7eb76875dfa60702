"""Runs a worker until it is stopped, reconnecting after transient errors."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from threading import Event
from typing import Any, Final, Protocol

import structlog

from smogcast.runtime.failures import FailureKind, clear_failure, report_failure
from smogcast.runtime.retry import compute_backoff
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.protocols import Bus
from smogcast.streaming.stage import Stage
from smogcast.streaming.watchdog import Watchdog
from smogcast.streaming.worker import Worker, WorkerOptions

log = structlog.get_logger()
MAX_BACKOFF_SECONDS: Final = 10
IDLE_POLL_COUNT: Final = 8
IDLE_POLL_TIMEOUT_SECONDS: Final = 2.5
RECOVERY_POLL_COUNT: Final = 4
"""Consecutive empty polls that prove an empty topic. The first ones only join the group."""


class PollingWorker(Protocol):
    def run_once(self, timeout_seconds: float) -> int:
        """Process one batch, waiting up to `timeout_seconds` for it. Return its record count."""

    def close(self) -> None: ...


def run_with_reconnect(
    create_worker: Callable[[Bus], PollingWorker],
    connect_bus: Callable[[], Bus],
    stop: Event,
    on_iteration: Callable[[], object] = lambda: None,
    *,
    component: str = "worker",
    failure_kind: FailureKind = FailureKind.COMPONENT,
) -> None:
    """Call the worker's `run_once` until `stop` is set, and `on_iteration` before each attempt.

    A TransientConnectionError discards the worker and reconnects with a backoff. `component` is
    reported as failing until a new worker has processed a batch or has found its topic empty.
    """

    def start_iteration() -> None:
        watchdog.record_progress()
        on_iteration()

    failure_count, backoff = 0, 0.0
    with closing(Watchdog(component, failure_kind)) as watchdog:
        while not stop.wait(backoff):
            start_iteration()
            try:
                with closing(connect_bus()) as bus, closing(create_worker(bus)) as worker:
                    empty_polls = 0
                    while not stop.is_set():
                        start_iteration()
                        # A record ends the wait at once, so a longer timeout only delays shutdown.
                        timeout = 1 if empty_polls < IDLE_POLL_COUNT else IDLE_POLL_TIMEOUT_SECONDS
                        empty_polls = 0 if worker.run_once(timeout) else empty_polls + 1
                        if not 0 < empty_polls < RECOVERY_POLL_COUNT:
                            failure_count = 0
                            clear_failure(component)
            except TransientConnectionError as error:
                failure_count += 1
                backoff = compute_backoff(failure_count, 0.25, MAX_BACKOFF_SECONDS)
                report_failure(component, reason := str(error), failure_kind)
                log.warning("reconnecting", stage=component, reason=reason, wait_seconds=backoff)
    clear_failure(component)


def run_stage(
    stage: Stage[Any],
    connect_bus: Callable[[], Bus],
    stop: Event,
    liveness_directory: Path | None = None,
    options: WorkerOptions | None = None,
) -> None:
    """Run `stage` until `stop` is set. Each iteration touches a file in `liveness_directory`."""

    def touch_liveness_file() -> None:
        if liveness_directory:
            liveness_directory.mkdir(parents=True, exist_ok=True)
            (liveness_directory / stage.name).touch()

    run_with_reconnect(
        lambda bus: Worker(stage, bus, options),
        connect_bus,
        stop,
        touch_liveness_file,
        component=stage.name,
        failure_kind=FailureKind.STAGE,
    )
