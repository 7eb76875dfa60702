from pathlib import Path

import pytest

from helpers.feed_server import API_KEY, DAY, HOUR, format_timestamp, parse_timestamp
from smogcast.domain.stations import Site, StationRegistry
from smogcast.producers.feeds.errors import FeedError, PermanentFeedError

NOON = parse_timestamp("2025-03-10T12:00:00Z")
FEED = {"source": "openaq", "stations": [7]}
SAMPLES_DIRECTORY = Path(__file__).parents[4] / "shared/data/formats"


def create_hourly_values(count, value=10.0, end=NOON):
    return {end - age * HOUR: value for age in range(count)}


@pytest.fixture
def pm25(server):
    server.add_location(7, [("pm25", "µg/m³", hours := create_hourly_values(40))])
    return hours


def test_backfill_sends_30_days_with_only_newest_hour_live(driver, server):
    sensors = [
        ("pm25", "µg/m³", create_hourly_values(900)),
        ("no2", "ppm", create_hourly_values(900, 0.02)),
    ]
    sensors += [
        ("temperature", "f", create_hourly_values(900, 68)),
        ("relativehumidity", "%", create_hourly_values(900, 50)),
    ]
    server.add_location(7, [*sensors, ("um003", "particles/cm³", create_hourly_values(900))])
    server.page_limit = 240
    driver.start(FEED)
    *backfill, newest = driver.poll()

    assert [event["time"] for event in backfill] == [
        format_timestamp(NOON - age * HOUR) for age in range(719, 0, -1)
    ]
    assert all(event["backfill"] for event in backfill)
    assert newest == {
        "station": "openaq-7",
        "time": "2025-03-10T12:00:00Z",
        "pm25": 10,
        "no2": pytest.approx(37.63, abs=0.01),
        "temperature": 20,
        "dew_point": pytest.approx(9.3, abs=0.1),
    }
    assert [request.query["page"] for request in server.get_requests("/700/")] == [
        "1",
        "2",
        "3",
        "4",
    ]
    sites = StationRegistry(driver.settings.discovered_stations_path).sites
    assert sites == {"openaq-7": Site("Site 7", 52.52, 13.41, "Europe/Berlin")}


def test_restart_sends_only_late_revised_retracted_and_new_values(driver, server, pm25):
    del pm25[NOON - 5 * HOUR]
    driver.start(FEED)
    driver.poll()
    pm25 |= {NOON - 5 * HOUR: 5, NOON - 4 * HOUR: 11, NOON - 3 * HOUR: -999, NOON + HOUR: 12}
    pm25[NOON - 2 * HOUR] = {"value": 0.0, "flagged": True}
    driver.start(FEED)

    backfill = {"station": "openaq-7", "backfill": True}
    assert driver.poll(after_seconds=HOUR) == [
        backfill | {"time": "2025-03-10T07:00:00Z", "pm25": 5},
        backfill | {"time": "2025-03-10T08:00:00Z", "pm25": 11},
        backfill | {"time": "2025-03-10T09:00:00Z", "retract": ["pm25"]},
        backfill | {"time": "2025-03-10T10:00:00Z", "retract": ["pm25"]},
        {"station": "openaq-7", "time": "2025-03-10T13:00:00Z", "pm25": 12},
    ]
    assert server.get_requests("/hours")[-1].query["datetime_from"] == "2025-03-07T13:20:00Z"
    assert driver.poll(after_seconds=900) == []


def test_daily_full_sync_finds_value_that_is_weeks_late(driver, pm25):
    driver.start(FEED)
    driver.poll()
    pm25[NOON - 20 * DAY] = 33
    assert [event["pm25"] for event in driver.poll(after_seconds=DAY)] == [33]


