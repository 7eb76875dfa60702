"""Applies the plausibility checks that need all of a station's hours."""

import numpy as np

from smogcast.domain.arrays import IntArray
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.domain.variables import VARIABLE_SPECS
from smogcast.producers.plausibility import find_mismatched_series, find_multi_hour_samples
from smogcast.producers.reader.import_report import ImportReport, format_truncated_list
from smogcast.producers.reader.samples import Samples


def drop_implausible_series(hours: Samples, report: ImportReport) -> None:
    """Drop multi-hour values and stations with another unit, in place. `hours` is in time order."""
    narrow_codes = hours.station_codes.astype(np.min_scalar_type(len(hours.station_ids)))
    order = np.argsort(narrow_codes, kind="stable")  # A radix sort, for up to 16 bits.
    sorted_times, sorted_codes = hours.end_times[order], narrow_codes[order]
    for name, values in hours.values.items():
        if name not in VARIABLE_SPECS:
            continue
        if name not in report.declared_units:
            _drop_mismatched_stations(hours, name, report)
        is_present = (~np.isnan(values))[order]
        times = sorted_times[is_present]
        indices = np.flatnonzero(find_multi_hour_samples(name, times, sorted_codes[is_present]))
        if len(indices):
            rows = order[is_present][indices]
            _drop_multi_hour_values(hours, name, rows[hours.durations[rows] == 0], report)


def _drop_mismatched_stations(hours: Samples, name: str, report: ImportReport) -> None:
    values = hours.values[name]
    if len(codes := find_mismatched_series(name, values, hours.station_codes)):
        mask = np.isin(hours.station_codes, codes) & ~np.isnan(values)
        values[mask] = np.nan
        report.count_dropped("implausible in its unit", name, mask.sum())
        stations = format_truncated_list([hours.station_ids[code] for code in codes], 6)
        remedy = "read each with --station, which names the plausible units"
        report.warn(f"dropped {name} of {stations}, whose unit must be another; {remedy}")


def _drop_multi_hour_values(
    hours: Samples, name: str, rows: IntArray, report: ImportReport
) -> None:
    if not len(rows):
        return
    hours.values[name][rows] = np.nan
    steps = np.diff(hours.end_times[rows])
    step = int(np.median(steps[steps > 0])) if (steps > 0).any() else DAY
    spacing = "a day" if abs(step - DAY) <= HOUR else f"{step // HOUR} hours"
    report.count_dropped(f"in rows that are {spacing} apart", name, len(rows))
    problem = f"rows are {spacing} apart, but hourly data is required"
    report.warn(f"{problem}; if each is the mean of one hour", "interval=1h")
