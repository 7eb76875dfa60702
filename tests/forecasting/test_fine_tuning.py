from dataclasses import replace

import numpy as np
import pytest

from helpers.forecasting import create_batch, predict_in_utc
from smogcast.domain.quantiles import MEDIAN_INDEX
from smogcast.forecasting.fine_tuning import blend_weights, select_blend_fractions
from smogcast.producers.datasets import SAMPLE_PATH
from smogcast.producers.reader.loader import read_readings


def test_blending_keeps_a_change_only_if_it_lowers_the_validation_loss(starter):
    batch = create_batch(read_readings([SAMPLE_PATH]), range(720, 1400, 20))
    name = "lead_head/1"
    change = np.eye(len(starter.weights[name]), dtype=np.float32)[6]  # Raises the median.
    tuned = replace(starter, weights=starter.weights | {name: starter.weights[name] + change})

    def compute_kept_fraction(best_predictor):
        observed = best_predictor.predict_uncalibrated(batch)["values"][..., MEDIAN_INDEX]
        fractions = select_blend_fractions(starter.weights, tuned, [(batch, observed)])
        weights = blend_weights(starter.weights, tuned.weights, fractions)
        return (weights[name] - starter.weights[name]).sum()

    assert compute_kept_fraction(tuned) > 0.99
    assert compute_kept_fraction(starter) < 0.2


@pytest.mark.parametrize("name", ["location_query/0", "location_coefficients/0"])
def test_location_weights_adapt_only_the_weather_terms_of_each_station(starter, name):
    assert not starter.weights[name].any(), "the starter must not depend on a station's identity"
    change = np.random.default_rng(0).normal(0, 0.02, starter.weights[name].shape)
    tuned = replace(starter, weights=starter.weights | {name: change.astype(np.float32)})
    batch = create_batch(read_readings([SAMPLE_PATH]), [800] * 4)
    batch.weather[:3], batch.weather[3] = batch.weather[0], np.nan
    batch.past_weather[:] = batch.past_weather[0]
    batch.coordinates[:] = (40, 116), (40.05, 116), (np.nan, np.nan), (40, 116)

    changes = predict_in_utc(tuned, batch).hourly - predict_in_utc(starter, batch).hourly
    first, nearby, without_coordinates, without_weather = changes
    assert np.abs(first - nearby).max() > 0.3 * np.abs(first).max() > 0.01
    assert not without_coordinates.any()
    assert not without_weather.any()
