"""`init`, `ingest` and the feeds role, with the system clock."""

import json
import os
import stat
import subprocess
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Event

import pytest
from typer.testing import CliRunner

from helpers.commands import SMOGCAST_EXECUTABLE, build_cli_environment, invoke_cli, run_cli_process
from helpers.feed_server import API_KEY, HOUR, format_timestamp
from helpers.polling import read_topic_events, wait_until
from smogcast.application.factories import connect_bus, create_feed_context
from smogcast.application.supervisor import run_roles
from smogcast.cli.main import app
from smogcast.domain.errors import SmogcastError
from smogcast.domain.stations import Site, StationRegistry
from smogcast.producers.feeds import runner
from smogcast.producers.feeds.base import BaseFeed, Clock
from smogcast.producers.feeds.factory import create_configured_feeds
from smogcast.producers.feeds.publisher import ReadingPublisher
from smogcast.runtime.failures import get_failures, reset_failures
from smogcast.runtime.settings import Settings, load_settings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.servers.redis_server import run_redis_server
from smogcast.streaming.topics import READINGS

NOW = int(time.time()) // HOUR * HOUR
FEED = {"source": "openaq", "stations": [7]}
MQTT_ENTRY = '[[feeds]]\nsource = "mqtt"\nurl = "mqtt://127.0.0.1"\ntopics = "a"\n'
BERLIN = {"name": "Berlin", "latitude": 52.52, "longitude": 13.41, "country": "Germany"}


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture(autouse=True)
def _add_berlin_locations(server):
    server.towns = [BERLIN | {"latitude": 44.47, "country": "United States"}, BERLIN]
    for number, latitude in ((7, 52.52), (8, 52.6), (9, 52.55)):
        hours = {NOW - age * HOUR: 10 + age % 5 for age in range(30)}
        server.add_location(number, [("pm25", "µg/m³", hours)], coordinates=(latitude, 13.41))


@contextmanager
def run_feeds_role(settings):
    stop = Event()
    with ThreadPoolExecutor() as threads:
        task = threads.submit(run_roles, ["feeds"], settings, stop)
        try:
            yield task
        finally:
            stop.set()
        task.result()


def ingest_stdin(driver, lines, *flags):
    command = [SMOGCAST_EXECUTABLE, "ingest", "stdin", *flags]
    env = build_cli_environment(driver.settings)
    return subprocess.run(command, input=lines, env=env, capture_output=True, check=False)


def test_init_writes_settings_for_nearest_stations(settings, bus):
    invoke_cli("init", "Berlin, germany", "--most", 2)
    assert API_KEY not in Path("smogcast.toml").read_text()
    assert StationRegistry(Path("stations.csv")).sites == {
        "openaq-7": Site("Site 7", 52.52, 13.41, "Europe/Berlin", "Berlin, germany"),
        "openaq-9": Site("Site 9", 52.55, 13.41, "Europe/Berlin", "Berlin, germany"),
    }
    assert load_settings().rules["area"].scope == "area"
    connection_fields = {"kafka", "redis", "topic_prefix", "partitions"}
    with run_feeds_role(load_settings(**settings.model_dump(include=connection_fields))):
        wait_until(lambda: sum("pm25" in event for event in read_topic_events(bus, READINGS)) == 60)
    events = [event for event in read_topic_events(bus, READINGS) if event["station"] == "openaq-9"]
    assert events[0]["type"] == "weather"
    assert (events[-1]["time"], events[-1]["wind_speed"]) == (format_timestamp(NOW), 5)
    with pytest.raises(SmogcastError, match="already exists"):
        invoke_cli("init", "Berlin")


def test_init_enables_measured_pollutants(server):
    server.add_location(20, [(name, "µg/m³", {}) for name in ("o3", "pm25", "pm1")])
    assert "[pm25, o3]" in invoke_cli("init", "--source", "openaq", "--station", "20")
    assert load_settings().pollutants == ["pm25", "o3"]


