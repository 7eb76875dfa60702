"""Distributes roles over processes, and stops them in dependency order."""

import signal
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from subprocess import TimeoutExpired
from threading import Event
from typing import Final

import structlog

from smogcast.application.factories import connect_bus, create_redis_client, run_embedded_redis
from smogcast.application.failure_reporting import publish_failures
from smogcast.application.forecaster_pool import count_available_cores, watch_worker_count
from smogcast.application.lifecycle import exit_on_error, start_exit_timer
from smogcast.application.roles import ROLES, Task, restore_from_archive
from smogcast.domain.errors import SmogcastError
from smogcast.runtime.concurrency import run_concurrently
from smogcast.runtime.failures import FailureKind, report_failure
from smogcast.runtime.logging_config import configure_logging
from smogcast.runtime.processes import describe_exit_status, limit_malloc_arenas, run_in_subprocess
from smogcast.runtime.settings import Settings
from smogcast.runtime.threads import run_in_daemon_thread
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.redis_client import translate_redis_errors
from smogcast.streaming.state.counters import count_lag, read_counters
from smogcast.streaming.state.heartbeat import read_progress
from smogcast.streaming.state.keys import build_group_id
from smogcast.streaming.topics import (
    ALERTS,
    AREAS,
    BULLETINS,
    FORECASTER,
    FORECASTS,
    READINGS,
    REJECTED,
)

log = structlog.get_logger()
ISOLATED_ROLES: Final[tuple[str, ...]] = ("forecaster", "api")
"""Each of these gets its own process, because threads contend for the GIL."""
DOWNSTREAM_TOPICS: Final = {
    "alerter": (FORECASTS, AREAS),
    "archiver": (READINGS, FORECASTS, ALERTS, BULLETINS),
    "delivery": (ALERTS, BULLETINS),
    "latest": (FORECASTS, REJECTED),
}
"""The roles that stop after the forecaster, and the topics that they drain first."""
DRAIN_TIMEOUT_SECONDS: Final = 4
TOPIC_ORDER: Final = (READINGS, FORECASTS, REJECTED, AREAS, ALERTS, BULLETINS)
"""The end of the alerts topic is final only after the forecasts have been processed."""
SHUTDOWN_TIMEOUT_SECONDS: Final = 9
"""Docker, and the Kubernetes manifests, send SIGKILL after 10 s."""
SIGNAL_SKEW_SECONDS: Final = 1
"""How much later than its child the parent may receive a SIGTERM that was sent to both."""


def run_daemon(names: Sequence[str], settings: Settings, stop: Event) -> None:
    """Call `run_roles`. The forecaster's process also runs the embedded Redis, for all roles."""
    with ExitStack() as stack:
        if FORECASTER in names:
            stack.enter_context(run_embedded_redis(settings))
            with suppress(TransientConnectionError):  # The forecaster retries when it connects.
                restore_from_archive(settings)
        run_roles(names, settings, stop)


def run_roles(names: Iterable[str], settings: Settings, stop: Event) -> None:
    """Run the roles until `stop` is set. Raises if a role fails or a child process exits first.

    The roles in `DOWNSTREAM_TOPICS` stop last, once they have processed the forecaster's output.
    """
    names = list(names)
    groups = [[name] for name in ISOLATED_ROLES if name in names]
    groups.append([name for name in names if name not in ISOLATED_ROLES])
    local_names, *child_groups = filter(None, groups)
    tasks: list[Task] = []
    downstream_stop = stop
    if FORECASTER in names:
        limit_malloc_arenas()
        local_names.remove(FORECASTER)
        downstream_stop = Event()
        topics = {topic for name in names for topic in DOWNSTREAM_TOPICS.get(name, ())}
        tasks.append(
            partial(_run_forecaster, settings, topics, len(child_groups), stop, downstream_stop)
        )
    for group in child_groups:
        tasks.append(partial(_supervise_child, group, settings, stop, downstream_stop))
    with publish_failures(settings):
        tasks += _create_tasks(local_names, settings, stop, downstream_stop)
        run_concurrently(tasks, stop, downstream_stop)


def _create_tasks(
    names: Iterable[str], settings: Settings, stop: Event, downstream_stop: Event
) -> list[Task]:
    """Call the factories in one thread, because concurrent imports can deadlock."""
    tasks: list[Task] = []
    for name in names:
        tasks += ROLES[name](settings, downstream_stop if name in DOWNSTREAM_TOPICS else stop)
    return tasks


def _run_forecaster(
    settings: Settings,
    drained_topics: set[str],
    child_count: int,
    stop: Event,
    downstream_stop: Event,
) -> None:
    report_failure(FORECASTER, "starting: loading the model and the state", FailureKind.STARTING)
    tasks = ROLES[FORECASTER](settings, stop)
    if settings.kafka:
        from smogcast.forecasting.inference.device import is_gpu_available

        # The other roles get one core. Each process on a GPU would need its own context.
        core_count = 1 if is_gpu_available() else count_available_cores() - bool(child_count)
        tasks.append(partial(_run_extra_forecasters, settings, core_count, stop))
    run_concurrently(tasks, stop)
    if drained_topics and not downstream_stop.is_set():
        _drain_topics(settings, drained_topics)
    downstream_stop.set()


