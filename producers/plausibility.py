"""Checks shared by files and feeds: magnitude against unit, sampling interval, paired channels."""

from collections.abc import Mapping
from math import inf
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from smogcast.domain.arrays import BoolArray, FloatArray, IntArray
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.domain.units import UNITS, convert_units, parse_unit
from smogcast.domain.variables import POLLUTANTS, VALID_RANGES, VARIABLE_SPECS

CPCB_FAULT_CODE: Final = 985
"""India's particulate analysers write this concentration when they fail."""
PARTICULATES: Final = ("pm25", "pm10")
MIN_UNIT_CHECK_COUNT: Final = 6
_MIN_SERIES_CHECK_COUNT: Final = 24

# Inclusive ranges of a series' median in the canonical unit. Each admits the cleanest and the most
# polluted stations, so only an error of about a hundredfold, or a wrong offset, falls outside.
_MEDIAN_RANGES: Final = {
    "pm25": (0.09, 3000),
    "pm10": (0.19, 8000),
    "so2": (0.03, 2000),
    "no2": (0.09, 1000),
    "co": (10, 50_000),
    "o3": (0.09, 1500),
    "temperature": (-80, 46),
    "pressure": (300, 1100),
    "dew_point": (-85, 34),
    "humidity": (1.01, inf),
    "wind_speed": (-inf, 35),
}
# A stated unit is stronger evidence than a default, and sensor housings heat up in the sun.
_STATED_MEDIAN_RANGES: Final = _MEDIAN_RANGES | {"temperature": (-80, 60), "dew_point": (-85, 45)}
_MAX_MEDIAN_VALUE_COUNT: Final = 2000
_MAX_CHANNEL_DIFFERENCE: Final = 5
_MAX_RELATIVE_CHANNEL_DIFFERENCE: Final = 0.7


class UnitMismatch(NamedTuple):
    quantity: str
    unit: str
    median: float
    """In `unit`."""
    alternatives: list[str]
    """The units in which `median` is plausible. Never empty."""

    def describe_problem(self) -> str:
        return f"a median {self.quantity} of {self.median:g} is implausible in {self.unit}"


def find_unit_mismatch(
    quantity: str, values: ArrayLike, unit: str | None = None
) -> UnitMismatch | None:
    """Return a mismatch if the median of `values` is implausible in `unit` but not in another.

    `values` are unconverted, and may contain NaN. `unit` is None if the source states none, which
    implies the canonical unit. Fewer than `MIN_UNIT_CHECK_COUNT` values mismatch only if their
    median is outside the valid range. Raises ConfigurationError if `unit` does not apply.
    """
    if quantity not in _MEDIAN_RANGES:
        return None
    minimum, maximum = (_STATED_MEDIAN_RANGES if unit else _MEDIAN_RANGES)[quantity]
    numbers, unit = np.ravel(values), unit or next(iter(UNITS[quantity]))
    # A scale factor preserves zero, so zero is no evidence.
    is_evidence = numbers > 0 if minimum > 0 else np.isfinite(numbers)
    stride = int(np.count_nonzero(is_evidence)) // _MAX_MEDIAN_VALUE_COUNT + 1
    if not len(numbers := numbers[np.flatnonzero(is_evidence)[::stride]]):
        return None
    if len(numbers) < MIN_UNIT_CHECK_COUNT:
        minimum, maximum = VALID_RANGES.get(quantity, (-inf, inf))
    median = float(np.median(numbers))
    if minimum <= convert_units(quantity, median, unit) <= maximum:
        return None
    minimum, maximum = _MEDIAN_RANGES[quantity]
    alternatives = [
        other
        for other in UNITS[quantity]
        if minimum <= convert_units(quantity, median, other) <= maximum
    ]
    mismatch = UnitMismatch(quantity, parse_unit(unit) or unit, median, alternatives)
    return mismatch if alternatives else None


def find_mismatched_series(quantity: str, values: FloatArray, series_ids: IntArray) -> IntArray:
    """Return the ids of the series whose median is implausible in the canonical unit.

    This finds a station with another unit among stations whose joint median is plausible.
    """
    minimum, maximum = _STATED_MEDIAN_RANGES.get(quantity, (-inf, inf))
    is_evidence = values > (0 if minimum > 0 else -inf)
    outlier_ids = series_ids[is_evidence & ((values < minimum) | (values > maximum))]
    outlier_counts = np.bincount(outlier_ids)
    ids = np.flatnonzero(outlier_counts >= _MIN_SERIES_CHECK_COUNT)
    if not len(ids):
        return ids
    return ids[outlier_counts[ids] > np.bincount(series_ids[is_evidence])[ids] / 2]