def test_pm25_is_live_when_other_variables_are_newer(driver, server):
    pm25 = create_hourly_values(30, end=NOON - HOUR) | {NOON: {"value": 90, "percent": 50}}
    server.add_location(7, [("pm25", "µg/m³", pm25), ("o3", "µg/m³", create_hourly_values(30))])
    driver.start(FEED)
    live = [
        (event["time"], event.get("pm25")) for event in driver.poll() if "backfill" not in event
    ]
    assert live == [("2025-03-10T11:00:00Z", 10), ("2025-03-10T12:00:00Z", None)]
    pm25[NOON] = 45
    assert driver.poll() == [{"station": "openaq-7", "time": "2025-03-10T12:00:00Z", "pm25": 45}]


@pytest.mark.parametrize(
    "fault", [(500, {}), (503, {}), (408, {}), "empty", "truncated", "disconnect"]
)
def test_failed_request_is_retried_with_exponential_backoff(driver, server, pm25, fault):
    server.faults = [("/hours", fault)] * 3
    driver.start(FEED)
    assert len(driver.poll()) == 40
    times = [request.time for request in server.get_requests("/hours")]
    assert [time - times[0] for time in times] == [0, 2, 6, 14]


@pytest.mark.parametrize(
    ("headers", "expected_delay"),
    [
        ({"x-ratelimit-reset": "37"}, 37),
        ({"x-ratelimit-reset": "-4"}, 60),
        ({"Retry-After": "200"}, 200),
        ({"Retry-After": "Mon, 10 Mar 2025 12:25:00 GMT"}, 300),
    ],
)
def test_status_429_delays_retry_as_requested(driver, server, pm25, headers, expected_delay):
    server.faults = [("/hours", (429, headers))]
    driver.start(FEED)
    assert len(driver.poll()) == 40
    throttled, accepted = server.get_requests("/hours")
    assert expected_delay <= accepted.time - throttled.time <= expected_delay + 2


def test_exhausted_rate_limit_delays_next_request(driver, server, pm25):
    server.openaq_headers = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "25"}
    driver.start(FEED)
    driver.poll()
    assert server.requests[1].time - server.requests[0].time >= 25


def test_feeds_share_one_rate_limit(driver, server):
    for number in range(1, 41):
        server.add_location(number, [("pm25", "µg/m³", create_hourly_values(1))])
    driver.start(
        *(
            {"source": "openaq", "stations": [*range(first_id, first_id + 20)]}
            for first_id in (1, 21)
        )
    )
    assert len(driver.poll()) == 40
    times = [request.time for request in server.requests]
    assert min(later - time for time, later in zip(times, times[60:], strict=False)) >= 60


def test_empty_result_retracts_nothing(driver, pm25):
    driver.start(FEED)
    assert driver.poll()
    pm25.clear()
    assert driver.poll(after_seconds=900) == []


def test_failing_sensor_is_skipped_and_backfilled_after_recovery(driver, server):
    server.add_location(
        7,
        [("pm25", "µg/m³", create_hourly_values(100)), ("o3", "µg/m³", create_hourly_values(100))],
    )
    server.failing_paths = {"/701/": 500}
    driver.start(FEED)
    with pytest.raises(FeedError, match="sensor 701: OpenAQ returned HTTP 500"):
        driver.poll()
    assert sum("pm25" in event for event in driver.read_new_events()) == 100
    server.failing_paths = {}
    assert sum("o3" in event for event in driver.poll()) == 100


def test_near_selects_only_active_locations(driver, server, pm25):
    server.add_location(8, [("pm25", "µg/m³", create_hourly_values(5))], last_time=NOON - 400 * DAY)
    server.add_location(9, [("pm25", "µg/m³", create_hourly_values(5))], coordinates=(53.5, 13.41))
    server.page_limit = 1
    driver.start({"source": "openaq", "near": [52.5, 13.4], "rename": {"7": "Mitte"}})
    assert {event["station"] for event in driver.poll()} == {"Mitte"}


