"""A station's state and its Redis entries, which docs/reference/storage-formats.md specifies."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple, Self

from smogcast.daemon.forecaster.activity import Activity
from smogcast.daemon.forecaster.deferred_origins import DeferredOrigins
from smogcast.daemon.forecaster.past_weather import PastWeather
from smogcast.daemon.forecaster.rewind import OriginLog
from smogcast.daemon.forecaster.timestamp_jump import PendingReading, UnconfirmedJump
from smogcast.domain.retraction import Retraction
from smogcast.domain.serialization import check_format_version, wrap_decode_errors
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.station_events import StationControl
from smogcast.domain.variables import POLLUTANTS
from smogcast.domain.weather import WeatherRun, decode_weather_runs, encode_weather_runs
from smogcast.streaming.records import Patch
from smogcast.streaming.state import keys

STATION_KINDS: Final = (
    keys.WINDOW_KIND, keys.WEATHER_KIND, keys.PENDING_READING_KIND, keys.TIMESTAMP_JUMP_KIND,
    keys.PREVIOUS_WINDOW_KIND, keys.STANDBY_KIND, keys.ORIGINS_KIND, keys.ACTIVITY_KIND,
    keys.RETRACTION_KIND, keys.PAST_WEATHER_KIND, keys.DEFERRED_KIND,
)  # fmt: skip
NO_ORIGINS: Final = (0,) * len(POLLUTANTS)
_STANDBY_FORMAT_VERSION: Final = 1
_STANDBY_HEADER: Final = struct.Struct("<Bq")


def describe_entry(entry_name: str, data: bytes) -> str:
    return f"the forecaster's state {entry_name!r} ({len(data)} bytes) in Redis"


class StandbyWindow(NamedTuple):
    """The window that a jump or rewind replaced, retained in case the station returns to it."""

    window: SlidingWindow
    expires_at: int
    """It is deleted when the active window passes this time."""

    def to_bytes(self) -> bytes:
        header = _STANDBY_HEADER.pack(_STANDBY_FORMAT_VERSION, self.expires_at)
        return header + self.window.to_bytes()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        check_format_version(stored[0], _STANDBY_FORMAT_VERSION)
        window = SlidingWindow.from_bytes(stored[_STANDBY_HEADER.size :])
        return cls(window, _STANDBY_HEADER.unpack_from(stored)[1])


class StationState:
    __slots__ = (
        "_combined_run", "_dirty_kinds", "_jump", "_standby", "activity", "control", "deferred",
        "id", "origin_log", "past_weather", "pending_reading", "retraction", "weather_runs",
        "window",
    )  # fmt: skip

    def __init__(self, entries: Mapping[str, bytes], station_id: str = "") -> None:
        """Decode `entries`, indexed by kind. Raises CorruptStateError, which names `station_id`."""

        def decode[T](kind: str, decoder: Callable[[bytes], T]) -> T | None:
            if (data := entries.get(kind)) is None:
                return None
            with wrap_decode_errors(describe_entry(keys.build_entry_name(kind, station_id), data)):
                return decoder(data)

        self.id = station_id
        self.control: StationControl | None = None
        """Set by the partition, which stores it."""
        self.deferred = decode(keys.DEFERRED_KIND, DeferredOrigins.from_bytes) or DeferredOrigins()
        self.window = decode(keys.WINDOW_KIND, SlidingWindow.from_bytes)
        self.weather_runs = decode(keys.WEATHER_KIND, decode_weather_runs) or []
        self.past_weather = decode(keys.PAST_WEATHER_KIND, PastWeather.from_bytes) or PastWeather()
        self._combined_run: WeatherRun | None = None
        """The last result of `past_weather.combine_runs`, cached until a run arrives."""
        self.pending_reading = decode(keys.PENDING_READING_KIND, PendingReading.from_bytes)
        self.origin_log = decode(keys.ORIGINS_KIND, OriginLog.from_bytes) or OriginLog()
        self.activity = decode(keys.ACTIVITY_KIND, Activity.from_bytes)
        self.retraction = decode(keys.RETRACTION_KIND, Retraction.from_bytes)
        previous_window = decode(keys.PREVIOUS_WINDOW_KIND, SlidingWindow.from_bytes)
        self._jump = decode(
            keys.TIMESTAMP_JUMP_KIND, lambda data: UnconfirmedJump.from_bytes(data, previous_window)
        )
        self._standby = decode(keys.STANDBY_KIND, StandbyWindow.from_bytes)
        self._dirty_kinds: set[str] = set()

    @property
    def confirmed_window(self) -> SlidingWindow | None:
        """The window from before any unconfirmed jump. None before the first forecast."""
        return self._jump.previous_window if self._jump else self.window

    def set_activity(self, activity: Activity) -> None:
        self.activity = activity
        self._dirty_kinds.add(keys.ACTIVITY_KIND)

    def get_highest_origins(self) -> list[int]:
        """Return, by pollutant, the latest origin that may have a published forecast."""
        origins = window.origins if (window := self.confirmed_window) else NO_ORIGINS
        return list(map(max, origins, self.origin_log.ceilings, strict=True))

    def raise_origin_ceilings(self, origins: Sequence[int]) -> None:
        self.origin_log.raise_ceilings(origins)
        self._dirty_kinds.add(keys.ORIGINS_KIND)

    def clear_readings(self) -> None:
        """Delete every window and pending reading. No published origin can be forecast again."""
        self.raise_origin_ceilings(self.get_highest_origins())
        self.origin_log.discard_gaps_after(NO_ORIGINS)
        self.window = self.pending_reading = self.retraction = self._jump = self._standby = None
        self.deferred.clear()
        self._dirty_kinds.update(STATION_KINDS)

    def take_patches(self, station_id: str, *, snapshot: bool) -> Iterator[Patch]:
        if self.window:
            self._dirty_kinds.discard(keys.WINDOW_KIND)
            entry_name = keys.build_entry_name(keys.WINDOW_KIND, station_id)
            for byte_offset, data in self.window.pop_changes(force_snapshot=snapshot):
                yield Patch(entry_name, byte_offset, data)
        if snapshot or self._dirty_kinds:
            dirty_kinds, self._dirty_kinds = self._dirty_kinds, set()
            values = {
                keys.PAST_WEATHER_KIND: self.past_weather,
                keys.PENDING_READING_KIND: self.pending_reading,
                keys.TIMESTAMP_JUMP_KIND: self._jump,
                keys.PREVIOUS_WINDOW_KIND: self._jump and self._jump.previous_window,
                keys.STANDBY_KIND: self._standby,
                keys.ORIGINS_KIND: self.origin_log,
                keys.ACTIVITY_KIND: self.activity,
                keys.RETRACTION_KIND: self.retraction,
                keys.DEFERRED_KIND: self.deferred,
            }
            for kind in (keys.WEATHER_KIND, *values) if snapshot else dirty_kinds:
                if kind == keys.WEATHER_KIND:
                    data = encode_weather_runs(self.weather_runs)
                else:
                    data = value.to_bytes() if (value := values.get(kind)) else b""
                if data or kind in dirty_kinds:
                    yield Patch(keys.build_entry_name(kind, station_id), None, data)
