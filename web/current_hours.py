"""The measurements that rate the present, from the stations' windows."""

from collections.abc import Sequence
from itertools import batched
from typing import Final

import numpy as np

from smogcast.domain.arrays import FloatArray, create_nan_array
from smogcast.domain.averaging import MAX_PERIOD_HOURS
from smogcast.domain.quality_control import mask_stuck
from smogcast.domain.sensor_faults import FaultCause
from smogcast.domain.sensor_health import screen_series
from smogcast.domain.timestamps import WINDOW_HOURS
from smogcast.domain.variables import COLUMNS, PM25_COLUMN, POLLUTANTS, VARIABLES, Pollutant
from smogcast.streaming.state.reader import StateReader
from smogcast.web.snapshot import NetworkSnapshot

BATCH_SIZE: Final = 250
"""A window takes 35 kB."""


def read_current_hours(
    reader: StateReader, snapshot: NetworkSnapshot, rows: Sequence[int], pollutant: Pollutant | None
) -> FloatArray:
    """Return (rows, MAX_PERIOD_HOURS, POLLUTANTS), with each pollutant up to its latest origin.

    Faulty hours are NaN, and so is every pollutant without a current forecast. A `pollutant` other
    than None excludes all others.
    """
    batches = batched(rows, BATCH_SIZE, strict=False)
    parts = [_read_batch(reader, snapshot, batch, pollutant) for batch in batches]
    return np.concatenate([create_nan_array(0, MAX_PERIOD_HOURS, len(POLLUTANTS)), *parts])


def _read_batch(
    reader: StateReader, snapshot: NetworkSnapshot, rows: Sequence[int], pollutant: Pollutant | None
) -> FloatArray:
    station_ids = [snapshot.station_ids[row] for row in rows]
    windows = reader.read_windows(station_ids)
    series = create_nan_array(len(VARIABLES), len(rows), WINDOW_HOURS)
    is_confirmed, has_other_pollutants = np.zeros(len(rows), bool), False
    for (name, table), is_current in zip(
        snapshot.columns.items(), snapshot.is_current, strict=True
    ):
        if pollutant not in (None, name):
            continue
        column, has_other_pollutants = COLUMNS[name], name != "pm25"
        for position, (row, window) in enumerate(zip(rows, windows, strict=True)):
            if window and is_current[row] and (origin := window.origins[column]):
                series[column, position] = window.get_series(column, origin, WINDOW_HOURS)
                if control := snapshot.controls.get(station_ids[position]):
                    control.mask_maintenance(series[column, position], origin)
                if column == PM25_COLUMN:
                    is_confirmed[position] = origin == table.summaries["origin"][row]
    pm25 = series[PM25_COLUMN].copy()
    # Neighbours may have confirmed the value at a healthy forecast's origin, but not a later one.
    pm25[(screen_series(pm25) != FaultCause.NONE) & ~is_confirmed] = np.nan
    if has_other_pollutants:
        mask_stuck(series.transpose(1, 2, 0))
    series[PM25_COLUMN] = pm25
    return series[: len(POLLUTANTS), :, -MAX_PERIOD_HOURS:].transpose(1, 2, 0).copy()
