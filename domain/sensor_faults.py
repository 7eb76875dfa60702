"""Finds the hours in which a PM2.5 sensor was faulty, from its own readings alone.

Gaps are skipped: "previous" and "consecutive" refer to the values that are present.
Concentrations are in µg/m³. docs/concepts/sensor-health.md states the rules.
"""

from enum import IntEnum
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smogcast.domain.arrays import BoolArray, FloatArray, IntArray


class FaultCause(IntEnum):
    """Why a reading is not trusted. The values are stored in Redis: append, never renumber."""

    NONE = 0
    JUMP = 1
    DROP = 2
    STUCK = 3
    NEAR_ZERO = 4
    SCALE = 5


FaultCauseArray = NDArray[np.uint8]


class Step(NamedTuple):
    """A difference between two concentrations that is large in both relative and absolute terms."""

    factor: float
    margin: float

    def is_exceeded(self, low: FloatArray, high: FloatArray) -> BoolArray:
        """Return whether `high` exceeds `factor * low + margin`. False where either is NaN."""
        return high > self.factor * np.maximum(low, 0) + self.margin


JUMP: Final = Step(2, 100)
DROP: Final = Step(4, 20)
SHIFT: Final = Step(2, 10)
"""A smaller step, up or down. It is suspect only if the value then stops changing."""
LOOKBACK_COUNT: Final = 6

NEAR_ZERO_LIMIT: Final = 1
NOISE_LIMIT: Final = 10
"""Healthy monitors repeat values up to this level for many hours."""
# The length at which a flat run (equal values, or all under NEAR_ZERO_LIMIT) is a fault.
RUN_LENGTH_AFTER_JUMP: Final = 3
RUN_LENGTH_AFTER_SHIFT: Final = 6
RUN_LENGTH_ABOVE_NOISE: Final = 12
RUN_LENGTH_WITHIN_NOISE: Final = 24

EXTREME_LIMIT: Final = 500
SCALE_RECOVERY_COUNT: Final = 12
"""This many consecutive values under `EXTREME_LIMIT` end a scale fault."""
SCALE_FACTOR: Final = 300
SCALE_MIN_BASELINE: Final = 2
SCALE_DEFAULT_BASELINE: Final = 5
"""For a cluster at the start of the window, where the preceding level is unknown."""
SCALE_ENTRY: Final = Step(10, 2000)
"""For a fault that begins in polluted air, where values over the valid range leave a gap."""


class Findings(NamedTuple):
    """All fields but `faulty_hours` have shape (stations,) and describe the last value."""

    causes: FaultCauseArray
    last_values: FloatArray
    run_lengths: IntArray
    """The length of the flat run that ends at the last value."""
    faulty_hours: tuple[IntArray, IntArray]
    """The (station, hour) indices of the values that a model must not see."""


class _FlattenedSeries:
    """The present values of all stations, concatenated in time order."""

    def __init__(self, series: FloatArray) -> None:
        self.is_present: BoolArray = series == series
        self.values: FloatArray = series[self.is_present]
        counts = self.is_present.sum(axis=1, dtype=np.int16)
        self.stops: IntArray = counts.cumsum(dtype=np.int64)
        self.starts: IntArray = self.stops - counts
        is_near_zero = self.values < NEAR_ZERO_LIMIT
        self.continues_run: BoolArray = np.zeros(len(self.values) + 1, bool)
        """Whether each value is in the same flat run as the previous one. Ends with one False."""
        self.continues_run[1:-1] = self.values[1:] == self.values[:-1]
        self.continues_run[1:-1] |= is_near_zero[1:] & is_near_zero[:-1]
        self.continues_run[self.starts] = False

    def get_stations(self, indices: IntArray) -> IntArray:
        return self.stops.searchsorted(indices, "right")

    def get_previous(self, indices: IntArray) -> FloatArray:
        """Return shape (LOOKBACK_COUNT, indices), newest first; NaN before the window's start."""
        earlier = indices - np.arange(1, LOOKBACK_COUNT + 1)[:, None]
        is_same_station = earlier >= self.starts[self.get_stations(indices)]
        return np.where(is_same_station, self.values.take(earlier, mode="clip"), np.float32(np.nan))

    def find_steps(self, indices: IntArray) -> tuple[BoolArray, BoolArray, BoolArray]:
        """Return whether the value at each index is a `JUMP`, a `DROP`, and a `SHIFT`."""
        values, previous = self.values[indices], self.get_previous(indices)
        # The second highest, so that one spike does not confirm a second spike hours later.
        upper = np.fmax(previous[0], -np.sort(-previous, axis=0)[1])
        lower = np.fmin(previous[0], previous[1])
        is_shift = SHIFT.is_exceeded(upper, values) | SHIFT.is_exceeded(values, lower)
        return JUMP.is_exceeded(upper, values), DROP.is_exceeded(values, lower), is_shift

    def locate_ranges(self, starts: IntArray, stops: IntArray) -> tuple[IntArray, IntArray]:
        """Return the (station, hour) indices of all values in the half-open index ranges."""
        if len(starts) == 0:
            return starts, stops
        lengths = stops - starts
        indices = np.arange(lengths.sum()) + (stops - lengths.cumsum()).repeat(lengths)
        stations = self.get_stations(indices)
        affected, rows = np.unique(stations, return_inverse=True)
        counts = (self.stops - self.starts)[affected]
        offsets = counts.cumsum() - counts - self.starts[affected]
        positions = np.flatnonzero(self.is_present[affected])[indices + offsets[rows]]
        return stations, positions % self.is_present.shape[1]


class _Ranges(NamedTuple):
    """Half-open index ranges into `_FlattenedSeries.values`."""

    starts: IntArray
    stops: IntArray


