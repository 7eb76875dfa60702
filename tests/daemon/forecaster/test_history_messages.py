"""The forecaster reports or forwards each history message that the archiver skips."""

import orjson

from helpers.fake_bus import SINGLE_PARTITION_BUS
from helpers.forecaster_driver import ForecasterDriver, WindowMeanModel
from helpers.synthetic_data import format_hour
from smogcast.application.rejections import select_resendable_messages
from smogcast.domain.stations import Site, StationRegistry
from smogcast.streaming.records import Message
from smogcast.streaming.topics import READINGS


def create_history(station, **values):
    history = {"type": "history", "station": station, "start": format_hour(0)}
    return orjson.dumps(history | {"values": values or {"pm25": [1.5, None]}})


def create_driver(**options):
    return ForecasterDriver(WindowMeanModel(), SINGLE_PARTITION_BUS, **options)


def test_invalid_history_is_rejected():
    driver = create_driver()
    driver.send(create_history("a"), create_history("a", pm25=[3] * 169))
    assert [(item.offset, item.cause) for item in driver.rejections] == [(1, "malformed")]
    assert driver.state_entries == {}


def test_unlisted_history_is_forwarded_after_rename_or_else_resendable():
    driver = create_driver(allowed_stations=StationRegistry.from_sites({"b": Site()}))
    driver.send({"type": "station", "action": "rename", "station": "a", "to": "b"})
    driver.send(*map(create_history, "abc"))
    (forwarded,) = driver.list_outputs(READINGS)[1:]
    assert orjson.loads(forwarded.value) == orjson.loads(create_history("b")) | {"forward_count": 1}
    (rejection,) = driver.rejections
    assert rejection.cause == "unlisted_station"
    resendable = select_resendable_messages([rejection.message.encode()])
    assert resendable == [Message(READINGS, b"c", create_history("c"))]
