"""Rebuilding the forecaster's state from a snapshot and the log's tail."""

import json
from contextlib import closing

import pytest

from helpers.forecaster_driver import WindowMeanModel, create_hourly_readings, create_weather_event
from helpers.polling import read_topic_events, run_worker_to_end, wait_until
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.domain.stations import StationRegistry
from smogcast.streaming.records import Checkpoint, Message, Patch, StoredState
from smogcast.streaming.state import snapshots as snapshots_module
from smogcast.streaming.state.snapshots import SnapshotDirectory
from smogcast.streaming.topics import FORECASTER, FORECASTS, READINGS
from smogcast.streaming.worker import Worker, WorkerOptions

pytestmark = pytest.mark.parametrize("settings", ["kafka"], indirect=True)


@pytest.fixture
def store(bus):
    return bus.open_store(FORECASTER, READINGS)


def test_snapshot_and_tail_reproduce_lost_state(bus, store, tmp_path):
    stage, snapshots = (
        Forecaster([WindowMeanModel()], StationRegistry()),
        SnapshotDirectory(tmp_path),
    )
    partition = bus.get_partition(b"a")
    with closing(Worker(stage, bus)) as worker:
        for start_hour in (0, 30):
            snapshots.save_snapshot(store, partition)
            events = [create_weather_event(start_hour, 3)]
            events += create_hourly_readings(start_hour, start_hour + 30)
            bus.send([Message(READINGS, b"a", json.dumps(event).encode()) for event in events])
            run_worker_to_end(worker, bus)
    expected = store.load(partition)
    store.delete_partition(partition)
    with closing(Worker(stage, bus, WorkerOptions(snapshots))) as worker:
        counts = []
        wait_until(
            lambda: counts.append(worker.run_once(0.05)) or store.get_offset(partition) == 62
        )
    assert (store.load(partition), sum(counts)) == (expected, 31)
    assert len(read_topic_events(bus, FORECASTS)) == 60 - 23


def test_snapshot_with_corrupt_entry_is_replaced_by_log_replay(bus, store, forecaster, tmp_path):
    snapshots, partition = SnapshotDirectory(tmp_path), bus.get_partition(b"a")
    events = create_hourly_readings(0, 30)
    bus.send([Message(READINGS, b"a", json.dumps(event).encode()) for event in events])
    with closing(Worker(forecaster, bus)) as worker:
        run_worker_to_end(worker, bus)
    expected = store.load(partition)
    store.save(Checkpoint(partition, 30, 30, [Patch("window:a", None, b"corrupt")]))
    snapshots.save_snapshot(store, partition)
    store.delete_partition(partition)
    with closing(Worker(forecaster, bus, WorkerOptions(snapshots))) as worker:
        wait_until(lambda: not worker.run_once(0.05) and store.get_offset(partition) == 30)
    assert store.load(partition) == expected


def test_snapshot_is_saved_when_due_and_ignored_unless_valid(store, tmp_path, monkeypatch):
    snapshots, state = SnapshotDirectory(tmp_path / "snapshots"), StoredState(6000, {"a:b": b"c"})
    store.save(Checkpoint(0, None, 4000, [Patch("a:b", None, b"c")]))
    assert list(snapshots.save_due_snapshots(store, 3)) == []
    store.save(Checkpoint(0, 4000, 6000, []))
    assert [list(snapshots.save_due_snapshots(store, 3)) for _ in range(2)] == [[0], []]
    assert snapshots.load_snapshot(store, 0, 6000) == state
    assert snapshots.load_snapshot(store, 0, 5999) == StoredState()
    for target, name, value in (
        (store, "source_id", store.source_id.replace("3 partitions", "4 partitions")),
        (snapshots_module, "MAX_AGE_SECONDS", -1),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            assert snapshots.load_snapshot(store, 0, 6000) == StoredState()
    (path,) = (tmp_path / "snapshots").iterdir()
    content = path.read_bytes()
    for damaged in (content[:5], content[:-1], content[:-5] + b"d" + content[-4:]):
        path.write_bytes(damaged)
        assert snapshots.load_snapshot(store, 0, 6000) == StoredState()


def test_snapshot_of_changing_partition_is_skipped_after_one_read(store, tmp_path, monkeypatch):
    store.save(Checkpoint(0, None, 6000, [Patch("a:b", None, b"c")]))
    fetch_entries = store._fetch_entries

    def fetch_during_commit(partition):
        offset = store.get_offset(partition)
        store.save(Checkpoint(partition, offset, min(offset + 1, 6100), []))
        return fetch_entries(partition)

    monkeypatch.setattr(store, "_fetch_entries", fetch_during_commit)
    assert list(SnapshotDirectory(tmp_path).save_due_snapshots(store, 1)) == []
    assert store.get_offset(0) == 6001
