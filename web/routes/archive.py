"""A station's past readings, from the archive."""

from typing import Annotated, Final

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import Field

from smogcast.archive.export import drop_empty_readings
from smogcast.archive.parquet_table import to_unix_seconds
from smogcast.domain.timestamps import DAY, format_timestamp
from smogcast.domain.variables import VARIABLES
from smogcast.web.dependencies import AppContext, ContextDep, FormatQuery, StationQuery
from smogcast.web.responses import WITH_CSV, Page, PaginationDep, ResponseModel, create_csv_response
from smogcast.web.routes.forecasts import (
    DEFAULT_PERIOD_DAYS,
    MAX_PERIOD_DAYS,
    QueryTime,
    StartQuery,
)

router = APIRouter(tags=["readings"])

CSV_COLUMNS: Final = ("station", "time", *VARIABLES)
_END_DESCRIPTION: Final = "Default: `from` + 7 days, or else the station's newest hour."


class ArchivedReading(ResponseModel, schema_name="ArchivedReading"):
    station: str
    time: str = Field(description="The end of the hour.")
    values: dict[str, float | None] = Field(description="By variable. Null if missing.")


@router.get(
    "/readings", name="past_readings", response_model=Page[ArchivedReading], responses=WITH_CSV
)
def list_readings(
    context: ContextDep,
    station: StationQuery,
    pagination: PaginationDep,
    start: StartQuery = None,
    end: Annotated[QueryTime | None, Query(alias="to", description=_END_DESCRIPTION)] = None,
    output_format: FormatQuery = "json",
) -> Page[ArchivedReading] | Response:
    """List a station's archived readings, oldest first, with all corrections applied."""
    station = context.archive.ledger_file.read().get_aliases().get(station, station)
    if end:
        last = int(end.timestamp())
    elif start:
        last = int(start.timestamp()) + DEFAULT_PERIOD_DAYS * DAY
    else:
        last = _read_newest_time(context, station)
    first = int(start.timestamp()) if start else last - DEFAULT_PERIOD_DAYS * DAY
    period = {"from": format_timestamp(first), "to": format_timestamp(last)}
    if not 0 <= last - first <= MAX_PERIOD_DAYS * DAY:
        limit = f"0 to {MAX_PERIOD_DAYS} days"
        raise HTTPException(422, f"to={period['to']} must be {limit} after from={period['from']}.")
    pagination.pin_parameters(period)
    rows = drop_empty_readings(context.archive.readings_table.read(first, last, [station]))
    page_rows = rows.sort_by("time").slice(pagination.offset, pagination.limit)
    times = map(format_timestamp, to_unix_seconds(page_rows["time"]).tolist())
    readings = [
        ArchivedReading(station=station, time=time, values=values)
        for time, values in zip(times, page_rows.select(VARIABLES).to_pylist(), strict=True)
    ]
    page = pagination.create_page(readings, len(rows))
    if output_format == "csv":
        csv_rows = ([station, reading.time, *reading.values.values()] for reading in readings)
        return create_csv_response(f"{station}-readings", CSV_COLUMNS, csv_rows, page)
    return page


def _read_newest_time(context: AppContext, station: str) -> int:
    (window,) = context.state_reader.read_windows([station])
    if window is None:
        raise HTTPException(404, f"Station {station!r} has no window. Specify `from` or `to`.")
    return window.newest_time
