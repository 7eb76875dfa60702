"""Quality control: station ids, valid ranges, stuck sensors and the required history."""

import re
from functools import cache
from typing import Final

import numpy as np

from smogcast.domain.arrays import BoolArray, FloatArray, IntArray
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import LABELS, VALID_RANGES, VARIABLE_SPECS, VARIABLES, Pollutant

RECENT_HOURS: Final = 72
MIN_RECENT_VALUE_COUNT: Final = 24
MAX_STATION_ID_LENGTH: Final = 128
STATION_ID_PATTERN: Final = r"^[^\x00-\x1f\x7f]*$"

_STUCK_RULES: Final = [
    (column, *rule)
    for column, spec in enumerate(VARIABLE_SPECS.values())
    for rule in spec.stuck_rules
]
_STUCK_COLUMNS, _STUCK_LEVELS, _STUCK_RUN_LENGTHS = np.array(_STUCK_RULES, np.float32).T
_MIN_RUN_LENGTH: Final = int(_STUCK_RUN_LENGTHS.min())
_MIN_STUCK_LEVELS: Final = np.array(
    [
        _STUCK_LEVELS[column == _STUCK_COLUMNS].min(initial=np.inf)
        for column in range(len(VARIABLES))
    ]
)
"""By column: no rule applies up to this value."""
_FULL_WORD: Final = np.ones(4, bool).view(np.uint32)
"""The 11 repeats of the shortest stuck run always contain two aligned words of four."""


def is_valid_station_id(text: str) -> bool:
    return 0 < len(text) <= MAX_STATION_ID_LENGTH and bool(re.fullmatch(STATION_ID_PATTERN, text))


def is_forecastable(series: FloatArray) -> BoolArray:
    """Return whether each series (..., hours) has enough recent values. Stuck values count."""
    missing_counts = np.isnan(series[..., -RECENT_HOURS:]).sum(axis=-1)
    is_sufficient: BoolArray = missing_counts <= RECENT_HOURS - MIN_RECENT_VALUE_COUNT
    return is_sufficient


def count_recent_values(times: IntArray, origins: IntArray) -> IntArray:
    """Count a station's sorted, distinct `times` in the `RECENT_HOURS` up to each origin."""
    starts = times.searchsorted(origins - RECENT_HOURS * HOUR, "right")
    return times.searchsorted(origins, "right") - starts


def has_enough_history(times: IntArray, origins: IntArray | None = None) -> BoolArray:
    """Apply the rule of `is_forecastable` to `times` at each origin, by default at each time."""
    counts = count_recent_values(times, times if origins is None else origins)
    return counts >= MIN_RECENT_VALUE_COUNT


def describe_history_requirement(pollutant: Pollutant) -> str:
    hours = f"{MIN_RECENT_VALUE_COUNT} of the last {RECENT_HOURS} hours"
    return f"a forecast needs {LABELS[pollutant]} for {hours}"


def is_out_of_range(name: str, values: FloatArray) -> BoolArray:
    """False for NaN, and for humidity, which `compute_dew_point` validates."""
    minimum, maximum = VALID_RANGES.get(name, (-np.inf, np.inf))
    return (values < minimum) | (values > maximum)


@cache
def _get_bounds(names: tuple[str, ...]) -> FloatArray:
    return np.array([VALID_RANGES[name] for name in names], np.float32).T


def mask_out_of_range(values: FloatArray, names: tuple[str, ...] = VARIABLES) -> None:
    """Replace out-of-range `values`, of shape (rows, names), with NaN in place."""
    minima, maxima = _get_bounds(names)
    values[(values < minima) | (values > maxima)] = np.nan


