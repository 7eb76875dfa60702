"""Every role as a Kafka user with only its documented ACLs, with a Redis Cluster."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from threading import Event

import pytest
from structlog.testing import capture_logs

from helpers.alerts import run_http_receiver
from helpers.commands import build_cli_environment, invoke_cli, parse_json_lines, run_cli_process
from helpers.polling import read_topic_events, wait_until
from helpers.secured_servers import WRONG_PASSWORD, create_isolated_settings, parse_documented_acls
from helpers.synthetic_data import (
    compute_expected_origins,
    format_hour,
    generate_readings,
    list_forecast_keys,
)
from helpers.web import create_current_forecast, get_from_root, serve_api
from smogcast.application.factories import connect_bus, create_feed_context
from smogcast.application.supervisor import run_roles
from smogcast.archive.archive import Archive
from smogcast.streaming.topics import FORECASTS

pytestmark = pytest.mark.slow

STAGE_ROLES = ("forecaster", "alerter", "archiver", "latest", "delivery")


def test_pipeline_runs_with_documented_acls(broker, redis_cluster, monkeypatch):
    admin_settings = create_isolated_settings(
        kafka=broker.get_address("PLAINTEXT"), **redis_cluster[0].settings
    )
    prefix, stop = admin_settings.topic_prefix, Event()
    readings = generate_readings(list("abcd"), hour_count=26)
    expected_origins = sorted(compute_expected_origins(readings))
    readings.to_csv("readings.csv", index=False)

    def create_role_user(role):
        user = broker.create_user(parse_documented_acls(role, prefix))
        return {"topic_prefix": prefix, **user, **redis_cluster[0].settings}

    def invoke_as_role(name, *arguments):
        with monkeypatch.context() as patch:
            for setting, value in create_role_user(name).items():
                patch.setenv(f"SMOGCAST_{setting.upper()}", str(value))
            return invoke_cli(name, *arguments)

    with ExitStack() as stack:
        bus = stack.enter_context(closing(connect_bus(admin_settings)))
        receiver = stack.enter_context(run_http_receiver())
        receivers = {"hook": {"webhook": receiver.url, "secret": "sixteen bytes or more"}}
        executor = stack.enter_context(ThreadPoolExecutor(len(STAGE_ROLES)))
        stack.callback(stop.set)
        futures = [
            executor.submit(
                run_roles,
                [role],
                create_isolated_settings(**create_role_user(role), receivers=receivers),
                stop,
            )
            for role in STAGE_ROLES
        ]

        def wait_while_running(condition):
            wait_until(lambda: stop.wait(0.2) or condition(), 240)
            if stop.is_set():
                for future in futures:
                    future.result()

        client = stack.enter_context(serve_api(create_isolated_settings(**create_role_user("api"))))
        wait_while_running(lambda: get_from_root(client, "/ready").is_success)
        invoke_as_role("replay", "readings.csv", "--from", format_hour(0))
        # The unkeyed records are repartitioned, and the malformed one is rejected.
        unkeyed = b'{"station": "a", "time": "%s", "rain": 1}' % format_hour(25).encode()
        feed_settings = create_isolated_settings(**create_role_user("feeds"))
        feed_context = stack.enter_context(closing(create_feed_context(feed_settings)))
        feed_context.send_events([(None, unkeyed)] * 30 + [("a", b"not JSON")])
        reading = {"station": "e", "time": format_hour(0), "pm25": 5}
        assert client.post("readings", json=reading).is_success

        wait_while_running(lambda: len(read_topic_events(bus, FORECASTS)) >= len(expected_origins))
        forecasts = parse_json_lines(invoke_as_role("tail", FORECASTS, "--from-start", "--exit"))
        assert list_forecast_keys(forecasts) == expected_origins
        wait_while_running(lambda: client.get("stations").json()["total"] == 5)

        def has_final_forecast(station):
            forecast = client.get("forecasts/latest", params={"station": station}).json()
            return forecast.get("origin") == format_hour(25)

        for station in "abcd":
            wait_while_running(partial(has_final_forecast, station))
            assert len(feed_context.read_window_values(station)) == 26
        wait_while_running(lambda: client.get("rejected").json()["total"] == 1)
        assert "JSON" in invoke_as_role("rejected")
        assert client.get("activity").json()["idle_roles"] == []
        with client.stream("GET", "events") as events:
            assert events.is_success
        archive = Archive(admin_settings.archive_directory)
        read_forecasts = partial(archive.read_forecasts, pollutant="pm25")
        wait_while_running(lambda: read_forecasts().num_rows == len(expected_origins))
        wait_while_running(lambda: len(archive.read_readings()) == len(readings) + 1)

        bus.send([create_current_forecast("smoggy", 400)])
        wait_while_running(lambda: any(b"smoggy" in body for _, body in receiver.requests))
        wait_while_running(lambda: b"smoggy" in client.get("alerts").content)
        stop.set()
        for future in futures:
            future.result()


def test_daemon_with_wrong_password_exits_without_printing_it(broker, redis_node):
    overrides = broker.create_user([]) | redis_node.settings | {"kafka_password": WRONG_PASSWORD}
    result = run_cli_process("run", "--role", "latest", env=build_cli_environment(**overrides))
    assert result.returncode == 1
    assert "SMOGCAST_KAFKA_PASSWORD" in result.stderr
    assert "Traceback" not in result.stderr
    assert "s3cret" not in result.stdout + result.stderr


def test_api_reports_rejected_password_without_printing_it(broker, redis_node):
    settings = create_isolated_settings(
        kafka=broker.get_address("PLAINTEXT"),
        **redis_node.settings | {"redis_password": WRONG_PASSWORD},
    )
    with capture_logs() as logs, serve_api(settings) as client:
        ready, stations = get_from_root(client, "/ready"), client.get("stations")
    assert (ready.status_code, stations.status_code) == (503, 503)
    assert "SMOGCAST_REDIS_PASSWORD" in stations.text
    assert "s3cret" not in f"{ready.text} {stations.text} {logs} {settings!r}"
