"""Redis with TLS, ACL users and cluster mode."""

import traceback
from contextlib import closing, suppress
from urllib.parse import quote

import pytest

from helpers.polling import read_topic_events, wait_until
from helpers.secured_servers import (
    PASSWORD,
    WRONG_PASSWORD,
    create_isolated_settings,
    find_free_ports,
    start_secured_redis_cluster,
)
from smogcast.application.factories import (
    connect_bus,
    create_connection_manager,
    create_redis_client,
)
from smogcast.domain.errors import SmogcastError
from smogcast.producers.feeds.state_store import FeedStateStore
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.records import Checkpoint, Message, Patch, StoredState
from smogcast.streaming.state.store import RedisStateStore
from smogcast.streaming.topics import READINGS

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _enter_certificate_directory(monkeypatch, certificate_directory):
    monkeypatch.chdir(certificate_directory)


def assert_connection_fails(error_pattern, **overrides):
    with (
        pytest.raises(SmogcastError, match=error_pattern) as caught,
        closing(connect_bus(create_isolated_settings(**overrides))) as bus,
    ):
        bus.send([Message(READINGS, b"a", b"{}")])
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_documented_user_can_use_bus_with_password_in_url(redis_node):
    url = f"rediss://smogcast:{quote(PASSWORD, safe='')}@127.0.0.1:{redis_node.port}/2"
    with (
        closing(connect_bus(create_isolated_settings(redis=url, redis_ca="ca.pem"))) as bus,
        closing(bus.subscribe("stage", READINGS, exclusive=True)) as subscription,
    ):
        bus.send([Message(READINGS, b"a", b"1")])
        assert subscription.poll(0).assigned == {0: 0}
        patches = [Patch("x", None, b"y"), Patch("x", 0, b"z")]
        subscription.commit(
            [Message(READINGS, b"a", b"2")], {0: 1}, [Checkpoint(0, None, 1, patches, True)]
        )
        assert read_topic_events(bus, READINGS) == [1, 2]
        assert subscription.store.load(0) == StoredState(1, {"x": b"z"})


@pytest.mark.parametrize(
    ("changes", "error_pattern"),
    [
        ({"redis_password": WRONG_PASSWORD}, "rejected the credentials.*SMOGCAST_REDIS_PASSWORD"),
        ({"redis": "rediss://127.0.0.1:{tls}", "redis_password": None}, "SMOGCAST_REDIS_PASSWORD"),
        ({"redis_ca": None}, "not trusted.*SMOGCAST_REDIS_CA"),
        ({"redis_ca": "other-ca.pem"}, "not trusted.*SMOGCAST_REDIS_CA"),
        ({"redis_ca": "admin.key"}, "SMOGCAST_REDIS_CA must name a PEM file"),
        ({"redis": "rediss://smogcast@localhost:{tls}"}, "mismatch.*host in SMOGCAST_REDIS"),
        ({"redis": "redis://smogcast@127.0.0.1:{tls}", "redis_ca": None}, "expects TLS.*rediss:"),
        ({"redis": "rediss://smogcast@127.0.0.1:{plain}"}, "does not use TLS.*redis:"),
        ({"topic_prefix": "another"}, "refused access.*docs/.*security.md"),
    ],
)
def test_wrong_security_setting_fails_and_is_named(redis_node, changes, error_pattern):
    overrides = redis_node.settings | changes
    overrides["redis"] = overrides["redis"].format(tls=redis_node.port, plain=redis_node.plain_port)
    assert_connection_fails(error_pattern, **overrides)


def test_custom_ca_replaces_system_trust_store(redis_node, monkeypatch, certificate_directory):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_directory / "ca.pem"))
    assert create_redis_client(
        create_isolated_settings(**redis_node.settings | {"redis_ca": None})
    ).ping()
    assert_connection_fails("not trusted", **redis_node.settings | {"redis_ca": "other-ca.pem"})


def test_client_certificate_is_sent_or_named_in_error(redis_node):
    redis_node.admin.config_set("tls-auth-clients", "yes")
    try:
        assert_connection_fails("client certificate.*SMOGCAST_REDIS_CERT", **redis_node.settings)
        assert_connection_fails(
            "SMOGCAST_REDIS_CERT", **redis_node.settings, redis_cert="untrusted.pem"
        )
        client_certificate = {
            "redis_cert": "admin.crt",
            "redis_key": "admin.key",
            "redis_key_password": PASSWORD,
        }
        assert create_redis_client(
            create_isolated_settings(**redis_node.settings, **client_certificate)
        ).ping()
    finally:
        redis_node.admin.config_set("tls-auth-clients", "no")


def test_unreachable_server_is_transient_error(redis_node):
    with pytest.raises(TransientConnectionError):
        create_redis_client(
            create_isolated_settings(
                **redis_node.settings | {"redis": f"rediss://127.0.0.1:{find_free_ports(1)[0]}"}
            )
        )


