"""The forecaster's messages on the rejected topic. Consumers branch on `cause`, not `reason`."""

import base64
from collections.abc import Iterable
from typing import Final

from smogcast.domain.events import MAX_MESSAGE_BYTES, Reading, Rejection
from smogcast.domain.rejections import RejectionCause
from smogcast.domain.timestamps import HOUR, format_timestamp
from smogcast.domain.validation import MAX_STEP_SECONDS
from smogcast.domain.variables import VALID_RANGES, VARIABLE_SPECS
from smogcast.streaming.records import Message, Record
from smogcast.streaming.topics import REJECTED

MAX_REJECTED_BYTES: Final = 2 * MAX_MESSAGE_BYTES
"""After JSON escaping, a payload of this size still fits Kafka's default record size."""
MAX_KEY_BYTES: Final = 512
_VALUES_APPLIED: Final = "the reading's valid values were applied"
type Description = tuple[RejectionCause, str]
"""A rejection's `cause` and `reason`."""


def describe_out_of_range(reading: Reading, variables: Iterable[str]) -> Description:
    violations = ", ".join(
        f"{name}={getattr(reading, name):g} is outside {list(VALID_RANGES[name])} "
        f"{VARIABLE_SPECS[name].unit}"
        for name in variables
    )
    return RejectionCause.IMPOSSIBLE_VALUE, f"{violations}; {_VALUES_APPLIED}"


def describe_misalignment(time: int, newest_time: int) -> Description:
    return RejectionCause.MISALIGNED, (
        f"time={format_timestamp(time)} is misaligned: this station's hours end at minute "
        f"{newest_time % HOUR // 60} in UTC"
    )


def describe_unconfirmed_jump(time: int, next_time: int) -> Description:
    return RejectionCause.MISDATED, (
        f"time={format_timestamp(time)} is more than {MAX_STEP_SECONDS // HOUR} h after the latest "
        f"reading and was not confirmed by the next reading ({format_timestamp(next_time)})"
    )


def describe_rollback(time: int, resumed_time: int, newest_time: int) -> Description:
    return RejectionCause.MISDATED, (
        f"time={format_timestamp(time)} was rolled back, with the hours up to "
        f"{format_timestamp(newest_time)}: the station resumed at {format_timestamp(resumed_time)}"
    )


def describe_duplicate_origin(time: int) -> Description:
    return RejectionCause.DUPLICATE_ORIGIN, (
        f"time={format_timestamp(time)} was not forecast, because the station passed this origin "
        f"before it was rewound, reset or evicted; {_VALUES_APPLIED}"
    )


def describe_station_limit(limit: int) -> Description:
    reason = f"too many stations: the partition is at its limit of {limit:,}"
    return RejectionCause.TOO_MANY_STATIONS, reason


def describe_unlisted_station(station_id: str) -> Description:
    reason = f"station={station_id!r} is not in the stations file, and listed_stations_only is set"
    return RejectionCause.UNLISTED_STATION, reason


def describe_retired_station(station_id: str) -> Description:
    reason = f"station={station_id!r} is retired; `smogcast stations reset` reactivates it"
    return RejectionCause.RETIRED_STATION, reason


def describe_forwarding_loop(station_id: str, limit: int) -> Description:
    return RejectionCause.FORWARDING_LOOP, (
        f"station={station_id!r} is a former id, and the message was already forwarded {limit} "
        "times; run `smogcast stations reset` on the id that should be current"
    )


def describe_non_finite(model_name: str) -> Description:
    reason = f"model {model_name} returned a non-finite forecast; {_VALUES_APPLIED}"
    return RejectionCause.MODEL_FAILED, reason


def build_rejection(record: Record, description: Description, topic_name: str) -> Message:
    """Return the message that reports `record`, which was read from `topic_name`."""
    (cause, reason), payload = description, record.value[:MAX_REJECTED_BYTES]
    event = Rejection(
        reason=reason,
        cause=cause,
        topic=topic_name,
        partition=record.partition,
        offset=record.offset,
        truncated=len(payload) < len(record.value),
    )
    try:
        event.message = payload.decode()
    except UnicodeDecodeError:
        event.message_base64 = base64.b64encode(payload).decode()
    value = event.model_dump_json(exclude_none=True).encode()
    return Message(REJECTED, record.key and record.key[:MAX_KEY_BYTES], value, label=cause.value)