def mask_stuck(windows: FloatArray) -> IntArray:
    """Replace stuck values with NaN, in place, in `windows` of shape (windows, hours, variables).

    A run keeps its first value, which may be real. Gaps neither end a run nor count towards it.
    `hours` is a multiple of 4. It is fastest if each variable's hours are contiguous.
    Returns the number of masked values, of shape (windows, variables).
    """
    counts = np.zeros((len(windows), len(VARIABLES)), np.int64)
    window_indices, columns = _find_candidate_series(windows)
    if len(columns) == 0:
        return counts
    series = windows[window_indices, :, columns]
    rows, hours = np.nonzero(~np.isnan(series))
    values = series[rows, hours]
    is_run_start = (np.diff(values, prepend=np.nan) != 0) | (np.diff(rows, prepend=-1) != 0)
    run_starts = np.flatnonzero(is_run_start)
    run_lengths = np.diff(run_starts, append=len(values))
    is_stuck = run_lengths >= _MIN_RUN_LENGTH
    long_starts = run_starts[is_stuck]
    limits = _get_stuck_run_lengths(columns[rows[long_starts]], values[long_starts])
    is_stuck[is_stuck] = run_lengths[is_stuck] >= limits
    is_masked = is_stuck.repeat(run_lengths) & ~is_run_start
    masked_rows = rows[is_masked]
    windows[window_indices[masked_rows], hours[is_masked], columns[masked_rows]] = np.nan
    counts[window_indices, columns] = np.bincount(masked_rows, minlength=len(series))
    return counts


def is_stuck_at_origin(series: FloatArray, column: int) -> BoolArray:
    """Return whether each series (stations, hours) of the variable `column` ends in a stuck run."""
    last_values, recent = series[:, -1], series[:, : -RECENT_HOURS - 1 : -1]
    is_repeat = recent == last_values[:, None]
    is_in_run = np.logical_and.accumulate(is_repeat | np.isnan(recent), axis=1) & is_repeat
    limits = _get_stuck_run_lengths(np.full(len(series), column), last_values)
    is_stuck: BoolArray = is_in_run.sum(axis=1) >= limits
    return is_stuck


def _get_stuck_run_lengths(columns: IntArray, values: FloatArray) -> FloatArray:
    """Return the run length at which each value is stuck; infinite if no rule applies."""
    is_applicable = (columns[:, None] == _STUCK_COLUMNS) & (values[:, None] > _STUCK_LEVELS)
    run_lengths: FloatArray = np.where(is_applicable, _STUCK_RUN_LENGTHS, np.inf).min(axis=1)
    return run_lengths


def _find_candidate_series(windows: FloatArray) -> tuple[IntArray, IntArray]:
    """Return the (window, column) pairs with a gapless run of `_MIN_RUN_LENGTH` under a rule."""
    values = np.ascontiguousarray(windows.swapaxes(1, 2)).ravel()
    is_repeat = np.empty(len(values), bool)
    is_repeat[:1] = False
    np.equal(values[1:], values[:-1], out=is_repeat[1:])
    # Such a run fills two adjacent words of flags, which are far cheaper to test than all hours.
    is_full = is_repeat.view(np.uint32) == _FULL_WORD
    is_flat = np.zeros((len(windows), len(VARIABLES), windows.shape[1] // 4), bool)
    np.logical_and(is_full[1:], is_full[:-1], out=is_flat.ravel()[1:])
    rows, columns = np.nonzero(is_flat.any(axis=2))
    # Most flat series are exempt, such as rain at 0.
    is_above_level = windows[rows, ::4, columns] > _MIN_STUCK_LEVELS[columns, None]
    is_candidate = (is_flat[rows, columns] & is_above_level).any(axis=1)
    rows, columns = rows[is_candidate], columns[is_candidate]

    series = windows[rows, :, columns]
    is_flat, span = series[:, 1:] == series[:, :-1], 1
    is_flat &= series[:, 1:] > _MIN_STUCK_LEVELS[columns, None]
    while shift := min(span, _MIN_RUN_LENGTH - 1 - span):
        is_flat, span = is_flat[:, shift:] & is_flat[:, :-shift], span + shift
    has_run = is_flat.any(axis=1)
    return rows[has_run], columns[has_run]
