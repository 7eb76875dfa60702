"""The publisher's check of magnitudes against units, which applies to every feed."""

import pytest

from helpers.feed_server import HOUR
from smogcast.producers.feeds.base import StationUpdate


@pytest.fixture
def publish_hours(driver, clock):
    """Publish each of `rows` in its own update, an hour apart, and return the events."""
    driver.start()

    def publish(rows):
        for values in rows:
            clock.wait(HOUR)
            update = StationUpdate({clock.time // HOUR * HOUR: values})
            driver.publisher.publish_updates({"roof": update})
        return driver.read_new_events()

    return publish


def test_fahrenheit_is_retracted_and_withheld_until_unit_is_corrected(driver, publish_hours, logs):
    row = {"pm25": 9, "temperature": 60, "dew_point": 30}
    assert all(event["temperature"] == 60 for event in publish_hours([row] * 5))
    events = publish_hours([row] * 3)
    assert [sorted(event["retract"]) for event in events[:5]] == [["dew_point", "temperature"]] * 5
    assert [event.keys() - {"station", "time"} for event in events[5:]] == [{"pm25"}] * 3
    assert [entry["reason"] for entry in logs if entry["event"] == "withheld values"] == [
        "a median temperature of 60 is implausible in °C, but plausible in °F"
    ]
    driver.start()
    assert publish_hours([{"temperature": 15.5}])[0]["temperature"] == 15.5


def test_withheld_values_are_released_when_median_becomes_plausible(publish_hours):
    events = publish_hours([{"pm25": 0.05}] * 7 + [{"pm25": 3}] * 7)
    final_values = {event["time"]: event.get("pm25") for event in events}
    assert [final_values[time] for time in sorted(final_values)] == [0.05] * 7 + [3] * 7


@pytest.mark.parametrize("pm25", [0.03, 4000])
def test_extreme_episode_after_ordinary_history_is_published(publish_hours, pm25):
    events = publish_hours([{"pm25": 10}] * 12 + [{"pm25": pm25}] * 8)
    assert [event["pm25"] for event in events] == [10] * 12 + [pm25] * 8
