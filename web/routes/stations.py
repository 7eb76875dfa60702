"""The overview of all stations, as a list and as map points."""

from functools import partial
from typing import Annotated

import numpy as np
import orjson
from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field

from smogcast.daemon.monitoring.station_status import StationStatus
from smogcast.domain.timestamps import format_timestamp
from smogcast.domain.variables import POLLUTANTS, Pollutant
from smogcast.web.dependencies import FormatQuery
from smogcast.web.latest_forecasts import StationForecasts
from smogcast.web.responses import (
    WITH_CSV,
    Page,
    Pagination,
    PaginationDep,
    ResponseModel,
    create_csv_response,
    create_json_response,
)
from smogcast.web.snapshot import NetworkSnapshot
from smogcast.web.station_ranking import SortOrder, StationFilter, StationRanking
from smogcast.web.station_summaries import CSV_COLUMNS, StationSummary, read_station_summaries

router = APIRouter(tags=["stations"])

FilterDep = Annotated[StationFilter, Depends()]


class Overview(Page[StationSummary], schema_name="Overview"):
    index: str
    pollutants: list[Pollutant] = Field(description="Those that any station has a forecast of.")
    newest: str | None = Field(description="The newest origin that two stations have reached.")
    by_level: list[int] = Field(description="The number of stations in each band tomorrow.")
    by_status: dict[StationStatus, int]


class MapPoints(ResponseModel, schema_name="Points"):
    """Parallel lists of the stations that have coordinates, by tomorrow's ascending index."""

    station: list[str]
    name: list[str | None]
    latitude: list[float]
    longitude: list[float]
    level: list[int] = Field(description="Tomorrow's band, or -1 if no current forecast has one.")
    value: list[int | None] = Field(description="The index value, if there is one.")
    pollutant: list[Pollutant | None] = Field(description="The dominant pollutant.")
    concentration: list[int] = Field(description="The dominant pollutant's, rounded.")


def _render_overview(
    query: StationFilter,
    pagination: Pagination,
    order: SortOrder,
    output_format: str,
    snapshot: NetworkSnapshot,
) -> Response:
    ranking = StationRanking(query, snapshot)
    rows = pagination.paginate_items(ranking.sort_matches(order))
    page = rows.replace_items(read_station_summaries(ranking, rows.items))
    if output_format == "csv":
        csv_rows = (summary.build_csv_row(query.index) for summary in page.items)
        return create_csv_response("stations", CSV_COLUMNS, csv_rows, page)
    for summary in page.items if len(query.station) == 1 else ():
        pollutant = query.pollutant or summary.pollutant or query.context.settings.pollutants[0]
        summary.no_forecast = StationForecasts(query.context, summary.station).find_missing_cause(
            pollutant
        )
    levels = ranking.outlooks.levels[:, 1]
    overview = Overview(
        **dict(page),
        index=query.index.name,
        pollutants=snapshot.list_pollutants(),
        newest=format_timestamp(snapshot.event_time) if snapshot.event_time else None,
        by_level=np.bincount(levels[levels >= 0], minlength=len(query.index.bands)).tolist(),
        by_status=snapshot.count_statuses(),
    )
    return create_json_response(overview)


def _render_map(query: StationFilter, snapshot: NetworkSnapshot) -> Response:
    ranking = StationRanking(query, snapshot)
    sites, outlooks, is_match = ranking.sites, ranking.outlooks, ranking.is_match.tolist()
    rows = [
        row
        for row in outlooks.sort_keys[:, 1].argsort(kind="stable").tolist()
        if is_match[row] and None not in (sites[row].latitude, sites[row].longitude)
    ]
    levels, values, _, _, concentrations = (array[rows, 1] for array in outlooks)
    pollutants = np.array(POLLUTANTS, object)[outlooks.pollutant_columns[rows, 1]]
    is_rated, null = levels >= 0, np.array(None)
    columns = {
        "station": [snapshot.station_ids[row] for row in rows],
        "name": [sites[row].name for row in rows],
        "latitude": [sites[row].latitude for row in rows],
        "longitude": [sites[row].longitude for row in rows],
        "level": levels.tolist(),
        "value": np.where(is_rated & bool(query.index.values), values.astype(int), null).tolist(),
        "pollutant": np.where(is_rated, pollutants, null).tolist(),
        "concentration": concentrations.round().astype(int).tolist(),
    }
    return Response(orjson.dumps(columns), media_type="application/json")


@router.get("/stations", name="stations", response_model=Overview, responses=WITH_CSV)
def list_stations(
    query: FilterDep,
    pagination: PaginationDep,
    order: SortOrder = "tomorrow",
    output_format: FormatQuery = "json",
) -> Response:
    """List stations with their ratings, highest index first. Counts ignore the filter."""
    render = partial(_render_overview, query, pagination, order, output_format)
    return query.context.snapshots.get_response(str(pagination.request.url), render)


@router.get("/map", name="points", response_model=MapPoints)
def get_map_points(query: FilterDep, request: Request) -> Response:
    """Get the coordinates and tomorrow's band of every matching station, without pagination."""
    return query.context.snapshots.get_response(str(request.url), partial(_render_map, query))
