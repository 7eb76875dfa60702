import json

import pytest

from smogcast.domain.errors import SmogcastError
from smogcast.domain.rejections import MalformedMessageError
from smogcast.producers.feeds.averaging import average_series
from smogcast.producers.feeds.payload_parser import PayloadParser
from smogcast.runtime.settings.feeds import Sampling

NOW = 1_741_608_000  # 2025-03-10T12:00Z


def parse_payload(message, key="", **config):
    parser = PayloadParser(Sampling(station="roof", **config))
    return parser.parse_payload(json.dumps(message).encode(), NOW, is_live=True, key=key)


@pytest.mark.parametrize(
    ("timestamp", "expected_age"),
    [
        ("2025-03-10T12:58:00+01:00", 120),
        (NOW - 60, 60),
        (1000 * (NOW - 60), 60),
        ("2025-03-10T09:00:00", 0),  # No offset.
        ("1970-01-01T00:05:00Z", 0),  # A clock that was never set.
        (86_400, 0),  # An uptime.
        (None, 0),
    ],
)
def test_parser_uses_timestamp_only_if_unambiguous(timestamp, expected_age):
    assert parse_payload({"timestamp": timestamp, "pm25": 4}).time == NOW - expected_age


@pytest.mark.parametrize(
    ("message", "options", "values"),
    [
        (12.5, {"key": "pm2_5"}, {"pm25": 12.5}),
        ({"PM2.5": "7", "rssi": -60, "rain": True}, {}, {"pm25": 7}),
        ({"a": {"pm25": 1}, "b": {"pm25": 2}}, {"fields": {"b.pm25": "pm25"}}, {"pm25": 2}),
        ({"pm25": 1, "pm02Compensated": 3}, {"fields": {"pm02Compensated": "pm25"}}, {"pm25": 3}),
        ({"pressure": 101_300}, {"units": {"pressure": "Pa"}}, {"pressure": 1013}),
    ],
)
def test_parser_matches_values_by_key(message, options, values):
    assert parse_payload(message, **options).values == pytest.approx(values)


def test_parser_error_names_unknown_key_or_unit():
    with pytest.raises(MalformedMessageError, match=r"found 'dust\.fine'.*`fields`"):
        parse_payload({"dust": {"fine": 3}})
    with pytest.raises(SmogcastError, match="'furlongs' is not a unit of rain"):
        parse_payload({"rain": 1}, units={"rain": "furlongs"})


def test_average_series_uses_each_variables_sampling_interval():
    fast, slow = range(NOW + 1, NOW + 3600, 10), range(NOW + 7, NOW + 3600, 300)
    series = {"pm25": dict.fromkeys(slow, 9.0), "temperature": dict.fromkeys(fast, 4.0)}
    series["wind_speed"] = dict.fromkeys(fast, 2.0)
    series["wind_direction"] = {time: (330.0, 90.0)[index % 2] for index, time in enumerate(fast)}
    expected = {"pm25": 9, "temperature": 4, "wind_speed": 1, "wind_direction": 30}
    assert average_series(series) == {NOW + 3600: pytest.approx(expected)}


def test_average_series_ignores_daily_samples():
    daily = dict.fromkeys(range(NOW, NOW + 10 * 86_400, 86_400), 9.0)
    assert average_series({"pm25": daily}) == {}
    assert len(average_series({"pm25": daily}, step=3600)) == 10


def create_airgradient_message(first, second):
    channels = {"1": {"pm02": first, "atmp": 31}, "2": {"pm02": second, "atmp": 33}}
    return {"channels": channels, "pm02": (first + second) / 2, "atmp": 32, "rhum": 100}


@pytest.mark.parametrize(
    ("extra_keys", "fields", "expected_pm25", "expected_temperature"),
    [
        ({}, {}, 25, 32),
        ({"pm02Compensated": 14, "atmpCompensated": 29}, {}, 14, 29),
        ({"pm02Compensated": 14}, {"pm02": "pm25"}, 25, 32),
        ({}, {"channels.2.pm02": "pm25"}, 30, 32),
    ],
)
def test_airgradient_uses_compensated_mean_of_channels(
    extra_keys, fields, expected_pm25, expected_temperature
):
    values = parse_payload(create_airgradient_message(20, 30) | extra_keys, fields=fields).values
    expected = dict.fromkeys(("temperature", "dew_point"), expected_temperature)
    assert values == pytest.approx({"pm25": expected_pm25} | expected)


def test_disagreeing_channels_drop_only_that_value_and_warn_once(logs):
    parser = PayloadParser(Sampling(station="roof"))
    payload = json.dumps(create_airgradient_message(0, 80) | {"pm02Compensated": 30}).encode()
    for _ in range(2):
        sample = parser.parse_payload(payload, NOW, is_live=True)
        assert sample.values.keys() == {"temperature", "dew_point"}
    assert [entry["reason"] for entry in logs] == ["the pm25 channels disagree: 0 and 80"]


def test_purpleair_channels_are_averaged_or_rejected():
    assert parse_payload({"pm2_5_atm": 10, "pm2_5_atm_b": 12}).values == {"pm25": 11}
    with pytest.raises(MalformedMessageError, match="channels disagree"):
        parse_payload({"pm2_5_atm": 0, "pm2_5_atm_b": 80})


@pytest.mark.parametrize("device_key", ["ESP32", "cpu", "switch:0"])
def test_device_temperature_is_ignored_unless_mapped(device_key):
    message = {device_key: {"Temperature": 53}, "PMS5003": {"PM2.5": 8}}
    assert parse_payload(message).values == {"pm25": 8}
    assert parse_payload(message | {"BME280": {"Temperature": 9}}).values["temperature"] == 9
    fields = {f"{device_key}.Temperature": "temperature"}
    assert parse_payload(message, fields=fields).values["temperature"] == 53


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("pm_2_5", "pm25"),
        ("particulate_matter__2_5__m_concentration", "pm25"),
        ("particulate_matter_25m_concentration", "pm25"),
        ("particulate_matter__10_0_m_concentration", "pm10"),
        ("sds011_pm10", "pm10"),
        ("outdoor_pm2_5", "pm25"),
        ("bme280_temperature", "temperature"),
        ("particulate_matter__1_0__m_concentration", None),
        ("particulate_matter_10m_concentration", None),  # PM1.0, once ESPHome drops the dot.
        ("pm_2_5_aqi", None),
        ("esp32_temperature", None),
        ("internal_temperature", None),
    ],
)
def test_esphome_sensor_name_selects_variable(key, expected):
    assert parse_payload({key: 12, "o3": 1}).values.keys() - {"o3"} == {expected} - {None}


def test_value_in_wrong_unit_is_logged_with_plausible_unit(logs):
    message = {"pm25": 5, "pressure": 101_300, "temperature": 75, "humidity": 10}
    assert parse_payload(message).values == {"pm25": 5}
    pressure, temperature = (entry["reason"] for entry in logs)
    assert "plausible in Pa; set `units`" in pressure
    assert "plausible in °F; set `units`" in temperature
