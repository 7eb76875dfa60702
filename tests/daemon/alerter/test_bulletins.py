"""The bulletin's schedule and content, overrides and cancellations."""

import json
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from helpers.areas import (
    AREA,
    AREA_RULE,
    CLEAN,
    POLLUTED,
    SITES,
    AreaDriver,
    create_area_forecast,
    create_hour,
    select_bulletins,
    summarize_alerts,
)
from helpers.synthetic_data import format_hour, get_hour_timestamp
from smogcast.daemon.alerter.commands import create_cancel_message, create_override_message
from smogcast.domain.alerts import Intervention
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.quantiles import LOG_ODDS, QUANTILE_NAMES

SCHEMA_PATH = Path(__file__).parents[3] / "docs" / "schemas" / "Bulletin.json"
INTERVENTION = Intervention.create("Duty forecaster", "Smoke from the north.")


def list_origins(events):
    return [f"{bulletin.origin:%Y-%m-%dT%H:%M:%SZ}" for bulletin in select_bulletins(events)]


def test_bulletin_schema_matches_published_file():
    assert json.loads(SCHEMA_PATH.read_text()) == Bulletin.model_json_schema()


@pytest.mark.parametrize(
    ("timezone", "first_hour", "expected_hours"),
    [
        ("UTC", 0, [8, 32, 56]),
        ("Asia/Tokyo", 16, [23, 47, 71]),
        ("America/New_York", 150, [157, 180, 204]),  # Daylight saving time begins on 8 March.
    ],
)
def test_replay_gives_one_bulletin_a_day_at_local_hour(timezone, first_hour, expected_hours):
    driver, events = AreaDriver({}), []
    for hour in range(first_hour, first_hour + 60):
        events += driver.send_hours([hour], timezone=timezone)
        driver.restart()
    assert list_origins(events) == list(map(format_hour, expected_hours))


def test_bulletin_has_each_days_category_dominant_pollutant_and_advice():
    driver = AreaDriver({}, served=("pm25", "o3"))
    ozone = create_hour(8, 20, 250, pollutant="o3")
    (bulletin,) = driver.send(*create_hour(8, POLLUTED, CLEAN), *ozone)
    days = [(str(day.date), day.category, day.forecast.pollutant) for day in bulletin.days]
    assert days == [("2020-03-01", "Unhealthy", "pm25"), ("2020-03-02", "Very unhealthy", "o3")]
    for day in bulletin.days:
        assert day.advice == bulletin.get_category(day.category).advice in bulletin.description
        assert day.forecast.confidence == max(day.forecast.probabilities)
        assert sum(day.forecast.probabilities) == pytest.approx(1, abs=0.01)
    assert [(series.pollutant, len(series.q50)) for series in bulletin.chart] == [
        ("pm25", 40),
        ("o3", 40),
    ]
    assert bulletin.expires.timestamp() == get_hour_timestamp(32)


@pytest.mark.parametrize(
    ("median", "spread", "expected_category", "expected_value"),
    [
        (45, 0.05, "Unhealthy for sensitive groups", 124),
        (38, 0.5, "Moderate", 100),
        (52, 0.5, "Unhealthy", 151),
    ],
)
def test_bulletin_states_most_probable_category_with_value_in_its_band(
    median, spread, expected_category, expected_value
):
    """Each `median` is in the narrow band from 35.5 to 55.4 µg/m³."""
    message = create_area_forecast("a", 8)
    forecast, values = json.loads(message.value), median * np.exp(spread * LOG_ODDS)
    quantiles = {name: [value] * 2 for name, value in zip(QUANTILE_NAMES, values, strict=True)}
    forecast["daily"]["quantiles"] = quantiles
    driver = AreaDriver({}, sites={"a": SITES["a"]})
    (bulletin,) = driver.send(message._replace(value=json.dumps(forecast).encode()))
    day = bulletin.days[1]
    assert (day.category, day.forecast.category) == (expected_category, expected_category)
    assert day.forecast.value == expected_value
    assert day.forecast.confidence == max(day.forecast.probabilities)
    assert day.advice == bulletin.get_category(expected_category).advice