def _find_stuck_runs(data: _FlattenedSeries, runs: _Ranges) -> _Ranges:
    """Return the faulty flat runs. One that began without a step keeps its first value."""
    is_long = runs.stops - runs.starts >= RUN_LENGTH_AFTER_JUMP
    starts, stops = runs.starts[is_long], runs.stops[is_long]
    entry = np.abs(data.values[starts] - data.values[starts - 1])
    is_candidate = (entry > SHIFT.margin) | (stops - starts >= RUN_LENGTH_ABOVE_NOISE)
    starts, stops = starts[is_candidate], stops[is_candidate]
    if len(starts) == 0:
        return _Ranges(starts, stops)
    is_jump, is_drop, is_shift = data.find_steps(starts)
    limits = np.select(
        [is_jump | is_drop, is_shift, data.values[starts] > NOISE_LIMIT],
        [RUN_LENGTH_AFTER_JUMP, RUN_LENGTH_AFTER_SHIFT, RUN_LENGTH_ABOVE_NOISE],
        RUN_LENGTH_WITHIN_NOISE,
    )
    is_stuck = stops - starts >= limits
    return _Ranges((starts + ~is_shift)[is_stuck], stops[is_stuck])


def _find_spikes(data: _FlattenedSeries) -> _Ranges:
    """Return the jumps of one value, or of two equal ones, that the next value contradicts."""
    starts = np.flatnonzero(np.diff(data.values) > JUMP.margin) + 1
    if len(starts) == 0:
        return _Ranges(starts, starts)
    stops = starts + 1 + data.continues_run[starts + 1]
    is_spike = data.find_steps(starts)[0] & (stops < data.stops[data.get_stations(starts)])
    is_spike &= JUMP.is_exceeded(data.values.take(stops, mode="clip"), data.values[starts])
    return _Ranges(starts[is_spike], stops[is_spike])


def _find_scale_faults(data: _FlattenedSeries) -> _Ranges:
    """Return the clusters of extreme values that are hundreds of times the preceding level."""
    extremes = np.flatnonzero(data.values >= EXTREME_LIMIT)
    if len(extremes) == 0:
        return _Ranges(extremes, extremes)
    is_first = np.diff(data.get_stations(extremes), prepend=-1) != 0
    is_first[1:] |= np.diff(extremes) > SCALE_RECOVERY_COUNT
    firsts = np.flatnonzero(is_first)
    counts = np.diff(firsts, append=len(extremes))
    starts, stops = extremes[firsts], extremes[firsts + counts - 1] + 1
    means = np.add.reduceat(data.values[extremes], firsts, dtype=float) / counts
    previous = data.get_previous(starts)
    medians = np.sort(previous, axis=0)[LOOKBACK_COUNT // 2]
    baselines = np.nan_to_num(medians, nan=SCALE_DEFAULT_BASELINE).clip(SCALE_MIN_BASELINE)
    is_fault = means >= SCALE_FACTOR * baselines
    is_fault |= SCALE_ENTRY.is_exceeded(previous[0], data.values[starts])
    # A single value is a spike, and a single repeated value is a stuck run.
    is_fault &= np.add.reduceat(~data.continues_run[extremes], firsts, dtype=int) > 1
    return _Ranges(starts[is_fault], stops[is_fault])


def find_faults(series: FloatArray) -> Findings:
    """Classify `series`, of shape (stations, hours), oldest hour first, NaN where absent.

    The result for a station depends on no other row. A row without values has `FaultCause.NONE`.
    """
    data = _FlattenedSeries(np.ascontiguousarray(series))
    causes = np.zeros(len(series), np.uint8)
    if len(data.values) == 0:
        empty = np.zeros(0, np.int64)
        return Findings(causes, series[:, -1], data.stops, (empty, empty))

    edges = np.flatnonzero(data.continues_run[1:] != data.continues_run[:-1])
    runs = _Ranges(edges[::2], edges[1::2] + 1)
    stuck, scaled = _find_stuck_runs(data, runs), _find_scale_faults(data)

    has_values, last = data.stops > data.starts, np.maximum(data.stops - 1, 0)
    run_starts, is_in_run = last.copy(), data.continues_run[last]
    run_starts[is_in_run] = runs.starts[runs.stops.searchsorted(last[is_in_run], "right")]
    last_values = np.where(has_values, data.values[last], np.float32(np.nan))
    is_jump, is_drop, _ = data.find_steps(run_starts)
    causes[is_jump & has_values] = FaultCause.JUMP
    causes[is_drop & has_values] = FaultCause.DROP

    stations = data.get_stations(scaled.starts)
    later_counts = data.stops[stations] - scaled.stops
    causes[stations[later_counts < SCALE_RECOVERY_COUNT]] = FaultCause.SCALE
    # While the values are still extreme they stay visible, since neighbours may confirm a fire.
    scaled = _Ranges(scaled.starts[later_counts > 0], scaled.stops[later_counts > 0])

    stations = data.get_stations(stuck.starts)
    stations = stations[stuck.stops == data.stops[stations]]
    causes[stations] = get_flat_causes(last_values[stations])

    starts, stops = map(np.concatenate, zip(stuck, scaled, _find_spikes(data), strict=True))
    return Findings(causes, last_values, last + 1 - run_starts, data.locate_ranges(starts, stops))


def get_flat_causes(values: FloatArray) -> FaultCauseArray:
    """Return the cause for sensors that are flat at `values`."""
    causes = np.where(values < NEAR_ZERO_LIMIT, FaultCause.NEAR_ZERO, FaultCause.STUCK)
    return causes.astype(np.uint8)
