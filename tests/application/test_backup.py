"""`smogcast backup` and `restore`, on real servers."""

import io
import json
import shutil
import tarfile
import time
import uuid
from contextlib import closing
from pathlib import Path
from threading import Event

import pandas as pd
import pytest

from helpers.alerts import create_alert_messages, create_raised_alert
from helpers.archives import create_readings_archive
from helpers.areas import AREA_RULE, CLEAN, POLLUTED, create_hour, write_area_stations
from helpers.commands import invoke_cli
from helpers.forecaster_driver import WindowMeanModel
from helpers.pipeline import export_settings, run_stages, update_archive
from helpers.polling import read_topic_events, wait_until
from helpers.roles import run_roles_in_thread
from helpers.synthetic_data import create_reading_messages, format_hour, generate_readings
from smogcast.application.factories import (
    connect_bus,
    create_connection_manager,
    create_redis_client,
    open_model_store,
    run_embedded_redis,
)
from smogcast.archive.archive import Archive
from smogcast.daemon.alerter.area_processor import AreaAlerter
from smogcast.daemon.alerter.processor import STATION_EXPIRY_SECONDS, Alerter
from smogcast.daemon.archiver.processors import ReadingsArchiver
from smogcast.daemon.delivery.dead_letters import DeadLetter, DeadLetterStore
from smogcast.daemon.delivery.worker import DeliveryWorker
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.domain.errors import CorruptStateError, SmogcastError
from smogcast.domain.station_events import StationRetirement
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import format_timestamp
from smogcast.model_store.store import ModelStore
from smogcast.runtime.settings import Settings
from smogcast.runtime.settings.alerts import Receiver, Rule
from smogcast.streaming.records import Message
from smogcast.streaming.state.counters import read_counters
from smogcast.streaming.state.reader import StateReader
from smogcast.streaming.topics import ALERTS, FORECASTS, READINGS

redis_streams_only = pytest.mark.parametrize("settings", ["streams"], indirect=True)
TABLE = generate_readings(["a", "顺义", "old"], 60).assign(pm25=lambda rows: rows["pm25"] + 150)


def create_target(settings, **overrides):
    fields = {"home": Path("target").absolute(), "topic_prefix": f"test-{uuid.uuid4().hex}"}
    return settings.model_copy(update=fields | overrides)


def send_hours(settings, first, last):
    with closing(connect_bus(settings)) as bus:
        is_selected = TABLE["time"].between(format_hour(first), format_hour(last))
        bus.send(create_reading_messages(TABLE[is_selected]))


def run_forecasts(settings):
    registry = StationRegistry()
    run_stages(settings, Forecaster([WindowMeanModel()], registry), Alerter(settings, registry))


def read_events(settings, topic):
    """Without the fields that depend on the host clock."""
    with closing(connect_bus(settings)) as bus:
        events = [json.loads(record.value) for record in bus.read_history(topic)]
    ignored_fields = dict.fromkeys(("issued_at", "previous_issued_at"))
    return sorted((event | ignored_fields for event in events), key=lambda event: event["id"])


def test_restore_to_other_bus_continues_like_the_original(settings, kafka_servers, monkeypatch):
    send_hours(settings, 0, 39)
    run_stages(settings, ReadingsArchiver(Archive(settings.archive_directory), settings))
    send_hours(settings, 40, 49)  # No archiver has read these hours, or any forecast.
    with closing(connect_bus(settings)) as bus:
        event = StationRetirement(station="old").model_dump_json().encode()
        bus.send([Message(READINGS, b"old", event)])
    run_forecasts(settings)
    champion = open_model_store(settings, "pm25").read_state().champion
    export_settings(monkeypatch, settings)
    invoke_cli("backup", "backup.tar")
    alerts, forecasts = read_events(settings, ALERTS), read_events(settings, FORECASTS)

    target = create_target(settings, kafka=None if settings.kafka else kafka_servers, partitions=2)
    export_settings(monkeypatch, target)
    assert "2 latest forecasts" in invoke_cli("restore", "backup.tar")
    archive = Archive(target.archive_directory)
    pd.testing.assert_frame_equal(archive.read_readings(), TABLE[:150], check_dtype=False)
    assert len(archive.forecasts_table.read()) == len(forecasts)
    assert len(archive.alerts_table.read()) == len(alerts) > 0
    assert ModelStore(target.models_url, "pm25").read_state().champion == champion
    assert read_events(target, ALERTS) == alerts
    with closing(create_connection_manager(target)) as connections:
        reader = StateReader(connections, target.namespace)
        *payloads, retired = reader.read_forecasts(["a", "顺义", "old"], "pm25")
    assert retired is None
    for payload in payloads:
        assert json.loads(payload)["origin"] == format_hour(49)

    for deployment in (settings, target):
        send_hours(deployment, 49, 59)
        run_forecasts(deployment)
    expected = [
        (event["id"], event["quantiles"])
        for event in read_events(settings, FORECASTS)
        if event["origin"] >= format_hour(49) and event["station"] != "old"
    ]
    assert [
        (event["id"], event["quantiles"]) for event in read_events(target, FORECASTS)
    ] == expected
    assert len(expected) == 22
    station_alerts = [
        [alert for alert in read_events(deployment, ALERTS) if alert["station"] != "old"]
        for deployment in (settings, target)
    ]
    assert station_alerts[0] == station_alerts[1]


