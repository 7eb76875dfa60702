"""Reads a file of past weather forecasts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Final

import numpy as np

from smogcast.domain.arrays import IntArray, create_nan_array
from smogcast.domain.errors import InputFileError
from smogcast.domain.events import MAX_WEATHER_HOURS
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import WEATHER_VARIABLES
from smogcast.domain.weather import WeatherArchive, WeatherRun
from smogcast.producers.reader import file_discovery
from smogcast.producers.reader.column_mapping import ColumnMapping
from smogcast.producers.reader.column_names import normalize_name
from smogcast.producers.reader.datetime_parsing import parse_datetimes
from smogcast.producers.reader.formats import DEFAULT_FORMAT, load_builtin_format, validate_format
from smogcast.producers.reader.import_report import ImportReport
from smogcast.producers.reader.parsers import DecodingError, parse_tables
from smogcast.producers.reader.raw_table import RawTable, Row
from smogcast.producers.reader.remedies import (
    AmbiguousFormatError,
)
from smogcast.producers.reader.row_validation import parse_station_ids, validate_skipped_rows
from smogcast.producers.reader.samples import derive_dew_point
from smogcast.producers.reader.timezones import OffsetResolver
from smogcast.producers.reader.value_extraction import ValueExtractor

_REQUIRED_COLUMNS: Final = ("station", "issued_at", "time")
_OVERRIDES: Final = validate_format({"station": "station", "time": "time", "variable": []}, "")
_FORMAT: Final = load_builtin_format(DEFAULT_FORMAT).merge_overrides(_OVERRIDES)


def read_weather(
    path: Path | file_discovery.InputFile, timezone: str | None, *, simulated: bool
) -> WeatherArchive:
    """Read a table with one row per `station`, `issued_at` and `time`. Raises InputFileError."""
    runs: dict[str, list[WeatherRun]] = {}
    report = ImportReport()
    for file in file_discovery.load_input_files([path]):
        with file_discovery.wrap_file_errors(file.name):
            try:
                if not (tables := parse_tables(file, [_FORMAT], _find_header)):
                    raise InputFileError(f"found no header row with {', '.join(_REQUIRED_COLUMNS)}")
                for table in tables:
                    for station, run in _extract_runs(table, timezone, simulated, report):
                        runs.setdefault(station, []).append(run)
            except (AmbiguousFormatError, DecodingError) as error:  # --format does not apply.
                remedy = "save it as UTF-8 with ISO dates, plain numbers and units in the header"
                raise InputFileError(f"{error.args[0]}; {remedy}") from None
    report.log_warnings()
    return WeatherArchive(runs)


def _find_header(rows: list[Row]) -> int | None:
    required = {*map(normalize_name, _REQUIRED_COLUMNS)}
    return next((i for i, row in enumerate(rows) if required <= {*map(normalize_name, row)}), None)


def _parse_utc_times(resolver: OffsetResolver, column: int, series_ids: IntArray) -> IntArray:
    table = resolver.table
    datetimes = parse_datetimes(table, [column], _FORMAT)
    offsets, _ = resolver.resolve_offsets([column], datetimes, series_ids)
    table.reject_rows(np.isnan(offsets), [column], "falls on a DST transition; add its UTC offset")
    return (datetimes.to_local_times(table, [column]) - offsets).astype(np.int64)


def _extract_runs(
    table: RawTable, timezone: str | None, simulated: bool, report: ImportReport
) -> Iterator[tuple[str, WeatherRun]]:
    mapping = ColumnMapping(table.column_names, _FORMAT)
    mapping.reject_duplicate_columns()
    if not len(table) or not {v.quantity for v in mapping.value_columns} & set(WEATHER_VARIABLES):
        raise InputFileError(f"found no values of {', '.join(WEATHER_VARIABLES)}")
    time_columns = mapping.time_columns
    local_times = parse_datetimes(table, time_columns, _FORMAT).to_local_times(table, time_columns)
    validate_skipped_rows(table, mapping, np.isfinite(local_times), report)
    table = table.filter_rows(np.isfinite(local_times))
    codes, ids = parse_station_ids(table, mapping)
    resolver = OffsetResolver(table, mapping, timezone, ImportReport())
    issue_column = list(map(normalize_name, table.column_names)).index(normalize_name("issued_at"))
    issued_at = _parse_utc_times(resolver, issue_column, np.arange(len(table)))
    times = _parse_utc_times(resolver, time_columns[0], issued_at * len(ids) + codes)
    is_too_far = np.abs(times - issued_at) > MAX_WEATHER_HOURS * HOUR
    table.reject_rows(is_too_far, time_columns, f"is over {MAX_WEATHER_HOURS} hours from issued_at")
    extractor = ValueExtractor(table, mapping, report, excluded={})
    columns = derive_dew_point(extractor.extract_by_variable(), report)
    nan_column = create_nan_array(len(table))
    values = np.stack([columns.get(name, nan_column) for name in WEATHER_VARIABLES], axis=1)

    order = np.lexsort((issued_at, codes))
    order = order[times[order] > issued_at[order] - HOUR]  # Drop the hours before the issue time.
    run_starts = np.flatnonzero((np.diff(codes[order]) != 0) | (np.diff(issued_at[order]) != 0)) + 1
    for rows in filter(len, np.split(order, run_starts)):
        run = WeatherRun.from_values(int(issued_at[rows[0]]), times[rows], values[rows], simulated)
        yield ids[codes[rows[0]]], run
