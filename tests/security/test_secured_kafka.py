"""Kafka with TLS, SASL and ACLs, on a broker that has one listener per configuration."""

import threading
import traceback
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from helpers.polling import read_topic_events, wait_until
from helpers.secured_servers import (
    PASSWORD,
    WRONG_PASSWORD,
    create_isolated_settings,
    find_free_ports,
    parse_documented_acls,
)
from smogcast.application.factories import connect_bus
from smogcast.domain.errors import SmogcastError
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.records import Message
from smogcast.streaming.topics import FORECASTS, READINGS

pytestmark = pytest.mark.slow

CA = {"kafka_ca": "ca.pem"}
ADMIN = {"kafka_username": "admin", "kafka_password": PASSWORD}
ENCRYPTED_KEY = {"kafka_cert": "admin.crt", "kafka_key": "admin.key"}


@pytest.fixture(autouse=True)
def _enter_certificate_directory(monkeypatch, certificate_directory):
    monkeypatch.chdir(certificate_directory)


@pytest.mark.parametrize(
    ("listener", "overrides"),
    [
        ("SASL", CA | ADMIN),
        ("SASL", CA | ADMIN | {"kafka_mechanism": "scram-sha-256"}),
        ("SASL", CA | ADMIN | {"kafka_mechanism": "PLAIN", "kafka_password": f"{PASSWORD}\n"}),
        ("CLEARTEXT", ADMIN | {"kafka_tls": False}),
        ("MUTUAL", CA | {"kafka_cert": "admin.pem"}),
        ("MUTUAL", CA | ENCRYPTED_KEY | {"kafka_key_password": PASSWORD}),
    ],
)
def test_each_authentication_method_transfers_records(broker, listener, overrides):
    settings = create_isolated_settings(
        kafka=broker.get_address(listener), partitions=1, **overrides
    )
    with closing(connect_bus(settings)) as bus:
        bus.send([Message(READINGS, b"a", b"[%d]" % number) for number in range(3)])
        assert read_topic_events(bus, READINGS) == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("listener", "overrides", "error_pattern"),
    [
        (
            "SASL",
            CA | ADMIN | {"kafka_password": WRONG_PASSWORD},
            "rejected the credentials.*KAFKA_PASSWORD",
        ),
        (
            "SASL",
            CA | ADMIN | {"kafka_password": WRONG_PASSWORD, "kafka_mechanism": "PLAIN"},
            "rejected the credentials.*KAFKA_PASSWORD",
        ),
        ("SASL", CA, "requires SASL, with PLAIN or SCRAM.*KAFKA_USERNAME"),
        ("SASL", ADMIN, "not trusted.*SMOGCAST_KAFKA_CA"),
        ("SASL", ADMIN | {"kafka_ca": "other-ca.pem"}, "not trusted.*SMOGCAST_KAFKA_CA"),
        ("SASL", ADMIN | {"kafka_tls": False}, "expects TLS.*SMOGCAST_KAFKA_TLS=true"),
        ("MUTUAL", {}, "expects TLS.*SMOGCAST_KAFKA_TLS=true"),
        ("MUTUAL", CA, "client certificate.*SMOGCAST_KAFKA_CERT"),
        ("MUTUAL", CA | {"kafka_cert": "untrusted.pem"}, "client certificate.*SMOGCAST_KAFKA_CERT"),
        ("MUTUAL", CA | ENCRYPTED_KEY, "SMOGCAST_KAFKA_KEY_PASSWORD"),
        (
            "MUTUAL",
            CA | ENCRYPTED_KEY | {"kafka_key_password": WRONG_PASSWORD},
            "SMOGCAST_KAFKA_KEY_PASSWORD",
        ),
        ("MUTUAL", {"kafka_ca": "absent.pem"}, "SMOGCAST_KAFKA_CA.*absent.pem: No such file"),
        ("MISMATCH", CA, "localhost.*not trusted.*mismatch.*announce"),
        ("CLEARTEXT", ADMIN, "does not use TLS.*SMOGCAST_KAFKA_TLS=false"),
        ("CLEARTEXT", ADMIN | {"kafka_tls": False, "kafka_mechanism": "PLAIN"}, "offer.*MECHANISM"),
        ("PLAINTEXT", ADMIN | {"kafka_tls": False}, "does not use SASL.*KAFKA_USERNAME"),
    ],
)
def test_wrong_security_setting_fails_and_is_named(broker, listener, overrides, error_pattern):
    with pytest.raises(SmogcastError, match=error_pattern) as caught:
        connect_bus(create_isolated_settings(kafka=broker.get_address(listener), **overrides))
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_unreachable_broker_is_transient_error_unless_another_responds(broker):
    unreachable_address = f"127.0.0.1:{find_free_ports(1)[0]}"
    threads = set(threading.enumerate())
    with pytest.raises(TransientConnectionError, match=unreachable_address):
        connect_bus(create_isolated_settings(kafka=unreachable_address, **CA, **ADMIN))
    assert set(threading.enumerate()) <= threads
    settings = create_isolated_settings(
        kafka=f"{unreachable_address},{broker.get_address('SASL')}", **CA, **ADMIN
    )
    with closing(connect_bus(settings)) as bus:
        assert bus.get_end_offsets(READINGS) == {0: 0, 1: 0, 2: 0}


