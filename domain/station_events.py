"""The operator's commands on a station. They share the readings topic, which orders them.

`parse_message` refuses them, so neither the API nor a feed can submit one.
"""

import re
from typing import Annotated, Final, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from smogcast.domain.arrays import FloatArray
from smogcast.domain.errors import format_validation_error
from smogcast.domain.events import Event, StationId, Time
from smogcast.domain.rejections import InvalidMessageError, MalformedMessageError, RejectionCause
from smogcast.domain.timestamps import HOUR

MAX_STATION_EVENT_BYTES: Final = 512 * 1024
"""A `StationTransfer` holds a window and up to 12 weather runs."""
MAX_PERIOD_COUNT: Final = 1000
"""Of a station's maintenance periods. The oldest are dropped."""
Period = tuple[int, int]
"""Start and end, in Unix seconds."""


class StationControl(BaseModel):
    """The cumulative effect of a station's events. Times are Unix seconds."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    status: Literal["active", "reset", "retired", "renamed"] = "active"
    """Unless `active`, the station's published forecasts are obsolete. The forecaster changes
    `reset` to `active` when the new window can be forecast."""
    renamed_to: StationId | None = None
    maintenance: tuple[Period, ...] = Field((), max_length=MAX_PERIOD_COUNT)
    """Sorted and disjoint."""
    reset_at: int = 0
    """The record time of the last reset, or 0."""
    command_offset: int = -1
    """The log offset of the last event other than a renewal."""
    logged_at: int = 0
    """The record time of the oldest event that a rebuild needs to reproduce this value."""

    def find_maintenance(self, hour_end: int) -> Period | None:
        """Return the period that overlaps the hour ending at `hour_end`, which is then masked."""
        periods = (period for period in self.maintenance if period[0] < hour_end < period[1] + HOUR)
        return next(periods, None)

    def mask_maintenance(self, values: FloatArray, last_hour_end: int) -> None:
        """Set the masked hours of `values`, of shape (hours, ...) and oldest first, to NaN."""
        times = last_hour_end - HOUR * np.arange(len(values))[::-1]
        for start, end in self.maintenance:
            values[(times > start) & (times < end + HOUR)] = np.nan


class _StationEvent(Event):
    type: Literal["station"] = "station"
    station: StationId


class StationRename(_StationEvent):
    """Moves the station's history to `to`. Later messages for `station` are forwarded to it."""

    action: Literal["rename"] = "rename"
    to: StationId

    @model_validator(mode="after")
    def _validate_ids(self) -> Self:
        if self.to == self.station:
            raise ValueError(f"to={self.to!r} must differ from station")
        return self


class StationRetirement(_StationEvent):
    """Deletes the station's window. Its readings are rejected until a `StationReset`."""

    action: Literal["retire"] = "retire"


class StationReset(_StationEvent):
    """Deletes the station's window, and ends a retirement or the forwarding after a rename."""

    action: Literal["reset"] = "reset"


class StationMaintenance(_StationEvent):
    """Masks the hours that overlap `start` to `end` or, with `cancel`, unmasks that period."""

    action: Literal["maintenance"] = "maintenance"
    start: Time
    end: Time
    cancel: bool = False

    @model_validator(mode="after")
    def _validate_period(self) -> Self:
        if self.end <= self.start:
            raise ValueError(f"end={self.end} must be after start={self.start}")
        return self


class StationTransfer(_StationEvent):
    """Written by the forecaster, to carry a renamed station's state to its new partition."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    action: Literal["transfer"] = "transfer"
    previous: StationId
    maintenance: tuple[Period, ...] = Field((), max_length=MAX_PERIOD_COUNT)
    entries: dict[str, bytes] = Field(default_factory=dict)
    """The forecaster's state entries, by kind."""


class StationRenewal(_StationEvent):
    """Written by the forecaster, so that `control` outlives the topic's retention."""

    action: Literal["renew"] = "renew"
    control: StationControl


StationEvent = (
    StationRename
    | StationRetirement
    | StationReset
    | StationMaintenance
    | StationTransfer
    | StationRenewal
)
_ADAPTER: Final[TypeAdapter[StationEvent]] = TypeAdapter(
    Annotated[StationEvent, Field(discriminator="action")]
)
_STATION_TYPE: Final = re.compile(rb'"type"\s*:\s*"station"')


def parse_station_event(message: bytes) -> StationEvent | None:
    """Return None if `message` has another `type`. Raises InvalidMessageError."""
    if not _STATION_TYPE.search(message):
        return None
    if len(message) > MAX_STATION_EVENT_BYTES:
        reason = f"size={len(message):,} bytes is over the limit of {MAX_STATION_EVENT_BYTES:,}"
        raise InvalidMessageError(RejectionCause.TOO_LARGE, reason)
    try:
        return _ADAPTER.validate_json(message)
    except ValidationError as error:
        raise MalformedMessageError(format_validation_error(error)) from None
