"""The Bus contract, which every test here checks on both buses unless it is marked."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from helpers.polling import read_topic_events, wait_until
from helpers.subscriptions import create_numbered_messages, join_group, poll_records
from smogcast.application.factories import connect_bus
from smogcast.application.supervisor import _wait_for_stages
from smogcast.streaming.errors import LogDiscontinuityError, TransientConnectionError
from smogcast.streaming.records import Checkpoint, Message, Patch, StoredState
from smogcast.streaming.state.counters import count_lag, read_counters
from smogcast.streaming.topics import FORECASTER, FORECASTS, READINGS

kafka_only = pytest.mark.parametrize("settings", ["kafka"], indirect=True)


def get_values(records):
    return [record.value for record in records]


def test_send_with_one_key_preserves_order_partition_and_timestamp(bus):
    start_time_ms, partition = int(time.time() * 1000), bus.get_partition(b"a")
    assert bus.send(create_numbered_messages(50)) == {partition: 50}
    with closing(join_group(bus)) as subscription:
        records = poll_records(subscription, 50)
    expected = [(number, b"%d" % number) for number in range(50)]
    assert [(record.offset, record.value) for record in records] == expected
    assert {(record.key, record.partition) for record in records} == {(b"a", partition)}
    assert all(record.timestamp >= start_time_ms for record in records)
    assert bus.get_end_offsets(READINGS)[partition] == 50


@kafka_only
def test_lag_excludes_transaction_marker_on_readings_topic(bus, settings):
    def get_lag():
        subscription.send_heartbeat(dict.fromkeys(end_offsets), {})
        (stage,) = read_counters(subscription.store.client, namespace).values()
        return count_lag(READINGS, stage.offsets, bus.get_end_offsets(READINGS), on_kafka=True)

    end_offsets, namespace = bus.get_end_offsets(READINGS), settings.namespace
    with closing(join_group(bus, stage="archiver")) as subscription:
        offsets = bus.send(create_numbered_messages(1))
        assert get_lag() == 1
        poll_records(subscription, 1)
        subscription.commit(create_numbered_messages(1), offsets, [])
        poll_records(subscription, 1)
        wait_until(lambda: not subscription.poll(0.05).records and get_lag() == 0, 10)
        _wait_for_stages(settings, [READINGS], deadline=0)


def test_partition_count_matches_end_offsets(bus):
    assert bus.get_partition_count(READINGS) == len(bus.get_end_offsets(READINGS))


def test_commit_of_partial_batch_stores_outputs_and_state_and_redelivers_rest(bus):
    partition = bus.get_partition(b"a")
    bus.send(create_numbered_messages(5))
    patches = [
        Patch("x", None, b"hello"),
        Patch("x", 1, b"u"),
        Patch("y", None, b"deleted"),
        Patch("y", None, b""),
    ]
    with closing(join_group(bus)) as subscription:
        poll_records(subscription, 5)
        outputs = [Message(FORECASTS, b"a", b'"out"', label="model")]
        checkpoints = [Checkpoint(partition, None, 3, patches)]
        assert subscription.commit(outputs, {partition: 3}, checkpoints) == []
    with closing(join_group(bus)) as subscription:
        assert get_values(poll_records(subscription, 2)) == [b"3", b"4"]
        assert subscription.store.load(partition) == StoredState(3, {"x": b"hullo"})
    assert read_topic_events(bus, FORECASTS) == ["out"]


def test_store_save_applies_many_binary_patches_in_order(bus):
    store, name = bus.open_store(FORECASTER, READINGS), "window:北京\0"
    patches = [Patch(name, None, bytes(1000))]
    patches += [Patch(name, index, bytes([index % 256, 255])) for index in range(999)]
    assert store.save(Checkpoint(0, None, 1, patches))
    expected = bytes(index % 256 for index in range(999)) + b"\xff"
    assert store.load(0) == StoredState(1, {name: expected})


def test_store_save_with_stale_previous_offset_changes_nothing(bus):
    with closing(bus.subscribe(FORECASTER, READINGS)) as subscription:
        store = subscription.store
        assert store.save(Checkpoint(0, None, 3, [Patch("x", None, b"new")]))
        assert not store.save(Checkpoint(0, 2, 4, [Patch("x", None, b"stale")]))
        assert store.load(0).entries == {"x": b"new"}


def test_store_save_of_snapshot_replaces_all_entries(bus):
    store = bus.open_store(FORECASTER, READINGS)
    assert store.save(Checkpoint(0, None, 3, [Patch("x", None, b"old")]))
    assert store.save(Checkpoint(0, 3, 4, [Patch("y", None, b"only")], is_snapshot=True))
    assert store.load(0).entries == {"y": b"only"}


def test_commit_by_replaced_worker_publishes_nothing(settings):
    with closing(connect_bus(settings.model_copy(update={"transactional_id": "same"}))) as bus:
        partition = bus.get_partition(b"a")
        bus.send(create_numbered_messages(1))
        checkpoint = Checkpoint(partition, None, 1, [])
        with closing(join_group(bus)) as replaced:
            poll_records(replaced, 1)
            with closing(bus.subscribe(FORECASTER, READINGS)) as replacement:
                replacement.store.save(checkpoint)
                with pytest.raises(TransientConnectionError):
                    replaced.commit([Message(FORECASTS, b"a", b"1")], {partition: 1}, [checkpoint])
        assert read_topic_events(bus, FORECASTS) == []


def test_follow_without_from_start_skips_existing_records(bus):
    bus.send(create_numbered_messages(2))
    with closing(bus.follow_topic(READINGS, from_start=False)) as follower:
        bus.send(create_numbered_messages(1, first=2))
        assert not follower.is_at_end()
        assert get_values(wait_until(lambda: follower.poll(0.05))) == [b"2"]
    assert read_topic_events(bus, READINGS) == [0, 1, 2]


def test_read_history_returns_all_retained_records(bus):
    assert list(bus.read_history(READINGS)) == []
    bus.send(create_numbered_messages(3))
    assert get_values(bus.read_history(READINGS)) == [b"0", b"1", b"2"]


def test_read_remote_state_excludes_own_partitions(bus):
    bus.open_store(FORECASTER, READINGS).save(Checkpoint(0, None, 1, [Patch("x", None, b"1")]))
    assert bus.read_remote_state(FORECASTER, READINGS, ["x", "y"], ()) == [[b"1"], []]
    assert bus.read_remote_state(FORECASTER, READINGS, ["x"], [0]) == [[]]


@kafka_only
def test_read_history_behind_open_transaction_waits_for_committed_records(bus, settings):
    options = {"bootstrap_servers": settings.kafka, "transactional_id": settings.topic_prefix}
    with closing(KafkaProducer(**options)) as producer, ThreadPoolExecutor() as executor:
        producer.init_transactions()
        producer.begin_transaction()
        producer.send(bus.get_topic_name(READINGS), b"aborted", b"a").get(30)
        bus.send(create_numbered_messages(1))
        history = executor.submit(lambda: get_values(bus.read_history(READINGS)))
        wait([history], 1)
        producer.abort_transaction()
        assert history.result() == [b"0"]


@kafka_only
def test_store_load_after_topic_deletion_raises(bus, settings):
    with closing(bus.subscribe(FORECASTER, READINGS)) as subscription:
        subscription.store.save(Checkpoint(0, None, 3, []))
    with closing(KafkaAdminClient(bootstrap_servers=settings.kafka)) as admin:
        admin.delete_topics([bus.get_topic_name(READINGS)])
        wait_until(lambda: bus.get_topic_name(READINGS) not in admin.list_topics())
    with (
        closing(connect_bus(settings)) as new_bus,
        closing(new_bus.subscribe(FORECASTER, READINGS)) as subscription,
        pytest.raises(LogDiscontinuityError, match="smogcast recover"),
    ):
        subscription.store.load(0)
