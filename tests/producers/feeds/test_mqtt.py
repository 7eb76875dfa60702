"""The MQTT feed against a real Mosquitto broker."""

import getpass
import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest
from paho.mqtt import publish

from helpers.feed_server import HOUR, format_timestamp, parse_timestamp
from helpers.polling import wait_until
from helpers.servers import find_mosquitto
from smogcast.producers.feeds.errors import FeedError, PermanentFeedError
from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.servers.server_process import (
    find_free_port,
    lock_directory,
    run_server_process,
)

NOON = parse_timestamp("2025-03-10T12:00:00Z")
PASSWORD = "s3cret/pass"


class MosquittoBroker(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory, self.port = directory, find_free_port()
        self.executable = find_mosquitto(Settings().cache)
        self.url = f"mqtt://me@127.0.0.1:{self.port}"
        directory.mkdir()
        passwd_executable = next(self.executable.parents[1].glob("*bin/mosquitto_passwd"))
        subprocess.run(
            [passwd_executable, "-c", "-b", directory / "users", "me", PASSWORD], check=True
        )
        lines = [
            f"listener {self.port} 127.0.0.1",
            "password_file users",
            f"user {getpass.getuser()}",
        ]
        (directory / "conf").write_text("\n".join([*lines, ""]))

    def start(self):
        def is_accepting_connections():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        lock = self.enter_context(lock_directory(self.directory, 5, "busy"))
        command = [self.executable, "-c", "conf"]
        self.enter_context(
            run_server_process("Mosquitto", command, self.directory, lock, is_accepting_connections)
        )

    def publish(self, topic, *payloads, retain=False, qos=1):
        texts = [
            payload if isinstance(payload, bytes) else json.dumps(payload) for payload in payloads
        ]
        auth = {"username": "me", "password": PASSWORD}
        publish.multiple(
            [(topic, text, qos, retain) for text in texts], "127.0.0.1", self.port, auth=auth
        )


@pytest.fixture
def broker(tmp_path):
    with MosquittoBroker(tmp_path / "broker") as broker:
        broker.start()
        yield broker


@pytest.fixture
def restart_feed(driver, broker, clock):
    clock.time = NOON

    def start(**config):
        for feed in driver.feeds:
            feed.close()
        config = {"source": "mqtt", "url": broker.url, "topics": "air/+/#"} | config
        driver.start(config, mqtt_password=PASSWORD)
        assert driver.poll() == []

    return start


@pytest.fixture
def publish_and_wait(driver, broker, logs):
    """Publish, then wait for the feed to log a final invalid message that acts as a barrier."""

    def send(topic, *payloads):
        marker = f"air/marker/{len(logs)}"
        broker.publish(topic, *payloads)
        broker.publish(marker, b"")
        wait_until(lambda: any(entry.get("topic") == marker for entry in logs))

    return send


def is_connected(driver):
    try:
        list(driver.feeds[0].poll())
    except FeedError:
        return False
    return True


def create_samples(minutes, pm25):
    return [{"time": format_timestamp(NOON + 60 * minute), "pm25": pm25} for minute in minutes]


def test_tasmota_hour_survives_restart(driver, restart_feed, publish_and_wait, clock, logs):
    restart_feed()
    for minute in range(10, 61, 10):
        clock.time = NOON + 60 * minute
        particles = {"CF2.5": 99, "PM1": 1, "PM2.5": minute, "PM10": 50, "PB2.5": 48}
        weather = {"Temperature": 68, "Humidity": 50}
        message = {
            "Time": "2025-03-10T20:00:00",
            "PMS5003": particles,
            "BME280": weather,
            "TempUnit": "F",
        }
        publish_and_wait("air/roof/SENSOR", message)
        assert driver.poll() == []
        if minute == 30:
            restart_feed()
    assert driver.poll(after_seconds=90) == [
        {
            "station": "roof",
            "time": "2025-03-10T13:00:00Z",
            "pm25": 35,
            "pm10": 50,
            "temperature": 20,
            "dew_point": pytest.approx(9.3, abs=0.1),
        }
    ]
    assert "24 of the last 72 hours, and it has 1" in logs[-1]["reason"]


def test_queued_samples_count_only_with_timestamp(
    driver, broker, restart_feed, publish_and_wait, clock
):
    restart_feed(sample_seconds=900)
    driver.feeds[0].close()
    broker.publish("air/roof", *create_samples([15, 30, 45, 60], 8))
    broker.publish("air/yard", {"pm25": 500})
    clock.time = NOON + 1.5 * HOUR
    restart_feed(sample_seconds=900)
    for _ in range(2):  # If the stale sample counted, three would cover the hour.
        clock.wait(60)
        publish_and_wait("air/yard", {"pm25": 5})
    assert driver.poll(after_seconds=HOUR) == [
        {"station": "roof", "time": format_timestamp(NOON + HOUR), "pm25": 8}
    ]


def test_retained_message_without_timestamp_is_dropped(
    driver, broker, restart_feed, publish_and_wait
):
    broker.publish("air/yard/pm25", 500, retain=True)
    restart_feed(sample_seconds=3600)
    publish_and_wait("air/roof/pm25", 5)
    assert [(event["station"], event["pm25"]) for event in driver.poll(after_seconds=HOUR)] == [
        ("roof", 5)
    ]


def test_late_and_duplicate_samples_correct_the_hour(driver, restart_feed, publish_and_wait, clock):
    restart_feed()
    clock.time = NOON + 1.1 * HOUR
    publish_and_wait(
        "air/roof", *create_samples([10, 20, 30, 40, 50], 10), *create_samples([50, 50], 10)
    )
    assert [event["pm25"] for event in driver.poll()] == [10]
    publish_and_wait("air/roof", *create_samples([60], 70))
    assert [event["pm25"] for event in driver.poll(after_seconds=30)] == [20]


def test_invalid_messages_are_skipped_and_logged_once(
    driver, restart_feed, publish_and_wait, clock, logs
):
    restart_feed()
    clock.time = NOON + 1.1 * HOUR
    invalid_payloads = [
        b"",
        b'{"pm25": 1',
        b"\xff\xfe",
        [1],
        {"pm25": "n/a"},
        {"pm25": 1, "station": ["x"]},
    ]
    invalid_payloads += [b" " * 70_000, *create_samples([10_000], 5), *create_samples([60], -999)]
    publish_and_wait("air/roof", *invalid_payloads, *create_samples([10, 20, 30, 40, 50], 10))
    assert [event["pm25"] for event in driver.poll()] == [10]
    assert sum(entry.get("topic") == "air/roof" for entry in logs) == 1


def fail_redis_writes(driver, monkeypatch):
    """Make this feed's writes fail. Returns the list of attempts."""
    attempts = []

    def raise_connection_error(*arguments, **_):
        attempts.append(arguments)
        raise TransientConnectionError("Redis is unreachable")

    monkeypatch.setattr(driver.context.store, "update_fields", raise_connection_error)
    return attempts


def test_unstored_message_is_redelivered_after_restart(
    driver, restart_feed, publish_and_wait, clock, monkeypatch
):
    restart_feed(sample_seconds=900)
    clock.time = NOON + 1.1 * HOUR
    fail_redis_writes(driver, monkeypatch)
    publish_and_wait("air/roof", *create_samples([15, 30, 45, 60], 8))
    with suppress(TransientConnectionError):
        driver.feeds.pop().close()

    clock.time = NOON + HOUR
    restart_feed(sample_seconds=900)
    publish_and_wait("air/other", b"")
    assert driver.poll(after_seconds=HOUR) == [
        {"station": "roof", "time": format_timestamp(NOON + HOUR), "pm25": 8}
    ]


def test_messages_are_acknowledged_without_waiting_for_a_poll(
    driver, restart_feed, publish_and_wait, clock
):
    """Mosquitto sends 20 messages ahead of the acknowledgements."""
    restart_feed()
    clock.time = NOON + 1.1 * HOUR
    publish_and_wait(
        "air/roof", *create_samples(range(1, 31), 10), *create_samples(range(31, 61), 20)
    )
    assert [event["pm25"] for event in driver.poll()] == [15]


def test_backlog_without_timestamps_is_dropped_after_redis_outage(
    driver, broker, restart_feed, publish_and_wait, clock, logs, monkeypatch
):
    restart_feed(sample_seconds=3600)
    with monkeypatch.context() as patch:
        attempts = fail_redis_writes(driver, patch)
        broker.publish("air/roof/pm25", *[5] * 20, 500)
        wait_until(lambda: len(attempts) > 1 and len(driver.feeds[0]._queue) == 20)
        clock.wait(HOUR)
    publish_and_wait("air/other", b"")

    assert [(event["time"], event["pm25"]) for event in driver.poll(after_seconds=HOUR)] == [
        (format_timestamp(NOON), 5)
    ]
    assert [entry["no_timestamp"] for entry in logs if entry["event"] == "dropped messages"] == [1]


def test_queue_overflow_is_logged_with_a_count(
    driver, broker, restart_feed, clock, logs, monkeypatch
):
    monkeypatch.setattr("smogcast.producers.feeds.sample_queue.MAX_QUEUE_LENGTH", 4)
    restart_feed(sample_seconds=900)
    clock.time = NOON + 1.1 * HOUR
    broker.publish("air/roof", *create_samples([15, 30, 45, 60, 61, 62], 8), b"", qos=0)
    wait_until(lambda: any(entry.get("topic") == "air/roof" for entry in logs))
    assert [event["pm25"] for event in driver.poll()] == [8]
    assert [entry["queue_full"] for entry in logs if entry["event"] == "dropped messages"] == [2]


def test_poll_fails_while_the_broker_is_unreachable(driver, broker, restart_feed):
    restart_feed()
    broker.close()
    wait_until(lambda: not is_connected(driver))
    with pytest.raises(FeedError, match="Not connected"):
        driver.poll()


def test_feed_resubscribes_after_broker_restart(driver, broker, restart_feed, publish_and_wait):
    restart_feed(sample_seconds=3600)
    broker.close()
    wait_until(lambda: not is_connected(driver))
    broker.start()
    wait_until(lambda: is_connected(driver))
    publish_and_wait("air/roof/pm25", 5)
    assert [event["pm25"] for event in driver.poll(after_seconds=HOUR)] == [5]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_requires_trusted_certificate(driver, broker, restart_feed, monkeypatch):
    broker.close()
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=broker"
    command = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=broker.directory, check=True, capture_output=True)
    with (broker.directory / "conf").open("a") as conf:
        conf.write("certfile cert\nkeyfile key\n")
    broker.start()
    url = broker.url.replace("mqtt:", "mqtts:")
    with pytest.raises(FeedError, match="CERTIFICATE_VERIFY_FAILED"):
        restart_feed(url=url)
    monkeypatch.setenv("SSL_CERT_FILE", str(broker.directory / "cert"))
    restart_feed(url=url)
    assert is_connected(driver)


