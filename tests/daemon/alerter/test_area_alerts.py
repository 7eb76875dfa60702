"""Rules on areas, on other pollutants than PM2.5, and on the whole index."""

import copy
import json
import random
from itertools import chain

import pytest
from pydantic import ValidationError

from helpers.areas import (
    AREA,
    AREA_RULE,
    CLEAN,
    POLLUTED,
    SITES,
    AreaDriver,
    create_area_forecast,
    create_hour,
    summarize_alerts,
)
from helpers.synthetic_data import format_hour, get_hour_timestamp
from smogcast.daemon.alerter import forecast_buffer
from smogcast.daemon.alerter.simulation import simulate_alerts
from smogcast.domain.errors import ConfigurationError, CorruptStateError
from smogcast.domain.retraction import Retraction
from smogcast.domain.station_controls import encode_controls
from smogcast.domain.station_events import StationControl
from smogcast.domain.stations import StationRegistry
from smogcast.runtime.settings.alerts import AlertSettings
from smogcast.streaming.records import Message
from smogcast.streaming.state.keys import CONTROLS_ENTRY
from smogcast.streaming.topics import AREA_ALERTER, AREAS, FORECASTER

WAIT_SECONDS = 300
FAULTY = {"state": "faulty", "cause": "stuck"}
OZONE = {"pollutant": "o3"}


def create_episode(station):
    """Return 12 hours, of which hours 2 to 4 are polluted at station `b` only."""
    return [
        create_area_forecast(
            station, hour, POLLUTED if station == "b" and 2 <= hour <= 4 else CLEAN
        )
        for hour in range(12)
    ]


def test_area_rule_publishes_one_episode_for_all_stations():
    driver = AreaDriver()
    (raised,) = driver.send_hours(range(3), POLLUTED)
    assert (raised.station, raised.area.name, raised.area.stations) == (AREA, AREA, list("abc"))
    assert raised.headline.startswith("Lake City: 99% chance of PM2.5 above 35.4 µg/m³")
    assert raised.outlook.peak > POLLUTED  # The worst of three stations exceeds each median.
    assert summarize_alerts(driver.send_hours(range(3, 7))) == [("cleared", 5)]


def test_updated_headline_omits_past_day_and_names_peak_category():
    driver = AreaDriver()
    driver.send_hours([23], POLLUTED)
    (updated,) = driver.send_hours([24], 2 * POLLUTED)[:1]
    assert updated.outlook.start.day == 1
    assert updated.headline.endswith(
        "Mon 2 Mar to Tue 3 Mar; expected peak: Very unhealthy (update)"
    )


def test_area_rule_clears_later_than_station_rule_by_default():
    driver = AreaDriver({"local": {"stations": ["a"]}, "city": {"scope": "area"}})
    driver.send_hours([0], POLLUTED)
    assert summarize_alerts(driver.send_hours(range(1, 30))) == [("cleared", 12), ("cleared", 24)]


def test_area_method_mean_ignores_one_polluted_station():
    forecasts = [*create_hour(0, stations="ab"), create_area_forecast("c", 0, POLLUTED)]
    assert summarize_alerts(AreaDriver().send(*forecasts)) == [("raised", 0)]
    assert AreaDriver(area_method="mean").send(*forecasts) == []


@pytest.mark.parametrize("seed", range(8))
def test_events_do_not_depend_on_arrival_order_batching_or_restarts(seed):
    rng, driver, events = random.Random(seed), AreaDriver(), []
    queues = [create_episode(station) for station in "abc"]
    del queues[0][5:8]
    in_order = sorted(chain(*queues), key=lambda message: json.loads(message.value)["origin"])
    expected = AreaDriver().send(*in_order)
    while queues := [queue for queue in queues if queue]:
        queue, count = rng.choice(queues), rng.randint(1, 9)
        events += driver.send(*queue[:count])
        del queue[:count]
        if rng.random() < 0.5:
            driver.restart()
    assert events == expected
    assert summarize_alerts(events) == [("raised", 2), ("cleared", 7)]
    assert len(driver.stored[AREA_ALERTER]) == 4  # The group, and each station's last forecast.


