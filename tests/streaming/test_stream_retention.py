"""The embedded bus's bounds on Redis memory, and the segments that it spills to disk."""

import os
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from helpers.commands import build_cli_environment, invoke_cli, parse_json_lines
from helpers.forecaster_driver import WindowMeanModel
from helpers.polling import run_worker_to_end
from smogcast.application.factories import connect_bus
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.domain.errors import CorruptStateError
from smogcast.domain.stations import StationRegistry
from smogcast.runtime.failures import get_failures
from smogcast.runtime.threads import run_in_daemon_thread
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.records import Checkpoint, Message
from smogcast.streaming.redis_streams.retention import StreamLimits
from smogcast.streaming.redis_streams.stream_log import StreamLog
from smogcast.streaming.topics import ALERTS, FORECASTS, READINGS, REJECTED, RETENTION_DAYS
from smogcast.streaming.worker import Worker

pytestmark = pytest.mark.parametrize("settings", ["streams"], indirect=True)
MIB = 2**20


@pytest.fixture(autouse=True)
def _skip_startup_period(bus):
    stream_names = [bus.get_topic_name(topic) for topic in (READINGS, FORECASTS, ALERTS, REJECTED)]
    for name in stream_names:
        bus.client.set(f"{name}.since", 0)
    yield
    bus.client.unlink(*stream_names)


@pytest.fixture
def small_limits(bus):
    bus.limits = StreamLimits(
        max_stream_bytes=dict.fromkeys(RETENTION_DAYS, 20_000),
        max_excess_bytes=50_000,
        max_segment_records=30,
        backpressure_timeout_seconds=0,
        startup_seconds=0,
    )


def create_messages(topic, count, size_bytes=1000, first=0):
    numbers = range(first, first + count)
    return [Message(topic, b"a", (b"%d" % number).ljust(size_bytes)) for number in numbers]


def get_size_bytes(bus, topic):
    return bus.client.memory_usage(bus.get_topic_name(topic), samples=0)


def list_segment_files(bus):
    return sorted(bus.settings.home.glob("streams/*/*.segment"))


def consume_all(bus, stage, topic):
    """Subscribe, read to the end, commit and close. Return the values as integers."""
    with closing(bus.subscribe(stage, topic)) as subscription:
        previous_offset = subscription.store.get_offset(0)
        subscription.seek(0, subscription.poll(0).assigned[0])
        records, end_offset = [], bus.get_end_offsets(topic)[0]
        while not records or records[-1].offset + 1 < end_offset:
            records += subscription.poll(0).records
        subscription.commit([], {0: end_offset}, [Checkpoint(0, previous_offset, end_offset, [])])
    return [int(record.value) for record in records]


def expire_group_keys(bus, *suffixes):
    for suffix in suffixes:
        for key in bus.client.scan_iter(f"{{{bus.settings.namespace}.*}}.{suffix}", count=10_000):
            bus.client.delete(key)


def set_segment_age(bus, age_days):
    for path in list_segment_files(bus):
        os.utime(path, (time.time() - age_days * 86_400,) * 2)


def test_trim_bounds_forecasts_stream_in_bytes(bus):
    for first in range(0, 1500, 500):
        bus.send(create_messages(FORECASTS, 500, 60_000, first))
    bus.trim_topics()
    assert get_size_bytes(bus, FORECASTS) <= 64 * MIB
    assert bus.get_end_offsets(FORECASTS) == {0: 1500}
    assert list_segment_files(bus) == []


def test_rejected_command_lists_rejections_spilled_to_disk(bus, settings, monkeypatch):
    messages = [b"invalid %d " % number + b"x" * 60_000 for number in range(500)]
    bus.send([Message(READINGS, b"a", message) for message in messages])
    with closing(Worker(Forecaster([WindowMeanModel()], StationRegistry()), bus)) as worker:
        run_worker_to_end(worker, bus)
    bus.trim_topics()
    assert get_size_bytes(bus, READINGS) + get_size_bytes(bus, REJECTED) <= 16 * MIB
    for name, value in build_cli_environment(settings).items():
        monkeypatch.setenv(name, value)
    assert sum(row["count"] for row in parse_json_lines(invoke_cli("rejected", "--json"))) == 500
    assert invoke_cli("rejected", "--messages").encode().splitlines() == messages


def test_stopped_stage_blocks_no_producer_and_loses_no_record(bus):
    bus.subscribe("archiver-readings", READINGS).close()
    bus.send(create_messages(READINGS, 20_000, 500))
    assert len(consume_all(bus, "forecaster", READINGS)) == 20_000
    future = run_in_daemon_thread(lambda: bus.send(create_messages(READINGS, 1, first=20_000)))
    with suppress(TimeoutError):
        future.result(20)
    assert bus.get_end_offsets(READINGS) == {0: 20_001}
    assert get_size_bytes(bus, READINGS) <= 8.1 * MIB
    assert consume_all(bus, "archiver-readings", READINGS) == list(range(20_001))
    bus.trim_topics()
    assert list_segment_files(bus) == []


