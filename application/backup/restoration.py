"""Restores a backup while the daemon is stopped. Nothing is ever deleted or overwritten."""

import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Final

from smogcast.application.backup import container, creation
from smogcast.application.backup.models import copy_model_store, has_models
from smogcast.application.backup.topics import restore_topics
from smogcast.application.factories import connect_bus, create_redis_client, run_embedded_redis
from smogcast.archive.archive import METADATA_FILE, Archive
from smogcast.archive.snapshot import list_archive_files
from smogcast.daemon.archiver.processors import create_archivers
from smogcast.domain.errors import SmogcastError
from smogcast.domain.timestamps import format_timestamp
from smogcast.domain.variables import POLLUTANTS
from smogcast.runtime.filesystem import write_atomically
from smogcast.runtime.settings import Settings
from smogcast.streaming.redis_client import translate_redis_errors
from smogcast.streaming.servers.server_process import is_directory_locked
from smogcast.streaming.state.counters import read_counters
from smogcast.streaming.state.heartbeat import HEARTBEAT_TTL_SECONDS
from smogcast.streaming.topics import FORECASTER, READINGS, RETENTION_DAYS

HEARTBEAT_WAIT_SECONDS: Final = 3
ARCHIVE_PREFIX: Final = f"{container.ARCHIVE_SECTION}/"


def restore_backup(
    settings: Settings, path: Path, *, replace: bool, keep_topics: bool
) -> Iterator[str]:
    """Yield a description of each completed step. The whole backup is verified before any change.

    With `replace`, existing files are moved aside. With `keep_topics`, only files are restored,
    and the archivers read the retained records again.
    """
    suffix = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
    try:
        with container.open_backup(path) as backup:
            _check_daemon_stopped(settings)
            if not keep_topics:
                _check_topics_empty(settings)
            existing = _list_existing_paths(settings, backup.manifest.checksums, keep_topics)
            if existing and not replace:
                directories = ", ".join(sorted({str(path.parent) for path in existing}))
                raise SmogcastError(
                    f"There is data in {directories}. Use --replace to move it aside, or restore "
                    "with another SMOGCAST_HOME."
                )
            settings.archive_directory.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".restore-", dir=settings.archive_directory) as name:
                backup.extract_members(directory := Path(name))
                Archive(directory / container.ARCHIVE_SECTION)  # Validates the format version.
                yield from _restore_config(settings, directory / container.CONFIG_SECTION, suffix)
                yield from _move_aside(existing, suffix)
                yield from _restore_files(settings, directory)
                yield _restore_streams(settings, directory, backup.manifest, keep_topics)
    except OSError as error:
        raise SmogcastError(f"Cannot restore {path}: {error}") from None
    yield f"Restored the backup of {format_timestamp(backup.manifest.created_at)}."


def _check_daemon_stopped(settings: Settings) -> None:
    def read_last_heartbeat_time() -> float:
        with translate_redis_errors(), closing(create_redis_client(settings)) as client:
            stages = read_counters(client, settings.namespace).values()
        return max((max(stage.last_heartbeat_times.values()) for stage in stages), default=0)

    if not settings.redis:
        is_running = is_directory_locked(settings.home / "redis")
    elif (
        is_running := (sent_at := read_last_heartbeat_time()) > time.time() - HEARTBEAT_TTL_SECONDS
    ):
        time.sleep(HEARTBEAT_WAIT_SECONDS)
        is_running = read_last_heartbeat_time() > sent_at
    if is_running:
        raise SmogcastError("A daemon is running with these settings. Stop it before a restore.")


def _check_topics_empty(settings: Settings) -> None:
    """Check the external servers. The embedded Redis's files count as existing data."""
    if not (settings.kafka or settings.redis):
        return
    with closing(connect_bus(settings)) as bus:
        names = [
            bus.get_topic_name(topic)
            for topic in RETENTION_DAYS
            if any(bus.get_end_offsets(topic).values())
        ]
        if settings.redis and not names:
            store = bus.open_store(FORECASTER, READINGS)
            names = [store.group] if any(map(store.read_entries, store.list_partitions())) else []
    if names:
        raise SmogcastError(
            f"There is data in {', '.join(names)}, which a restore never deletes. Restore with a "
            "new `topic_prefix` and `group`, or use --keep-topics to restore only the files."
        )


