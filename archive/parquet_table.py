"""One table of the archive: a directory of Parquet files, named by UTC day and part number."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import reduce
from operator import and_
from pathlib import Path
from typing import Any, Final, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smogcast.domain.arrays import IntArray
from smogcast.domain.errors import CorruptStateError
from smogcast.domain.timestamps import DAY
from smogcast.runtime.filesystem import write_atomically

ArrowTable = Any  # pyarrow has no type annotations.
TIMESTAMP_TYPE: Final = pa.timestamp("ms", "UTC")
_SPARSE_PREFIX: Final = "sparse"
_EPOCH_ORDINAL: Final = date(1970, 1, 1).toordinal()


def to_unix_seconds(times: Any) -> IntArray:
    """Convert an Arrow column of `TIMESTAMP_TYPE`."""
    seconds: IntArray = times.cast(pa.int64()).to_numpy() // 1000
    return seconds


def get_day_range(day: int) -> tuple[int, int]:
    """Return the first and last second of `day`, which counts from 1970-01-01."""
    return day * DAY, (day + 1) * DAY - 1


def _format_day(day: int) -> str:
    return date.fromordinal(min(max(day + _EPOCH_ORDINAL, 1), date.max.toordinal())).isoformat()


def conform_rows(rows: ArrowTable, schema: Any) -> ArrowTable:
    """Return `rows` in `schema`, with nulls for the columns and struct fields that they lack."""
    if rows.schema == schema:
        return rows
    columns = [
        rows[field.name].cast(field.type)
        if field.name in rows.column_names
        else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.table(columns, schema)


@contextmanager
def wrap_corruption_errors(path: Path) -> Iterator[None]:
    """Convert Arrow's errors while it decodes the open file `path` to CorruptStateError."""
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        raise CorruptStateError(f"{path} is corrupt. Restore or remove it. {error}") from None


def read_parquet_file(
    path: Path, schema: Any, columns: Sequence[str] | None = None, row_filter: Any = None
) -> ArrowTable:
    """Read a Parquet file as `schema`, which may have gained fields since the file was written."""
    names = list(columns or schema.names)
    # A single descriptor stays consistent if the file is replaced concurrently.
    with pa.OSFile(str(path)) as file, wrap_corruption_errors(path):
        if row_filter is not None:
            return pq.read_table(file, columns=names, schema=schema, filters=row_filter)
        # Several times faster to set up than `read_table`. Skips absent columns.
        rows = pq.ParquetFile(file).read(names, use_threads=False)
        return conform_rows(rows, pa.schema(map(schema.field, names)))


def write_parquet_file(path: Path, rows: ArrowTable, row_group_size: int | None = None) -> None:
    buffer = pa.BufferOutputStream()
    pq.write_table(rows, buffer, compression="zstd", row_group_size=row_group_size)
    write_atomically(path, buffer.getvalue())


@dataclass(frozen=True)
class TableSpec:
    name: str
    schema: Any
    key: tuple[str, ...]
    """The unique key: the station or area, the time that determines the day, and any others."""
    max_part_rows: int
    """A part with this many rows accepts no new keys, which bounds the cost of rewriting it."""
    is_correctable: bool
    """Whether later values replace earlier ones. Otherwise the first row of a key is kept."""

    @property
    def time_column(self) -> str:
        return self.key[1]

    def get_days(self, rows: ArrowTable) -> IntArray:
        return to_unix_seconds(rows[self.time_column]) // DAY


class _Period(NamedTuple):
    """Inclusive Unix seconds. An open end is infinite."""

    first: float
    last: float

    @classmethod
    def from_bounds(cls, first: int | None, last: int | None) -> _Period:
        return cls(-math.inf if first is None else first, math.inf if last is None else last)


