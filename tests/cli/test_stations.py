"""`smogcast stations`, and the commands of its guide, against running stages."""

import json
import re
import shlex
from pathlib import Path
from threading import Event, Thread

import pytest

from helpers.commands import build_cli_environment, invoke_cli, parse_json_lines
from helpers.forecaster_driver import WindowMeanModel, create_hourly_readings, create_reading
from helpers.polling import wait_until
from helpers.synthetic_data import format_hour
from smogcast.application.factories import connect_bus
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.daemon.materialized_views import LatestForecasts
from smogcast.domain.errors import SmogcastError
from smogcast.domain.stations import StationRegistry
from smogcast.streaming.reconnect import run_stage
from smogcast.streaming.records import Message
from smogcast.streaming.topics import READINGS

GUIDE_PATH = Path(__file__).parents[2] / "docs" / "guides" / "stations.md"


def send_events(bus, events):
    bus.send([Message(READINGS, e["station"].encode(), json.dumps(e).encode()) for e in events])


def show_forecast(station_id, pollutant="pm25"):
    output = invoke_cli("stations", "show", station_id, "--pollutant", pollutant, "--json")
    return json.loads(output)["forecasts"][pollutant]


def list_statuses(*options):
    rows = parse_json_lines(invoke_cli("stations", "list", "--json", *options))
    return {row["station"]: row["status"] for row in rows}


@pytest.fixture(autouse=True)
def _run_stages(settings, bus, monkeypatch):
    for name, value in build_cli_environment(settings).items():
        monkeypatch.setenv(name, value)
    stop, stages = Event(), (Forecaster([WindowMeanModel()], StationRegistry()), LatestForecasts())
    threads = [
        Thread(target=run_stage, args=[stage, lambda: connect_bus(settings), stop])
        for stage in stages
    ]
    for thread in threads:
        thread.start()
    try:
        for station_id in ("roof", "harbour"):
            send_events(bus, create_hourly_readings(0, 40, station=station_id, no2=9))
        wait_until(lambda: [*list_statuses().values()] == ["current"] * 2)
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_guide_commands_change_running_stages(bus):
    blocks = re.findall(r"```sh\n(.*?)```", GUIDE_PATH.read_text(), re.DOTALL)
    commands = [shlex.split(line, comments=True) for line in "".join(blocks).splitlines()]
    statuses = {}
    for _, *arguments in commands:
        assert "Queued" not in invoke_cli(*arguments)
        statuses[arguments[1]] = list_statuses("--all")
    assert len(statuses) == 6
    assert statuses["retire"] == {"roof": "renamed", "harbour": "retired", "town-hall": "waiting"}
    assert statuses["reset"]["harbour"] == "reset"
    send_events(bus, [create_reading(40, station="roof", pm25=44)])
    wait_until(lambda: show_forecast("town-hall") == {"origin": format_hour(40)})
    assert list_statuses() == {"harbour": "reset", "town-hall": "current"}


@pytest.mark.parametrize("settings", ["streams"], indirect=True)
def test_show_gives_cause_of_missing_forecast(bus, tmp_path, monkeypatch):
    stuck_readings = [create_reading(hour, station="roof", pm25=43) for hour in range(40, 55)]
    send_events(bus, create_hourly_readings(0, 10, station="new"))
    send_events(bus, create_hourly_readings(0, 1, station="first"))
    send_events(bus, create_hourly_readings(0, 30, station="loaded", backfill=True))
    send_events(bus, stuck_readings)
    wait_until(lambda: show_forecast("roof").get("cause") == "faulty_sensor")
    assert "10 of 24 hours so far" in invoke_cli("stations", "show", "new")
    for station_id, pollutant, cause in (
        ("typo", "pm25", "unknown"),
        ("first", "pm25", "unconfirmed_reading"),
        ("loaded", "pm25", "awaiting_reading"),
        ("harbour", "o3", "pollutant_not_measured"),
        ("harbour", "no2", "pollutant_disabled"),
    ):
        assert show_forecast(station_id, pollutant)["cause"] == cause
    invoke_cli("stations", "maintenance", "harbour", "--until", "2199-01-01T00:00Z")
    assert show_forecast("harbour")["cause"] == list_statuses()["harbour"] == "maintenance"
    invoke_cli("stations", "retire", "harbour")
    assert show_forecast("harbour")["cause"] == "retired"
    assert "harbour" not in list_statuses()
    (tmp_path / "stations.csv").write_text("station\nroof\n")
    monkeypatch.setenv("SMOGCAST_STATIONS", str(tmp_path / "stations.csv"))
    monkeypatch.setenv("SMOGCAST_LISTED_STATIONS_ONLY", "true")
    assert [show_forecast(key)["cause"] for key in ("new", "roof")] == ["unlisted", "faulty_sensor"]


@pytest.mark.parametrize("settings", ["streams"], indirect=True)
def test_invalid_command_sends_no_event(bus, tmp_path, monkeypatch):
    invoke_cli("stations", "rename", "harbour", "port")
    (tmp_path / "stations.csv").write_text("station,latitude,longitude\nroof,50,8\n")
    monkeypatch.setenv("SMOGCAST_STATIONS", str(tmp_path / "stations.csv"))
    end_offsets = bus.get_end_offsets(READINGS)
    for command, message in (
        ("retire typo", "is unknown"),
        ("retire harbour", "was renamed to 'port'"),
        ("rename roof port", "With --merge"),
        ("rename roof harbour", "former id of 'port'"),
        ("rename roof roof", "must differ"),
        ("rename roof tower", "to the stations file first"),
        ("maintenance roof --until 2001-01-01T00:00Z", "must be after"),
    ):
        with pytest.raises(SmogcastError, match=message):
            invoke_cli("stations", *command.split())
    assert bus.get_end_offsets(READINGS) == end_offsets
