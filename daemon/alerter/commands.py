"""The keys of the areas topic, and the overrides and cancellations that share it with forecasts."""

import datetime
from collections.abc import Iterable, Mapping
from typing import Annotated, Final, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, TypeAdapter

from smogcast.domain.alerts import Alert, Intervention
from smogcast.domain.bulletins import Bulletin, Override
from smogcast.domain.serialization import check_format_version, wrap_decode_errors
from smogcast.domain.timestamps import load_timezone
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Message
from smogcast.streaming.topics import AREA_ALERTER, AREAS

FORMAT_VERSION: Final = 1
CANCELLATIONS_ENTRY: Final = "cancellations"
"""The `AreaAlerter`'s state entry from which the `Alerter` reads the cancelled episodes."""
COMMAND_PREFIX: Final = b'{"command":'


class GroupKey(NamedTuple):
    """Identifies forecasts that are evaluated together: an area's, or one station's pollutants."""

    scope: Literal["area", "station"]
    subject: str

    @classmethod
    def from_alert(cls, alert: Alert) -> Self:
        return cls("area" if alert.area else "station", alert.station)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Invert `str`. Raises ValueError."""
        scope, _, subject = text.partition(":")
        if subject and scope in ("area", "station"):
            return cls("area" if scope == "area" else "station", subject)
        raise ValueError(f"key={text[:40]!r} must start with area: or station:")

    def __str__(self) -> str:
        return f"{self.scope}:{self.subject}"


class CancelCommand(BaseModel):
    command: Literal["cancel"] = "cancel"
    version: Literal[1] = 1
    episode: str
    intervention: Intervention


class OverrideCommand(BaseModel):
    command: Literal["override"] = "override"
    version: Literal[1] = 1
    bulletin_date: datetime.date
    day: datetime.date
    override: Override


type Command = CancelCommand | OverrideCommand
_COMMAND_ADAPTER: Final[TypeAdapter[Command]] = TypeAdapter(
    Annotated[CancelCommand | OverrideCommand, Field(discriminator="command")]
)
_CANCELLATIONS_ADAPTER: Final = TypeAdapter(dict[str, Intervention])


def parse_command(value: bytes) -> Command | None:
    """Return None if `value` is not a command. Raises ValidationError."""
    return _COMMAND_ADAPTER.validate_json(value) if value.startswith(COMMAND_PREFIX) else None


def create_cancel_message(alert: Alert, intervention: Intervention) -> Message:
    """Return the command that cancels the episode whose last message is `alert`.

    Raises ValueError if the episode cannot be cancelled.
    """
    if not alert.is_open:
        raise ValueError(f"episode {alert.episode} is already closed: status={alert.status}")
    if alert.outlook is None:
        raise ValueError(
            f"episode {alert.episode} is about an inactive or faulty station, not pollution. "
            "Retire the station, or put it in maintenance"
        )
    command = CancelCommand(episode=alert.episode, intervention=intervention)
    return _create_message(GroupKey.from_alert(alert), command)


def create_override_message(
    bulletin: Bulletin, day: str | datetime.date, category: str, intervention: Intervention
) -> Message:
    """Return the command that overrides `day`: `today`, `tomorrow` or a date in `bulletin`.

    `today` is the area's local date at the time of `intervention`. Raises ValueError if
    `bulletin` has no such day or category.
    """
    dates = {str(entry.date): entry.date for entry in bulletin.days}
    today = intervention.time.astimezone(load_timezone(bulletin.timezone)).date()
    named_dates = {"today": today, "tomorrow": today + datetime.timedelta(1)}
    dates |= {name: value for name, value in named_dates.items() if str(value) in dates}
    if str(day) not in dates:
        raise ValueError(
            f"day={str(day)[:40]!r} must be one of {', '.join(dates)}: the latest bulletin is "
            f"that of {bulletin.date}, and today is {today}"
        )
    override = Override(category=bulletin.get_category(category).name, **dict(intervention))
    command = OverrideCommand(bulletin_date=bulletin.date, day=dates[str(day)], override=override)
    return _create_message(GroupKey("area", bulletin.area), command)


def _create_message(key: GroupKey, command: Command) -> Message:
    return Message(AREAS, str(key).encode(), command.model_dump_json().encode())


def encode_cancellations(cancellations: dict[str, Intervention]) -> bytes:
    """The result is empty if `cancellations` is, which deletes the state entry."""
    encoded = bytes([FORMAT_VERSION]) + _CANCELLATIONS_ADAPTER.dump_json(cancellations)
    return encoded if cancellations else b""


def decode_cancellations(entries: Iterable[bytes]) -> dict[str, Intervention]:
    cancellations: dict[str, Intervention] = {}
    for entry in filter(None, entries):
        with wrap_decode_errors("the cancelled episodes"):
            check_format_version(entry[0], FORMAT_VERSION)
            cancellations |= _CANCELLATIONS_ADAPTER.validate_json(entry[1:])
    return cancellations


def read_cancellations(bus: Bus) -> Mapping[str, Intervention]:
    """Return the recent cancellations, by episode id."""
    (entries,) = bus.read_remote_state(AREA_ALERTER, AREAS, [CANCELLATIONS_ENTRY], ())
    return decode_cancellations(entries)
