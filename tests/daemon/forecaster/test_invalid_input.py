"""Invalid, misdated and excess messages neither repeat nor suppress a station's forecasts."""

import base64
import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.forecaster_driver import (
    NAN_TRIGGER_VALUE,
    RECORD_TIMESTAMP_MS,
    ForecasterDriver,
    WindowMeanModel,
    create_hourly_readings,
    create_reading,
    create_weather_event,
)
from helpers.synthetic_data import format_hour, get_hour_timestamp
from smogcast.application.factories import connect_bus
from smogcast.daemon.forecaster.partition_state import PartitionState
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.domain.events import MAX_MESSAGE_BYTES
from smogcast.domain.stations import StationRegistry
from smogcast.runtime.settings import Settings
from smogcast.streaming.records import Record
from smogcast.streaming.topics import FORECASTS, READINGS, REJECTED

YEAR_HOURS = 8760


@pytest.fixture(scope="module")
def create_driver(redis_url):
    with closing(connect_bus(Settings(redis=redis_url, kafka=None))) as bus:
        yield lambda **options: ForecasterDriver(WindowMeanModel(), bus, **options)


def format_hour_range(start_hour, end_hour):
    return [format_hour(hour) for hour in range(start_hour, end_hour)]


def list_rejected_times(driver):
    return [json.loads(rejection.message)["time"] for rejection in driver.rejections]


def encode_reading(**overrides):
    return json.dumps(create_reading(30, pm25=5) | overrides).encode()


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=6,
)
INVALID_NUMBERS = (
    st.text(max_size=4) | st.booleans() | st.sampled_from([[], {}, float("nan"), 10**400])
)
INVALID_IDS = st.sampled_from(["", "a\n", "\0", "\ud800", "a" * 129, 7, None])
INVALID_MESSAGES = st.one_of(
    st.binary(max_size=40),
    JSON_VALUES.map(lambda value: json.dumps(value).encode()),
    st.integers(0, len(encode_reading()) - 1).map(lambda length: encode_reading()[:length]),
    st.builds(encode_reading, pm25=INVALID_NUMBERS),
    st.builds(encode_reading, time=JSON_VALUES | st.datetimes().map(lambda time: time.isoformat())),
    st.builds(encode_reading, station=INVALID_IDS),
    st.builds(lambda name, value: encode_reading(**{f"x{name}": value}), st.text(), JSON_VALUES),
    st.integers(300, 30_000).map(lambda depth: b'{"pm25":' + b"[" * depth + b"]" * depth + b"}"),
    st.sampled_from([b" ", b"\0", b"\xff"]).map(lambda byte: encode_reading() + byte * 900_000),
)


@given(insertions=st.lists(st.tuples(st.integers(0, 26), INVALID_MESSAGES), max_size=5))
def test_invalid_messages_are_rejected_with_payload_and_change_no_state(create_driver, insertions):
    baseline, driver, events = create_driver(), create_driver(), create_hourly_readings(0, 26)
    expected_forecasts = baseline.send(*events)
    for index, message in insertions:
        events.insert(index, message)
    assert driver.send(*events) == expected_forecasts
    assert driver.state_entries == baseline.state_entries
    offsets = [offset for offset, event in enumerate(events) if isinstance(event, bytes)]
    assert [rejection.offset for rejection in driver.rejections] == offsets
    for rejection in driver.rejections:
        payload = base64.b64decode(rejection.message_base64 or "") or rejection.message.encode()
        assert payload == events[rejection.offset][: 2 * MAX_MESSAGE_BYTES]
        assert 0 < len(rejection.reason) < 1000
    assert all(len(message.value) < 1_000_000 for message in driver.outputs), "too large for Kafka"


def test_message_one_byte_over_size_limit_is_rejected(create_driver):
    driver = create_driver()
    driver.send(*(encode_reading().ljust(MAX_MESSAGE_BYTES + excess) for excess in (0, 1)))
    (rejection,) = driver.rejections
    assert (rejection.offset, rejection.cause) == (1, "too_large")
    assert "65,536 bytes" in rejection.reason


