"""`demo`, `run` and `services`, as separate processes."""

import os
import pty
import re
import socket
import subprocess
from pathlib import Path

import pytest
import redis

from helpers.commands import build_cli_environment, parse_json_lines, run_cli_process
from helpers.polling import wait_until
from helpers.synthetic_data import (
    compute_expected_origins,
    format_hour,
    generate_readings,
    list_forecast_keys,
)
from helpers.web import create_api_client, get_from_root, is_api_alive
from smogcast.domain.errors import SmogcastError
from smogcast.producers.datasets import SAMPLE_PATH
from smogcast.producers.reader.loader import read_readings
from smogcast.streaming.servers import executables
from smogcast.streaming.servers.kafka_server import fetch_broker_jars

pytestmark = pytest.mark.slow


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_demo_writes_every_forecast_without_using_configured_servers():
    with socket.create_server(("127.0.0.1", 0)) as user_server:
        address = f"127.0.0.1:{user_server.getsockname()[1]}"
        Path("smogcast.toml").write_text(
            f"""
            archive = "user-archive"
            models = "user-models"
            feeds = [{{ source = "mqtt", url = "mqtt://{address}", topics = "air" }}]
            [receivers.user]
            webhook = "http://{address}"
            secret = "sixteen or more bytes"
            include_past = true
            """
        )
        environment = build_cli_environment(kafka=address, redis=f"redis://{address}")
        result = run_cli_process("demo", "--out", "f.jsonl", "--exit", env=environment)
        user_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            user_server.accept()
    assert result.returncode == 0, result.stderr
    expected = sorted(
        pair
        for pair in compute_expected_origins(read_readings([SAMPLE_PATH]))
        if pair[1] >= "2011-11-30T16"
    )
    assert list_forecast_keys(parse_json_lines(Path("f.jsonl").read_text())) == expected
    assert f"{len(expected)} PM2.5 forecasts" in result.stdout
    assert len(result.stdout.splitlines()) < 10
    assert "persistence" in result.stdout
    assert {path.name for path in Path().iterdir()} == {"smogcast.toml", "f.jsonl"}


def test_demo_dashboard_stays_available_after_replay(spawn):
    demo = spawn("demo", "--hours", 30, stdout=subprocess.PIPE)
    port = re.fullmatch(r"Dashboard: http://127\.0\.0\.1:(\d+)\n", demo.stdout.readline())[1]
    assert any("Still serving" in line for line in demo.stdout)
    with create_api_client(port) as client:
        wait_until(lambda: is_api_alive(client))
        assert get_from_root(client, "/ready").is_success
        (station,) = wait_until(lambda: client.get("stations?status=current").json()["items"])
        assert station["timezone"] == "Asia/Shanghai"
        wait_until(lambda: client.get("skill").json()["items"])
        (bulletin,) = wait_until(lambda: client.get("bulletins").json()["items"])
        assert (bulletin["area"], bulletin["index"]) == ("Beijing", "china-2012")
    demo.terminate()
    assert demo.wait(60) == 0


def test_demo_keeps_url_and_summary_on_a_terminal(spawn):
    controller, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "24"}
    demo = spawn("demo", "--hours", 200, "--speed", 4, stdout=terminal, env=environment)
    os.close(terminal)
    # The URL is redrawn below the status, the station's row and the bulletin.
    frame = re.compile(
        rb"forecasts\. PM2\.5 .*\nBeijing US Embassy .*\nLast bulletin: Beijing .*\n"
        rb"(.*\n){0,2}.*Dashboard: http://127\.0\.0\.1"
    )
    with os.fdopen(controller, "rb", buffering=0) as screen:
        output = b""
        while not frame.search(output):
            assert b"Still serving" not in output
            output = output[-4096:] + screen.read(4096)
        demo.terminate()
        assert demo.wait(60) == 0


def test_demo_on_kafka_forecasts_from_several_files():
    table = generate_readings(["a", "b", "c"], hour_count=100, missing_fraction=0.1)
    table[table["station"] == "a"].to_csv("a.csv", index=False)
    table[table["station"] != "a"].to_parquet("b.parquet")
    options = "--hours", 50, "--timezone", "Asia/Kolkata", "--out", "f.jsonl", "--exit"
    result = run_cli_process("demo", "--kafka", "--data", "a.csv", "b.parquet", *options)
    assert result.returncode == 0, result.stderr
    forecasts = parse_json_lines(Path("f.jsonl").read_text())
    assert list_forecast_keys(forecasts) == sorted(
        pair for pair in compute_expected_origins(table) if pair[1] >= format_hour(50)
    )
    assert {forecast["daily"]["timezone"] for forecast in forecasts} == {"Asia/Kolkata"}


def test_run_with_defaults_resumes_after_sigkill(spawn):
    generate_readings(hour_count=60).to_csv("t.csv", index=False)

    def read_forecasts(min_count):
        events = parse_json_lines(
            run_cli_process("tail", "forecasts", "--from-start", "--exit").stdout
        )
        return len(events) >= min_count and events

    daemon = spawn("run")
    period = "--from", format_hour(40), "--to", format_hour(49)
    assert run_cli_process("replay", "t.csv", *period).returncode == 0
    wait_until(lambda: read_forecasts(20))
    assert "Another smogcast" in run_cli_process("run").stderr
    port = int(Path("home/redis/address").read_text().rsplit(":", 1)[1])
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", port, retry=None).ping()
    daemon.kill()
    wait_until(lambda: not is_listening(port))

    daemon = spawn("run")
    assert run_cli_process("replay", "t.csv", "--from", format_hour(40)).returncode == 0
    assert list_forecast_keys(wait_until(lambda: read_forecasts(40))) == [
        (name, format_hour(hour)) for name in "ab" for hour in range(40, 60)
    ]
    daemon.terminate()
    assert daemon.wait(30) == 0


def test_services_stop_when_parent_is_killed(spawn):
    services = spawn("services", "--kafka-port", 0, "--redis-port", 0, stdout=subprocess.PIPE)
    ports = [int(port) for port in re.findall(r"127\.0\.0\.1:(\d+)", services.stdout.readline())]
    assert [is_listening(port) for port in ports] == [True, True]
    services.kill()
    wait_until(lambda: not any(map(is_listening, ports)))


@pytest.mark.parametrize("flag", ["--kafka-port", "--redis-port"])
def test_services_with_busy_port_names_flag(flag):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_cli_process(
            "services", "--kafka-port", 0, "--redis-port", 0, flag, listener.getsockname()[1]
        )
    assert result.returncode == 1
    assert flag in result.stderr
    assert "Traceback" not in result.stderr


def test_server_download_failure_reports_remedy(monkeypatch, tmp_path):
    async def fail_download(*_):
        raise ConnectionError("no route")

    maven = tmp_path / "mvn"
    maven.write_text('#!/bin/sh\necho "Apache Maven 3.9.0"; [ "$1" = --version ]\n')
    maven.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(executables, "_install_package", fail_download)
    with pytest.raises(SmogcastError, match=r"no route.*PATH"):
        executables.find_executable(executables.REDIS, tmp_path / "cache")
    with pytest.raises(SmogcastError, match="Could not download the Kafka broker"):
        fetch_broker_jars(tmp_path / "cache")