def _list_existing_paths(
    settings: Settings, members: Iterable[str], keep_topics: bool
) -> list[Path]:
    """List the files and directories that the restore would replace."""
    archive = settings.archive_directory
    names = {path.relative_to(archive).parts[0] for path in list_archive_files(archive)}
    names |= {PurePath(name).parts[1] for name in members if name.startswith(ARCHIVE_PREFIX)}
    paths = {archive / name for name in names}
    if settings.stations != settings.discovered_stations_path:
        paths.add(settings.discovered_stations_path)
    if (models := _get_local_models_directory(settings)) is not None:
        paths |= {models / pollutant for pollutant in POLLUTANTS}
    if not (keep_topics or settings.redis):
        paths |= {settings.home / "redis", settings.home / "streams"}
    return sorted(filter(Path.exists, paths))


def _get_local_models_directory(settings: Settings) -> Path | None:
    url = settings.models_url.removeprefix("file://")
    return None if "://" in url else Path(url).expanduser()


def _move_aside(paths: list[Path], suffix: str) -> Iterator[str]:
    """Move `paths` within their parents, which may be mount points."""
    for parent in dict.fromkeys(path.parent for path in paths):
        (target := parent / f"_replaced-{suffix}").mkdir(mode=0o700)
        for path in paths:
            if path.parent == parent:
                path.rename(target / path.name)
        yield f"Moved the previous data to {target}."


def _restore_config(settings: Settings, directory: Path, suffix: str) -> Iterator[str]:
    target = settings.home / f"restored-config-{suffix}"
    target.mkdir(mode=0o700, parents=True)
    for path in directory.iterdir():
        shutil.copyfile(path, target / path.name)
    yield f"The backup's settings are in {target}, for reference."
    if (stations := target / creation.STATIONS_FILE).exists():
        if not settings.stations:
            yield f"The setting `stations` is missing. The backup's file is {stations}."
        elif not settings.stations.exists():
            write_atomically(settings.stations, stations.read_bytes(), exclusive=True)
            yield f"Restored {settings.stations}."
    settings.load_stations()  # An invalid file must stop the restore before any data is moved.


def _restore_files(settings: Settings, directory: Path) -> Iterator[str]:
    # A new id gives the archivers new consumer groups, whose offsets match the restored files.
    (directory / container.ARCHIVE_SECTION / METADATA_FILE).unlink()
    Archive(directory / container.ARCHIVE_SECTION).get_or_create_id()
    for path in (directory / container.ARCHIVE_SECTION).iterdir():
        path.rename(settings.archive_directory / path.name)
    yield f"Restored the archive in {settings.archive_directory}."
    discovered = directory / container.CONFIG_SECTION / creation.DISCOVERED_STATIONS_FILE
    if discovered.exists() and not settings.discovered_stations_path.exists():
        write_atomically(settings.discovered_stations_path, discovered.read_bytes())
    if has_models(settings.models_url):
        yield "Kept the remote model store, which is not empty."
    else:
        copy_model_store(str(directory / container.MODELS_SECTION), settings.models_url)
        yield "Restored the model store."


def _restore_streams(
    settings: Settings, directory: Path, manifest: container.BackupManifest, keep_topics: bool
) -> str:
    with run_embedded_redis(settings), closing(connect_bus(settings)) as bus:
        if not keep_topics:
            topics_directory = directory / container.TOPICS_SECTION
            count = restore_topics(settings, bus, topics_directory, manifest)
            return f"Restored the windows, alerts and bulletins, and {count:,} latest forecasts."
        for stage in create_archivers(Archive(settings.archive_directory), settings):
            store = bus.open_store(stage.name, stage.topic)
            for partition in store.list_partitions():
                store.delete_partition(partition)
        return "Kept the topics. The archivers will read their retained records again."
