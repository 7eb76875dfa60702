"""One partition's stations: their registration, and the eviction of idle ones."""

import heapq
import struct
from collections import defaultdict
from collections.abc import Mapping
from typing import Final, NamedTuple, Self

import numpy as np

from smogcast.daemon.forecaster.activity import Activity, advance_activity
from smogcast.daemon.forecaster.spatial_context import GRID_KIND, REPORTERS_KIND, GridShard
from smogcast.daemon.forecaster.station import Station
from smogcast.daemon.forecaster.station_state import STATION_KINDS, describe_entry
from smogcast.domain.event_time import get_corroborated_max
from smogcast.domain.serialization import check_format_version, wrap_decode_errors
from smogcast.domain.station_controls import decode_controls, encode_controls
from smogcast.domain.station_events import StationControl
from smogcast.domain.timestamps import DAY
from smogcast.domain.validation import MAX_STEP_SECONDS
from smogcast.domain.variables import POLLUTANTS
from smogcast.streaming.records import Patch
from smogcast.streaming.state.keys import CONTROLS_ENTRY, TOMBSTONE_KIND, build_entry_name

IDLE_TIMEOUT_SECONDS: Final = 35 * DAY
"""Longer than the window, so the station's next reading would have emptied the window anyway."""
UNCONFIRMED_IDLE_TIMEOUT_SECONDS: Final = MAX_STEP_SECONDS
"""For a station that never had a forecast. Older readings no longer count towards one."""
MAX_TOMBSTONE_COUNT: Final = 100_000
_REJECTED_ACTIVITY_ENTRY: Final = "refused:activity"
_TOMBSTONE_FORMAT_VERSION: Final = 1
_TOMBSTONE_LAYOUT: Final = struct.Struct(f"<Bq{len(POLLUTANTS)}q")


class Tombstone(NamedTuple):
    """Prevents an evicted station from repeating forecasts. `evicted_at` is partition time."""

    evicted_at: int
    highest_origins: list[int]

    def to_bytes(self) -> bytes:
        fields = self.evicted_at, *self.highest_origins
        return _TOMBSTONE_LAYOUT.pack(_TOMBSTONE_FORMAT_VERSION, *fields)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        check_format_version(stored[0], _TOMBSTONE_FORMAT_VERSION)
        _, evicted_at, *highest_origins = _TOMBSTONE_LAYOUT.unpack(stored)
        return cls(evicted_at, highest_origins)