class TestSpilling:
    @pytest.fixture(autouse=True)
    def _subscribe_stopped_stage(self, bus, small_limits):
        bus.subscribe("stopped", FORECASTS).close()
        bus.send(create_messages(FORECASTS, 1))
        consume_all(bus, "stopped", FORECASTS)
        expire_group_keys(bus, "running")
        bus.send(create_messages(FORECASTS, 99, first=1))

    def test_stage_that_fails_on_every_batch_blocks_no_producer(self, bus):
        bus.limits = bus.limits._replace(max_lag_records=50)
        with closing(bus.subscribe("stopped", FORECASTS)) as subscription:
            subscription.seek(0, subscription.poll(0).assigned[0])
            subscription.send_heartbeat({}, {})
            assert subscription.poll(0).records
        bus.trim_topics()
        assert bus.send(create_messages(READINGS, 1)) == {0: 1}

    def test_unwritable_disk_keeps_records_and_blocks_producers(self, bus):
        bus.settings.home.mkdir(exist_ok=True)
        (blocking_file := bus.settings.home / "streams").touch()
        bus.trim_topics()
        assert [failure.component for failure in get_failures()] == ["stream.forecasts"]
        expected_message = r"forecasts uses \d+ MiB of Redis memory"
        with pytest.raises(TransientConnectionError, match=expected_message):
            bus.send(create_messages(READINGS, 1))
        blocking_file.unlink()
        bus.trim_topics()
        assert get_failures() == []
        assert bus.send(create_messages(READINGS, 1)) == {0: 1}
        assert consume_all(bus, "stopped", FORECASTS) == list(range(1, 100))

    def test_crash_between_spill_and_trim_repeats_no_record(self, bus, monkeypatch):
        def fail_after_spill(stream, offset):
            if list_segment_files(bus):
                raise TransientConnectionError
            trim_before(stream, offset)

        trim_before = StreamLog.trim_before
        with monkeypatch.context() as patch:
            patch.setattr(StreamLog, "trim_before", fail_after_spill)
            with pytest.raises(TransientConnectionError):
                bus.trim_topics()
        bus.limits = bus.limits._replace(max_segment_records=20)
        bus.trim_topics()
        offset_ranges = [path.stem.split("-", 1)[1] for path in list_segment_files(bus)]
        assert offset_ranges[:2] == ["1-21", "21-41"]
        assert consume_all(bus, "stopped", FORECASTS) == list(range(1, 100))

    @pytest.mark.parametrize(
        ("age_days", "expired_keys", "is_kept"),
        [(34, ["subscribed"], True), (36, [], True), (36, ["subscribed"], False)],
    )
    def test_backlog_expires_after_35_days_unless_stage_retries(
        self, bus, age_days, expired_keys, is_kept
    ):
        bus.trim_topics()
        set_segment_age(bus, age_days)
        expire_group_keys(bus, *expired_keys)
        bus.trim_topics()
        bus.trim_topics()
        assert bool(list_segment_files(bus)) == is_kept
        values = consume_all(bus, "stopped", FORECASTS)
        assert (values[0] == 1, values[-1]) == (is_kept, 99)

    def test_stage_in_another_home_fails_instead_of_skipping(self, bus, settings):
        bus.trim_topics()
        with (
            closing(connect_bus(settings.model_copy(update={"home": Path("other")}))) as other_bus,
            pytest.raises(TransientConnectionError, match="SMOGCAST_HOME"),
        ):
            consume_all(other_bus, "stopped", FORECASTS)

    @pytest.mark.parametrize(
        ("content", "message"), [(b"\x09", "format_version=9"), (b"\x01junk", "offsets 1 to 30")]
    )
    def test_undecodable_segment_raises(self, bus, content, message):
        bus.trim_topics()
        list_segment_files(bus)[0].write_bytes(content)
        with pytest.raises(CorruptStateError, match=message):
            consume_all(bus, "stopped", FORECASTS)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("topic", [ALERTS, REJECTED])
def test_history_includes_segments_until_they_expire(bus, settings, topic):
    messages = create_messages(topic, 100)
    bus.send([messages[0]._replace(key=None), *messages[1:]])
    expected = list(bus.read_history(topic))
    bus.trim_topics()
    assert get_size_bytes(bus, topic) <= 20_000
    assert list(bus.read_history(topic)) == expected
    other_settings = settings.model_copy(update={"home": Path("other")})
    with closing(connect_bus(other_settings)) as other_bus, capture_logs() as logs:
        in_redis = list(other_bus.read_history(topic))
    assert [entry["event"] for entry in logs] == ["records skipped"]
    set_segment_age(bus, 36)
    bus.trim_topics()
    assert list(bus.read_history(topic)) == in_redis == expected[90:]


@pytest.mark.usefixtures("small_limits")
def test_trim_with_expired_timestamps_in_redis_keeps_earlier_segments(bus):
    messages = create_messages(REJECTED, 100)
    bus.send([*messages[:90], *(message._replace(timestamp=1000) for message in messages[90:])])
    bus.trim_topics()
    bus.trim_topics()
    assert [int(record.value) for record in bus.read_history(REJECTED)] == list(range(100))


@pytest.mark.usefixtures("small_limits")
def test_segments_of_deleted_stream_are_ignored_until_they_expire(bus):
    bus.send(create_messages(REJECTED, 100))
    bus.trim_topics()
    bus.client.delete(bus.get_topic_name(REJECTED))
    bus.trim_topics()
    assert (list(bus.read_history(REJECTED)), len(list_segment_files(bus))) == ([], 3)
    set_segment_age(bus, 36)
    bus.trim_topics()
    assert list_segment_files(bus) == []


@pytest.mark.parametrize("units_per_second", [1, 10**3, 10**6])
def test_records_expire_by_timestamps_in_any_unit(bus, units_per_second):
    timestamps = [int(time.time() - days * 86_400) * units_per_second for days in (8, 6, 0)]
    bus.send([Message(FORECASTS, b"a", b"1", timestamp) for timestamp in timestamps])
    bus.trim_topics()
    assert [record.offset for record in bus.read_history(FORECASTS)] == [1, 2]
