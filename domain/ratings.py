"""The ratings of measurements and forecasts on an air-quality index."""

import datetime

from pydantic import Field

from smogcast.domain.averaging import Period, Statistic
from smogcast.domain.named_model import NamedModel
from smogcast.domain.variables import Pollutant


class SubIndex(NamedModel, schema_name="SubIndex"):
    pollutant: Pollutant
    averaging: Statistic | Period = Field(description="A day's statistic, or a running average.")
    concentration: float = Field(description="In µg/m³, averaged so. A forecast's median.")
    level: int = Field(description="The zero-based position of the band in the index.")
    category: str
    value: int | None = Field(description="The index value. Null if the index has only bands.")


class DaySubIndex(SubIndex, schema_name="DaySubIndex"):
    low: float = Field(description="The 10th percentile of the concentration.")
    high: float = Field(description="The 90th percentile of the concentration.")
    chances: list[float] = Field(description="The probability of exceeding each band but the last.")


class Rating(SubIndex, schema_name="Rating"):
    """The overall index. `pollutant`, `averaging` and `concentration` are the dominant one's."""

    sub_indices: list[SubIndex] = Field(description="Highest first. A sum has none.")
    missing: list[Pollutant] = Field(description="The index's pollutants that have no rating.")


class DayRating(DaySubIndex, schema_name="Day"):
    """A local day's overall index: the highest sub-index. `chances` cover all pollutants."""

    date: datetime.date
    probabilities: list[float] = Field(description="The probability of each band.")
    sub_indices: list[DaySubIndex] = Field(description="Highest first. A sum has none.")
    missing: list[Pollutant] = Field(description="The index's pollutants that have no rating.")