def test_revoked_password_stops_follower(broker, monkeypatch):
    monkeypatch.setattr("smogcast.streaming.kafka.clients.ACCESS_CHECK_INTERVAL_SECONDS", 0)
    prefix = create_topics(broker)
    user = broker.create_user(parse_documented_acls("tail", prefix))
    # This listener requires reauthentication every 3 s.
    user |= {"kafka": broker.get_address("CLEARTEXT"), "kafka_tls": False, "kafka_ca": None}
    with (
        closing(connect_bus(create_isolated_settings(topic_prefix=prefix, **user))) as bus,
        closing(bus.follow_topic(READINGS, from_start=True)) as follower,
    ):
        assert follower.poll(0.1) == []
        broker.set_password(user["kafka_username"], WRONG_PASSWORD)
        with pytest.raises(SmogcastError, match="SMOGCAST_KAFKA_PASSWORD"):
            wait_until(lambda: follower.poll(0.1))


def create_topics(broker):
    settings = create_isolated_settings(kafka=broker.get_address("PLAINTEXT"), partitions=1)
    with closing(connect_bus(settings)) as bus:
        bus.send([Message(FORECASTS, b"a", b"{}")])
    return settings.topic_prefix


def process_one_record(settings):
    with (
        closing(connect_bus(settings)) as bus,
        closing(bus.subscribe("alerter", FORECASTS)) as subscription,
    ):
        wait_until(lambda: subscription.poll(0.05).assigned)
        subscription.seek(0, 0)
        wait_until(lambda: subscription.poll(0.05).records)
        subscription.commit([Message("alerts", b"a", b"{}")], {0: 1}, [])


@pytest.mark.parametrize(
    ("missing_acl", "error_pattern"),
    [
        (("TOPIC", "readings", "DESCRIBE"), "neither Describe .*readings"),
        (("TOPIC", "forecasts", "DESCRIBE_CONFIGS"), "DescribeConfigs on .*forecasts"),
        (("TOPIC", "forecasts", "READ"), "TopicAuthorization.*forecasts"),
        (("TOPIC", "alerts", "WRITE"), "TopicAuthorization.*alerts"),
        (("GROUP", "alerter", "READ"), "GroupAuthorization"),
        (("TRANSACTIONAL_ID", "alerter", "WRITE"), "TransactionalIdAuthorization"),
    ],
)
def test_missing_acl_fails_and_is_named(broker, redis_node, missing_acl, error_pattern):
    prefix, (resource_type, name, operation) = create_topics(broker), missing_acl
    acl_entries = parse_documented_acls("alerter", prefix)
    acl_entries.remove((resource_type, f"{prefix}.{name}", operation))
    with pytest.raises(SmogcastError, match=f"{error_pattern}.*docs/.*security.md"):
        process_one_record(
            create_isolated_settings(
                topic_prefix=prefix, **broker.create_user(acl_entries), **redis_node.settings
            )
        )


def test_create_acl_on_topics_allows_topic_creation(broker):
    prefix = create_isolated_settings().topic_prefix
    acl_entries = parse_documented_acls("replay", prefix)
    acl_entries |= {(resource_type, name, "CREATE") for resource_type, name, _ in acl_entries}
    settings = create_isolated_settings(topic_prefix=prefix, **broker.create_user(acl_entries))
    with closing(connect_bus(settings)) as bus:
        bus.send([Message(READINGS, b"a", b"{}")])
        assert sum(bus.get_end_offsets(READINGS).values()) == 1


def test_forecasts_topic_with_7_day_retention_is_accepted_without_alter_configs(broker, redis_node):
    prefix = create_isolated_settings().topic_prefix
    topic = {"num_partitions": 1, "replication_factor": 1, "configs": {"retention.ms": "604800000"}}
    broker.admin.create_topics({f"{prefix}.forecasts": topic}, wait_for_metadata=True)
    connect_bus(
        create_isolated_settings(kafka=broker.get_address("PLAINTEXT"), topic_prefix=prefix)
    ).close()
    user = broker.create_user(parse_documented_acls("alerter", prefix))
    with (
        capture_logs() as logs,
        closing(
            connect_bus(
                create_isolated_settings(topic_prefix=prefix, **user, **redis_node.settings)
            )
        ) as bus,
        closing(bus.subscribe("alerter", FORECASTS)) as subscription,
    ):
        assert wait_until(lambda: subscription.poll(0.05).assigned) == {0: 0}
    (warning,) = (entry for entry in logs if entry["log_level"] == "warning")
    assert warning["changes"]["retention.ms"] == "3024000000"