def test_missing_forecast_reason_is_logged_once(driver, server, pm25, logs):
    server.add_location(1, [("pm25", "µg/m³", create_hourly_values(23))])
    server.add_location(2, [("o3", "µg/m³", create_hourly_values(50))])
    server.add_location(3, [("pm25", "µg/m³", create_hourly_values(50, end=NOON - 2 * DAY))])
    driver.start({"source": "openaq", "stations": [1, 2, 3, 4, 7]})
    driver.poll()
    driver.poll()
    warnings = [
        (entry["station"], entry.get("reason")) for entry in logs if entry["log_level"] == "warning"
    ]
    requirement = "a forecast needs PM2.5 for 24 of the last 72 hours"
    assert warnings == [
        ("4", None),
        ("openaq-1", f"{requirement}, and it has 23 up to 2025-03-10T12:00:00Z"),
        ("openaq-2", "the provider has reported no valid hour of PM2.5"),
        ("openaq-3", "the newest complete hour of PM2.5 ended at 2025-03-08T12:00:00Z"),
    ]


def test_invalid_key_is_not_retried_or_logged(driver, server, pm25, logs):
    driver.start(FEED, openaq_key="wrong-s3cret")
    with pytest.raises(PermanentFeedError, match=r"401.*SMOGCAST_OPENAQ_KEY") as raised:
        driver.poll()
    assert len(server.requests) == 1
    assert "s3cret" not in f"{raised.value} {logs} {driver.context.settings}"


def test_redirect_is_not_followed_with_key(driver, server, pm25):
    server.faults = [("/v3/", (302, {"Location": f"{server.url}/elsewhere"}))]
    driver.start(FEED, openaq_key=API_KEY)
    with pytest.raises(PermanentFeedError, match="302"):
        driver.poll()
    assert not server.get_requests("elsewhere")


@pytest.mark.skipif(not SAMPLES_DIRECTORY.exists(), reason="needs recorded OpenAQ responses")
def test_recorded_responses_are_parsed(driver, server, clock):
    clock.time = parse_timestamp("2023-03-01T08:00:00Z")
    file_names = {"locations": "locations", "sensors": "measurements"}
    files = {
        kind: SAMPLES_DIRECTORY / f"openaq_v3_{name}.json" for kind, name in file_names.items()
    }
    server.get_response = lambda path, query, _: (
        200,
        files[path.split("/")[2]].read_bytes() if query["page"] == "1" else {"results": []},
        {},
    )
    driver.start({"source": "openaq", "stations": [3]})
    values = {
        event["time"]: event["pm25"] for event in driver.poll() if event["station"] == "openaq-3"
    }
    assert values["2023-03-01T06:00:00Z"] == 1
    assert values["2023-03-01T07:00:00Z"] == 1.01
    sites = StationRegistry(driver.settings.discovered_stations_path).sites["openaq-3"]
    assert sites == Site("testing site 3", 42.315, -71.104, "America/New_York")


