"""Misaligned and misdated readings change no score, training sample or recovered window."""

import json
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from helpers.archives import archive_and_score_forecasts, create_readings_archive
from helpers.fake_bus import SINGLE_PARTITION_BUS
from helpers.forecaster_driver import apply_patches, create_weather_event
from helpers.polling import run_worker_to_end
from helpers.synthetic_data import (
    create_forecast_payload,
    create_perturbed_version,
    format_hour,
    generate_readings,
    get_hour_timestamp,
)
from smogcast.archive.compaction import merge_rows
from smogcast.archive.maintenance import ArchiveMaintenance
from smogcast.archive.observations import build_weather_rows
from smogcast.archive.skill_scores import compute_skill
from smogcast.daemon.archiver.processors import ReadingsArchiver
from smogcast.daemon.forecaster.partition_state import PartitionState
from smogcast.daemon.forecaster.state_restore import rebuild_state
from smogcast.daemon.trainer import job_runner, sampling
from smogcast.daemon.trainer.job_selection import Job
from smogcast.domain.events import parse_message
from smogcast.domain.station_events import StationRetirement
from smogcast.domain.stations import StationRegistry
from smogcast.forecasting.evaluation import model_comparison
from smogcast.model_store import promotion
from smogcast.model_store.store import ModelStore
from smogcast.runtime.settings import Settings
from smogcast.streaming.records import Message
from smogcast.streaming.topics import READINGS
from smogcast.streaming.worker import Worker

redis_streams_only = pytest.mark.parametrize("settings", ["streams"], indirect=True)


def create_readings(hours, pm25, station="a"):
    table = generate_readings([station], len(hours))
    return table.assign(
        time=pd.to_datetime([format_hour(hour) for hour in hours]), pm25=float(pm25)
    )


def archive_events(archive, settings, bus, events):
    values = (json.dumps(event).encode() for event in events)
    bus.send([Message(READINGS, b"a", value) for value in values])
    with closing(Worker(ReadingsArchiver(archive, settings), bus)) as worker:
        run_worker_to_end(worker, bus)
    ArchiveMaintenance(archive).compact_tables()
    ArchiveMaintenance(archive).score_forecasts()


@pytest.mark.parametrize(("phase", "other_phase"), [(0, 0.5), (0.5, 0), (0.5, 0.75)])
def test_skill_ignores_misaligned_readings(phase, other_phase):
    create_readings_archive(create_readings(np.arange(80) + phase, 40))
    archive = create_readings_archive(create_readings(np.arange(90) + other_phase, 500))
    archive_and_score_forecasts(archive, [create_forecast_payload("a", 30 + phase, 41)])
    (score,) = compute_skill(archive, "model", pollutant="pm25")
    assert (score.hours, score.mae, score.coverage, score.persistence_mae) == (48, 1, 1, 0)


def test_scores_without_scoring_version_are_recomputed():
    archive = create_readings_archive(create_readings(np.arange(80), 40))
    archive_and_score_forecasts(archive, [create_forecast_payload("a", 30, 41)])
    (path,) = archive.skill_table.directory.glob("*.parquet")
    rows = archive.skill_table.read()
    wrong_errors = pa.array([[459.0] * 48], rows["error"].type)
    column = rows.schema.get_field_index("error")
    archive.skill_table.write(path, rows.set_column(column, "error", wrong_errors))
    (archive.work_directory / "scoring_version.json").unlink(missing_ok=True)
    assert compute_skill(archive, "model", pollutant="pm25")[0].mae == 459
    ArchiveMaintenance(archive).score_forecasts()
    assert compute_skill(archive, "model", pollutant="pm25")[0].mae == 1


@redis_streams_only
def test_correction_older_than_window_is_archived_and_rescored(settings, bus):
    archive = create_readings_archive(create_readings(np.arange(24 * 45), 40))
    archive_and_score_forecasts(
        archive, [create_forecast_payload("a", hour, 40) for hour in (30, 24 * 44)]
    )
    archive_events(archive, settings, bus, [{"station": "a", "time": format_hour(31), "pm25": 88}])
    corrected = archive.read_readings(get_hour_timestamp(31), get_hour_timestamp(31))
    assert corrected["pm25"].tolist() == [88]
    assert [score.mae for score in compute_skill(archive, "day", pollutant="pm25")] == [1, 0]


