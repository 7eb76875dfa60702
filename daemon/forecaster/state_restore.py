"""Rebuilds the forecaster's state from the archive, when the log no longer has the readings."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from operator import ge

import numpy as np
import orjson

from smogcast.archive.archive import Archive
from smogcast.archive.maintenance import ArchiveMaintenance
from smogcast.archive.observations import select_newest_runs
from smogcast.archive.parquet_table import to_unix_seconds
from smogcast.archive.valid_readings import find_latest_reading_time, group_by_station
from smogcast.daemon.forecaster.partition_state import PartitionState
from smogcast.daemon.forecaster.spatial_context import SpatialContext
from smogcast.daemon.forecaster.station import Station
from smogcast.daemon.forecaster.station_forecasts import MAX_POLLUTANT_LAG_SECONDS
from smogcast.domain.arrays import FloatArray, IntArray
from smogcast.domain.event_time import get_corroborated_max
from smogcast.domain.events import MAX_WEATHER_HOURS
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.station_controls import (
    NO_CONTROL,
    decode_controls,
    encode_controls,
    resolve_station_id,
)
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import DAY, HOUR, WINDOW_HOURS
from smogcast.domain.validation import find_valid_times
from smogcast.domain.variables import POLLUTANTS, VARIABLES, Pollutant
from smogcast.domain.weather import PAST_WEATHER_HOURS
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Patch, Record
from smogcast.streaming.state.keys import CONTROLS_ENTRY
from smogcast.streaming.state.store import RedisStateStore
from smogcast.streaming.topics import READINGS


def read_surviving_entries(store: RedisStateStore) -> dict[str, bytes]:
    """Return the entries of all partitions, as `rebuild_state` expects them."""
    entries: dict[str, bytes] = {}
    controls = []
    for partition in store.list_partitions():
        entries |= store.read_entries(partition)
        controls.append(entries.pop(CONTROLS_ENTRY, b""))
    merged = encode_controls(decode_controls(controls))
    return entries | {CONTROLS_ENTRY: merged} if merged else entries


def rebuild_state(
    entries: Mapping[str, bytes],
    archive: Archive,
    forecast_records: Iterable[Record],
    bus: Bus,
    registry: StationRegistry,
) -> dict[int, list[Patch]]:
    """Return a snapshot for each partition, from all surviving `entries` and from `archive`.

    No origin that is in the archive or in `forecast_records` will be forecast again.
    """
    surviving = PartitionState(entries)
    _restore_stations(surviving, archive, forecast_records)
    _end_completed_resets(surviving)
    states: dict[int, PartitionState] = defaultdict(lambda: PartitionState({}))
    for station_id, control in surviving.controls.items():
        surviving.set_control(station_id, control)
        states[bus.get_partition(station_id.encode(), READINGS)].set_control(station_id, control)
        if control.status in ("retired", "renamed"):
            surviving.evict_station(station_id)
    for station_id in surviving.stations | surviving.tombstones:
        state = states[bus.get_partition(station_id.encode(), READINGS)]
        if station := surviving.stations.get(station_id):
            state.stations[station_id] = station
        else:
            state.tombstones[station_id] = surviving.tombstones[station_id]
    # The next forecasts read only each station's latest origin from the grid.
    shards = {partition: state.grid_shard for partition, state in states.items()}
    for column in range(len(POLLUTANTS)):
        context = SpatialContext(column, shards, registry, bus)
        for partition, state in states.items():
            for station_id, station in state.stations.items():
                if station.window and station.window.origins[column]:
                    context.add_station(partition, station_id, station.window, station.control)
        context.flush()
    snapshots = {key: state.take_patches(snapshot=True) for key, state in states.items()}
    return defaultdict(list, snapshots)


def _restore_stations(state: PartitionState, archive: Archive, records: Iterable[Record]) -> None:
    """Replace each station whose window is absent or behind its published forecasts."""
    ArchiveMaintenance(archive).compact_tables()
    archived_controls = archive.read_station_controls()
    state.controls = archived_controls | state.controls
    # Unlike event time, this includes retired stations: an earlier time only restores more data.
    if len(latest_origins := to_unix_seconds(archive.origin_index.read()["origin"])):
        end_time = get_corroborated_max(latest_origins)
    else:
        end_time = find_latest_reading_time(archive) or 0
    published_origins = _read_last_origins(archive, end_time - WINDOW_HOURS * HOUR, records)
    for former_id in state.controls.keys() & published_origins.keys():
        # The forecasts topic keeps the id that a station had when it was forecast.
        origins = published_origins[resolve_station_id(state.controls, former_id)]
        origins[:] = map(max, origins[:], published_origins[former_id], strict=True)
    rows = archive.readings_table.read(end_time - WINDOW_HOURS * HOUR)
    rows = archive.obsolete_hours.filter_readings(rows)
    times, row_indices = to_unix_seconds(rows["time"]), dict(group_by_station(rows))
    values = np.stack([rows[name].to_numpy() for name in VARIABLES], axis=1, dtype=np.float32)
    restored: dict[str, Station] = {}
    for station_id in row_indices.keys() | published_origins.keys():
        old, origins = state.stations.get(station_id) or Station({}), published_origins[station_id]
        old.deferred.clear()  # A lost batch may have published them.
        if old.window and all(map(ge, old.get_highest_origins(), origins, strict=True)):
            continue
        if tombstone := state.tombstones.get(station_id):
            old.raise_origin_ceilings(tombstone.highest_origins)
        origins = list(map(max, origins, old.get_highest_origins(), strict=True))
        indices = row_indices.get(station_id, np.zeros(0, np.int64))
        reset_at = state.controls.get(station_id, NO_CONTROL).reset_at
        # A reset that the archiver missed has only its time, which a replay makes incomparable.
        if archived_controls.get(station_id, NO_CONTROL).reset_at < reset_at <= end_time + DAY:
            indices = indices[times[indices] > reset_at]
        state.stations[station_id] = restored[station_id] = station = Station({}, station_id)
        station.window = _restore_window(old.window, origins, times[indices], values[indices])
        station.weather_runs, station.past_weather = old.weather_runs, old.past_weather
    _restore_weather(restored, archive, end_time)


def _end_completed_resets(state: PartitionState) -> None:
    """The archive keeps the status `reset`, since no event records its change to `active`."""
    for station_id, station in state.stations.items():
        control, window = state.controls.get(station_id, NO_CONTROL), station.confirmed_window
        if control.status == "reset" and window:
            origins = enumerate(window.origins)
            if any(window.has_enough_history(column, time) for column, time in origins):
                state.set_control(station_id, control.model_copy(update={"status": "active"}))


def _restore_weather(stations: Mapping[str, Station], archive: Archive, end_time: int) -> None:
    """Add the archived runs that can cover the past weather at `end_time`, one file at a time."""
    lookback = (PAST_WEATHER_HOURS + MAX_WEATHER_HOURS) * HOUR + MAX_POLLUTANT_LAG_SECONDS
    for rows in archive.weather_table.scan(end_time - lookback, None, stations.keys()):
        weather = select_newest_runs([rows], lambda _, issued_at: issued_at)
        for station_id, runs in weather.runs.items():
            for run in runs:
                stations[station_id].add_weather_run(run)


def _read_last_origins(
    archive: Archive, start_time: int, forecast_records: Iterable[Record]
) -> defaultdict[str, list[int]]:
    """Return each station's latest published origin, by pollutant column."""
    origins: defaultdict[str, list[int]] = defaultdict(lambda: [0] * len(POLLUTANTS))

    def add_origin(station_id: str, pollutant: Pollutant, origin: datetime) -> None:
        column, time = POLLUTANTS.index(pollutant), int(origin.timestamp())
        origins[station_id][column] = max(origins[station_id][column], time)

    rows = archive.forecasts_table.read(start_time, columns=["station", "pollutant", "origin"])
    for row in rows.group_by(["station", "pollutant"]).aggregate([("origin", "max")]).to_pylist():
        add_origin(row["station"], row["pollutant"], row["origin_max"])
    for record in forecast_records:
        with suppress(ValueError, KeyError, TypeError):  # The record is not a forecast.
            row = orjson.loads(record.value)
            add_origin(row["station"], row["pollutant"], datetime.fromisoformat(row["origin"]))
    return origins


def _restore_window(
    window: SlidingWindow | None, origins: list[int], times: IntArray, values: FloatArray
) -> SlidingWindow | None:
    accepted_times = np.unique([*origins, window.newest_time if window else 0])
    is_valid = find_valid_times(times, accepted_times)
    if not (newest_time := int(times[is_valid].max(initial=accepted_times[-1]))):
        return None
    window = window or SlidingWindow(newest_time)
    window.advance_to(newest_time)
    window.origins = list(map(max, origins, window.origins, strict=True))
    is_valid &= times > newest_time - WINDOW_HOURS * HOUR
    for time, row in zip(times[is_valid].tolist(), values[is_valid], strict=True):
        window.set_row(time, row)
    return window
