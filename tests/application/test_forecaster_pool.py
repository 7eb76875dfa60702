"""The number of forecaster processes."""

import os
import signal

import psutil
import pytest

from helpers.commands import build_cli_environment
from helpers.polling import read_topic_events, wait_until
from helpers.synthetic_data import create_reading_messages, generate_readings, list_forecast_keys
from smogcast.application import forecaster_pool
from smogcast.streaming.kafka.transactions import list_member_ids
from smogcast.streaming.topics import FORECASTS


@pytest.mark.parametrize(
    ("forecast_count", "partition_count", "core_count", "expected"),
    [(0, 12, 8, 1), (5000, 12, 8, 1), (10_000, 12, 8, 2), (10**5, 12, 8, 8), (10**5, 3, 8, 3)],
)
def test_worker_count_grows_within_partitions_and_cores(
    forecast_count, partition_count, core_count, expected
):
    arguments = forecast_count, partition_count, core_count
    assert forecaster_pool.compute_worker_count(*arguments) == expected


@pytest.mark.parametrize(
    ("limit", "expected"), [("max 100000", 16), ("250000 100000", 2), ("50000 100000", 1)]
)
def test_core_count_respects_cgroup_quota(tmp_path, monkeypatch, limit, expected):
    (tmp_path / "cpu.max").write_text(f"{limit}\n")
    monkeypatch.setattr(forecaster_pool, "CGROUP_CPU_PATH", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    assert forecaster_pool.count_available_cores() == expected


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["kafka"], indirect=True)
def test_two_workers_share_partitions_and_stop_together(settings, bus, spawn):
    environment = build_cli_environment(settings, workers=2, transactional_id="pod")
    daemon, group = spawn("run", "--role", "forecaster", env=environment), settings.namespace
    expected_ids = {f"{group}.forecaster:pod", f"{group}.forecaster:pod.1"}
    with bus._connect_admin() as admin:
        wait_until(lambda: list_member_ids(admin, f"{group}.forecaster") == expected_ids)
    bus.send(create_reading_messages(generate_readings(list("abcdef"), hour_count=25)))
    wait_until(lambda: len(read_topic_events(bus, FORECASTS)) >= 12)
    children = psutil.Process(daemon.pid).children()
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait(30) == 0
    assert not any(child.is_running() for child in children)
    keys = list_forecast_keys(read_topic_events(bus, FORECASTS))
    assert len(set(keys)) == len(keys) == 12
