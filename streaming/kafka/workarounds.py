"""Uses kafka-python 3.0.13's private API.

Review this, `record_decoding` and `record_encoding` on each upgrade.
"""

from threading import RLock
from typing import Any, Final

from kafka import TopicPartition
from kafka.errors import KafkaError
from kafka.protocol.schemas.fields.struct import StructField

_compilation_lock: Final = RLock()
_compile_decoder: Final = StructField.compiled_decode_from


def install_decoder_lock() -> None:
    """Serialize the compilation of response decoders in this process. Idempotent.

    kafka-python compiles each decoder on first use and mutates shared state meanwhile. Two threads
    can cache a decoder that always raises, after which no client can read that response type.
    """
    StructField.compiled_decode_from = _compile_decoder_with_lock


def _compile_decoder_with_lock(*arguments: Any, **options: Any) -> Any:
    with _compilation_lock:
        return _compile_decoder(*arguments, **options)


def retry_requests_after_coordinator_loss(producer: Any) -> None:
    """Keep `producer` from dropping a transactional request when `await_ready` raises.

    If it returns False instead, the producer finds the new coordinator and resends the request.
    """
    client = producer._sender._client
    await_ready = client.await_ready

    def try_await_ready(node_id: Any, timeout_ms: int) -> bool:
        try:
            return bool(await_ready(node_id, timeout_ms))
        except KafkaError:
            return False

    client.await_ready = try_await_ready


def disable_batch_splits(producer: Any) -> None:
    """Fail a batch that is too large for its topic, so that its records share one outcome.

    A split also makes `flush` raise UnknownError, which hides the cause.
    """
    producer._sender._can_split = lambda *_: False


def is_connected(consumer: Any) -> bool:
    # Copied, because the I/O thread mutates the dictionary.
    return any(connection.connected for connection in consumer._manager._conns.copy().values())


def get_cached_metadata(consumer: Any, topic_name: str) -> tuple[int, str]:
    """Return the partition count (0 if the topic is absent) and the topic id, without I/O."""
    cluster = consumer._manager.cluster
    return len(cluster.partitions_for_topic(topic_name) or ()), str(cluster.topic_id(topic_name))


def get_api_versions(admin: Any) -> Any:
    """`admin.api_versions()` raises ValueError if the broker has an API newer than the client."""
    return admin._manager.broker_version_data.api_versions


def send_request(admin: Any, request: Any, broker_id: int | None = None) -> Any:
    """Send `request` to `broker_id`, or to any broker, and return the response."""

    async def send() -> Any:
        return await admin._manager.send(request, node_id=broker_id)

    return admin._manager.run(send)


def send_group_request(admin: Any, request: Any, group: str) -> Any:
    """Send `request` to the coordinator of `group`."""
    return send_request(admin, request, admin._manager.run(admin._find_coordinator_id, group))


def send_leader_request(admin: Any, request: Any, partition: TopicPartition) -> Any:
    """Send `request` to the leader of `partition`."""
    (leader_id,) = admin._manager.run(admin._async_get_leader_for_partitions, [partition])
    return send_request(admin, request, leader_id)


def describe_group(admin: Any, group: str) -> Any:
    """`admin.describe_groups` drops the error code, so an error would look like an empty group."""
    return send_group_request(admin, admin._describe_groups_request([group]), group).groups[0]


def get_positions(consumer: Any) -> dict[int, int]:
    """Return the known positions by partition. `position` can block, or raise in a rebalance."""
    states = dict(consumer._subscription.assignment).items()
    return {key.partition: position.offset for key, state in states if (position := state.position)}
