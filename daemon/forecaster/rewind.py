"""Detects misdated origins, and tracks unused ones so that a rewind repeats no forecast."""

import struct
from collections.abc import Sequence
from time import time as get_host_time
from typing import Final, NamedTuple, Self

import numpy as np

from smogcast.domain.event_time import MAX_CLOCK_SKEW_SECONDS
from smogcast.domain.serialization import check_format_version
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.timestamps import DAY, HOUR, WINDOW_HOURS
from smogcast.domain.validation import MAX_AHEAD_SECONDS, MAX_STEP_SECONDS, is_aligned
from smogcast.domain.variables import POLLUTANTS

MAX_REORDERING_SECONDS: Final = 6 * HOUR
"""Without a usable record time, a reading up to this far behind the origin counts as late."""
FORMAT_VERSION: Final = 1
MIN_GAP_SECONDS: Final = 2 * HOUR
"""The hours skipped by a step no longer than this are not recorded, and count as used."""
MAX_GAP_COUNT: Final = 6
"""For each pollutant. The hours of a dropped gap count as used."""
_HEADER: Final = struct.Struct(f"<B{len(POLLUTANTS)}q")
_GAP: Final = struct.Struct("<Bqq")


class Gap(NamedTuple):
    """No time strictly between `start` and `end` has been an origin of the pollutant `column`."""

    column: int
    start: int
    end: int

    def get_relative_distance(self, time: int) -> float:
        return max(self.start - time, time - self.end) / (self.end - self.start)


class OriginLog:
    """An hour is unused if it is in a gap, or after both the current origin and the ceiling."""

    __slots__ = ("ceilings", "gaps")

    def __init__(self) -> None:
        self.ceilings = [0] * len(POLLUTANTS)
        """Each pollutant's latest origin before any rewind, or 0."""
        self.gaps: list[Gap] = []

    def find_gap(self, column: int, time: int) -> Gap | None:
        matches = (gap for gap in self.gaps if gap.column == column and gap.start < time < gap.end)
        return next(matches, None)

    def claim_origin(self, column: int, previous_origin: int, time: int) -> bool:
        """Mark `time` as used, and return whether it was unused.

        May be skipped for a step up to `MIN_GAP_SECONDS` that ends above the ceiling.
        """
        if time > self.ceilings[column]:
            start = max(previous_origin, self.ceilings[column])
        elif gap := self.find_gap(column, time):
            start = gap.start
            self.gaps.remove(gap)
            if gap.end - time > HOUR:
                self.add_gap(Gap(column, time, gap.end), time)
        else:
            return False
        if time - start > MIN_GAP_SECONDS:
            self.add_gap(Gap(column, start, time), time)
        return True

    def add_gap(self, gap: Gap, origin: int) -> None:
        """Add `gap`. Beyond `MAX_GAP_COUNT`, drop the one furthest from `origin` for its length."""
        self.gaps.append(gap)
        gaps = [other for other in self.gaps if other.column == gap.column]
        if len(gaps) > MAX_GAP_COUNT:
            self.gaps.remove(max(gaps, key=lambda other: other.get_relative_distance(origin)))

    def raise_ceilings(self, origins: Sequence[int]) -> None:
        """Record the current `origins`. Required before any of them is lowered or discarded."""
        self.ceilings = list(map(max, self.ceilings, origins, strict=True))

    def discard_gaps_after(self, origins: Sequence[int]) -> None:
        """Undo the steps beyond `origins`, for which no forecast may have been published."""
        limits = list(map(max, self.ceilings, origins, strict=True))
        self.gaps = [gap for gap in self.gaps if gap.end <= limits[gap.column]]

    def to_bytes(self) -> bytes:
        """The result is empty for an empty log, which deletes the entry."""
        if not self.gaps and not any(self.ceilings):
            return b""
        header = _HEADER.pack(FORMAT_VERSION, *self.ceilings)
        return header + b"".join(_GAP.pack(*gap) for gap in self.gaps)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        check_format_version(stored[0], FORMAT_VERSION)
        log = cls()
        log.ceilings = list(_HEADER.unpack_from(stored)[1:])
        log.gaps = [Gap(*fields) for fields in _GAP.iter_unpack(stored[_HEADER.size :])]
        return log


def contradicts_origin(
    window: SlidingWindow, log: OriginLog, time: int, record_time: int | None
) -> bool:
    """Return whether a reading at `time` suggests that the window's latest origin is misdated."""
    origin = max(window.origins)
    if record_time is not None and record_time <= origin + MAX_STEP_SECONDS:
        is_current = abs(time - record_time) <= MAX_STEP_SECONDS
        return is_current and origin > max(time, record_time + MAX_AHEAD_SECONDS)
    if origin - time <= MAX_REORDERING_SECONDS:
        return False
    # A record time long after the origin is that of a replay, whose rows may be misdated. An hour
    # before both the window and the station's first origin is then history, not the real time.
    return (
        record_time is None
        or window.is_retained(time)
        or any(0 < gap.start < time < gap.end for gap in log.gaps)
    )


def is_skipped_hour(window: SlidingWindow, log: OriginLog, time: int) -> bool:
    """Return whether every pollutant that has passed `time` has no value or forecast for it."""
    columns = [column for column, origin in enumerate(window.origins) if origin >= time]
    if not all(log.find_gap(column, time) for column in columns):
        return False
    is_stored = window.is_retained(time) and is_aligned(time, window.newest_time)
    return not is_stored or bool(np.isnan(window.get_mutable_row(time))[columns].all())


def infer_gaps(
    window: SlidingWindow, log: OriginLog, time: int, record_time: int | None
) -> list[Gap]:
    """Return the gaps around `time` that predate `log`, as after an upgrade or a recovery.

    Such a gap lies between two of a pollutant's values in the window. Before the first value,
    only the host clock can distinguish a misdated origin from old records that are resent.
    """
    # An hour at its record time cannot have been forecast, and then retracted, long before.
    if record_time is None or time < record_time - DAY or any(log.ceilings):
        return []
    gaps, max_plausible_time = [], get_host_time() + MAX_CLOCK_SKEW_SECONDS
    for column, origin in enumerate(window.origins):
        if origin > time and all(time < gap.start for gap in log.gaps if gap.column == column):
            has_value = ~np.isnan(window.get_series(column, origin, WINDOW_HOURS))
            times = origin - HOUR * np.flatnonzero(has_value[::-1])
            end = int(times[times >= time].min()) if has_value[-1] else time
            if end > time and ((times < time).any() or origin > max_plausible_time):
                gaps.append(Gap(column, time - HOUR, end))
    return gaps
