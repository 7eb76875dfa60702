"""The stages that keep each station's latest forecast and the recent rejections for the API."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final, cast

import structlog

from smogcast.domain.errors import SmogcastError
from smogcast.domain.events import Forecast, Rejection
from smogcast.domain.forecast_decoding import FORECAST_DECODER
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, get_record_time
from smogcast.domain.variables import Pollutant
from smogcast.streaming.protocols import Bus, filter_correctly_partitioned
from smogcast.streaming.records import NO_RESTORE_CHECKS, Message, Patch, Record
from smogcast.streaming.state import forecast_summaries as formats
from smogcast.streaming.state.forecast_summaries import FORMAT_HEADER
from smogcast.streaming.topics import FORECASTS, REJECTED

log = structlog.get_logger()
MAX_REJECTION_COUNT: Final = 500
"""For each partition."""
MAX_MESSAGE_LENGTH: Final = 2000
MAX_AGE_SECONDS: Final = WINDOW_HOURS * HOUR
_POLLUTANT_PATTERN: Final = re.compile(rb'"pollutant": ?"(\w+)"')
"""Only an optimization: it identifies superseded forecasts without parsing them."""
type ForecastViews = Mapping[int, ForecastView]
type RejectionViews = Mapping[int, RejectionView]


def _parse_forecast(payload: bytes) -> tuple[Forecast, tuple[bytes, ...]] | None:
    """Return the forecast and its cells, or None if it is invalid."""
    with suppress(ValueError, IndexError, OverflowError, SmogcastError):
        forecast = FORECAST_DECODER.decode_message(payload)
        if forecast.quantiles.q50:
            return forecast, formats.encode_cells(forecast)
    return None


class ForecastView:
    """One partition's latest forecasts, and the columns that summarize them for each pollutant."""

    def __init__(self, entries: Mapping[str, bytes]) -> None:
        self._row_indices: dict[str, int] = {}
        self._columns: dict[str, list[bytes]] = {}
        self._payloads: dict[str, bytes] = {}
        self._published_at: dict[str, float] = {}
        """By entry name: the record timestamp or, after a restart, the forecast's `issued_at`."""
        self._dirty_rows: defaultdict[str, set[int]] = defaultdict(set)
        self._dirty_payload_names: set[str] = set()
        self._needs_rewrite = False
        # The columns are derived again, which also adds those that an earlier version lacked.
        for station_id in formats.decode_station_ids(entries.get(formats.STATIONS_ENTRY)):
            self._get_or_add_row(station_id)
        for name, payload in entries.items():
            if ":" in name and (parsed := _parse_forecast(payload)):
                self.put_forecast(*parsed, payload, None)
        self._dirty_payload_names.clear()

    def _get_or_add_row(self, station_id: str) -> int:
        if station_id not in self._row_indices:
            self._row_indices[station_id], self._needs_rewrite = len(self._row_indices), True
            for cells in self._columns.values():
                cells.append(bytes(len(cells[0])))
        return self._row_indices[station_id]

    def put_forecast(
        self, forecast: Forecast, cells: Sequence[bytes], payload: bytes, published_at: int | None
    ) -> None:
        name = formats.build_forecast_entry_name(forecast.station, forecast.pollutant)
        self._payloads[name] = payload
        self._published_at[name] = published_at or forecast.issued_at.timestamp()
        self._dirty_payload_names.add(name)
        self._put_cells(forecast.station, forecast.pollutant, cells)

    def _put_cells(self, station_id: str, pollutant: Pollutant, cells: Sequence[bytes]) -> None:
        row = self._get_or_add_row(station_id)
        for name, cell in zip(formats.COLUMN_ENTRIES[pollutant], cells, strict=True):
            if name not in self._columns:
                self._columns[name] = [bytes(len(cell))] * len(self._row_indices)
                self._needs_rewrite = True
            self._columns[name][row] = cell
            self._dirty_rows[name].add(row)

    def evict_expired(self, now: int) -> None:
        """Remove the forecasts published over `MAX_AGE_SECONDS` before `now`, and their rows."""
        # A timestamp in the future must not exempt a forecast from expiry.
        self._published_at = {
            name: min(published_at, now)
            for name, published_at in self._published_at.items()
            if published_at >= now - MAX_AGE_SECONDS
        }
        for name in self._payloads.keys() - self._published_at.keys():
            del self._payloads[name]
            self._dirty_payload_names.add(name)
            pollutant, _, station_id = name.partition(":")
            self._put_cells(station_id, cast(Pollutant, pollutant), formats.EMPTY_CELLS)
        retained_ids = {name.partition(":")[2] for name in self._payloads}
        if len(retained_ids) < len(self._row_indices):
            rows = {key: row for key, row in self._row_indices.items() if key in retained_ids}
            self._columns = {
                name: [cells[row] for row in rows.values()]
                for name, cells in self._columns.items()
                if rows
            }
            self._row_indices = {station_id: row for row, station_id in enumerate(rows)}
            self._needs_rewrite = True

    def take_patches(self, *, snapshot: bool) -> list[Patch]:
        names = self._payloads if snapshot else self._dirty_payload_names
        patches = [Patch(name, None, self._payloads.get(name, b"")) for name in names]
        if needs_rewrite := snapshot or self._needs_rewrite:
            station_ids = "\n".join([*self._row_indices, ""]).encode()
            patches.append(Patch(formats.STATIONS_ENTRY, None, FORMAT_HEADER + station_ids))
            absent_names = (
                name for name in formats.SUMMARY_ENTRIES[1:] if name not in self._columns
            )
            patches += [Patch(name, None, b"") for name in absent_names]
        for name, cells in self._columns.items():
            if needs_rewrite or len(self._dirty_rows[name]) > len(cells) // 32:
                patches.append(Patch(name, None, FORMAT_HEADER + b"".join(cells)))
            else:
                for row in self._dirty_rows[name]:
                    byte_offset = len(FORMAT_HEADER) + row * len(cells[row])
                    patches.append(Patch(name, byte_offset, cells[row]))
        self._dirty_rows.clear()
        self._dirty_payload_names, self._needs_rewrite = set(), False
        return patches


