"""Downloads past forecasts for training from Open-Meteo's archive of single model runs."""

from collections.abc import Callable, Mapping
from contextlib import closing
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Final

import numpy as np
import pandas as pd
import structlog

from smogcast.domain.errors import ConfigurationError, SmogcastError
from smogcast.domain.stations import Site
from smogcast.domain.timestamps import DAY, HOUR, format_timestamp
from smogcast.domain.variables import WEATHER_VARIABLES
from smogcast.domain.weather import WeatherRun
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.errors import FeedError, FeedStoppedError, PermanentFeedError
from smogcast.producers.feeds.http_client import HttpClient
from smogcast.producers.feeds.output_files import validate_output_path, write_table
from smogcast.producers.feeds.weather.open_meteo import fetch_runs, get_grid_points, trim_run
from smogcast.producers.reader.weather import read_weather
from smogcast.producers.serialization import encode_weather_run

log = structlog.get_logger()

MODEL_NAME: Final = "ecmwf_ifs"
FIRST_ARCHIVED_DAY: Final = date(2024, 3, 14)
RUN_INTERVAL_SECONDS: Final = 12 * HOUR
ISSUE_DELAY_SECONDS: Final = 8 * HOUR
"""From a run's start to its `issued_at`. Open-Meteo states 4 to 6 hours; later cannot leak."""


def backfill_weather(
    context: FeedContext,
    sites: Mapping[str, Site],
    first_day: date,
    last_day: date,
    output_path: Path | None,
    on_progress: Callable[[int, int], None],
) -> None:
    """Add the missing runs to `output_path`, or send them to the daemon if it is None.

    Resumable. `on_progress` receives the completed and the total number of model runs.
    """
    issue_times = _list_issue_times(first_day, last_day, context.clock.get_time())
    runs: dict[str, list[WeatherRun]] = {}
    if output_path is None:
        context.check_connections()
        existing = {(s, int(t)) for s in sites for t in context.store.get_fields(f"runs:{s}")}
    else:
        validate_output_path(output_path)
        runs = read_weather(output_path, None, simulated=False).runs if output_path.exists() else {}
        existing = {(station, run.issued_at) for station in runs for run in runs[station]}
    client = context.create_open_meteo_client(context.settings.open_meteo_runs_url, 2 * HOUR)
    run_count, days = 0, context.settings.weather_days
    try:
        with closing(context):
            for completed_count, issued_at in enumerate(issue_times, 1):
                pending = {s: site for s, site in sites.items() if (s, issued_at) not in existing}
                for station, run in _fetch_model_run(client, pending, issued_at, days).items():
                    if output_path:
                        runs.setdefault(station, []).append(run)
                    else:
                        context.send_events([(station, encode_weather_run(station, run))])
                        context.store.update_fields(f"runs:{station}", {issued_at: True})
                    run_count += 1
                on_progress(completed_count, len(issue_times))
    except (FeedError, FeedStoppedError) as error:
        raise SmogcastError(f"{str(error) or 'Stopped'}. Rerun the command to resume.") from None
    finally:
        if output_path and run_count:
            _write_runs(output_path, runs)
        log.info("fetched past weather", runs=run_count, to=str(output_path or "the daemon"))
    if not run_count and not existing:
        raise SmogcastError(f"Open-Meteo's archive has no run from {first_day} to {last_day}.")


def _list_issue_times(first_day: date, last_day: date, now: float) -> range:
    if last_day < FIRST_ARCHIVED_DAY:
        raise ConfigurationError(f"Open-Meteo's archive of runs begins on {FIRST_ARCHIVED_DAY}.")
    first, last = (
        int(datetime.combine(day, time(), UTC).timestamp()) + ISSUE_DELAY_SECONDS
        for day in (max(first_day, FIRST_ARCHIVED_DAY), last_day)
    )
    if not (issue_times := range(first, min(last + DAY, int(now)), RUN_INTERVAL_SECONDS)):
        raise ConfigurationError(f"No run was issued from {first_day} to {last_day}.")
    return issue_times


def _fetch_model_run(
    client: HttpClient, sites: Mapping[str, Site], issued_at: int, forecast_days: int
) -> dict[str, WeatherRun]:
    points, start = get_grid_points(sites), format_timestamp(issued_at - ISSUE_DELAY_SECONDS)
    distinct_points, query = sorted(set(points.values())), {"run": start[:16], "models": MODEL_NAME}
    try:
        runs = dict(fetch_runs(client, distinct_points, issued_at, forecast_days, **query))
    except PermanentFeedError as error:
        if "run is not available" not in error.response_text:  # The API has no code for this.
            raise
        log.warning("run missing from the archive", run=start)
        return {}
    return {station: trim_run(runs[point], issued_at) for station, point in points.items()}


def _write_runs(path: Path, runs_by_station: Mapping[str, list[WeatherRun]]) -> None:
    """Write the table that `--weather` reads."""
    pairs = [(station, run) for station, runs in runs_by_station.items() for run in runs]
    lengths = [len(run.values) for _, run in pairs]
    times = np.concatenate([run.start + HOUR * np.arange(len(run.values)) for _, run in pairs])
    issue_times = np.repeat([run.issued_at for _, run in pairs], lengths)
    values = np.concatenate([run.values for _, run in pairs])
    table = pd.DataFrame(values, columns=list(WEATHER_VARIABLES))
    table.insert(0, "time", pd.to_datetime(times, unit="s", utc=True))
    table.insert(0, "issued_at", pd.to_datetime(issue_times, unit="s", utc=True))
    table.insert(0, "station", np.repeat([station for station, _ in pairs], lengths))
    write_table(path, table)
