"""Concurrent workers and recreated streams on the embedded bus."""

import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest

from helpers.alerts import DEFAULT_RULE, create_forecast_message, get_current_hour
from helpers.commands import build_cli_environment
from helpers.kafka_workers import send_numbers
from helpers.polling import read_topic_events, wait_until
from helpers.subscriptions import join_group
from helpers.synthetic_data import get_hour_timestamp
from helpers.worker_offsets import has_reached
from smogcast.daemon.alerter.processor import Alerter
from smogcast.domain.stations import StationRegistry
from smogcast.runtime.settings.alerts import AlertSettings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.records import Checkpoint, Patch
from smogcast.streaming.topics import ALERTS, READINGS
from smogcast.streaming.worker import Worker

pytestmark = pytest.mark.parametrize("settings", ["streams"], indirect=True)


def delete_all_keys(bus):
    bus.client.delete(*bus.client.scan_iter(f"*{bus.settings.topic_prefix}*", count=10_000))


def test_two_alerters_publish_timer_alert_once(bus):
    def start_alerter():
        alerter = Alerter(AlertSettings(rules={"smog": DEFAULT_RULE}), StationRegistry())
        worker = Worker(alerter, bus)
        wait_until(lambda: not worker.run_once(0.01) and has_reached(worker, {0: 1}))
        return worker

    bus.send([create_forecast_message(0)._replace(timestamp=None)])
    for worker in [start_alerter(), start_alerter()]:
        with closing(worker), suppress(TransientConnectionError):
            worker.run_timer(get_hour_timestamp(get_current_hour() + 8))
    with closing(start_alerter()) as reconnected:
        reconnected.run_timer(get_hour_timestamp(get_current_hour() + 9))
    alerts = read_topic_events(bus, ALERTS)
    assert [(alert["rule"], alert["status"]) for alert in alerts] == [("stale", "raised")]


def test_log_id_changes_only_when_stream_is_recreated(bus):
    first_id = bus.get_log_id(READINGS)
    send_numbers(bus, *range(3))
    assert bus.get_log_id(READINGS) == first_id != bus.get_log_id(ALERTS)
    bus.client.delete(bus.get_topic_name(READINGS))
    send_numbers(bus, *range(5))
    assert bus.get_log_id(READINGS) != first_id


def test_stage_keeps_state_and_reads_recreated_stream_from_start(bus):
    send_numbers(bus, *range(3))
    subscription = join_group(bus, "stage")
    subscription.poll(0)
    subscription.commit([], {0: 3}, [Checkpoint(0, None, 3, [Patch("x", None, b"state")])])
    bus.client.delete(bus.get_topic_name(READINGS))
    send_numbers(bus, *range(10, 15))
    with pytest.raises(TransientConnectionError, match="recreated"):
        subscription.poll(0)
    subscription = join_group(bus, "stage")
    assert [int(record.value) for record in subscription.poll(0).records] == list(range(10, 15))
    assert subscription.store.load(0).entries == {"x": b"state"}


def test_first_commit_fails_if_redis_was_emptied_after_poll(bus):
    send_numbers(bus, *range(3))
    subscription = join_group(bus, "stage")
    subscription.poll(0)
    delete_all_keys(bus)
    with pytest.raises(TransientConnectionError):
        subscription.commit([], {0: 3}, [Checkpoint(0, None, 3, [])])


def test_follower_raises_after_rollback(bus):
    send_numbers(bus, 0)
    backup = bus.client.dump(name := bus.get_topic_name(READINGS))
    send_numbers(bus, 1, 2)
    follower = bus.follow_topic(READINGS, from_start=False)
    bus.client.restore(name, 0, backup, replace=True)
    with pytest.raises(TransientConnectionError, match="rolled back"):
        follower.poll(0)


def test_tail_follows_recreated_stream_from_start(bus, settings, spawn):
    output_path = Path("tail.jsonl")
    send_numbers(bus, *range(3))
    with output_path.open("w") as output:
        options = {
            "env": build_cli_environment(settings),
            "stdout": output,
            "stderr": subprocess.DEVNULL,
        }
        spawn("tail", READINGS, "--from-start", **options)
    wait_until(lambda: "2" in output_path.read_text().split())
    delete_all_keys(bus)
    send_numbers(bus, *range(10, 15))
    wait_until(lambda: "14" in output_path.read_text().split())
    assert list(map(int, output_path.read_text().split())) == [0, 1, 2, *range(10, 15)]


def test_exclusive_subscription_is_assigned_only_after_holder_closes(bus):
    first, second = (bus.subscribe("receiver", ALERTS, exclusive=True) for _ in range(2))
    assert first.poll(0).assigned == {0: 0}
    assert second.poll(0).assigned is None
    first.close()
    with closing(second):
        assert wait_until(lambda: second.poll(0).assigned) == {0: 0}