def test_init_creates_settings_with_owner_only_permissions():
    previous_umask = os.umask(0o022)
    try:
        invoke_cli("init", "Berlin, germany")
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(Path("smogcast.toml").stat().st_mode) == 0o600


def test_failing_feed_is_reported_until_it_recovers(driver, server, monkeypatch):
    reset_failures()
    monkeypatch.setattr(runner, "MINUTE", 0.05)
    monkeypatch.setattr(
        "smogcast.producers.feeds.providers.openaq.OpenAqFeed.poll_interval_seconds", 0.05
    )
    location = server.locations.pop(7)
    settings = Settings(**driver.connection_settings, feeds=[FEED])
    with run_feeds_role(settings):
        (failure,) = wait_until(get_failures)
        assert failure.component == f"feed.{settings.feeds[0].name}"
        assert "none of these locations" in failure.reason
        server.locations[7] = location
        wait_until(lambda: not get_failures())


def test_init_without_key_selects_keyless_provider(server, monkeypatch):
    monkeypatch.delenv("SMOGCAST_OPENAQ_KEY")
    server.add_sensor(3659, lambda time: 5, coordinates=(-33.87, 151.2))
    invoke_cli("init", "--", "-33.9,151.2")
    (feed,) = load_settings().feeds
    assert (feed.source, feed.stations) == ("sensor-community", ["3659"])
    assert (
        StationRegistry(Path("stations.csv")).get_timezone_name("sensor-community-3659")
        == "Australia/Sydney"
    )


def test_init_with_station_ids_sanitizes_names(server):
    server.locations[8]["name"] = 'Road "B"\nweather = 1\x00'
    invoke_cli("init", "--source", "openaq", "--station", "8,9")
    assert load_settings().feeds[0].stations == ["8", "9"]
    assert StationRegistry(Path("stations.csv")).sites["openaq-8"].name == 'Road "B" weather = 1'


def test_init_with_stations_file_has_valid_index_and_pollutant_examples():
    Path("own.csv").write_text("station,area\nroof,town\n")
    invoke_cli("init", "--stations", "own.csv")
    path = Path("smogcast.toml")
    text = path.read_text().replace("# index =", "index =")
    path.write_text(text.replace("# pollutants =", "pollutants ="))
    settings = load_settings()
    assert (settings.index, len(settings.pollutants)) == ("europe-2024", 6)


