"""Columnar samples, hourly or finer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np
import pandas as pd

from smogcast.domain.arrays import BoolArray, FloatArray, IntArray, create_nan_array
from smogcast.domain.quality_control import is_out_of_range
from smogcast.domain.units import compute_dew_point
from smogcast.producers.reader.import_report import ImportReport

Columns = dict[str, FloatArray]
FLAG_PREFIX: Final = "flagged:"


@dataclass(frozen=True)
class Samples:
    station_ids: list[str]
    station_codes: IntArray
    """Each sample's index into `station_ids`."""
    end_times: IntArray
    durations: IntArray
    """In seconds; 0 if unknown."""
    hour_offsets: IntArray
    """Seconds from a UTC hour boundary to the next local one."""
    values: Columns
    """By quantity. `FLAG_PREFIX + quantity` is 1 where the file flags the sample as invalid and
    NaN elsewhere, so that flags are concatenated and merged like values."""

    @classmethod
    def concatenate_batches(cls, batches: Sequence[Samples]) -> Samples:
        """Concatenate `batches`. The resulting `station_ids` are sorted."""
        ids = sorted({station_id for batch in batches for station_id in batch.station_ids})
        codes_by_id = {station_id: code for code, station_id in enumerate(ids)}
        codes = [
            np.fromiter(map(codes_by_id.get, batch.station_ids), np.int64)[batch.station_codes]
            for batch in batches
        ]
        names = {name: None for batch in batches for name in batch.values}
        return cls(
            ids,
            np.concatenate(codes),
            np.concatenate([batch.end_times for batch in batches]),
            np.concatenate([batch.durations for batch in batches]),
            np.concatenate([batch.hour_offsets for batch in batches]),
            {name: np.concatenate([batch.get_column(name) for batch in batches]) for name in names},
        )

    def __len__(self) -> int:
        return len(self.end_times)

    def __getitem__(self, rows: IntArray | BoolArray) -> Samples:
        arrays = self.station_codes, self.end_times, self.durations, self.hour_offsets
        codes, end_times, durations, hour_offsets = (array[rows] for array in arrays)
        values = {name: column[rows] for name, column in self.values.items()}
        return Samples(self.station_ids, codes, end_times, durations, hour_offsets, values)

    def get_column(self, name: str) -> FloatArray:
        """Return `values[name]`, or NaN for every sample if the column is absent."""
        return self.values[name] if name in self.values else create_nan_array(len(self))

    def get_key_columns(self) -> dict[str, Any]:
        """Return `station` and `time` (UTC) as columns for a DataFrame."""
        return {
            "station": pd.array(self.station_ids, "str").take(self.station_codes),
            "time": pd.DatetimeIndex(self.end_times.astype("M8[s]"), tz="UTC"),
        }

    def merge_duplicates(self, report: ImportReport) -> Samples:
        """Sort by time and station. Among duplicates the last value wins, as in `merge_reading`."""
        keys = self.end_times * len(self.station_ids) + self.station_codes
        order = np.argsort(keys, kind="stable")
        is_first = np.diff(keys[order], prepend=-1) != 0
        if is_first.all():
            return self[order]
        output_rows, merged = np.cumsum(is_first) - 1, {}
        for name, column in self.values.items():
            is_present = ~np.isnan(column[order])
            values, rows = column[order[is_present]], output_rows[is_present]
            is_last = np.diff(rows, append=-1) != 0
            merged[name] = create_nan_array(int(is_first.sum()))
            merged[name][rows[is_last]] = values[is_last]
            replaced_count = np.count_nonzero(merged[name][rows] != values)
            report.count_dropped("replaced by a later row for the same time", name, replaced_count)
        return replace(replace(self, values={})[order[is_first]], values=merged)


def derive_dew_point(columns: Columns, report: ImportReport) -> Columns:
    """Return `columns` without humidity, which fills in the missing dew points and their flags."""
    columns = dict(columns)
    if (humidity := columns.pop("humidity", None)) is None:
        return columns
    flag_names = [FLAG_PREFIX + name for name in ("dew_point", "humidity", "temperature")]
    if flags := [columns[name] for name in flag_names if name in columns]:
        columns[FLAG_PREFIX + "dew_point"] = np.fmax.reduce(flags)
    nan_column = create_nan_array(len(humidity))
    derived = compute_dew_point(columns.get("temperature", nan_column), humidity).round(2)
    derived[is_out_of_range("dew_point", derived)] = np.nan
    measured = columns.get("dew_point", nan_column)
    columns["dew_point"] = np.where(np.isnan(measured), derived, measured)
    unused_count = np.count_nonzero(np.isfinite(humidity) & np.isnan(columns["dew_point"]))
    report.count_dropped("not convertible to a dew point", "humidity", unused_count)
    if (np.isnan(measured) & np.isfinite(derived)).any():
        report.conversions["dew_point from humidity"] += 1
    return columns
