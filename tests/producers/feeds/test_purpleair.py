import math

import numpy as np
import pytest

from helpers.commands import invoke_cli
from helpers.feed_server import HOUR, parse_timestamp
from smogcast.domain.stations import Site, StationRegistry
from smogcast.producers.feeds.errors import FeedError, PermanentFeedError
from smogcast.producers.feeds.providers import purpleair
from smogcast.runtime.settings import load_settings

NOON = parse_timestamp("2025-03-10T12:00:00Z")
FEED = {"source": "purpleair", "stations": [7]}


def add_sensor(server, index, rows, **options):
    """`rows` are the values of consecutive 10-minute periods, from 11:00."""
    values = {NOON - HOUR + 600 * position: row for position, row in enumerate(rows)}
    server.add_purpleair_sensor(index, values.get, **options)
    return values


@pytest.mark.parametrize(
    ("pm25_atm", "humidity", "expected"),
    [
        (10, 50, 6.68),
        (40, 80, 25.054),
        (100, 20, 82.626),
        (235, 50, 200.0425),
        (500, 50, 568.966),
        (10, math.nan, 6.68),
        (10, 255, 6.68),
    ],
)
def test_correction_matches_each_segment_of_epa_equation(pm25_atm, humidity, expected):
    corrected = purpleair.correct_pm25(np.array(pm25_atm), np.array(humidity))
    assert corrected == pytest.approx(expected, abs=0.001)


def test_backfill_sends_30_days_of_corrected_means_by_hour_end(driver, server):
    server.add_purpleair_sensor(
        7, lambda time: (90, 110, 20) if time >= NOON - HOUR else (9, 11, 50)
    )
    driver.start(FEED)
    *backfill, newest = driver.poll()
    assert [(event["pm25"], event["backfill"]) for event in backfill] == [(6.68, True)] * 719
    assert newest == {"station": "purpleair-7", "time": "2025-03-10T12:00:00Z", "pm25": 82.626}
    sites = StationRegistry(driver.settings.discovered_stations_path).sites
    assert sites == {"purpleair-7": Site("Porch 7", 37.8, -122.3, "America/Los_Angeles")}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(0, 80, 50)] * 6, []),
        ([(10, 10, 50)] * 4, []),
        ([(10, 10, 50)] * 5, [6.68]),
        ([(8, 12, 50)] * 6, [6.68]),
        ([(10, None, None)] * 6, [6.68]),
        ([(None, None, 50)] * 6, []),
    ],
)
def test_hour_needs_coverage_and_agreeing_channels(driver, server, logs, rows, expected):
    add_sensor(server, 7, rows)
    driver.start(FEED)
    assert [event["pm25"] for event in driver.poll()] == expected
    assert any(entry["event"] == "channels disagree" for entry in logs) == (rows[0][1] == 80)


def test_restart_requests_only_hours_that_were_incomplete(driver, server, clock):
    clock.time = NOON + 300
    values = add_sensor(server, 7, [(10, 10, 50)] * 6)
    driver.start(FEED)
    assert len(driver.poll()) == 1
    assert driver.poll(after_seconds=300) == []
    assert len(server.get_requests("/history")) == 1

    assert driver.poll(after_seconds=HOUR) == []  # The next hour is late.
    values |= dict.fromkeys(range(NOON, NOON + HOUR, 600), (100, 100, 20))
    driver.start(FEED)
    assert [event["pm25"] for event in driver.poll(after_seconds=300)] == [82.626]
    starts = [int(request.query["start_timestamp"]) for request in server.get_requests("/history")]
    assert starts[1:] == [NOON, NOON]


def test_offline_sensor_is_not_requested_by_every_poll(driver, server):
    add_sensor(server, 7, [])
    driver.start(FEED)
    for _ in range(5):
        driver.poll(after_seconds=300)
    assert len(server.get_requests("/history")) == 1


def test_near_selects_outdoor_sensors_within_radius_and_limit(driver, server, monkeypatch):
    rows = [(10, 10, 50)] * 6
    add_sensor(server, 1, rows, coordinates=(37.8, -122.2))
    add_sensor(server, 2, rows, is_indoor=True)
    add_sensor(server, 3, rows, coordinates=(37.88, -122.2))  # In a corner of the bounding box.
    driver.start({"source": "purpleair", "near": [37.8, -122.3]})
    assert [event["station"] for event in driver.poll()] == ["purpleair-1"]
    monkeypatch.setattr(purpleair, "MAX_NEAR_COUNT", 1)
    driver.start({"source": "purpleair", "near": [37.8, -122.3], "radius_km": 20})
    with pytest.raises(PermanentFeedError, match="radius_km=20 selects 2 sensors"):
        driver.poll()


@pytest.mark.parametrize("status", [404, 500])
def test_failing_sensor_does_not_block_others(driver, server, status):
    for index in (7, 8):
        add_sensor(server, index, [(10, 10, 50)] * 6)
    server.failing_paths = {"/7/history": status}
    driver.start({"source": "purpleair", "stations": [7, 8]})
    with pytest.raises(FeedError, match="sensor 7"):
        driver.poll()
    assert [event["station"] for event in driver.read_new_events()] == ["purpleair-8"]
    server.failing_paths = {}
    assert [event["station"] for event in driver.poll()] == ["purpleair-7"]


@pytest.mark.parametrize(
    ("key", "faults", "message"),
    [
        (None, [], "needs a key in SMOGCAST_PURPLEAIR_KEY"),
        ("wrong-s3cret", [], "403.*Check SMOGCAST_PURPLEAIR_KEY"),
        ("wrong-s3cret", [("/v1/", (402, {}))], "402.*Add points"),
    ],
)
def test_key_error_is_permanent_and_names_remedy(driver, server, key, faults, message):
    server.faults = faults
    driver.start(FEED, purpleair_key=key)
    with pytest.raises(PermanentFeedError, match=message) as raised:
        driver.poll()
    assert "s3cret" not in str(raised.value)
    assert len(server.requests) == bool(key)


def test_init_lists_sensors_without_requesting_history(server):
    add_sensor(server, 7, [])
    assert "purpleair-7  Porch 7  [pm25]" in invoke_cli("init", "37.8,-122.3", "--source=purpleair")
    assert load_settings().feeds[0].stations == ["7"]
    assert not server.get_requests("/history")
