"""Estimates how fast the archive grows, from the sizes of its recent files."""

import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Final, NamedTuple

from smogcast.archive.archive import Archive
from smogcast.archive.parquet_table import ParquetTable

SAMPLE_DAY_COUNT: Final = 7
BYTES_PER_FORECAST: Final = 1150
"""A typical size, for an archive without a complete day of forecasts."""


class Growth(NamedTuple):
    forecast_bytes_per_day: float
    other_bytes_per_day: float
    stored_forecast_bytes: int
    is_measured: bool
    """Otherwise `forecast_bytes_per_day` is derived from the number of forecast series."""

    def compute_days_until_full(self, free_bytes: int, retention_days: int | None) -> float | None:
        """Return None if nothing grows. With `retention_days`, the forecasts stop growing."""
        forecast_rate, other_rate = self.forecast_bytes_per_day, self.other_bytes_per_day
        if not forecast_rate + other_rate:
            return None
        day_count = free_bytes / (forecast_rate + other_rate)
        if retention_days is None:
            return day_count
        remaining_bytes = max(0, retention_days * forecast_rate - self.stored_forecast_bytes)
        if day_count * forecast_rate <= remaining_bytes:
            return day_count
        return (free_bytes - remaining_bytes) / other_rate if other_rate else None


def measure_growth(archive: Archive, listed_station_count: int, pollutant_count: int) -> Growth:
    """The counts are used only until the archive has a complete day of forecasts."""
    forecasts = archive.forecasts_table
    others = [table for table in archive.list_logged_tables() if table is not forecasts]
    other_rate = sum(map(_measure_daily_bytes, [*others, archive.skill_table]))
    stored_bytes = sum(map(_get_total_size, forecasts.list_parts().values()))
    if forecast_rate := _measure_daily_bytes(forecasts):
        return Growth(forecast_rate, other_rate, stored_bytes, is_measured=True)
    station_count = max(listed_station_count, len(archive.origin_index.read()))
    estimated_rate = station_count * pollutant_count * 24 * BYTES_PER_FORECAST
    return Growth(estimated_rate, other_rate, stored_bytes, is_measured=False)


def _measure_daily_bytes(table: ParquetTable) -> float:
    """Return the median size of the recent days. The first and the last may be incomplete."""
    days = list(table.list_parts(last=int(time.time())).values())[1:-1][-SAMPLE_DAY_COUNT:]
    return median(map(_get_total_size, days)) if days else 0


def _get_total_size(paths: list[Path]) -> int:
    total_bytes = 0
    for path in paths:
        with suppress(FileNotFoundError):  # Deleted by retention since the listing.
            total_bytes += path.stat().st_size
    return total_bytes
