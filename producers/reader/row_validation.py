"""Validates the rows that have no time, and the station ids of the others."""

import re
import unicodedata
from typing import Final

import numpy as np
import pandas as pd

from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.errors import InputFileError
from smogcast.domain.quality_control import MAX_STATION_ID_LENGTH, is_valid_station_id
from smogcast.domain.units import parse_unit
from smogcast.producers.reader.column_mapping import ColumnMapping
from smogcast.producers.reader.datetime_parsing import INVALID_TIME, parse_datetimes
from smogcast.producers.reader.import_report import ImportReport, format_truncated_list
from smogcast.producers.reader.number_parsing import parse_numbers
from smogcast.producers.reader.raw_table import MAX_HEADER_ROWS, RawTable

_MAX_FOOTER_TOTALS: Final = 4
_INVALID_ID: Final = f"is not a station id: 1 to {MAX_STATION_ID_LENGTH} characters, on one line"


class TimeColumnError(InputFileError):
    """No row has a valid time, so the time may be in other columns."""


def validate_skipped_rows(
    table: RawTable, mapping: ColumnMapping, has_time: BoolArray, report: ImportReport
) -> None:
    """Raise InputFileError unless every row without a time is empty, a remark or a total.

    The units in a row under the header are stored in `mapping.value_columns`.
    """
    time_columns, all_columns = mapping.time_columns, range(table.cells.num_columns)
    has_extra_cells = table.match_cells(all_columns[len(table.column_names) :], ".").any(axis=0)
    problem = "is in a row with more cells than the header; check for an extra delimiter"
    table.reject_rows(has_extra_cells & has_time, time_columns, problem)
    if has_time.all():
        return
    skipped, columns = table.filter_rows(~has_time), [v.column for v in mapping.value_columns]
    point_format = mapping.format.model_copy(update={"decimal_mark": "point"})
    has_number = np.isfinite(parse_numbers(skipped, columns, point_format)[0]).any(axis=0)
    has_malformed_time = skipped.match_cells(time_columns, r"\d").all(axis=0)
    is_unlabeled = has_number & ~skipped.match_cells(time_columns, r"^\pL").any(axis=0)
    is_footer = np.flatnonzero(~has_time) > np.flatnonzero(has_time).max(initial=-1)
    is_footer &= (
        has_time.any() and len(np.unique(skipped.row_numbers[is_unlabeled])) <= _MAX_FOOTER_TOTALS
    )
    is_reading = (has_number & has_malformed_time) | (is_unlabeled & ~is_footer)
    if is_reading.any():
        options = _list_working_date_orders(table, mapping, int(has_time.sum() + is_reading.sum()))
        if not options and not has_time.any():
            raise TimeColumnError(skipped.describe_row(is_reading, time_columns, INVALID_TIME))
        skipped.reject_rows(is_reading, time_columns, INVALID_TIME, *options)

    has_content = skipped.match_cells(all_columns, ".").any(axis=0)
    if row_numbers := list(map(str, np.unique(skipped.row_numbers[has_content]).tolist())):
        report.warn(f"skipped rows without a time: {format_truncated_list(row_numbers, 6)}")
    for row in table.get_first_rows(min(int(has_time.argmax()), MAX_HEADER_ROWS)):
        if any(parse_unit(row[i]) or re.search(r"^[(\[]|\w\w/\w", row[i]) for i in columns):
            row = [
                cell if re.search(r"[\w%°℃℉]", cell) else "" for cell in row
            ]  # A dash is no unit.
            values = mapping.value_columns
            mapping.value_columns = [v._replace(unit=row[v.column] or v.unit) for v in values]


def _list_working_date_orders(table: RawTable, mapping: ColumnMapping, row_count: int) -> list[str]:
    """Return the `dates=` options under which at least `row_count` rows have a time."""
    options, columns = [], mapping.time_columns
    for order in ("dmy", "mdy", "ymd"):
        file_format = mapping.format.model_copy(update={"date_order": order})
        datetimes = parse_datetimes(table, columns, file_format)
        if (np.isfinite(datetimes.dates) & ~np.isinf(datetimes.times_of_day)).sum() >= row_count:
            options.append(f"dates={order}")
    return options


def validate_station_ids(station_ids: list[str]) -> list[str]:
    for station_id in station_ids:
        if not is_valid_station_id(station_id):
            raise InputFileError(f"{station_id[:60]!r} {_INVALID_ID}")
    return station_ids


def parse_station_ids(table: RawTable, mapping: ColumnMapping) -> tuple[IntArray, list[str]]:
    """Return each row's code and the ids. Several id columns are zero-padded and concatenated."""
    codes, ids = np.zeros(len(table), np.int64), [""]
    for column, width in zip(mapping.station_columns, mapping.id_widths, strict=True):
        column_codes, texts = table.factorize_column(column)
        suffixes = texts.to_pylist()
        if width:
            suffixes = [text and text.removesuffix(".0").zfill(width) for text in suffixes]
        if len(ids) == 1:
            codes, ids = column_codes.astype(np.int64), [ids[0] + suffix for suffix in suffixes]
        else:
            count = len(suffixes)
            pairs, codes = np.unique(codes * count + column_codes, return_inverse=True)
            ids = [ids[pair // count] + suffixes[pair % count] for pair in pairs.tolist()]
    for code, station_id in enumerate(ids):
        if not is_valid_station_id(station_id):
            table.reject_rows(codes == code, mapping.station_columns, _INVALID_ID)
    # Ids that differ only in surrounding whitespace or Unicode normalization are one station.
    normalized_ids = pd.Index([unicodedata.normalize("NFC", station_id) for station_id in ids])
    merged_codes, unique_ids = pd.factorize(normalized_ids)
    return merged_codes[codes], validate_station_ids(list(unique_ids))
