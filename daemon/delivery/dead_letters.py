"""Stores the undelivered alerts and bulletins, in one Redis hash per channel.

An entry refers to a message on its topic and expires with it, so the hash is bounded by the
topic's retention and never drops an entry that could still be resent.
"""

import time
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import orjson

from smogcast.domain.serialization import check_format_version, wrap_decode_errors
from smogcast.domain.timestamps import DAY
from smogcast.runtime.settings import Settings
from smogcast.streaming.redis_client import translate_redis_errors
from smogcast.streaming.state import keys
from smogcast.streaming.state.counters import read_counters
from smogcast.streaming.topics import ALERTS, RETENTION_DAYS

FORMAT_VERSION: Final = 1
RETENTION_SECONDS: Final = RETENTION_DAYS[ALERTS] * DAY
STAGE_PREFIX: Final = "delivery."


def get_delivery_stage_name(receiver_name: str) -> str:
    return f"{STAGE_PREFIX}{receiver_name}"


class DeadLetter(NamedTuple):
    published_at: int
    """Unix time in seconds of the alert's record."""
    alert_id: str
    station: str
    reason: str


class DeadLetterStore:
    """Every method raises TransientConnectionError if Redis is unreachable."""

    def __init__(self, client: Any, namespace: str, receiver_name: str) -> None:
        self._client, self.stage_name = client, get_delivery_stage_name(receiver_name)
        group_id = keys.build_group_id(namespace, self.stage_name)
        self._key = keys.build_dead_letters_key(group_id)
        self._start_time_key = keys.build_start_time_key(group_id)

    @translate_redis_errors()
    def add(self, letter: DeadLetter) -> None:
        """Idempotent: an entry with the same `alert_id` is replaced."""
        value = orjson.dumps([FORMAT_VERSION, letter.published_at, letter.station, letter.reason])
        self._client.hset(self._key, letter.alert_id, value)
        # Deletes the hash of a receiver that was removed from the settings.
        self._client.expire(self._key, RETENTION_SECONDS)

    @translate_redis_errors()
    def remove(self, alert_ids: Sequence[str]) -> None:
        if alert_ids:
            self._client.hdel(self._key, *alert_ids)

    def remove_expired(self) -> None:
        letters, cutoff = self.list_entries(), time.time() - RETENTION_SECONDS
        self.remove([letter.alert_id for letter in letters if letter.published_at < cutoff])

    @translate_redis_errors()
    def count_entries(self) -> int:
        return int(self._client.hlen(self._key))

    @translate_redis_errors()
    def list_entries(self) -> list[DeadLetter]:
        """Return all entries, oldest first."""
        letters = []
        for alert_id, value in dict(self._client.hscan_iter(self._key, count=1000)).items():
            with wrap_decode_errors(f"{self._key} in Redis"):
                version, *fields = orjson.loads(value)
                check_format_version(version, FORMAT_VERSION)
                published_at, station, reason = fields
            letters.append(DeadLetter(published_at, alert_id.decode(), station, reason))
        return sorted(letters)

    @translate_redis_errors()
    def load_start_time(self, default: int) -> int:
        """Return the Unix time at which the receiver was added, storing `default` if unknown."""
        self._client.set(self._start_time_key, default, nx=True)
        return int(self._client.get(self._start_time_key) or default)

    def close(self) -> None:
        self._client.close()


@translate_redis_errors()
def count_dead_letters(client: Any, settings: Settings) -> dict[str, int]:
    """Return the entry count of each channel that is configured here or ran recently elsewhere."""
    stages = read_counters(client, settings.namespace)
    names = {stage.removeprefix(STAGE_PREFIX) for stage in stages if stage.startswith(STAGE_PREFIX)}
    return {
        name: DeadLetterStore(client, settings.namespace, name).count_entries()
        for name in sorted(names | settings.get_delivery_channels().keys())
    }