class LatestForecasts:
    name = formats.LATEST_STAGE
    topic = FORECASTS
    restore_policy = NO_RESTORE_CHECKS
    timer_interval_seconds = float(HOUR)

    def handle_timer(self, now: int, states: ForecastViews) -> list[Message]:
        """Evict retired stations. The next checkpoint of their partition deletes them in Redis."""
        for view in states.values():
            view.evict_expired(now)
        return []

    def restore_from_outputs(self, states: ForecastViews, bus: Bus) -> None:
        """Do nothing, because `handle_timer` publishes no messages."""

    def restore_state(self, entries: Mapping[str, bytes]) -> ForecastView:
        return ForecastView(entries)

    def process_batch(
        self, records: Sequence[Record], states: ForecastViews, bus: Bus, *, publish: bool
    ) -> list[Message]:
        stored_keys: set[tuple[bytes | None, bytes | None]] = set()
        for record in reversed(filter_correctly_partitioned(records, FORECASTS, bus)):
            match = _POLLUTANT_PATTERN.search(record.value)
            if (record.key, match and match[1]) in stored_keys:
                continue
            if (parsed := _parse_forecast(record.value)) is None:
                log.warning("invalid forecast", partition=record.partition, offset=record.offset)
                continue
            forecast, cells = parsed
            if (key := (forecast.station.encode(), forecast.pollutant.encode())) not in stored_keys:
                stored_keys.add(key)
                published_at = get_record_time(record.timestamp)
                states[record.partition].put_forecast(forecast, cells, record.value, published_at)
        return []


class RejectionView:
    """One partition's most recent rejections, by entry name. The noisiest station's go first."""

    def __init__(self, entries: Mapping[str, bytes]) -> None:
        self.entries, self._stored_names = dict(entries), set(entries)

    def take_patches(self, *, snapshot: bool) -> list[Patch]:
        newer_counts, ranks = Counter[str](), {}
        for name in sorted(self.entries, reverse=True):
            ranks[name] = newer_counts[station_id := formats.get_rejection_station(name)]
            newer_counts[station_id] += 1
        retained_names = sorted(ranks, key=ranks.__getitem__)[:MAX_REJECTION_COUNT]
        self.entries = {name: self.entries[name] for name in retained_names}
        changed_names = self.entries.keys() ^ (() if snapshot else self._stored_names)
        self._stored_names = set(self.entries)
        return [Patch(name, None, self.entries.get(name, b"")) for name in changed_names]


class RecentRejections:
    name = formats.REJECTS_STAGE
    topic = REJECTED
    restore_policy = NO_RESTORE_CHECKS

    def restore_state(self, entries: Mapping[str, bytes]) -> RejectionView:
        return RejectionView(entries)

    def process_batch(
        self, records: Sequence[Record], states: RejectionViews, bus: Bus, *, publish: bool
    ) -> list[Message]:
        for record in records:
            try:
                rejection = Rejection.model_validate_json(record.value)
            except ValueError:
                log.warning("invalid rejection", partition=record.partition, offset=record.offset)
                continue
            for field in ("message", "message_base64"):
                if len(text := getattr(rejection, field) or "") > MAX_MESSAGE_LENGTH:
                    setattr(rejection, field, text[:MAX_MESSAGE_LENGTH])
                    rejection.truncated = True
            name = formats.build_rejection_entry_name(record.timestamp, record.offset, record.key)
            states[record.partition].entries[name] = rejection.model_dump_json().encode()
        return []
