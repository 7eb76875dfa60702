"""Hourly and daily calibration, on synthetic observations with a known distribution."""

import numpy as np
import pytest

from smogcast.domain.arrays import create_nan_array
from smogcast.domain.quantiles import QUANTILE_LEVELS
from smogcast.forecasting.calibration.daily import apply_daily_calibration, fit_daily_calibration
from smogcast.forecasting.calibration.hourly import apply_hourly_calibration, fit_hourly_calibration
from smogcast.forecasting.tensors import encode_missing

NORMAL_QUANTILES = np.array([-1.645, -1.282, -0.674, 0, 0.674, 1.282, 1.645], np.float32)


def sample_observations(rng):
    """Return log-normal values. Half of the variance is common to all leads of a sample."""
    noise = (rng.normal(size=(6000, 1)) + rng.normal(size=(6000, 48))) / 2**0.5
    return np.expm1(4 + 0.5 * noise).astype(np.float32)


@pytest.mark.parametrize("spread", [None, 0.3, 0.8])
def test_calibration_gives_nominal_coverage_on_new_observations(spread):
    rng = np.random.default_rng(0)
    logs = np.array([3.0]) if spread is None else 4 + spread * NORMAL_QUANTILES
    predicted = np.tile(np.expm1(logs), (6000, 48, 1))
    parameters = fit_hourly_calibration(predicted, sample_observations(rng), 250)
    hourly, observed = apply_hourly_calibration(predicted, parameters), sample_observations(rng)
    coverage = (observed[..., None] < hourly).mean(axis=(0, 1))
    np.testing.assert_allclose(coverage, QUANTILE_LEVELS, atol=0.02)

    measured = create_nan_array(6000, 720)
    measured[:, -6:] = 100
    parameters = fit_daily_calibration(hourly, sample_observations(rng))
    midnights = np.tile(np.float32([-6, 18, 42]), (6000, 1))
    daily = apply_daily_calibration(
        hourly, encode_missing(measured), midnights, parameters[[17, 41]]
    )
    means = [(600 + observed[:, :18].sum(axis=1)) / 24, observed[:, 18:42].mean(axis=1)]
    coverage = (np.stack(means, axis=1)[..., None] < daily).mean(axis=0)
    np.testing.assert_allclose(coverage, [QUANTILE_LEVELS] * 2, atol=0.03)


def test_hourly_calibration_on_few_days_shrinks_factors_towards_one():
    predicted = np.tile(np.expm1(4 + 0.5 * NORMAL_QUANTILES), (48, 48, 1))
    observed = predicted[..., 3] + 1
    assert fit_hourly_calibration(predicted, observed, day_count=2).min() > 0.9
    assert fit_hourly_calibration(predicted, observed, day_count=30).min() == 0.5
