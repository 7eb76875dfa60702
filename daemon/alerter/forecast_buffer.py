"""Aligns the forecasts of several stations and pollutants by origin, whatever their arrival order.

Stations are on different partitions, so one may be many hours ahead of another. An origin is
therefore evaluated only when every active station has reached it, or after a timeout.
"""

from collections.abc import Collection, Iterator
from typing import Final, NamedTuple

from smogcast.domain.events import Forecast
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.domain.variables import Pollutant

MAX_FORECAST_AGE_SECONDS: Final = 6 * HOUR
"""A station's forecast is used, and its next one is awaited, for this long after its origin."""
MAX_PENDING_ORIGINS: Final = 14 * 24
"""Bounds the memory of a replay in which a station stops."""


class BufferedForecast(NamedTuple):
    forecast: Forecast
    origin: int
    received_at: int
    payload: bytes

    @property
    def key(self) -> tuple[str, Pollutant, int]:
        return self.forecast.station, self.forecast.pollutant, self.origin


class ForecastBuffer:
    """Times are Unix seconds. For each station and pollutant, the buffer has the forecasts after
    `released_origin`, and the last one up to it."""

    def __init__(self, released_origin: int = 0, first_origin: int = 0) -> None:
        self.released_origin, self.first_origin = released_origin, first_origin
        self._series: dict[str, dict[Pollutant, list[BufferedForecast]]] = {}
        self._pending: dict[int, int] = {}
        """The time at which the first forecast of each unreleased origin was received."""
        self.changes: dict[tuple[str, Pollutant, int], BufferedForecast | None] = {}
        """By station, pollutant and origin. None is a deletion. The owner clears it."""

    def __iter__(self) -> Iterator[BufferedForecast]:
        for by_pollutant in self._series.values():
            for series in by_pollutant.values():
                yield from series

    @property
    def is_empty(self) -> bool:
        return not self._series

    def is_awaiting(self, now: int) -> bool:
        """Return whether an origin up to `now` has been received but not released."""
        return min(self._pending, default=now + 1) <= now

    def restore(self, entry: BufferedForecast) -> None:
        """Append `entry`, whose origin must be the latest of its station and pollutant."""
        self._get_series(entry.forecast).append(entry)
        if entry.origin > self.released_origin:
            received_at = self._pending.get(entry.origin, entry.received_at)
            self._pending[entry.origin] = min(received_at, entry.received_at)

    def add(self, entry: BufferedForecast) -> None:
        """Ignores a duplicate. An earlier origin that was issued later resets the station, which
        may move `released_origin` backwards."""
        series = self._get_series(entry.forecast)
        is_reset = bool(series) and entry.origin <= series[-1].origin
        if is_reset:
            last = series[-1]
            if entry.origin == last.origin or entry.forecast.issued_at < last.forecast.issued_at:
                return
            self._remove([old for old in series if old.origin >= entry.origin])
        self.restore(entry)
        self.changes[entry.key] = entry
        self.first_origin = self.first_origin or entry.origin
        if is_reset:
            self._rewind_if_unsupported(entry.origin)
        self._trim_series(self._get_series(entry.forecast))

    def remove_received_before(self, cutoff: int) -> None:
        self._remove([entry for entry in self if entry.received_at < cutoff])

    def release_next_origin(
        self, members: Collection[str], served: Collection[Pollutant], now: int, timeout: float
    ) -> bool:
        """Advance `released_origin` to the next origin and return True, if that one is ready."""
        origin = min(self._pending, default=None)
        if origin is None or origin > now + HOUR:
            return False
        is_overdue = (
            now - self._pending[origin] >= timeout or len(self._pending) > MAX_PENDING_ORIGINS
        )
        if not (
            (is_overdue and self._is_plausible(origin))
            or all(self._is_complete(station, origin, served) for station in members)
        ):
            return False
        del self._pending[origin]
        self.released_origin = origin
        for by_pollutant in self._series.values():
            for series in by_pollutant.values():
                self._trim_series(series)
        return True

    def get_current(self, members: Collection[str]) -> list[BufferedForecast]:
        """Return the forecasts that are valid at `released_origin`, by station and pollutant."""
        return [
            series[0]
            for station in members
            for _, series in sorted(self._series.get(station, {}).items())
            if 0 <= self.released_origin - series[0].origin <= MAX_FORECAST_AGE_SECONDS
        ]

    def _get_series(self, forecast: Forecast) -> list[BufferedForecast]:
        return self._series.setdefault(forecast.station, {}).setdefault(forecast.pollutant, [])

    def _list_latest(self) -> Iterator[BufferedForecast]:
        """Yield each station's forecast with the latest origin."""
        for by_pollutant in self._series.values():
            yield max((series[-1] for series in by_pollutant.values()), key=lambda e: e.origin)

    def _is_complete(self, station: str, origin: int, served: Collection[Pollutant]) -> bool:
        """Return whether no further forecast of `station` for `origin` is expected."""
        by_pollutant = self._series.get(station, {})
        origins = [series[-1].origin for series in by_pollutant.values()]
        latest = max(origins, default=self.first_origin - 1)
        if latest != origin:
            return latest > origin or latest < self.released_origin - MAX_FORECAST_AGE_SECONDS
        # Until its second hour, it is unknown which pollutants a station measures.
        is_known = any(series[0].origin < origin for series in by_pollutant.values())
        return min(origins) == origin and (is_known or by_pollutant.keys() >= set(served))

    def _is_plausible(self, origin: int) -> bool:
        """Return False if one station jumped to `origin` while others continued before it."""
        if origin - self.released_origin <= DAY:
            return True
        latest = list(self._list_latest())
        is_contradicted = any(
            entry.origin < origin - DAY and entry.received_at >= self._pending[origin]
            for entry in latest
        )
        return not is_contradicted or sum(entry.origin >= origin for entry in latest) > 1

    def _rewind_if_unsupported(self, origin: int) -> None:
        """Restart at `origin`, unless the other stations confirm `released_origin`."""
        confirming_count = sum(e.origin >= self.released_origin for e in self._list_latest())
        if confirming_count < (2 if len(self._series) > 2 else 1):
            self.released_origin, self.first_origin = origin - 1, origin
            self._rebuild_pending()

    def _trim_series(self, series: list[BufferedForecast]) -> None:
        while len(series) > 1 and series[1].origin <= self.released_origin:
            self.changes[series.pop(0).key] = None

    def _remove(self, entries: Collection[BufferedForecast]) -> None:
        for entry in entries:
            station, series = entry.forecast.station, self._get_series(entry.forecast)
            series.remove(entry)
            self.changes[entry.key] = None
            if not series:
                del self._series[station][entry.forecast.pollutant]
            if not self._series[station]:
                del self._series[station]
        if entries:
            self._rebuild_pending()

    def _rebuild_pending(self) -> None:
        entries = sorted(self, key=lambda entry: -entry.received_at)
        self._pending = {
            e.origin: e.received_at for e in entries if e.origin > self.released_origin
        }
