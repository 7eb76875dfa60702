"""The rules for which readings are valid, and for merging two readings of one station-hour.

The forecaster applies them to records. The archive, the trainer and recovery apply them to columns.
"""

from collections.abc import Sequence
from typing import Any, Final, overload

import numpy as np
from numpy.typing import NDArray

from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.events import Reading, WeatherForecast, parse_message
from smogcast.domain.quality_control import RECENT_HOURS
from smogcast.domain.rejections import InvalidMessageError, RejectionCause
from smogcast.domain.timestamps import HOUR, format_timestamp, get_record_time
from smogcast.domain.variables import COLUMNS, VALID_RANGES, VARIABLES

MAX_AHEAD_SECONDS: Final = 2 * HOUR
"""How far an event may be after its record timestamp. Some sources report an incomplete hour."""
MAX_STEP_SECONDS: Final = RECENT_HOURS * HOUR
"""After a longer gap a reading needs confirmation, and the station's hours may be realigned."""
_COLUMN_RANGES: Final = [(column, name, *VALID_RANGES[name]) for name, column in COLUMNS.items()]


def validate_message(value: bytes, timestamp: int) -> Reading | WeatherForecast:
    """Parse a record of the readings topic, and check its time against the record `timestamp`.

    Raises InvalidMessageError. Value ranges are checked by `merge_reading`, because an
    out-of-range value does not invalidate the reading's other values.
    """
    return validate_timed_message(value, timestamp)[0]


def validate_timed_message(
    value: bytes, timestamp: int
) -> tuple[Reading | WeatherForecast, int, int]:
    """Also return the event's time and the record's, which defaults to it, in Unix seconds."""
    event = parse_message(value)
    time = event.time if isinstance(event, Reading) else event.issued_at
    seconds = int(time.timestamp())
    record_time = get_record_time(timestamp) or seconds
    if seconds > record_time + MAX_AHEAD_SECONDS:
        field = "time" if isinstance(event, Reading) else "issued_at"
        ahead_hours = (seconds - record_time) / HOUR
        raise InvalidMessageError(
            RejectionCause.MISDATED,
            f"{field}={time.isoformat()} is {ahead_hours:.1f} h after the record timestamp "
            f"({format_timestamp(record_time)}), over the limit of {MAX_AHEAD_SECONDS // HOUR} h: "
            f"either {field} or its UTC offset is wrong, or the producing host's clock is",
        )
    return event, seconds, record_time


@overload
def is_aligned(time: int, reference_time: int) -> bool: ...
@overload
def is_aligned(time: IntArray, reference_time: IntArray | int) -> BoolArray: ...
def is_aligned(time: IntArray | int, reference_time: IntArray | int) -> BoolArray | bool:
    """Return whether `time` differs from `reference_time` by an integer number of hours."""
    return (time - reference_time) % HOUR == 0


def find_valid_times(times: IntArray, accepted_times: IntArray | None = None) -> BoolArray:
    """Return a mask over one station's stored reading `times`, which are sorted and distinct.

    The times are split into runs at gaps over `MAX_STEP_SECONDS`. A time is valid if it is aligned
    with the nearest of the sorted `accepted_times` in its run, such as forecast origins. In a run
    without one, it must be aligned with most of the run, and a single time is unconfirmed.
    """
    is_valid = np.zeros(len(times), bool)
    accepted = np.zeros(0, np.int64) if accepted_times is None else accepted_times
    run_starts = np.flatnonzero(np.diff(times) > MAX_STEP_SECONDS) + 1
    for rows in filter(len, np.split(np.arange(len(times)), run_starts)):
        run = times[rows]
        references = accepted[(accepted >= run[0]) & (accepted <= run[-1])]
        if len(references):
            midpoints = (references[1:] + references[:-1]) // 2
            is_valid[rows] = is_aligned(run, references[midpoints.searchsorted(run)])
        elif len(run) > 1:
            is_valid[rows] = is_aligned(run, int(np.bincount(run % HOUR).argmax()))
    return is_valid


def is_in_range(name: str, value: float) -> bool:
    """Return whether `value` is in the valid range of the variable `name`. False for NaN."""
    minimum, maximum = VALID_RANGES[name]
    return minimum <= value <= maximum


def merge_reading(row: memoryview[Any] | list[Any], reading: Reading) -> list[str]:
    """Merge `reading` into `row`, its hour's values in the order of VARIABLES.

    A retracted variable becomes NaN. A valid value replaces the stored one, even if the same
    reading retracts it. An out-of-range value is ignored. Returns the out-of-range variables.
    """
    fields, out_of_range_names = reading.__dict__, []
    for retracted_name in reading.retract:
        row[COLUMNS[retracted_name]] = np.nan
    for column, name, minimum, maximum in _COLUMN_RANGES:
        if (value := fields[name]) is None:
            continue
        if minimum <= value <= maximum:
            row[column] = value
        else:
            out_of_range_names.append(name)
    return out_of_range_names


def _get_update(*readings: Reading) -> list[float | None]:
    """Return the net effect on an hour: a value, NaN if retracted, or None if unchanged."""
    update: list[float | None] = [None] * len(VARIABLES)
    for reading in readings:
        merge_reading(update, reading)
    return update


def combine_readings(earlier: Reading, later: Reading) -> Reading:
    """Return one reading that has the effect of both, without their out-of-range values."""
    update = dict(zip(VARIABLES, _get_update(earlier, later), strict=True))
    retract = tuple(name for name, value in update.items() if value != value)
    backfill = earlier.backfill and later.backfill
    fields = update | dict.fromkeys(retract) | {"retract": retract, "backfill": backfill}
    return earlier.model_copy(update=fields)


def get_update_columns(readings: Sequence[Reading]) -> tuple[NDArray[np.float64], BoolArray]:
    """Return `(values, is_specified)`, both of shape (readings, variables).

    Where `is_specified`, the value replaces the stored one and NaN retracts it.
    """
    updates = np.array([*map(_get_update, readings)], object).reshape(-1, len(VARIABLES))
    return updates.astype(np.float64), np.not_equal(updates, np.array(None))