def test_connection_errors_do_not_reveal_password(driver, broker, logs):
    driver.start({"source": "mqtt", "url": broker.url.replace("@", ":wr0ng@"), "topics": "a"})
    with pytest.raises(PermanentFeedError, match="Not authorized") as refused:
        wait_until(driver.poll)
    broker.close()
    with pytest.raises(
        FeedError, match=f"Cannot connect to the MQTT broker at 127.0.0.1:{broker.port}"
    ) as unreachable:
        driver.poll()
    assert "wr0ng" not in f"{refused.value} {unreachable.value} {logs} {driver.feeds[0].name}"


@pytest.mark.parametrize(
    ("config", "topic", "payload"),
    [
        ({"topics": ["air/+/#"]}, "air/roof/sensor/pm_2_5/state", 5),
        ({"topics": ["air/marker/#", "roof/#"]}, "roof/sensor/pm2_5/state", 5),
        ({"topics": ["air/marker/#", "roof/sensor/+/state"]}, "roof/sensor/pm25/state", 5),
        ({"topics": ["air/marker/#", "a/sensor/+/state"]}, "a/sensor/roof/state", {"pm25": 5}),
        ({"fields": {"dust": "pm25"}}, "air/roof/sensor/dust/state", 5),
        ({"fields": {"state": "pm25"}}, "air/roof/sensor/dust/state", 5),
    ],
)
def test_state_topic_gives_variable_and_station(
    driver, restart_feed, publish_and_wait, config, topic, payload
):
    restart_feed(sample_seconds=3600, **config)
    publish_and_wait(topic, payload)
    assert [(event["station"], event["pm25"]) for event in driver.poll(after_seconds=HOUR)] == [
        ("roof", 5)
    ]
