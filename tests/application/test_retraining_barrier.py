"""`smogcast replay --pause-for-retraining`, with a trainer that only inspects the archive."""

from functools import partial
from threading import Event

from helpers.commands import invoke_cli
from helpers.forecaster_driver import WindowMeanModel
from helpers.pipeline import export_settings
from helpers.synthetic_data import format_hour, generate_readings, get_hour_timestamp
from helpers.web import run_in_thread
from smogcast.application.factories import connect_bus
from smogcast.application.replay import retraining_barrier
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.daemon.trainer.supervisor import Trainer
from smogcast.domain.stations import StationRegistry
from smogcast.streaming.reconnect import run_stage


def test_each_job_sees_all_readings_and_forecasts_up_to_its_origin(settings, monkeypatch):
    jobs = []

    def record_job(trainer, origin, wait):
        tables = trainer.archive.readings_table, trainer.archive.forecasts_table
        jobs.append((origin, *(len(table.read()) for table in tables)))

    monkeypatch.setattr(Trainer, "run_due_jobs", record_job)
    monkeypatch.setattr(retraining_barrier, "POLL_INTERVAL_SECONDS", 0)
    export_settings(monkeypatch, settings, retrain="0 3 * * *")
    settings.archive_directory.mkdir(parents=True)
    generate_readings(list("abcd"), 60).to_parquet("readings.parquet")
    stage, stop = Forecaster([WindowMeanModel()], StationRegistry()), Event()
    with run_in_thread(partial(run_stage, stage, partial(connect_bus, settings), stop, None), stop):
        invoke_cli(
            "replay", "readings.parquet", "--from", format_hour(24), "--pause-for-retraining"
        )
    assert jobs == [
        (get_hour_timestamp(hour), 4 * (hour + 1), 4 * (hour - 23)) for hour in (27, 51)
    ]
