"""The forecasts that the daemon would have published each hour, from any files of readings."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.quality_control import has_enough_history
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import WINDOW_HOURS
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History
from smogcast.forecasting.inference.offline import generate_forecasts
from smogcast.model_store.model_directory import load_predictor, read_manifest
from smogcast.producers.reader.loader import read_readings

type Period = tuple[pd.Timestamp, pd.Timestamp]
"""The first and the last origin."""
AREA = "Area"


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("readings", type=Path, nargs="+", help="files that smogcast can read")
    parser.add_argument("--stations", type=Path, required=True, help="coordinates and time zones")
    parser.add_argument("--prefix", default="", help="select the station ids with this prefix")
    parser.add_argument("--from", dest="start", type=pd.Timestamp, required=True)
    parser.add_argument("--to", dest="end", type=pd.Timestamp, required=True)


def read_area(arguments: argparse.Namespace) -> tuple[pd.DataFrame, StationRegistry]:
    """Return the selected readings, and a registry in which their stations form one area."""
    readings = read_readings(arguments.readings)
    readings = readings[readings["station"].str.startswith(arguments.prefix)]
    readings = select_period(readings, (arguments.start, arguments.end))
    return readings, create_area(readings, StationRegistry(arguments.stations))


def select_period(readings: pd.DataFrame, period: Period) -> pd.DataFrame:
    """Keep `period`, the window before it, and the hours that its forecasts cover."""
    start, end = period[0] - pd.Timedelta(hours=WINDOW_HOURS), period[1] + pd.Timedelta(hours=48)
    return readings[readings["time"].between(start, end)].reset_index(drop=True)


def create_area(readings: pd.DataFrame, stations: StationRegistry) -> StationRegistry:
    sites = {key: stations.sites[key]._replace(area=AREA) for key in readings["station"].unique()}
    return StationRegistry.from_sites(sites)


def compute_hourly_forecasts(
    readings: pd.DataFrame,
    stations: StationRegistry,
    model: Path,
    period: Period,
    weather: WeatherArchive | None = None,
    is_selected: Callable[[IntArray], BoolArray] | None = None,
) -> list[tuple[int, bytes]]:
    """Return (origin in Unix seconds, JSON) by origin. `is_selected` filters the origins."""
    history = History(readings, read_manifest(model).pollutant)
    groups, times = history.group_by_station().values(), history.times
    rows = np.concatenate([group[has_enough_history(times[group])] for group in groups])
    rows = rows[(times[rows] >= period[0].timestamp()) & (times[rows] <= period[1].timestamp())]
    rows = rows[is_selected(times[rows])] if is_selected else rows
    rows = rows[np.argsort(times[rows], kind="stable")]
    origins, predictor = times[rows].tolist(), load_predictor(model)
    weather = weather or WeatherArchive()
    messages = generate_forecasts(predictor, history, weather, stations, rows, origins)
    return [pair for pair in zip(origins, messages, strict=True) if pair[1]]
