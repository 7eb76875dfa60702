"""Creates smogcast's Kafka topics, and validates and upgrades their configuration."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, combinations
from typing import Any, Final

import structlog
from kafka import errors as kafka_errors
from kafka.admin import ConfigResource
from kafka.protocol.api_key import ApiKey
from kafka.protocol.metadata import MetadataRequest
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from smogcast.domain.errors import ConfigurationError
from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.kafka.clients import (
    DEFAULT_BATCH_BYTES,
    MAX_BATCH_BYTES,
    REQUEST_TIMEOUT_MS,
    TopicMetadata,
)
from smogcast.streaming.kafka.errors import SEE_ACLS
from smogcast.streaming.kafka.workarounds import get_api_versions, send_request
from smogcast.streaming.topics import FORECASTS, READINGS

log = structlog.get_logger()

DAY_MS: Final = 86_400_000
RETENTION_MS: Final = 35 * DAY_MS
"""Longer than the 30-day window. Also the longest downtime that loses no unread record."""
MIN_FORECAST_RETENTION_MS: Final = 7 * DAY_MS
"""Version 0.1 created the forecasts topic with this retention."""
DURABLE_REPLICA_COUNT: Final = 3
_REQUIRED_APIS: Final = (
    ApiKey.InitProducerId,
    ApiKey.DescribeProducers,
    ApiKey.DescribeTransactions,
    ApiKey.ListTransactions,
)
_TOPIC_ID_METADATA_VERSION: Final = 10


def check_broker_apis(admin: Any) -> None:
    """Raise ConfigurationError unless the broker has topic ids and Kafka 3.0's transaction APIs."""
    versions = get_api_versions(admin)
    missing = [api.name for api in _REQUIRED_APIS if api.value not in versions]
    if versions[ApiKey.Metadata.value][1] < _TOPIC_ID_METADATA_VERSION:
        missing.insert(0, f"topic ids (Metadata version {_TOPIC_ID_METADATA_VERSION})")
    if missing:
        raise ConfigurationError(
            f"smogcast needs Kafka 3.0 or later. This broker lacks {', '.join(missing)}. "
            "docs/guides/deployment.md lists the supported servers."
        )


def create_topic(admin: Any, topic: str, name: str, settings: Settings) -> None:
    """Create `topic`, whose name with the prefix is `name`, unless it already exists."""
    # `admin.describe_cluster()` raises KeyError on older brokers, such as 3.0.
    broker_count = len(send_request(admin, MetadataRequest(topics=[])).brokers)
    replica_count = settings.replication or min(DURABLE_REPLICA_COUNT, broker_count)
    options = {"num_partitions": settings.partitions, "replication_factor": replica_count}
    required = {"cleanup.policy": "delete", "retention.ms": RETENTION_MS, "retention.bytes": -1}
    optional = _get_config_minimums(topic, replica_count).items()
    # An older broker or a managed service may refuse an optional key: try the largest subset first.
    sizes = range(len(optional), -1, -1)
    for subset in chain.from_iterable(combinations(optional, size) for size in sizes):
        config = {key: str(value) for key, value in (required | dict(subset)).items()}
        try:
            with suppress(kafka_errors.TopicAlreadyExistsError):
                admin.create_topics({name: options | {"configs": config}})
            break
        except kafka_errors.InvalidConfigurationError, kafka_errors.PolicyViolationError:
            if not subset:
                raise
        except kafka_errors.AuthorizationError:
            raise ConfigurationError(
                f"Kafka lets this user neither Describe {name} nor Create it. {SEE_ACLS}"
            ) from None
    admin.wait_for_topics([name], REQUEST_TIMEOUT_MS)


def describe_topic(admin: Any, name: str) -> TopicMetadata:
    description = _fetch_description(admin, name)
    return TopicMetadata(name, len(description["partitions"]), str(description["topic_id"]))


def fetch_batch_bytes(admin: Any, name: str) -> int:
    """Return the size of the batches to produce to `name`. Larger ones need fewer requests."""
    if "DESCRIBE_CONFIGS" not in _fetch_description(admin, name)["authorized_operations"]:
        return DEFAULT_BATCH_BYTES
    limit = _fetch_config(admin, name).get("max.message.bytes")
    return min(int(limit["value"]), MAX_BATCH_BYTES) if limit else DEFAULT_BATCH_BYTES


