"""Aggregates samples into one reading per station-hour."""

from dataclasses import replace
from itertools import compress
from typing import Final

import numpy as np
import pandas as pd

from smogcast.domain.arrays import BoolArray, IntArray, create_nan_array
from smogcast.domain.errors import InputFileError
from smogcast.domain.timestamps import HOUR, format_timestamp
from smogcast.domain.variables import VARIABLES
from smogcast.producers import resampling
from smogcast.producers.reader.import_report import ImportReport
from smogcast.producers.reader.samples import FLAG_PREFIX, Samples, derive_dew_point
from smogcast.producers.reader.series_checks import drop_implausible_series

QUARTER_HOUR: Final = HOUR // 4


def aggregate_readings(samples: Samples, report: ImportReport) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the readings, as `read_readings` describes, and the hours flagged as invalid.

    The second table has `station`, `time` and `retract`, a tuple of variables, in time order.
    `samples` must contain all samples of each of its stations.
    """
    is_short = (samples.durations > 0) & (samples.durations < HOUR)
    codes = samples.station_codes
    is_subhourly = is_short | np.isin(codes, codes[_find_unaligned(samples, ~is_short)])
    if is_subhourly.any():
        rows = np.flatnonzero(is_subhourly)
        groups = pd.Series(rows).groupby([codes[rows], is_short[rows]])
        means = [_average_station(samples[group.to_numpy()], report) for _, group in groups]
        samples = Samples.concatenate_batches([*means, samples[~is_subhourly]])
    samples = _merge_samples(samples, report)
    drop_implausible_series(samples, report)
    retractions = _list_retractions(samples)
    if not (has_value := _find_nonempty(samples)).all():
        samples = samples[has_value]
    if is_subhourly.any() and (mask := _find_unaligned(samples, np.ones(len(samples), bool))).any():
        station_id = samples.station_ids[samples.station_codes[mask][0]]
        raise InputFileError(
            f"Station {station_id!r}: time={format_timestamp(int(samples.end_times[mask][0]))} is "
            "not aligned with its other hours. Check the time zones."
        )
    columns = samples.get_key_columns() | {name: samples.get_column(name) for name in VARIABLES}
    return pd.DataFrame(columns, copy=False), retractions


def _list_retractions(hours: Samples) -> pd.DataFrame:
    """List the flagged variables that have no valid value from another row or instrument."""
    names = [name for name in VARIABLES if FLAG_PREFIX + name in hours.values]
    masks = [(hours.values[FLAG_PREFIX + n] == 1) & np.isnan(hours.get_column(n)) for n in names]
    is_retracted = np.array(masks, bool).reshape(len(names), len(hours))
    rows = np.flatnonzero(is_retracted.any(axis=0))
    retract = [tuple(compress(names, mask)) for mask in is_retracted[:, rows].T.tolist()]
    return pd.DataFrame(hours[rows].get_key_columns()).assign(retract=pd.Series(retract, dtype="O"))


def _find_nonempty(samples: Samples) -> BoolArray:
    has_value = np.zeros(len(samples), bool)
    for name, column in samples.values.items():
        if not name.startswith(FLAG_PREFIX):
            has_value |= ~np.isnan(column)
    return has_value


def _find_unaligned(samples: Samples, mask: BoolArray) -> BoolArray:
    """Return the samples in `mask` that deviate from one quarter-hour offset per station."""
    offsets, codes = samples.end_times % HOUR, samples.station_codes
    expected = np.zeros(len(samples.station_ids), np.int64)
    expected[codes[mask]] = offsets[mask]
    is_unaligned: BoolArray = (offsets != expected[codes]) | (expected % QUARTER_HOUR != 0)[codes]
    return mask & is_unaligned


def _merge_samples(samples: Samples, report: ImportReport) -> Samples:
    samples = samples.merge_duplicates(report)
    return replace(samples, values=derive_dew_point(samples.values, report))


def _select_hour_offset(samples: Samples, times: IntArray) -> int:
    """Return the offset of the PM2.5 samples if they are hourly, else that of the local clock."""
    has_pm25 = ~np.isnan(samples.get_column("pm25"))
    offsets = (times[has_pm25] if has_pm25.any() else times) % HOUR
    mode = int(np.bincount(offsets).argmax())
    is_hourly = mode % QUARTER_HOUR == 0 and np.mean(offsets == mode) > 0.9
    is_short = 0 < samples.durations[0] < HOUR
    return mode if is_hourly and not is_short else int(samples.hour_offsets[0])


def _average_station(samples: Samples, report: ImportReport) -> Samples:
    """Average one station's samples. Either all or none state a duration of under an hour."""
    samples = _merge_samples(samples, report)
    times, durations = samples.end_times, samples.durations if samples.durations.all() else None
    intervals = resampling.estimate_intervals(times) if durations is None else durations
    is_hourly = intervals > resampling.MIN_HOURLY_STEP  # An hourly logger with jitter.
    times = np.where(is_hourly, (times + QUARTER_HOUR // 2) // QUARTER_HOUR * QUARTER_HOUR, times)
    if (_find_nonempty(samples) & ~is_hourly).any():
        report.conversions["hourly means from shorter samples"] += 1
    offset = _select_hour_offset(samples, times)
    values = np.stack([samples.get_column(name) for name in VARIABLES], axis=1)
    ends, means = resampling.compute_hourly_means(times, values, durations, offset)
    hour_indices = ends.searchsorted(resampling.compute_hour_ends(times, offset))
    drop_counts = (np.isfinite(values) & np.isnan(means[hour_indices])).sum(axis=0)
    for name, count in zip(VARIABLES, drop_counts.tolist(), strict=True):
        report.count_dropped(f"in an hour under {resampling.MIN_COVERAGE:.0%} covered", name, count)
    columns = {name: means[:, i] for i, name in enumerate(VARIABLES) if name in samples.values}
    for name, flags in samples.values.items():
        if name.startswith(FLAG_PREFIX):
            columns[name] = create_nan_array(len(ends))
            columns[name][hour_indices[flags == 1]] = 1
    codes, offsets = np.full(len(ends), samples.station_codes[0]), np.full(len(ends), offset)
    hour_durations = np.zeros(len(ends), np.int64)
    hour_durations[hour_indices[~is_hourly | (samples.durations > 0)]] = HOUR
    return Samples(samples.station_ids, codes, ends, hour_durations, offsets, columns)
