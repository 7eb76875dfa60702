"""Exports a table of the archive to a file or to standard output."""

import os
import sys
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Final

import structlog

from smogcast.application.offline_data import resolve_local_time
from smogcast.archive.archive import Archive
from smogcast.archive.export import FORECAST_KINDS, ExportKind, Selection, iterate_export
from smogcast.archive.maintenance import ArchiveMaintenance
from smogcast.archive.table_writers import write_csv, write_parquet
from smogcast.domain.errors import ConfigurationError, SmogcastError
from smogcast.domain.stations import group_stations_by_area
from smogcast.domain.timestamps import format_timestamp
from smogcast.runtime.filesystem import open_atomically
from smogcast.runtime.settings import Settings

log = structlog.get_logger()
_WRITERS: Final = {".csv": write_csv, ".parquet": write_parquet}


def open_current_archive(settings: Settings) -> Archive:
    """Open the archive and, if it is writable, compact it so that its newest rows are visible."""
    archive = Archive(settings.archive_directory)
    if os.access(archive.work_directory, os.W_OK):
        ArchiveMaintenance(archive).compact_tables()
    return archive


def resolve_time(
    time: datetime | None,
    settings: Settings,
    stations: Collection[str] | None,
    default_timezone: str | None = None,
) -> int | None:
    """Return Unix seconds. Without a UTC offset, `time` is local to `stations`, by default all."""
    if time is None:
        return None
    registry = settings.load_stations(default_timezone)
    # An unlisted id, such as the empty one, has the default time zone.
    station_ids = stations or registry.sites or [""]
    return resolve_local_time(time, map(registry.get_timezone_name, station_ids))


def resolve_export_time(
    time: datetime | None, settings: Settings, kind: ExportKind, names: Collection[str] | None
) -> int | None:
    """Return a `Selection` bound. `names` are station ids or, for alerts and bulletins, areas."""
    if time and kind == "bulletins":  # The table stores each local date as midnight UTC.
        return int(datetime(time.year, time.month, time.day, tzinfo=UTC).timestamp())
    if time and names and kind == "alerts":
        areas = group_stations_by_area(settings.load_stations().sites)
        names = [station for name in names for station in areas.get(name, (name,))]
    return resolve_time(time, settings, names)


def export_table(
    settings: Settings, kind: ExportKind, selection: Selection, output_path: Path | None
) -> int:
    """Write CSV or Parquet, by the suffix of `output_path`, and return the row count.

    None writes CSV to standard output. A failed export leaves an existing file unchanged.
    """
    _validate_request(kind, selection, output_path)
    if not settings.archive_directory.is_dir():
        raise ConfigurationError(
            f"There is no archive in {settings.archive_directory}. Use the daemon's `home` and "
            "`archive` settings."
        )
    archive = open_current_archive(settings)
    if selection.stations is not None and kind != "bulletins":
        aliases = archive.ledger_file.read().get_aliases()
        stations = {aliases.get(station, station) for station in selection.stations}
        stations.update(selection.stations)  # A former id may still be the name of an area.
        selection = replace(selection, stations=stations)
    tables = iterate_export(archive, kind, selection)
    if output_path is None:
        row_count = write_csv(tables, sys.stdout.buffer)
    else:
        try:
            with open_atomically(output_path) as file:
                row_count = _WRITERS[output_path.suffix.lower()](tables, file)
        except OSError as error:
            raise SmogcastError(f"Cannot export to {output_path}: {error}") from None
    if not row_count:
        log.warning("no rows match the selection", table=kind, archive=str(archive.directory))
    return row_count


def _validate_request(kind: ExportKind, selection: Selection, output_path: Path | None) -> None:
    first, last = selection.first, selection.last
    if output_path and output_path.suffix.lower() not in _WRITERS:
        raise ConfigurationError(f"--out={output_path} must end in {' or '.join(_WRITERS)}.")
    if first is not None and last is not None and first > last:
        raise ConfigurationError(
            f"--from={format_timestamp(first)} is after --to={format_timestamp(last)}."
        )
    if selection.pollutants and kind not in FORECAST_KINDS:
        raise ConfigurationError(f"--pollutant applies only to {', '.join(FORECAST_KINDS)}.")
    if selection.leads and kind not in ("forecasts", "verification"):
        raise ConfigurationError("--lead applies only to forecasts and verification.")
