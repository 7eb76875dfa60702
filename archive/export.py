"""Reads the archive as a sequence of flat tables, whose size does not depend on the period."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.archive.archive import Archive
from smogcast.archive.parquet_table import TIMESTAMP_TYPE, ArrowTable, to_unix_seconds
from smogcast.domain.arrays import IntArray
from smogcast.domain.events import DAILY_FIELDS
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import POLLUTANTS, VARIABLES, Pollutant

ExportKind = Literal["readings", "forecasts", "daily", "verification", "alerts", "bulletins"]
FORECAST_KINDS: Final = ("forecasts", "daily", "verification")
_FORECASTS_PER_TABLE: Final = 2000
_IDENTITY_COLUMNS: Final = ("station", "pollutant", "origin", "model")


@dataclass(frozen=True)
class Selection:
    """None selects everything. `first` and `last` are inclusive Unix seconds."""

    first: int | None = None
    last: int | None = None
    stations: Collection[str] | None = None
    """Or, for bulletins and area alerts, areas."""
    pollutants: Collection[Pollutant] | None = None
    leads: Collection[int] | None = None


def iterate_export(
    archive: Archive, kind: ExportKind, selection: Selection
) -> Iterator[ArrowTable]:
    """Yield tables with one schema, in the order of their UTC days. There is at least one."""
    period = selection.first, selection.last, selection.stations
    if kind not in FORECAST_KINDS:
        table = {
            "readings": archive.readings_table,
            "alerts": archive.alerts_table,
            "bulletins": archive.bulletins_table,
        }[kind]
        yield table.spec.schema.empty_table()
        for rows in table.scan_days(*period):
            yield drop_empty_readings(rows) if kind == "readings" else rows
        return
    columns = [*_IDENTITY_COLUMNS, *(["daily"] if kind == "daily" else ["inputs", *QUANTILE_NAMES])]
    for forecasts in _iterate_forecasts(archive, selection, columns):
        observations = _Observations(archive, forecasts) if kind == "verification" else None
        for offset in range(0, max(len(forecasts), 1), _FORECASTS_PER_TABLE):
            rows = forecasts.slice(offset, _FORECASTS_PER_TABLE)
            if kind == "daily":
                yield _flatten_days(rows)
            else:
                yield _flatten_leads(rows, selection.leads, observations)


def drop_empty_readings(rows: ArrowTable) -> ArrowTable:
    """Drop the hours whose values were all retracted or masked."""
    return rows.filter(np.any([rows[name].is_valid().to_numpy() for name in VARIABLES], axis=0))


def _iterate_forecasts(
    archive: Archive, selection: Selection, columns: list[str]
) -> Iterator[ArrowTable]:
    """Yield an empty table, and then each file's selected rows."""
    table = archive.forecasts_table
    yield table.spec.schema.empty_table().select(columns)
    for rows in table.scan(selection.first, selection.last, selection.stations, columns):
        if selection.pollutants is not None:
            rows = rows.filter(pc.field("pollutant").isin(list(selection.pollutants)))
        if len(rows):
            yield rows