def test_init_with_stations_file_makes_no_requests(server):
    Path('my "own".csv').write_text("station,latitude,longitude\nroof,1,2\n")
    invoke_cli("init", "--stations", 'my "own".csv')
    assert load_settings().stations == Path('my "own".csv')
    assert not server.requests
    example = Path("smogcast.toml").read_text().split("# [[feeds]]")[1].replace("# ", "")
    assert Settings(feeds=[tomllib.loads(example)]).feeds[0].station == "roof"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Atlantis"], "Location 'Atlantis' not found"),
        (["Berlin, France"], "Similar: Berlin, United States; Berlin, Germany"),
        (["152.5,13.4"], "latitude and longitude in degrees"),
        (["52,5,13,4"], "latitude and longitude in degrees"),
        (["10,10", "--source", "openaq"], "openaq has no PM2.5 within 25 km"),
        (["--source", "openaq", "--station", "7,404"], "no outdoor station 404"),
    ],
)
def test_init_without_results_writes_no_files(arguments, message):
    with pytest.raises(SmogcastError, match=message):
        invoke_cli("init", *arguments)
    assert not [*Path().glob("*.*")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[[feeds]]\nsource = "purple"',
            "'openaq', 'airnow', 'sensor-community', 'purpleair', 'mqtt'",
        ),
        ('[[feeds]]\nsource = "airnow"', "either `stations` or `near`"),
        ('[[feeds]]\nsource = "openaq"\nstations = ["../x"]', "not a station id"),
        ('[[feeds]]\nsource = "openaq"\nnear = [1, 2]\nradius_km = 30', "at most 25 km"),
        ('[[feeds]]\nsource = "mqtt"\nurl = "mqtt://a:s3cret/x@b"\ntopics = "a"', "must be a URL"),
        ('[[feeds]]\nsource = "mqtt"\nurl = "mqtt://b"\ntopics = "a/#/b"', "the last level"),
        ('[[feeds]]\nsource = "openaq"\nstations = 7\nradius_km = 5', "`radius_km` has no effect"),
        ('[[feeds]]\nsource = "openaq"\nstations = 7\nrename.8 = "a"', "'8' has no effect"),
        ('[[feeds]]\nsource = "openaq"\nnear = [1, 2]\nrename.openaq-8 = "a"', "without a prefix"),
        (MQTT_ENTRY + MQTT_ENTRY + "sample_seconds = 60", "entry 2 repeats an earlier one"),
        ('open_meteo_key = "s3cret\\nmore"', "copy it again"),
    ],
)
def test_invalid_feed_settings_error_names_cause(text, message):
    Path("smogcast.toml").write_text(text)
    with pytest.raises(SmogcastError, match=message) as raised:
        load_settings()
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ingest openaq --station 7 --radius-km 5 --once", "--radius-km requires --near"),
        ("ingest openaq-archive --radius-km 0", "--radius-km requires --near"),
        ("ingest stdin --stations own.csv", "add --weather"),
        ("ingest open-meteo --stations own.csv --from 2025-01-01 --once", "--once has no effect"),
        ("init --source openaq --station 7 --most 2", "require a location"),
        ("init --stations own.csv --radius-km 5", "require a location"),
        ("init --stations own.csv --source openaq", "--source has no effect"),
    ],
)
def test_option_without_effect_is_usage_error(server, command, message):
    Path("own.csv").write_text("station,latitude,longitude\nroof,1,2\n")
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert not server.requests


def test_standby_process_takes_over_released_lease(driver, server, logs, monkeypatch):
    monkeypatch.setattr(runner, "LEASE_RENEWAL_SECONDS", 0.05)
    settings = Settings(**driver.connection_settings, feeds=[FEED])
    first = run_feeds_role(settings)
    first.__enter__()
    wait_until(lambda: any(entry["event"] == "sent readings" for entry in logs))
    with run_feeds_role(settings):
        wait_until(lambda: any("standby" in entry["event"] for entry in logs))
        failure = run_cli_process(
            "ingest", "openaq", "--station", 7, "--once", env=build_cli_environment(driver.settings)
        )
        assert "Another smogcast process is already running this feed" in failure.stderr
        assert len(server.get_requests("/hours")) == 1
        server.sensors[700][NOW] = 77
        first.__exit__(None, None, None)
        wait_until(lambda: len(read_topic_events(driver.bus, READINGS)) > 30)
    assert [event["pm25"] for event in driver.read_new_events()[30:]] == [77]


def test_failing_or_hung_feed_does_not_block_others(driver, logs):
    released = Event()

    class StubFeed(BaseFeed):
        poll_interval_seconds = 1

        def __init__(self, name, on_poll):
            self.name, self._on_poll = name, on_poll

        def poll(self):
            return self._on_poll()

    driver.start({"source": "openaq", "stations": [404]}, FEED)
    feeds = [StubFeed("buggy", lambda: 1 / 0), StubFeed("hung", lambda: released.wait() and [])]
    context = driver.context
    feed_runner = runner.FeedRunner([*feeds, *driver.feeds], context)
    with ThreadPoolExecutor() as threads:
        task = threads.submit(feed_runner.run_until_stopped)
        try:
            wait_until(
                lambda: (
                    sum(entry["event"] in ("feed failed", "sent readings") for entry in logs) >= 3
                )
            )
            assert not task.done()
        finally:
            context.clock.stop_event.set()
        task.result()
    released.set()
    assert len(driver.read_new_events()) == 30


