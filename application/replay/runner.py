"""Plans which hours of a replay get forecasts, and sends them. Times are Unix seconds."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import NamedTuple

import pandas as pd
import structlog

from smogcast.application.export import open_current_archive, resolve_time
from smogcast.application.factories import connect_bus
from smogcast.application.inputs import Inputs
from smogcast.application.replay.corrections import ChangeLog
from smogcast.application.replay.processed_hours import ProcessedHours
from smogcast.application.replay.synchronization import synchronize_with_forecaster
from smogcast.domain.errors import ConfigurationError, SmogcastError
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, format_timestamp
from smogcast.domain.weather import WeatherArchive
from smogcast.model_store.promotion import find_max_horizon
from smogcast.producers.reader.aggregation import aggregate_readings
from smogcast.producers.reader.import_report import ImportReport
from smogcast.producers.reader.loader import create_empty_input_error, iterate_samples
from smogcast.producers.replay.period import select_start_time
from smogcast.producers.replay.plan import ReplayPlan, select_period
from smogcast.producers.replay.sender import NO_PAUSES, send_events
from smogcast.producers.replay.spool import SpooledPlan, TablePair, TableSpool
from smogcast.producers.replay.station_groups import group_samples_by_station
from smogcast.runtime.settings import Settings

log = structlog.get_logger()


@dataclass(frozen=True)
class ReplayRequest:
    start: datetime | None = None
    """The first origin. A time without a UTC offset is the stations' local time."""
    end: datetime | None = None
    backfill: bool = False
    """Whether to make no forecasts at all."""
    replace: bool = False
    """Whether to withdraw the archived values that the files lack."""
    dry_run: bool = False
    """Whether only the changes are needed, which does not require a running daemon."""
    changes_path: Path | None = None


class PreparedReplay(NamedTuple):
    plan: SpooledPlan
    changes: ChangeLog | None
    """None if the archive is not on this machine."""


@contextmanager
def prepare_replay(
    inputs: Inputs, settings: Settings, request: ReplayRequest
) -> Iterator[PreparedReplay]:
    """Read and validate all the files before anything is sent, into a temporary directory."""
    with TemporaryDirectory(prefix="smogcast-replay-") as directory:
        changes = _open_change_log(settings, request, Path(directory))
        try:
            plan = _spool_plan(inputs, settings, request, changes, Path(directory))
        except OSError as error:
            raise SmogcastError(
                f"Cannot prepare the replay in {directory}: {error}. TMPDIR selects another disk."
            ) from None
        if changes and (path := _get_changes_path(request, changes, settings)):
            changes.save_changes(path)  # First, so that no old value is withdrawn unrecorded.
        yield PreparedReplay(plan, changes)


def run_replay(
    plan: SpooledPlan,
    settings: Settings,
    speed: float | None,
    on_progress: Callable[[int, int], None],
    *,
    lockstep: bool,
    pause_for_retraining: bool,
) -> None:
    """Send `plan` at `speed` hours of data per second, or unthrottled if it is None."""
    stop, pauses = Event(), NO_PAUSES

    def report_progress(sent_count: int) -> None:
        on_progress(sent_count, plan.event_count)

    with (
        closing(connect_bus(settings)) as bus,
        synchronize_with_forecaster(plan, settings, stop) if lockstep else nullcontext() as waiter,
    ):
        if pause_for_retraining:
            from smogcast.application.replay.retraining_barrier import create_retraining_barrier

            pauses = create_retraining_barrier(plan, settings, bus, stop)
        events = plan.iterate_events()
        send_events(events, plan.start_time, bus, speed, stop, report_progress, pauses, waiter)
    start_time = format_timestamp(plan.start_time)
    log.info("replayed", readings=plan.reading_count, backfill_before=start_time)


def _open_change_log(
    settings: Settings, request: ReplayRequest, directory: Path
) -> ChangeLog | None:
    if settings.archive_directory.is_dir():
        return ChangeLog(open_current_archive(settings), directory)
    if request.replace or request.dry_run or request.changes_path:
        raise ConfigurationError(
            f"There is no archive in {settings.archive_directory} to compare the files with. "
            "Use the daemon's `home` and `archive` settings."
        )
    log.info("changes are not reported", reason=f"no archive in {settings.archive_directory}")
    return None


def _get_changes_path(
    request: ReplayRequest, changes: ChangeLog, settings: Settings
) -> Path | None:
    is_destructive = request.replace and not request.dry_run and changes.get_total("withdrawn")
    if request.changes_path or not is_destructive:
        return request.changes_path
    return settings.home / "corrections" / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.csv"


def _read_tables(inputs: Inputs, directory: Path) -> Iterator[TablePair]:
    report, is_empty = ImportReport(), True
    options = inputs.file_format, inputs.timezone, inputs.station_id
    batches = iterate_samples(inputs.sources, *options, report)
    for samples in group_samples_by_station(batches, directory):
        readings, retractions = aggregate_readings(samples, report)
        is_empty &= readings.empty and retractions.empty
        yield readings, retractions
    if is_empty:
        raise create_empty_input_error(inputs.sources, report)
    report.log_warnings()


def _create_weather_source(
    inputs: Inputs, settings: Settings, stations: list[str]
) -> Callable[[pd.DataFrame], WeatherArchive]:
    """Return a function of some stations' readings. A weather file is read only once."""
    if inputs.simulated_weather and not inputs.weather:
        horizon = find_max_horizon(settings)
        return lambda table: inputs.load_weather(table, horizon) if len(table) else WeatherArchive()
    weather = inputs.load_weather(pd.DataFrame({"station": stations}))
    return lambda table: weather


def _spool_plan(
    inputs: Inputs,
    settings: Settings,
    request: ReplayRequest,
    changes: ChangeLog | None,
    directory: Path,
) -> SpooledPlan:
    tables = TableSpool(directory, _read_tables(inputs, directory))
    load_weather = _create_weather_source(inputs, settings, tables.stations)
    requested_start, end = (
        resolve_time(time, settings, tables.stations, inputs.default_timezone)
        for time in (request.start, request.end)
    )
    start = None
    if tables.reading_count:  # The files may contain only retractions.
        # With `backfill`, this only checks that the period has readings.
        start = select_start_time(tables.read_keys, 0 if request.backfill else requested_start, end)
    # Without `requested_start`, outlying rows are sent too, because they may be old corrections.
    first = None if requested_start is None else requested_start - WINDOW_HOURS * HOUR
    replace_from = (requested_start or 0) if request.replace else None
    spooled, processed = SpooledPlan(directory), ProcessedHours(settings)
    for all_readings, all_retractions in tables.take_pairs():
        readings = select_period(all_readings, first, end)
        plan = ReplayPlan.from_backfill(readings, load_weather(all_readings))
        if start and not request.dry_run:
            plan = processed.mark_as_backfill(replace(plan, start_time=start))
        retractions = select_period(all_retractions, first, end)
        plan = replace(plan, retractions=retractions)
        spooled.add_plan(changes.record_plan(plan, retractions, replace_from) if changes else plan)
    processed.log_warning()
    return spooled
