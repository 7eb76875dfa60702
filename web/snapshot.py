"""The statuses and daily forecasts of all stations, as arrays that requests can share."""

from typing import Final, NamedTuple

import numpy as np

from smogcast.daemon.monitoring.station_status import STATION_STATUSES, StationStatusTable
from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.averaging import STATISTICS
from smogcast.domain.events import Forecast
from smogcast.domain.index_components import IndexEvaluator
from smogcast.domain.index_tables import DoubleArray
from smogcast.domain.quantiles import MEDIAN_INDEX, QUANTILE_NAMES
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import COLUMNS, POLLUTANTS, Pollutant
from smogcast.streaming.state.forecast_summaries import DAYS_DTYPE, SUMMARY_DAY_COUNT, encode_cells
from smogcast.streaming.state.reader import StateReader

_ALL_QUANTILES: Final = slice(None)
_MEDIAN: Final = slice(MEDIAN_INDEX, MEDIAN_INDEX + 1)


class Outlooks(NamedTuple):
    """The overall index, in arrays of shape (stations, 2) for today and tomorrow."""

    levels: IntArray
    """-1 if the day has no rating. The other fields are then meaningless."""
    values: DoubleArray
    sort_keys: DoubleArray
    pollutant_columns: IntArray
    concentrations: DoubleArray


class NetworkSnapshot(StationStatusTable):
    """Dates are ordinals of local dates, and 0 for a station without a current forecast."""

    def __init__(self, reader: StateReader, stale_hours: float) -> None:
        super().__init__(reader, stale_hours)
        self.is_current: BoolArray = self.pollutant_codes == STATION_STATUSES.index("current")
        """(pollutants of `columns`, stations)."""
        self.rows_by_id = {station_id: row for row, station_id in enumerate(self.station_ids)}
        self._outlooks: dict[tuple[str, Pollutant | None], Outlooks] = {}
        self._derive_missing_days(reader)
        origins, starts, ends, dates = np.zeros((4, len(self.station_ids)), np.int64)
        for table, is_current in zip(self.columns.values(), self.is_current, strict=True):
            rows = np.flatnonzero(is_current)
            rows = rows[table.days["origin"][rows] > origins[rows]]
            fields = {"origin": origins, "start": starts, "end": ends, "date": dates}
            for name, array in fields.items():
                array[rows] = table.days[name][rows]
        self.is_rated: BoolArray = origins > 0
        self.first_dates: IntArray = dates
        """The date of lead 1 of each station's newest current forecast."""
        # Stations pass midnight one by one, so the date follows the majority of the network.
        rated_origins = origins[self.is_rated] if self.is_rated.any() else np.zeros(1, np.int64)
        reference_time = int(np.quantile(rated_origins, 0.5, method="lower")) + HOUR // 2
        day_offsets = (reference_time - starts) // np.maximum(ends - starts, 1)
        self.todays: IntArray = np.where(self.is_rated, dates + day_offsets, 0)
        """The date that each station is ranked by as today."""
        self.checksum = int(origins.sum() // HOUR + self.pollutant_codes.sum())

    def _derive_missing_days(self, reader: StateReader) -> None:
        """Fill the rows that an earlier version did not store, from the forecasts."""
        for (pollutant, table), is_current in zip(
            self.columns.items(), self.is_current, strict=True
        ):
            is_missing = table.days["origin"] != table.summaries["origin"]
            if not (rows := np.flatnonzero(is_missing & is_current[: len(is_missing)]).tolist()):
                continue
            payloads = reader.read_forecasts([self.station_ids[row] for row in rows], pollutant)
            for row, payload in zip(rows, payloads, strict=True):
                if payload:
                    *_, cell = encode_cells(Forecast.model_validate_json(payload))
                    table.days[row] = np.frombuffer(cell, DAYS_DTYPE)[0]

    def list_pollutants(self) -> list[Pollutant]:
        """Return the pollutants that any station has a forecast of."""
        return [name for name, table in self.columns.items() if table.summaries["origin"].any()]

    def get_quantiles(
        self,
        rows: IntArray,
        first_dates: IntArray | int,
        pollutant: Pollutant | None,
        quantile_indices: slice = _ALL_QUANTILES,
    ) -> DoubleArray:
        """Return the current forecasts of two days from `first_dates`, like `stack_forecasts`.

        A `pollutant` other than None excludes all others.
        """
        shape = len(POLLUTANTS), len(STATISTICS), len(QUANTILE_NAMES[quantile_indices])
        stacked = np.full((len(rows), SUMMARY_DAY_COUNT, *shape), np.nan)
        dates = np.broadcast_to(first_dates, len(rows))[:, None] + np.arange(SUMMARY_DAY_COUNT)
        for (name, table), is_current in zip(self.columns.items(), self.is_current, strict=True):
            if pollutant in (None, name):
                positions = np.flatnonzero(is_current[rows])
                offsets = dates[positions] - table.days["date"][rows[positions], None]
                items, days = np.nonzero((offsets >= 0) & (offsets < SUMMARY_DAY_COUNT))
                stored = table.days["quantiles"][..., quantile_indices]
                values = stored[rows[positions[items]], offsets[items, days]]
                # Forecasts are published with two decimals, which float32 does not represent.
                stacked[positions[items], days, COLUMNS[name]] = values.astype(float).round(2)
        return stacked

    def get_outlooks(self, index: AirQualityIndex, pollutant: Pollutant | None) -> Outlooks:
        """Rate every station's medians, once for each pair of arguments."""
        if (key := (index.name, pollutant)) not in self._outlooks:
            evaluator, rows = IndexEvaluator(index, "day"), np.arange(len(self.station_ids))
            medians = self.get_quantiles(rows, self.todays, pollutant, _MEDIAN)[..., 0]
            components = evaluator.select_statistics(medians)
            scores = evaluator.compute_scores(components)
            dominant = scores.sort_keys.argmax(axis=0)
            levels, values, sort_keys, concentrations = (
                np.take_along_axis(array, dominant[None], 0)[0] for array in (*scores, components)
            )
            columns = np.array([COLUMNS[item.pollutant] for item in evaluator.candidates])[dominant]
            concentrations[levels < 0] = 0
            self._outlooks[key] = Outlooks(levels, values, sort_keys, columns, concentrations)
        return self._outlooks[key]
