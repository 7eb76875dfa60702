"""The message on the bulletins topic. Its JSON Schema is published in docs/schemas."""

import datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from smogcast.domain.alerts import Intervention
from smogcast.domain.events import Event, StationId
from smogcast.domain.variables import Pollutant


class Category(BaseModel):
    """A band of the index, as it was defined when the bulletin was issued."""

    name: str
    colour: str = Field(pattern=r"^#[0-9A-Fa-f]{6}$")
    advice: str


class DayForecast(BaseModel):
    """The model's forecast. An override never changes it."""

    category: str
    value: int | None = Field(description="The index value. Null if the index has only bands.")
    pollutant: Pollutant = Field(description="The dominant pollutant.")
    confidence: float = Field(description="The probability of `category`.")
    probabilities: list[float] = Field(description="One for each of the bulletin's `categories`.")
    pollutants: list[Pollutant] = Field(description="The pollutants that the index is based on.")


class Override(Intervention):
    category: str


class BulletinDay(BaseModel):
    date: datetime.date
    category: str = Field(description="Of record: the override's, or else the model's.")
    advice: str = Field(description="The index's health advice for `category`.")
    forecast: DayForecast
    override: Override | None


class HourlySeries(BaseModel):
    """The area's hourly concentration in µg/m³, from one hour after `origin`."""

    pollutant: Pollutant
    origin: AwareDatetime
    q10: list[float]
    q50: list[float]
    q90: list[float]


class Bulletin(Event):
    """An area's forecast of record for today and tomorrow. It replaces earlier revisions."""

    type: Literal["bulletin"] = "bulletin"
    id: str = Field(description="Unique for `area`, `date` and `revision`.")
    area: StationId
    date: datetime.date = Field(description="Today, in `timezone`.")
    revision: int = Field(description="1 as the model issued it. Each override adds 1.")
    timezone: str
    origin: AwareDatetime = Field(description="Origin of the newest forecast that it is based on.")
    issued_at: AwareDatetime
    expires: AwareDatetime = Field(description="The time at which the next bulletin is due.")
    index: str
    index_title: str
    method: Literal["worst", "mean"] = Field(description="How the stations are combined.")
    stations: list[StationId] = Field(description="The stations that had a usable forecast.")
    models: list[str]
    categories: list[Category] = Field(description="From best to worst.")
    days: list[BulletinDay] = Field(min_length=2, max_length=2, description="Today and tomorrow.")
    chart: list[HourlySeries] = Field(description="One for each dominant pollutant.")
    headline: str
    description: str

    @property
    def status(self) -> Literal["issued", "amended"]:
        return "issued" if self.revision == 1 else "amended"

    @property
    def subject(self) -> str:
        """The record key."""
        return self.area

    @property
    def series(self) -> tuple[str, str]:
        """A later message of the same series supersedes this one."""
        return self.area, "bulletin"

    def has_override(self, intervention: Intervention) -> bool:
        overrides = (day.override for day in self.days if day.override)
        return any(dict(intervention).items() <= dict(override).items() for override in overrides)

    def get_category(self, name: str) -> Category:
        """Return the category called `name`, ignoring case. Raises ValueError."""
        for category in self.categories:
            if category.name.casefold() == name.strip().casefold():
                return category
        names = ", ".join(category.name for category in self.categories)
        raise ValueError(f"category={name[:60]!r} must be one of {names}")
