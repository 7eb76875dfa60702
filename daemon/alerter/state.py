"""The alerter's state: each station's latest forecast and its open episodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Self

import orjson

from smogcast.daemon.alerter.episodes import EpisodeTracker
from smogcast.domain.alerts import Alert
from smogcast.domain.serialization import check_format_version, wrap_decode_errors
from smogcast.runtime.settings.alerts import STALE_RULE_NAME
from smogcast.streaming.records import Patch

FORMAT_VERSION: Final = 1


@dataclass(slots=True)
class StationAlertState(EpisodeTracker):
    is_origin_restored: bool = False
    """Whether `origin` was read from the alerts topic, and so may be ahead of the input."""

    @classmethod
    def from_bytes(cls, station_id: str, stored: bytes) -> Self:
        with wrap_decode_errors(f"the alerter's state for station {station_id!r}"):
            match orjson.loads(stored):
                case [version, int(origin), int(published_at), str(timezone), dict(risk_origins)]:
                    check_format_version(version, FORMAT_VERSION)
                    return cls(station_id, origin, published_at, timezone, risk_origins)
            raise ValueError(f"expected format_version={FORMAT_VERSION}, got {stored[:80]!r}")

    def to_bytes(self) -> bytes:
        """Serialize without the episodes, which are restored from the alerts topic."""
        fields = self.origin, self.published_at, self.timezone, self.last_risk_origins
        return orjson.dumps([FORMAT_VERSION, *fields])

    def accept_forecast(self, origin: int, published_at: int, timezone: str) -> bool:
        """Record a forecast and return True, unless it was already processed.

        An earlier origin that was published later is accepted: the station was reset after
        misdated readings.
        """
        min_published_at = self.published_at + self.is_origin_restored
        if origin == self.origin or (origin < self.origin and published_at < min_published_at):
            return False
        self.origin, self.published_at, self.timezone = origin, published_at, timezone
        self.is_origin_restored = False
        return True


class AlerterPartitionState:
    """The stations of one partition, with one state entry for each."""

    def __init__(self, entries: Mapping[str, bytes]) -> None:
        self.stations = {key: StationAlertState.from_bytes(key, entries[key]) for key in entries}
        self._modified_ids: set[str] = set()

    def get_station_for_update(self, station_id: str) -> StationAlertState:
        """Return the station, creating it if necessary, and include it in the next patches."""
        self._modified_ids.add(station_id)
        if station_id not in self.stations:
            self.stations[station_id] = StationAlertState(station_id)
        return self.stations[station_id]

    def remove_station(self, station_id: str) -> None:
        self._modified_ids.add(station_id)
        del self.stations[station_id]

    def restore_alert(self, alert: Alert) -> None:
        """Apply a result of `select_last_alerts`. Call in order of publication."""
        station = self.get_station_for_update(alert.station)
        origin, issued_at = int(alert.origin.timestamp()), int(alert.issued_at.timestamp())
        # A later origin that was issued earlier predates a reset of the station.
        is_newer = (issued_at, origin) > (station.published_at, station.origin)
        if is_newer and origin != station.origin:
            station.origin, station.published_at = origin, issued_at
            station.timezone, station.is_origin_restored = alert.timezone, True
        station.record_alert(alert)
        if (alert.rule, alert.status) == (STALE_RULE_NAME, "lapsed") and station.origin == origin:
            self.remove_station(alert.station)

    def take_patches(self, *, snapshot: bool) -> list[Patch]:
        names, self._modified_ids = list(self.stations if snapshot else self._modified_ids), set()
        return [
            Patch(name, None, self.stations[name].to_bytes() if name in self.stations else b"")
            for name in names
        ]
