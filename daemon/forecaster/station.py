"""The rules by which readings change one station's windows."""

from operator import attrgetter

from smogcast.daemon.forecaster import rejections, rewind
from smogcast.daemon.forecaster.output_batch import OutputBatch
from smogcast.daemon.forecaster.station_forecasts import ForecastingState
from smogcast.daemon.forecaster.station_state import NO_ORIGINS, StandbyWindow
from smogcast.daemon.forecaster.timestamp_jump import PendingReading, UnconfirmedJump, can_forecast
from smogcast.domain.events import Reading
from smogcast.domain.quality_control import MIN_RECENT_VALUE_COUNT
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, get_record_time
from smogcast.domain.validation import MAX_STEP_SECONDS, is_aligned, is_in_range, merge_reading
from smogcast.domain.variables import POLLUTANTS, VARIABLES
from smogcast.streaming.records import Record
from smogcast.streaming.state import keys


class Station(ForecastingState):
    __slots__ = ()

    def add_reading(self, record: Record, reading: Reading, time: int, batch: OutputBatch) -> None:
        """Apply, defer or reject `reading`. `time` is `reading.time` in Unix seconds."""
        window, jump = self.window, self._jump
        if jump and window:
            is_conflicting = jump.conflicts_with(window, record, reading, time)
            if is_conflicting and not jump.is_confirmed(window, window.newest_time):
                pending = PendingReading.from_record(record, reading)
                self._handle_conflict(jump, window, pending, batch)
                return
            if jump.conflicting_reading:
                self._apply_conflicting_reading(jump, window, batch)
            if is_conflicting:
                self._accept_jump(jump, window)
        if window and not self._jump and (self._standby or time < window.newest_time):
            window = self._select_window(window, record, reading, time, batch)
        if window is None or time > window.newest_time + MAX_STEP_SECONDS:
            self._handle_jump(PendingReading.from_record(record, reading), batch)
        else:
            self._apply_reading(window, record, reading, time, batch)

    def merge_station(self, source: Station, record: Record, batch: OutputBatch) -> None:
        """Take over the state of `source`, which was renamed to this station in `record`.

        This station's own values take precedence. No origin of either is forecast again.
        """
        own_origins, source_origins = self.get_highest_origins(), source.get_highest_origins()
        own_deferred = {
            column: origin
            for column, origin in self.deferred.items()
            if origin > source_origins[column]
        }
        self.deferred.clear()
        self.deferred.update(
            (column, origin)
            for column, origin in source.deferred.items()
            if origin > own_origins[column]
        )
        self.deferred.update(own_deferred)
        self.origin_log.gaps = [] if any(own_origins) else source.origin_log.gaps
        self.raise_origin_ceilings(own_origins)
        self.raise_origin_ceilings(source_origins)
        own_runs = self.weather_runs
        if source.weather_runs:
            self.weather_runs, self.past_weather = source.weather_runs, source.past_weather
            for run in own_runs:
                self.add_weather_run(run)
        self._combined_run = None
        self._dirty_kinds.update([keys.WEATHER_KIND, keys.PAST_WEATHER_KIND, keys.DEFERRED_KIND])
        if source.window is None:
            return
        self.window = window = (self.window or source.window).copy()
        window.fill_from(source.window)
        self._clear_jump()
        self._forecast_deferred_origins(window, record, batch)
        if pending := self.pending_reading:
            self._set_pending(None)
            self.add_reading(*pending, batch)

    def _apply_reading(
        self, window: SlidingWindow, record: Record, reading: Reading, time: int, batch: OutputBatch
    ) -> None:
        if not window.is_retained(time):  # Only the archive stores such an old correction.
            _reject_out_of_range(record, reading, batch)
            return
        if not is_aligned(time, window.newest_time):
            batch.reject_record(record, rejections.describe_misalignment(time, window.newest_time))
            return

        if time > window.newest_time:
            window.advance_to(time)
            if self.pending_reading:
                self._reject_pending(self.pending_reading, time, batch)
        row = window.get_mutable_row(time)
        previous_row = [*row] if time <= max(window.origins) else None
        if invalid_names := merge_reading(row, reading):
            batch.reject_record(record, rejections.describe_out_of_range(reading, invalid_names))
        if self._jump:
            self._jump.reading_count += 1
        if previous_row:
            self._handle_late_reading(window, record, reading, time, previous_row, batch)
        self._advance_origins(window, record, reading, time, invalid_names, batch)

    def _select_window(
        self, window: SlidingWindow, record: Record, reading: Reading, time: int, batch: OutputBatch
    ) -> SlidingWindow:
        """Return the reading's window, after a rewind or a return to the standby if one is due."""
        if self._standby and window.newest_time > self._standby.expires_at:
            self._set_standby(None)
        standby = self._standby.window if self._standby else None
        if time > window.newest_time + MAX_STEP_SECONDS:
            if standby and 0 < time - standby.newest_time <= MAX_STEP_SECONDS:
                return self._switch_window(window, standby, time, batch)
            return window
        if not self._is_rewind_due(window, record, reading, time):
            return window
        retains_history = window.is_retained(time - WINDOW_HOURS // 2 * HOUR)
        if retains_history and is_aligned(time, window.newest_time):
            selected = window
        elif standby and -WINDOW_HOURS * HOUR < time - standby.newest_time <= MAX_STEP_SECONDS:
            selected = standby
        else:
            selected = SlidingWindow(time)
        if not is_aligned(time, selected.newest_time):
            return window
        selected = self._switch_window(window, selected, time, batch)
        # Later hours keep their values, which a forecast from an earlier origin does not read.
        selected.origins = [min(origin, time - HOUR) for origin in selected.origins]
        return selected

    def _is_rewind_due(
        self, window: SlidingWindow, record: Record, reading: Reading, time: int
    ) -> bool:
        record_time, log = get_record_time(record.timestamp), self.origin_log
        if reading.backfill or not rewind.contradicts_origin(window, log, time, record_time):
            return False
        values = ((name, getattr(reading, name)) for name in POLLUTANTS)
        if not any(value is not None and is_in_range(name, value) for name, value in values):
            return False
        for gap in rewind.infer_gaps(window, log, time, record_time):
            log.add_gap(gap, time)
            self._dirty_kinds.add(keys.ORIGINS_KIND)
        return rewind.is_skipped_hour(window, log, time)

    def _switch_window(
        self, old: SlidingWindow, new: SlidingWindow, time: int, batch: OutputBatch
    ) -> SlidingWindow:
        """Activate and return `new`, which is `old` for a rewind within the same window."""
        self.raise_origin_ceilings(old.origins)
        self.retraction = None
        self._dirty_kinds.add(keys.RETRACTION_KIND)
        if self.pending_reading:
            self._reject_pending(self.pending_reading, time, batch)
        if new is old:
            return old
        if can_forecast(old, old_time := old.newest_time):
            expires_at = old_time - MAX_STEP_SECONDS if time < old_time else time + MAX_STEP_SECONDS
            self._set_standby(StandbyWindow(old, expires_at))
        elif self._standby and new is self._standby.window:
            self._set_standby(None)
        self.window = new.copy()
        return self.window

    def _handle_jump(self, new: PendingReading, batch: OutputBatch) -> None:
        """Defer `new`, or move the window if a reading of another hour is already pending."""
        if (first := self.pending_reading) is None or first.time == new.time:
            self._set_pending(_merge_pending(first, new, batch) if first else new)
            return
        # Both readings agree that time has advanced at least to the earlier of them.
        earlier, later = sorted([first, new], key=attrgetter("time"))
        self._set_pending(None)
        if self._jump is None:
            self._jump = UnconfirmedJump(self.window and self.window.copy())
            if self.window:
                self._dirty_kinds.add(keys.PREVIOUS_WINDOW_KIND)
        jump, self.window = self._jump, self.window or SlidingWindow(earlier.time)
        self.window.advance_to(earlier.time)
        for pending in (earlier, later):
            self.add_reading(*pending, batch)
            if self.window.newest_time == pending.time:
                jump.supporting_readings.append(pending)
                del jump.supporting_readings[:-MIN_RECENT_VALUE_COUNT]
        self._dirty_kinds.add(keys.TIMESTAMP_JUMP_KIND)

    def _handle_conflict(
        self, jump: UnconfirmedJump, window: SlidingWindow, new: PendingReading, batch: OutputBatch
    ) -> None:
        """Defer `new`, or roll the jump back if it agrees with the previous conflicting reading."""
        self._dirty_kinds.add(keys.TIMESTAMP_JUMP_KIND)
        if (first := jump.conflicting_reading) and first.time == new.time:
            jump.conflicting_reading = _merge_pending(first, new, batch)
        elif first is None or abs(new.time - first.time) > MAX_STEP_SECONDS:
            self._apply_conflicting_reading(jump, window, batch)
            jump.conflicting_reading = new
        else:
            for record, _, time in jump.supporting_readings:
                description = rejections.describe_rollback(time, first.time, window.newest_time)
                batch.reject_record(record, description)
            if self.pending_reading:
                self._reject_pending(self.pending_reading, new.time, batch)
            self.window = jump.previous_window and jump.previous_window.copy()
            self.origin_log.discard_gaps_after(self.window.origins if self.window else NO_ORIGINS)
            self._dirty_kinds.add(keys.ORIGINS_KIND)
            self._clear_jump()
            for pending in (first, new):
                self.add_reading(*pending, batch)

    def _apply_conflicting_reading(
        self, jump: UnconfirmedJump, window: SlidingWindow, batch: OutputBatch
    ) -> None:
        """Treat a conflicting reading that no second one confirms as an ordinary late reading."""
        if pending := jump.conflicting_reading:
            jump.conflicting_reading = None
            self._dirty_kinds.add(keys.TIMESTAMP_JUMP_KIND)
            self._apply_reading(window, *pending, batch)

    def _reject_pending(self, pending: PendingReading, next_time: int, batch: OutputBatch) -> None:
        description = rejections.describe_unconfirmed_jump(pending.time, next_time)
        batch.reject_record(pending.record, description)
        self._set_pending(None)

    def _set_pending(self, pending: PendingReading | None) -> None:
        self.pending_reading = pending
        self._dirty_kinds.add(keys.PENDING_READING_KIND)


def _merge_pending(old: PendingReading, new: PendingReading, batch: OutputBatch) -> PendingReading:
    # Merging drops out-of-range values, so they must be reported now.
    for record, reading, _ in (old, new):
        _reject_out_of_range(record, reading, batch)
    return old.merge_with(new.reading)


def _reject_out_of_range(record: Record, reading: Reading, batch: OutputBatch) -> None:
    if invalid_names := merge_reading([None] * len(VARIABLES), reading):
        batch.reject_record(record, rejections.describe_out_of_range(reading, invalid_names))
