"""Encodes the backfill that is too old for any window as `ReadingHistory` messages."""

import time
from typing import Final

import numpy as np
import orjson
import pandas as pd

from smogcast.domain.arrays import BoolArray, create_nan_array
from smogcast.domain.history_events import MAX_HISTORY_HOURS
from smogcast.domain.quality_control import RECENT_HOURS
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, format_timestamp, to_unix_seconds
from smogcast.domain.variables import VARIABLES
from smogcast.producers.replay.sender import TimedEvent

WINDOW_ROW_COUNT: Final = WINDOW_HOURS + RECENT_HOURS
"""The rows of a station that the forecaster receives: a window, and a margin for misdated rows."""
_SLOT_SECONDS: Final = MAX_HISTORY_HOURS * HOUR


def find_history_rows(backfill: pd.DataFrame) -> BoolArray:
    """Return a mask of the rows that `WINDOW_ROW_COUNT` later rows of their station follow.

    `backfill` is sorted by time. Rows in the future do not count, as the forecaster rejects them.
    """
    is_past = to_unix_seconds(backfill["time"]) <= time.time()
    later_counts = backfill[is_past].groupby("station", sort=False).cumcount(ascending=False)
    mask = np.zeros(len(backfill), bool)
    mask[is_past] = later_counts.to_numpy() >= WINDOW_ROW_COUNT
    return mask


def encode_history(table: pd.DataFrame) -> list[TimedEvent]:
    """Return one event for each station and week of `table`, sorted by the time of its last row."""
    times, (codes, stations) = to_unix_seconds(table["time"]), pd.factorize(table["station"])
    # A message holds whole hours after its first row, so other alignments need their own.
    keys = (codes * HOUR + times % HOUR) << 20 | times // _SLOT_SECONDS
    order, station_ids = np.lexsort((times, keys)), stations.tolist()
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    values, events = table[list(VARIABLES)].to_numpy(np.float32), []
    for rows in np.split(order, starts)[1:]:
        hours = (times[rows] - (first_time := int(times[rows[0]]))) // HOUR
        columns = create_nan_array(len(VARIABLES), hours[-1] + 1)
        columns[:, hours] = values[rows].T
        station = station_ids[codes[rows[0]]]
        present_indices = np.flatnonzero(np.isfinite(columns).any(axis=1))
        message = {
            "type": "history",
            "station": station,
            "start": format_timestamp(first_time),
            "values": {VARIABLES[index]: columns[index] for index in present_indices},
        }
        payload = orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
        events.append((int(times[rows[-1]]), station, payload))
    return sorted(events)
