"""The latest forecasts and rejections in Redis; see docs/reference/storage-formats.md."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smogcast.domain.averaging import STATISTICS
from smogcast.domain.day_statistics import list_day_quantiles
from smogcast.domain.errors import CorruptStateError
from smogcast.domain.events import Forecast
from smogcast.domain.quality_control import MAX_STATION_ID_LENGTH
from smogcast.domain.quantiles import MEDIAN_INDEX, QUANTILE_NAMES
from smogcast.domain.sensor_faults import FaultCause, FaultCauseArray
from smogcast.domain.sensor_health import HEALTHY
from smogcast.domain.serialization import check_format_version, wrap_decode_errors
from smogcast.domain.timestamps import HOUR, get_local_days
from smogcast.domain.variables import POLLUTANTS, Pollutant
from smogcast.streaming.state.keys import build_entry_name

LATEST_STAGE: Final = "latest"
REJECTS_STAGE: Final = "rejects"
FORMAT_HEADER: Final = b"\x01"
STATIONS_ENTRY: Final = "stations"
COLUMN_ENTRIES: Final = {
    pollutant: tuple(
        name if pollutant == "pm25" else f"{name}-{pollutant}"
        for name in ("summaries", "health", "days")
    )
    for pollutant in POLLUTANTS
}
"""Columns with a row for each of STATIONS_ENTRY, after FORMAT_HEADER. No forecast is all zeros."""
SUMMARY_ENTRIES: Final = (
    STATIONS_ENTRY,
    *(name for names in COLUMN_ENTRIES.values() for name in names),
)
SUMMARY_DAY_COUNT: Final = 2
"""Part of the stored format, whose two days `encode_cells` writes by name."""
_DAILY_VALUES: Final = ("<f4", SUMMARY_DAY_COUNT)
SUMMARY_DTYPE: Final = np.dtype(
    [("origin", "<i8"), ("issued_at", "<i8"), ("mean", *_DAILY_VALUES), ("peak", *_DAILY_VALUES)]
)
"""Unix seconds, then the medians of each day's mean and highest hour in µg/m³."""
DAYS_SHAPE: Final = (SUMMARY_DAY_COUNT, len(STATISTICS), len(QUANTILE_NAMES))
DAYS_DTYPE: Final = np.dtype(
    [
        ("origin", "<i8"),
        ("start", "<i8"),
        ("end", "<i8"),
        ("date", "<i8"),
        ("quantiles", "<f4", DAYS_SHAPE),
    ]
)
"""The first local day's bounds in Unix seconds and its date's ordinal, then `get_day_quantiles`."""
_SUMMARY_LAYOUT: Final = struct.Struct(f"<2q{2 * SUMMARY_DAY_COUNT}f")
_DAYS_LAYOUT: Final = struct.Struct(f"<4q{math.prod(DAYS_SHAPE)}f")
_MISSING_DAY: Final = (math.nan,) * math.prod(DAYS_SHAPE[1:])
_PEAK_INDEX: Final = STATISTICS.index("max_1h") * len(QUANTILE_NAMES) + MEDIAN_INDEX
EMPTY_CELLS: Final = bytes(SUMMARY_DTYPE.itemsize), bytes(1), bytes(DAYS_DTYPE.itemsize)


class Columns(NamedTuple):
    """One pollutant's rows. A station without a forecast of it has origin 0."""

    summaries: NDArray[np.void]
    fault_causes: FaultCauseArray
    days: NDArray[np.void]
    """Earlier versions did not store it, so a row is valid only if it has the summary's origin."""

    def select_rows(self, rows: Sequence[int]) -> Columns:
        return Columns(self.summaries[rows], self.fault_causes[rows], self.days[rows])


def build_forecast_entry_name(station_id: str, pollutant: Pollutant) -> str:
    return build_entry_name(pollutant, station_id)


def encode_cells(forecast: Forecast) -> tuple[bytes, bytes, bytes]:
    """Return the forecast's row of each column. A day that it does not cover is NaN.

    Raises ValueError, IndexError, OverflowError or ConfigurationError for an invalid forecast.
    """
    origin, daily = int(forecast.origin.timestamp()), forecast.daily
    first, second, *_ = *list_day_quantiles(forecast), _MISSING_DAY, _MISSING_DAY
    medians = first[MEDIAN_INDEX], second[MEDIAN_INDEX], first[_PEAK_INDEX], second[_PEAK_INDEX]
    start, end = (origin + hours * HOUR for hours in get_local_days(origin, daily.timezone, 1)[1])
    return (
        _SUMMARY_LAYOUT.pack(origin, int(forecast.issued_at.timestamp()), *medians),
        bytes([(forecast.inputs.health or HEALTHY).to_code()]),
        _DAYS_LAYOUT.pack(origin, start, end, daily.dates[0].toordinal(), *first, *second),
    )


def decode_station_ids(stored: bytes | None) -> list[str]:
    return _strip_header(STATIONS_ENTRY, stored).decode().split("\n")[:-1]


def decode_tables(
    partitions: Iterable[Mapping[str, bytes | None]],
) -> tuple[list[str], dict[Pollutant, Columns]]:
    """Concatenate the partitions' entries. The result always has columns for PM2.5."""
    tables = [(decode_station_ids(entries.get(STATIONS_ENTRY)), entries) for entries in partitions]

    def decode_rows(name: str, dtype: np.dtype[np.void]) -> NDArray[np.void]:
        # An earlier version may have changed the stations without updating a newer column.
        parts = [
            (_strip_header(name, entries.get(name)), len(ids) * dtype.itemsize)
            for ids, entries in tables
        ]
        rows = (data if len(data) == size else bytes(size) for data, size in parts)
        return np.frombuffer(bytearray().join(rows), dtype)

    columns = {
        pollutant: Columns(
            decode_rows(summaries, SUMMARY_DTYPE),
            np.concatenate(
                [decode_health(entries.get(health), len(ids)) for ids, entries in tables]
            ),
            decode_rows(days, DAYS_DTYPE),
        )
        for pollutant, (summaries, health, days) in COLUMN_ENTRIES.items()
        if pollutant == "pm25" or any(entries.get(summaries) for _, entries in tables)
    }
    return [station_id for ids, _ in tables for station_id in ids], columns


def decode_health(stored: bytes | None, station_count: int) -> FaultCauseArray:
    """Return each station's FaultCause. Rows that an earlier version did not store are healthy."""
    codes = _strip_header("health", stored)
    if max(codes, default=0) > max(FaultCause):
        raise CorruptStateError(
            "Cannot decode the entry 'health' in Redis: expected codes up to "
            f"{max(FaultCause):d}, got {max(codes)}."
        )
    return np.frombuffer(codes.ljust(station_count, b"\0"), np.uint8, station_count)


def build_rejection_entry_name(timestamp: int, offset: int, key: bytes | None) -> str:
    """Return a name that sorts by `timestamp` (milliseconds), and then by `offset`."""
    station_id = (key or b"").decode(errors="replace")[:MAX_STATION_ID_LENGTH]
    return f"{max(timestamp, 0):015}:{offset:019}:{station_id}"


def get_rejection_station(entry_name: str) -> str:
    """Return the record's key. It is empty if there was none, or in an earlier version's entry."""
    return "".join(entry_name.split(":", 2)[2:])


def _strip_header(entry_name: str, stored: bytes | None) -> bytes:
    stored = stored or FORMAT_HEADER
    with wrap_decode_errors(f"the entry {entry_name!r} in Redis"):
        check_format_version(stored[0], FORMAT_HEADER[0])
    return stored[1:]
