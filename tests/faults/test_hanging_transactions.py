"""A broker with KAFKA-20734 drops the transaction markers of partitions that have no leader.

Broker 1 is the controller and the transaction coordinator. The tests stop broker 2, which leads the
forecasts topic or the group's offsets, just before a transaction ends.
"""

import re
import time
from contextlib import ExitStack, closing, suppress
from itertools import count
from uuid import uuid4

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from helpers.commands import build_cli_environment, invoke_cli
from helpers.kafka_workers import DAY_MS, CopyingWorker, send_numbers
from helpers.polling import read_topic_events, wait_until
from helpers.secured_servers import SecuredBroker, find_free_ports, parse_documented_acls
from helpers.servers import run_kafka_with_properties, select_broker_version
from smogcast.application.factories import connect_bus
from smogcast.domain.errors import SmogcastError
from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.kafka import consumer, transaction_monitor
from smogcast.streaming.servers.server_process import LOOPBACK
from smogcast.streaming.topics import FORECASTS, RETENTION_DAYS

pytestmark = pytest.mark.slow

AFFECTED_VERSION = "4.4.0"
OFFSETS_TOPIC = "__consumer_offsets"
CACHE_DIRECTORY = Settings().cache
BROKER_PROPERTIES = """
node.id={node_id}
process.roles={roles}
listeners=PLAINTEXT://{host}:{port},SASL://{host}:{sasl_port}{controller_listener}
advertised.listeners=PLAINTEXT://{host}:{port},SASL://{host}:{sasl_port}
controller.quorum.voters=1@{host}:{controller_port}
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL:SASL_PLAINTEXT
sasl.enabled.mechanisms=SCRAM-SHA-512
listener.name.sasl.scram-sha-512.sasl.jaas.config=\\
  org.apache.kafka.common.security.scram.ScramLoginModule required;
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
offsets.topic.num.partitions=2
"""


class TwoBrokerCluster(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self._directory, self._ports = directory, find_free_ports(5)
        self._second_broker = self.enter_context(ExitStack())
        self.address = self.enter_context(self._run_broker(1))
        self.callback(self._second_broker.close)
        properties = (directory / "1/data/meta.properties").read_text()
        cluster_id = re.search("cluster.id=.*", properties)[0]
        (directory / "2/data").mkdir(parents=True)
        (directory / "2/data/meta.properties").write_text(f"version=1\nnode.id=2\n{cluster_id}")
        self._second_broker.enter_context(self._run_broker(2))
        wait_until(lambda: len(self.call_admin("describe_cluster")["brokers"]) == 2)
        self.create_topic("__transaction_state", [1], {"cleanup.policy": "compact"})
        self.create_topic(OFFSETS_TOPIC, [1, 2], {"cleanup.policy": "compact"})

    def call_admin(self, method, *arguments):
        """Use a new client for each call, since a stopped broker leaves stale metadata."""
        with closing(KafkaAdminClient(bootstrap_servers=self.address)) as admin:
            return getattr(admin, method)(*arguments)

    def create_topic(self, name, leaders, config):
        assignments = {partition: [leader] for partition, leader in enumerate(leaders)}
        self.call_admin("create_topics", {name: {"assignments": assignments, "configs": config}})
        self.call_admin("wait_for_topics", [name])

    def create_user(self, acls):
        with closing(KafkaAdminClient(bootstrap_servers=self.address)) as admin:
            broker = SecuredBroker(admin, {"SASL": self._ports[2]}, self._directory)
            user = broker.create_user(acls)
        return user | {"kafka_ca": None, "kafka_tls": False}

    def end_transaction_without_leader(self, end_transaction, transactional_id):
        self._second_broker.close()
        wait_until(lambda: not self._has_second_leader())
        end_transaction()

        def get_state():
            descriptions = self.call_admin("describe_transactions", [transactional_id])
            return descriptions[transactional_id].state.value

        wait_until(lambda: get_state().startswith("Complete"))
        self._second_broker.enter_context(self._run_broker(2))
        wait_until(self._has_second_leader)

    def _has_second_leader(self):
        partitions = self.call_admin("describe_topics", [OFFSETS_TOPIC])[0]["partitions"]
        return any(partition["leader_id"] == 2 for partition in partitions)

    def _run_broker(self, node_id):
        port, controller_port = self._ports[node_id - 1], self._ports[4]
        config = BROKER_PROPERTIES.format(
            node_id=node_id,
            roles="broker,controller" if node_id == 1 else "broker",
            host=LOOPBACK,
            port=port,
            sasl_port=self._ports[node_id + 1],
            controller_port=controller_port,
            controller_listener=f",CONTROLLER://{LOOPBACK}:{controller_port}" * (node_id == 1),
        )
        directory = self._directory / str(node_id)
        return run_kafka_with_properties(directory, CACHE_DIRECTORY, port, config)


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("brokers")
    with select_broker_version(AFFECTED_VERSION), TwoBrokerCluster(directory) as cluster:
        yield cluster


@pytest.fixture
def create_settings(brokers, redis_url, monkeypatch):
    """A factory of settings for new topics, with `topic` (forecasts or offsets) on broker 2."""
    monkeypatch.setattr(consumer, "TRANSACTION_TIMEOUT_MS", 300_000)  # Exceeds a broker restart.

    def create_topics(topic, **overrides):
        # The parity of Java's String.hashCode is that of the sum of the characters.
        prefix = next(
            prefix
            for prefix in (f"test-{uuid4().hex}" for _ in count())
            if sum(f"{prefix}.forecaster".encode()) % 2 == (topic == OFFSETS_TOPIC)
        )
        for name in RETENTION_DAYS:
            leaders = [2 if name == topic else 1]
            brokers.create_topic(f"{prefix}.{name}", leaders, {"retention.ms": str(35 * DAY_MS)})
        return Settings(kafka=brokers.address, redis=redis_url, topic_prefix=prefix, **overrides)

    return create_topics


def commit_without_leader(brokers, worker, number):
    commit = KafkaProducer.commit_transaction

    def drop_marker(producer):
        transactional_id = producer.config["transactional_id"]
        brokers.end_transaction_without_leader(lambda: commit(producer), transactional_id)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KafkaProducer, "commit_transaction", drop_marker)
        worker.copy_through(number, checkpoint=False)


