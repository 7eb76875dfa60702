"""The reader's entry points: files of readings as validated hourly tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from smogcast.domain.errors import InputFileError
from smogcast.domain.variables import POLLUTANTS
from smogcast.producers.reader.aggregation import aggregate_readings
from smogcast.producers.reader.file_discovery import InputFile, load_input_files, wrap_file_errors
from smogcast.producers.reader.file_reading import Batch, FileReader
from smogcast.producers.reader.formats import parse_format_option, split_format_option
from smogcast.producers.reader.import_report import ImportReport, format_truncated_list
from smogcast.producers.reader.option_checks import reject_ineffective_overrides
from smogcast.producers.reader.row_validation import validate_station_ids
from smogcast.producers.reader.samples import Samples
from smogcast.producers.reader.timezones import parse_timezone

Paths = Sequence[Path | InputFile]


def read_readings(
    paths: Paths,
    file_format: str | None = None,
    timezone: str | None = None,
    station: str | None = None,
    *,
    report: ImportReport | None = None,
) -> pd.DataFrame:
    """Return one row per station-hour, sorted by time and station. Raises InputFileError if none.

    The columns are `station`, `time` (UTC) and every variable (float32, NaN if missing).
    `file_format` is the value of `--format`. `station` selects one of several stations, or names
    the only one. Dropped values are recorded in `report`, or logged if it is None.
    """
    collected = report or ImportReport()
    if not (batches := list(iterate_samples(paths, file_format, timezone, station, collected))):
        raise create_empty_input_error(paths, collected)
    samples = Samples.concatenate_batches(batches)
    batches.clear()
    readings, _ = aggregate_readings(samples, collected)
    is_pollutant_required = "pollutants" not in collected.used_keys
    if readings.empty or (
        is_pollutant_required and not any(readings[name].count() for name in POLLUTANTS)
    ):
        raise create_empty_input_error(paths, collected)
    if report is None:
        collected.log_warnings()
    return readings


def create_empty_input_error(paths: Paths, report: ImportReport) -> InputFileError:
    """Return the error for files without a pollutant value, with the causes in `report`."""
    causes = [f"Dropped: {counts}" for counts in report.format_drop_counts()]
    causes += list(report.warnings)[:3]
    if report.ignored_names:
        causes.append(f"Ignored: {format_truncated_list(report.ignored_names)}")
    names = ", ".join(path.name if isinstance(path, InputFile) else str(path) for path in paths)
    return InputFileError("\n  ".join([f"Found no readings of a pollutant in {names}.", *causes]))


def iterate_samples(
    paths: Paths, spec: str | None, timezone: str | None, station: str | None, report: ImportReport
) -> Iterator[Samples]:
    """Yield each table's samples, with one file in memory at a time unless `station` is given.

    Errors that concern all files, such as an option without effect, are raised at the end.
    """
    report.spec = spec
    reader = FileReader(spec, parse_format_option(spec), timezone, station, report)
    parse_timezone(timezone or "UTC")  # Reject invalid options before any file is read.
    validate_station_ids([] if station is None else [station])
    has_samples = False
    for samples, table_report in _iterate_batches(paths, reader):
        report.update(table_report)
        has_samples |= len(samples) > 0
        yield samples
    if has_samples:
        reject_ineffective_overrides(split_format_option(spec)[1], report)


def _iterate_batches(paths: Paths, reader: FileReader) -> Iterator[Batch]:
    batches: list[Batch] = []
    file_station_ids: dict[str, None] = {}
    first_without_pollutant = None
    for file in load_input_files(paths):
        with wrap_file_errors(file.name):
            contents = reader.read_file(file)
        if contents.lacks_pollutant:
            first_without_pollutant = first_without_pollutant or (file.name, contents.heads)
            reader.report.notes[
                f"some files, such as {first_without_pollutant[0]}, have no pollutant"
            ] += 1
        if reader.station is None:
            yield from contents.batches
        else:
            batches += contents.batches
            file_station_ids |= contents.station_ids
        del file, contents  # Release them before the next file is loaded.
    if first_without_pollutant and {*POLLUTANTS}.isdisjoint(reader.report.matched_names.values()):
        name, heads = first_without_pollutant
        raise InputFileError(f"{name}: {reader.describe_missing_pollutant(name, heads)}")
    if reader.station is not None:
        yield from _select_station(batches, reader.station, list(file_station_ids), reader.report)


def _select_station(
    batches: list[Batch], station: str, file_station_ids: list[str], report: ImportReport
) -> list[Batch]:
    if not file_station_ids or station in file_station_ids:
        return [b for b in batches if station in b[0].station_ids or not b[0].station_ids]
    names = format_truncated_list(file_station_ids)
    if len(file_station_ids) > 1:
        raise InputFileError(f"Found no readings of station {station!r}, only of {names}.")
    report.warn(f"renamed the station {names} to {station}")
    for _, details in batches:
        if details.timezones:
            details.timezones = {station: details.timezones.popitem()[1]}
    return [(replace(samples, station_ids=[station]), details) for samples, details in batches]