@pytest.mark.parametrize("timestamp_ms", [-1, 0, 2**63 - 1])
def test_implausible_record_timestamp_is_replaced_by_origin(create_driver, timestamp_ms):
    (forecast,) = create_driver().send(*create_hourly_readings(0, 24), timestamp_ms=timestamp_ms)
    assert forecast["issued_at"] == format_hour(23)


@given(
    index=st.integers(0, 39),
    hour=st.integers(YEAR_HOURS, 10 * YEAR_HOURS) | st.integers(-40 * YEAR_HOURS, -YEAR_HOURS),
    hour_fraction=st.sampled_from([0, 0.5]),
    copy_count=st.integers(1, 2),
)
def test_one_misdated_hour_changes_no_forecast(
    create_driver, index, hour, hour_fraction, copy_count
):
    events = create_hourly_readings(0, 40)
    expected = create_driver().send(*events)
    events[index:index] = [create_reading(hour + hour_fraction, pm25=999)] * copy_count
    assert create_driver().send(*events) == expected


@given(
    index=st.integers(24, 37),
    first_hour=st.integers(130, 719) | st.integers(720, 10 * YEAR_HOURS),
    steps=st.lists(st.sampled_from([1, 1, 1, 5, 100, 2000]), min_size=1, max_size=20),
    is_split=st.booleans(),
)
def test_run_of_misdated_readings_is_rolled_back(create_driver, index, first_hour, steps, is_split):
    driver, baseline, events = create_driver(), create_driver(), create_hourly_readings(0, 40)
    expected = baseline.send(*events)
    misdated_hours = [first_hour + sum(steps[:count]) for count in range(len(steps) + 1)]
    events[index:index] = [create_reading(hour, pm25=999) for hour in misdated_hours]
    batches = [[event] for event in events] if is_split else [events]
    assert [forecast for batch in batches for forecast in driver.send(*batch)] == expected
    misdated_times = [format_hour(hour) for hour in misdated_hours]
    assert set(misdated_times[:2]) <= set(list_rejected_times(driver)) <= set(misdated_times)
    assert driver.state_entries == baseline.state_entries


def test_station_with_misdated_first_readings_restarts_window(create_driver):
    driver, misdated = create_driver(), create_hourly_readings(YEAR_HOURS, YEAR_HOURS + 2)
    origins = driver.send_and_list_origins(*misdated, *create_hourly_readings(0, 25))
    assert origins == format_hour_range(23, 25)
    assert list_rejected_times(driver) == format_hour_range(YEAR_HOURS, YEAR_HOURS + 2)


def test_misdated_run_within_backfill_is_rolled_back(create_driver):
    history = create_hourly_readings(0, 60, backfill=True)
    history[30:30] = create_hourly_readings(YEAR_HOURS, YEAR_HOURS + 2, backfill=True)
    (forecast,) = create_driver().send(*history, *create_hourly_readings(60, 61))
    assert forecast["inputs"]["coverage"] == round(61 / 720, 3)


def test_jump_that_matches_record_timestamp_is_not_rolled_back(create_driver):
    driver = create_driver()

    def send(*events):
        return driver.send_and_list_origins(*events, timestamp_ms=get_hour_timestamp(1524) * 1000)

    send(*create_hourly_readings(0, 30), *create_hourly_readings(1500, 1503))
    origins = send(create_reading(30, pm25=5), *create_hourly_readings(1503, 1524))
    assert origins == [format_hour(1523)]
    origins = send(*create_hourly_readings(30, 60), *create_hourly_readings(1524, 1525))
    assert origins == [format_hour(1524)]
    assert driver.rejections == []


@pytest.mark.parametrize(
    ("backfill", "timestamp_ms"),
    [(True, RECORD_TIMESTAMP_MS), (False, get_hour_timestamp(202) * 1000)],
)
def test_gap_filled_after_jump_forecasts_only_newest_hours(create_driver, backfill, timestamp_ms):
    driver = create_driver()
    driver.send(
        *create_hourly_readings(0, 30), *create_hourly_readings(200, 202), timestamp_ms=timestamp_ms
    )
    deferred, forecast = driver.send(
        *create_hourly_readings(30, 200, backfill=backfill),
        *create_hourly_readings(202, 203),
        timestamp_ms=timestamp_ms,
    )
    assert [deferred["origin"], forecast["origin"]] == [format_hour(201), format_hour(202)]
    assert (forecast["inputs"]["coverage"], driver.rejections) == (round(203 / 720, 3), [])


