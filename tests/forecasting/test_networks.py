"""The contract that every registered network must satisfy, and training."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers.forecasting import create_batch, create_dataset, create_default_network, predict_in_utc
from helpers.synthetic_data import format_hour, generate_readings, get_hour_timestamp
from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.domain.variables import COLUMNS, POLLUTANTS, VARIABLES, WEATHER_VARIABLES
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History
from smogcast.forecasting.evaluation.backtest import run_backtest, select_rolling_origins
from smogcast.forecasting.networks.registry import NETWORK_NAMES
from smogcast.forecasting.training import TrainingOptions, train_network
from smogcast.model_store.model_directory import load_predictor, save_artifact
from smogcast.model_store.serialization import serialize_predictor

TABLE = generate_readings(hour_count=1000, missing_fraction=0.03)
"""All readings are from 2020, and SO₂ and rain are constant."""
READINGS = range(800, 1000, 5)


def train_predictor(name, table=TABLE, **options):
    network = create_default_network(name)
    options = TrainingOptions(**{"seed": 1, "steps": 4} | options)
    return train_network(network, create_dataset(table, network.task), options)


def predict_hourly(predictor, batch=None):
    return predict_in_utc(predictor, batch or create_batch(TABLE, READINGS)).hourly


def create_batch_with_changed_constants():
    batch = create_batch(TABLE, READINGS)
    batch.windows[..., COLUMNS["so2"]] += 5
    batch.windows[..., COLUMNS["rain"]] += 3
    batch.weather[..., WEATHER_VARIABLES.index("rain")] += 3
    return replace(batch, origins=batch.origins + 365 * DAY)


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in NETWORK_NAMES]
)
def predictor(request):
    return train_predictor(request.param)


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_network_name_equals_registry_key(name):
    assert create_default_network(name).name == name


def test_training_with_same_seed_gives_same_weights(predictor):
    retrained = train_predictor(predictor.network.name)
    for name, weights in predictor.weights.items():
        np.testing.assert_allclose(weights, retrained.weights[name], atol=1e-5)


def test_saved_model_gives_same_forecasts(predictor):
    save_artifact(serialize_predictor(predictor, []), Path("model"))
    expected = predict_in_utc(predictor, create_batch(TABLE, READINGS))
    actual = predict_in_utc(load_predictor(Path("model")), create_batch(TABLE, READINGS))
    np.testing.assert_array_equal(actual.hourly, expected.hourly)
    np.testing.assert_array_equal(actual.daily, expected.daily)


def test_batched_forecasts_equal_single_forecasts(predictor):
    batch = create_batch(TABLE, READINGS)
    names = "origins", "windows", "weather", "past_weather", "coordinates", "region"
    samples = [
        replace(batch, **{name: getattr(batch, name)[row, None] for name in names})
        for row in range(len(batch))
    ]
    expected = [predict_hourly(predictor, sample)[0] for sample in samples]
    np.testing.assert_allclose(predict_hourly(predictor, batch), expected, atol=0.005)


def test_forecasts_from_missing_or_extreme_inputs_are_valid(predictor):
    batch = create_batch(TABLE, READINGS)
    windows, weather, pollutants = batch.windows, batch.weather, slice(len(POLLUTANTS))
    for column in range(len(VARIABLES)):
        windows[column, :, column] = np.nan
    windows[-1, :, 1:] = windows[-2, :-1] = windows[-3] = np.nan
    windows[-4], windows[-5, :, pollutants], windows[-6, -1, pollutants] = 0, -20, 9000
    weather[::2] = weather[1, 5:] = weather[3, :, WEATHER_VARIABLES.index("wind_speed")] = np.nan
    prediction = predict_in_utc(predictor, batch)
    for quantiles in (prediction.hourly, prediction.daily):
        assert np.isfinite(quantiles).all()
        assert (np.diff(quantiles, prepend=0) >= 0).all()
    assert prediction.attention
    sizes = {"variables": len(predictor.network.feature_names), "time": 24, "region": 25}
    for name, weights in prediction.attention.items():
        assert weights.shape[1] == sizes[name]
        np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-5)


def test_backtest_ignores_readings_after_the_origin(predictor):
    def forecast_with_changes_after(hour):
        table = TABLE.copy()
        table.loc[table["time"] > format_hour(hour), list(VARIABLES)] *= 3
        history, origin = History(table, "pm25"), get_hour_timestamp(900)
        origins = select_rolling_origins(history, origin, origin, 1)
        return run_backtest(predictor, history, WeatherArchive(), StationRegistry(), origins).hourly

    expected = forecast_with_changes_after(1000)
    np.testing.assert_array_equal(forecast_with_changes_after(900), expected)
    assert not np.array_equal(forecast_with_changes_after(899), expected)


def test_predictor_ignores_inputs_that_were_constant_in_training(predictor):
    actual = predict_hourly(predictor, create_batch_with_changed_constants())
    np.testing.assert_array_equal(actual, predict_hourly(predictor))


def test_predictor_ignores_coordinates_that_were_missing_in_training(predictor):
    batch = create_batch(TABLE, READINGS)
    batch.coordinates[:] = -33.9, 151.2
    np.testing.assert_array_equal(predict_hourly(predictor, batch), predict_hourly(predictor))


@pytest.mark.slow
def test_fine_tuning_keeps_the_input_limits_of_the_parent():
    name = "cnn-bilstm-attention"
    table = TABLE.assign(time=TABLE["time"] + pd.Timedelta(days=365), so2=TABLE["no2"])
    predictor = train_predictor(name, table, steps=2, initial_predictor=train_predictor(name))
    actual = predict_hourly(predictor, create_batch_with_changed_constants())
    np.testing.assert_array_equal(actual, predict_hourly(predictor))


@pytest.mark.slow
def test_predictor_ignores_variables_that_were_missing_in_training():
    table = TABLE.assign(**dict.fromkeys(VARIABLES[1:], np.float32("nan")))
    predictor = train_predictor("dense-attention", table)
    prediction = predict_in_utc(predictor, create_batch(TABLE, READINGS))
    expected = predict_hourly(predictor, create_batch(table, READINGS))
    np.testing.assert_array_equal(prediction.hourly, expected)
    assert not prediction.had_weather.any()


@pytest.mark.parametrize("validate_on_tail", [True, False])
def test_split_has_disjoint_training_and_validation_targets(validate_on_tail):
    dataset = create_dataset(generate_readings(hour_count=4000))
    split, times = dataset.create_split(validate_on_tail=validate_on_tail), dataset.history.times
    training_targets, validation_targets = (
        set((times[readings][:, None] + HOUR * np.arange(1, 49)).ravel())
        for readings in (split.training, split.validation)
    )
    assert len(training_targets) > 5 * len(validation_targets) > 0
    assert training_targets.isdisjoint(validation_targets)
    assert validation_targets.isdisjoint(times[split.scaling_readings])


def test_split_of_short_history_raises():
    with pytest.raises(InsufficientDataError, match="Not enough data to train: 8 days"):
        create_dataset(generate_readings(hour_count=200)).create_split(validate_on_tail=False)
