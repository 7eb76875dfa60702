"""Buffers sub-hourly samples in Redis until their hour ends, so that a restart loses none."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from threading import Lock
from typing import Final, NamedTuple

import structlog

from smogcast.domain.stations import Site
from smogcast.domain.timestamps import DAY, HOUR, format_timestamp
from smogcast.producers.feeds import base
from smogcast.producers.feeds.averaging import Series, average_series
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.resampling import MIN_COVERAGE

log = structlog.get_logger()

GRACE_SECONDS: Final = 60
"""How long after its end an hour stays open for samples in transit."""
SAMPLE_TTL_SECONDS: Final = DAY
"""A sample that arrives later than this no longer corrects its hour."""


class Sample(NamedTuple):
    station: str
    time: int
    values: base.Values


class SampleBuffer:
    """`add_samples` and `close_hours` may run in different threads."""

    def __init__(self, name: str, context: FeedContext, sample_seconds: int | None = None) -> None:
        self._context, self._store, self._sample_seconds = context, context.store, sample_seconds
        self._index_name, self._lock = f"open:{name}", Lock()
        self._hour_offsets = base.ExpiringMap[str, int](context.clock)
        self._closing_hours: set[str] = set()
        """The hours that `close_hours` is reporting and that have had no new sample since."""

    def get_hour_offset(self, station: str) -> int:
        """Return the seconds past UTC hours at which the station's stored hours end."""
        if (offset := self._hour_offsets.get(station)) is None:
            newest_time = max(self._context.read_window_values(station), default=0)
            offset = self._hour_offsets[station] = newest_time % HOUR
        return offset

    def add_samples(self, samples: Iterable[Sample]) -> None:
        """Store `samples` and mark their hours as open. Idempotent."""
        hours: dict[str, dict[str, float]] = defaultdict(dict)
        for station, time, values in samples:
            end = time + (self.get_hour_offset(station) - time) % HOUR
            hours[f"{end}:{station}"] |= {f"{time}:{name}": values[name] for name in values}
        with self._lock:
            self._closing_hours -= hours.keys()
            self._store.update_fields(self._index_name, dict.fromkeys(hours, True))
            for hour, fields in hours.items():
                self._store.update_fields(f"samples:{hour}", fields, ttl_seconds=SAMPLE_TTL_SECONDS)

    def close_hours(self, now: float, sites: Mapping[str, Site] = {}) -> Iterator[base.UpdateBatch]:
        """Yield the means of the open hours that have ended, then mark them as closed."""
        ends_by_station: dict[str, list[int]] = defaultdict(list)
        with self._lock:
            self._closing_hours = set()
            for hour in self._store.get_fields(self._index_name):
                end, station = hour.split(":", 1)
                if int(end) + GRACE_SECONDS <= now:
                    ends_by_station[station].append(int(end))
                    self._closing_hours.add(hour)
                elif int(end) > now + SAMPLE_TTL_SECONDS:  # Its samples expire before it ends.
                    self._closing_hours.add(hour)
        if ends_by_station:
            means = {s: self._average_hours(s, ends) for s, ends in ends_by_station.items()}
            yield {s: base.StationUpdate(hours, sites.get(s, Site())) for s, hours in means.items()}
        with self._lock:
            self._store.update_fields(self._index_name, {}, deleted_fields=self._closing_hours)

    def _average_hours(self, station: str, ends: list[int]) -> base.HourlyValues:
        series: Series = defaultdict(dict)
        # The two preceding hours improve the estimate of the sampling interval.
        for end in {end - age * HOUR for end in ends for age in range(3)}:
            for field, value in self._store.get_fields(f"samples:{end}:{station}").items():
                time, name = field.split(":")
                series[name][int(time)] = value
        hours = average_series(series, ends[0] % HOUR, self._sample_seconds)
        if "pm25" in series and "pm25" not in hours.get(last := max(ends), {}):
            reason = f"its PM2.5 samples cover less than {MIN_COVERAGE:.0%} of it"
            log.warning("skipped hour", station=station, end=format_timestamp(last), reason=reason)
        return {end: hours[end] for end in ends if end in hours}
