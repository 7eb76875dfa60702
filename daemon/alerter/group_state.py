"""The area alerter's state: each group's buffered forecasts, episodes and bulletins."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Final, Self

import orjson

from smogcast.daemon.alerter import commands
from smogcast.daemon.alerter.commands import CANCELLATIONS_ENTRY, GroupKey
from smogcast.daemon.alerter.episodes import EpisodeTracker, Sites
from smogcast.daemon.alerter.forecast_buffer import BufferedForecast, ForecastBuffer
from smogcast.domain.alerts import Alert, AlertArea, Intervention
from smogcast.domain.area_shapes import compute_centre, compute_polygon
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.forecast_decoding import FORECAST_DECODER
from smogcast.domain.serialization import check_format_version, wrap_decode_errors
from smogcast.domain.timestamps import DAY
from smogcast.streaming.records import Patch

FORMAT_VERSION: Final = 1
MAX_BULLETIN_DATES: Final = 4000
CANCELLATION_RETENTION_SECONDS: Final = 35 * DAY


@dataclass
class GroupState(EpisodeTracker):
    """An area, or a station with a rule that one PM2.5 forecast cannot decide.

    `origin` and `published_at` are those of the last evaluation. Episodes and bulletins are not
    stored, but restored from their topics.
    """

    is_area: bool = False
    buffer: ForecastBuffer = field(default_factory=ForecastBuffer)
    evaluated_origin: int = 0
    published_origin: int = 0
    """Alerts up to this origin were published before a crash, and must not be created again."""
    bulletin: Bulletin | None = None
    """The latest revision of the last bulletin."""
    bulletin_dates: dict[date, None] = field(default_factory=dict)

    @classmethod
    def from_bytes(cls, key: GroupKey, stored: bytes) -> Self:
        version, *fields = orjson.loads(stored)
        check_format_version(version, FORMAT_VERSION)
        origin, published_at, timezone, risk_origins, published_origin, released, first = fields
        group = cls(key.subject, origin, published_at, timezone, risk_origins)
        group.is_area, group.published_origin = key.scope == "area", published_origin
        group.buffer, group.evaluated_origin = ForecastBuffer(released, first), released
        return group

    def to_bytes(self) -> bytes:
        fields = self.origin, self.published_at, self.timezone, self.last_risk_origins
        origins = self.published_origin, self.buffer.released_origin, self.buffer.first_origin
        return orjson.dumps([FORMAT_VERSION, *fields, *origins])

    def restore_alert(self, alert: Alert) -> None:
        """Apply a result of `select_last_alerts`. Call in order of publication."""
        if (issued_at := int(alert.issued_at.timestamp())) >= self.published_at:
            self.published_origin = int(alert.origin.timestamp())
            if self.published_origin > self.origin:
                self.origin, self.published_at = self.published_origin, issued_at
                self.timezone = alert.timezone
        self.record_alert(alert)

    def accept_origin(self, origin: int, now: int, timezone: str) -> bool:
        """Record an evaluation, and return True unless its alerts were already published."""
        if origin <= self.evaluated_origin:  # The stations were reset after misdated readings.
            self.published_origin = 0
        self.evaluated_origin = origin
        if origin >= self.published_origin:
            self.origin, self.published_at, self.timezone = origin, now, timezone
        return origin > self.published_origin

    def record_bulletin(self, bulletin: Bulletin) -> None:
        self.bulletin, self.bulletin_dates[bulletin.date] = bulletin, None
        if len(self.bulletin_dates) > MAX_BULLETIN_DATES:
            del self.bulletin_dates[next(iter(self.bulletin_dates))]

    def _get_identity(self) -> str:
        # Station ids have no line feed, so no episode id equals one of the `Alerter`.
        return f"{'area' if self.is_area else 'station'}\n{self.subject}"

    def _describe_location(self, sites: Sites, last: Alert | None) -> dict[str, Any]:
        if not self.is_area:
            return super()._describe_location(sites, last)
        members = {key: site for key, site in sites.items() if site.area == self.subject}
        if last and not members:  # The area was removed: close the alert for its former shape.
            return {name: getattr(last, name) for name in ("name", "latitude", "longitude", "area")}
        latitude, longitude = compute_centre(members.values()) or (None, None)
        polygon = compute_polygon(members.values())
        area = AlertArea(name=self.subject, stations=sorted(members), polygon=polygon)
        return {"name": self.subject, "latitude": latitude, "longitude": longitude, "area": area}


class GroupPartitionState:
    """One partition's groups. A group has one state entry, and one for each buffered forecast."""

    def __init__(self, entries: Mapping[str, bytes]) -> None:
        self.groups: dict[GroupKey, GroupState] = {}
        self._modified_keys: set[GroupKey] = set()
        self._deleted_names: list[str] = []
        self._cancellations = commands.decode_cancellations([entries.get(CANCELLATIONS_ENTRY, b"")])
        self._are_cancellations_modified = False
        forecasts: list[tuple[GroupKey, BufferedForecast]] = []
        for name in entries.keys() - {CANCELLATIONS_ENTRY}:
            with wrap_decode_errors(f"the area alerter's entry {name!r}"):
                key_text, *forecast_key = name.split("\n")
                key = GroupKey.from_text(key_text)
                if forecast_key:
                    forecasts.append((key, _decode_forecast(entries[name])))
                else:
                    self.groups[key] = GroupState.from_bytes(key, entries[name])
        for key, entry in sorted(forecasts, key=lambda pair: pair[1].origin):
            self.get_group_for_update(key).buffer.restore(entry)

    def get_group_for_update(self, key: GroupKey) -> GroupState:
        """Return the group, creating it if necessary, and include it in the next patches."""
        self._modified_keys.add(key)
        if key not in self.groups:
            self.groups[key] = GroupState(key.subject, is_area=key.scope == "area")
        return self.groups[key]

    def remove_group(self, key: GroupKey) -> None:
        """The group's buffer must be empty."""
        changes = self.groups.pop(key).buffer.changes
        self._deleted_names += [str(key), *(_build_entry_name(key, *change) for change in changes)]
        self._modified_keys.discard(key)

    def add_cancellation(self, episode_id: str, cancellation: Intervention, now: int) -> None:
        cutoff = now - CANCELLATION_RETENTION_SECONDS
        recent = {
            key: old for key, old in self._cancellations.items() if old.time.timestamp() > cutoff
        }
        self._cancellations = {episode_id: cancellation} | recent
        self._are_cancellations_modified = True

    def take_patches(self, *, snapshot: bool) -> list[Patch]:
        values = dict.fromkeys(self._deleted_names, b"")
        if snapshot or self._are_cancellations_modified:
            values[CANCELLATIONS_ENTRY] = commands.encode_cancellations(self._cancellations)
        for key in self.groups if snapshot else self._modified_keys:
            group = self.groups[key]
            values[str(key)], changes = group.to_bytes(), group.buffer.changes
            if snapshot:
                changes = {entry.key: entry for entry in group.buffer}
            for change, entry in changes.items():
                values[_build_entry_name(key, *change)] = _encode_forecast(entry) if entry else b""
            group.buffer.changes = {}
        self._modified_keys, self._deleted_names = set(), []
        self._are_cancellations_modified = False
        return [Patch(name, None, data) for name, data in values.items()]


def _build_entry_name(key: GroupKey, station_id: str, pollutant: str, origin: int) -> str:
    return f"{key}\n{station_id}\n{pollutant}\n{origin}"


def _encode_forecast(entry: BufferedForecast) -> bytes:
    return b"%d %d %b" % (FORMAT_VERSION, entry.received_at, entry.payload)


def _decode_forecast(stored: bytes) -> BufferedForecast:
    version, received_at, payload = stored.split(b" ", 2)
    check_format_version(int(version), FORMAT_VERSION)
    forecast = FORECAST_DECODER.decode_message(payload)
    return BufferedForecast(forecast, int(forecast.origin.timestamp()), int(received_at), payload)
