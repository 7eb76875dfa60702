"""The messages on the topics. Their JSON Schemas are published in docs/schemas."""

import re
from collections.abc import Callable
from datetime import date, datetime
from functools import cached_property
from operator import attrgetter
from typing import Annotated, Final, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from smogcast.domain.errors import format_validation_error
from smogcast.domain.quality_control import MAX_STATION_ID_LENGTH, STATION_ID_PATTERN
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.rejections import (
    InvalidMessageError,
    MalformedMessageError,
    RejectionCause,
    UnalignedTimeError,
)
from smogcast.domain.sensor_health import Health
from smogcast.domain.timestamps import HOUR, VALID_YEARS
from smogcast.domain.variables import WEATHER_VARIABLES, Pollutant, Variable

MAX_MESSAGE_BYTES: Final = 65_536
MAX_WEATHER_HOURS: Final = 384
_QUARTER_HOUR: Final = HOUR // 4
"""Local hours end on a quarter hour in India, Nepal and parts of Australia."""
_UNALIGNED_REASON: Final = "must be the end of an averaging hour, such as 08:00:00"


def validate_year(time: datetime) -> datetime:
    if time.year not in VALID_YEARS:
        raise ValueError(f"year={time.year} must be from {VALID_YEARS[0]} to {VALID_YEARS[-1]}")
    return time


def _validate_hour_end(time: datetime) -> datetime:
    if validate_year(time).timestamp() % _QUARTER_HOUR:
        raise PydanticCustomError("unaligned_time", _UNALIGNED_REASON)
    return time


Time = Annotated[AwareDatetime, AfterValidator(validate_year)]
HourEnd = Annotated[AwareDatetime, AfterValidator(_validate_hour_end)]
StationId = Annotated[
    str, Field(min_length=1, max_length=MAX_STATION_ID_LENGTH, pattern=STATION_ID_PATTERN)
]
ForwardCount = Annotated[
    int,
    Field(
        ge=0,
        exclude_if=lambda count: not count,
        description="Set by the forecaster each time it forwards a message for a former id.",
    ),
]


