"""Weather forecasts as arrays. A run is one forecast for one station, with its issue time."""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Final, Self

import numpy as np

from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array
from smogcast.domain.errors import InputFileError
from smogcast.domain.events import WeatherForecast
from smogcast.domain.quality_control import mask_out_of_range
from smogcast.domain.serialization import MatrixCodec, check_format_version, join_parts, split_parts
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import V1_WEATHER_VARIABLES, WEATHER_VARIABLES
from smogcast.domain.weather_index import PastWeatherIndex

PAST_WEATHER_HOURS: Final = 168
"""How much of the provider's earlier forecasts a model reads, to cancel their steady bias."""
_CODEC: Final = MatrixCodec(WEATHER_VARIABLES, V1_WEATHER_VARIABLES)
_RUN_HEADER: Final = struct.Struct("<Bqq?")
_LIST_FORMAT_VERSION: Final = 2
"""Version 2 of a station's stored weather is a list of runs. Version 1 is a single run."""
_ROW_BYTES: Final = create_nan_array(len(WEATHER_VARIABLES)).nbytes
get_issued_at: Final = attrgetter("issued_at")


@dataclass(frozen=True, slots=True)
class WeatherRun:
    issued_at: int
    start: int
    """The end of the first hour in `values`, in Unix seconds."""
    values: FloatArray
    """Shape (hours, weather variables); NaN where the run has no value."""
    simulated: bool = False

    @classmethod
    def from_values(
        cls, issued_at: int, times: IntArray, values: FloatArray, simulated: bool
    ) -> Self:
        """Build a run from one row for each of `times`, in any order. Masks out-of-range values."""
        start, values = int(times.min()), values.astype(np.float64)
        mask_out_of_range(values, WEATHER_VARIABLES)
        hours = (times - start) // HOUR
        hourly_values = create_nan_array(int(hours.max()) + 1, len(WEATHER_VARIABLES))
        hourly_values[hours] = values
        return cls(issued_at, start, hourly_values, simulated)

    @classmethod
    def from_event(cls, event: WeatherForecast) -> Self:
        times = np.array(event.unix_times, np.int64)
        nulls = [None] * len(times)
        columns = np.array([getattr(event, name) or nulls for name in WEATHER_VARIABLES], float)
        return cls.from_values(int(event.issued_at.timestamp()), times, columns.T, event.simulated)


NO_WEATHER_RUN: Final = WeatherRun(0, 0, create_nan_array(0, len(WEATHER_VARIABLES)))


def select_weather_run(runs: Sequence[WeatherRun], origin: int) -> WeatherRun:
    """Return the newest of the sorted `runs` issued at or before `origin`, or NO_WEATHER_RUN."""
    count = bisect_right(runs, origin, key=get_issued_at)
    return runs[count - 1] if count else NO_WEATHER_RUN


def build_weather_inputs(runs: Sequence[WeatherRun], origins: IntArray, horizon: int) -> FloatArray:
    """Return each run's values after its origin, of shape (runs, horizon, weather variables).

    Hours outside the run are NaN.
    """
    inputs = create_nan_array(len(runs), horizon, len(WEATHER_VARIABLES))
    starts = np.array([run.start for run in runs], np.int64)
    offsets = (origins + HOUR + HOUR // 2 - starts) // HOUR * _ROW_BYTES
    # Unlike assigning to an array, copying bytes does not release the GIL for each run.
    output, size = inputs.ravel().view(np.uint8).data, horizon * _ROW_BYTES
    for index, (run, offset) in enumerate(zip(runs, offsets.tolist(), strict=True)):
        start, content = index * size, run.values.tobytes()
        if offset >= 0:
            content = content[offset : offset + size]
        elif -offset < size:
            start, content = start - offset, content[: offset + size]
        else:
            continue
        output[start : start + len(content)] = content
    return inputs


def encode_weather_runs(runs: Sequence[WeatherRun]) -> bytes:
    """Serialize a station's runs. The result is empty if `runs` is."""
    parts = [
        _RUN_HEADER.pack(_CODEC.format_version, run.issued_at, run.start, run.simulated)
        + _CODEC.encode(run.values)
        for run in runs
    ]
    return bytes([_LIST_FORMAT_VERSION]) + join_parts(parts) if parts else b""


def decode_weather_runs(stored: bytes) -> list[WeatherRun]:
    """Invert `encode_weather_runs`, mapping columns by name. Call inside `wrap_decode_errors`."""
    check_format_version(stored[0], 1, _LIST_FORMAT_VERSION)
    runs = []
    for payload in split_parts(stored[1:]) if stored[0] == _LIST_FORMAT_VERSION else [stored]:
        version, issued_at, start, simulated = _RUN_HEADER.unpack_from(payload)
        values = _CODEC.decode(version, payload[_RUN_HEADER.size :])
        runs.append(WeatherRun(issued_at, start, values, simulated))
    return runs


class WeatherArchive:
    """Each station's past runs, sorted by issue time."""

    def __init__(self, runs: dict[str, list[WeatherRun]] | None = None) -> None:
        self.runs = {
            station: sorted(station_runs, key=get_issued_at)
            for station, station_runs in (runs or {}).items()
        }

    def validate_coverage(self, stations: Iterable[str], source: str) -> None:
        """Raise InputFileError, naming `source`, unless one of `stations` has a run."""
        if self.runs.keys().isdisjoint(stations):
            raise InputFileError(f"{source} has no forecast for any station in the readings.")

    def select_runs(self, stations: Sequence[str], origins: IntArray) -> list[WeatherRun]:
        """Apply `select_weather_run` to each pair of a station and an origin."""
        pairs = zip(stations, map(int, origins), strict=True)
        return [select_weather_run(self.runs.get(station, ()), origin) for station, origin in pairs]

    def build_inputs(
        self, stations: Sequence[str], origins: IntArray, horizon: int
    ) -> tuple[FloatArray, FloatArray]:
        """Return `InputBatch.past_weather` and `InputBatch.weather`, as new arrays."""
        runs = self.select_runs(stations, origins)
        past_weather = self.get_past_weather(stations, origins, runs)
        return past_weather, build_weather_inputs(runs, origins, horizon)

    def get_past_weather(
        self, stations: Sequence[str], origins: IntArray, runs: Sequence[WeatherRun]
    ) -> FloatArray:
        """Return `InputBatch.past_weather`. `runs` is the result of `select_runs`.

        Each past hour is from the newest run that covers it and was issued at or before the
        origin. The first call indexes `self.runs`, which must not change afterwards.
        """
        return self._past_index.get_values(stations, origins, runs)

    @cached_property
    def _past_index(self) -> PastWeatherIndex:
        return PastWeatherIndex(self.runs, PAST_WEATHER_HOURS)