def test_live_bulletin_is_issued_by_clock_when_readings_are_late():
    driver = AreaDriver({})
    driver.now = get_hour_timestamp(8)
    assert driver.send_hours([6]) + driver.advance_clock(299) == []
    assert list_origins(driver.advance_clock(1)) == [format_hour(6)]
    assert driver.send_hours([7, 8, 9]) + driver.advance_clock(3600) == []


def test_bulletin_waits_for_healthy_sensor_and_omits_faulty_one():
    driver, faulty = AreaDriver({}), {"state": "faulty", "cause": "stuck"}
    assert select_bulletins(driver.send_hours([8], health=faulty)) == []
    forecasts = [create_area_forecast("a", 9, 900, health=faulty), *create_hour(9, stations="bc")]
    (bulletin,) = select_bulletins(driver.send(*forecasts))
    assert (bulletin.stations, bulletin.days[0].category) == (["b", "c"], "Good")


def test_override_publishes_revision_and_keeps_model_forecast():
    driver = AreaDriver({})
    (original,) = driver.send_hours([8])
    driver.restart()
    command = create_override_message(original, original.days[1].date, "unhealthy", INTERVENTION)
    (revised,) = driver.send(command, command)
    today, tomorrow = revised.days
    assert (revised.revision, revised.status, today) == (2, "amended", original.days[0])
    assert revised.id != original.id
    assert (tomorrow.category, tomorrow.forecast) == ("Unhealthy", original.days[1].forecast)
    assert tomorrow.advice == revised.get_category("Unhealthy").advice
    assert (tomorrow.override.author, tomorrow.override.time) == (
        INTERVENTION.author,
        INTERVENTION.time,
    )
    assert "Smoke from the north.\nThe model's forecast: Good" in revised.description


def test_override_before_bulletin_hour_uses_local_date():
    driver = AreaDriver({})
    (bulletin,) = driver.send_hours([0], timezone="Asia/Shanghai")
    after_midnight = bulletin.origin + timedelta(hours=17)
    intervention = INTERVENTION.model_copy(update={"time": after_midnight})
    (revised,) = driver.send(create_override_message(bulletin, "today", "Moderate", intervention))
    assert [day.category for day in revised.days] == ["Good", "Moderate"]
    with pytest.raises(ValueError, match="day='tomorrow' must be one of"):
        create_override_message(bulletin, "tomorrow", "Moderate", intervention)


def test_override_of_superseded_bulletin_is_not_applied():
    driver = AreaDriver({})
    first, _ = driver.send_hours([8, 32])
    assert (
        driver.send(create_override_message(first, first.days[1].date, "Unhealthy", INTERVENTION))
        == []
    )


@pytest.mark.parametrize("rule", [AREA_RULE, {"probability": 0.5}, {"pollutant": "index"}])
def test_cancelled_period_is_not_alerted_again_but_later_day_is(rule):
    driver = AreaDriver({"smog": rule | {"probability": 0.5}}, bulletin_hour=23)

    def send_hour(hour, *medians):
        events = driver.send(
            create_area_forecast("a", hour, *medians), *create_hour(hour, stations="bc")
        )
        driver.restart()
        return events

    (raised,) = send_hour(0, POLLUTED, CLEAN)
    command = create_cancel_message(raised, INTERVENTION)
    (cancelled,) = driver.send(command, command) + driver.run_audits() + driver.run_audits()
    assert (cancelled.status, cancelled.cancellation) == ("lapsed", INTERVENTION)
    assert (cancelled.episode, cancelled.outlook) == (raised.episode, raised.outlook)
    assert "Duty forecaster cancelled the alert" in cancelled.description
    assert send_hour(1, POLLUTED, CLEAN) + send_hour(2, POLLUTED, CLEAN) == []
    (next_alert,) = send_hour(3, POLLUTED)
    assert (next_alert.status, next_alert.outlook.start) == ("raised", raised.outlook.end)
    assert send_hour(4, POLLUTED) == []


def test_cancelled_period_is_alerted_again_when_peak_rises():
    driver = AreaDriver()
    (raised,) = driver.send_hours([0], POLLUTED)
    driver.send(create_cancel_message(raised, INTERVENTION))
    (alert,) = driver.send_hours([1], 2 * POLLUTED)
    assert (summarize_alerts([alert]), alert.station) == ([("raised", 1)], AREA)
