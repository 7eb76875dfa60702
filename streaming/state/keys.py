"""The names of all Redis keys. They are stored data: changing one breaks existing deployments."""

from typing import Final

# The kinds of the forecaster's per-station entries.
WINDOW_KIND: Final = "window"
WEATHER_KIND: Final = "weather"
PAST_WEATHER_KIND: Final = "past_weather"
PENDING_READING_KIND: Final = "held"
TIMESTAMP_JUMP_KIND: Final = "trial"
PREVIOUS_WINDOW_KIND: Final = "former"
STANDBY_KIND: Final = "standby"
ORIGINS_KIND: Final = "origins"
ACTIVITY_KIND: Final = "activity"
RETRACTION_KIND: Final = "retraction"
TOMBSTONE_KIND: Final = "evicted"
DEFERRED_KIND: Final = "deferred"
CONTROLS_ENTRY: Final = "controls:stations"
"""The forecaster's entry with every `StationControl` of a partition."""


class PartitionKeys:
    """The keys of one stage's partition. They share a hash tag, and so a cluster node."""

    def __init__(self, group_id: str, partition: int) -> None:
        self.checkpoint = hash_tag = build_checkpoint_key(group_id, partition)
        self.entry_names = f"{hash_tag}.names"
        self.heartbeat = f"{hash_tag}.alive"
        self.commit_intent = f"{hash_tag}.intent"
        self.subscribed = f"{hash_tag}.subscribed"
        self.running = f"{hash_tag}.running"


class StreamKeys:
    """The keys that accompany one stream of the embedded bus."""

    def __init__(self, stream_name: str) -> None:
        self.groups = f"{stream_name}.groups"
        self.first_subscription_time = f"{stream_name}.since"
        self.spill_offset = f"{stream_name}.spilled"


def build_group_id(namespace: str, stage: str) -> str:
    """Return the stage's consumer group, which also prefixes its keys."""
    return f"{namespace}.{stage}"


def get_stage_name(namespace: str, group_id: str) -> str:
    return group_id.removeprefix(f"{namespace}.")


def build_checkpoint_key(group_id: str, partition: int | str) -> str:
    return f"{{{group_id}:{partition}}}"


def build_entry_name(kind: str, station_id: str) -> str:
    return f"{kind}:{station_id}"


def build_entry_key(checkpoint_key: str, entry_name: str) -> str:
    """checkpoint.lua builds the same key."""
    return f"{checkpoint_key}:{entry_name}"


def build_lock_channel(group_id: str) -> str:
    return f"{group_id}.claim"


def build_dead_letters_key(group_id: str) -> str:
    return f"{group_id}.undelivered"


def build_start_time_key(group_id: str) -> str:
    return f"{group_id}.start_time"


def build_counters_key(namespace: str) -> str:
    return f"{namespace}.tally"


def build_failures_key(namespace: str, process_id: str | None = None) -> str:
    """Without `process_id`, return the key of the set that lists the processes' keys."""
    return f"{namespace}.failures.{process_id}" if process_id else f"{namespace}.failures"


def build_feed_state_key(namespace: str, name: str) -> str:
    """The 1 is the format version."""
    return f"{namespace}.feeds.1:{name}"


def build_write_probe_key(namespace: str) -> str:
    return f"{namespace}.write_probe"
