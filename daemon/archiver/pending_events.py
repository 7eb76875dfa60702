"""Converts consecutive events of one partition of the readings topic to rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from smogcast.archive import observations
from smogcast.archive.archive import Archive
from smogcast.archive.parquet_table import ArrowTable, ParquetTable
from smogcast.domain.events import Reading, WeatherForecast
from smogcast.domain.history_events import ReadingHistory
from smogcast.domain.timestamps import get_record_time
from smogcast.domain.validation import MAX_AHEAD_SECONDS
from smogcast.streaming.records import Record

type RowBatch = tuple[ParquetTable, Sequence[Record], ArrowTable]
"""A destination table, the source record of each row, and the rows."""


@dataclass
class PendingEvents:
    readings: list[tuple[Record, Reading]] = field(default_factory=list)
    histories: list[tuple[Record, ReadingHistory]] = field(default_factory=list)
    weather: list[tuple[Record, WeatherForecast]] = field(default_factory=list)

    def build_row_batches(self, archive: Archive) -> Iterator[RowBatch]:
        """Yield at most one batch for each table, with its rows in log order."""
        if self.readings or self.histories:
            sources, rows = self._build_reading_rows()
            if sources:
                yield archive.readings_table, sources, rows
        if self.weather:
            rows, row_counts = observations.build_weather_rows([event for _, event in self.weather])
            pairs = zip(self.weather, row_counts, strict=True)
            sources = [record for (record, _), row_count in pairs for _ in range(row_count)]
            yield archive.weather_table, sources, rows

    def _build_reading_rows(self) -> tuple[list[Record], ArrowTable]:
        sources = [record for record, _ in self.readings]
        rows = observations.build_reading_rows([event for _, event in self.readings])
        if not self.histories:
            return sources, rows
        records, histories = zip(*self.histories, strict=True)
        record_times = (get_record_time(record.timestamp) or math.inf for record in records)
        last_times = [record_time + MAX_AHEAD_SECONDS for record_time in record_times]
        history_rows, event_indices = observations.build_history_rows(histories, last_times)
        sources += map(records.__getitem__, event_indices.tolist())
        if not self.readings:
            return sources, history_rows
        order = np.argsort([record.offset for record in sources], kind="stable")
        rows = pa.concat_tables([rows, history_rows]).take(order)
        return [sources[index] for index in order.tolist()], rows
