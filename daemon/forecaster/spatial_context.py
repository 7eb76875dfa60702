"""The grid of neighbour features, which is stored as one shard for each partition."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

import numpy as np
import orjson

from smogcast.domain.arrays import FloatArray
from smogcast.domain.serialization import check_format_version
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.spatial.grid import Grid, get_reference_hours
from smogcast.domain.spatial.sectors import NO_CELL
from smogcast.domain.spatial.station_features import FEATURE_WINDOW_HOURS
from smogcast.domain.station_events import StationControl
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import COLUMNS, VARIABLES
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Patch
from smogcast.streaming.topics import FORECASTER, READINGS

GRID_KIND: Final = "grid"
REPORTERS_KIND: Final = "reporters"
REPORTERS_FORMAT_VERSION: Final = 1
RETENTION_HOURS: Final = 12
"""A partition that lags another by more than this has no neighbour features from it."""
MAX_REPORTER_COUNT: Final = 16
MAX_REPORTERS_PER_HOUR: Final = 2
"""Prevents stations that share one clock error from displacing all other reporters."""


def _build_grid_name(column: int, hour: int) -> str:
    return f"{GRID_KIND}:{VARIABLES[column]}:{hour}"


class GridShard:
    """A partition's part of the grid. Stored with the offset, so no report is added twice."""

    def __init__(self) -> None:
        self.grids: dict[int, dict[int, Grid]] = defaultdict(dict)
        """By pollutant column, then by hours since the epoch."""
        self._reporters: dict[int, dict[str, int]] = defaultdict(dict)
        """By pollutant column: the hour of each station that reported recently, oldest first."""
        self._dirty_hours: set[tuple[int, int]] = set()
        self._dirty_reporter_columns: set[int] = set()

    def load_entry(self, entry_name: str, data: bytes) -> None:
        kind, pollutant, *hour = entry_name.split(":")
        if kind == GRID_KIND:
            self.grids[COLUMNS[pollutant]][int(*hour)] = Grid.from_bytes(data)
        else:
            check_format_version(data[0], REPORTERS_FORMAT_VERSION)
            self._reporters[COLUMNS[pollutant]] = orjson.loads(data[1:])

    def add_grid(self, column: int, grid: Grid) -> None:
        grids = self.grids[column]
        for hour, hour_grid in grid.split_by_hour():
            grids[hour] = Grid.merge([grids[hour], hour_grid]) if hour in grids else hour_grid
            self._dirty_hours.add((column, hour))

    def record_reporter(self, column: int, station_id: str, hour: int) -> None:
        reporters = self._reporters[column]
        reporters.pop(station_id, None)
        same_hour_ids = [key for key, other_hour in reporters.items() if other_hour == hour]
        if len(same_hour_ids) >= MAX_REPORTERS_PER_HOUR:
            del reporters[same_hour_ids[0]]
        elif len(reporters) >= MAX_REPORTER_COUNT:
            del reporters[next(iter(reporters))]
        reporters[station_id] = hour
        self._dirty_reporter_columns.add(column)

    def delete_expired_hours(self) -> None:
        """Retain the newest `RETENTION_HOURS` hours, and as many up to each reporter's hour.

        The newest hours alone could all belong to a station whose clock is ahead.
        """
        for column, grids in self.grids.items():
            reporter_hours = set(self._reporters.get(column, {}).values())
            for hour in sorted(grids)[:-RETENTION_HOURS]:
                if not any(0 <= latest - hour < RETENTION_HOURS for latest in reporter_hours):
                    del grids[hour]
                    self._dirty_hours.add((column, hour))

    def take_patches(self, *, snapshot: bool) -> Iterator[Patch]:
        dirty_hours, self._dirty_hours = self._dirty_hours, set()
        dirty_columns, self._dirty_reporter_columns = self._dirty_reporter_columns, set()
        if snapshot:
            dirty_hours = {(column, hour) for column in self.grids for hour in self.grids[column]}
        for column, hour in dirty_hours:
            grid = self.grids[column].get(hour)
            yield Patch(_build_grid_name(column, hour), None, grid.to_bytes() if grid else b"")
        for column in self._reporters if snapshot else dirty_columns:
            data = bytes([REPORTERS_FORMAT_VERSION]) + orjson.dumps(self._reporters[column])
            yield Patch(f"{REPORTERS_KIND}:{VARIABLES[column]}", None, data)


class SpatialContext:
    """One batch's view of a pollutant's grid: the local `shards`, and the others from Redis."""

    def __init__(
        self, column: int, shards: Mapping[int, GridShard], stations: StationRegistry, bus: Bus
    ) -> None:
        self._column, self._shards, self._stations, self._bus = column, shards, stations, bus
        self._buffers: dict[int, list[tuple[FloatArray, int, int]]] = defaultdict(list)
        """(series, origin, cell) by partition, so that features are computed vectorized."""
        self._buffered_hours: set[int] = set()
        self._remote_grids: dict[int, list[Grid]] = {}
        self._cache: tuple[list[int], Grid] | None = None

    def add_station(
        self, partition: int, station_id: str, window: SlidingWindow, control: StationControl | None
    ) -> None:
        """Add the station's features at its current origin, if it has coordinates."""
        if (cell := self._stations.get_cell(station_id)) != NO_CELL:
            origin = window.origins[self._column]
            series = window.get_series(self._column, origin, FEATURE_WINDOW_HOURS)
            if control:
                control.mask_maintenance(series, origin)
            self._buffers[partition].append((series, origin, cell))
            self._buffered_hours.add(origin // HOUR)
            self._shards[partition].record_reporter(self._column, station_id, origin // HOUR)

    def get_sector_features(self, station_ids: Sequence[str], origins: Sequence[int]) -> FloatArray:
        """Return the features one hour before each origin, of shape (stations, *REGION_SHAPE)."""
        cells, times = self._stations.get_cells(station_ids), np.array(origins)
        hours = np.unique(get_reference_hours(times[cells != NO_CELL])).tolist()
        if not self._buffered_hours.isdisjoint(hours):
            self._drain_buffers()
        if not self._cache or self._cache[0] != hours:
            self._cache = hours, self._merge_shards(hours)
        return self._cache[1].get_sector_features(cells, times)

    def flush(self) -> None:
        """Write the buffered stations to their shards, and apply retention."""
        self._drain_buffers()
        for partition in self._buffers:
            self._shards[partition].delete_expired_hours()

    def _drain_buffers(self) -> None:
        for partition, buffer in self._buffers.items():
            if buffer:
                series, times, cells = map(np.array, zip(*buffer, strict=True))
                grid = Grid.from_series(series, self._column, times, cells)
                self._shards[partition].add_grid(self._column, grid)
                buffer.clear()
        self._buffered_hours, self._cache = set(), None

    def _merge_shards(self, hours: Sequence[int]) -> Grid:
        if unread_hours := [hour for hour in hours if hour not in self._remote_grids]:
            names = [_build_grid_name(self._column, hour) for hour in unread_hours]
            responses = self._bus.read_remote_state(FORECASTER, READINGS, names, self._shards)
            for hour, entries in zip(unread_hours, responses, strict=True):
                self._remote_grids[hour] = [*map(Grid.from_bytes, entries)]
        local = [shard.grids[self._column] for shard in self._shards.values()]
        grids = [by_hour[hour] for by_hour in local for hour in hours if hour in by_hour]
        return Grid.merge(grids + [grid for hour in hours for grid in self._remote_grids[hour]])