class Event(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    version: Literal[1] = 1


class Reading(Event):
    """One station-hour. Units: µg/m³ for all pollutants, then °C, hPa, °C, mm, m/s and degrees."""

    type: Literal["reading"] = "reading"
    station: StationId
    time: HourEnd
    pm25: float | None = None
    pm10: float | None = None
    so2: float | None = None
    no2: float | None = None
    co: float | None = None
    o3: float | None = None
    temperature: float | None = None
    pressure: float | None = None
    dew_point: float | None = None
    rain: float | None = None
    wind_speed: float | None = None
    wind_direction: float | None = None
    backfill: bool = False
    retract: tuple[Variable, ...] = ()
    forward_count: ForwardCount = 0


class WeatherForecast(Event):
    """One run of a weather forecast. Each list has one value for each element of `time`."""

    type: Literal["weather"]
    station: StationId
    issued_at: Time
    time: list[Time] = Field(min_length=1, max_length=MAX_WEATHER_HOURS)
    temperature: list[float | None] | None = None
    pressure: list[float | None] | None = None
    dew_point: list[float | None] | None = None
    rain: list[float | None] | None = None
    wind_speed: list[float | None] | None = None
    wind_direction: list[float | None] | None = None
    simulated: bool = False
    forward_count: ForwardCount = 0

    @cached_property
    def unix_times(self) -> list[float]:
        """`time` in Unix seconds. Cached, because converting aware datetimes is slow."""
        return [*map(datetime.timestamp, self.time)]

    @model_validator(mode="after")
    def _validate_hours(self) -> Self:
        for index, seconds in enumerate(self.unix_times):
            if seconds % _QUARTER_HOUR:
                reason = f"time.{index}: {_UNALIGNED_REASON}"
                raise PydanticCustomError("unaligned_time", reason)
        for name in WEATHER_VARIABLES:
            values = getattr(self, name)
            if values is not None and len(values) != len(self.time):
                raise ValueError(f"{name} has {len(values)} values for {len(self.time)} times")
        if max(self.unix_times) - min(self.unix_times) >= MAX_WEATHER_HOURS * HOUR:
            raise ValueError(f"time spans more than {MAX_WEATHER_HOURS} hours")
        return self


def is_none(value: object) -> bool:
    return value is None


class Quantiles(BaseModel):
    """Concentrations in µg/m³."""

    q05: list[float]
    q10: list[float]
    q25: list[float]
    q50: list[float]
    q75: list[float]
    q90: list[float]
    q95: list[float]


list_quantile_values: Final[Callable[[Quantiles], tuple[list[float], ...]]] = attrgetter(
    *QUANTILE_NAMES
)


class Daily(BaseModel):
    """Statistics of whole local days, measured hours included, with a value for each of `dates`."""

    timezone: str
    dates: list[date]
    quantiles: Quantiles = Field(description="Of the daily mean.")
    max_8h: Quantiles | None = Field(
        default=None,
        exclude_if=is_none,
        description="Of the highest mean of 8 consecutive hours that all lie within the day. "
        "Absent if the model has no calibration for daily maxima.",
    )
    max_1h: Quantiles | None = Field(
        default=None,
        exclude_if=is_none,
        description="Of the highest hour. Present together with `max_8h`.",
    )


DAILY_FIELDS: Final = {"mean": "quantiles", "max_8h": "max_8h", "max_1h": "max_1h"}
"""The field of `Daily` that has each statistic."""


class Attention(BaseModel):
    """The network's attention weights. `variables`, `time` and `region` each sum to 1."""

    variables: dict[str, float] | None = Field(
        default=None, description="By input, such as a measured variable or `weather_forecast`."
    )
    time: list[float] | None = None
    time_edges: list[int] | None = Field(
        default=None,
        exclude_if=is_none,
        description="`time[i]` spans from `time_edges[i]` to `time_edges[i + 1]` hours before the "
        "origin. Absent in earlier versions' forecasts.",
    )
    region: dict[str, float] | None = Field(
        default=None, description="By sector: `here`, or a direction and a distance in km."
    )


class Inputs(BaseModel):
    coverage: float = Field(description="Fraction of the window's hours that have the pollutant.")
    stuck: dict[Variable, int] = Field(description="Masked hours in the window, by stuck sensor.")
    neighbours: int = Field(description="Number of other stations that contributed the last hour.")
    weather_forecast: bool
    weather_simulated: bool
    health: Health | None = Field(
        default=None,
        description="Of the pollutant's sensor. Absent in earlier versions' forecasts.",
    )


class Forecast(Event):
    """Each quantile has one value for each lead, starting one hour after `origin`."""

    id: str
    station: StationId
    pollutant: Pollutant
    origin: AwareDatetime
    issued_at: AwareDatetime
    model: str
    quantiles: Quantiles
    daily: Daily
    attention: Attention
    inputs: Inputs


class Rejection(Event):
    """A rejected message: in `message` if it is valid UTF-8, otherwise in `message_base64`."""

    reason: str
    cause: RejectionCause | None = Field(
        default=None, description="Absent in rejections stored by earlier versions."
    )
    topic: str
    partition: int
    offset: int
    message: str | None = None
    message_base64: str | None = None
    truncated: bool = False


_WEATHER_TYPE: Final = re.compile(rb'"type"\s*:\s*"weather"')
# The core validator skips the Python overhead of `model_validate_json` for every reading.
_READING_VALIDATOR: Final = TypeAdapter(Reading).validator


def parse_message(message: bytes) -> Reading | WeatherForecast:
    """Parse a message of the readings topic. Raises InvalidMessageError."""
    if not message:
        raise MalformedMessageError("the message is empty")
    if len(message) > MAX_MESSAGE_BYTES:
        reason = f"size={len(message):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,} bytes"
        raise InvalidMessageError(RejectionCause.TOO_LARGE, reason)
    try:
        if _WEATHER_TYPE.search(message):
            return WeatherForecast.model_validate_json(message)
        reading: Reading = _READING_VALIDATOR.validate_json(message)
    except ValidationError as error:
        details = error.errors(include_url=False, include_input=False)
        is_unaligned = any(detail["type"] == "unaligned_time" for detail in details)
        error_type = UnalignedTimeError if is_unaligned else MalformedMessageError
        raise error_type(format_validation_error(error)) from None
    return reading
