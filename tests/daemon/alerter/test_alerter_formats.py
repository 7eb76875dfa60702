"""The formats that the alerter reads, publishes and stores."""

import json
from pathlib import Path

import pytest

from helpers.alerts import AlerterDriver, create_forecast_message
from helpers.fake_bus import SINGLE_PARTITION_BUS
from smogcast.daemon.alerter.state import AlerterPartitionState
from smogcast.domain.alerts import Alert
from smogcast.domain.errors import CorruptStateError
from smogcast.streaming.records import Record

SCHEMA_PATH = Path(__file__).parents[3] / "docs" / "schemas" / "Alert.json"
STORED_STATE = b'[1,1583020800,1583020800,"UTC",{"smog":1583020800}]'


def test_alert_schema_matches_published_file():
    assert json.loads(SCHEMA_PATH.read_text()) == Alert.model_json_schema()


def test_alert_message_is_labelled_with_status():
    driver, forecast = AlerterDriver(), create_forecast_message(0, 0.9)
    records = [Record(0, 0, forecast.timestamp, forecast.key, forecast.value)]
    (message,) = driver.alerter.process_batch(
        records, driver.states, SINGLE_PARTITION_BUS, publish=True
    )
    assert message.label == "raised"


def test_station_state_serializes_to_format_version_1():
    driver = AlerterDriver()
    driver.send_forecasts(create_forecast_message(0, 0.9))
    for state in (driver.states[0], AlerterPartitionState({"a": STORED_STATE})):
        assert state.take_patches(snapshot=True) == [("a", None, STORED_STATE)]


@pytest.mark.parametrize("stored", [b"\xff", b"[1]", b"{}", STORED_STATE.replace(b"[1,", b"[2,")])
def test_station_state_with_invalid_bytes_raises_corrupt_state_error(stored):
    with pytest.raises(CorruptStateError, match="state for station 'a'"):
        AlerterPartitionState({"a": stored})
