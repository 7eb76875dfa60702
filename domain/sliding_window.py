"""A station's last 720 hours of readings, in memory and serialized."""

import struct
from array import array
from calendar import timegm
from itertools import islice
from math import isfinite
from typing import Any, Final, Self

import numpy as np
from numpy.typing import ArrayLike

from smogcast.domain.arrays import FloatArray, create_nan_array
from smogcast.domain.quality_control import MIN_RECENT_VALUE_COUNT, RECENT_HOURS
from smogcast.domain.serialization import MatrixCodec, wrap_decode_errors
from smogcast.domain.timestamps import HOUR, VALID_YEARS, WINDOW_HOURS
from smogcast.domain.variables import POLLUTANTS, V1_VARIABLES, VARIABLES

_CODEC: Final = MatrixCodec(VARIABLES, V1_VARIABLES)
_HEADER: Final = struct.Struct(f"<Bq{len(POLLUTANTS)}q")
"""The format version, `newest_time` and `origins`. A new pollutant needs a new format version."""
HEADER_BYTES: Final = _HEADER.size
_MAX_PATCHED_ROWS: Final = 32
_ALL_SLOTS: Final = 2**WINDOW_HOURS - 1
_SPARE_HOURS: Final = 96
"""A buffer's spare capacity. When `_start` exceeds it, the series are moved to index 0."""
_NAN: Final = array("f", [np.nan])


def allocate_windows(count: int) -> FloatArray:
    """Return an uninitialized (count, 720, variables), in which each series is contiguous."""
    return np.empty((count, len(VARIABLES), WINDOW_HOURS), np.float32).swapaxes(1, 2)


def decode_origins(header: bytes) -> list[int]:
    """Return `SlidingWindow.origins` from the first `HEADER_BYTES` of a serialized window."""
    return list(_HEADER.unpack_from(header)[2:])


