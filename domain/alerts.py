"""The message on the alerts topic. Its JSON Schema is published in docs/schemas."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Literal, Protocol, Self

import structlog
from pydantic import AwareDatetime, BaseModel, Field, StringConstraints, ValidationError

from smogcast.domain.air_quality_index import Averaging
from smogcast.domain.averaging import Statistic
from smogcast.domain.errors import format_validation_error
from smogcast.domain.events import Event, StationId, is_none
from smogcast.domain.sensor_health import CauseName
from smogcast.domain.variables import Pollutant

log = structlog.get_logger()
AlertStatus = Literal["raised", "updated", "cleared", "lapsed"]
_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Author = Annotated[_Text, Field(max_length=100, pattern=r"^[^\x00-\x1f\x7f]*$")]
Note = Annotated[_Text, Field(max_length=1000, pattern=r"^[^\x00-\x09\x0b-\x1f\x7f]*$")]


class Intervention(BaseModel):
    """A person's change to a published forecast. `author` is as stated, not authenticated."""

    author: Author
    time: AwareDatetime
    note: Note

    @classmethod
    def create(cls, author: str, note: str) -> Self:
        """Return an intervention at the present time. Raises ValidationError."""
        return cls(author=author, time=datetime.now(UTC), note=note)


class Outlook(BaseModel):
    """The forecast for an episode. Concentrations are in µg/m³."""

    averaging: Averaging
    threshold: float | None = Field(description="Null only for an index without sub-indices.")
    probability: float = Field(description="Maximum exceedance probability of the periods.")
    start: AwareDatetime = Field(description="Start of the first hour or day at risk.")
    end: AwareDatetime = Field(description="End of the last hour or day at risk.")
    peak: float = Field(description="Maximum median of the hours or days at risk.")
    peak_high: float = Field(description="The 90th percentile in the peak's hour or day.")
    peak_start: AwareDatetime = Field(description="Start of the peak's hour or day.")
    index: str
    category: str | None = Field(description="The peak's band, if `averaging` is the index's.")
    pollutant: Pollutant | None = Field(
        default=None,
        exclude_if=is_none,
        description="The rule's pollutant, or the dominant one at the peak. Absent only if a "
        "station rule is about PM2.5.",
    )
    statistic: Statistic | None = Field(
        default=None,
        exclude_if=is_none,
        description="The day's value that `threshold` and `peak` refer to. Absent means `mean`.",
    )
    min_category: str | None = Field(
        default=None,
        exclude_if=is_none,
        description="Present if the rule is about the whole index. `probability` is then that of "
        "this band or a worse one, from any pollutant.",
    )


class AlertArea(BaseModel):
    name: str
    stations: list[StationId]
    polygon: list[tuple[float, float]] | None = Field(
        description="A closed ring of (latitude, longitude). Null without station coordinates."
    )


class Alert(Event):
    """A self-contained message about an episode, which replaces the episode's previous one."""

    id: str = Field(description="Unique id, composed of `episode` and `sequence`.")
    episode: str
    sequence: int = Field(description="Message number within the episode, from 1.")
    status: AlertStatus = Field(description="`lapsed` closes an episode without an all-clear.")
    rule: str = Field(description="The rule's name, or `stale` for an inactive or faulty station.")
    station: StationId = Field(description="The station id or, with `area`, the area's name.")
    name: str | None
    latitude: float | None
    longitude: float | None
    timezone: str
    origin: AwareDatetime = Field(description="Origin of the station's newest forecast.")
    issued_at: AwareDatetime
    previous_issued_at: AwareDatetime | None
    expires: AwareDatetime = Field(description="The message is obsolete after this time.")
    outlook: Outlook | None = Field(description="Null if stale. When closing, the last published.")
    headline: str
    description: str
    sensor_fault: CauseName | None = Field(
        default=None,
        exclude_if=is_none,
        description="The cause, if the message is about a faulty sensor. Otherwise absent.",
    )
    area: AlertArea | None = Field(
        default=None, exclude_if=is_none, description="Present if the rule's scope is `area`."
    )
    cancellation: Intervention | None = Field(
        default=None,
        exclude_if=is_none,
        description="Present if a person closed the episode. `status` is then `lapsed`.",
    )

    @property
    def subject(self) -> str:
        """The record key."""
        return self.station

    @property
    def series(self) -> tuple[str, str]:
        """A later message of the same series supersedes this one."""
        return self.station, self.rule

    @property
    def is_open(self) -> bool:
        return self.status in ("raised", "updated")


class AlertRecord(Protocol):
    @property
    def offset(self) -> int: ...
    @property
    def value(self) -> bytes: ...


def parse_events[E: Event](event_type: type[E], records: Iterable[AlertRecord]) -> Iterator[E]:
    """Yield the events in `records`. An invalid record is logged and skipped."""
    for record in records:
        try:
            yield event_type.model_validate_json(record.value)
        except ValidationError as error:
            name, reason = event_type.__name__.lower(), format_validation_error(error)
            log.warning(f"invalid {name}", offset=record.offset, reason=reason)


def parse_alerts(records: Iterable[AlertRecord]) -> Iterator[Alert]:
    return parse_events(Alert, records)
