"""The message in which `replay` sends readings that are too old for any window.

It shares the readings topic, so it is ordered with the station's other readings. Only the archiver
stores it. One message replaces up to `MAX_HISTORY_HOURS` backfill readings.
"""

from typing import Annotated, Final, Literal

from pydantic import Field, ValidationError

from smogcast.domain.errors import format_validation_error
from smogcast.domain.events import MAX_MESSAGE_BYTES, Event, ForwardCount, HourEnd, StationId
from smogcast.domain.rejections import MalformedMessageError
from smogcast.domain.variables import Variable

MAX_HISTORY_HOURS: Final = 168
_PREFIX: Final = b'{"type":"history"'
_Column = Annotated[list[float | None], Field(max_length=MAX_HISTORY_HOURS)]


class ReadingHistory(Event):
    """Consecutive hours of one station, from `start`. Null keeps the stored value."""

    type: Literal["history"]
    station: StationId
    start: HourEnd
    values: dict[Variable, _Column]
    forward_count: ForwardCount = 0


def is_history_message(message: bytes) -> bool:
    """Check only the first field, so that other messages are not parsed twice."""
    return message.startswith(_PREFIX)


def parse_history_message(message: bytes) -> ReadingHistory:
    """Raises MalformedMessageError."""
    if len(message) > MAX_MESSAGE_BYTES:
        raise MalformedMessageError(f"size={len(message):,} is over {MAX_MESSAGE_BYTES:,} bytes")
    try:
        return ReadingHistory.model_validate_json(message)
    except ValidationError as error:
        raise MalformedMessageError(format_validation_error(error)) from None
