"""The events of a replay that fits in memory, in event-time order. Times are Unix seconds."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from threading import Event
from typing import Final

import numpy as np
import pandas as pd

from smogcast.domain.arrays import BoolArray
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, to_unix_seconds
from smogcast.domain.weather import PAST_WEATHER_HOURS, WeatherArchive
from smogcast.producers.replay.history import encode_history, find_history_rows
from smogcast.producers.replay.period import select_start_time
from smogcast.producers.replay.sender import (
    NO_PAUSES,
    OffsetWaiter,
    PauseSchedule,
    TimedEvent,
    send_events,
)
from smogcast.producers.serialization import encode_reading, encode_readings, encode_weather_run
from smogcast.streaming.protocols import Bus

ENCODE_BATCH_ROWS: Final = 20_000


@dataclass(frozen=True)
class ReplayPlan:
    readings: pd.DataFrame
    """Sorted by time, including the backfill."""
    weather: WeatherArchive
    start_time: int
    """Earlier readings are sent as backfill."""
    processed_until: Mapping[str, int] = field(default_factory=dict)
    """By station, the last origin already forecast. Readings up to it are backfill too."""
    retractions: pd.DataFrame | None = None
    """The hours that the source flags as invalid: `station`, `time` and `retract`."""

    @classmethod
    def from_period(
        cls,
        readings: pd.DataFrame,
        weather: WeatherArchive,
        start: int | None,
        end: int | None,
        last_hours: int | None = None,
    ) -> ReplayPlan:
        """Plan forecasts from the result of `select_start_time`, up to `end`."""
        start = select_start_time(lambda: [readings], start, end, last_hours)
        return cls(select_period(readings, start - WINDOW_HOURS * HOUR, end), weather, start)

    @classmethod
    def from_backfill(cls, readings: pd.DataFrame, weather: WeatherArchive) -> ReplayPlan:
        """Plan to send all readings as backfill, which yields no forecasts."""
        return cls(readings, weather, int(to_unix_seconds(readings["time"]).max(initial=0)) + 1)

    @property
    def stations(self) -> list[str]:
        return list(self.readings["station"].unique())

    @property
    def has_live_readings(self) -> bool:
        return not self.get_backfill_mask().all()

    def skip_processed(self, processed_until: Mapping[str, int]) -> ReplayPlan:
        """Send the hours already processed as backfill; the daemon would reject them as late."""
        plan = replace(self, processed_until=processed_until)
        times = to_unix_seconds(self.readings["time"])
        live_times = times[~plan.get_backfill_mask()]
        return replace(plan, start_time=int(live_times[0] if len(live_times) else times[-1] + 1))

    def get_backfill_mask(self) -> BoolArray:
        times = to_unix_seconds(self.readings["time"])
        if not self.processed_until:
            return times < self.start_time
        codes, stations = pd.factorize(self.readings["station"])
        limits = np.array([self.processed_until.get(station, 0) for station in stations])
        return np.asarray((times < self.start_time) | (times <= limits[codes]))

    def send(
        self,
        bus: Bus,
        speed: float | None = None,
        stop: Event | None = None,
        on_progress: Callable[[int], None] = lambda sent_count: None,
        pauses: PauseSchedule = NO_PAUSES,
        wait_for_offsets: OffsetWaiter | None = None,
    ) -> None:
        """Call `send_events`, which describes the parameters."""
        events, stop = self.iterate_events(), stop or Event()
        send_events(
            events, self.start_time, bus, speed, stop, on_progress, pauses, wait_for_offsets
        )

    def iterate_events(self) -> Iterator[TimedEvent]:
        times, is_backfill = to_unix_seconds(self.readings["time"]), self.get_backfill_mask()
        is_history = find_history_rows(backfill := self.readings[is_backfill])
        # The merge is stable, so an hour's weather and retractions precede its readings.
        yield from heapq.merge(
            self._encode_weather(int(times[0]), int(times[-1])) if len(times) else (),
            self._encode_retractions(),
            encode_history(backfill[is_history]),
            _encode_table(backfill[~is_history], backfill=True),
            _encode_table(self.readings[~is_backfill], backfill=False),
            key=itemgetter(0),
        )

    def _encode_retractions(self) -> Iterator[TimedEvent]:
        if (table := self.retractions) is not None:
            times = to_unix_seconds(table["time"]).tolist()
            for time, station, names in zip(times, table["station"], table["retract"], strict=True):
                yield time, station, encode_reading(station, time, {"retract": [*names]}, True)

    def _encode_weather(self, first: int, last: int) -> Iterator[TimedEvent]:
        """Yield each station's last run before `first`, and all runs from then until `last`."""
        # The first forecast reads the past weather even of hours that have no readings.
        selected, first = [], min(first, self.start_time - PAST_WEATHER_HOURS * HOUR)
        for station in self.readings["station"].unique():
            runs = self.weather.runs.get(station, [])
            selected += [(run, station) for run in runs if run.issued_at < first][-1:]
            selected += [(run, station) for run in runs if first <= run.issued_at <= last]
        for run, station in sorted(selected, key=lambda pair: pair[0].issued_at):
            yield run.issued_at, station, encode_weather_run(station, run)


def _encode_table(table: pd.DataFrame, *, backfill: bool) -> Iterator[TimedEvent]:
    for offset in range(0, len(table), ENCODE_BATCH_ROWS):
        rows = table.iloc[offset : offset + ENCODE_BATCH_ROWS]
        times, stations = to_unix_seconds(rows["time"]).tolist(), rows["station"].tolist()
        yield from zip(times, stations, encode_readings(rows, backfill=backfill), strict=True)


def select_period(table: pd.DataFrame, first: int | None, last: int | None) -> pd.DataFrame:
    """Return the rows from Unix time `first` to `last`, inclusive. None means no limit."""
    times = to_unix_seconds(table["time"])
    return table[(times >= (first or 0)) & (last is None or times <= last)]