def test_feed_reconnects_after_embedded_redis_restart(server):
    settings = Settings(feeds=[FEED])
    context = create_feed_context(settings)
    (feed,), publisher = create_configured_feeds(context), ReadingPublisher(context)

    def poll_if_connected():
        with suppress(TransientConnectionError):
            return [publisher.publish_updates(updates) for updates in feed.poll()]

    for value in (76, 77):
        server.sensors[700][NOW] = value
        with run_redis_server(settings.home / "redis", settings.cache):
            wait_until(poll_if_connected)
            with closing(connect_bus(settings)) as bus:
                events = read_topic_events(bus, READINGS)
    assert [event["pm25"] for event in events[29:]] == [76, 77]


def test_ingest_once_backfills_and_invalid_key_exits(driver):
    flags = ("ingest", "openaq", "--near", "52.52,13.41", "--radius-km", 1, "--weather")
    result = run_cli_process(*flags, "--once", env=build_cli_environment(driver.settings))
    assert result.returncode == 0, result.stderr
    assert [event.get("type") for event in driver.read_new_events()] == ["weather"] + [None] * 30
    failure = run_cli_process(
        *flags, env=build_cli_environment(driver.settings, openaq_key="wr0ng")
    )
    assert failure.returncode == 1
    assert "Check SMOGCAST_OPENAQ_KEY" in failure.stderr
    assert "wr0ng" not in failure.stderr


def test_stdin_relays_lines_with_weather_and_reports_invalid_lines(driver):
    Path("own.csv").write_text("station,latitude,longitude\nroof,1,2\n")
    reading = {"station": "roof", "time": format_timestamp(NOW), "pm25": 9, "temperature": -7}
    lines = [
        "\ufeff" + json.dumps(reading),
        "",
        json.dumps(reading | {"time": format_timestamp(NOW - 7)}),
        "7" * 10**6,
    ]
    retraction = {
        "station": "roof",
        "time": format_timestamp(NOW - HOUR),
        "retract": ["rain"],
        "backfill": True,
    }
    text = "\r\n".join([*lines, json.dumps(retraction)])
    result = ingest_stdin(driver, text.encode(), "--weather", "--stations", "own.csv")

    assert result.returncode == 1
    assert result.stderr.endswith(b"2 of 4 lines were invalid.\n")
    entries = [json.loads(line) for line in result.stderr.splitlines()[:-1]]
    reasons = {entry.get("line", entry.get("station")): entry.get("reason") for entry in entries}
    assert "add --average" in reasons[3]
    assert "over the limit" in reasons[4]
    assert "and it has 1" in reasons["roof"]
    with closing(driver.bus.follow_topic(READINGS, from_start=True)) as follower:
        weather, first, invalid, _, final = [record.value for record in follower.poll(1)]
    assert json.loads(weather)["type"] == "weather"
    assert json.loads(first).items() >= (reading | {"wind_speed": 5}).items()
    assert invalid == lines[2].encode()
    assert json.loads(final).items() >= retraction.items()
    assert "rain" not in json.loads(final)


def test_stdin_average_publishes_hourly_means(driver):
    times = range(NOW - 3 * HOUR + 60, NOW - HOUR + 1, 60)
    lines = [
        json.dumps({"ts": time, "dust": 10 if time <= NOW - 2 * HOUR else 30}) for time in times
    ]
    result = ingest_stdin(
        driver, "\n".join(lines).encode(), "--average", "--station=a", "--field=dust=pm25"
    )
    assert result.returncode == 0, result.stderr
    assert driver.read_new_events() == [
        {"station": "a", "time": format_timestamp(NOW - 2 * HOUR), "pm25": 10, "backfill": True},
        {"station": "a", "time": format_timestamp(NOW - HOUR), "pm25": 30},
    ]