def send_forecasts(settings, messages, age_seconds=0):
    fields = {"issued_at": format_timestamp(int(time.time()) - age_seconds)}
    with closing(connect_bus(settings)) as bus:
        for message in messages:
            payload = json.dumps(json.loads(message.value) | fields).encode()
            bus.send([message._replace(value=payload)])


def restore_to_new_target(settings, monkeypatch):
    create_readings_archive(TABLE)
    export_settings(monkeypatch, settings)
    invoke_cli("backup", "backup.tar")
    export_settings(monkeypatch, target := create_target(settings, partitions=2))
    invoke_cli("restore", "backup.tar")
    return target


def test_restored_area_alert_is_cleared_only_after_clear_hours(settings, monkeypatch):
    def run_alerters(deployment, hours, median):
        send_forecasts(deployment, [item for hour in hours for item in create_hour(hour, median)])
        arguments = deployment, deployment.load_stations()
        run_stages(deployment, Alerter(*arguments), AreaAlerter(*arguments))
        return [(alert["status"], alert["origin"]) for alert in read_events(deployment, ALERTS)]

    settings.stations = write_area_stations(Path("stations.csv"))
    settings.rules = {"city": Rule(**AREA_RULE)}
    run_alerters(settings, range(5), POLLUTED)
    assert run_alerters(settings, [5], CLEAN) == [("raised", format_hour(0))]
    target = restore_to_new_target(settings, monkeypatch)
    assert run_alerters(target, [6, 7], CLEAN)[1:] == [("cleared", format_hour(7))]


@redis_streams_only
def test_restore_omits_expired_forecasts(settings, monkeypatch):
    """Otherwise the alerter would report the station's inactivity a second time."""
    send_forecasts(settings, create_hour(0, stations="a"))
    send_forecasts(settings, create_hour(0, stations="b"), STATION_EXPIRY_SECONDS + 60)
    target = restore_to_new_target(settings, monkeypatch)
    assert [event["station"] for event in read_events(target, FORECASTS)] == ["a"]


def deliver_alerts(settings, expected_count):
    """Return the stations whose alerts the receiver `desk` gets, after `expected_count` records."""
    stations, receiver, counts = [], Receiver(apprise="json://127.0.0.1", include_past=True), []
    dead_letters = DeadLetterStore(create_redis_client(settings), settings.namespace, "desk")

    def send(alert):
        stations.append(alert.station)

    with (
        closing(connect_bus(settings)) as bus,
        closing(DeliveryWorker("desk", receiver, send, bus, dead_letters, Event())) as worker,
    ):
        wait_until(lambda: counts.append(worker.run_once(0.05)) or sum(counts) >= expected_count)
        worker.run_once(0.3)
        return sorted(stations), [letter.alert_id for letter in dead_letters.list_entries()]


def test_restore_delivers_only_pending_alerts_and_keeps_dead_letters(settings, bus, monkeypatch):
    create_readings_archive(TABLE)
    bus.send(create_alert_messages(*map(create_raised_alert, "abc")))
    deliver_alerts(settings, 3)
    with closing(
        DeadLetterStore(create_redis_client(settings), settings.namespace, "desk")
    ) as store:
        store.add(DeadLetter(2**32, "refused", "a", "status 400"))
    bus.send(create_alert_messages(*map(create_raised_alert, "de")))
    export_settings(monkeypatch, settings)
    invoke_cli("backup", "backup.tar")
    export_settings(monkeypatch, target := create_target(settings))
    invoke_cli("restore", "backup.tar")
    assert deliver_alerts(target, 2) == (["d", "e"], ["refused"])


def read_members(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def write_members(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))


def list_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def backup_path(settings, monkeypatch):
    """A backup of `TABLE`. The environment then selects an empty deployment."""
    create_readings_archive(TABLE)
    export_settings(monkeypatch, settings)
    invoke_cli("backup", "backup.tar")
    export_settings(monkeypatch, create_target(settings))
    return Path("backup.tar")


