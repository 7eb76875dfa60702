"""The working tree continues from what the released commit stored.

The expected results are those of the released commit, run on the same events without a restart.
"""

import json
import shutil
import subprocess
import sys
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers.alerts import run_http_receiver
from helpers.commands import invoke_cli, parse_json_lines
from helpers.polling import wait_until
from helpers.releases import Installation, export_release, get_json, post_events
from helpers.synthetic_data import (
    START_TIME,
    compute_expected_origins,
    format_hour,
    generate_readings,
    list_forecast_keys,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

UPGRADE_HOUR = 200
END_HOUR = 290
NEIGHBOURS = ("smog", "upwind-1")
"""On one partition of three, so that Kafka's ordering cannot change their spatial features."""
TRAINED_NETWORKS = ("cnn-bilstm-attention", "att-bilstm")
TIMEOUT_SECONDS = 180


def create_readings():
    """Return stations that have, at `UPGRADE_HOUR`, an open alert or a pending reading."""
    table = generate_readings((*NEIGHBOURS, "顺义", "first-reading", "jump"), END_HOUR)
    hour = (table["time"] - START_TIME) // pd.Timedelta(hours=1)
    episode = np.exp(-(((hour - UPGRADE_HOUR + 10) / 30) ** 2))
    table["pm25"] *= np.where(table["station"] == "smog", 0.2 + 3 * episode, 0.3)
    table["pm25"] = table["pm25"].round(1).astype(np.float32)
    # At the upgrade, one station has 1 reading, and another has 3 after a gap of over 72 h.
    is_absent = (table["station"] == "first-reading") & (hour < UPGRADE_HOUR - 1)
    is_absent |= (table["station"] == "jump") & hour.between(60, UPGRADE_HOUR - 4)
    return table[~is_absent].reset_index(drop=True)


READINGS = create_readings()


def create_events(first_hour, end_hour):
    rows = READINGS[
        (READINGS["time"] >= format_hour(first_hour)) & (READINGS["time"] < format_hour(end_hour))
    ]
    return json.loads(rows.to_json(orient="records", date_format="iso", double_precision=3))


def send_events_before_upgrade(client):
    weather = {
        "type": "weather",
        "station": "顺义",
        "issued_at": format_hour(UPGRADE_HOUR - 6),
        "time": [format_hour(UPGRADE_HOUR + lead) for lead in range(96)],
        "wind_speed": [2.5] * 96,
    }
    rejected = [
        {"station": "顺义", "time": format_hour(UPGRADE_HOUR - 8), "no2": -999},
        {"station": "顺义", "time": format_hour(UPGRADE_HOUR - 7.5), "pm25": 500},
    ]
    post_events(client, [*create_events(0, UPGRADE_HOUR - 5), *rejected, weather])
    wait_until(lambda: get_json(client, "rejected")["total"] == len(rejected), TIMEOUT_SECONDS)
    wait_until(lambda: get_json(client, "alerts", station="smog")["total"], TIMEOUT_SECONDS)
    wait_until(lambda: get_json(client, "skill")["total"], TIMEOUT_SECONDS)
    # Not waited for, so that the stop finds records in flight.
    post_events(client, create_events(UPGRADE_HOUR - 5, UPGRADE_HOUR))


def list_archived_origins(client):
    period = {"from": format_hour(0), "to": format_hour(END_HOUR), "limit": 500}
    return sorted(
        (station, origin)
        for station in READINGS["station"].unique()
        for origin in get_json(client, "forecasts/origins", station=station, **period)["items"]
    )


@dataclass
class Results:
    forecasts: list
    alerts: list
    rejections: list
    unapplied_messages: str
    windows: dict
    open_alert_ids: list


def finish_run(installation, client):
    """Send the remaining events, and return the outputs once every stage has processed them."""
    post_events(client, create_events(UPGRADE_HOUR, END_HOUR))
    expected_origins = sorted(compute_expected_origins(READINGS))
    wait_until(lambda: list_archived_origins(client) == expected_origins, TIMEOUT_SECONDS)
    for stage in ("alerter", "archiver-readings"):
        wait_until(lambda: has_caught_up(client, stage), TIMEOUT_SECONDS)  # noqa: B023
    alerts = sorted(installation.read_topic("alerts"), key=lambda alert: alert["id"])
    wait_until(lambda: get_json(client, "alerts", history=True)["total"] == len(alerts))
    return Results(
        sorted(installation.read_topic("forecasts"), key=lambda forecast: forecast["id"]),
        alerts,
        sorted(rejection["message"] for rejection in installation.read_topic("rejected")),
        installation.run_command("rejected", "--messages"),
        {
            station: get_json(client, "window", station=station)["values"]
            for station in READINGS["station"].unique()
        },
        sorted(alert["id"] for alert in get_json(client, "alerts")["items"]),
    )


def has_caught_up(client, stage):
    prefix = f'smogcast_stage_lag_records{{stage="{stage}'
    lines = client.get("/metrics").text.splitlines()
    return {float(line.split()[-1]) for line in lines if line.startswith(prefix)} == {0}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    stations_path = directory / "stations.csv"
    stations_path.write_text(
        f"station,latitude,longitude\n{NEIGHBOURS[0]},40.1,116.7\n{NEIGHBOURS[1]},40.9,116.1\n"
    )
    settings = {"stations": stations_path, "retrain": "off", "partitions": 3}
    settings["rules"] = json.dumps({"default": {"probability": 0.35}})  # The default has changed.
    installation = Installation(settings, export_release(directory))
    code = "import smogcast.cli.main as module; print(module.__file__)"
    imported = subprocess.check_output(
        [sys.executable, "-c", code], env=installation.build_environment(), text=True
    )
    assert Path(imported.strip()).is_relative_to(directory)
    return installation


def override_settings(installation, **settings):
    return replace(installation, settings=installation.settings | settings)


@pytest.fixture(scope="module")
def released_home(release, tmp_path_factory):
    """A home whose model store holds a model of each network, and one decision of each command."""
    directory = tmp_path_factory.mktemp("models")
    installation = override_settings(release, home=directory / "home")
    training_path = directory / "training.csv"
    generate_readings(hour_count=24 * 70).to_csv(training_path, index=False)
    names = installation.run_released_commands(
        [
            ["train", training_path, "--network", name, "--steps", "3", "--out", directory / name]
            for name in TRAINED_NETWORKS
        ]
    ).split()
    installation.run_released_commands(
        [
            *(["models", "add", directory / name] for name in TRAINED_NETWORKS),
            ["models", "promote", names[0]],
            ["models", "rollback"],
            ["models", "pin"],
            ["models", "pin", "--off"],
            ["models", "pin"],  # Otherwise the upgrade replaces the released starter.
        ]
    )
    return directory / "home"


@pytest.fixture(scope="module")
def expected(release, tmp_path_factory):
    installation = override_settings(release, home=tmp_path_factory.mktemp("uninterrupted"))
    with installation.run_daemon() as client:
        send_events_before_upgrade(client)
        return finish_run(installation, client)


def test_stored_models_give_the_released_quantiles(release, released_home):
    READINGS.to_csv(readings_path := Path("readings.csv").resolve(), index=False)
    versions = sorted((released_home / "models/pm25/versions").iterdir())
    commands = [["forecast", readings_path, "--model", version] for version in versions]
    installation = override_settings(release, home=Path("home").resolve())
    stations = ["--stations", release.settings["stations"]]
    expected_forecasts = parse_json_lines(installation.run_released_commands(commands))
    forecasts = [
        forecast
        for command in commands
        for forecast in parse_json_lines(invoke_cli(*command, *stations))
    ]
    assert len({forecast["model"] for forecast in forecasts}) == 1 + len(TRAINED_NETWORKS)
    for forecast, expected_forecast in zip(forecasts, expected_forecasts, strict=True):
        assert_same_quantiles(forecast, expected_forecast)


def assert_same_quantiles(forecast, expected_forecast):
    for field in ("id", "model"):
        assert forecast[field] == expected_forecast[field]
    assert forecast["inputs"].items() >= expected_forecast["inputs"].items()
    for select in (lambda message: message, lambda message: message["daily"]):
        np.testing.assert_allclose(
            *(
                [*select(message)["quantiles"].values()]
                for message in (forecast, expected_forecast)
            ),
            atol=0.0101,
        )


def summarize_alert(alert):
    return [alert[field] for field in ("id", "status", "station", "rule", "origin")]


@pytest.mark.parametrize("bus_name", ["embedded", "kafka"])
def test_upgrade_loses_and_repeats_nothing(request, release, released_home, expected, bus_name):
    home = Path(shutil.copytree(released_home, "upgraded")).resolve()
    settings = {"home": home, "topic_prefix": f"test-{uuid.uuid4().hex}"}
    if bus_name == "kafka":
        settings["kafka"] = request.getfixturevalue("kafka_servers")
        settings["redis"] = request.getfixturevalue("redis_url")
    with run_http_receiver() as receiver:
        webhook = {"webhook": receiver.url, "secret": "a secret of 16 bytes", "include_past": True}
        released = override_settings(release, receivers=json.dumps({"signs": webhook}), **settings)
        upgraded = replace(released, release_path=None)

        receiver.get_status = lambda: 503
        with released.run_daemon() as client:
            decisions = get_json(client, "models/decisions")["items"]
            send_events_before_upgrade(client)
            wait_until(lambda: receiver.requests)
        receiver.requests, receiver.get_status = [], lambda: 200

        with upgraded.run_daemon() as client:
            results = finish_run(upgraded, client)
            wait_until(lambda: len(receiver.requests) >= len(results.alerts), TIMEOUT_SECONDS)
            upgraded_decisions = get_json(client, "models/decisions")["items"]
            rejection_count = get_json(client, "rejected")["total"]

    assert list_forecast_keys(results.forecasts) == sorted(compute_expected_origins(READINGS))
    for forecast, expected_forecast in zip(results.forecasts, expected.forecasts, strict=True):
        assert_same_quantiles(forecast, expected_forecast)
    assert [*map(summarize_alert, results.alerts)] == [*map(summarize_alert, expected.alerts)]
    assert spans_upgrade(results.alerts)
    assert sorted(headers["webhook-id"] for headers, _ in receiver.requests) == [
        alert["id"] for alert in expected.alerts
    ]
    assert results.open_alert_ids == expected.open_alert_ids
    assert (results.rejections, rejection_count) == (expected.rejections, 2)
    assert results.unapplied_messages == expected.unapplied_messages != ""
    for station, window in expected.windows.items():
        assert results.windows[station].items() >= window.items()
    for decision, released_decision in zip(upgraded_decisions, decisions, strict=True):
        assert decision.items() >= released_decision.items()

    archived = pd.concat(map(pd.read_parquet, (home / "archive/readings").glob("*.parquet")))
    archived = READINGS[["station", "time"]].merge(archived, how="left", validate="1:1")
    np.testing.assert_allclose(archived[READINGS.columns[2:]], READINGS.iloc[:, 2:], atol=0.001)


def spans_upgrade(alerts):
    """Whether an episode that the release raised has a later message from the working tree."""
    before = {
        alert["episode"] for alert in alerts if alert["origin"] < format_hour(UPGRADE_HOUR - 5)
    }
    return any(
        alert["episode"] in before
        for alert in alerts
        if alert["origin"] >= format_hour(UPGRADE_HOUR)
    )
