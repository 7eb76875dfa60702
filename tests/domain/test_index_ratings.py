"""Ratings of forecasts: the overall index and its probabilities."""

import json

import numpy as np
import pytest

from helpers.synthetic_data import create_forecast_payload
from smogcast.domain.air_quality_index import INDICES
from smogcast.domain.day_statistics import get_day_quantiles, stack_forecasts
from smogcast.domain.events import Forecast
from smogcast.domain.index_ratings import rate_area_days, rate_days
from smogcast.domain.sensor_health import Health


def create_forecasts(hour=3, **medians):
    payloads = (
        create_forecast_payload("a", hour, medians[name], pollutant=name) for name in medians
    )
    return [Forecast.model_validate_json(payload) for payload in payloads]


DATES = create_forecasts(pm25=20)[0].daily.dates


def rate_tomorrow(name, forecasts):
    return rate_days(INDICES[name], stack_forecasts([forecasts], DATES), DATES)[0][1]


def test_overall_chance_lies_between_highest_and_independent():
    day = rate_tomorrow("china-2012", create_forecasts(pm25=75, o3=160))
    assert [item.chances[1] for item in day.sub_indices] == [0.5, 0.5]
    assert 0.55 < day.chances[1] < 0.7
    assert sum(day.probabilities) == pytest.approx(1)
    assert sum(day.probabilities[2:]) == pytest.approx(day.chances[1])


def test_chance_allows_for_rounding_of_concentration():
    day = rate_tomorrow("uk-daqi", create_forecasts(pm25=35.5))
    assert (day.category, day.chances[0]) == ("Moderate", 0.5)


def test_each_pollutant_is_rated_by_its_own_statistic():
    fields = json.loads(create_forecast_payload("a", 3, 30, pollutant="o3"))
    for name, median in {"max_8h": 150, "max_1h": 190}.items():
        fields["daily"][name] = json.loads(create_forecast_payload("a", 3, median))["daily"][
            "quantiles"
        ]
    forecasts = [Forecast.model_validate_json(json.dumps(fields))]
    days = [rate_tomorrow(name, forecasts) for name in ("us-epa-2024", "europe-2024")]
    assert [(day.averaging, day.concentration) for day in days] == [
        ("max_8h", 150),
        ("max_1h", 190),
    ]


def test_maxima_of_model_without_them_come_from_each_days_hours():
    medians = np.full(48, 20.0)
    medians[[3, 4, 28]] = 60, 100, 500  # Today's last hour, tomorrow's first, and day 3.
    (forecast,) = create_forecasts(hour=20, pm25=medians)
    assert get_day_quantiles(forecast)[:, 1:, 3].tolist() == [[30, 60], [30, 100]]


def test_unhealthy_sensor_is_missing_from_index():
    forecasts = create_forecasts(pm25=900, o3=50)
    forecasts[0].inputs.health = Health(state="faulty", cause="stuck")
    day = rate_tomorrow("us-epa-2024", forecasts)
    assert (day.pollutant, day.chances[0], day.missing[0]) == ("o3", 0, "pm25")


def test_worst_aqhi_of_area_does_not_add_pollutants_of_different_stations():
    stations = [
        create_forecasts(pm25=20, o3=200, no2=20),
        create_forecasts(pm25=20, o3=20, no2=100),
    ]
    quantiles = stack_forecasts(stations, DATES)
    day = rate_area_days(INDICES["canada-aqhi"], quantiles, DATES, "worst")[1]
    assert day.value == rate_tomorrow("canada-aqhi", stations[0]).value == 7
