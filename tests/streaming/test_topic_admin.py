"""The configuration of new and existing Kafka topics."""

import time
from contextlib import closing, suppress

import pytest
from kafka import KafkaAdminClient
from kafka.admin import ConfigResource

from helpers.kafka_workers import DAY_MS
from helpers.polling import read_topic_events, wait_until
from smogcast.application.factories import connect_bus
from smogcast.domain.errors import ConfigurationError, SmogcastError
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.kafka import record_encoding
from smogcast.streaming.records import Message
from smogcast.streaming.topics import FORECASTS, READINGS

pytestmark = pytest.mark.parametrize("settings", ["kafka"], indirect=True)


def get_config(settings, topic):
    name = f"{settings.topic_prefix}.{topic}"
    with closing(KafkaAdminClient(bootstrap_servers=settings.kafka)) as admin:
        config = admin.describe_configs([ConfigResource("TOPIC", name)])["topic"][name]
    return {key: entry["value"] for key, entry in config.items()}


def create_topic(settings, topic, config):
    with closing(KafkaAdminClient(bootstrap_servers=settings.kafka)) as admin:
        name = f"{settings.topic_prefix}.{topic}"
        admin.create_topics({name: {"configs": config}}, wait_for_metadata=True)


def test_new_readings_topic_has_35_day_retention(bus, settings):
    assert int(get_config(settings, READINGS)["retention.ms"]) == 35 * DAY_MS


@pytest.mark.parametrize(
    ("key", "value"), [("retention.ms", str(7 * DAY_MS)), ("cleanup.policy", "compact")]
)
def test_subscribe_to_topic_that_cannot_rebuild_windows_raises(settings, key, value):
    create_topic(settings, READINGS, {key: value})
    with closing(connect_bus(settings)) as bus, pytest.raises(ConfigurationError, match=key):
        bus.subscribe("forecaster", READINGS)


def test_new_forecasts_topic_accepts_future_timestamps(bus):
    with suppress(TransientConnectionError):
        bus.send([Message(FORECASTS, b"a", b"1", int(time.time() * 1000) + 2 * DAY_MS)])
    assert read_topic_events(bus, FORECASTS) == [1]


def test_subscribe_keeps_config_set_by_operator(settings):
    config = {"retention.ms": str(8 * DAY_MS), "message.timestamp.after.max.ms": "1000"}
    create_topic(settings, FORECASTS, config)
    with closing(connect_bus(settings)) as bus:
        bus.subscribe("latest", FORECASTS).close()
    assert get_config(settings, FORECASTS).items() >= config.items()


@pytest.mark.parametrize("is_existing", [False, True])
def test_replicated_topic_requires_two_in_sync_replicas(settings, monkeypatch, is_existing):
    # The fault harness covers a real cluster. Here one replica counts as replicated.
    monkeypatch.setattr("smogcast.streaming.kafka.topic_admin.DURABLE_REPLICA_COUNT", 1)
    if is_existing:
        create_topic(settings, READINGS, {"retention.ms": str(35 * DAY_MS)})
    with closing(connect_bus(settings)) as bus:
        if is_existing:
            bus.subscribe("forecaster", READINGS).close()
    wait_until(lambda: get_config(settings, READINGS).get("min.insync.replicas") == "2", 10)


def test_send_raises_if_any_batch_is_over_topic_limit(settings):
    create_topic(settings, FORECASTS, {"max.message.bytes": "270000"})
    messages = [Message(FORECASTS, b"a", b"%2000d" % index) for index in range(400)]
    with closing(connect_bus(settings)) as bus:
        assert bus.send(messages) == {0: 400}
        assert read_topic_events(bus, FORECASTS) == list(range(400))
        messages[200] = Message(FORECASTS, b"a", b" " * 300_000)
        with pytest.raises((SmogcastError, TransientConnectionError), match="MessageSizeTooLarge"):
            bus.send(messages)


@pytest.mark.parametrize(("limit", "expected_bytes"), [(300_000, 300_000), (5_000_000, 1_000_000)])
def test_commit_fills_batches_up_to_topic_limit(settings, monkeypatch, limit, expected_bytes):
    create_topic(settings, FORECASTS, {"max.message.bytes": str(limit)})
    append_messages, batch_sizes = record_encoding.append_messages, []

    def append_and_record_size(records, *arguments):
        count = append_messages(records, *arguments)
        batch_sizes.append(records.size_in_bytes())
        return count

    monkeypatch.setattr(record_encoding, "append_messages", append_and_record_size)
    messages = [Message(FORECASTS, b"a", b"%2000d" % index) for index in range(1500)]
    with (
        closing(connect_bus(settings)) as bus,
        closing(bus.subscribe("forecaster", READINGS)) as subscription,
    ):
        wait_until(lambda: subscription.poll(0.1).assigned)
        subscription.commit(messages, {0: 0}, [])
        assert read_topic_events(bus, FORECASTS) == list(range(1500))
    assert expected_bytes - 2020 < max(batch_sizes) <= expected_bytes
