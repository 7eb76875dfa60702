"""The combination of correlated forecasts, against closed forms and simulation."""

import numpy as np
import pytest

from smogcast.domain import joint_probability as joint
from smogcast.domain.quantiles import LOG_ODDS, QUANTILE_LEVELS, compute_exceedance_probability


def create_quantiles(median, spread=0.2):
    """Return log-logistic quantiles, which `compute_exceedance_probability` inverts exactly."""
    return np.expm1(np.log1p(median) + spread * LOG_ODDS)


@pytest.mark.parametrize(("dependence", "expected"), [(1, 1 - 0.7 * 0.8), (100, 0.3)])
def test_combined_probability_ranges_from_independent_to_identical(dependence, expected):
    probabilities = np.array([0.3, 0.2, np.nan])
    assert joint.combine_probabilities(probabilities, dependence) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["worst", "mean"])
def test_single_station_is_unchanged_and_missing_ones_are_ignored(method):
    stations = np.full((3, 2, 7), np.nan)
    stations[1, 0] = create_quantiles(40)
    np.testing.assert_allclose(joint.combine_stations(stations, method), stations[1])


@pytest.mark.parametrize("count", [2, 12, 500])
def test_daily_maximum_of_equal_stations_shifts_log_quantiles_equally(count):
    maxima = joint.combine_stations([create_quantiles(40)] * count, "worst")
    expected_median = 41 * count ** (0.2 / joint.STATION_DEPENDENCE) - 1
    np.testing.assert_allclose(maxima, create_quantiles(expected_median), rtol=1e-4)


def test_combined_odds_ignore_missing_events_and_keep_certain_ones():
    probabilities = np.array([[0.5, 0.3, 1, 0], [0.5, np.nan, 0.2, 0]])
    expected = [2 - np.sqrt(2), 0.3, 1, 0]
    np.testing.assert_allclose(joint.combine_odds(probabilities, 2), expected)


@pytest.mark.parametrize("count", [2, 12, 500])
def test_hourly_maximum_of_equal_stations_matches_closed_form(count):
    station = create_quantiles(40)
    maxima = joint.combine_stations([station] * count, "worst", is_hourly=True)
    exponent = count ** (1 / joint.STATION_DEPENDENCE)
    levels = (1 - compute_exceedance_probability(station, maxima)) ** exponent
    np.testing.assert_allclose(levels, QUANTILE_LEVELS, atol=0.02)


def test_maximum_of_independent_stations_matches_simulation():
    medians, spreads = np.array([20, 35, 40]), np.array([0.5, 0.2, 0.1])
    draws = np.random.default_rng(0).logistic(np.log1p(medians), spreads, (100_000, 3))
    stations = np.array(list(map(create_quantiles, medians, spreads, strict=True)))
    expected = np.quantile(np.expm1(draws).max(axis=1), QUANTILE_LEVELS)
    np.testing.assert_allclose(joint.compute_maximum_quantiles(stations, 1), expected, rtol=0.03)


def test_maximum_keeps_value_that_is_already_measured():
    measured = np.full(7, 90.0)
    maxima = joint.combine_stations([measured, create_quantiles(20), measured], "worst")
    np.testing.assert_allclose(maxima, measured, rtol=0.01)


def test_mean_of_normal_stations_has_variance_of_correlated_mean():
    scores = np.array([-1.645, -1.282, -0.674, 0, 0.674, 1.282, 1.645])
    stations = np.array([50 + 10 * scores, 70 + 20 * scores])
    deviation = np.sqrt(10**2 + 20**2 + 2 * joint.STATION_CORRELATION * 10 * 20) / 2
    np.testing.assert_allclose(joint.combine_stations(stations, "mean"), 60 + deviation * scores)
