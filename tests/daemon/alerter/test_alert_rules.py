"""Which alerts the alerter publishes for a sequence of forecasts."""

from itertools import batched
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.alerts import DEFAULT_RULE, AlerterDriver, create_forecast_message
from helpers.synthetic_data import format_hour, get_hour_timestamp
from smogcast.domain.stations import StationRegistry


def summarize_alerts(alerts):
    """Return each alert's status and origin hour."""
    start = get_hour_timestamp(0)
    return [(alert.status, (int(alert.origin.timestamp()) - start) // 3600) for alert in alerts]


def get_outlook_period(alert):
    outlook = alert.model_dump(mode="json")["outlook"]
    return outlook["start"], outlook["end"]


def set_publication_hour(message, hour):
    return message._replace(timestamp=get_hour_timestamp(hour) * 1000)


def test_daily_alert_reports_period_peak_and_probability_in_local_time():
    Path("stations.csv").write_text("station,name\na,顺义", encoding="utf-8")
    driver = AlerterDriver(StationRegistry(Path("stations.csv")))
    forecast = create_forecast_message(2, 0.2, 0.75, timezone="Asia/Shanghai")
    (alert,) = driver.send_forecasts(forecast)
    assert get_outlook_period(alert) == (format_hour(16), format_hour(40))
    assert (alert.outlook.probability, alert.outlook.peak) == (0.75, 111.73)
    assert alert.expires == alert.outlook.end
    assert (
        alert.headline
        == "顺义: 75% chance of PM2.5 above 100 µg/m³, Mon 2 Mar; expected peak: Unhealthy"
    )
    assert alert.description == (
        "The daily mean is expected to peak on Mon 2 Mar at about 112 µg/m³ (Unhealthy), with a "
        "1 in 10 chance of 139 or more. Forecast of Sun 1 Mar 10:00 (Asia/Shanghai)."
    )


def test_fluctuating_probability_within_hysteresis_keeps_one_episode():
    probabilities = [0.5, 0.65, 0.55, 0.35, 0.7, 0.1, 0.1, 0.4, 0.2, 0.2, 0.2, 0.5, 0.7]
    forecasts = [create_forecast_message(hour, 0.01, p) for hour, p in enumerate(probabilities)]
    alerts = AlerterDriver().send_forecasts(*forecasts)
    assert summarize_alerts(alerts) == [("raised", 1), ("cleared", 10), ("raised", 12)]
    assert [alert.sequence for alert in alerts] == [1, 2, 1]
    assert alerts[0].episode == alerts[1].episode != alerts[2].episode


def test_episode_is_updated_when_it_grows_but_not_when_it_starts():
    alerts = AlerterDriver().send_forecasts(
        create_forecast_message(22, 0.01, 0.7),
        create_forecast_message(24, 0.7, 0.5),
        create_forecast_message(25, 0.7, 0.7),
        create_forecast_message(26, 0.9999, 0.7),
        create_forecast_message(48, 0.7, 0.01),
    )
    assert summarize_alerts(alerts) == [("raised", 22), ("updated", 25), ("updated", 26)]
    expected_periods = [(format_hour(24), format_hour(end)) for end in (48, 72, 72)]
    assert list(map(get_outlook_period, alerts)) == expected_periods
    assert alerts[2].outlook.category == "Hazardous"


def test_hourly_rule_raises_only_within_leads_and_stays_open_at_shorter_leads():
    driver = AlerterDriver(averaging="hourly", leads=(12, 24), clear_hours=1)
    outside_leads = create_forecast_message(0, 0.9, 0.9, hourly_probabilities={11: 0.9, 25: 0.9})
    assert driver.send_forecasts(outside_leads) == []
    within_leads = create_forecast_message(1, hourly_probabilities={12: 0.7, 13: 0.9})
    (alert,) = driver.send_forecasts(within_leads)
    assert get_outlook_period(alert) == (format_hour(12), format_hour(14))
    assert alert.outlook.peak_start.hour == 13
    assert alert.outlook.category is None  # The US index has no hourly categories.
    same_hours = create_forecast_message(10, hourly_probabilities={3: 0.7, 4: 0.9})
    assert driver.send_forecasts(same_hours) == []


def test_rule_with_station_filter_ignores_other_stations():
    driver = AlerterDriver(stations=["b"])
    forecasts = [create_forecast_message(0, 0.9, station=station) for station in "abc"]
    assert [alert.station for alert in driver.send_forecasts(*forecasts)] == ["b"]


@pytest.mark.parametrize(
    ("index", "rule", "expected"),
    [
        ("us-epa-2024", {}, [("daily", 35.4)]),
        ("europe-2024", {}, [("hourly", 50)]),
        ("china-2012", {}, []),
        ("china-2026", {"category": "lightly polluted"}, [("daily", 60)]),
    ],
)
def test_rule_without_threshold_or_averaging_uses_index_defaults(index, rule, expected):
    driver = AlerterDriver()
    driver.configure_rules({"default": rule}, index=index)
    alerts = driver.send_forecasts(create_forecast_message(0, 0.5))
    assert [(alert.outlook.averaging, alert.outlook.threshold) for alert in alerts] == expected


def test_default_probability_threshold_is_lower_without_weather_forecast():
    driver = AlerterDriver(probability=None)
    assert driver.send_forecasts(create_forecast_message(0, 0.01, 0.35)) == []
    alerts = driver.send_forecasts(create_forecast_message(1, 0.01, 0.35, has_weather=False))
    assert summarize_alerts(alerts) == [("raised", 1)]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"smog": DEFAULT_RULE | {"probability": 0.7}}, []),
        ({"smog": DEFAULT_RULE | {"threshold": 90}}, [("lapsed", 1), ("raised", 1)]),
        ({"smog": DEFAULT_RULE | {"stations": ["b"]}}, [("lapsed", 1)]),
        ({}, [("lapsed", 1)]),
    ],
)
def test_episode_lapses_when_rule_no_longer_matches(rules, expected):
    driver = AlerterDriver()
    driver.send_forecasts(create_forecast_message(0, 0.9))
    driver.configure_rules(rules)
    assert summarize_alerts(driver.send_forecasts(create_forecast_message(1, 0.9))) == expected


