"""Several pollutants' forecasts from one pass over the windows."""

import numpy as np

from helpers.forecasting import create_batch
from helpers.synthetic_data import generate_readings
from smogcast.domain.events import Forecast
from smogcast.domain.variables import COLUMNS
from smogcast.domain.weather import NO_WEATHER_RUN
from smogcast.forecasting.inference.serialization import (
    ForecastRequest,
    ModelSelection,
    create_forecast_messages,
    create_shared_forecast_messages,
)
from smogcast.model_store.model_directory import get_starter_directory, load_predictor


def test_shared_messages_equal_those_of_separate_calls():
    batch = create_batch(generate_readings(hour_count=900), [800, 810, 820, 830])
    windows, rng = batch.windows, np.random.default_rng(0)
    windows[1, -20:, COLUMNS["o3"]], windows[2, -1, COLUMNS["pm25"]] = 77, 2000
    origins = batch.origins.tolist()
    requests = [ForecastRequest("a", origin, origin, "UTC", NO_WEATHER_RUN) for origin in origins]
    selections = []
    for pollutant, rows in {"o3": [3, 1], "pm25": [1, 2], "no2": [0, 1, 2, 3], "co": []}.items():
        region = rng.normal(0, 0.3, batch.region[rows].shape).astype(np.float32)
        region[..., 0] = 2
        predictor = load_predictor(get_starter_directory(pollutant))
        selections.append(ModelSelection(predictor, np.array(rows, int), region))

    actual = create_shared_forecast_messages(selections, requests, windows.copy())

    assert actual == [
        create_forecast_messages(predictor, [requests[row] for row in rows], windows[rows], region)
        for predictor, rows, region in selections
    ]
    assert Forecast.model_validate_json(actual[0][1]).inputs.stuck["o3"] == 19
    assert Forecast.model_validate_json(actual[1][1]).inputs.health.cause == "jump"
