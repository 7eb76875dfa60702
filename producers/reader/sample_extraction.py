"""Converts one raw table, long or wide, to samples with a station, an end time and a duration."""

import time
from typing import Final

import numpy as np

from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.errors import InputFileError
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.producers.plausibility import is_multi_hour_mean
from smogcast.producers.reader import repairs, row_validation, timezones
from smogcast.producers.reader.column_mapping import ColumnMapping
from smogcast.producers.reader.datetime_parsing import Seconds, parse_datetimes
from smogcast.producers.reader.import_report import ImportReport, format_truncated_list
from smogcast.producers.reader.intervals import compute_intervals
from smogcast.producers.reader.number_parsing import parse_numbers
from smogcast.producers.reader.raw_table import RawTable
from smogcast.producers.reader.samples import Samples
from smogcast.producers.reader.value_extraction import ValueExtractor, match_row_quantities

_MAX_FUTURE_SECONDS: Final = 365 * DAY


def extract_samples(
    table: RawTable,
    mapping: ColumnMapping,
    timezone: str | None,
    station: str | None,
    report: ImportReport,
) -> Samples:
    """`station` is the id for a table without ids, or selects one of several stations."""
    mapping.reject_duplicate_columns()
    report.ignored_names.update(unused_names := mapping.list_unused_names())
    report.unmatched_names.update(unused_names)
    report.notes.update(filter(None, [mapping.format.note]))
    report.matched_names |= {
        mapping.get_name(v): v.quantity for v in mapping.value_columns if v.quantity
    }
    table = repairs.fill_from_fallback_columns(table, mapping)
    datetimes = parse_datetimes(table, mapping.time_columns, mapping.format)
    local_times = datetimes.to_local_times(table, mapping.time_columns)
    row_validation.validate_skipped_rows(table, mapping, np.isfinite(local_times), report)
    has_time = np.isfinite(local_times) & ~_find_misdated_rows(table, local_times, report)
    table, datetimes = table.filter_rows(has_time), datetimes.filter_rows(has_time)

    codes, ids = _get_station_codes(table, mapping, station)
    quantity_codes, matches = match_row_quantities(table, mapping, report)
    is_long = mapping.variable_column is not None
    mask = np.isin(quantity_codes, list(matches)) if is_long else np.ones(len(table), bool)
    if station and len(ids) > 1:
        mask &= np.array([station_id == station for station_id in ids])[codes]
    table, datetimes = table.filter_rows(mask), datetimes.filter_rows(mask)
    codes, quantity_codes = codes[mask], quantity_codes[mask]
    if not has_time.any():
        report.warn("a header has no data rows")
    if not len(table):
        return Samples(ids, codes, codes, codes, codes, {})

    resolver = timezones.OffsetResolver(table, mapping, timezone, report)
    series_ids = codes * (quantity_codes.max() + 1) + quantity_codes
    intervals = compute_intervals(resolver, datetimes, series_ids)
    ends, durations, offsets, utc_offsets, is_ambiguous, rows = intervals
    if rows is not None:
        table, codes = table.take_rows(rows), codes[rows]
    if "cpcb_units" in mapping.format.repairs:
        table = repairs.repair_cpcb_rows(table, mapping, codes, utc_offsets, report)
    excluded_rows = {
        "averaged over more than an hour": (durations > HOUR) | _find_long_means(table, mapping),
        "in an hour that DST skips or repeats": is_ambiguous,
    }
    extractor = ValueExtractor(table, mapping, report, excluded_rows)
    zone_names = resolver.get_zone_names(datetimes, codes, ends, utc_offsets)
    if mapping.format.column_kind == "variables":
        report.timezones |= {ids[code]: name for code, name in zone_names.items()}
        return Samples(ids, codes, ends, durations, offsets, extractor.extract_by_variable())
    ids, codes, values = extractor.extract_by_station(station)
    report.timezones |= dict.fromkeys(ids, zone_names[0]) if zone_names else {}
    ends, durations, offsets = (np.tile(array, len(codes)) for array in (ends, durations, offsets))
    samples = Samples(ids, codes.repeat(len(table)), ends, durations, offsets, values)
    # Merge early to save memory: a year of such files has tens of millions of cells.
    return samples.merge_duplicates(report)


def _find_misdated_rows(table: RawTable, local_times: Seconds, report: ImportReport) -> BoolArray:
    """Return the rows in the far future, if they are a minority that is distant from the rest."""
    is_future = local_times > time.time() + _MAX_FUTURE_SECONDS
    if not is_future.any():
        return is_future
    is_future &= local_times > np.nanmedian(local_times) + 10 * _MAX_FUTURE_SECONDS
    if is_future.any():
        rows = format_truncated_list(list(map(str, np.unique(table.row_numbers[is_future]))), 6)
        date = np.datetime64(int(local_times[is_future][0]), "s").astype("M8[D]")
        report.warn(f"skipped rows dated years in the future, such as {date}: {rows}")
    return is_future


def _find_long_means(table: RawTable, mapping: ColumnMapping) -> BoolArray:
    if mapping.coverage_column is None or mapping.sample_count_column is None:
        return np.zeros(len(table), bool)
    columns = [mapping.coverage_column, mapping.sample_count_column]
    return is_multi_hour_mean(*parse_numbers(table, columns, mapping.format)[0])


def has_station_ids(table: RawTable, mapping: ColumnMapping) -> bool:
    """Return whether the table itself identifies its stations."""
    if mapping.format.column_kind == "stations" or _has_station_column(table, mapping):
        return True
    return bool(table.get_title_value(mapping.format.station_title))


def _has_station_column(table: RawTable, mapping: ColumnMapping) -> bool:
    if not (columns := mapping.station_columns) or not len(table):
        return False
    return any(table.get_row(0)[i] for i in columns) or bool(table.match_cells(columns, ".").any())


def _get_station_codes(
    table: RawTable, mapping: ColumnMapping, default_id: str | None
) -> tuple[IntArray, list[str]]:
    if mapping.format.column_kind == "stations" or not len(table):
        return np.zeros(len(table), np.int64), []
    if _has_station_column(table, mapping):
        return row_validation.parse_station_ids(table, mapping)
    if (station_id := table.get_title_value(mapping.format.station_title) or default_id) is None:
        unread = format_truncated_list(mapping.list_unused_names())
        alternative = f", or one of {unread} with the key station= of --format" if unread else ""
        raise InputFileError(
            f"there is no station column such as {''.join(mapping.format.station_columns[:1])!r}; "
            f"specify the station's id with --station{alternative}"
        )
    return np.zeros(len(table), np.int64), row_validation.validate_station_ids([station_id])