class SlidingWindow:
    """In memory, each variable's hours are contiguous and in order, as screening reads them.

    The series are adjacent in a buffer, so incrementing `_start` advances all of them by an hour.
    The stored form is a ring buffer of shape (hours, variables), so that an hour is one patch.
    """

    __slots__ = ("_buffer", "_dirty_slots", "_start", "newest_time", "origins")

    def __init__(self, newest_time: int) -> None:
        self.newest_time = newest_time
        self.origins = [0] * len(POLLUTANTS)
        """Each pollutant's latest origin. Only a later hour is forecast, unless it is rewound."""
        self._buffer = _NAN * (len(_CODEC.column_names) * WINDOW_HOURS + _SPARE_HOURS)
        """Not a NumPy array, whose operations have more overhead and release the GIL to copy."""
        self._start = 0
        self._dirty_slots = _ALL_SLOTS
        """A bit for each hour of the stored form that is out of date."""

    def is_retained(self, time: int) -> bool:
        return time > self.newest_time - WINDOW_HOURS * HOUR

    def advance_to(self, time: int) -> None:
        """Make `time` the newest hour, unless it is before `newest_time`. New hours are NaN."""
        if time < self.newest_time:
            return
        hour, buffer = time // HOUR, self._buffer
        shift, self.newest_time = min(hour - self.newest_time // HOUR, WINDOW_HOURS), time
        self._start += shift
        if self._start > _SPARE_HOURS:
            buffer[: -self._start], self._start = buffer[self._start :], 0
        # Each series ends with the expired hours of the next one, until they are cleared.
        for age in range(shift):
            buffer[self._locate_row(age)] = _NAN * len(_CODEC.column_names)
            self._dirty_slots |= 1 << (hour - age) % WINDOW_HOURS

    def get_mutable_row(self, time: int) -> memoryview[Any]:
        """Return a view of a retained hour until the next `advance_to`, and mark it as dirty."""
        self._dirty_slots |= 1 << time // HOUR % WINDOW_HOURS
        return memoryview(self._buffer)[self._locate_row(self._get_age(time))]

    def set_row(self, time: int, values: ArrayLike) -> None:
        """Replace all values of a retained hour."""
        np.asarray(self.get_mutable_row(time))[:] = values

    def copy_to(self, output: FloatArray, origin: int) -> None:
        """Fill `output`, an item of `allocate_windows`, up to `origin`, oldest hour first."""
        age, start = self._get_age(origin), self._start
        values = memoryview(self._buffer)[start : start + output.size - age]
        output.T.reshape(-1, copy=False).data[age:] = values
        if age:
            output[:age] = np.nan

    def to_array(self, origin: int) -> FloatArray:
        """Return the result of `copy_to` in a new array of shape (720, variables)."""
        values = np.empty_like(self._get_matrix()).T
        self.copy_to(values, origin)
        return values

    def get_series(self, column: int, origin: int, hour_count: int) -> FloatArray:
        """Return `to_array(origin)[-hour_count:, column]`, without copying the other values."""
        retained = self._get_retained_hours(column, origin, hour_count)
        series = create_nan_array(hour_count)
        series.data[hour_count - len(retained) :] = retained
        return series

    def has_enough_history(self, column: int, origin: int) -> bool:
        """Return `is_forecastable` of the column at `origin`, without copying it."""
        values = filter(isfinite, self._get_retained_hours(column, origin, RECENT_HOURS))
        return next(islice(values, MIN_RECENT_VALUE_COUNT - 1, None), None) is not None

    def _get_retained_hours(self, column: int, origin: int, hour_count: int) -> memoryview[Any]:
        start, count = self._start + column * WINDOW_HOURS, WINDOW_HOURS - self._get_age(origin)
        return memoryview(self._buffer)[start + max(count - hour_count, 0) : start + count]

    def _get_matrix(self) -> FloatArray:
        """Return a view of shape (variables, hours), until the next `advance_to`."""
        values = np.frombuffer(self._buffer, np.float32)[self._start :]
        return values[: len(self._buffer) - _SPARE_HOURS].reshape(-1, WINDOW_HOURS)

    def _locate_row(self, age: int) -> slice:
        """Return the indices in the buffer of the hour that is `age` hours before the newest."""
        end = self._start + len(self._buffer) - _SPARE_HOURS
        return slice(self._start + WINDOW_HOURS - 1 - age, end, WINDOW_HOURS)

    def _get_age(self, time: int) -> int:
        """Return the hours from `time` to `newest_time`, at most the window's length."""
        return min(self.newest_time // HOUR - time // HOUR, WINDOW_HOURS)

    def _get_oldest_slot(self) -> int:
        return (self.newest_time // HOUR + 1) % WINDOW_HOURS

    def has_valid_times(self) -> bool:
        """Return whether a decoded window's times are those that readings can produce."""
        is_in_range = 0 < self.newest_time < timegm((VALID_YEARS.stop, 1, 2, 0, 0, 0))
        return is_in_range and all(0 <= origin <= self.newest_time for origin in self.origins)

    def fill_from(self, other: SlidingWindow) -> None:
        """Add the values that only `other` has, and its later origins, unless it is misaligned."""
        if (other.newest_time - self.newest_time) % HOUR:
            return
        other = other.copy()
        for window in (self, other):
            window.advance_to(max(self.newest_time, other.newest_time))
        values = self._get_matrix()
        np.copyto(values, other._get_matrix(), where=np.isnan(values))
        self.origins = list(map(max, self.origins, other.origins, strict=True))
        self._dirty_slots = _ALL_SLOTS

    def copy(self) -> Self:
        """Return a deep copy, whose next `pop_changes` returns a snapshot."""
        window = type(self)(self.newest_time)
        window._buffer[:], window._start = self._buffer, self._start
        window.origins[:] = self.origins
        return window

    def pop_changes(self, *, force_snapshot: bool) -> list[tuple[int | None, bytes]]:
        """Return the (byte offset, bytes) changed since the last call, or (None, snapshot)."""
        dirty_slots, self._dirty_slots = self._dirty_slots, 0
        if force_snapshot or dirty_slots.bit_count() > _MAX_PATCHED_ROWS:
            return [(None, self.to_bytes())]
        changes: list[tuple[int | None, bytes]] = []
        while dirty_slots:
            slot = dirty_slots.bit_length() - 1
            dirty_slots ^= 1 << slot
            age = (self.newest_time // HOUR - slot) % WINDOW_HOURS
            row = self._buffer[self._locate_row(age)].tobytes()
            changes.append((HEADER_BYTES + len(_CODEC.column_header) + slot * len(row), row))
        return changes and [(0, self._encode_header()), *changes]

    def to_bytes(self) -> bytes:
        rows, split = self._get_matrix().T, WINDOW_HOURS - self._get_oldest_slot()
        ring = np.concatenate([rows[split:], rows[:split]], out=np.empty(rows.shape, np.float32))
        return self._encode_header() + _CODEC.encode(ring)

    def _encode_header(self) -> bytes:
        return _HEADER.pack(_CODEC.format_version, self.newest_time, *self.origins)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        """Decode a window, mapping its columns by name. Raises CorruptStateError."""
        with wrap_decode_errors("a window"):
            version, body = stored[0], stored[HEADER_BYTES:]
            if len(rows := _CODEC.decode(version, body)) != WINDOW_HOURS:
                raise ValueError(f"format_version={version} has 720 rows, got {len(rows)}")
        window = cls(_HEADER.unpack_from(stored)[1])
        split = window._get_oldest_slot()
        np.concatenate([rows[split:], rows[:split]], out=window._get_matrix().T)
        window.origins = decode_origins(stored)
        # Byte offsets apply only to a stored value with the current columns.
        if version == _CODEC.format_version and body.startswith(_CODEC.column_header):
            window._dirty_slots = 0
        return window
