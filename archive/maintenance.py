"""Periodic maintenance of the archive: compaction, scoring and retention."""

import json
import math
import time
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.archive import station_changes
from smogcast.archive.archive import Archive
from smogcast.archive.compaction import merge_rows
from smogcast.archive.parquet_table import ArrowTable, ParquetTable, get_day_range, to_unix_seconds
from smogcast.archive.verification import get_max_list_length, verify_forecasts
from smogcast.archive.write_ahead_log import LoggedEvent
from smogcast.domain.station_controls import NO_CONTROL
from smogcast.domain.station_events import StationReset
from smogcast.domain.timestamps import DAY, HORIZON_HOURS, HOUR, WINDOW_HOURS
from smogcast.runtime.filesystem import acquire_file_lock, write_atomically

SCORING_VERSION: Final = 2
"""Scores of an earlier version are recomputed. Version 1 also matched misaligned readings."""


class ArchiveMaintenance:
    """Each public method holds the maintenance lock, and is safe to repeat after a crash."""

    def __init__(
        self, archive: Archive, is_interrupted: Callable[[], bool] = lambda: False
    ) -> None:
        self._archive, self._is_interrupted = archive, is_interrupted
        self._lock_path = archive.lock_path

    def compact_tables(self) -> None:
        """Merge the write-ahead logs into the tables, and mark the affected days as unscored."""
        archive = self._archive
        with acquire_file_lock(self._lock_path):
            archive.origin_index.create_if_missing()
            for table in archive.list_logged_tables():
                for item in archive.get_write_ahead_log(table).drain():
                    if self._is_interrupted():
                        return
                    if not isinstance(item, LoggedEvent):
                        self._merge_chunk(table, item)
                    elif not self._apply_station_event(item):
                        return

    def score_forecasts(self) -> None:
        """Recompute the scores of each day whose forecasts or readings have changed."""
        with acquire_file_lock(self._lock_path):
            self._invalidate_outdated_scores()
            if not (unscored_days := self._read_unscored_days()):
                return
            # A day whose forecasts have expired keeps its scores.
            days = sorted(unscored_days & self._archive.forecasts_table.list_parts().keys())
            while days and not self._is_interrupted():
                self._score_day(days.pop())
            self._write_state("unscored.json", days)

    def delete_expired_forecasts(self, retention_days: int) -> None:
        """Delete the scored days of forecasts that are over `retention_days` before event time."""
        archive = self._archive
        with acquire_file_lock(self._lock_path):
            self._invalidate_outdated_scores()
            first_retained_day = (archive.get_event_time() or 0) // DAY - retention_days
            unscored_days, index = self._read_unscored_days(), archive.origin_index.read()
            for day, paths in archive.forecasts_table.list_parts().items():
                is_expired = day < first_retained_day and day not in unscored_days
                if is_expired and self._is_expired_everywhere(day, retention_days, index):
                    for path in paths:
                        path.unlink()

    def _merge_chunk(self, table: ParquetTable, rows: ArrowTable) -> None:
        archive, ledger = self._archive, self._archive.ledger_file.read()
        rows = station_changes.replace_station_ids(rows, ledger.get_aliases())
        if table is archive.readings_table:
            rows = station_changes.drop_retired_readings(rows, ledger.retired_at)
            archive.obsolete_hours.remove_readings(rows)
            self._mark_readings_changed(np.unique(table.spec.get_days(rows)).tolist())
        if is_forecasts := table is archive.forecasts_table:
            self._mark_unscored(set(np.unique(table.spec.get_days(rows)).tolist()))
            if (horizon := get_max_list_length(rows["q50"])) > self._read_max_horizon():
                self._write_state("horizon.json", horizon)
        merge_rows(table, rows)
        if is_forecasts:
            archive.origin_index.add_forecasts(rows)

    def _apply_station_event(self, logged: LoggedEvent) -> bool:
        """Update the ledger and the tables. Return False if that was interrupted."""
        archive, station = self._archive, logged.event.station
        previous = archive.ledger_file.read()
        ledger = previous.apply_event(*logged)
        periods = {*previous.controls.get(station, NO_CONTROL).maintenance}
        periods ^= {*ledger.controls[station].maintenance}
        self._mark_readings_changed(
            day
            for day in archive.readings_table.list_days()
            if any(start // DAY <= day <= (end + HOUR) // DAY for start, end in periods)
        )
        if isinstance(logged.event, StationReset):
            # A restore reads one window before its end time, which can lag event time.
            first_time = (archive.get_event_time() or 0) - 2 * WINDOW_HOURS * HOUR
            archive.obsolete_hours.add_station(station, max(first_time, 0))
        archive.ledger_file.write(ledger)
        aliases = ledger.get_aliases()
        if aliases == ledger.applied_aliases:
            return True
        tables = [archive.unmasked_readings_table, archive.weather_table, archive.forecasts_table]
        tables += [archive.alerts_table, archive.skill_table]
        # An id that was the target of a rename has rows again, even if it was an alias too.
        applied = ledger.applied_aliases
        new_aliases = [
            (old_id, new_id)
            for old_id, new_id in aliases.items()
            if applied.get(old_id) != new_id or old_id in applied.values()
        ]
        for old_id, new_id in new_aliases:
            archive.obsolete_hours.rename_station(old_id, new_id)
        for (old_id, new_id), table in product(new_aliases, tables):
            for shared_days in station_changes.rename_station(table, old_id, new_id):
                self._mark_readings_changed(shared_days)
                if self._is_interrupted():
                    return False
        archive.origin_index.rename_stations(aliases)
        archive.ledger_file.write(ledger.model_copy(update={"applied_aliases": aliases}))
        return True

    def _read_max_horizon(self) -> int:
        return int(self._read_state("horizon.json", HORIZON_HOURS))

    def _mark_readings_changed(self, days: Iterable[int]) -> None:
        # A reading verifies forecasts from up to the longest horizon before it.
        day_offsets = range(math.ceil(self._read_max_horizon() / 24) + 1)
        self._mark_unscored({day - offset for day in days for offset in day_offsets})

    def _is_expired_everywhere(self, day: int, retention_days: int, index: ArrowTable) -> bool:
        """Return whether each forecast has also expired by the host clock or by its station's.

        Event time can jump, for example when live stations start during a replay of old data.
        """
        is_lagging = to_unix_seconds(index["origin"]) // DAY - retention_days <= day
        stations = index["station"].filter(is_lagging).to_pylist()
        rows = self._archive.forecasts_table.read(*get_day_range(day), stations, ["issued_at"])
        ages = time.time() - to_unix_seconds(rows["issued_at"])
        return bool((abs(ages) > retention_days * DAY).all())

    def _score_day(self, day: int) -> None:
        archive, table = self._archive, self._archive.skill_table
        rows = verify_forecasts(day, archive.forecasts_table, archive.readings_table)
        # A late station can recreate a day whose other forecasts have expired.
        previous = table.read(*get_day_range(day))
        is_replaced = pc.is_in(previous["station"], rows["station"].combine_chunks())
        retained = previous.filter(pc.invert(is_replaced))
        table.write(table.get_part_path(day, 0), pa.concat_tables([retained, rows]))
        for path in table.list_parts(*get_day_range(day))[day][1:]:  # A rename can add a part.
            path.unlink()

    def _invalidate_outdated_scores(self) -> None:
        if self._read_state("scoring_version.json", 1) < SCORING_VERSION:
            self._mark_unscored(set(self._archive.skill_table.list_parts()))
            self._write_state("scoring_version.json", SCORING_VERSION)

    def _read_unscored_days(self) -> set[int]:
        return set(self._read_state("unscored.json", []))

    def _mark_unscored(self, days: set[int]) -> None:
        if not days <= (unscored_days := self._read_unscored_days()):
            self._write_state("unscored.json", sorted(unscored_days | days))

    def _read_state(self, file_name: str, default: Any) -> Any:
        path = self._archive.work_directory / file_name
        return json.loads(path.read_bytes()) if path.exists() else default

    def _write_state(self, file_name: str, value: Any) -> None:
        write_atomically(self._archive.work_directory / file_name, json.dumps(value).encode())