def get_values_by_age(events, name):
    return {(NOON - parse_timestamp(e["time"])) // HOUR: e[name] for e in events if name in e}


@pytest.mark.parametrize(
    ("timezone", "is_monitor", "co", "expected"),
    [
        ("Asia/Kolkata", True, 1.2, {"co": 1200, "no2": 40, "so2": 10}),
        ("Asia/Kolkata", True, 1000, {"co": 1145.6, "no2": 75.3, "so2": 26.2}),  # True labels.
        ("Asia/Kolkata", True, None, {"no2": 40, "so2": 10}),
        ("Asia/Kolkata", False, None, {"no2": 75.3, "so2": 26.2}),
        ("America/Denver", True, None, {"no2": 75.3, "so2": 26.2}),
        ("America/Denver", True, 1.2, {"no2": 75.3, "so2": 26.2}),  # CO is withheld.
    ],
)
def test_ppb_label_is_corrected_only_for_indian_monitors(
    driver, server, timezone, is_monitor, co, expected
):
    levels = {"no2": 40, "so2": 10} | ({"co": co} if co else {})
    sensors = [(name, "ppb", create_hourly_values(30, level)) for name, level in levels.items()]
    server.add_location(7, sensors, timezone=timezone)
    server.locations[7]["isMonitor"] = is_monitor
    driver.start(FEED)
    newest = driver.poll()[-1]
    assert {name: newest[name] for name in levels if name in newest} == pytest.approx(
        expected, abs=0.1
    )


@pytest.mark.parametrize(
    ("timezone", "expected_ages"), [("Asia/Kolkata", {2}), ("Asia/Shanghai", {0, 1, 2})]
)
def test_cpcb_fault_code_invalidates_its_hour(driver, server, timezone, expected_ages):
    hours = {NOON: 985, NOON - HOUR: {"value": 300, "max": 985}, NOON - 2 * HOUR: 990}
    server.add_location(7, [("pm25", "µg/m³", hours)], timezone=timezone)
    driver.start(FEED)
    assert get_values_by_age(driver.poll(), "pm25").keys() == expected_ages


@pytest.mark.parametrize(
    ("flags", "expected_missing_ages"),
    [
        ([(-1000, 1000, "INFO", 1)], set()),
        ([(-6, -5, "WARNING", 2)], set()),
        ([(-6, -5, "ERROR", 4)], set()),  # The mean already excludes the flagged samples.
        ([(-6, -5, "ERROR", 3)], {5}),
        ([(-5, -5, "ERROR", 3)], {5}),
        ([(-6.5, -5.5, "ERROR", 3, [700])], {5, 6}),
        ([(-1000, 1000, "INFO", 1), (-6, -5, "ERROR", 3, [701])], set()),
    ],
)
def test_only_error_flag_within_hour_invalidates_it(
    driver, server, pm25, flags, expected_missing_ages
):
    for start, end, *details in flags:
        server.add_flag(NOON + start * HOUR, NOON + end * HOUR, *details)
    driver.start(FEED)
    assert set(range(40)) - get_values_by_age(driver.poll(), "pm25").keys() == expected_missing_ages


def test_unpaginated_flags_are_requested_at_most_twice(driver, server):
    server.add_location(7, [("pm25", "µg/m³", create_hourly_values(1))])
    server.page_limit = 2
    for _ in range(3):
        server.add_flag(NOON - DAY, NOON, "INFO", 1)
    driver.start(FEED)
    assert len(driver.poll()) == 1
    assert len(server.get_requests("/flags")) == 2


@pytest.mark.parametrize("status", [422, 500])
def test_flagged_hours_are_unchanged_while_flags_are_unavailable(driver, server, pm25, status):
    server.add_flag(NOON - DAY, NOON + DAY, "INFO", 1)
    driver.start(FEED)
    assert len(driver.poll()) == 40
    pm25[NOON + HOUR], server.failing_paths = 12, {"/flags": status}
    with pytest.raises(FeedError, match="flags of 7"):
        driver.poll(after_seconds=HOUR)
    assert driver.read_new_events() == []
    server.failing_paths = {}
    assert [event["pm25"] for event in driver.poll()] == [12]


@pytest.mark.parametrize(
    ("mean", "step_hours", "expected_count"),
    [
        ({"coverage": 2400}, 1, 0),  # A running 24-hour mean.
        ({"coverage": 800}, 1, 0),
        ({}, 24, 0),  # Daily means that are declared as hourly.
        ({"coverage": 400, "percent": 400, "count": 4}, 1, 10),  # Four samples declared as hourly.
    ],
)
def test_multi_hour_means_are_skipped(driver, server, logs, mean, step_hours, expected_count):
    hours = {NOON - index * step_hours * HOUR: {"value": 20} | mean for index in range(10)}
    server.add_location(7, [("pm25", "µg/m³", hours)])
    driver.start(FEED)
    assert len(driver.poll() + driver.poll()) == expected_count
    assert sum(entry["event"] == "skipped sensor" for entry in logs) == (expected_count == 0)