def _run_extra_forecasters(settings: Settings, core_count: int, stop: Event) -> None:
    """Add forecaster processes to the one in this process, as the number of stations grows."""
    with ThreadPoolExecutor(max(core_count, settings.workers or 1)) as executor:
        futures: list[Future[None]] = []
        for worker_count in watch_worker_count(settings, core_count, stop):
            if has_all_cores := 1 < core_count <= worker_count:
                _disable_inference_threads()
            for index in range(len(futures) + 1, worker_count):
                log.info("starting a forecaster process", worker_count=index + 1)
                base_id = settings.transactional_id
                changes = {"transactional_id": base_id and f"{base_id}.{index}"}
                child_settings = settings.model_copy(update=changes)
                arguments = [FORECASTER], child_settings, stop, stop
                supervise = partial(_supervise_child, *arguments, has_all_cores=has_all_cores)
                futures.append(executor.submit(run_concurrently, [supervise], stop))
    for future in futures:
        future.result()


def _disable_inference_threads() -> None:
    from smogcast.daemon.forecaster.inference_queue import disable_inference_threads

    disable_inference_threads()


def _supervise_child(
    names: Sequence[str],
    settings: Settings,
    stop: Event,
    downstream_stop: Event,
    *,
    has_all_cores: bool = False,
) -> None:
    """Forward `stop` to the child as SIGTERM, and `downstream_stop` as SIGUSR1."""
    niceness = 0 if FORECASTER in names else 3
    run_child = partial(_run_child, names, settings, has_all_cores=has_all_cores)
    with run_in_subprocess(run_child, niceness) as process:
        while (status := process.poll()) is None and not stop.wait(0.5):
            pass
        is_stopping = status in (0, -signal.SIGTERM) and stop.wait(SIGNAL_SKEW_SECONDS)
        if status is not None and not is_stopping:
            outcome = describe_exit_status(status)
            raise SmogcastError(f"The process of {', '.join(names)} {outcome}.")
        process.terminate()
        downstream_stop.wait()
        process.send_signal(signal.SIGUSR1)
        with suppress(TimeoutExpired):
            process.wait(SHUTDOWN_TIMEOUT_SECONDS)


def _run_child(names: Sequence[str], settings: Settings, *, has_all_cores: bool) -> None:
    """`has_all_cores` is whether every available core has a forecaster process."""
    configure_logging()
    if FORECASTER in names:
        limit_malloc_arenas()
    if has_all_cores:
        _disable_inference_threads()
    stop = Event()
    downstream_stop = Event() if DOWNSTREAM_TOPICS.keys() & names else stop
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    signal.signal(signal.SIGUSR1, lambda *_: downstream_stop.set())
    start_exit_timer(downstream_stop, SHUTDOWN_TIMEOUT_SECONDS, lambda: 1)

    def wait_for_stop() -> None:
        # Also keeps the process alive when its roles have no tasks.
        stop.wait()
        # The parent sends no SIGUSR1 unless it is stopping too.
        downstream_stop.wait(SHUTDOWN_TIMEOUT_SECONDS)
        downstream_stop.set()

    with exit_on_error(), publish_failures(settings):
        tasks = _create_tasks(names, settings, stop, downstream_stop)
        run_concurrently([*tasks, wait_for_stop], stop, downstream_stop)


def _drain_topics(settings: Settings, topics: Collection[str]) -> None:
    """Wait up to `DRAIN_TIMEOUT_SECONDS` for each running stage to reach the end of `topics`."""
    deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
    try:
        # In a thread, since a call to an unreachable server outlasts the deadline.
        future = run_in_daemon_thread(lambda: _wait_for_stages(settings, topics, deadline))
        future.result(DRAIN_TIMEOUT_SECONDS + 0.2)
    except (TimeoutError, TransientConnectionError, SmogcastError) as error:
        reason = str(error) or f"Redis or Kafka did not respond within {DRAIN_TIMEOUT_SECONDS} s"
        log.warning("unprocessed records are left for the next start", reason=reason)


@translate_redis_errors()
def _wait_for_stages(settings: Settings, topics: Collection[str], deadline: float) -> None:
    with closing(create_redis_client(settings)) as client, closing(connect_bus(settings)) as bus:
        stages = read_counters(client, settings.namespace)
        for topic in sorted(topics, key=TOPIC_ORDER.index):
            ends = bus.get_end_offsets(topic)
            for name, stage in stages.items():
                if stage.topic != topic or name == FORECASTER or not stage.get_served_partitions():
                    continue
                while True:
                    progress = read_progress(client, build_group_id(settings.namespace, name), ends)
                    offsets = {partition: offset for partition, (offset, _) in progress.items()}
                    if topic == READINGS:  # Only the position passes a transaction's marker.
                        offsets |= (
                            read_counters(client, settings.namespace).get(name, stage).offsets
                        )
                    if not (lag := count_lag(topic, offsets, ends, on_kafka=bool(settings.kafka))):
                        break
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"stage {name} has a lag of {lag:,} records")
                    time.sleep(0.05)
