"""Temporary files that let a replay of any size run in bounded memory."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from operator import itemgetter
from pathlib import Path
from typing import Final

import numpy as np
import pandas as pd
import pyarrow as pa

from smogcast.domain.arrays import IntArray
from smogcast.domain.timestamps import to_unix_seconds
from smogcast.domain.variables import POLLUTANTS, Pollutant
from smogcast.producers.replay.plan import ReplayPlan
from smogcast.producers.replay.sender import TimedEvent

MAX_OPEN_RUNS: Final = 32
EVENTS_PER_BATCH: Final = 128
"""Each open run holds one batch in memory. A history message has up to 30 kB."""
_EVENT_SCHEMA: Final = pa.schema({"time": pa.int64(), "station": pa.utf8(), "event": pa.binary()})
type TablePair = tuple[pd.DataFrame, pd.DataFrame]
"""The readings and the retractions of some stations."""


class TableSpool:
    """Stores `pairs` in `directory`, so that they can be read more than once."""

    def __init__(self, directory: Path, pairs: Iterable[TablePair]) -> None:
        self._paths: list[tuple[Path, Path]] = []
        self.reading_count = 0
        self.stations: list[str] = []
        """Those with readings."""
        for index, (readings, retractions) in enumerate(pairs):
            paths = directory / f"readings-{index}", directory / f"retractions-{index}"
            readings.to_feather(paths[0])
            retractions.to_feather(paths[1])
            self._paths.append(paths)
            self.reading_count += len(readings)
            self.stations += readings["station"].unique().tolist()

    def read_keys(self) -> Iterator[pd.DataFrame]:
        """Yield the `station` and `time` columns of each table of readings."""
        return (pd.read_feather(path, ["station", "time"]) for path, _ in self._paths)

    def take_pairs(self) -> Iterator[TablePair]:
        """Yield each pair for the last time, and delete its files."""
        for readings_path, retractions_path in self._paths:
            yield pd.read_feather(readings_path), pd.read_feather(retractions_path)
            readings_path.unlink()
            retractions_path.unlink()


class SpooledPlan:
    """An external merge sort of the events of several plans, which have different stations."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._run_paths: list[Path] = []
        self._run_count = self.event_count = self.reading_count = 0
        self._start_times: list[tuple[bool, int]] = []
        self.stations: list[str] = []
        self._times = dict.fromkeys(POLLUTANTS, np.zeros(0, np.int64))

    @property
    def has_live_readings(self) -> bool:
        return any(is_live for is_live, _ in self._start_times)

    @property
    def start_time(self) -> int:
        """Earlier readings are backfill."""
        live_times = [time for is_live, time in self._start_times if is_live]
        return min(live_times, default=max(time for _, time in self._start_times))

    def add_plan(self, plan: ReplayPlan) -> None:
        self.event_count += self._write_run(plan.iterate_events())
        self.reading_count += len(plan.readings)
        self.stations += plan.stations
        times = to_unix_seconds(plan.readings["time"])
        for name in POLLUTANTS:
            self._times[name] = np.union1d(self._times[name], times[plan.readings[name].notna()])
        self._start_times.append((plan.has_live_readings, plan.start_time))

    def get_times(self, pollutants: Sequence[Pollutant]) -> IntArray:
        """Return the sorted, distinct times at which a reading has one of `pollutants`."""
        return np.unique(np.concatenate([self._times[name] for name in pollutants]))

    def iterate_events(self) -> Iterator[TimedEvent]:
        while len(self._run_paths) > MAX_OPEN_RUNS:
            paths, self._run_paths = (
                self._run_paths[:MAX_OPEN_RUNS],
                self._run_paths[MAX_OPEN_RUNS:],
            )
            self._write_run(_merge_runs(paths))
            for path in paths:
                path.unlink()
        return _merge_runs(self._run_paths)

    def _write_run(self, events: Iterable[TimedEvent]) -> int:
        """Return the number of `events`, which are sorted by time."""
        self._run_count += 1
        self._run_paths.append(path := self._directory / f"events-{self._run_count}")
        options, event_count = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False), 0
        with pa.ipc.new_stream(str(path), _EVENT_SCHEMA, options=options) as writer:
            for batch in batched(events, EVENTS_PER_BATCH, strict=False):
                writer.write_batch(pa.record_batch([*zip(*batch, strict=True)], _EVENT_SCHEMA))
                event_count += len(batch)
        return event_count


def _merge_runs(paths: Iterable[Path]) -> Iterator[TimedEvent]:
    return iter(heapq.merge(*map(_read_run, paths), key=itemgetter(0)))


def _read_run(path: Path) -> Iterator[TimedEvent]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    with pa.OSFile(str(path)) as file, pa.ipc.open_stream(file, options=options) as reader:
        for batch in reader:
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