def check_topic_config(admin: Any, topic: str, name: str) -> dict[str, str]:
    """Validate the configuration of `topic`, whose name with the prefix is `name`.

    Returns the changes that would replace unsafe defaults.
    Raises ConfigurationError if a stage's state could not be rebuilt from the topic.
    """
    config, description = _fetch_config(admin, name), _fetch_description(admin, name)
    if not config:
        if "DESCRIBE_CONFIGS" in description["authorized_operations"]:
            raise TransientConnectionError(f"Kafka has no configuration for {name} yet")
        raise ConfigurationError(f"Kafka refused DescribeConfigs on {name}. {SEE_ACLS}")
    if "compact" in config["cleanup.policy"]["value"]:
        raise ConfigurationError(
            f"{name} is compacted, which keeps only each station's last message. "
            "Set its cleanup.policy to delete."
        )
    retention_ms = int(config["retention.ms"]["value"])
    if 0 <= retention_ms < (MIN_FORECAST_RETENTION_MS if topic == FORECASTS else RETENTION_MS):
        raise ConfigurationError(
            f"{name} keeps records for {retention_ms / DAY_MS:.3g} days, too few to rebuild a "
            f"stage's state from. Set its retention.ms to {RETENTION_MS} or more."
        )
    if (retention_bytes := int(config["retention.bytes"]["value"])) >= 0:
        message = "retention.bytes may delete records before retention.ms does"
        log.warning(message, topic=name, retention_bytes=retention_bytes)
    changes = {}
    if retention_ms == MIN_FORECAST_RETENTION_MS:
        changes["retention.ms"] = str(RETENTION_MS)
    replica_count = min(len(partition["replica_nodes"]) for partition in description["partitions"])
    for key, minimum in _get_config_minimums(topic, replica_count).items():
        # A value that was set on the topic itself is the operator's choice.
        is_default = key in config and config[key]["config_source"] != "DYNAMIC_TOPIC_CONFIG"
        if is_default and int(config[key]["value"]) < minimum:
            changes[key] = str(minimum)
    return changes


def upgrade_topic_config(admin: Any, name: str, changes: Mapping[str, str]) -> None:
    """Apply `changes` to the topic `name`. If Kafka refuses them, log a warning."""
    resource = ConfigResource("TOPIC", name, dict(changes))
    result = admin.alter_configs([resource], raise_on_unknown=False)["topic"][name]
    if result == "OK":
        log.info("upgraded the topic configuration", topic=name, changes=changes)
    else:
        message = "cannot upgrade the topic configuration; apply the changes with kafka-configs.sh"
        log.warning(message, topic=name, changes=changes, reason=result)


def _fetch_config(admin: Any, name: str) -> Any:
    """Return the entries by key. After an error there are none: kafka-python discards its code."""
    entries = admin.describe_configs([ConfigResource("TOPIC", name)], config_filter="all")
    return entries["topic"][name]


def _get_config_minimums(topic: str, replica_count: int) -> dict[str, int]:
    """Return the lower bounds for the keys whose Kafka defaults are unsafe for `topic`."""
    minimums = {}
    if replica_count >= DURABLE_REPLICA_COUNT:
        # With the default of 1, a leader acknowledges records that no other replica has.
        minimums["min.insync.replicas"] = 2
    if topic != READINGS:
        # With Kafka 4's default of one hour, a worker whose clock is ahead cannot publish.
        minimums["message.timestamp.after.max.ms"] = RETENTION_MS
    return minimums


@retry(
    retry=retry_if_exception_type(TransientConnectionError),
    stop=stop_after_delay(REQUEST_TIMEOUT_MS / 1000),
    wait=wait_fixed(0.05),
    reraise=True,
)
def _fetch_description(admin: Any, name: str) -> Any:
    """Retried, because a new topic's metadata reaches the brokers at different times."""
    (description,) = admin.describe_topics([name])
    if not description["partitions"]:
        raise TransientConnectionError(f"Kafka has no partition metadata for {name}")
    return description