@redis_streams_only
def test_isolated_dates_share_a_file_and_stay_correctable(settings, bus):
    archive, day_count = create_readings_archive(create_readings(np.arange(48), 40)), 200
    hours = [24 * (day - 7000) for day in range(day_count)]
    events = [{"station": "a", "time": format_hour(hour), "pm25": 1} for hour in hours]
    archive_events(
        archive, settings, bus, events + [create_weather_event(hour, 1) for hour in hours]
    )
    assert len(list(archive.directory.glob("readings/*"))) == 3
    assert len(list(archive.directory.glob("weather/*"))) == 1

    # A second hour gives that day a file, and the first hour is still stored once.
    later = [{"station": "a", "time": format_hour(hours[5] + hour), "pm25": 2} for hour in (1, 0)]
    archive_events(archive, settings, bus, later)
    stored = pd.read_parquet(archive.directory / "readings")
    assert len(stored) == 48 + day_count + 1
    day = archive.read_readings(get_hour_timestamp(hours[5]), get_hour_timestamp(hours[5] + 23))
    assert day["pm25"].tolist() == [2, 2]


@redis_streams_only
def test_hourly_arrivals_go_to_daily_files(settings, bus):
    archive = create_readings_archive(create_readings(np.arange(24), 40))
    archive_events(archive, settings, bus, [{"station": "a", "time": format_hour(24), "pm25": 1}])
    names = sorted(path.name for path in archive.directory.glob("readings/*"))
    assert names == ["2020-03-01-0000.parquet", "2020-03-02-0000.parquet"]


@pytest.mark.parametrize("old_hours", [[-24 * 7000], [-24 * 1400], [-24 * 1400, -24 * 1400 + 1]])
def test_old_dates_do_not_shrink_training_sample(old_hours):
    stations = [f"s{number:02}" for number in range(60)]
    create_readings_archive(generate_readings(stations, 48))
    archive = create_readings_archive(create_readings(old_hours, 40, "s00"))
    history, _ = sampling.sample_training_data(
        archive, "pm25", get_hour_timestamp(-24 * 1460), get_hour_timestamp(47)
    )
    assert history.stations == stations


def test_training_sample_omits_retired_station():
    archive, end = (
        create_readings_archive(generate_readings(["a", "b"], 48)),
        get_hour_timestamp(47),
    )
    ledger = archive.ledger_file.read().apply_event(StationRetirement(station="a"), end, 0)
    archive.ledger_file.write(ledger)
    assert sampling.sample_history(archive, "pm25", 0, end).stations == ["b"]


def test_training_sample_has_only_valid_readings():
    valid_hours = np.arange(48) + 0.5
    create_readings_archive(create_readings(valid_hours, 40))
    archive = create_readings_archive(create_readings([-500.5, *range(60)], 500))
    archive_and_score_forecasts(archive, [create_forecast_payload("a", 30.5, 40)])
    history, _ = sampling.sample_training_data(archive, "pm25", 0, get_hour_timestamp(60))
    assert history.times.tolist() == [get_hour_timestamp(hour) for hour in valid_hours]


def test_rebuilt_window_has_only_valid_readings():
    create_readings_archive(create_readings(np.arange(48), 40))
    archive = create_readings_archive(create_readings([10.5, 47.5, 500], 500))
    archive_and_score_forecasts(archive, [create_forecast_payload("a", 47, 40)])
    patches = rebuild_state({}, archive, (), SINGLE_PARTITION_BUS, StationRegistry())[0]
    window = PartitionState(apply_patches({}, patches)).stations["a"].window
    assert window.newest_time == get_hour_timestamp(47)
    assert window.to_array(window.newest_time)[-48:, 0].tolist() == [40] * 48


def test_model_comparison_uses_newest_weather_run_at_each_origin(monkeypatch):
    archive = create_readings_archive(generate_readings(["a"], 24 * 6))
    store = ModelStore(Settings().models_url, "pm25")
    runs = [
        parse_message(json.dumps(create_weather_event(hour / 2, 1)).encode())
        for hour in range(48 * 6)
    ]
    merge_rows(archive.weather_table, build_weather_rows(runs)[0])
    for seed in (1, 2):
        promotion.promote_version(store, store.add_version(create_perturbed_version(seed), ""), "")

    class ComparisonStartedError(Exception):
        pass

    def capture_inputs(_champion, _predecessor, _history, runs, _stations, origins):
        raise ComparisonStartedError(runs, origins)

    monkeypatch.setattr(job_runner, "deserialize_predictor", lambda version: version)
    monkeypatch.setattr(model_comparison.ModelComparison, "from_backtests", capture_inputs)
    job = Job("probation", get_hour_timestamp(24 * 6), 4)
    with pytest.raises(ComparisonStartedError) as raised:
        job_runner.JobRunner(job, archive, store, Settings()).evaluate_rollback()
    runs, origins = raised.value.args
    selected = runs.select_runs(origins.stations, origins.times)
    assert [run.issued_at for run in selected] == origins.times.tolist()
