"""The API's alert cache, and alerts as CAP messages and Atom feeds."""

import re
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest

from helpers.alerts import (
    AlerterDriver,
    create_alert_messages,
    create_forecast_message,
    create_raised_alert,
)
from helpers.synthetic_data import get_hour_timestamp
from smogcast.domain.stations import StationRegistry
from smogcast.streaming.records import Record
from smogcast.web.alerts.cache import AlertCache
from smogcast.web.alerts.cap import (
    ATOM_NAMESPACE,
    CAP_NAMESPACE,
    render_atom_feed,
    render_cap_message,
)


def create_records(*alerts):
    messages = enumerate(create_alert_messages(*alerts))
    return [Record(0, offset, 0, message.key, message.value) for offset, message in messages]


def create_episode(stations=None):
    """Return a raised, an updated and a cleared alert."""
    arguments = [(0, 0.01, 0.7), (1, 0.8, 0.7), (5, 0.01, 0.01)]
    forecasts = [create_forecast_message(*values) for values in arguments]
    return AlerterDriver(stations).send_forecasts(*forecasts)


def render_cap_fields(alert):
    root = ElementTree.fromstring(render_cap_message(alert, "air@example.org"))
    prefix = f"{{{CAP_NAMESPACE}}}"
    assert root.tag == f"{prefix}alert"
    return {element.tag.removeprefix(prefix): element.text for element in root.iter()}


def test_alert_cache_lists_open_recent_and_unexpired_alerts(monkeypatch):
    monkeypatch.setattr("smogcast.web.alerts.cache.MAX_RECENT_ALERTS", 2)
    other, (raised, updated, cleared) = create_raised_alert("b", hour=0), create_episode()
    cache = AlertCache()
    assert cache.add_records(create_records(other, raised, updated)) == [other, raised, updated]
    assert cache.list_open() == [updated, other]

    assert cache.add_records([*create_records(cleared), Record(0, 4, 0, None, b"{")]) == [cleared]
    assert cache.list_open() == [other]
    assert cache.list_recent() == [cleared, updated]
    alerts_by_id = [cache.get_alert(alert.id) for alert in (other, raised, cleared)]
    assert alerts_by_id == [other, None, cleared]
    unexpired = [cache.list_unexpired(get_hour_timestamp(hour)) for hour in (6, 50, 60)]
    assert unexpired == [[cleared, other], [cleared], []]


def test_cap_message_in_episode_references_previous_message():
    Path("stations.csv").write_text("station,name,latitude,longitude\na,Roof,40.1,116.6")
    episode = create_episode(StationRegistry(Path("stations.csv")))
    raised, updated, cleared = messages = list(map(render_cap_fields, episode))
    assert [message["msgType"] for message in messages] == ["Alert", "Update", "Cancel"]
    assert raised["sent"] == "2020-03-01T00:00:00-00:00"
    assert raised["onset"] == "2020-03-02T00:00:00-00:00"
    assert (raised["areaDesc"], raised["circle"]) == ("Roof", "40.10000,116.60000 0")
    assert (raised["severity"], raised["certainty"]) == ("Severe", "Likely")
    assert "references" not in raised
    for earlier, later in ((raised, updated), (updated, cleared)):
        assert later["references"] == f"air@example.org,{earlier['identifier']},{earlier['sent']}"
    # The CAP schema prescribes this order.
    assert " ".join(updated) == (
        "alert identifier sender sent status msgType scope references incidents info language "
        "category event urgency severity certainty onset expires headline description "
        "parameter valueName value area areaDesc circle geocode"
    )


def test_cap_message_for_stale_station_is_never_all_clear():
    driver = AlerterDriver()
    driver.send_forecasts(create_forecast_message(0, 0.9))
    messages = map(render_cap_fields, [*driver.fire_timer(7), *driver.fire_timer(800)])
    fields = [(message["severity"], message.get("responseType")) for message in messages]
    assert fields == [("Unknown", None)] * 3


@pytest.mark.parametrize("station", ["<script>", "=1+1", "顺义", "]]>&amp;\"'", "a\uffffb"])
def test_station_name_with_markup_is_escaped_in_cap_and_atom(station):
    alert, expected = create_raised_alert(station), station.replace("\uffff", "\ufffd")
    message = render_cap_fields(alert)
    assert message["areaDesc"] == message["value"] == expected
    assert re.fullmatch(r"[0-9a-f]+-1", message["identifier"])

    feed = render_atom_feed(
        [alert], "us", "http://h/feed", lambda entry: f"http://h/{entry.id}", datetime.now(UTC)
    )
    (entry,) = ElementTree.fromstring(feed).iter(f"{{{ATOM_NAMESPACE}}}entry")
    assert entry.find(f"{{{ATOM_NAMESPACE}}}title").text.startswith(f"{expected}: 90% chance")
    assert entry.find(f"{{{ATOM_NAMESPACE}}}link").get("href") == f"http://h/{alert.id}"
