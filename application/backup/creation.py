"""Writes a backup, whether or not the daemon is running."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Final

from smogcast.application.backup import container
from smogcast.application.backup.models import copy_model_store
from smogcast.application.backup.topics import save_topics
from smogcast.application.factories import connect_bus, run_embedded_redis
from smogcast.archive.archive import Archive
from smogcast.archive.snapshot import link_snapshot
from smogcast.daemon.archiver.catch_up import archive_topics, read_archived_offsets
from smogcast.domain.errors import ConfigurationError, SmogcastError
from smogcast.runtime.filesystem import acquire_file_lock
from smogcast.runtime.settings import Settings
from smogcast.streaming.servers.server_process import is_directory_locked

SETTINGS_FILE: Final = "smogcast.toml"
STATIONS_FILE: Final = "stations.csv"
DISCOVERED_STATIONS_FILE: Final = "discovered_stations.csv"


def create_backup(settings: Settings, path: Path, *, include_secrets: bool) -> None:
    """Write everything that was published before the call to `path`, which must not exist."""
    if path.exists():
        raise ConfigurationError(f"{path} exists. A backup never replaces a file.")
    if not settings.archive_directory.is_dir():
        raise ConfigurationError(
            f"There is no archive in {settings.archive_directory}. Use the `home` and `archive` "
            "settings of a daemon with the `archiver` role."
        )
    archive = Archive(settings.archive_directory)
    try:
        with _use_staging_directory(archive) as directory:
            manifest = _save_streams(settings, archive, directory)
            copy_model_store(settings.models_url, str(directory / container.MODELS_SECTION))
            _save_config(settings, directory / container.CONFIG_SECTION, include_secrets)
            container.write_backup(directory, manifest, path)
    except OSError as error:
        raise SmogcastError(f"Cannot back up to {path}: {error}") from None


@contextmanager
def _use_staging_directory(archive: Archive) -> Iterator[Path]:
    """Yield an empty, private directory on the archive's file system."""
    directory = archive.work_directory / "backup"
    with acquire_file_lock(archive.work_directory / "backup.lock"):
        shutil.rmtree(directory, ignore_errors=True)  # Left by a backup that was killed.
        directory.mkdir(mode=0o700)
        try:
            yield directory
        finally:
            shutil.rmtree(directory)


def _save_streams(
    settings: Settings, archive: Archive, directory: Path
) -> container.BackupManifest:
    is_running = is_directory_locked(settings.home / "redis")
    with (
        nullcontext() if is_running else run_embedded_redis(settings),
        closing(connect_bus(settings)) as bus,
    ):
        channels = save_topics(settings, bus, directory / container.TOPICS_SECTION)
        # The offsets come first: a snapshot that is ahead of them only causes repeated records.
        offsets = read_archived_offsets(archive, settings, bus)
        snapshot = link_snapshot(archive, directory / container.ARCHIVE_SECTION)
        archive_topics(snapshot, settings, bus, offsets)
    snapshot.lock_path.unlink()
    return container.BackupManifest(channels=channels)


def _save_config(settings: Settings, directory: Path, include_secrets: bool) -> None:
    directory.mkdir()
    # Every credential, and every URL that can hold one, is a SecretStr, which is masked.
    masked_settings = settings.model_dump_json(indent=2, exclude_defaults=True)
    (directory / "settings.json").write_text(masked_settings, encoding="utf-8")
    for name, source in {
        STATIONS_FILE: settings.stations,
        DISCOVERED_STATIONS_FILE: settings.discovered_stations_path,
        SETTINGS_FILE: Path(SETTINGS_FILE) if include_secrets else None,
    }.items():
        if source and source.exists():
            shutil.copyfile(source, directory / name)
