"""The outlook of each area: the stations that have the same `area` in the stations file."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Final

import numpy as np
from fastapi import APIRouter, Depends, HTTPException, Query, Response
from pydantic import Field

from smogcast.domain.index_ratings import rate_area_current, rate_areas
from smogcast.domain.joint_probability import AreaMethod
from smogcast.domain.ratings import Rating
from smogcast.domain.station_controls import assign_areas
from smogcast.domain.stations import group_stations_by_area
from smogcast.web.current_hours import read_current_hours
from smogcast.web.dependencies import ContextDep, FormatQuery, IndexDep, PollutantQuery
from smogcast.web.responses import (
    WITH_CSV,
    Page,
    Pagination,
    PaginationDep,
    create_csv_response,
    create_json_response,
)
from smogcast.web.snapshot import NetworkSnapshot
from smogcast.web.station_ranking import fold_case_and_accents
from smogcast.web.station_summaries import DAY_COLUMNS, DatedOutlook, list_dates

router = APIRouter(tags=["areas"])

AREA_FIELDS: Final = ("area", "index", "method", "station_count", "rated_station_count")


class AreaOutlook(DatedOutlook, schema_name="Area"):
    """`days` are today and tomorrow, where any station's current forecast covers them."""

    area: str
    index: str
    method: AreaMethod
    station_count: int = Field(description="In the stations file, without the retired ones.")
    rated_station_count: int = Field(description="Those that have a current forecast.")


class AreaDetails(AreaOutlook, schema_name="AreaDetails"):
    stations: list[str]
    now: Rating | None


@dataclass
class _AreaQuery:
    context: ContextDep
    index: IndexDep
    pollutant: PollutantQuery = None
    method: Annotated[AreaMethod | None, Query(description="Default: `area_method`.")] = None


class _Areas:
    def __init__(self, query: _AreaQuery, snapshot: NetworkSnapshot) -> None:
        self.query, self.snapshot = query, snapshot
        self.method = query.method or query.context.settings.area_method
        sites = query.context.get_sites()
        self.names = {site.area for site in sites.values() if site.area}
        self._station_ids = group_stations_by_area(assign_areas(sites, snapshot.controls))

    def list_stations(self, area: str) -> list[str]:
        return list(self._station_ids.get(area, ()))

    def get_rated_rows(self, station_ids: list[str]) -> list[int]:
        rows = map(self.snapshot.rows_by_id.get, station_ids)
        return [row for row in rows if row is not None and self.snapshot.is_rated[row]]

    def create_outlooks(self, areas: list[str]) -> list[AreaOutlook]:
        outlooks, rated, quantiles, dates = [], [], [], []
        for area in areas:
            rows = self.get_rated_rows(station_ids := self.list_stations(area))
            outlook = AreaOutlook(
                area=area,
                index=self.query.index.name,
                method=self.method,
                station_count=len(station_ids),
                rated_station_count=len(rows),
            )
            outlooks.append(outlook)
            if rows:
                outlook.set_today(today := int(self.snapshot.todays[rows].min()))
                rated.append(outlook)
                dates.append(list_dates(today))
                quantiles.append(
                    self.snapshot.get_quantiles(np.array(rows), today, self.query.pollutant)
                )
        ratings = rate_areas(self.query.index, quantiles, dates, self.method) if rated else []
        for outlook, days in zip(rated, ratings, strict=True):
            outlook.days = days
        return outlooks


def _render_areas(
    query: _AreaQuery,
    pagination: Pagination,
    search: str,
    output_format: str,
    snapshot: NetworkSnapshot,
) -> Response:
    areas, text = _Areas(query, snapshot), fold_case_and_accents(search.strip())
    matches = (name for name in sorted(areas.names) if text in fold_case_and_accents(name))
    names = pagination.paginate_items(sorted(matches, key=fold_case_and_accents))
    page = names.replace_items(areas.create_outlooks(names.items))
    if output_format == "csv":
        rows = (
            [*(getattr(item, field) for field in AREA_FIELDS), *item.build_day_cells(query.index)]
            for item in page.items
        )
        return create_csv_response("areas", [*AREA_FIELDS, *DAY_COLUMNS], rows, page)
    return create_json_response(page)


@router.get("/areas", name="areas", response_model=Page[AreaOutlook], responses=WITH_CSV)
def list_areas(
    query: Annotated[_AreaQuery, Depends()],
    pagination: PaginationDep,
    search: Annotated[str, Query(max_length=200, description="Part of a name.")] = "",
    output_format: FormatQuery = "json",
) -> Response:
    """List each area's index for today and tomorrow, by name."""
    render = partial(_render_areas, query, pagination, search, output_format)
    return query.context.snapshots.get_response(str(pagination.request.url), render)


@router.get("/areas/outlook", name="area")
def get_area(
    query: Annotated[_AreaQuery, Depends()],
    area: Annotated[str, Query(min_length=1, max_length=200, description="The area's name.")],
) -> AreaDetails:
    """Get one area's stations, and its index now, today and tomorrow."""
    areas = _Areas(query, query.context.snapshots.get_snapshot())
    if area not in areas.names:
        raise HTTPException(404, f"No station has area={area!r} in the stations file.")
    (outlook,), station_ids = areas.create_outlooks([area]), areas.list_stations(area)
    rows = areas.get_rated_rows(station_ids)
    hours = read_current_hours(query.context.state_reader, areas.snapshot, rows, query.pollutant)
    now = rate_area_current(query.index, hours, areas.method) if rows else None
    return AreaDetails(**dict(outlook), stations=station_ids, now=now)
