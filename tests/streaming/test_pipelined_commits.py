"""A worker that commits each batch of a poll while it processes the next."""

from contextlib import closing
from threading import Event

import pytest

from helpers.forecaster_driver import WindowMeanModel
from helpers.polling import read_topic_events, run_worker_to_end, wait_until
from helpers.synthetic_data import (
    compute_expected_origins,
    create_reading_messages,
    generate_readings,
    list_forecast_keys,
)
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.domain.stations import StationRegistry
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.state.store import RedisStateStore
from smogcast.streaming.topics import FORECASTS
from smogcast.streaming.worker import Worker, WorkerOptions

TABLE = generate_readings(["a"], hour_count=60)
BATCH_SIZE = 10
FOURTH_BATCH_TIME = int(TABLE["time"].iloc[3 * BATCH_SIZE].timestamp())


@pytest.fixture
def stage(bus):
    bus.send(create_reading_messages(TABLE))
    return Forecaster([WindowMeanModel()], StationRegistry())


def replace_fourth_call(monkeypatch, owner, name, replacement):
    """Run `replacement(call)` for the fourth call of a method. `call` runs the original."""
    method, calls = getattr(owner, name), []

    def call_method(*arguments, **options):
        calls.append(lambda: method(*arguments, **options))
        return replacement(calls[-1]) if len(calls) == 4 else calls[-1]()

    monkeypatch.setattr(owner, name, call_method)


def assert_next_worker_completes_forecasts(stage, bus):
    with closing(Worker(stage, bus, WorkerOptions(batch_size=BATCH_SIZE))) as worker:
        run_worker_to_end(worker, bus)
    forecasts = read_topic_events(bus, FORECASTS)
    assert list_forecast_keys(forecasts) == sorted(compute_expected_origins(TABLE))
    coverages = [forecast["inputs"]["coverage"] for forecast in forecasts]
    assert [round(720 * coverage) for coverage in coverages] == list(range(24, 61))


@pytest.mark.parametrize("step", ["start_batch", "commit", "save"])
def test_failure_in_middle_batch_neither_skips_nor_repeats(stage, bus, monkeypatch, step):
    def raise_connection_error(_):
        raise TransientConnectionError

    with closing(Worker(stage, bus, WorkerOptions(batch_size=BATCH_SIZE))) as worker:
        owners = {"start_batch": stage, "commit": worker._subscription, "save": RedisStateStore}
        replace_fourth_call(monkeypatch, owners[step], step, raise_connection_error)
        with pytest.raises(TransientConnectionError):
            run_worker_to_end(worker, bus)
        assert worker._subscription.store.get_offset(bus.get_partition(b"a")) == 3 * BATCH_SIZE
    assert_next_worker_completes_forecasts(stage, bus)


def test_inference_failure_commits_no_later_batch(stage, bus, monkeypatch):
    predict = WindowMeanModel.predict_unchecked

    def fail_in_fourth_batch(model, batch, timezones):
        if FOURTH_BATCH_TIME in batch.origins:
            raise MemoryError
        return predict(model, batch, timezones)

    with closing(Worker(stage, bus, WorkerOptions(batch_size=BATCH_SIZE))) as worker:
        with monkeypatch.context() as patch:
            patch.setattr(WindowMeanModel, "predict_unchecked", fail_in_fourth_batch)
            with pytest.raises(MemoryError):
                run_worker_to_end(worker, bus)
        assert worker._subscription.store.get_offset(bus.get_partition(b"a")) == 3 * BATCH_SIZE
    assert_next_worker_completes_forecasts(stage, bus)


def test_stop_commits_current_batch_and_drops_rest_of_poll(stage, bus, monkeypatch):
    stop = Event()
    replace_fourth_call(monkeypatch, stage, "start_batch", lambda call: stop.set() or call())
    with closing(Worker(stage, bus, WorkerOptions(None, BATCH_SIZE, stop))) as worker:
        wait_until(lambda: worker.run_once(0.05))
    assert len(read_topic_events(bus, FORECASTS)) == 4 * BATCH_SIZE - 23
    assert_next_worker_completes_forecasts(stage, bus)


@pytest.mark.parametrize("settings", ["kafka"], indirect=True)
def test_state_lost_between_batches_is_rewritten(stage, bus, monkeypatch):
    with closing(Worker(stage, bus, WorkerOptions(batch_size=BATCH_SIZE))) as worker:
        store, partition = worker._subscription.store, bus.get_partition(b"a")
        replace_fourth_call(
            monkeypatch,
            worker._subscription,
            "commit",
            lambda call: store.delete_partition(partition) or call(),
        )
        run_worker_to_end(worker, bus)
    assert store.get_offset(partition) == len(TABLE)
    assert_next_worker_completes_forecasts(stage, bus)
