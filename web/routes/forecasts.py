"""One station's forecasts: the latest from Redis, and earlier ones from the archive."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import filterfalse
from typing import Annotated, Final

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from pydantic import BeforeValidator, Field

from smogcast.archive.forecasts import convert_forecast_rows
from smogcast.archive.parquet_table import to_unix_seconds
from smogcast.domain.day_statistics import stack_forecasts
from smogcast.domain.events import Forecast, Time
from smogcast.domain.index_ratings import rate_days
from smogcast.domain.ratings import DayRating
from smogcast.domain.timestamps import DAY, format_timestamp
from smogcast.domain.variables import POLLUTANTS, Pollutant
from smogcast.streaming.state.forecast_summaries import SUMMARY_DAY_COUNT
from smogcast.web.dependencies import ContextDep, FormatQuery, IndexDep, StationQuery
from smogcast.web.forecast_csv import CSV_COLUMNS, build_csv_rows
from smogcast.web.latest_forecasts import StationForecasts
from smogcast.web.responses import WITH_CSV, Page, PaginationDep, ResponseModel, create_csv_response

router = APIRouter(tags=["forecasts"])

DEFAULT_PERIOD_DAYS: Final = 7
MAX_PERIOD_DAYS: Final = 366
# URL decoding turns the unescaped plus sign of a UTC offset into a space.
QueryTime = Annotated[Time, BeforeValidator(lambda text: re.sub(r"(?<=:\d\d) ", "+", text))]
StartQuery = Annotated[QueryTime | None, Query(alias="from", description="Default: `to` - 7 days.")]
EndQuery = Annotated[QueryTime | None, Query(alias="to", description="Default: the latest origin.")]


class RatedForecast(ResponseModel, schema_name="RatedForecast"):
    forecast: Forecast
    index: str
    pollutants: list[Pollutant] = Field(description="Those that the station has a forecast of.")
    days: list[DayRating] = Field(
        description="The whole index, without a pollutant that was retracted or not `ok`."
    )
    retracted: bool = Field(description="Whether one of its input readings was later withdrawn.")


@dataclass
class _ForecastSeries:
    context: ContextDep
    station: StationQuery
    pollutant: Pollutant = "pm25"

    @cached_property
    def latest(self) -> StationForecasts:
        return StationForecasts(self.context, self.station)

    @cached_property
    def archived_ids(self) -> list[str]:
        """The current id and the former ones, from the archive, which is readable without Redis."""
        aliases = self.context.archive.ledger_file.read().get_aliases()
        current_id = aliases.get(self.station, self.station)
        return [current_id, *(name for name in aliases if aliases[name] == current_id)]

    def read_archived(self, first: int, last: int, pollutant: Pollutant) -> list[Forecast]:
        archive = self.context.archive
        rows = archive.read_forecasts(first, last, self.archived_ids, pollutant=pollutant)
        return [Forecast.model_validate(row, strict=False) for row in convert_forecast_rows(rows)]


@dataclass(kw_only=True)
class _ForecastPeriod(_ForecastSeries):
    pagination: PaginationDep
    start: StartQuery = None
    end: EndQuery = None

    def _read_latest_origin(self) -> datetime:
        payload = self.latest.read_stored(self.pollutant) or self.latest.read_latest(self.pollutant)
        return Forecast.model_validate_json(payload).origin

    def paginate_origins(self) -> Page[int]:
        end = self.end or self._read_latest_origin()
        last = int(end.timestamp())
        first = int(self.start.timestamp()) if self.start else last - DEFAULT_PERIOD_DAYS * DAY
        period = {"from": format_timestamp(first), "to": format_timestamp(last)}
        if self.end and first > last:
            raise HTTPException(422, f"from={period['from']} is after to={period['to']}.")
        if last - first > MAX_PERIOD_DAYS * DAY:
            raise HTTPException(422, f"`to` must be at most {MAX_PERIOD_DAYS} days after `from`.")
        self.pagination.pin_parameters(period)
        rows = self.context.archive.read_forecasts(
            first, last, self.archived_ids, pollutant=self.pollutant, columns=["origin"]
        )
        return self.pagination.paginate_items(to_unix_seconds(rows["origin"]).tolist())


@router.get("/forecasts/latest", name="latest", response_model=Forecast, responses=WITH_CSV)
def get_latest_forecast(
    series: Annotated[_ForecastSeries, Depends()], output_format: FormatQuery = "json"
) -> Response:
    """Get a station's newest forecast, exactly as it was published."""
    payload = series.latest.read_latest(series.pollutant)
    if output_format == "csv":
        rows = build_csv_rows([Forecast.model_validate_json(payload)])
        return create_csv_response(series.station, CSV_COLUMNS, rows)
    return Response(payload, media_type="application/json")


