"""Writes a peer's forecasts as `smogcast backtest` does, and scores files of forecasts.

python -m benchmarks.peers forecast lightgbm readings.parquet --from 2024-01-01 --out l.parquet
python -m benchmarks.peers score readings.parquet smogcast=s.parquet lightgbm=l.parquet
"""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from typer import Argument, BadParameter, Option, Typer, echo

from smogcast.application.backtest import DEFAULT_INTERVAL_HOURS
from smogcast.application.comparison_files import read_external_forecasts
from smogcast.application.inputs import Inputs
from smogcast.application.lifecycle import exit_on_error
from smogcast.application.offline_data import load_offline_data
from smogcast.cli import options
from smogcast.domain.arrays import FloatArray
from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import HORIZON_HOURS
from smogcast.forecasting.data.history import History
from smogcast.forecasting.evaluation.backtest import select_origins, select_rolling_origins
from smogcast.forecasting.evaluation.cases import Cases, DayRule
from smogcast.forecasting.evaluation.verification import Grouping, Verification
from smogcast.forecasting.inference import dataframes
from smogcast.runtime.logging_config import configure_logging

from .task import PeerTask

PeerName = Literal["persistence", "chronos", "lightgbm"]
app = Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def run_peer(name: PeerName, task: PeerTask) -> FloatArray:
    """Import the peer's library only if it is selected."""
    if name == "chronos":
        from .chronos_peer import forecast_chronos

        return forecast_chronos(task)
    if name == "lightgbm":
        from .lightgbm_peer import forecast_lightgbm

        return forecast_lightgbm(task)
    last_values = task.history.target[task.origins.last_rows]
    return np.tile(last_values[:, None, None], (1, HORIZON_HOURS, len(QUANTILE_NAMES)))


@app.command("forecast")
def write_forecasts(
    peer: PeerName,
    paths: options.Paths,
    start_time: Annotated[
        datetime, options.create_local_time_option("--from", "The first origin.")
    ],
    output_path: Annotated[Path, Option("--out", help="A .parquet or .csv file.")],
    end_time: Annotated[
        datetime | None, options.create_local_time_option("--to", "The last origin.")
    ] = None,
    interval_hours: Annotated[int, Option("--every", min=1)] = DEFAULT_INTERVAL_HOURS,
    station_ids: options.StationFilter = None,
    pollutant: options.PollutantName = "pm25",
    weather_path: options.WeatherPath = None,
    stations_path: options.StationsPath = None,
    timezone: options.Timezone = None,
) -> None:
    """Forecast from the origins that `smogcast backtest` uses with the same options."""
    input_paths = *paths, weather_path, stations_path
    options.validate_output_path(output_path, dataframes.TABLE_SUFFIXES, *input_paths)
    inputs = Inputs(paths, timezone=timezone, weather=weather_path)
    data = load_offline_data(inputs, StationRegistry(stations_path), pollutant)
    history, start = History(data.readings, pollutant), data.resolve_time(start_time)
    end = data.resolve_end_time(end_time)
    origins = select_rolling_origins(history, start, end, interval_hours)
    if unknown_ids := set(station_ids or ()) - set(origins.stations):
        raise BadParameter(f"--station {min(unknown_ids)} has no origin in the period")
    origins = origins.select(np.isin(origins.stations, station_ids or history.stations))
    task = PeerTask(history, inputs.load_weather(data.readings), data.stations, origins)
    table = dataframes.create_hourly_table(origins.stations, origins.times, run_peer(peer, task))
    dataframes.save_table(table.assign(pollutant=pollutant), output_path)


@app.command("score")
def print_scores(
    path: Annotated[Path, Argument(exists=True, help="The readings.")],
    files: Annotated[list[str], Argument(metavar="NAME=FILE...", help="As for --compare.")],
    grouping: Annotated[Grouping | None, Option("--by")] = None,
    pollutant: options.PollutantName = "pm25",
    stations_path: options.StationsPath = None,
    timezone: options.Timezone = None,
) -> None:
    """Score the files on their common cases, at the issue times of the first."""
    inputs, day_rule = Inputs([path], timezone=timezone), DayRule("mean", 18)
    readings, stations = load_offline_data(inputs, StationRegistry(stations_path), pollutant)
    history = History(readings, pollutant)
    sources = [
        read_external_forecasts(name, source, pollutant, history.stations, stations)
        for name, source in options.parse_comparisons(files).items()
    ]
    if any(source.statistic not in (None, "mean") for source in sources):
        raise BadParameter("a daily forecast must have statistic=mean")
    issue_times, no_times = sources[0].list_issue_times(), np.zeros(0, np.int64)
    origins = select_origins(history, lambda station: issue_times.get(station, no_times))
    if not len(origins.times):
        raise InsufficientDataError(f"{sources[0].name} has no issue time within the readings.")
    cases = Cases.from_history(history, origins, stations, HORIZON_HOURS, day_rule)
    methods = {source.name: source.align_to_cases(cases, day_rule) for source in sources}
    methods |= {name: value for name, value in cases.get_baselines().items() if name not in methods}
    areas = {station: site.area for station, site in stations.sites.items() if site.area}
    verification = Verification(cases, methods, areas)
    scores = verification.tabulate_groups(grouping) if grouping else verification.tabulate_scores()
    for table in scores, verification.tabulate_differences():
        echo(table.to_string(index=False, float_format="{:.3f}".format, na_rep=""))


if __name__ == "__main__":
    configure_logging()
    with exit_on_error():
        app()
