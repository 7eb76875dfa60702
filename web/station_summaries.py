"""The rows of the overview, as JSON and as CSV."""

import datetime
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Final

import numpy as np
from pydantic import Field

from smogcast.daemon.monitoring.station_status import STATION_STATUSES, StationStatus
from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.events import Forecast
from smogcast.domain.index_ratings import rate_current, rate_station_days
from smogcast.domain.ratings import DayRating, Rating
from smogcast.domain.sensor_health import Health
from smogcast.domain.timestamps import format_timestamp
from smogcast.domain.variables import Pollutant
from smogcast.web.current_hours import read_current_hours
from smogcast.web.latest_forecasts import NoForecast
from smogcast.web.responses import ResponseModel
from smogcast.web.station_ranking import StationRanking

_STATION_FIELDS: Final = (
    "station",
    "name",
    "latitude",
    "longitude",
    "timezone",
    "status",
    "origin",
)
_MEDIAN_FIELDS: Final = ("date", "concentration", "low", "high", "category")
_INDEX_FIELDS: Final = ("value", "pollutant", "probability", "limit")
_DAYS: Final = ("today", "tomorrow")
DAY_COLUMNS: Final = (
    *(f"{day}_{field}" for day in _DAYS for field in _MEDIAN_FIELDS),
    *(f"{day}_{field}" for day in _DAYS for field in _INDEX_FIELDS),
)
_MEDIAN_COUNT: Final = len(_DAYS) * len(_MEDIAN_FIELDS)
CSV_COLUMNS: Final = (
    *_STATION_FIELDS, *DAY_COLUMNS[:_MEDIAN_COUNT], "health", "area", "index", "alert_category",
    *DAY_COLUMNS[_MEDIAN_COUNT:],
)  # fmt: skip


class DatedOutlook(ResponseModel):
    today: datetime.date | None = Field(
        None, description="The local date that most of the network's forecasts start in."
    )
    tomorrow: datetime.date | None = None
    days: list[DayRating] = Field([], description="The local day of lead 1, and the day after.")

    def set_today(self, ordinal: int) -> None:
        self.today, self.tomorrow = list_dates(ordinal)

    def build_day_cells(self, index: AirQualityIndex) -> list[Any]:
        """Return DAY_COLUMNS. The probability and the limit refer to the index's alert category."""
        category = index.default_alert_category
        cells: dict[str, Any] = {}
        for name, date in zip(_DAYS, (self.today, self.tomorrow), strict=True):
            for day in (day for day in self.days if day.date == date):
                fields = dict(day) | {"probability": day.chances[index.get_level(category) - 1]}
                with suppress(ValueError):  # A sum has no limit for one pollutant.
                    if day.averaging == index.get_statistic(day.pollutant):
                        fields["limit"] = index.get_threshold(category, day.pollutant)
                cells |= {f"{name}_{field}": value for field, value in fields.items()}
        return [cells.get(column) for column in DAY_COLUMNS]


class StationSummary(DatedOutlook, schema_name="Station"):
    """The ratings cover the pollutants whose status is `current`."""

    station: str
    name: str | None
    area: str | None
    latitude: float | None
    longitude: float | None
    timezone: str
    status: StationStatus = Field(
        description="Of PM2.5, or else of the first of `statuses`. `waiting` has no forecast yet."
    )
    statuses: dict[Pollutant, StationStatus] = Field(description="By forecast pollutant.")
    pollutant: Pollutant | None = Field(None, description="Of `origin`, `health` and `medians`.")
    origin: str | None = Field(None, description="The origin of the latest forecast.")
    health: Health | None = Field(None, description="The sensor's health at that origin.")
    now: Rating | None = None
    medians: list[float] = Field([], description="The median for each hour after the origin.")
    no_forecast: NoForecast | None = Field(None, description="Set only for a single `station`.")

    def build_csv_row(self, index: AirQualityIndex) -> list[Any]:
        cells = self.build_day_cells(index)
        return [
            *(getattr(self, field) for field in _STATION_FIELDS), *cells[:_MEDIAN_COUNT],
            self.health and self.health.state, self.area, index.name, index.default_alert_category,
            *cells[_MEDIAN_COUNT:],
        ]  # fmt: skip


def list_dates(first_ordinal: int) -> list[datetime.date]:
    return [datetime.date.fromordinal(first_ordinal + offset) for offset in range(len(_DAYS))]


def _describe_stations(ranking: StationRanking, rows: list[int]) -> Iterator[StationSummary]:
    snapshot, selected = ranking.snapshot, ranking.query.pollutant
    for row, codes in zip(rows, snapshot.pollutant_codes[:, rows].T.tolist(), strict=True):
        site, names = ranking.sites[row], map(STATION_STATUSES.__getitem__, codes)
        pairs = zip(snapshot.columns, names, strict=True)
        statuses = {pollutant: status for pollutant, status in pairs if status != "waiting"}
        yield StationSummary(
            station=snapshot.station_ids[row],
            name=site.name,
            area=site.area,
            latitude=site.latitude,
            longitude=site.longitude,
            timezone=site.timezone or "UTC",
            status=snapshot.get_status(row),
            statuses=statuses,
            pollutant=next((name for name in statuses if selected in (None, name)), None),
        )


def read_station_summaries(ranking: StationRanking, rows: list[int]) -> list[StationSummary]:
    snapshot, query, reader = ranking.snapshot, ranking.query, ranking.query.context.state_reader
    summaries = dict(zip(rows, _describe_stations(ranking, rows), strict=True))
    for pollutant in snapshot.columns:
        group = [summary for summary in summaries.values() if summary.pollutant == pollutant]
        payloads = reader.read_forecasts([summary.station for summary in group], pollutant)
        for summary, payload in zip(group, payloads, strict=True):
            if payload:
                forecast = Forecast.model_validate_json(payload)
                summary.origin = format_timestamp(int(forecast.origin.timestamp()))
                summary.health, summary.timezone = forecast.inputs.health, forecast.daily.timezone
                if summary.statuses[pollutant] == "current":
                    summary.medians = forecast.quantiles.q50
    if rated_rows := [row for row in rows if snapshot.is_rated[row]]:
        first_dates = snapshot.first_dates[rated_rows]
        quantiles = snapshot.get_quantiles(np.array(rated_rows), first_dates, query.pollutant)
        days = rate_station_days(query.index, quantiles, [*map(list_dates, first_dates.tolist())])
        hours = read_current_hours(reader, snapshot, rated_rows, query.pollutant)
        ratings = zip(rated_rows, rate_current(query.index, hours), days, strict=True)
        for row, current_rating, day_ratings in ratings:
            summaries[row].set_today(int(snapshot.todays[row]))
            summaries[row].now, summaries[row].days = current_rating, day_ratings
    return list(summaries.values())
