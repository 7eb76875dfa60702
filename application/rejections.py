"""Reads and summarizes the rejected topic, and resends its messages."""

import base64
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from itertools import batched
from typing import Any, Final, Literal, NamedTuple

import orjson

from smogcast.application.factories import connect_bus
from smogcast.domain.events import Reading, Rejection
from smogcast.domain.history_events import is_history_message, parse_history_message
from smogcast.domain.quality_control import MAX_STATION_ID_LENGTH
from smogcast.domain.rejections import InvalidMessageError
from smogcast.domain.timestamps import format_timestamp
from smogcast.domain.validation import validate_message
from smogcast.runtime.settings import Settings
from smogcast.streaming.records import Message, Record
from smogcast.streaming.topics import READINGS, REJECTED

RESEND_BATCH_SIZE: Final = 1000
MAX_LISTED_STATION_COUNT: Final = 3
_NUMBER_PATTERN: Final = re.compile(r"(?<!\w)-?\d[\w:.+-]*")
"""Matches a time, a value or an offset, but not the 25 of pm25."""
_LEGACY_APPLIED_SUFFIX: Final = "the reading's possible values were kept"
"""Rejections stored without a `cause` end with this text if their valid values were applied."""


class RejectedMessage(NamedTuple):
    rejected_at: int
    """Unix time in seconds."""
    station: str
    reason: str
    message: bytes
    is_partially_applied: bool


def read_rejections(
    settings: Settings, station_ids: Collection[str] | None, reason_text: str, since: int | None
) -> Iterator[RejectedMessage]:
    """Yield the rejections from Unix time `since` whose reason contains `reason_text`."""
    with closing(connect_bus(settings)) as bus:
        for rejection in parse_rejections(bus.read_history(REJECTED)):
            if (
                (not station_ids or rejection.station in station_ids)
                and reason_text.casefold() in rejection.reason.casefold()
                and rejection.rejected_at >= (since or 0)
            ):
                yield rejection


def parse_rejections(records: Iterable[Record]) -> Iterator[RejectedMessage]:
    """Skips records that are not valid `Rejection` events."""
    for record in records:
        try:
            event = Rejection.model_validate_json(record.value)
            message = (event.message or "").encode() or base64.b64decode(event.message_base64 or "")
        except ValueError:
            continue
        key = (record.key or b"").decode(errors="replace")
        station = (_parse_station_id(message) or key or "(unknown)")[:MAX_STATION_ID_LENGTH]
        cause, reason = event.cause, event.reason
        is_applied = cause.keeps_values if cause else reason.endswith(_LEGACY_APPLIED_SUFFIX)
        yield RejectedMessage(record.timestamp // 1000, station, reason, message, is_applied)


def _parse_station_id(message: bytes) -> str | None:
    with suppress(orjson.JSONDecodeError, TypeError, KeyError):
        if isinstance(station := orjson.loads(message)["station"], str | int):
            return str(station)
    return None


def summarize_rejections(
    rejections: Iterable[RejectedMessage], group_by: Literal["reason", "station"]
) -> list[dict[str, Any]]:
    """Return a row for each group, largest first. Numbers do not distinguish two reasons."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    newest: dict[str, RejectedMessage] = {}
    labels, by_reason = {}, group_by == "reason"
    for rejection in rejections:
        template = _NUMBER_PATTERN.sub("", rejection.reason)
        key, subkey = (template, rejection.station) if by_reason else (rejection.station, template)
        counts[key][subkey] += 1
        labels[key, subkey] = rejection.station if by_reason else rejection.reason
        if rejection.rejected_at >= newest.get(key, rejection).rejected_at:
            newest[key] = rejection
    rows = []
    for key, counter in sorted(counts.items(), key=lambda item: -item[1].total()):
        listed = counter.most_common(MAX_LISTED_STATION_COUNT if by_reason else 1)
        text = ", ".join(labels[key, subkey] for subkey, _ in listed)
        if unlisted_count := len(counter) - len(listed):
            text += f" (and {unlisted_count:,} more)"
        row = {"count": counter.total(), "newest": format_timestamp(newest[key].rejected_at)}
        if by_reason:
            rows.append(row | {"stations": text, "reason": newest[key].reason})
        else:
            rows.append(row | {"station": key, "reason": text})
    return rows


def list_unapplied_messages(rejections: Iterable[RejectedMessage]) -> list[bytes]:
    """Return each message once. A partially applied one would overwrite later corrections."""
    messages = (item.message for item in rejections if not item.is_partially_applied)
    return list(dict.fromkeys(messages))


def select_resendable_messages(messages: Iterable[bytes]) -> list[Message]:
    """Return the messages that pass validation now, in order of event time."""
    now_ms, valid = time.time_ns() // 10**6, []
    for message in messages:
        with suppress(InvalidMessageError):
            if is_history_message(message):
                history = parse_history_message(message)
                station_id, event_time = history.station, history.start
            else:
                event = validate_message(message, now_ms)
                station_id = event.station
                event_time = event.time if isinstance(event, Reading) else event.issued_at
            valid.append((event_time, Message(READINGS, station_id.encode(), message)))
    return [message for _, message in sorted(valid, key=lambda pair: pair[0])]


def resend_messages(settings: Settings, messages: Iterable[bytes]) -> int:
    """Send the messages that pass validation now to the readings topic. Returns their count."""
    resendable = select_resendable_messages(messages)
    with closing(connect_bus(settings)) as bus:
        for batch in batched(resendable, RESEND_BATCH_SIZE, strict=False):
            bus.send(batch)
    return len(resendable)