class ParquetTable:
    def __init__(self, archive_directory: Path, spec: TableSpec) -> None:
        self.directory, self.spec = archive_directory / spec.name, spec

    def list_parts(
        self, first: int | None = None, last: int | None = None
    ) -> dict[int, list[Path]]:
        """Map each day, counted from 1970-01-01, to its files in order.

        `first` and `last`, in Unix seconds, restrict the result to the days that they span.
        """
        parts: dict[int, list[Path]] = {}
        names = os.listdir(self.directory) if self.directory.exists() else ()  # noqa: PTH208
        first_date = "" if first is None else _format_day(first // DAY)
        last_date = "~" if last is None else _format_day(last // DAY)
        for name in sorted(name for name in names if first_date <= name[:10] <= last_date):
            if name.endswith(".parquet"):
                with suppress(ValueError):  # A sparse part, or an unrelated file.
                    day = date.fromisoformat(name[:10]).toordinal() - _EPOCH_ORDINAL
                    parts.setdefault(day, []).append(self.directory / name)
        return parts

    def list_sparse_parts(self) -> list[Path]:
        """List the files that hold isolated rows of any day, in order."""
        return sorted(self.directory.glob(f"{_SPARSE_PREFIX}-*.parquet"))

    def list_days(self) -> list[int]:
        """List the days that have rows, in order."""
        days = set(self.list_parts())
        for path in self.list_sparse_parts():
            rows = read_parquet_file(path, self.spec.schema, [self.spec.time_column])
            days.update(self.spec.get_days(rows).tolist())
        return sorted(days)

    def get_part_path(self, day: int | None, part_number: int) -> Path:
        """Return the path of a part of `day`, or of a sparse part if `day` is None."""
        prefix = _SPARSE_PREFIX if day is None else _format_day(day)
        return self.directory / f"{prefix}-{part_number:04}.parquet"

    def write(self, path: Path, rows: ArrowTable) -> None:
        # Sorted by station, so that a query for one station reads few row groups.
        ordered = rows.sort_by([(column, "ascending") for column in self.spec.key])
        write_parquet_file(path, ordered, self.spec.max_part_rows // 20 + 1)

    def scan(
        self,
        first: int | None = None,
        last: int | None = None,
        stations: Collection[str] | None = None,
        columns: Sequence[str] | None = None,
    ) -> Iterator[ArrowTable]:
        """Yield each file's rows from `first` to `last`, inclusive, in Unix seconds."""
        period = _Period.from_bounds(first, last)
        yield from self._read_files(self.list_sparse_parts(), period, None, stations, columns)
        for day, paths in self.list_parts(first, last).items():
            yield from self._read_files(paths, period, day, stations, columns)

    def scan_days(
        self,
        first: int | None = None,
        last: int | None = None,
        stations: Collection[str] | None = None,
    ) -> Iterator[ArrowTable]:
        """Like `scan`, but yield whole UTC days in order, each sorted by time and station."""
        period = _Period.from_bounds(first, last)
        sparse_tables = self._read_files(self.list_sparse_parts(), period, None, stations, None)
        sparse_rows = pa.concat_tables([self.spec.schema.empty_table(), *sparse_tables])
        parts, sparse_days = self.list_parts(first, last), self.spec.get_days(sparse_rows)
        order = [(name, "ascending") for name in (self.spec.time_column, *self.spec.key)]
        for day in sorted({*parts, *sparse_days.tolist()}):
            tables = list(self._read_files(parts.get(day, []), period, day, stations, None))
            if day in sparse_days:
                tables.append(sparse_rows.filter(sparse_days == day))
            if tables:
                yield pa.concat_tables(tables).sort_by(order)

    def read(
        self,
        first: int | None = None,
        last: int | None = None,
        stations: Collection[str] | None = None,
        columns: Sequence[str] | None = None,
    ) -> ArrowTable:
        """Return the concatenated result of `scan`."""
        if tables := list(self.scan(first, last, stations, columns)):
            return pa.concat_tables(tables)
        return self.spec.schema.empty_table().select(columns or self.spec.schema.names)

    def _read_files(
        self,
        paths: Sequence[Path],
        period: _Period,
        day: int | None,
        stations: Collection[str] | None,
        columns: Sequence[str] | None,
    ) -> Iterator[ArrowTable]:
        """Yield the selected rows of `paths`, the parts of `day`, or sparse parts if it is None."""
        start, end = (-math.inf, math.inf) if day is None else get_day_range(day)
        filters, time = [], pc.field(self.spec.time_column)
        if stations is not None:
            filters.append(pc.field(self.spec.key[0]).isin(pa.array([*stations], "utf8")))
        if period.first > start:
            filters.append(time >= pa.scalar(period.first * 1000, TIMESTAMP_TYPE))
        if period.last < end:
            filters.append(time <= pa.scalar(period.last * 1000, TIMESTAMP_TYPE))
        row_filter = reduce(and_, filters) if filters else None
        for path in paths:
            with suppress(FileNotFoundError):  # Deleted by retention since the listing.
                yield self._read_file(path, columns, row_filter)

    def _read_file(self, path: Path, columns: Sequence[str] | None, row_filter: Any) -> ArrowTable:
        return read_parquet_file(path, self.spec.schema, columns, row_filter)