def test_resending_all_readings_changes_nothing(create_driver):
    driver = create_driver()
    events = [
        *create_hourly_readings(0, 30),
        *create_hourly_readings(1500, 1530),
        *create_hourly_readings(YEAR_HOURS, YEAR_HOURS + 2),
    ]
    expected_origins = format_hour_range(23, 30) + format_hour_range(1523, 1530)
    assert driver.send_and_list_origins(*events) == expected_origins
    expected_entries = dict(driver.state_entries)
    assert (driver.send(*events), driver.state_entries) == ([], expected_entries)


READING_RUNS = st.builds(
    lambda clock_offset, first_hour, count, fields: [
        create_reading(clock_offset + first_hour + index, **{"pm25": 20 + index} | fields)
        for index in range(count)
    ],
    st.sampled_from([0, 0, 0, 0.5, 150, 900, YEAR_HOURS, -YEAR_HOURS]),
    st.integers(0, 50),
    st.sampled_from([1, 1, 2, 2, 3, 22, 26]),
    st.sampled_from(
        [{}, {}, {}, {"backfill": True}, {"station": "b"}, {"pm25": None, "no2": 3}]
        + [{"pm25": value} for value in (-999, NAN_TRIGGER_VALUE)]
        + [{"pm25": None, "retract": ["pm25"]}]
    ),
)
WEATHER_EVENTS = st.builds(create_weather_event, st.integers(0, 50), st.just(3))


@given(
    reading_runs=st.lists(READING_RUNS, min_size=6, max_size=25),
    mixed_runs=st.lists(READING_RUNS | st.lists(WEATHER_EVENTS, max_size=1)),
    batch_size=st.integers(1, 9),
)
def test_random_log_repeats_no_origin_and_is_independent_of_batch_size(
    create_driver, reading_runs, mixed_runs, batch_size
):
    unsplit, split, rebuilt = create_driver(), create_driver(), create_driver()
    events = [event for run in reading_runs + mixed_runs for event in run]
    forecasts = unsplit.send(*events)
    for start in range(0, len(events), batch_size):
        split.send(*events[start : start + batch_size])
    rebuilt.send(*events, publish=False)
    assert unsplit.state_entries == split.state_entries == rebuilt.state_entries
    for topic in (FORECASTS, REJECTED):
        assert unsplit.list_outputs(topic) == split.list_outputs(topic)
    keys = [(forecast["station"], forecast["origin"]) for forecast in forecasts]
    assert len(keys) == len(set(keys))


@given(batch_size=st.integers(1, 250))
def test_stations_over_limit_are_rejected_and_known_stations_are_served(create_driver, batch_size):
    driver = create_driver(max_station_count=120)
    events = [
        *create_hourly_readings(0, 2),
        *(create_reading(0, station=f"s{number}") for number in range(125)),
        *create_hourly_readings(2, 24),
        create_weather_event(0, 3, station="s124"),
        create_reading(1, station="s0"),
    ]
    batches = [events[start : start + batch_size] for start in range(0, len(events), batch_size)]
    origins = [origin for batch in batches for origin in driver.send_and_list_origins(*batch)]
    assert origins == [format_hour(23)]
    rejected_ids = [json.loads(rejection.message)["station"] for rejection in driver.rejections]
    assert rejected_ids == [f"s{number}" for number in (*range(119, 125), 124)]
    assert {(rejection.cause, rejection.reason) for rejection in driver.rejections} == {
        ("too_many_stations", "too many stations: the partition is at its limit of 120")
    }


def test_default_limit_admits_100_000_stations(bus):
    states = {partition: PartitionState({}) for partition in bus.get_end_offsets(READINGS)}
    template = encode_reading(station="%b")
    keys = (b"station-%d" % number for number in range(100_000))
    records = [
        Record(bus.get_partition(key), 0, RECORD_TIMESTAMP_MS, key, template % key) for key in keys
    ]
    forecaster = Forecaster([WindowMeanModel()], StationRegistry())
    assert forecaster.process_batch(records, states, bus, publish=True) == []
    assert sum(len(state.stations) for state in states.values()) == 100_000