def test_silent_station_delays_evaluation_until_timeout_and_is_then_not_awaited():
    driver = AreaDriver(bulletin_hour=23)
    driver.send_hours([0])
    assert driver.send_hours(range(1, 9), POLLUTED, stations="ab") == []
    assert driver.advance_clock(WAIT_SECONDS - 1) == []
    assert summarize_alerts(driver.advance_clock(1)) == [("raised", 1)]
    assert summarize_alerts(driver.send_hours(range(9, 13), stations="ab")) == [("cleared", 11)]


def test_late_station_contributes_its_latest_forecast():
    driver = AreaDriver()
    driver.send_hours([0, 1], stations="ab")
    driver.advance_clock(WAIT_SECONDS)
    driver.send(create_area_forecast("c", 0, POLLUTED), *create_hour(2, stations="ab"))
    assert summarize_alerts(driver.advance_clock(WAIT_SECONDS)) == [("raised", 2)]


def test_buffer_releases_origins_beyond_its_limit(monkeypatch):
    monkeypatch.setattr(forecast_buffer, "MAX_PENDING_ORIGINS", 3)
    driver = AreaDriver()
    assert driver.send_hours(range(3), POLLUTED, stations="ab") == []
    assert summarize_alerts(driver.send_hours([3], POLLUTED, stations="ab")) == [("raised", 0)]


@pytest.mark.parametrize("misdated_hour", [24 * 100, 24 * 4000])
def test_misdated_station_does_not_move_area_time(misdated_hour):
    driver = AreaDriver()
    driver.send_hours([0])
    driver.send(create_area_forecast("c", misdated_hour, POLLUTED), *create_hour(1, stations="ab"))
    assert driver.advance_clock(WAIT_SECONDS) == []
    assert summarize_alerts(driver.send_hours([2], POLLUTED, stations="ab")) == [("raised", 2)]


def test_reset_of_only_station_lapses_episode_and_restarts_area_time():
    driver = AreaDriver(sites={"a": SITES["a"]})
    driver.send_hours([24 * 100], POLLUTED, stations="a")
    earlier = create_area_forecast("a", 1, POLLUTED)
    assert driver.send(earlier) == []  # It was issued earlier too, so it is a duplicate.
    reissued = json.loads(earlier.value) | {"issued_at": format_hour(24 * 101)}
    events = driver.send(earlier._replace(value=json.dumps(reissued).encode()))
    assert summarize_alerts(events) == [("lapsed", 1), ("raised", 1)]


def test_timer_outputs_are_not_repeated_after_state_is_lost_in_crash():
    driver = AreaDriver()
    driver.send_hours(range(2), POLLUTED, stations="ab")
    driver.send_hours(range(2, 10), stations="ab")
    stored = copy.deepcopy(driver.stored)
    assert [event.status for event in driver.advance_clock(WAIT_SECONDS)] == [
        "raised",
        "cleared",
        "issued",
    ]
    driver.stored = stored
    driver.restart()
    assert driver.advance_clock(WAIT_SECONDS) == []
    assert summarize_alerts(driver.send_hours([10], POLLUTED, stations="ab")) == [("raised", 10)]


def test_faulty_sensor_neither_raises_nor_clears_area_alert():
    driver = AreaDriver(served=("pm25", "o3"), bulletin_hour=23)

    def send_hour(hour, ozone, **options):
        return driver.send(*create_hour(hour), *create_hour(hour, ozone, **OZONE, **options))

    assert send_hour(0, 200, health=FAULTY) == []
    assert summarize_alerts(send_hour(1, 200)) == [("raised", 1)]
    assert [event for hour in range(2, 8) for event in send_hour(hour, 20, health=FAULTY)] == []
    events = [event for hour in range(8, 11) for event in send_hour(hour, 20)]
    assert summarize_alerts(events) == [("cleared", 10)]


@pytest.mark.parametrize(("polluted_stations", "expected"), [("a", ["lapsed"]), ("ab", [])])
def test_retraction_lapses_area_alert_only_if_no_other_station_supports_it(
    polluted_stations, expected
):
    driver, origin = AreaDriver(), get_hour_timestamp(0)
    driver.send(
        *(create_area_forecast(s, 0, POLLUTED if s in polluted_stations else CLEAN) for s in "abc")
    )
    driver.stored[FORECASTER]["retraction:a"] = Retraction(origin, origin, True).to_bytes()
    assert [alert.status for alert in driver.run_audits()] == expected


