"""Validates the arguments of the Python API, and converts them to those of the use cases."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import ValidationError

from smogcast.application.inputs import Inputs
from smogcast.domain.errors import ConfigurationError, format_validation_error
from smogcast.domain.stations import StationRegistry, parse_sites
from smogcast.forecasting.inference.dataframes import create_forecast_table
from smogcast.producers.reader.file_discovery import InputFile
from smogcast.runtime.settings.alerts import AlertSettings

type FilePath = str | PathLike[str]
type Table = FilePath | pd.DataFrame
type Readings = Table | Sequence[Table]
type Time = str | date | datetime


def validate_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raise ConfigurationError unless `value` is None or one of `choices`."""
    if value is not None and value not in choices:
        raise ConfigurationError(f"{name}={value!r}, expected one of {', '.join(choices)}.")


def validate_range(name: str, value: int | None, minimum: int, maximum: int = 2**31) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise ConfigurationError(f"{name}={value!r}, expected {minimum} to {maximum}.")


def parse_time(name: str, value: Time) -> datetime:
    try:
        return datetime.fromisoformat(value if isinstance(value, str) else value.isoformat())
    except ValueError, AttributeError:
        raise ConfigurationError(f"{name}={value!r}, expected an ISO 8601 date or time.") from None


def _to_source(name: str, table: Table) -> Path | InputFile:
    if isinstance(table, pd.DataFrame):
        return InputFile.from_dataframe(name, table)
    return Path(table).expanduser()


def create_inputs(
    readings: Readings,
    layout: str | None,
    timezone: str | None,
    station: str | None,
    weather: Table | None = None,
    simulated_weather: bool = False,
) -> Inputs:
    tables = [readings] if isinstance(readings, str | PathLike | pd.DataFrame) else readings
    sources = [_to_source("readings", table) for table in tables]
    weather_source = None if weather is None else _to_source("weather", weather)
    return Inputs(sources, layout, timezone, station, weather_source, simulated_weather)


def load_stations(stations: Table | None) -> StationRegistry:
    if isinstance(stations, pd.DataFrame):
        csv_text = stations.to_csv(index="station" not in stations)
        return StationRegistry.from_sites(parse_sites(csv_text, "stations"))
    return StationRegistry(None if stations is None else Path(stations).expanduser())


def create_alert_settings(
    index: str | None, rules: Mapping[str, Mapping[str, Any]] | None = None
) -> AlertSettings:
    values = {"index": index, "rules": rules}
    try:
        return AlertSettings.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as error:
        raise ConfigurationError(format_validation_error(error)) from None


def tabulate_forecasts(events: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Return the result of `forecast` for decoded `Forecast` events of distinct stations."""
    table = create_forecast_table(events).astype({"station": str})
    table.attrs["forecasts"] = {event["station"]: event for event in events}
    return table