def abort_batch(worker, number, abort=KafkaProducer.abort_transaction):
    def abort_and_fail(producer):
        abort(producer)
        raise TransientConnectionError("injected")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KafkaProducer, "commit_transaction", abort_and_fail)
        with pytest.raises(TransientConnectionError, match="injected"):
            worker.copy_through(number)


def wait_for_forecasts(bus, expected):
    with suppress(AssertionError):  # The caller's assertion shows what was published.
        wait_until(lambda: read_topic_events(bus, FORECASTS) == expected, 20)
    return read_topic_events(bus, FORECASTS)


def test_later_abort_keeps_committed_batch(brokers, create_settings):
    with closing(connect_bus(create_settings(FORECASTS))) as bus:
        send_numbers(bus, 1, 2)
        with closing(CopyingWorker(bus)) as worker:
            commit_without_leader(brokers, worker, 2)
            send_numbers(bus, 3)
            abort_batch(worker, 3)
        with closing(CopyingWorker(bus)) as successor:
            successor.copy_through(3)
        assert wait_for_forecasts(bus, [1, 2, 3]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("topic", "transactional_id"), [(FORECASTS, None), (OFFSETS_TOPIC, None), (FORECASTS, "fixed")]
)
def test_successor_completes_hanging_commit(brokers, create_settings, topic, transactional_id):
    with closing(connect_bus(create_settings(topic, transactional_id=transactional_id))) as bus:
        send_numbers(bus, 1, 2)
        with closing(CopyingWorker(bus)) as worker:
            commit_without_leader(brokers, worker, 2)
        offsets = None
        for _ in range(2):  # The restarted coordinator may still be loading the group.
            with suppress(TransientConnectionError), closing(CopyingWorker(bus)) as successor:
                offsets = successor.join_group()
                break
        assert offsets == {0: 2}
        assert wait_for_forecasts(bus, [1, 2]) == [1, 2]


def test_successor_discards_hanging_abort(brokers, create_settings):
    def drop_marker(producer):
        transactional_id = producer.config["transactional_id"]
        brokers.end_transaction_without_leader(producer.abort_transaction, transactional_id)

    with closing(connect_bus(create_settings(FORECASTS, transactional_id="fixed"))) as bus:
        send_numbers(bus, 1, 2)
        with closing(CopyingWorker(bus)) as worker:
            abort_batch(worker, 2, drop_marker)
        with closing(CopyingWorker(bus)) as successor:
            successor.copy_through(2)
        assert wait_for_forecasts(bus, [1, 2]) == [1, 2]


@pytest.mark.parametrize("topic", [FORECASTS, OFFSETS_TOPIC])
def test_worker_without_cluster_acl_stops_until_recover(
    brokers, create_settings, monkeypatch, topic
):
    monkeypatch.setattr(transaction_monitor, "HANG_TIMEOUT_SECONDS", 3)
    settings = create_settings(topic)
    user = brokers.create_user(parse_documented_acls("forecaster", settings.topic_prefix))
    limited_settings = Settings(**user, redis=settings.redis, topic_prefix=settings.topic_prefix)

    def poll_with_reconnect(bus):
        deadline = time.monotonic() + 40
        while time.monotonic() < deadline:
            with suppress(TransientConnectionError), closing(CopyingWorker(bus)) as worker:
                while time.monotonic() < deadline:
                    worker.poll()

    with (
        closing(connect_bus(limited_settings)) as limited_bus,
        closing(connect_bus(settings)) as bus,
    ):
        send_numbers(bus, 1, 2)
        with closing(CopyingWorker(limited_bus)) as worker:
            commit_without_leader(brokers, worker, 2)
        with pytest.raises(SmogcastError, match=f"hanging.*{topic}.*smogcast recover.*Alter"):
            poll_with_reconnect(limited_bus)
        for name, value in build_cli_environment(settings).items():
            monkeypatch.setenv(name, value)
        for options in (["--dry-run"], []):
            output = invoke_cli("recover", *options)
            assert "forecaster: Kafka left a committed transaction" in output
        with closing(CopyingWorker(limited_bus)) as successor:
            assert successor.join_group() == {0: 2}
        assert read_topic_events(bus, FORECASTS) == [1, 2]


def test_running_reader_completes_hanging_commit_of_stopped_stage(brokers, create_settings):
    records = []
    with (
        closing(connect_bus(create_settings(FORECASTS))) as bus,
        closing(bus.subscribe("latest", FORECASTS)) as reader,
    ):
        reader.seek(0, wait_until(lambda: reader.poll(0.05).assigned)[0])
        send_numbers(bus, 1, 2)
        with closing(CopyingWorker(bus)) as worker:
            commit_without_leader(brokers, worker, 2)

        def poll_records():
            if (result := reader.poll(0.05)).assigned:  # Its coordinator may be broker 2.
                reader.seek(0, result.assigned[0])
            records.extend(result.records)
            return len(records) == 2

        wait_until(poll_records)
    assert [record.value for record in records] == [b"1", b"2"]