class PartitionState:
    def __init__(self, entries: Mapping[str, bytes]) -> None:
        """Decode a partition's `entries`. Raises CorruptStateError."""
        self.grid_shard = GridShard()
        self.controls: dict[str, StationControl] = {}
        self._are_controls_dirty = False
        self.tombstones: dict[str, Tombstone] = {}
        self._rejected_activity: Activity | None = None
        """Shared by all stations over the limit. Advances the clock if all others are idle."""
        station_entries: dict[str, dict[str, bytes]] = defaultdict(dict)
        for entry_name, data in entries.items():
            kind, station_id = entry_name.split(":", 1)
            if kind in STATION_KINDS:
                station_entries[station_id][kind] = data
                continue
            with wrap_decode_errors(describe_entry(entry_name, data)):
                if kind in (GRID_KIND, REPORTERS_KIND):
                    self.grid_shard.load_entry(entry_name, data)
                elif kind == TOMBSTONE_KIND:
                    self.tombstones[station_id] = Tombstone.from_bytes(data)
                elif entry_name == CONTROLS_ENTRY:
                    self.controls = decode_controls([data])
                elif entry_name == _REJECTED_ACTIVITY_ENTRY:
                    self._rejected_activity = Activity.from_bytes(data)
        self.stations = {key: Station(stored, key) for key, stored in station_entries.items()}
        for station_id in self.controls.keys() & self.stations.keys():
            self.stations[station_id].control = self.controls[station_id]
        activities = [station.activity for station in self.stations.values()]
        activities.append(self._rejected_activity)
        self._clock = max((activity.seen_at for activity in activities if activity), default=0)
        """Elapsed seconds, as defined in `activity`."""
        self._dirty_ids: set[str] = set()
        self._pending_entries: dict[str, bytes] = {}
        """Written before the stations' patches. An empty value deletes the entry."""

    def get_station_for_update(self, station_id: str) -> Station | None:
        """Return the station, if it is registered, and include it in the next checkpoint."""
        if station := self.stations.get(station_id):
            self._dirty_ids.add(station_id)
        return station

    def register_station(self, station_id: str, record_time: int, limit: int) -> Station | None:
        """Create and return a station, or return None if the partition has `limit` stations."""
        if len(self.stations) >= limit:
            activity = advance_activity(self._rejected_activity, record_time, self._clock)
            if activity is not self._rejected_activity:
                self._rejected_activity = activity
                self._pending_entries[_REJECTED_ACTIVITY_ENTRY] = activity.to_bytes()
                self._advance_clock(activity)
            if len(self.stations) >= limit:
                return None
        return self.add_station(station_id)

    def add_station(self, station_id: str) -> Station:
        """Create a station, regardless of the limit. It inherits the origins of its tombstone."""
        self.stations[station_id] = station = Station({}, station_id)
        station.control = self.controls.get(station_id)
        if tombstone := self.tombstones.get(station_id):
            station.raise_origin_ceilings(tombstone.highest_origins)
            self._delete_tombstone(station_id)
        self._dirty_ids.add(station_id)
        return station

    def set_control(self, station_id: str, control: StationControl) -> None:
        self.controls[station_id], self._are_controls_dirty = control, True
        if station := self.stations.get(station_id):
            station.control = control

    def record_activity(self, station: Station, record_time: int) -> None:
        """Mark `station` as active. Once per day of the partition's clock, evict idle stations."""
        activity = advance_activity(station.activity, record_time, self._clock)
        if activity is not station.activity:
            station.set_activity(activity)
            self._advance_clock(activity)

    def take_patches(self, *, snapshot: bool) -> list[Patch]:
        entries, self._pending_entries = self._pending_entries, {}
        if self._are_controls_dirty or (snapshot and self.controls):
            entries[CONTROLS_ENTRY] = encode_controls(self.controls)
            self._are_controls_dirty = False
        if snapshot:
            for station_id, tombstone in self.tombstones.items():
                entries[build_entry_name(TOMBSTONE_KIND, station_id)] = tombstone.to_bytes()
            if self._rejected_activity:
                entries[_REJECTED_ACTIVITY_ENTRY] = self._rejected_activity.to_bytes()
        patches = [Patch(entry_name, None, data) for entry_name, data in entries.items()]
        for station_id in self.stations if snapshot else self._dirty_ids:
            patches += self.stations[station_id].take_patches(station_id, snapshot=snapshot)
        self._dirty_ids = set()
        return [*patches, *self.grid_shard.take_patches(snapshot=snapshot)]

    def _advance_clock(self, activity: Activity) -> None:
        previous_clock, self._clock = self._clock, activity.seen_at
        if self._clock // DAY > previous_clock // DAY:
            self._evict_idle_stations()

    def _evict_idle_stations(self) -> None:
        activities = {}
        for station_id, station in self.stations.items():
            if (activity := station.activity) is None:  # Stored by an earlier version.
                station.set_activity(activity := advance_activity(None, 0, self._clock))
                self._dirty_ids.add(station_id)
            activities[station_id] = activity
        # A replay with historical record timestamps also advances the clock, so the record times
        # of two stations must agree before a confirmed window is deleted.
        now = get_corroborated_max(np.array([value.record_time for value in activities.values()]))
        for station_id, activity in activities.items():
            idle_seconds = self._clock - activity.seen_at
            if self.stations[station_id].confirmed_window is None:
                if idle_seconds > UNCONFIRMED_IDLE_TIMEOUT_SECONDS:
                    self.evict_station(station_id)
            elif min(idle_seconds, now - activity.record_time) > IDLE_TIMEOUT_SECONDS:
                self.evict_station(station_id)
        if (excess_count := len(self.tombstones) - MAX_TOMBSTONE_COUNT) > 0:
            eviction_times = ((value.evicted_at, key) for key, value in self.tombstones.items())
            for _, station_id in heapq.nsmallest(excess_count, eviction_times):
                self._delete_tombstone(station_id)

    def evict_station(self, station_id: str) -> None:
        """Replace the station, if it is registered, with a tombstone."""
        if not (station := self.stations.pop(station_id, None)):
            return
        highest_origins = station.get_highest_origins()
        self._dirty_ids.discard(station_id)
        self._pending_entries |= {build_entry_name(kind, station_id): b"" for kind in STATION_KINDS}
        if any(highest_origins):
            self.tombstones[station_id] = value = Tombstone(self._clock, highest_origins)
            self._pending_entries[build_entry_name(TOMBSTONE_KIND, station_id)] = value.to_bytes()

    def _delete_tombstone(self, station_id: str) -> None:
        del self.tombstones[station_id]
        self._pending_entries[build_entry_name(TOMBSTONE_KIND, station_id)] = b""