def test_backup_on_embedded_redis_masks_secrets_and_restores_aside(monkeypatch):
    Path("smogcast.toml").write_text(
        'stations = "stations.csv"\ntoken = "hunter2-token-hunter2"\n[receivers.desk]\n'
        'webhook = "http://127.0.0.1/hunter2"\nsecret = "hunter2-hunter2-hunter2"\n'
    )
    Path("stations.csv").write_text("station,timezone\na,Asia/Tokyo\n")
    monkeypatch.setenv("SMOGCAST_OPENAQ_KEY", "hunter2")
    settings, archive = Settings(), create_readings_archive(TABLE[:30])
    invoke_cli("backup", "stopped.tar")
    with run_embedded_redis(settings):
        password = (settings.home / "redis/address").read_bytes().split(b":")[2].split(b"@")[0]
        invoke_cli("backup", "default.tar")
        invoke_cli("backup", "secrets.tar", "--include-secrets")
        with pytest.raises(SmogcastError, match="daemon is running"):
            invoke_cli("restore", "default.tar", "--replace")
    content = Path("default.tar").read_bytes()
    assert b"hunter2" not in content
    assert password not in content
    assert b"hunter2" in read_members("secrets.tar")["config/smogcast.toml"]
    assert Path("secrets.tar").stat().st_mode & 0o777 == 0o600

    create_readings_archive(TABLE)
    files = list_files(settings.home)
    with pytest.raises(SmogcastError, match="--replace"):
        invoke_cli("restore", "stopped.tar")
    assert list_files(settings.home) == files
    Path("stations.csv").unlink()
    invoke_cli("restore", "stopped.tar", "--replace")
    (replaced_directory,) = archive.directory.glob("_replaced-*")
    assert len(Archive(replaced_directory).read_readings()) == len(TABLE)
    assert len(archive.read_readings()) == 30
    assert list(settings.home.glob("_replaced-*/redis/appendonlydir"))
    assert "Asia/Tokyo" in Path("stations.csv").read_text()


@redis_streams_only
def test_backup_refuses_existing_file(backup_path):
    content = backup_path.read_bytes()
    with pytest.raises(SmogcastError, match="never replaces"):
        invoke_cli("backup", backup_path)
    assert backup_path.read_bytes() == content


@redis_streams_only
def test_restore_of_damaged_backup_changes_nothing(backup_path):
    members, home = read_members(backup_path), Settings().home
    name = next(name for name in members if name.endswith(".parquet"))
    manifest = json.loads(members["manifest.json"])
    escaping = manifest | {"checksums": {"archive/../../outside": ""}}
    write_members("flipped.tar", members | {name: members[name][::-1]})
    write_members("partial.tar", {key: value for key, value in members.items() if key != name})
    write_members("newer.tar", members | {"manifest.json": b'{"format": 2}'})
    write_members("escaping.tar", members | {"manifest.json": json.dumps(escaping).encode()})
    Path("truncated.tar").write_bytes(backup_path.read_bytes()[:3000])
    Path("text.tar").write_text("station,time")
    create_readings_archive(TABLE[:3])
    files = list_files(home)
    for stem, message in {
        "flipped": "fails its checksum",
        "partial": f"lacks {name}",
        "newer": "format_version=2",
        "escaping": "should match pattern",
        "truncated": "incomplete",
        "text": "not a backup",
    }.items():
        for flag in ("--verify", "--replace"):
            with pytest.raises(CorruptStateError, match=message):
                invoke_cli("restore", f"{stem}.tar", flag)
    assert list_files(home) == files


@redis_streams_only
def test_restore_refuses_daemon_on_external_redis(backup_path):
    settings = Settings()
    with (
        run_roles_in_thread(["latest"], settings),
        closing(create_redis_client(settings)) as client,
    ):
        wait_until(lambda: read_counters(client, settings.namespace))
        with pytest.raises(SmogcastError, match="daemon is running"):
            invoke_cli("restore", backup_path)


def test_restore_with_intact_topics_needs_flag_and_fills_gap(settings, bus, monkeypatch):
    monkeypatch.setattr("smogcast.application.backup.restoration.HEARTBEAT_WAIT_SECONDS", 0)
    export_settings(monkeypatch, settings)
    send_hours(settings, 0, 29)
    update_archive(settings)
    invoke_cli("backup", "backup.tar")
    send_hours(settings, 30, 59)
    run_stages(settings, ReadingsArchiver(Archive(settings.archive_directory), settings))
    shutil.rmtree(settings.home)
    with pytest.raises(SmogcastError, match=f"{settings.topic_prefix}.readings.*--keep-topics"):
        invoke_cli("restore", "backup.tar", "--replace")
    invoke_cli("restore", "backup.tar", "--keep-topics")
    run_stages(settings, ReadingsArchiver(Archive(settings.archive_directory), settings))
    assert len(invoke_cli("export", "readings").splitlines()) == 1 + len(TABLE)
    assert len(read_topic_events(bus, READINGS)) == len(TABLE)
