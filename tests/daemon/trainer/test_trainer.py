"""Retraining, promotion and rollback, and the subprocess in which jobs run."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np
import psutil
import pytest

from helpers.archives import create_readings_archive
from helpers.commands import build_cli_environment, invoke_cli, run_cli_process
from helpers.polling import read_topic_events, wait_until
from helpers.synthetic_data import (
    compute_expected_origins,
    create_perturbed_version,
    format_hour,
    generate_readings,
    get_hour_timestamp,
    list_forecast_keys,
)
from smogcast.application.factories import connect_bus, open_model_store
from smogcast.daemon.trainer import sampling
from smogcast.daemon.trainer.job_runner import execute_job
from smogcast.daemon.trainer.job_selection import Job
from smogcast.daemon.trainer.supervisor import Trainer
from smogcast.domain.errors import SmogcastError
from smogcast.domain.variables import VARIABLES
from smogcast.forecasting.data.training_dataset import TrainingDataset
from smogcast.model_store.model_directory import read_manifest, save_artifact
from smogcast.model_store.promotion import pin_version, promote_version
from smogcast.model_store.serialization import serialize_predictor
from smogcast.runtime.settings import Settings
from smogcast.streaming.topics import FORECASTS

JOB_HOUR = 24 * 80
READINGS = generate_readings(["a", "b", "c", "d"], hour_count=JOB_HOUR + 200, missing_fraction=0.02)
JOB = Job("demand", get_hour_timestamp(JOB_HOUR))


@pytest.fixture
def trainer_settings(monkeypatch):
    """Settings for short trainings, whose archive holds `READINGS`."""
    monkeypatch.setenv("SMOGCAST_RETRAIN_STEPS", "30")
    create_readings_archive(READINGS)
    return Settings()


@pytest.fixture
def store(trainer_settings):
    return open_model_store(trainer_settings, "pm25")


@pytest.fixture
def weak_model_path(starter):
    """A model whose intervals are far too wide, so that any retraining improves on it."""
    calibration = starter.calibration | {"hourly": starter.calibration["hourly"] * 3}
    save_artifact(serialize_predictor(replace(starter, calibration=calibration), []), Path("weak"))
    return Path("weak").resolve()


def create_trainer(settings, **overrides):
    return Trainer(settings.model_copy(update=overrides), Event(), "pm25")


def find_job_process():
    command = [sys.executable, "-P", "-m", "smogcast.runtime.processes"]
    for process in psutil.Process().children(recursive=True):
        if process.status() != psutil.STATUS_ZOMBIE and process.cmdline() == command:
            return process
    return None


@pytest.mark.slow
def test_challenger_trained_on_shuffled_targets_is_refused(
    trainer_settings, store, monkeypatch, starter
):
    create_batch = TrainingDataset.create_batch

    def create_shuffled_batch(self, indices, rng, *arguments):
        inputs, targets = create_batch(self, indices, rng, *arguments)
        return inputs, rng.permutation(targets)

    monkeypatch.setattr(TrainingDataset, "create_batch", create_shuffled_batch)
    execute_job(JOB, trainer_settings, "pm25")
    decision = store.read_decisions()[-1]
    assert (decision.action, store.read_state().champion) == ("refuse", starter.name)
    assert "the champion" in decision.reason
    scores = store.read_manifest(decision.version).scores
    assert scores["pinball"] > scores["champion_pinball"]


@pytest.mark.slow
def test_retraining_ignores_later_readings_and_respects_pins_and_rollbacks(
    trainer_settings, weak_model_path
):
    store = open_model_store(trainer_settings.model_copy(update={"model": weak_model_path}), "pm25")
    pin_version(store, store.read_state().champion, "")
    execute_job(JOB, trainer_settings, "pm25")
    first = store.read_decisions()[-1]
    assert first.reason.startswith("Passed the gate, but")
    manifest = store.read_manifest(first.version)
    assert (manifest.parent, manifest.scores["days"]) == (store.read_state().champion, 28)
    assert manifest.trained_on[0].last.timestamp() == JOB.as_of - 28 * 86_400

    invoke_cli("models", "pin", "--off")
    invoke_cli("models", "promote", first.version)
    invoke_cli("models", "rollback")
    later_readings = READINGS[READINGS["time"] > format_hour(JOB_HOUR)].copy()
    later_readings[list(VARIABLES)] *= 0.5
    create_readings_archive(later_readings)
    execute_job(JOB, trainer_settings, "pm25")
    second = store.read_decisions()[-1]
    assert (second.action, second.version) == ("refuse", first.version)
    assert "rolled back" in second.reason
    assert second.reason.partition(": ")[2] == first.reason.partition(": ")[2]


@pytest.mark.slow
def test_retraining_with_nan_loss_records_failure_and_adds_no_version(trainer_settings, store):
    name = store.add_version(create_perturbed_version(1, relative_noise=np.nan), "")
    promote_version(store, name, "")
    manifests = store.list_manifests()
    execute_job(JOB, trainer_settings, "pm25")
    decision = store.read_decisions()[-1]
    assert (decision.action, store.list_manifests()) == ("fail", manifests)
    assert "not a number" in decision.reason


@pytest.mark.parametrize(
    ("day", "expected_reason"),
    [(-1, "no PM2.5"), (15, "requires 21"), (40, "30 days with few gaps. The latest 28")],
)
def test_retrain_with_insufficient_data_records_wait(trainer_settings, day, expected_reason):
    output = invoke_cli("retrain", "--as-of", format_hour(24 * day))
    assert output.startswith("wait: ")
    assert expected_reason in output


def test_retrain_with_empty_archive_suggests_backfill():
    with pytest.raises(SmogcastError, match="--backfill"):
        invoke_cli("retrain")


@pytest.mark.parametrize(("width_factor", "expected_action"), [(1.05, "keep"), (4, "rollback")])
def test_rollback_evaluation_rolls_back_only_much_worse_champion(
    trainer_settings, store, starter, width_factor, expected_action
):
    calibration = starter.calibration | {"hourly": starter.calibration["hourly"] * width_factor}
    name = store.add_version(serialize_predictor(replace(starter, calibration=calibration), []), "")
    promote_version(store, name, "")
    execute_job(Job("probation", JOB.as_of, served_days=7), trainer_settings, "pm25")
    assert store.read_decisions()[-1].action == expected_action
    assert store.read_state().champion == (name if expected_action == "keep" else starter.name)


def test_sample_size_is_independent_of_archive_size(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_STATION_HOURS", 8000)
    shapes = []
    for station_count in (10, 40):
        readings = generate_readings([f"s{index}" for index in range(station_count)], 100)
        archive = create_readings_archive(readings, Path(f"archive-{station_count}"))
        history, _ = sampling.sample_training_data(archive, "pm25", 0, get_hour_timestamp(100))
        shapes.append(history.values.shape)
    assert shapes[0] == shapes[1]


def test_killed_job_process_records_failure_and_adds_no_version(trainer_settings, store):
    version_paths = sorted(Path(trainer_settings.models_url).rglob("versions/**/*"))
    with ThreadPoolExecutor(1) as executor:
        slow_trainer = create_trainer(trainer_settings, retrain_steps=10_000)
        future = executor.submit(slow_trainer.run_job, lambda: JOB, wait=True)
        process = wait_until(find_job_process)
        assert process.nice() >= min(19, psutil.Process().nice() + 10)
        assert create_trainer(trainer_settings).run_job(lambda: JOB, wait=False) is None
        wait_until(lambda: process.cpu_times().user > 6, 120)
        process.send_signal(signal.SIGKILL)
        (decision,) = future.result()
    assert (decision.action, decision.reason) == ("fail", "The trainer was killed by SIGKILL.")
    assert sorted(Path(trainer_settings.models_url).rglob("versions/**/*")) == version_paths
    assert create_trainer(trainer_settings).run_job(lambda: None, wait=False) == []


def test_job_process_exceeding_timeout_is_killed(trainer_settings, store):
    trainer = create_trainer(trainer_settings, retrain_timeout_minutes=0.005)
    (decision,) = trainer.run_job(lambda: JOB, wait=True)
    assert (decision.action, find_job_process()) == ("fail", None)
    assert "timed out: retrain_timeout_minutes=0.005" in decision.reason


def test_job_process_exits_with_parent_and_records_no_decision(store, spawn):
    parent = spawn("retrain", env=build_cli_environment())
    process = wait_until(find_job_process)
    parent.kill()
    wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    assert [decision.action for decision in store.read_decisions()] == ["add", "promote"]


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["kafka"], indirect=True)
def test_replay_paused_for_retraining_swaps_model_at_scheduled_event_time(
    settings, spawn, weak_model_path
):
    readings = READINGS[READINGS["time"] <= format_hour(JOB_HOUR + 30)]
    readings.to_parquet("readings.parquet")
    fire_time, first_origin = format_hour(JOB_HOUR), format_hour(JOB_HOUR - 5)
    env = build_cli_environment(settings, retrain=f"0 0 {fire_time[8:10]} * *", retrain_steps=30)
    env |= {"KERAS_BACKEND": "jax", "SMOGCAST_MODEL": str(weak_model_path)}
    spawn("run", "--role", "forecaster,archiver,trainer", env=env)
    for options in (
        ["--backfill", "--to", format_hour(1200)],
        ["--from", first_origin, "--pause-for-retraining"],
    ):
        result = run_cli_process("replay", "readings.parquet", *options, env=env)
        assert result.returncode == 0, result.stderr

    decisions = open_model_store(settings, "pm25").read_decisions()
    (decision,) = (decision for decision in decisions if decision.as_of)
    assert (decision.action, decision.trigger) == ("promote", "schedule")
    assert decision.as_of.timestamp() == JOB.as_of
    expected = sorted(key for key in compute_expected_origins(readings) if key[1] >= first_origin)
    with closing(connect_bus(settings)) as bus:
        wait_until(lambda: len(read_topic_events(bus, FORECASTS)) >= len(expected))
        forecasts = read_topic_events(bus, FORECASTS)
    assert list_forecast_keys(forecasts) == expected
    assert {(forecast["origin"] > fire_time, forecast["model"]) for forecast in forecasts} == {
        (False, read_manifest(weak_model_path).name),
        (True, decision.version),
    }