@pytest.mark.parametrize("change", ["rule", "area"])
def test_removed_rule_or_area_lapses_episode_with_its_shape(change):
    driver = AreaDriver()
    (raised,) = driver.send_hours([0], POLLUTED)
    if change == "area":
        driver.registry = StationRegistry()
    driver.restart({} if change == "rule" else None)
    (lapsed,) = driver.advance_clock(1)
    assert (lapsed.status, lapsed.episode, lapsed.area) == ("lapsed", raised.episode, raised.area)


def test_area_rule_with_areas_skips_other_areas():
    assert AreaDriver({"city": AREA_RULE | {"areas": ["Other"]}}).send_hours([0], POLLUTED) == []


def test_hourly_area_rule_aligns_older_forecast_to_origin():
    driver = AreaDriver({"city": AREA_RULE | {"averaging": "hourly", "threshold": 50}})
    forecast = json.loads(create_area_forecast("c", 0).value)
    for values in forecast["quantiles"].values():
        values[9] += 100
    driver.send_hours([0, 1], stations="ab")
    driver.advance_clock(WAIT_SECONDS)
    driver.send(Message(AREAS, f"area:{AREA}".encode(), json.dumps(forecast).encode()))
    driver.send_hours([2], stations="ab")
    (alert,) = driver.advance_clock(WAIT_SECONDS)
    times = [int(time.timestamp()) for time in (alert.outlook.start, alert.outlook.end)]
    assert times == [get_hour_timestamp(9), get_hour_timestamp(10)]


def test_default_rule_covers_whole_index_when_several_pollutants_are_served():
    driver = AreaDriver({"default": {}}, served=("pm25", "o3"), sites={})
    assert driver.send(create_area_forecast("a", 0)) == []
    (alert,) = driver.send(create_area_forecast("a", 0, 20, 180, **OZONE))
    outlook = alert.outlook
    assert (alert.area, outlook.pollutant, outlook.statistic) == (None, "o3", "max_8h")
    assert (outlook.min_category, outlook.category) == (
        "Unhealthy for sensitive groups",
        "Unhealthy",
    )
    assert outlook.threshold == pytest.approx(137.4, abs=0.1)  # 0.070 ppm
    assert "The main pollutant is O₃. Its highest 8-hour mean is expected" in alert.description


def test_index_rule_updates_when_another_pollutant_reaches_worse_band():
    driver = AreaDriver(served=("pm25", "o3"))
    alerts = [
        alert
        for hour, ozone in enumerate([20, 150, 250])
        for alert in driver.send(*create_hour(hour, 45), *create_hour(hour, ozone, **OZONE))
    ]
    assert summarize_alerts(alerts) == [("raised", 0), ("updated", 2)]
    assert [alert.outlook.pollutant for alert in alerts] == ["pm25", "o3"]


def test_pollutant_rule_reads_only_its_pollutant():
    rules = {"ozone": {"pollutant": "o3", "threshold": 120, "statistic": "max_1h"}}
    driver = AreaDriver(rules, served=("pm25", "o3"), sites={})
    assert driver.send(create_area_forecast("a", 0, 500)) == []
    (alert,) = driver.send(create_area_forecast("a", 0, 150, **OZONE))
    assert "chance of O₃ above 120 µg/m³" in alert.headline
    assert (alert.outlook.statistic, alert.outlook.category) == ("max_1h", None)
    with pytest.raises(ConfigurationError, match="'o3' is not in pollutants"):
        AreaDriver(rules)


def test_default_rule_on_index_without_sub_indices_alerts_on_sum():
    served = ("pm25", "no2", "o3")
    driver = AreaDriver({"default": {}}, served=served, sites={}, index="canada-aqhi")
    (alert,) = driver.send(*(create_area_forecast("a", 0, 120, pollutant=name) for name in served))
    assert (alert.outlook.min_category, alert.outlook.threshold) == ("High", None)


