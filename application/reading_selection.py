"""Selects the readings that can be a model's input or target.

A `History` allocates about 70 kB for each station and for each gap of 60 days, so isolated
readings are removed before it is built.
"""

import time
from typing import Final

import numpy as np
import pandas as pd
import structlog

from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.event_time import MAX_CLOCK_SKEW_SECONDS
from smogcast.domain.quality_control import (
    count_recent_values,
    describe_history_requirement,
    has_enough_history,
)
from smogcast.domain.timestamps import (
    HOUR,
    TIME_KEY_STRIDE,
    WINDOW_HOURS,
    format_timestamp,
    to_unix_seconds,
)
from smogcast.domain.variables import LABELS, Pollutant
from smogcast.forecasting.task import MAX_HORIZON_HOURS
from smogcast.producers.reader.import_report import format_truncated_list

log = structlog.get_logger()
MAX_DISTANCE_HOURS: Final = WINDOW_HOURS + MAX_HORIZON_HOURS


def _is_near(keys: IntArray, anchors: IntArray, hours_before: int, hours_after: int) -> BoolArray:
    """Return whether each key is at most that many hours before or after a sorted anchor."""
    # Overlapping intervals are merged, because a search in millions of them misses the CPU cache.
    starts, ends = anchors - hours_before * HOUR, anchors + hours_after * HOUR
    is_first, is_last = np.ones((2, len(anchors)), bool)
    is_first[1:] = is_last[:-1] = starts[1:] > ends[:-1]
    return starts[is_first].searchsorted(keys, "right") > ends[is_last].searchsorted(keys)


def select_usable_readings(readings: pd.DataFrame, pollutant: Pollutant) -> pd.DataFrame:
    """Keep the readings within `MAX_DISTANCE_HOURS` of a forecastable hour of their station.

    Hours after the host clock are not forecastable, unless there are no others. Logs what is
    removed. Raises InsufficientDataError if no hour is forecastable.
    """
    station_indices, stations = pd.factorize(readings["station"])
    times, is_measured = to_unix_seconds(readings["time"]), readings[pollutant].notna().to_numpy()
    keys = station_indices * TIME_KEY_STRIDE + times
    measured_keys = np.sort(keys[is_measured])
    anchors = measured_keys[has_enough_history(measured_keys)]
    requirement = describe_history_requirement(pollutant)
    if not len(anchors):
        count = count_recent_values(measured_keys, measured_keys).max(initial=0)
        raise InsufficientDataError(
            f"No station has enough readings: {requirement}, and no station has more than {count}."
        )
    is_past = anchors % TIME_KEY_STRIDE <= time.time() + MAX_CLOCK_SKEW_SECONDS
    anchors = anchors[is_past] if is_past.any() else anchors
    is_usable = _is_near(keys, anchors, MAX_DISTANCE_HOURS, MAX_DISTANCE_HOURS)

    is_usable_station = np.bincount(anchors // TIME_KEY_STRIDE, minlength=len(stations)) > 0
    if not is_usable_station.all():
        names = format_truncated_list(stations[~is_usable_station].tolist())
        log.warning(f"skipped stations: {requirement}", stations=names)
    if len(rows := np.flatnonzero(~is_usable & is_measured & is_usable_station[station_indices])):
        latest = rows[times[rows].argmax()]
        log.warning(
            f"ignored readings of {LABELS[pollutant]} that are in the future, or over "
            f"{MAX_DISTANCE_HOURS // 24} days from any series of readings; check their dates",
            count=len(rows),
            station=stations[station_indices[latest]],
            latest=format_timestamp(int(times[latest])),
        )
    return readings if is_usable.all() else readings[is_usable]


def select_recent_readings(readings: pd.DataFrame, pollutant: Pollutant) -> pd.DataFrame:
    """Keep the window before each station's last value of `pollutant`, at all stations.

    The other stations' readings in that window are the input of its neighbour features.
    """
    times, is_measured = to_unix_seconds(readings["time"]), readings[pollutant].notna().to_numpy()
    stations = pd.factorize(readings["station"])[0][is_measured]
    origins = np.unique(pd.Series(times[is_measured]).groupby(stations).max().to_numpy())
    return readings[_is_near(times, origins, WINDOW_HOURS, 0)]
