"""Schemas of the readings and weather tables, and conversion from and to their rows.

In rows that are to be merged, null keeps the stored value and NaN retracts it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Final

import numpy as np
import pyarrow as pa

from smogcast.archive.parquet_table import TIMESTAMP_TYPE, ArrowTable, TableSpec, to_unix_seconds
from smogcast.domain.arrays import IntArray
from smogcast.domain.events import Reading, WeatherForecast
from smogcast.domain.history_events import MAX_HISTORY_HOURS, ReadingHistory
from smogcast.domain.quality_control import is_out_of_range
from smogcast.domain.timestamps import HOUR
from smogcast.domain.validation import get_update_columns
from smogcast.domain.variables import COLUMNS, VARIABLES, WEATHER_VARIABLES
from smogcast.domain.weather import WeatherArchive, WeatherRun

_READING_KEY: Final = {"station": pa.string(), "time": TIMESTAMP_TYPE}
_WEATHER_KEY: Final = {"station": pa.string(), "issued_at": TIMESTAMP_TYPE, "time": TIMESTAMP_TYPE}
_WEATHER_VALUES: Final = dict.fromkeys(WEATHER_VARIABLES, pa.float32())
READINGS_SPEC: Final = TableSpec(
    "readings",
    pa.schema(_READING_KEY | dict.fromkeys(VARIABLES, pa.float64())),
    key=tuple(_READING_KEY),
    max_part_rows=400_000,
    is_correctable=True,
)
WEATHER_SPEC: Final = TableSpec(
    "weather",
    pa.schema(_WEATHER_KEY | _WEATHER_VALUES | {"simulated": pa.bool_()}),
    key=tuple(_WEATHER_KEY),
    max_part_rows=400_000,
    is_correctable=True,
)


def build_reading_rows(readings: Sequence[Reading]) -> ArrowTable:
    values, is_specified = get_update_columns(readings)
    masked_columns = zip(values.T, ~is_specified.T, strict=True)
    columns = [
        [reading.station for reading in readings],
        [int(reading.time.timestamp()) * 1000 for reading in readings],
        *(pa.array(column, mask=is_null) for column, is_null in masked_columns),
    ]
    return pa.table(columns, READINGS_SPEC.schema)


def build_history_rows(
    histories: Sequence[ReadingHistory], last_times: Sequence[float]
) -> tuple[ArrowTable, IntArray]:
    """Return one row for each hour with a value in range, and the index of each row's event.

    An event's hours after its entry in `last_times`, in Unix seconds, are omitted.
    """
    values = np.full((len(VARIABLES), len(histories), MAX_HISTORY_HOURS), np.nan)
    for index, history in enumerate(histories):
        for name, column in history.values.items():
            values[COLUMNS[name], index, : len(column)] = column
    for variable, variable_values in zip(VARIABLES, values, strict=True):
        variable_values[is_out_of_range(variable, variable_values)] = np.nan
    starts = np.array([int(history.start.timestamp()) for history in histories])
    times = starts[:, None] + HOUR * np.arange(MAX_HISTORY_HOURS)
    is_kept = ~np.isnan(values).all(axis=0) & (times <= np.array(last_times)[:, None])
    event_indices = np.nonzero(is_kept)[0]
    columns = [
        pa.array([history.station for history in histories]).take(event_indices),
        times[is_kept] * 1000,
        *(pa.array(variable_values[is_kept], from_pandas=True) for variable_values in values),
    ]
    return pa.table(columns, READINGS_SPEC.schema), event_indices


def build_weather_rows(events: Sequence[WeatherForecast]) -> tuple[ArrowTable, list[int]]:
    """Return one row for each hour of each event, and each event's row count."""
    runs = [WeatherRun.from_event(event) for event in events]
    row_counts = [len(run.values) for run in runs]
    stations = pa.array([event.station for event in events])
    columns = [
        stations.take(np.arange(len(events)).repeat(row_counts)),
        np.repeat([run.issued_at for run in runs], row_counts) * 1000,
        np.concatenate([run.start + HOUR * np.arange(len(run.values)) for run in runs]) * 1000,
        *np.concatenate([run.values for run in runs]).T,
        np.repeat([run.simulated for run in runs], row_counts),
    ]
    return pa.table(columns, WEATHER_SPEC.schema), row_counts


def build_weather_archive(tables: Iterable[ArrowTable], interval_hours: int) -> WeatherArchive:
    """Keep each station's newest run in each interval of `interval_hours`."""
    return select_newest_runs(tables, lambda _, time: math.ceil(time / (interval_hours * HOUR)))


def select_newest_runs(
    tables: Iterable[ArrowTable], get_slot: Callable[[str, int], int]
) -> WeatherArchive:
    """Keep each station's newest run for each value of `get_slot(station, issued_at)`."""
    runs: dict[str, dict[int, WeatherRun]] = {}
    for rows in tables:
        stations, issue_times = rows["station"].to_numpy(), to_unix_seconds(rows["issued_at"])
        times, is_simulated = to_unix_seconds(rows["time"]), rows["simulated"].to_numpy()
        values = np.stack([rows[name].to_numpy() for name in WEATHER_VARIABLES], axis=1)
        starts = np.flatnonzero((stations[1:] != stations[:-1]) | (np.diff(issue_times) != 0)) + 1
        for indices in filter(len, np.split(np.arange(len(rows)), starts)):
            station, issued_at = stations[indices[0]], int(issue_times[indices[0]])
            slot, slots = get_slot(station, issued_at), runs.setdefault(station, {})
            if slot not in slots or issued_at > slots[slot].issued_at:
                slots[slot] = WeatherRun.from_values(
                    issued_at, times[indices], values[indices], bool(is_simulated[indices[0]])
                )
    return WeatherArchive({station: list(slots.values()) for station, slots in runs.items()})
