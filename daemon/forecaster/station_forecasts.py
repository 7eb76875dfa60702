"""Which of a station's hours are forecast, and with which weather runs."""

from bisect import bisect_right
from math import isnan
from typing import Final

from smogcast.daemon.forecaster import rejections, rewind
from smogcast.daemon.forecaster.output_batch import OutputBatch
from smogcast.daemon.forecaster.station_state import NO_ORIGINS, StandbyWindow, StationState
from smogcast.daemon.forecaster.timestamp_jump import UnconfirmedJump
from smogcast.domain.events import Reading
from smogcast.domain.quality_control import is_forecastable
from smogcast.domain.retraction import find_retraction
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.timestamps import HOUR
from smogcast.domain.validation import MAX_STEP_SECONDS
from smogcast.domain.variables import PM25_COLUMN, POLLUTANTS
from smogcast.domain.weather import NO_WEATHER_RUN, WeatherRun, get_issued_at
from smogcast.streaming.records import Record
from smogcast.streaming.state import keys

MAX_WEATHER_RUN_COUNT: Final = 12
MAX_POLLUTANT_LAG_SECONDS: Final = 12 * HOUR
"""Weather runs are retained for a pollutant whose origin lags the station's by up to this."""


class ForecastingState(StationState):
    """The base of `Station`, which decides the window that a reading belongs to."""

    __slots__ = ()

    def add_weather_run(self, run: WeatherRun) -> None:
        """Insert `run`, replacing one with the same `issued_at`, and drop the superseded runs.

        `past_weather` keeps the hours of dropped runs that later forecasts read.
        """
        runs = [other for other in self.weather_runs if other.issued_at != run.issued_at]
        self.weather_runs = runs = sorted([*runs, run], key=get_issued_at)
        origins = self.window.origins if self.window else NO_ORIGINS
        cutoff = max(origins) - MAX_POLLUTANT_LAG_SECONDS
        next_origin = min(origin for origin in origins if origin >= cutoff) + HOUR
        dropped = runs[: max(bisect_right(runs, next_origin, key=get_issued_at) - 1, 0)]
        del runs[: len(dropped)]
        if len(runs) > MAX_WEATHER_RUN_COUNT:
            # A run that is dated after a more recent arrival may be misdated. The two oldest are
            # retained for readings that lag by more than the limit.
            dropped.append(runs.pop(2 if runs[-1] is run else -1))
        if dropped:
            self.past_weather.add_runs(dropped, runs)
            self._dirty_kinds.add(keys.PAST_WEATHER_KIND)
        self._combined_run = None
        self._dirty_kinds.add(keys.WEATHER_KIND)

    def select_weather(self, origin: int) -> tuple[WeatherRun, WeatherRun]:
        """Return the runs that hold the hours up to `origin`, and the hours after it."""
        if not (count := bisect_right(self.weather_runs, origin, key=get_issued_at)):
            return NO_WEATHER_RUN, NO_WEATHER_RUN
        run, combined = self.weather_runs[count - 1], self._combined_run
        if combined is None or combined.issued_at != run.issued_at:
            combined = self._combined_run = self.past_weather.combine_runs(
                self.weather_runs[:count]
            )
        return combined, run

    def _advance_origins(
        self,
        window: SlidingWindow,
        record: Record,
        reading: Reading,
        time: int,
        invalid_names: list[str],
        batch: OutputBatch,
    ) -> None:
        """Forecast, defer or skip each pollutant for which `reading` is the newest hour."""
        origins, log = window.origins, self.origin_log
        fields, due_columns, has_duplicate = reading.__dict__, [], False
        for column, name in enumerate(POLLUTANTS):
            if fields[name] is not None and time > origins[column] and name not in invalid_names:
                previous_origin, origins[column] = origins[column], time
                if column in self.deferred:
                    del self.deferred[column]
                    self._dirty_kinds.add(keys.DEFERRED_KIND)
                if time - previous_origin > rewind.MIN_GAP_SECONDS or time <= log.ceilings[column]:
                    self._dirty_kinds.add(keys.ORIGINS_KIND)
                    if not log.claim_origin(column, previous_origin, time):
                        has_duplicate = True
                        continue
                due_columns.append(column)
        if not (due_columns or has_duplicate):
            return
        is_confirmed = self._confirm_window(window, time)
        columns = [column for column in due_columns if column in batch.enabled_columns]
        if self.control and self.control.find_maintenance(time):
            batch.skip_counts["maintenance"] += 0 if reading.backfill else len(columns)
            return
        if is_confirmed:
            batch.add_to_grid(record.partition, self, window, columns)
        if reading.backfill:
            return
        ready = self._select_forecastable(window, time, columns) if is_confirmed else []
        if ready:
            batch.add_forecasts(record, self, window, ready)
        if len(ready) < len(columns):
            batch.skip_counts["insufficient_history"] += len(columns) - len(ready)
            self.deferred.update((column, time) for column in columns if column not in ready)
            self._dirty_kinds.add(keys.DEFERRED_KIND)
        if has_duplicate and is_confirmed:
            batch.reject_record(record, rejections.describe_duplicate_origin(time))

    def _handle_late_reading(
        self,
        window: SlidingWindow,
        record: Record,
        reading: Reading,
        time: int,
        previous_row: list[float],
        batch: OutputBatch,
    ) -> None:
        """Called after a reading that is not after every origin has replaced `previous_row`."""
        if retraction := find_retraction(window, time, previous_row[PM25_COLUMN], self.retraction):
            self.retraction = retraction
            self._dirty_kinds.add(keys.RETRACTION_KIND)
        if not reading.backfill:
            row = window.get_mutable_row(time)
            batch.skip_counts["late"] += sum(
                time < window.origins[column] and isnan(previous_row[column]) > isnan(row[column])
                for column in batch.enabled_columns
            )
        self._forecast_deferred_origins(window, record, batch)

    def _forecast_deferred_origins(
        self, window: SlidingWindow, record: Record, batch: OutputBatch
    ) -> None:
        """Forecast each deferred origin that now has enough history."""
        for column, origin in sorted(self.deferred.items()):
            if (
                origin == window.origins[column]
                and column in batch.enabled_columns
                and not (self.control and self.control.find_maintenance(origin))
                and self._select_forecastable(window, origin, [column])
                and self._confirm_window(window, origin)
            ):
                del self.deferred[column]
                self._dirty_kinds.add(keys.DEFERRED_KIND)
                # Without enough history, the station contributed nothing to the grid before.
                batch.add_to_grid(record.partition, self, window, [column])
                batch.add_forecasts(record, self, window, [column])

    def _confirm_window(self, window: SlidingWindow, origin: int) -> bool:
        """Accept a jump that has enough history at `origin`, and return whether none remains."""
        if self._jump and self._jump.is_confirmed(window, origin):
            self._accept_jump(self._jump, window)
        return self._jump is None

    def _select_forecastable(
        self, window: SlidingWindow, origin: int, columns: list[int]
    ) -> list[int]:
        if not (self.control and self.control.maintenance):
            return [column for column in columns if window.has_enough_history(column, origin)]
        self.control.mask_maintenance(values := window.to_array(origin), origin)
        return [column for column in columns if is_forecastable(values[:, column])]

    def _accept_jump(self, jump: UnconfirmedJump, window: SlidingWindow) -> None:
        if previous := jump.previous_window:
            self._set_standby(StandbyWindow(previous, window.newest_time + MAX_STEP_SECONDS))
        self._clear_jump()

    def _clear_jump(self) -> None:
        if self._jump and self._jump.previous_window:
            self._dirty_kinds.add(keys.PREVIOUS_WINDOW_KIND)
        self._jump = None
        self._dirty_kinds.add(keys.TIMESTAMP_JUMP_KIND)

    def _set_standby(self, standby: StandbyWindow | None) -> None:
        self._standby = standby
        self._dirty_kinds.add(keys.STANDBY_KIND)
