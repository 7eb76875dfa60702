"""Past readings of many stations, as arrays that give the model's inputs at any origin."""

from collections.abc import Sequence
from typing import Final

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array
from smogcast.domain.spatial.grid import Grid, get_reference_hours
from smogcast.domain.spatial.sectors import NO_CELL
from smogcast.domain.spatial.station_features import FEATURE_WINDOW_HOURS
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, to_unix_seconds
from smogcast.domain.variables import COLUMNS, VARIABLES, Pollutant

MAX_GAP_HOURS: Final = 2 * WINDOW_HOURS
"""Longer gaps are shortened to this, so that a misdated reading costs no memory. It also separates
stations, and exceeds any window plus horizon."""
_GRID_CHUNK_SIZE: Final = 512


class History:
    """A table of readings (`station`, `time` and `VARIABLES`), with `pollutant` as the target.

    A reading index refers to `station_indices`, `times` and `rows`, which are sorted by station
    and time. A row indexes `values` and `target`, where row + 1 is one hour later and missing
    hours are NaN.
    """

    def __init__(self, readings: pd.DataFrame, pollutant: Pollutant) -> None:
        station_indices, stations = pd.factorize(readings["station"], sort=True)
        times = to_unix_seconds(readings["time"])
        order = np.lexsort((times, station_indices))
        self.stations: list[str] = list(stations)
        self.station_indices: IntArray = station_indices[order]
        self.times: IntArray = times[order]
        gaps = np.minimum(np.diff(self.times, prepend=0) // HOUR, MAX_GAP_HOURS)
        gaps[np.diff(self.station_indices, prepend=-1) != 0] = MAX_GAP_HOURS
        self.rows: IntArray = np.cumsum(gaps)
        # Each series is contiguous, here and in `get_spans`, as in `allocate_windows`.
        self.values = create_nan_array(len(VARIABLES), int(gaps.sum()) + MAX_GAP_HOURS).T
        self.values[self.rows] = readings[list(VARIABLES)].to_numpy(np.float32)[order]
        self.select_target(pollutant)

    def select_target(self, pollutant: Pollutant) -> None:
        self.pollutant = pollutant
        self.target: FloatArray = self.values[:, COLUMNS[pollutant]]
        self.measured_indices: IntArray = np.flatnonzero(~np.isnan(self.target[self.rows]))
        """Indices of the readings that have a value for `pollutant`."""

    def get_spans(self, first_rows: IntArray, hour_count: int) -> FloatArray:
        """Return a copy of shape (rows, hour_count, variables) that starts at each row."""
        return sliding_window_view(self.values, hour_count, axis=0)[first_rows].swapaxes(1, 2)

    def get_windows(self, rows: IntArray) -> FloatArray:
        """Return a copy of shape (rows, WINDOW_HOURS, variables) that ends at each row."""
        return self.get_spans(rows - WINDOW_HOURS + 1, WINDOW_HOURS)

    def get_future_targets(self, rows: IntArray, lead_count: int) -> FloatArray:
        """Return the target values after each row, of shape (rows, lead_count)."""
        return sliding_window_view(self.target, lead_count)[rows + 1]

    def get_station_ids(self, readings: IntArray) -> list[str]:
        return [self.stations[index] for index in self.station_indices[readings]]

    def group_by_station(self) -> dict[str, IntArray]:
        """Return each station's part of `measured_indices`, in time order."""
        _, starts = np.unique(self.station_indices[self.measured_indices], return_index=True)
        stations = self.get_station_ids(self.measured_indices[starts])
        return dict(zip(stations, np.split(self.measured_indices, starts[1:]), strict=False))


class SpatialHistory:
    """The forecaster's spatial grid, rebuilt for `origins`, or for all hours if that is None."""

    def __init__(
        self, history: History, stations: StationRegistry, origins: IntArray | None = None
    ) -> None:
        self._stations = stations
        cells = stations.get_cells(history.stations)[history.station_indices]
        readings = history.measured_indices[cells[history.measured_indices] != NO_CELL]
        if origins is not None:
            hours = history.times[readings] // HOUR
            readings = readings[np.isin(hours, get_reference_hours(origins))]
        column = COLUMNS[history.pollutant]
        series = sliding_window_view(history.target, FEATURE_WINDOW_HOURS)
        first_rows = history.rows - FEATURE_WINDOW_HOURS + 1
        self.grid = Grid.merge(
            Grid.from_series(series[first_rows[chunk]], column, history.times[chunk], cells[chunk])
            for chunk in np.array_split(readings, len(readings) // _GRID_CHUNK_SIZE + 1)
        )

    def get_sector_features(self, station_ids: Sequence[str], origins: IntArray) -> FloatArray:
        """Return `InputBatch.region` for each pair of a station and an origin."""
        return self.grid.get_sector_features(self._stations.get_cells(station_ids), origins)
