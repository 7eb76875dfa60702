"""Views of a running deployment: its status, its topics and its skill."""

from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

import structlog

from smogcast.application import factories
from smogcast.application.lifecycle import UsageError
from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import LogRestartedError
from smogcast.streaming.topics import RETENTION_DAYS

if TYPE_CHECKING:
    from smogcast.archive.archive import Archive
    from smogcast.daemon.monitoring.system_status import SystemStatus


def read_system_status(settings: Settings) -> SystemStatus:
    from smogcast.daemon.monitoring.system_status import SystemReader

    # Fails fast if no daemon is running. Each query would otherwise wait for the embedded Redis.
    factories.create_redis_client(settings, timeout_seconds=1).close()
    with closing(factories.create_connection_manager(settings)) as connections:
        return SystemReader(settings, connections).collect_status()


def open_scored_archive(settings: Settings) -> Archive:
    """Open the archive, after scoring the forecasts that the archiver has not yet scored."""
    from smogcast.archive.archive import Archive
    from smogcast.archive.maintenance import ArchiveMaintenance

    archive = Archive(settings.archive_directory)
    if archive.work_directory.exists():
        maintenance = ArchiveMaintenance(archive)
        maintenance.compact_tables()
        maintenance.score_forecasts()
    return archive


def follow_topic(
    settings: Settings, topic: str, *, from_start: bool, stop_at_end: bool
) -> Generator[list[bytes]]:
    """Yield the values of each poll, even if there are none. `topic` may include the prefix."""
    topic = topic.removeprefix(f"{settings.topic_prefix}.")
    if topic not in RETENTION_DAYS:
        raise UsageError(f"unknown topic {topic!r}; the topics are {', '.join(RETENTION_DAYS)}")
    while True:
        with (
            closing(factories.connect_bus(settings)) as bus,
            closing(bus.follow_topic(topic, from_start=from_start)) as follower,
        ):
            try:
                while True:
                    records = follower.poll(0.25)
                    if stop_at_end and not records and follower.is_at_end():
                        return
                    yield [record.value for record in records]
            except LogRestartedError as error:
                structlog.get_logger().warning(f"{error}; following it from its start")
                from_start = True
