"""Hours that arrive late and out of order."""

import random

import pytest

from helpers.fake_bus import SINGLE_PARTITION_BUS
from helpers.forecaster_driver import (
    ForecasterDriver,
    WindowMeanModel,
    create_hourly_readings,
    create_reading,
)
from helpers.synthetic_data import format_hour


def create_driver():
    return ForecasterDriver(WindowMeanModel(), SINGLE_PARTITION_BUS)


@pytest.mark.parametrize("seed", range(4))
def test_newest_hour_always_has_exactly_one_forecast(seed):
    rng, driver, origins = random.Random(seed), create_driver(), []
    hours = sorted(range(40), key=lambda hour: hour + rng.uniform(0, 4))
    readings = [create_reading(hour, pm25=40 + hour % 7) for hour in hours]
    for count, reading in enumerate(readings, 1):
        origins += driver.send_and_list_origins(reading)
        assert origins[-1:] == ([format_hour(max(hours[:count]))] if count >= 24 else [])
    assert len(set(origins)) == len(origins)
    single_batch = create_driver()
    single_batch.send(*readings)
    assert single_batch.outputs == driver.outputs


def test_late_hours_are_counted_except_corrections_and_backfill():
    driver = create_driver()
    driver.send(*create_hourly_readings(0, 30), create_reading(33, pm25=40))
    driver.send(
        *(create_reading(hour, pm25=41) for hour in (29, 30, 31, 31, 33)),
        create_reading(32, pm25=41, backfill=True),
    )
    assert driver.stage.batch_counts == {("skipped", "late"): 2}


def test_retracted_and_resent_hour_does_not_repeat_forecast():
    driver = create_driver()
    assert len(driver.send(*create_hourly_readings(0, 24))) == 1
    assert driver.send(create_reading(5, retract=["pm25"]), create_reading(5, pm25=40)) == []


def test_backfilled_newest_hour_is_not_forecast_after_late_reading():
    driver = create_driver()
    driver.send(*create_hourly_readings(1, 23), create_reading(23, pm25=40, backfill=True))
    assert driver.send(create_reading(0, pm25=40)) == []
