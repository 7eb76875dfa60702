"""The daemon's roles. Each is a factory of tasks, which block until `stop` is set.

A factory imports its own dependencies, so that a process loads only those of its roles.
"""

import gc
import math
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from threading import Event
from typing import Any, Final

import structlog

from smogcast.application import factories
from smogcast.application.factories import connect_bus, create_redis_client
from smogcast.domain.errors import SmogcastError
from smogcast.runtime.concurrency import run_concurrently
from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.protocols import Bus
from smogcast.streaming.reconnect import run_stage, run_with_reconnect
from smogcast.streaming.records import Checkpoint
from smogcast.streaming.stage import Stage
from smogcast.streaming.state.snapshots import SnapshotDirectory
from smogcast.streaming.topics import FORECASTER, READINGS
from smogcast.streaming.worker import WorkerOptions

log = structlog.get_logger()
SNAPSHOT_INTERVAL_SECONDS: Final = 60
BATCHES_PER_POLL: Final = 5
"""The forecaster commits all but the last of them while it computes the next."""
SWITCH_INTERVAL_SECONDS: Final = 0.0005
"""The I/O and inference threads need the GIL briefly but often, and by default wait 5 ms for it."""
type Task = Callable[[], None]


def _create_stage_tasks(settings: Settings, stop: Event, *stages: Stage[Any]) -> list[Task]:
    connect = partial(connect_bus, settings)
    return [partial(run_stage, stage, connect, stop, settings.alive) for stage in stages]


def _create_alerter_tasks(settings: Settings, stop: Event) -> list[Task]:
    from smogcast.daemon.alerter.area_processor import AreaAlerter
    from smogcast.daemon.alerter.processor import Alerter

    stages = (
        stage_type(settings, settings.load_stations(), settings.pollutants)
        for stage_type in (Alerter, AreaAlerter)
    )
    return _create_stage_tasks(settings, stop, *stages)


def _create_api_tasks(settings: Settings, stop: Event) -> list[Task]:
    from smogcast.web.app import create_app
    from smogcast.web.dependencies import AppContext
    from smogcast.web.server import create_listening_socket, format_url, serve_http

    def serve_api() -> None:
        connections = factories.create_connection_manager(settings)
        with create_listening_socket(settings) as listener, closing(connections):
            context = AppContext(settings, connections, stop)
            log.info("dashboard and API listening", url=format_url(*listener.getsockname()[:2]))
            serve = partial(serve_http, create_app(context), listener, stop)
            consume_alerts = partial(context.alert_consumer.run, connections.connect_bus, stop)
            run_concurrently([serve, consume_alerts], stop)

    return [serve_api]


def _save_snapshots(settings: Settings, stop: Event) -> None:
    """Copy the forecaster's state to the archive. Only Kafka has a log to replay after it."""
    snapshots = SnapshotDirectory(settings.snapshot_directory)
    with closing(factories.create_connection_manager(settings)) as connections:
        while settings.kafka and not stop.wait(SNAPSHOT_INTERVAL_SECONDS):
            try:
                with connections.use_bus() as bus:
                    store = bus.open_store(FORECASTER, READINGS)
                    for _ in snapshots.save_due_snapshots(store, bus.get_partition_count(READINGS)):
                        if stop.is_set():
                            break
            except (OSError, TransientConnectionError, SmogcastError) as error:
                log.warning("snapshot failed", reason=str(error))
                connections.close()  # The topic may have been recreated.


def _create_archiver_tasks(settings: Settings, stop: Event) -> list[Task]:
    from smogcast.archive.archive import Archive
    from smogcast.daemon.archiver.maintenance_scheduler import run_maintenance_loop
    from smogcast.daemon.archiver.processors import create_archivers

    archive = Archive(settings.archive_directory)
    return [
        partial(_save_snapshots, settings, stop),
        partial(run_maintenance_loop, archive, settings.forecast_retention_days, stop),
        *_create_stage_tasks(settings, stop, *create_archivers(archive, settings)),
    ]


def _create_delivery_tasks(settings: Settings, stop: Event) -> list[Task]:
    if not settings.receivers:
        return []
    from smogcast.daemon.delivery.dead_letters import DeadLetterStore, get_delivery_stage_name
    from smogcast.daemon.delivery.senders import create_sender
    from smogcast.daemon.delivery.worker import DeliveryWorker

    channels = settings.get_delivery_channels()
    senders = {name: create_sender(name, channel.receiver) for name, channel in channels.items()}

    def create_worker(name: str, bus: Bus) -> DeliveryWorker:
        receiver, topic = channels[name]
        dead_letters = DeadLetterStore(create_redis_client(settings), settings.namespace, name)
        return DeliveryWorker(name, receiver, senders[name], bus, dead_letters, stop, topic)

    def deliver_alerts(name: str) -> None:
        connect, stage = partial(connect_bus, settings), get_delivery_stage_name(name)
        run_with_reconnect(partial(create_worker, name), connect, stop, component=stage)

    return [partial(deliver_alerts, name) for name in senders]