def test_station_without_forecasts_gets_one_stale_alert_and_keeps_its_episode():
    driver = AlerterDriver()
    driver.send_forecasts(create_forecast_message(0, 0.9, 0.9))
    assert driver.fire_timer(5) == []
    (stale,) = driver.fire_timer(6)
    assert (stale.rule, stale.status, stale.headline) == ("stale", "raised", "a has fallen silent")
    assert driver.fire_timer(20) == []
    (cleared,) = driver.send_forecasts(create_forecast_message(21, 0.9, 0.9))
    assert (cleared.episode, cleared.status) == (stale.episode, "cleared")


def test_station_without_forecasts_for_30_days_lapses_and_is_removed():
    driver = AlerterDriver()
    driver.send_forecasts(create_forecast_message(0, 0.9))
    driver.fire_timer(6)
    statuses = [(alert.rule, alert.status) for alert in driver.fire_timer(720)]
    assert statuses == [("smog", "lapsed"), ("stale", "lapsed")]
    assert driver.fire_timer(800) == []
    assert [patch.data for patch in driver.states[0].take_patches(snapshot=False)] == [b""]


@pytest.mark.parametrize("replay_hour", [50, 5000])
def test_replayed_alerts_expire_before_issue_time(replay_hour):
    driver = AlerterDriver()
    forecasts = [create_forecast_message(0, 0.9), create_forecast_message(30)]
    alerts = driver.send_forecasts(*(set_publication_hour(f, replay_hour) for f in forecasts))
    assert summarize_alerts(alerts) == [("raised", 0), ("cleared", 30)]
    assert all(alert.expires < alert.issued_at for alert in alerts)
    # A stale alert is current only if the last forecast's horizon had not passed on publication.
    (stale,) = driver.fire_timer(replay_hour + 6)
    assert (stale.expires > stale.issued_at) == (replay_hour == 50)


def test_cleared_alert_after_expired_update_is_not_expired():
    late_forecast = set_publication_hour(create_forecast_message(23, 0.9999), 25)
    alerts = AlerterDriver().send_forecasts(
        create_forecast_message(20, 0.7), late_forecast, create_forecast_message(26)
    )
    assert summarize_alerts(alerts) == [("raised", 20), ("updated", 23), ("cleared", 26)]
    assert [alert.expires > alert.issued_at for alert in alerts] == [True, False, True]


def test_invalid_and_out_of_order_forecasts_are_skipped():
    valid = create_forecast_message(5, 0.9)
    edits = [
        (b"UTC", b"Mars/Olympus"),
        (b'"q05": [', b'"q05": [1, '),
        (b"2020-03-02", b"9999-12-31"),
        (b"2020-03-01T05", b"0001-01-01T00"),
        (b"{", b"["),
        (valid.value, b"\xff"),
    ]
    invalid = [valid._replace(value=valid.value.replace(*edit)) for edit in edits]
    forecasts = [*invalid, create_forecast_message(6), valid, create_forecast_message(7, 0.9)]
    assert summarize_alerts(AlerterDriver().send_forecasts(*forecasts)) == [("raised", 7)]


PROBABILITIES = st.sampled_from([0.1, 0.4, 0.7, 0.999])


@given(
    st.lists(st.tuples(st.integers(1, 9), PROBABILITIES, PROBABILITIES), max_size=30),
    st.integers(1, 7),
)
def test_episodes_are_well_formed_and_independent_of_batch_size(steps, batch_size):
    forecasts, hour = [], 0
    for gap_hours, today, tomorrow in steps:
        forecasts.append(create_forecast_message(hour := hour + gap_hours, today, tomorrow))
    driver, alerts = AlerterDriver(), AlerterDriver().send_forecasts(*forecasts)
    batches = batched(forecasts, batch_size, strict=False)
    assert [alert for batch in batches for alert in driver.send_forecasts(*batch)] == alerts
    for previous, alert in zip([None, *alerts], alerts, strict=False):
        if previous and previous.is_open:
            assert (alert.episode, alert.sequence) == (previous.episode, previous.sequence + 1)
        else:
            assert (alert.status, alert.sequence) == ("raised", 1)