def test_pm25_station_alert_has_no_new_field():
    (alert,) = AreaDriver({"default": {}}).send(create_area_forecast("a", 0, POLLUTED))
    message = json.loads(alert.model_dump_json())
    assert not {"area", "cancellation"} & message.keys()
    assert not {"pollutant", "statistic", "min_category"} & message["outlook"].keys()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"status": "retired"}, "retired"),
        ({"status": "renamed", "renamed_to": "z"}, "renamed"),
        ({"status": "reset", "reset_at": 2**31}, "reset"),
        ({"maintenance": [(0, 2**31)]}, "maintenance"),
    ],
)
def test_station_control_lapses_its_alerts_and_removes_it_from_area(fields, reason):
    rules = {"direct": {}, "whole": {"pollutant": "index"}, "city": AREA_RULE}
    driver = AreaDriver(rules)
    assert len(driver.send(create_area_forecast("a", 0, POLLUTED))) == 2
    driver.stored[FORECASTER][CONTROLS_ENTRY] = encode_controls({"a": StationControl(**fields)})
    alerts = driver.run_audits()
    assert [(alert.rule, alert.status) for alert in alerts] == [
        ("direct", "lapsed"),
        ("whole", "lapsed"),
    ]
    assert all(reason in alert.description for alert in alerts)
    assert driver.send_hours([0], stations="bc") == []
    alerter = driver.stages[0]
    stale = alerter.handle_timer(driver.now + 7 * 3600, driver.states[alerter])
    assert [message.key for message in stale] == [b"b", b"c"]


@pytest.mark.parametrize(("area", "expected"), [(None, ["c", "z"]), ("Other", ["c"])])
def test_area_has_only_current_station_ids(area, expected):
    driver = AreaDriver(sites=SITES | {"z": SITES["a"]._replace(area=area)})
    controls = {
        "a": StationControl(status="renamed", renamed_to="z"),
        "b": StationControl(status="retired"),
    }
    driver.stored[FORECASTER][CONTROLS_ENTRY] = encode_controls(controls)
    events = driver.send_hours([8], POLLUTED, stations="cz")
    alert, bulletin = (event for event in events if event.subject == AREA)
    assert alert.area.stations == bulletin.stations == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (b"a", create_area_forecast("a", 0).value),
        (b"area:\xff", b"{}"),
        (b"area:x", b'{"command":"other"}'),
        (b"area:x", create_area_forecast("a", 0).value.replace(b'"UTC"', b'"Mars"')),
        (b"area:x", create_area_forecast("a", 0).value.replace(b"[5.0, ", b"[", 1)),
    ],
)
def test_invalid_record_is_skipped(key, value):
    driver = AreaDriver()
    assert driver.send(Message(AREAS, key, value)) == []
    assert not driver.stored[AREA_ALERTER]


@pytest.mark.parametrize(
    "entries", [{"area:x": b"[2]"}, {"x": b"[1]"}, {"area:x\na\npm25\n0": b"1 0 {"}]
)
def test_invalid_state_entry_raises_corrupt_state_error(entries):
    with pytest.raises(CorruptStateError):
        AreaDriver().stages[1].restore_state(entries)


def test_simulate_alerts_runs_both_stages_and_flushes_last_origin():
    forecasts = [*create_hour(0), create_area_forecast("a", 1, POLLUTED)]
    settings = AlertSettings(rules={"station": {}, "city": AREA_RULE})
    alerts = simulate_alerts(
        [m.value for m in forecasts], settings, StationRegistry.from_sites(SITES)
    )
    assert [(alert.station, alert.status) for alert in alerts] == [
        ("a", "raised"),
        (AREA, "raised"),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rules": {"x": {"scope": "area", "stations": ["a"]}}}, "stations requires scope"),
        ({"rules": {"x": {"areas": ["a"]}}}, "areas requires scope"),
        ({"rules": {"x": {"pollutant": "index", "threshold": 5}}}, "excludes threshold"),
        ({"rules": {"x": {"pollutant": "co"}}, "index": "europe-2024"}, "no sub-index for co"),
        ({"receivers": {"x": {"apprise": "json://localhost", "areas": ["a"]}}}, "requires a rule"),
    ],
)
def test_inconsistent_settings_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        AlertSettings(**settings)