def _create_feed_tasks(settings: Settings, stop: Event) -> list[Task]:
    if not (settings.feeds or (settings.weather and settings.stations)):
        if settings.weather:
            log.warning("no weather", reason="requires a feed, or a stations file with coordinates")
        return []
    from smogcast.producers.feeds.factory import create_configured_feeds
    from smogcast.producers.feeds.runner import FeedRunner

    context = factories.create_feed_context(settings, stop)
    return [FeedRunner(create_configured_feeds(context), context).run_until_stopped]


def restore_from_archive(settings: Settings) -> None:
    """Rebuild the forecaster's state after Redis, the only log without Kafka, lost its data."""
    if settings.kafka or not settings.archive_directory.exists():
        return
    with closing(connect_bus(settings)) as bus:
        if bus.open_store(FORECASTER, READINGS).get_offset(0) is not None:
            return  # Before the imports, which would delay every start.
    from smogcast.archive.archive import Archive
    from smogcast.daemon.forecaster.state_restore import rebuild_state
    from smogcast.daemon.forecaster.state_validation import FORECASTER_RESTORE_POLICY

    archive, policy = Archive(settings.archive_directory), FORECASTER_RESTORE_POLICY
    with (
        closing(connect_bus(settings)) as bus,
        closing(bus.subscribe(FORECASTER, READINGS, restore_policy=policy)) as subscription,
    ):
        # In a new deployment, every archived reading is also still in the stream.
        is_new = not archive.forecasts_table.list_parts() and bus.get_end_offsets(READINGS)[0]
        if subscription.store.get_offset(0) is not None or is_new:
            return
        if patches := rebuild_state({}, archive, (), bus, settings.load_stations()).get(0):
            subscription.store.save(Checkpoint(0, None, 0, patches, is_snapshot=True))
            log.warning("Redis was empty: restored the windows from the archive")


def _create_forecaster_tasks(settings: Settings, stop: Event) -> list[Task]:
    from smogcast.daemon.forecaster.model_reloader import ModelReloader
    from smogcast.daemon.forecaster.processor import Forecaster
    from smogcast.forecasting.inference.device import describe_device
    from smogcast.model_store import promotion

    stations = settings.load_stations()
    pollutants = promotion.get_enabled_pollutants(settings)
    stores = [factories.open_model_store(settings, pollutant) for pollutant in pollutants]
    for store in stores:
        promotion.apply_startup_promotions(store, settings.model)
    reloaders = [ModelReloader(store) for store in stores]
    models = [reloader.model for reloader in reloaders]
    model_names = " ".join(model.name for model in models)
    log.info("model ready", model=model_names, device=describe_device())
    # Imports create many long-lived objects, and a full collection would stall the stream.
    gc.freeze()
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    stage = Forecaster(models, stations, allowed_stations=settings.load_allowed_stations())
    batch_size = math.ceil(settings.batch / len(models))
    options = WorkerOptions(SnapshotDirectory(settings.snapshot_directory), batch_size, stop)
    poll_settings = settings.model_copy(update={"batch": BATCHES_PER_POLL * batch_size})

    def restore_and_connect() -> Bus:
        restore_from_archive(settings)
        return connect_bus(poll_settings)

    return [
        partial(run_stage, stage, restore_and_connect, stop, settings.alive, options),
        *(partial(reloader.finish_warm_up, stop) for reloader in reloaders),
        *(partial(reloader.run_reload_loop, stage.swap_model, stop) for reloader in reloaders),
    ]


def _create_materialized_view_tasks(settings: Settings, stop: Event) -> list[Task]:
    from smogcast.daemon.materialized_views import LatestForecasts, RecentRejections

    return _create_stage_tasks(settings, stop, LatestForecasts(), RecentRejections())


def _create_trainer_tasks(settings: Settings, stop: Event) -> list[Task]:
    from smogcast.daemon.trainer.supervisor import Trainer
    from smogcast.model_store.promotion import get_enabled_pollutants

    pollutants = get_enabled_pollutants(settings)
    return [Trainer(settings, stop, pollutant).run_until_stopped for pollutant in pollutants]


ROLES: Final[dict[str, Callable[[Settings, Event], list[Task]]]] = {
    "alerter": _create_alerter_tasks,
    "api": _create_api_tasks,
    "archiver": _create_archiver_tasks,
    "delivery": _create_delivery_tasks,
    "feeds": _create_feed_tasks,
    "forecaster": _create_forecaster_tasks,
    "latest": _create_materialized_view_tasks,
    "trainer": _create_trainer_tasks,
}
"""The keys are the public values of `--role`."""
