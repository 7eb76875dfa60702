"""Loads the readings and weather forecasts of the file-based use cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.timestamps import HORIZON_HOURS, format_timestamp, to_unix_seconds
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History
from smogcast.forecasting.data.weather_simulation import simulate_weather_archive
from smogcast.producers.reader.file_discovery import InputFile
from smogcast.producers.reader.import_report import ImportReport
from smogcast.producers.reader.loader import read_readings
from smogcast.producers.reader.timezones import get_iana_name
from smogcast.producers.reader.weather import read_weather


@dataclass(frozen=True)
class Inputs:
    """Files or in-memory tables, and the options with which to read them."""

    sources: Sequence[Path | InputFile]
    file_format: str | None = None
    timezone: str | None = None
    station_id: str | None = None
    weather: Path | InputFile | None = None
    simulated_weather: bool = False
    """Label `weather` as simulated or, without it, simulate forecasts from the observations."""

    @property
    def default_timezone(self) -> str | None:
        """The IANA name of `timezone`, for stations that have no time zone of their own."""
        return get_iana_name(self.timezone)

    def read_readings(self, report: ImportReport | None = None) -> pd.DataFrame:
        """Dropped values and warnings are recorded in `report`, or logged if it is None."""
        options = self.file_format, self.timezone, self.station_id
        return read_readings(self.sources, *options, report=report)

    def load_weather(self, readings: pd.DataFrame, horizon: int = HORIZON_HOURS) -> WeatherArchive:
        """Return the weather forecasts for `readings`. Simulated ones cover `horizon` hours."""
        if self.weather:
            archive = read_weather(self.weather, self.timezone, simulated=self.simulated_weather)
            archive.validate_coverage(readings["station"].unique(), self.weather.name)
            return archive
        if self.simulated_weather:
            return simulate_weather_archive(History(readings, "pm25"), horizon)
        return WeatherArchive()


def truncate_readings(readings: pd.DataFrame, end_time: int | None) -> pd.DataFrame:
    """Drop readings after Unix time `end_time`. Raises InsufficientDataError if that is all."""
    if end_time is None or readings.empty:
        return readings
    times = to_unix_seconds(readings["time"])
    if times[0] > end_time:
        raise InsufficientDataError(
            f"The readings begin at {format_timestamp(int(times[0]))}, after the end time "
            f"{format_timestamp(end_time)} (--until or --to)."
        )
    return readings[times <= end_time]