def _number_list_items(lists: Any) -> tuple[IntArray, IntArray]:
    """Return, for each item of the flattened `lists`, its row and its index within that row."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    row_indices = np.arange(len(lengths)).repeat(lengths)
    return row_indices, np.arange(len(row_indices)) - (lengths.cumsum() - lengths)[row_indices]


def _flatten_leads(
    forecasts: ArrowTable, leads: Collection[int] | None, observations: _Observations | None
) -> ArrowTable:
    row_indices, item_indices = _number_list_items(forecasts["q50"])
    quantiles = pa.table({name: pc.list_flatten(forecasts[name]) for name in QUANTILE_NAMES})
    if leads is not None:
        mask = np.isin(item_indices + 1, list(leads))
        row_indices, item_indices = row_indices[mask], item_indices[mask]
        quantiles = quantiles.filter(mask)
    origins = to_unix_seconds(forecasts["origin"])[row_indices]
    times = origins + (item_indices + 1) * HOUR
    columns = {name: forecasts[name].take(row_indices) for name in _IDENTITY_COLUMNS}
    columns["lead"] = pa.array(item_indices + 1, pa.int16())
    columns["time"] = pa.array(times * 1000, TIMESTAMP_TYPE)
    columns |= {name: quantiles[name] for name in QUANTILE_NAMES}
    columns["health"] = pc.struct_field(forecasts["inputs"], ["health", "state"]).take(row_indices)
    if observations:
        series_indices = observations.get_series_indices(forecasts)[row_indices]
        columns["observed"] = observations.get_values(series_indices, times)
        columns["persistence"] = observations.get_values(series_indices, origins)
    return pa.table(columns)


def _flatten_days(forecasts: ArrowTable) -> ArrowTable:
    tables = []
    for statistic, field_name in DAILY_FIELDS.items():
        rows = forecasts.filter(pc.struct_field(forecasts["daily"], field_name).is_valid())
        dates = pc.struct_field(rows["daily"], "dates")
        row_indices, _ = _number_list_items(dates)
        columns = {name: rows[name].take(row_indices) for name in _IDENTITY_COLUMNS}
        columns["timezone"] = pc.struct_field(rows["daily"], "timezone").take(row_indices)
        columns["date"] = pc.list_flatten(dates).cast(pa.date32())
        columns["statistic"] = pa.repeat(statistic, len(row_indices))
        for name in QUANTILE_NAMES:
            columns[name] = pc.list_flatten(pc.struct_field(rows["daily"], [field_name, name]))
        tables.append(pa.table(columns))
    order = [(name, "ascending") for name in ("station", "origin", "pollutant", "date")]
    return pa.concat_tables(tables).sort_by(order)


class _Observations:
    """The readings that verify `forecasts`. A series is one station's values of one pollutant."""

    _TIME_BITS: Final = 34

    def __init__(self, archive: Archive, forecasts: ArrowTable) -> None:
        self._stations = pc.unique(forecasts["station"])
        keys, values = [np.array([np.iinfo(np.int64).max])], [np.array([np.nan])]
        if len(origins := to_unix_seconds(forecasts["origin"])):
            pollutants = pc.unique(forecasts["pollutant"]).to_pylist()
            horizon = pc.max(pc.list_value_length(forecasts["q50"])).as_py()
            period = int(origins.min()), int(origins.max()) + horizon * HOUR
            columns = ["station", "time", *pollutants]
            rows = archive.readings_table.read(*period, self._stations.to_pylist(), columns)
            for name in pollutants:
                series_indices = self._get_station_offsets(rows) + POLLUTANTS.index(name)
                keys.append(series_indices << self._TIME_BITS | to_unix_seconds(rows["time"]))
                values.append(rows[name].to_numpy())
        order = np.argsort(all_keys := np.concatenate(keys), kind="stable")
        self._keys, self._values = all_keys[order], np.concatenate(values)[order]

    def get_series_indices(self, forecasts: ArrowTable) -> IntArray:
        columns = pc.index_in(forecasts["pollutant"], pa.array(POLLUTANTS)).to_numpy()
        return np.asarray(self._get_station_offsets(forecasts) + columns)

    def get_values(self, series_indices: IntArray, times: IntArray) -> Any:
        """Return an Arrow array, with null where the series has no value at exactly that time."""
        keys = series_indices << self._TIME_BITS | times
        indices = self._keys.searchsorted(keys)
        values = np.where(self._keys[indices] == keys, self._values[indices], np.nan)
        return pa.array(values, from_pandas=True)

    def _get_station_offsets(self, rows: ArrowTable) -> IntArray:
        indices = pc.index_in(rows["station"], self._stations).to_numpy()
        return np.asarray(indices.astype(np.int64) * len(POLLUTANTS))