@router.get("/forecasts", name="past", response_model=Page[Forecast], responses=WITH_CSV)
def list_forecasts(
    period: Annotated[_ForecastPeriod, Depends()], output_format: FormatQuery = "json"
) -> Page[Forecast] | Response:
    """List a station's archived forecasts, oldest origin first."""
    origins = period.paginate_origins()
    times = origins.items
    forecasts = period.read_archived(times[0], times[-1], period.pollutant) if times else []
    if output_format == "csv":
        return create_csv_response(period.station, CSV_COLUMNS, build_csv_rows(forecasts), origins)
    return origins.replace_items(forecasts)


@router.get("/forecasts/origins", name="origins")
def list_origins(period: Annotated[_ForecastPeriod, Depends()]) -> Page[str]:
    """List the origins of a station's archived forecasts, oldest first."""
    origins = period.paginate_origins()
    return origins.replace_items(map(format_timestamp, origins.items))


def _read_concurrent_forecasts(
    series: _ForecastSeries, origin: datetime | None
) -> tuple[Forecast, list[Forecast]]:
    """Return the requested forecast, and each pollutant's that was current at the same time."""
    stale_after = timedelta(hours=series.context.settings.stale_hours)
    others = (name for name in POLLUTANTS if name != series.pollutant)
    payloads = filter(None, map(series.latest.read_stored, others))
    forecasts = [Forecast.model_validate_json(payload) for payload in payloads]
    if origin is None:
        forecast = Forecast.model_validate_json(series.latest.read_latest(series.pollutant))
        forecasts = [
            item for item in forecasts if abs(item.origin - forecast.origin) <= stale_after
        ]
        return forecast, [forecast, *forecasts]
    first, last = int((origin - stale_after).timestamp()), int(origin.timestamp())
    if not (matches := series.read_archived(last, last, series.pollutant)):
        raise HTTPException(404, f"The archive has no forecast with origin={origin.isoformat()}.")
    histories = (series.read_archived(first, last, item.pollutant) for item in forecasts)
    return matches[0], [matches[0], *(history[-1] for history in histories if history)]


@router.get("/forecasts/rated", name="rated")
def get_rated_forecast(
    series: Annotated[_ForecastSeries, Depends()],
    index: IndexDep,
    origin: Annotated[QueryTime | None, Query(description="Defaults to the latest.")] = None,
) -> RatedForecast:
    """Get one pollutant's forecast, with the station's whole index for each day at that time."""
    forecast, forecasts = _read_concurrent_forecasts(series, origin)
    station_id, dates = series.latest.station_id, forecast.daily.dates[:SUMMARY_DAY_COUNT]
    retraction = series.context.state_reader.read_retractions([station_id]).get(station_id)

    def is_retracted(item: Forecast) -> bool:
        is_affected = retraction and retraction.contains_origin(int(item.origin.timestamp()))
        return item.pollutant == "pm25" and bool(is_affected)

    quantiles = stack_forecasts([filterfalse(is_retracted, forecasts)], dates)
    return RatedForecast(
        forecast=forecast,
        index=index.name,
        pollutants=sorted((item.pollutant for item in forecasts), key=POLLUTANTS.index),
        days=rate_days(index, quantiles, dates)[0],
        retracted=is_retracted(forecast),
    )
