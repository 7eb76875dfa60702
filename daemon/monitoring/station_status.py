"""The status of every station, computed from the forecast summaries in Redis."""

import time
from math import ceil
from typing import Final, Literal, get_args

import numpy as np

from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.event_time import compute_event_time
from smogcast.domain.sensor_health import HEALTH_BY_CODE
from smogcast.domain.timestamps import HOUR
from smogcast.streaming.state.reader import StateReader

StationStatus = Literal[
    "current", "stale", "waiting", "unconfirmed", "faulty", "retracted", "misdated", "maintenance"
]
STATION_STATUSES: Final[tuple[StationStatus, ...]] = get_args(StationStatus)
MAX_LEAD_SECONDS: Final = 2 * HOUR
"""An origin that is further ahead of both the event time and the host clock is misdated."""
_HEALTH_STATES: Final = np.array([health.state for health in HEALTH_BY_CODE])


class StationStatusTable:
    """A snapshot with one row per station. The rows that have `columns` come first.

    A station's status is that of the first pollutant that it has a forecast of, usually PM2.5.
    """

    def __init__(self, reader: StateReader, stale_hours: float) -> None:
        forecast_ids, self.columns = reader.read_summaries()
        self.controls = controls = reader.read_controls()
        if obsolete_ids := {key for key, control in controls.items() if control.status != "active"}:
            rows = [row for row, key in enumerate(forecast_ids) if key not in obsolete_ids]
            forecast_ids = [forecast_ids[row] for row in rows]
            self.columns = {name: table.select_rows(rows) for name, table in self.columns.items()}
        known_stations = reader.list_known_stations()
        self.station_ids = forecast_ids + list(known_stations.active.difference(forecast_ids))
        # These arrays have shape (pollutants of `columns`, stations with a forecast).
        origins = np.array([table.summaries["origin"] for table in self.columns.values()])
        issue_times = np.array([table.summaries["issued_at"] for table in self.columns.values()])
        states = _HEALTH_STATES[np.array([table.fault_causes for table in self.columns.values()])]
        now = time.time()
        self.event_time = compute_event_time(origins.max(0), issue_times.max(0), now) or 0
        # The event time also works in a replay. The host clock detects that all stations stopped.
        is_stale = origins < min(self.event_time, now) - stale_hours * HOUR
        is_stale |= issue_times < now - stale_hours * HOUR
        is_retracted = np.zeros(origins.shape, bool)
        if retractions := reader.read_retractions(list(known_stations.retracted)):
            for row, station_id in enumerate(forecast_ids):
                if retraction := retractions.get(station_id):  # It applies to PM2.5, the first.
                    is_retracted[0, row] = retraction.contains_origin(origins[0, row])
        times = self.event_time, ceil(now)
        masked_ids = {
            key for key, control in controls.items() if any(map(control.find_maintenance, times))
        }
        conditions: dict[StationStatus, BoolArray] = {  # In order of precedence.
            "waiting": origins == 0,
            "maintenance": np.fromiter(map(masked_ids.__contains__, forecast_ids), bool),
            "misdated": origins > max(self.event_time, now) + MAX_LEAD_SECONDS,
            "stale": is_stale,
            "faulty": states == "faulty",
            "retracted": is_retracted,
            "unconfirmed": states == "unconfirmed",
        }
        get_code = STATION_STATUSES.index
        self.pollutant_codes: IntArray = np.full(
            (len(self.columns), len(self.station_ids)), get_code("waiting")
        )
        """Indices into STATION_STATUSES, of shape (pollutants of `columns`, stations)."""
        self.pollutant_codes[:, : len(forecast_ids)] = np.select(
            [*conditions.values()], [*map(get_code, conditions)], get_code("current")
        )
        first_pollutants = (self.pollutant_codes != get_code("waiting")).argmax(0, keepdims=True)
        self._codes = np.take_along_axis(self.pollutant_codes, first_pollutants, 0)[0]

    def get_status(self, row: int) -> StationStatus:
        return STATION_STATUSES[int(self._codes[row])]

    def has_status(self, status: StationStatus) -> BoolArray:
        return np.asarray(self._codes == STATION_STATUSES.index(status))

    def count_statuses(self) -> dict[StationStatus, int]:
        return {status: int(self.has_status(status).sum()) for status in STATION_STATUSES}
