"""Other pollutants, windows and horizons, from training to the API."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from helpers.archives import archive_and_score_forecasts, create_readings_archive
from helpers.commands import build_cli_environment, invoke_cli, parse_json_lines, run_cli_process
from helpers.fake_bus import SINGLE_PARTITION_BUS
from helpers.forecaster_driver import (
    ForecasterDriver,
    WindowMeanModel,
    apply_patches,
    create_reading,
)
from helpers.polling import read_topic_events, run_worker_to_end, wait_until
from helpers.synthetic_data import (
    compute_expected_origins,
    create_forecast_payload,
    create_reading_messages,
    format_hour,
    generate_readings,
    get_hour_timestamp,
    list_forecast_keys,
)
from helpers.web import CURRENT_HOUR, serve_api
from smogcast.application.factories import open_model_store
from smogcast.archive.maintenance import ArchiveMaintenance
from smogcast.archive.observations import build_reading_rows
from smogcast.archive.skill_scores import compute_skill
from smogcast.daemon.alerter.processor import Alerter
from smogcast.daemon.forecaster.partition_state import PartitionState
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.daemon.forecaster.state_restore import rebuild_state
from smogcast.daemon.trainer.job_runner import execute_job
from smogcast.daemon.trainer.job_selection import Job
from smogcast.domain.events import parse_message
from smogcast.domain.stations import StationRegistry
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History
from smogcast.forecasting.data.training_dataset import TrainingDataset
from smogcast.forecasting.task import ForecastTask
from smogcast.model_store.model_directory import load_predictor
from smogcast.runtime.settings import load_settings
from smogcast.runtime.settings.alerts import AlertSettings
from smogcast.streaming.records import Message, Record
from smogcast.streaming.topics import FORECASTS
from smogcast.streaming.worker import Worker

redis_streams_only = pytest.mark.parametrize("settings", ["streams"], indirect=True)
TABLE = generate_readings(hour_count=1100)


@pytest.fixture(scope="module")
def ozone_model_path(tmp_path_factory):
    """An O₃ model with a 48-hour window and a 70-hour horizon, trained without PM2.5."""
    directory = tmp_path_factory.mktemp("ozone")
    TABLE.drop(columns="pm25").to_parquet(readings_path := directory / "readings.parquet")
    options = "--pollutant", "o3", "--window", 48, "--horizon", 70, "--steps", 60
    model_path = directory / "model"
    invoke_cli("train", readings_path, *options, "--until", format_hour(900), "--out", model_path)
    return model_path


@pytest.mark.slow
def test_model_forecasts_its_pollutant_over_its_horizon(ozone_model_path):
    TABLE.to_parquet("readings.parquet")
    inputs = "readings.parquet", "--model", ozone_model_path
    forecast, _ = parse_json_lines(invoke_cli("forecast", *inputs, "--until", format_hour(1000)))
    assert (forecast["pollutant"], len(forecast["daily"]["dates"])) == ("o3", 2)
    observed = TABLE[TABLE["station"] == "a"]["o3"].to_numpy()[1001:1071]
    assert np.abs(forecast["quantiles"]["q50"] - observed).mean() < observed.std() / 2
    invoke_cli("backtest", *inputs, "--from", format_hour(900), "--out", "backtest.csv")
    assert "O₃ forecasts" in Path("backtest.html").read_text()


@pytest.mark.slow
def test_model_ignores_hours_before_its_window(ozone_model_path):
    model = load_predictor(ozone_model_path)
    task = ForecastTask("pm25", horizon=70)
    dataset = TrainingDataset(History(TABLE, "pm25"), WeatherArchive(), task)

    def forecast(changed_hour_count):
        batch = dataset.create_batch(np.array([1000]), np.random.default_rng(0))[0]
        batch.windows[:, :changed_hour_count] *= 2
        return model.predict(batch, ["UTC"]).hourly

    np.testing.assert_array_equal(forecast(0), forecast(720 - 48))
    assert not np.array_equal(forecast(0), forecast(720 - 47))


def test_each_pollutant_is_forecast_once_when_its_value_arrives():
    driver = ForecasterDriver(WindowMeanModel(), SINGLE_PARTITION_BUS, StationRegistry())
    driver.stage.swap_model(WindowMeanModel("o3"))

    def assert_forecasts(events, *expected):
        keys = [(forecast["pollutant"], forecast["origin"]) for forecast in driver.send(*events)]
        assert keys == [(pollutant, format_hour(hour)) for pollutant, hour in expected]

    assert_forecasts([create_reading(hour, o3=50 + hour) for hour in range(24)], ("o3", 23))
    assert_forecasts([create_reading(hour, pm25=20 + hour) for hour in range(24)], ("pm25", 23))
    assert_forecasts(
        [create_reading(24, pm25=5, no2=9), create_reading(25, pm25=6)], ("pm25", 24), ("pm25", 25)
    )
    assert_forecasts([create_reading(24, o3=7), create_reading(24, o3=8, pm25=9)], ("o3", 24))
    assert_forecasts([create_reading(26, o3=9, pm25=1)], ("pm25", 26), ("o3", 26))
    ids = [json.loads(message.value)["id"] for message in driver.list_outputs(FORECASTS)]
    assert len(set(ids)) == len(ids)


@redis_streams_only
@pytest.mark.slow
def test_daemon_serves_each_pollutant_with_its_champion(settings, bus, spawn, ozone_model_path):
    env = build_cli_environment(settings, pollutants="pm25,o3")
    version = invoke_cli("models", "add", ozone_model_path).strip()
    invoke_cli("models", "promote", version)
    assert version in invoke_cli("models", "list", "--pollutant", "o3")
    assert version not in invoke_cli("models", "list")

    table = generate_readings(hour_count=60, missing_fraction=0.1)
    spawn("run", "--role", "forecaster", env=env)
    bus.send(create_reading_messages(table))
    expected_origins = {
        "pm25": compute_expected_origins(table),
        "o3": compute_expected_origins(table.assign(pm25=table["o3"])),
    }
    expected_count = sum(map(len, expected_origins.values()))
    wait_until(lambda: len(read_topic_events(bus, FORECASTS)) >= expected_count)
    events = read_topic_events(bus, FORECASTS)
    for pollutant, origins in expected_origins.items():
        forecasts = [event for event in events if event["pollutant"] == pollutant]
        assert list_forecast_keys(forecasts) == sorted(origins)
        champion = open_model_store(settings, pollutant).read_state().champion
        assert {forecast["model"] for forecast in forecasts} == {champion}


@redis_streams_only
def test_second_replay_with_added_pollutant_forecasts_only_that_pollutant(settings, bus):
    table, env = generate_readings("a", 40), build_cli_environment(settings)
    table.drop(columns="o3").to_csv("first.csv", index=False)
    table.to_csv("second.csv", index=False)
    stage = Forecaster([WindowMeanModel(), WindowMeanModel("o3")], StationRegistry())
    with closing(Worker(stage, bus)) as worker:
        for path in ("first.csv", "second.csv", "second.csv"):
            result = run_cli_process("replay", path, "--from", format_hour(30), env=env)
            run_worker_to_end(worker, bus)
    assert "no hour gets a forecast" in result.stderr
    pollutants = [forecast["pollutant"] for forecast in read_topic_events(bus, FORECASTS)]
    assert pollutants == ["pm25"] * 10 + ["o3"] * 10


@pytest.mark.slow
def test_retraining_keeps_pollutant_window_and_horizon(ozone_model_path):
    create_readings_archive(generate_readings(hour_count=2400))
    settings = load_settings(model=ozone_model_path, retrain_steps=4)
    store = open_model_store(settings, "o3")
    execute_job(Job("demand", get_hour_timestamp(2400)), settings, "o3")
    tasks = [manifest.task for manifest in store.list_manifests()]
    assert tasks == [ForecastTask("o3", 48, 70)] * 2


def test_forecast_is_scored_against_its_pollutant_over_its_horizon():
    table = generate_readings("a", 200).assign(pm25=np.float32(10), o3=np.float32(100))
    archive = create_readings_archive(table[:2])
    ozone_forecast = create_forecast_payload("a", 0, [97] * 144, "ozone", pollutant="o3")
    archive_and_score_forecasts(archive, [create_forecast_payload("a", 0, 11), ozone_forecast])
    for late_rows in (table[:120], table[120:]):
        readings = [parse_message(message.value) for message in create_reading_messages(late_rows)]
        records = [Record(0, offset, 1, None, b"") for offset in late_rows.index]
        write_ahead_log = archive.get_write_ahead_log(archive.readings_table)
        write_ahead_log.append("log", records, build_reading_rows(readings))
        ArchiveMaintenance(archive).compact_tables()
        ArchiveMaintenance(archive).score_forecasts()
    for pollutant, expected in (("pm25", ("a", 48, 1)), ("o3", ("a", 144, 3))):
        (score,) = compute_skill(archive, "station", pollutant=pollutant)
        assert score[:3] == expected


def test_rebuilt_window_has_last_origin_of_each_pollutant():
    archive = create_readings_archive(generate_readings("a", 40))
    ozone_forecast = create_forecast_payload("a", 30, 5, pollutant="o3")
    archive_and_score_forecasts(archive, [create_forecast_payload("a", 39, 5), ozone_forecast])
    patches = rebuild_state({}, archive, (), SINGLE_PARTITION_BUS, StationRegistry())[0]
    origins = PartitionState(apply_patches({}, patches)).stations["a"].window.origins
    assert origins == [get_hour_timestamp(39), 0, 0, 0, 0, get_hour_timestamp(30)]


@pytest.mark.parametrize(("pollutant", "expected_count"), [("pm25", 1), ("co", 0)])
def test_alerter_raises_alerts_only_for_pm25(pollutant, expected_count):
    stage = Alerter(AlertSettings(), StationRegistry())
    record = Record(0, 0, 1, b"a", create_forecast_payload("a", 0, 900, pollutant=pollutant))
    states = {0: stage.restore_state({})}
    outputs = stage.process_batch([record], states, SINGLE_PARTITION_BUS, publish=True)
    assert len(outputs) == expected_count


@redis_streams_only
def test_api_separates_pollutants_and_serves_24_hour_horizon(settings, bus):
    payloads = {
        "pm25": create_forecast_payload("a", CURRENT_HOUR, [20] * 24),
        "o3": create_forecast_payload("a", CURRENT_HOUR, 150, pollutant="o3"),
    }
    with serve_api(settings, "latest") as client:

        def fetch_latest(pollutant):
            parameters = {"station": "a", "pollutant": pollutant}
            return client.get("forecasts/latest", params=parameters).content

        bus.send([Message(FORECASTS, b"a", payload) for payload in payloads.values()])
        wait_until(
            lambda: {pollutant: fetch_latest(pollutant) for pollutant in payloads} == payloads
        )
        assert client.get("stations").json()["items"][0]["days"][0]["pollutant"] == "o3"
        overview = client.get("stations", params={"pollutant": "pm25"}).json()
    (station,) = overview["items"]
    assert [day["concentration"] for day in station["days"]] == [20]
    assert sum(overview["by_level"]) == 0