def test_cluster_fails_as_bus_or_with_wrong_password(redis_cluster):
    assert_connection_fails("Redis Cluster.*SMOGCAST_KAFKA", **redis_cluster[0].settings)
    assert_connection_fails(
        "SMOGCAST_REDIS_PASSWORD", **redis_cluster[0].settings | {"redis_password": WRONG_PASSWORD}
    )


def test_user_without_cluster_slots_permission_gets_acl_error(redis_cluster):
    redis_cluster[0].admin.execute_command(
        "ACL", "SETUSER", "info-only", "on", f">{PASSWORD}", "+info"
    )
    url = f"rediss://info-only@127.0.0.1:{redis_cluster[0].port}"
    assert_connection_fails("refused access.*slots", **redis_cluster[0].settings | {"redis": url})


def test_feed_state_and_leases_work_in_cluster(redis_cluster):
    settings = create_isolated_settings(**redis_cluster[0].settings)
    with closing(create_connection_manager(settings)) as connections:
        store = FeedStateStore(connections, settings.namespace)
        for name in map(str, range(20)):
            store.update_fields(name, {"a": 1, "b": 2})
            store.update_fields(name, {"c": name}, deleted_fields=["a"])
            assert store.get_fields(name) == {"b": 2, "c": name}
            assert [store.renew_lease(name, holder, 60) for holder in "xyx"] == [True, False, True]


def connect_store(settings):
    client = create_redis_client(settings)
    return RedisStateStore(client, settings.namespace, "stage", READINGS, "log")


def create_store(node):
    """Store a checkpoint in a partition whose hash slot is on the cluster's first node."""
    settings = create_isolated_settings(**node.settings)
    slots = (
        (partition, node.run_cluster_command("KEYSLOT", f"{settings.namespace}.stage:{partition}"))
        for partition in range(999)
    )
    partition, slot = next((partition, slot) for partition, slot in slots if slot < 8192)
    store = connect_store(settings)
    patches = [Patch("a", None, b"old"), Patch("b", None, b"old")]
    assert store.save(Checkpoint(partition, None, 1, patches))
    return settings, store, partition, slot


def test_checkpoint_is_atomic_during_slot_migration(redis_cluster):
    source, target = redis_cluster
    settings, store, partition, slot = create_store(source)
    checkpoint_key = f"{{{settings.namespace}.stage:{partition}}}"

    def migrate_keys(*keys):
        source.admin.execute_command(
            "MIGRATE", "127.0.0.1", target.plain_port, "", 0, 30_000,
            "AUTH2", "admin", "admin", "KEYS", *keys,
        )  # fmt: skip

    target.run_cluster_command("SETSLOT", slot, "IMPORTING", source.run_cluster_command("MYID"))
    source.run_cluster_command("SETSLOT", slot, "MIGRATING", target.run_cluster_command("MYID"))
    migrate_keys(f"{checkpoint_key}:b")
    checkpoint = Checkpoint(partition, 1, 2, [Patch("a", 0, b"new"), Patch("b", 0, b"new")])
    with pytest.raises(TransientConnectionError):
        store.save(checkpoint)
    migrate_keys(*source.run_cluster_command("GETKEYSINSLOT", slot, 1000))
    for node in (target, source):
        node.run_cluster_command("SETSLOT", slot, "NODE", target.run_cluster_command("MYID"))
    assert store.load(partition) == StoredState(1, {"a": b"old", "b": b"old"})
    assert store.save(checkpoint)
    assert store.load(partition) == StoredState(2, {"a": b"new", "b": b"new"})


def test_state_survives_failover_of_seed_node(tmp_path, certificate_directory):
    with start_secured_redis_cluster(
        tmp_path, certificate_directory, create_isolated_settings().cache, spare_count=1
    ) as (seed_node, _, replica):
        wait_until(lambda: b"handshake" not in replica.run_cluster_command("NODES"))
        replica.run_cluster_command("REPLICATE", seed_node.run_cluster_command("MYID"))
        settings, store, partition, _ = create_store(seed_node)
        wait_until(lambda: replica.admin.dbsize() == 4)
        seed_node.close()
        with pytest.raises(TransientConnectionError):
            store.load(partition)
        replica.run_cluster_command("FAILOVER", "TAKEOVER")

        def try_checkpoint():
            with suppress(TransientConnectionError):
                new_store = connect_store(settings)
                checkpoint = Checkpoint(partition, 1, 2, [Patch("a", 0, b"new")])
                return new_store.save(checkpoint) and new_store

        assert wait_until(try_checkpoint).load(partition) == StoredState(
            2, {"a": b"new", "b": b"old"}
        )
