"""Filters and ranks all stations from a snapshot, without parsing any forecast."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Final, Literal

import numpy as np
from fastapi import Query

from smogcast.daemon.monitoring.station_status import StationStatus
from smogcast.domain.arrays import BoolArray
from smogcast.domain.station_controls import assign_areas, resolve_station_id
from smogcast.domain.stations import Site
from smogcast.web.dependencies import ContextDep, IndexDep, PollutantQuery
from smogcast.web.snapshot import NetworkSnapshot

SortOrder = Literal["tomorrow", "today", "name"]
_UNKNOWN_SITE: Final = Site()


@lru_cache(maxsize=2**17)
def fold_case_and_accents(text: str) -> str:
    characters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(character for character in characters if not unicodedata.combining(character))


@dataclass
class StationFilter:
    context: ContextDep
    index: IndexDep
    pollutant: PollutantQuery = None
    search: Annotated[str, Query(max_length=200, description="Part of an id or a name.")] = ""
    station: Annotated[Sequence[str], Query(description="An exact station id. Repeatable.")] = ()
    area: Annotated[str | None, Query(description="An exact area name.")] = None
    status: StationStatus | None = None
    level: Annotated[int | None, Query(ge=0, le=99, description="Tomorrow's band.")] = None


class StationRanking:
    """Each row's site and outlook, and whether it matches the filter."""

    def __init__(self, query: StationFilter, snapshot: NetworkSnapshot) -> None:
        self.query, self.snapshot = query, snapshot
        sites = assign_areas(query.context.get_sites(), snapshot.controls)
        self.sites = [sites.get(station_id, _UNKNOWN_SITE) for station_id in snapshot.station_ids]
        self.outlooks = self.snapshot.get_outlooks(query.index, query.pollutant)
        self.is_match = self._apply_filter(query)

    def sort_matches(self, order: SortOrder) -> list[int]:
        """Return the matching rows by descending index, then the unrated ones by name."""
        is_ranked = self.is_match & self.snapshot.is_rated & (order != "name")
        ranked_rows = np.flatnonzero(is_ranked)
        sort_keys = self.outlooks.sort_keys[ranked_rows, int(order == "tomorrow")]
        other_rows = np.flatnonzero(self.is_match & ~is_ranked).tolist()
        other_rows.sort(key=self._get_name_key)
        return [*ranked_rows[(-sort_keys).argsort(kind="stable")].tolist(), *other_rows]

    def _get_name_key(self, row: int) -> tuple[str, str]:
        station_id = self.snapshot.station_ids[row]
        return fold_case_and_accents(self.sites[row].name or station_id), station_id

    def _apply_filter(self, query: StationFilter) -> BoolArray:
        snapshot = self.snapshot
        is_match = np.full(len(snapshot.station_ids), not query.station)
        for station_id in query.station:
            row = snapshot.rows_by_id.get(resolve_station_id(snapshot.controls, station_id))
            if row is not None:
                is_match[row] = True
        if text := fold_case_and_accents(query.search.strip()):
            is_found = [
                text in fold_case_and_accents(station_id)
                or text in fold_case_and_accents(site.name or "")
                for station_id, site in zip(snapshot.station_ids, self.sites, strict=True)
            ]
            is_match &= np.array(is_found, bool)
        if query.area is not None:
            is_match &= np.array([site.area == query.area for site in self.sites], bool)
        if query.status:
            is_match &= snapshot.has_status(query.status)
        if query.level is not None:
            is_match &= self.outlooks.levels[:, 1] == query.level
        return is_match
