"""Describes the archive's growth, and the date on which it will fill its disk."""

import time
from contextlib import suppress
from typing import Final

from smogcast.archive.archive import Archive
from smogcast.archive.growth import BYTES_PER_FORECAST, measure_growth
from smogcast.domain.errors import SmogcastError
from smogcast.domain.timestamps import DAY, format_timestamp
from smogcast.runtime.settings import Settings

MAX_REPORTED_DAYS: Final = 100 * 365


def describe_growth(
    archive: Archive, settings: Settings, free_bytes: int
) -> tuple[str, float | None]:
    """Return a description, and the days until `free_bytes` are used or None if that is never."""
    station_count = 0
    with suppress(SmogcastError):  # Another check reports an invalid stations file.
        station_count = len(settings.load_stations().sites)
    growth = measure_growth(archive, station_count, len(settings.pollutants))
    retention_days = settings.forecast_retention_days
    limit = f"for up to {retention_days:,} days" if retention_days else "without a limit"
    if not growth.forecast_bytes_per_day:
        yearly_size = _format_size(BYTES_PER_FORECAST * 24 * 365)
        text = f"Forecasts will add about {yearly_size} a year per station and pollutant, {limit}."
        return text, None
    verb = "add" if growth.is_measured else "will add about"
    text = f"Forecasts {verb} {_format_size(growth.forecast_bytes_per_day)} a day, {limit}"
    if growth.other_bytes_per_day:
        text += f", and the other tables {_format_size(growth.other_bytes_per_day)}"
    day_count = growth.compute_days_until_full(free_bytes, retention_days)
    if day_count is None or day_count > MAX_REPORTED_DAYS:
        return f"{text}. The disk will not be full within 100 years.", None
    full_date = format_timestamp(int(time.time() + day_count * DAY))[:10]
    return f"{text}. The disk will be full in {day_count:,.0f} days, on {full_date}.", day_count


def _format_size(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:,.0f} kB"
