"""The starter model on the real sample data, which it was not trained on."""

import numpy as np
import pytest

from helpers.forecasting import create_batch, predict_in_utc
from smogcast.domain.quantiles import MEDIAN_INDEX
from smogcast.domain.scores import compute_point_scores, compute_quantile_scores
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import WINDOW_HOURS
from smogcast.domain.variables import PM25_COLUMN, POLLUTANTS, WEATHER_VARIABLES
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History
from smogcast.forecasting.evaluation.backtest import run_backtest, select_rolling_origins
from smogcast.model_store.model_directory import get_starter_directory, load_predictor
from smogcast.producers.datasets import SAMPLE_PATH
from smogcast.producers.reader.loader import read_readings


def test_starter_is_smaller_than_ten_megabytes():
    paths = get_starter_directory().parent.glob("*/*")
    assert sum(path.stat().st_size for path in paths) < 1e7


@pytest.mark.parametrize("pollutant", POLLUTANTS)
def test_starters_of_all_pollutants_share_their_weights(starter, pollutant):
    predictor = load_predictor(get_starter_directory(pollutant))
    assert predictor.task.pollutant == pollutant
    np.testing.assert_equal(predictor.weights, starter.weights)


@pytest.mark.parametrize("scale", [0.05, 1, 5])
def test_starter_outperforms_persistence_at_any_level(starter, scale):
    table = read_readings([SAMPLE_PATH])
    table[list(POLLUTANTS)] *= scale
    history = History(table, "pm25")
    origins = select_rolling_origins(history, int(history.times[720]), None, 1)
    result = run_backtest(starter, history, WeatherArchive(), StationRegistry(), origins)
    mae = compute_point_scores(result.hourly[..., MEDIAN_INDEX], result.observed)["mae"]
    assert mae < 0.95 * compute_point_scores(result.persistence, result.observed)["mae"]
    assert 0.65 < compute_quantile_scores(result.hourly, result.observed)["coverage_80"] < 0.92


def compute_median_change(starter, batch, baseline):
    return np.abs(predict_in_utc(starter, batch).hourly - baseline.hourly)[..., MEDIAN_INDEX].mean()


def create_sample_batch():
    return create_batch(read_readings([SAMPLE_PATH]), range(720, 1400, 3))


def find_extreme_indices(weights):
    """Return each sample's most and least attended input, among those with any weight."""
    weights = np.where(weights > 1e-7, weights, np.nan)
    return np.nanargmax(weights, axis=1), np.nanargmin(weights, axis=1)


def test_masking_the_most_attended_covariate_changes_the_forecast_most(starter):
    baseline = predict_in_utc(starter, create_sample_batch())
    weights, changes = baseline.attention["variables"].copy(), []
    assert weights[:, 1 : len(POLLUTANTS)].max() == 0, "missing variables have no weight"
    weights[:, PM25_COLUMN] = 0
    for indices in find_extreme_indices(weights):
        batch = create_sample_batch()
        is_forecast = indices == starter.network.feature_names.index("weather_forecast")
        batch.weather[is_forecast] = np.nan
        batch.windows[~is_forecast, :, indices[~is_forecast]] = np.nan
        changes.append(compute_median_change(starter, batch, baseline))
    assert changes[0] > 3 * changes[1]


def test_masking_the_most_attended_span_changes_the_forecast_most(starter):
    baseline, changes = predict_in_utc(starter, create_sample_batch()), []
    edges = WINDOW_HOURS - np.array(starter.network.get_time_spans())
    for indices in find_extreme_indices(baseline.attention["time"]):
        batch = create_sample_batch()
        for window, index in zip(batch.windows, indices, strict=True):
            window[edges[index] : edges[index + 1], PM25_COLUMN] = np.nan
        changes.append(compute_median_change(starter, batch, baseline))
    assert changes[0] > 2 * changes[1]


def test_masking_the_most_attended_sector_changes_the_forecast_most(starter):
    def create_batch_with_neighbours():
        batch = create_sample_batch()
        batch.region[:] = np.random.default_rng(0).normal(0, 0.4, batch.region.shape)
        batch.region[..., 0] = 3
        return batch

    baseline, changes = predict_in_utc(starter, create_batch_with_neighbours()), []
    for indices in find_extreme_indices(baseline.attention["region"]):
        batch = create_batch_with_neighbours()
        batch.region[np.arange(len(batch)), indices] = np.nan
        changes.append(compute_median_change(starter, batch, baseline))
    assert changes[0] > 2 * changes[1]


@pytest.mark.parametrize("spike", [60, 200, 950, 9000])
@pytest.mark.parametrize("hour_count", [24, 72, 720])
def test_median_after_a_lone_spike_is_below_the_spike(starter, spike, hour_count):
    batch = create_sample_batch()
    batch.windows[:] = batch.weather[:] = np.nan
    noise = np.random.default_rng(0).normal(0, 2, (len(batch), hour_count))
    batch.windows[:, -hour_count:, PM25_COLUMN] = 10 + noise
    batch.windows[:, -1, PM25_COLUMN] = spike
    assert predict_in_utc(starter, batch).hourly[..., MEDIAN_INDEX].max() < spike


def test_steady_provider_bias_barely_changes_the_forecast(starter):
    baseline = predict_in_utc(starter, create_sample_batch())
    biased, without_weather = create_sample_batch(), create_sample_batch()
    without_weather.weather[:] = np.nan
    for weather in (biased.past_weather, biased.weather):
        weather[..., WEATHER_VARIABLES.index("pressure")] -= 24
        weather[..., WEATHER_VARIABLES.index("wind_speed")] *= 2
    weather_effect = compute_median_change(starter, without_weather, baseline)
    assert compute_median_change(starter, biased, baseline) < weather_effect / 3


@pytest.mark.parametrize("fault", ["wrong_location", "fahrenheit"])
def test_useless_weather_forecast_barely_changes_the_forecast(starter, fault):
    without_weather, useless = create_sample_batch(), create_sample_batch()
    without_weather.weather[:] = np.nan
    baseline = predict_in_utc(starter, without_weather)
    if fault == "wrong_location":
        for weather in (useless.past_weather, useless.weather):
            weather[:] = np.roll(weather, len(weather) // 2, axis=0)
    else:
        temperature = useless.weather[..., WEATHER_VARIABLES.index("temperature")]
        temperature[:] = 1.8 * temperature + 32
    weather_effect = compute_median_change(starter, create_sample_batch(), baseline)
    assert compute_median_change(starter, useless, baseline) < weather_effect / 3


def test_effect_of_dew_point_follows_the_stations_own_week(starter):
    def compute_response(sign):
        """Return the log ratio of the medians under a rising and a falling dew point."""
        batch, column = create_sample_batch(), WEATHER_VARIABLES.index("dew_point")
        dew_point = 5 * np.sin(np.arange(1 - WINDOW_HOURS, 1) * 2 * np.pi / 70)
        batch.windows[:] = batch.past_weather[:] = batch.weather[:] = np.nan
        batch.windows[..., PM25_COLUMN] = 30 * np.exp(sign * dew_point / 8)
        batch.past_weather[..., column] = dew_point[-batch.past_weather.shape[1] :]
        medians = []
        for future_dew_point in (5, -5):
            batch.weather[..., column] = future_dew_point
            medians.append(predict_in_utc(starter, batch).hourly[..., MEDIAN_INDEX].mean())
        return np.log(medians[0] / medians[1])

    assert compute_response(-1) < 0 < compute_response(1)
