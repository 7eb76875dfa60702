"""The parts of the OpenAQ v3 API's responses that the feed reads."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Final

from pydantic import AliasPath, AwareDatetime, BaseModel, Field

from smogcast.domain.stations import Site
from smogcast.producers.feeds.station_catalog import create_site
from smogcast.producers.plausibility import is_multi_hour_mean
from smogcast.producers.resampling import MIN_COVERAGE

PAGE_SIZE: Final = 1000
LIMITS_EXCEEDED_TYPE_ID: Final = 4
"""OpenAQ nulls the samples that have this flag, so an hour's mean already excludes them."""


def _create_nested_field(path: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasPath(*path.split(".")))


class Sensor(BaseModel):
    id: int
    parameter: str = _create_nested_field("parameter.name")
    unit: str = _create_nested_field("parameter.units")


class Location(BaseModel):
    id: int
    name: str | None = None
    timezone: str | None = None
    is_monitor: bool = _create_nested_field("isMonitor", True)
    latitude: float | None = _create_nested_field("coordinates.latitude", None)
    longitude: float | None = _create_nested_field("coordinates.longitude", None)
    last_time: AwareDatetime | None = _create_nested_field("datetimeLast.utc", None)
    sensors: list[Sensor]

    @property
    def site(self) -> Site:
        return create_site(self.name, self.latitude, self.longitude, self.timezone)


class Flag(BaseModel):
    type_id: int = _create_nested_field("flagType.id")
    level: str = _create_nested_field("flagType.level")
    start_time: AwareDatetime = _create_nested_field("datetimeFrom.utc")
    end_time: AwareDatetime = _create_nested_field("datetimeTo.utc")
    sensor_ids: list[int] | None = _create_nested_field("sensorIds", None)
    """Empty if the flag applies to the entire location."""


class HourlyMean(BaseModel):
    value: float | None
    end_time: AwareDatetime = _create_nested_field("period.datetimeTo.utc")
    is_flagged: bool | None = _create_nested_field("flagInfo.hasFlags", None)
    maximum: float | None = _create_nested_field("summary.max", None)
    sample_count: int | None = _create_nested_field("coverage.observedCount", None)
    complete_percent: float | None = _create_nested_field("coverage.percentComplete", None)
    coverage_percent: float | None = _create_nested_field("coverage.percentCoverage", None)
    """The sum of the samples' averaging periods, as a percentage of an hour."""

    @property
    def is_multi_hour(self) -> bool:
        return bool(is_multi_hour_mean(self.coverage_percent or 0, self.sample_count or 1))

    def get_valid_value(self, flags: Sequence[Flag]) -> float:
        """Return NaN unless the value is a complete hourly mean without an error in `flags`."""
        is_complete = self.complete_percent is None or self.complete_percent >= 100 * MIN_COVERAGE
        if self.value is None or not is_complete or self.is_multi_hour:
            return math.nan
        return math.nan if self.is_flagged and self._has_error(flags) else self.value

    def _has_error(self, flags: Sequence[Flag]) -> bool:
        # `hasFlags` is true for a flag of any level, even if it only touches an end of the hour.
        start, end = self.end_time - timedelta(hours=1), self.end_time
        touching = [flag for flag in flags if flag.start_time <= end and flag.end_time >= start]
        return not touching or any(
            (flag.level == "ERROR" and flag.type_id != LIMITS_EXCEEDED_TYPE_ID)
            and (flag.end_time > start and (flag.start_time < end or flag.end_time == end))
            for flag in touching
        )


class Page[T: BaseModel](BaseModel):
    limit: int = _create_nested_field("meta.limit", PAGE_SIZE)
    results: list[T]
