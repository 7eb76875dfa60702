import numpy as np

from smogcast.domain.quantiles import QUANTILE_LEVELS
from smogcast.forecasting.evaluation.bootstrap import compute_ratio_interval
from smogcast.forecasting.evaluation.exceedances import tabulate_reliability
from smogcast.forecasting.evaluation.verification import Sample


def test_interval_of_autocorrelated_days_covers_the_true_difference():
    rng, day_count = np.random.default_rng(0), 60
    noise = rng.normal(size=(200, day_count + 2))
    differences = noise[:, 2:] + noise[:, 1:-1] + noise[:, :-2]
    lower, upper = np.array([compute_ratio_interval(x, np.ones(day_count)) for x in differences]).T
    assert 0.9 <= np.mean((lower < 0) & (upper > 0)) < 1


def test_reliability_separates_calibrated_from_biased_forecasts():
    rng = np.random.default_rng(0)
    locations = rng.normal(np.log(35), 0.5, 20_000)
    log_odds = np.log(QUANTILE_LEVELS / (1 - QUANTILE_LEVELS))
    quantiles = np.expm1(locations[:, None] + 0.2 * log_odds)
    observed = np.expm1(rng.logistic(locations, 0.2))
    table = tabulate_reliability(
        Sample({"calibrated": quantiles, "low": quantiles * 0.7}, observed), [35]
    )
    errors = (table["frequency"] - table["probability"]).groupby(table["method"])
    assert errors.get_group("calibrated").abs().max() < 0.03
    assert errors.get_group("low").max() > 0.3
