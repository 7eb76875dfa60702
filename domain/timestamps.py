"""Durations and time conversions. Times are Unix seconds; a reading's time ends its hour."""

from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Final
from zoneinfo import ZoneInfo

from smogcast.domain.errors import ConfigurationError

if TYPE_CHECKING:
    import pandas as pd

    from smogcast.domain.arrays import IntArray

HOUR: Final = 3600
DAY: Final = 24 * HOUR
WINDOW_HOURS: Final = 720
TIME_KEY_STRIDE: Final = 2**34
"""Exceeds every Unix time, so `index * stride + time` sorts by index and then by time."""
HORIZON_HOURS: Final = 48
VALID_YEARS: Final = range(1971, 2200)
# From 2001-09-09 to 2200-01-01: less than a factor of 1,000, so at most one unit fits.
_MIN_RECORD_TIME: Final = 1_000_000_000
_MAX_RECORD_TIME: Final = 7_258_118_400


def get_record_time(timestamp: int) -> int | None:
    """Return a record timestamp as Unix seconds, or None if it is absent or implausible.

    Producers set `timestamp` in milliseconds (Kafka's unit), seconds, microseconds or nanoseconds.
    """
    for units_per_second in (10**3, 1, 10**6, 10**9):
        if _MIN_RECORD_TIME <= (seconds := timestamp // units_per_second) < _MAX_RECORD_TIME:
            return seconds
    return None


def to_unix_seconds(times: pd.Series[pd.Timestamp]) -> IntArray:
    return times.to_numpy("datetime64[s]").astype("int64")


@lru_cache(maxsize=4096)
def format_timestamp(seconds: int) -> str:
    """Format Unix seconds as ISO 8601 in UTC, such as `2017-01-01T08:00:00Z`."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def load_timezone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ConfigurationError(
            f"{name!r} is not a time zone. Use an IANA name such as Asia/Shanghai or UTC."
        ) from None


@lru_cache(maxsize=4096)
def get_local_days(
    origin: int, timezone_name: str, day_count: int
) -> tuple[tuple[date, ...], tuple[int, ...]]:
    """Return `day_count` local dates from that of lead 1, and their `day_count + 1` boundaries.

    A boundary is a local midnight in hours after `origin`, so the first is zero or negative.
    """
    timezone, first_lead_centre = load_timezone(timezone_name), origin + HOUR // 2
    first_date = datetime.fromtimestamp(first_lead_centre, timezone).date()
    dates = [first_date + timedelta(days) for days in range(day_count + 1)]
    midnights = (int(datetime.combine(day, time(), timezone).timestamp()) for day in dates)
    boundaries = tuple(-((first_lead_centre - midnight) // HOUR) for midnight in midnights)
    return tuple(dates[:-1]), boundaries