def correct_cpcb_units(units: Mapping[str, str], co_values: ArrayLike) -> dict[str, str]:
    """Return the true unit of each quantity of an Indian (CPCB) station, given OpenAQ's `units`.

    OpenAQ labels their gases ppb, though they are µg/m³, and CO is mg/m³. The labels are kept if
    the station's unconverted `co_values`, which may be empty, are plausible in ppb.
    """
    numbers = np.ravel(co_values)
    if parse_unit(units.get("co", "")) == "ppb" and (numbers > 0).any():
        median = float(np.median(numbers[numbers > 0]))
        if convert_units("co", median, "ppb") >= 2 * _MEDIAN_RANGES["co"][0]:
            return dict(units)
    return {
        quantity: ("mg/m³" if quantity == "co" else "µg/m³") if parse_unit(unit) == "ppb" else unit
        for quantity, unit in units.items()
    }


def find_multi_hour_samples(
    quantity: str, times: IntArray, series_ids: IntArray | None = None
) -> BoolArray:
    """Return the samples whose regular spacing shows that they represent more than an hour.

    `times` are those of the present values, in Unix seconds, sorted by `series_ids` and then time.
    Each run of long steps is judged separately, so the interval may change within a series.
    Irregular gaps do not count, nor do instantaneous weather observations a few hours apart.
    """
    steps, result = np.diff(times), np.zeros(len(times), bool)
    is_same_series = np.ones(len(steps), bool) if series_ids is None else np.diff(series_ids) == 0
    indices = np.flatnonzero((steps > 3 * HOUR // 2) & is_same_series)
    if len(indices) < 2:
        return result
    is_run_start = np.diff(indices, prepend=-2) > 1
    run_ids, hours = np.cumsum(is_run_start) - 1, np.round(steps[indices] / HOUR)
    is_daily = (hours >= DAY // HOUR - 1) & ((hours + 1) % (DAY // HOUR) <= 2)  # Allows for DST.
    is_repeat = (np.diff(hours, prepend=0) == 0) & ~is_run_start
    step_counts, daily_counts, repeat_counts = (
        np.bincount(run_ids, weights) for weights in (None, is_daily, is_repeat)
    )
    has_predecessor = np.append(False, is_same_series)
    has_successor = np.append(is_same_series, False)
    firsts = indices[is_run_start]
    lasts = firsts + step_counts.astype(np.int64)
    # Within an hourly series, a short regular run can be a coincidence of gaps.
    is_whole_series = ~has_predecessor[firsts] & ~has_successor[lasts]
    is_coarse = daily_counts >= np.maximum(0.7 * step_counts, np.where(is_whole_series, 2, 5))
    spec = VARIABLE_SPECS.get(quantity)
    if quantity in POLLUTANTS or (spec and spec.is_accumulated):
        is_coarse |= repeat_counts >= np.maximum(step_counts / 2, np.where(is_whole_series, 3, 120))
    coarse_indices = indices[is_coarse[run_ids]]
    result[coarse_indices] = result[coarse_indices + 1] = True
    result[firsts[has_predecessor[firsts]]] = result[lasts[has_successor[lasts]]] = False
    return result


def is_multi_hour_mean[T: (float, FloatArray)](coverage_percent: T, sample_count: T) -> BoolArray:
    """Return whether the samples of an "hourly" mean each represent more than an hour.

    OpenAQ reports a daily mean as one sample that covers 2,400% of its hour. False for NaN.
    """
    return np.asarray(coverage_percent > 150 * np.maximum(sample_count, 1))


def combine_channels(first: ArrayLike, second: ArrayLike) -> tuple[FloatArray, BoolArray]:
    """Return the mean of a sensor's two particulate channels in µg/m³, and where they disagree.

    They disagree if they differ by more than both 5 µg/m³ and 70% of their mean, and the mean is
    then NaN. Where one channel is NaN, the other is used. Scalars give arrays of shape ().
    """
    low, high = np.fmin(first, second), np.fmax(first, second)
    mean = (low + high) / 2
    tolerance = np.maximum(_MAX_CHANNEL_DIFFERENCE, _MAX_RELATIVE_CHANNEL_DIFFERENCE * mean)
    is_disagreeing = np.asarray(high - low > tolerance)
    return np.where(is_disagreeing, np.nan, mean).astype(np.float32), is_disagreeing
