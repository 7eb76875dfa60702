"""Data stored in version 1 of each format stays readable. Never regenerate the sample files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from helpers.synthetic_data import assert_forecasts_equal, get_hour_timestamp
from smogcast.archive.archive import Archive
from smogcast.archive.forecasts import convert_forecast_rows
from smogcast.archive.maintenance import ArchiveMaintenance
from smogcast.archive.observations import build_weather_archive
from smogcast.archive.skill_scores import compute_skill
from smogcast.daemon.forecaster.partition_state import PartitionState
from smogcast.domain.spatial.grid import Grid
from smogcast.domain.spatial.sectors import compute_cell
from smogcast.domain.variables import VARIABLES, WEATHER_VARIABLES
from smogcast.forecasting.inference.serialization import ForecastRequest, create_forecast_messages
from smogcast.model_store.serialization import deserialize_predictor
from smogcast.model_store.store import ModelStore

SAMPLE_DIRECTORY = Path(__file__).with_name("1")
STATION_ID = "顺义"
READINGS = pd.read_csv(SAMPLE_DIRECTORY / "readings.csv", parse_dates=["time"])
FORECASTS = [*map(json.loads, (SAMPLE_DIRECTORY / "forecasts.jsonl").read_text().splitlines())]


def test_stored_archive_is_complete_after_compacting_its_write_ahead_log():
    archive = Archive(Path(shutil.copytree(SAMPLE_DIRECTORY / "archive", "archive")))
    assert len(archive.read_readings()) < len(READINGS)
    assert compute_skill(archive, "model", pollutant="pm25")[0][:2] == (FORECASTS[0]["model"], 3)
    ArchiveMaintenance(archive).compact_tables()
    pd.testing.assert_frame_equal(archive.read_readings(), READINGS, check_dtype=False)
    assert convert_forecast_rows(archive.read_forecasts(pollutant="pm25")) == FORECASTS
    (run,) = build_weather_archive(archive.weather_table.scan(), interval_hours=1).runs[STATION_ID]
    assert run.values[:, WEATHER_VARIABLES.index("wind_speed")].tolist() == [2.5] * 54


def test_stored_window_grid_and_model_reproduce_stored_forecast():
    entries = {
        f"{kind}:{STATION_ID}": (SAMPLE_DIRECTORY / f"{kind}.bin").read_bytes()
        for kind in ("window", "weather")
    }
    station = PartitionState(entries).stations[STATION_ID]
    origin = get_hour_timestamp(len(READINGS) - 1)
    grid = Grid.from_bytes((SAMPLE_DIRECTORY / "grid.bin").read_bytes())
    region = grid.get_sector_features(np.array([compute_cell(40.14, 116.72)]), np.array([origin]))
    windows = station.window.to_array(origin)[None]
    expected_values = READINGS[list(VARIABLES)].astype("float32")
    np.testing.assert_array_equal(windows[0, -len(READINGS) :], expected_values)

    store = ModelStore(str(SAMPLE_DIRECTORY / "models"), "pm25")
    model = deserialize_predictor(store.read_artifact(store.read_state().champion))
    request = ForecastRequest(STATION_ID, origin, origin, "UTC", station.weather_runs[-1])
    forecast = json.loads(create_forecast_messages(model, [request], windows, region)[0])
    assert forecast["inputs"].pop("health") == {"state": "ok"}
    assert_forecasts_equal(forecast, FORECASTS[-1])
