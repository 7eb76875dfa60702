"""The stages that copy topics to the archive. A batch is on disk before its offsets commit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from urllib.parse import quote

import structlog

from smogcast.archive.archive import Archive
from smogcast.archive.forecasts import build_forecast_rows
from smogcast.archive.parquet_table import ArrowTable, ParquetTable
from smogcast.archive.published_messages import build_alert_rows, build_bulletin_rows
from smogcast.archive.write_ahead_log import build_station_event_row
from smogcast.daemon.archiver.pending_events import PendingEvents, RowBatch
from smogcast.domain.events import Reading, WeatherForecast
from smogcast.domain.history_events import ReadingHistory, is_history_message, parse_history_message
from smogcast.domain.rejections import InvalidMessageError
from smogcast.domain.station_events import StationEvent, parse_station_event
from smogcast.domain.timestamps import get_record_time
from smogcast.domain.validation import validate_message
from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Message, Patch, Record, RestorePolicy
from smogcast.streaming.topics import ALERTS, BULLETINS, FORECASTS, READINGS

log = structlog.get_logger()


class _NoState:
    def take_patches(self, *, snapshot: bool) -> list[Patch]:
        return []


class _Archiver(ABC):
    topic: str
    restore_policy = RestorePolicy(requires_every_record=True)

    def __init__(self, archive: Archive, settings: Settings) -> None:
        self._archive, self._namespace = archive, settings.namespace
        archive_id = archive.get_or_create_id()
        # Each archive has its own consumer group, so that it receives the entire topic.
        self.name = f"archiver-{self.topic}" + (f"-{archive_id}" if settings.kafka else "")

    def restore_state(self, entries: Mapping[str, bytes]) -> _NoState:
        return _NoState()

    def process_batch(
        self, records: Sequence[Record], states: Mapping[int, _NoState], bus: Bus, *, publish: bool
    ) -> list[Message]:
        """Append `records` to the write-ahead log. Raises TransientConnectionError on OSError."""
        by_partition = attrgetter("partition")
        for _, group in groupby(sorted(records if publish else (), key=by_partition), by_partition):
            try:
                for table, sources, rows in self._build_row_batches(list(group), bus):
                    write_ahead_log = self._archive.get_write_ahead_log(table)
                    write_ahead_log.append(self._get_log_id(bus), sources, rows)
            except OSError as error:
                raise TransientConnectionError(f"Cannot write to the archive: {error}") from error
        return []

    def _get_log_id(self, bus: Bus) -> str:
        # `smogcast recover` can resume a truncated topic, which keeps its id and reuses offsets.
        topic_id = quote(bus.get_log_id(self.topic), safe="")
        return f"{self._namespace}@{topic_id}@{self._archive.read_recovery_time_ms()}"

    @abstractmethod
    def _build_row_batches(self, records: list[Record], bus: Bus) -> Iterator[RowBatch]: ...


class ReadingsArchiver(_Archiver):
    topic = READINGS

    def __init__(self, archive: Archive, settings: Settings) -> None:
        super().__init__(archive, settings)
        self._allowed = settings.load_allowed_stations()

    def _build_row_batches(self, records: list[Record], bus: Bus) -> Iterator[RowBatch]:
        if allowed := self._allowed:
            allowed.refresh()
        pending, recovery_time_ms = PendingEvents(), self._archive.read_recovery_time_ms()
        for record in records:
            if (event := _parse_record(record)) is None:
                continue  # The forecaster publishes the rejection.
            is_mispartitioned = (
                bus.get_partition(event.station.encode(), READINGS) != record.partition
            )
            if is_mispartitioned and not isinstance(event, ReadingHistory):
                # The forecaster forwards a copy, unless the partitions changed in a later recovery.
                record_time = get_record_time(record.timestamp)
                if record_time is None or record_time * 1000 >= recovery_time_ms:
                    continue
            is_unlisted = allowed and event.station not in allowed.sites
            if is_unlisted and not isinstance(event, StationEvent):
                continue
            if isinstance(event, Reading):
                pending.readings.append((record, event))
            elif isinstance(event, ReadingHistory):
                pending.histories.append((record, event))
            elif isinstance(event, WeatherForecast):
                pending.weather.append((record, event))
            else:  # A station event takes effect between the readings before it and those after.
                yield from pending.build_row_batches(self._archive)
                yield self._archive.readings_table, [record], build_station_event_row(event)
                pending = PendingEvents()
        yield from pending.build_row_batches(self._archive)


def _parse_record(
    record: Record,
) -> Reading | WeatherForecast | ReadingHistory | StationEvent | None:
    """Return None if the record is invalid."""
    with suppress(InvalidMessageError):
        if is_history_message(record.value):
            return parse_history_message(record.value)
        return validate_message(record.value, record.timestamp)
    with suppress(InvalidMessageError):
        return parse_station_event(record.value)
    return None


class _MessageArchiver(_Archiver):
    """Copies a topic of output messages, with one row for each."""

    def __init__(
        self,
        archive: Archive,
        settings: Settings,
        table: ParquetTable,
        build_rows: Callable[[Sequence[bytes]], ArrowTable],
    ) -> None:
        super().__init__(archive, settings)
        self._table, self._build_rows = table, build_rows

    def _build_row_batches(self, records: list[Record], bus: Bus) -> Iterator[RowBatch]:
        try:
            rows = self._build_rows([record.value for record in records])
        except ValueError:  # Bisect the batch to isolate the invalid records.
            if middle := len(records) // 2:
                yield from self._build_row_batches(records[:middle], bus)
                yield from self._build_row_batches(records[middle:], bus)
            else:
                partition, offset, *_ = records[0]
                log.error("invalid message", topic=self.topic, partition=partition, offset=offset)
        else:
            yield self._table, records, rows


class ForecastsArchiver(_MessageArchiver):
    topic = FORECASTS

    def __init__(self, archive: Archive, settings: Settings) -> None:
        super().__init__(archive, settings, archive.forecasts_table, build_forecast_rows)


class AlertsArchiver(_MessageArchiver):
    topic = ALERTS

    def __init__(self, archive: Archive, settings: Settings) -> None:
        super().__init__(archive, settings, archive.alerts_table, build_alert_rows)


class BulletinsArchiver(_MessageArchiver):
    topic = BULLETINS

    def __init__(self, archive: Archive, settings: Settings) -> None:
        super().__init__(archive, settings, archive.bulletins_table, build_bulletin_rows)


def create_archivers(archive: Archive, settings: Settings) -> list[_Archiver]:
    """Return one stage for each archived topic, upstream topics first."""
    stage_types = ReadingsArchiver, ForecastsArchiver, AlertsArchiver, BulletinsArchiver
    return [stage_type(archive, settings) for stage_type in stage_types]
