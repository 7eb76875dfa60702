"""The commands that need no server: `forecast`, `backtest` and `train`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from typer import BadParameter, Option, echo

from smogcast.cli import options
from smogcast.cli.options import create_local_time_option, load_settings
from smogcast.cli.output import print_lines, print_table, show_progress
from smogcast.forecasting.networks.registry import DEFAULT_NETWORK, NETWORK_NAMES


def print_forecasts(
    paths: options.Paths,
    output_path: Annotated[
        Path | None,
        Option(
            "--out",
            help="Write the hours to a .csv or .parquet file, or a plot to a .png, .svg or .html "
            "file; print the daily means and categories.",
        ),
    ] = None,
    model_name: options.ModelName = None,
    pollutant: options.TargetPollutant = None,
    index_name: options.IndexName = None,
    end_time: options.LocalUntil = None,
    weather_path: options.WeatherPath = None,
    simulated_weather: options.SimulatedWeather = False,
    stations_path: options.StationsPath = None,
    file_format: options.FileFormat = None,
    timezone: options.Timezone = None,
    station_id: options.StationId = None,
) -> None:
    """Print a forecast from each station's latest reading, without a server."""
    import orjson

    from smogcast.application.inputs import Inputs
    from smogcast.application.model_selection import select_model
    from smogcast.application.offline import generate_forecasts
    from smogcast.forecasting.inference import dataframes

    if output_path:
        suffixes = *dataframes.TABLE_SUFFIXES, *dataframes.PLOT_SUFFIXES
        options.validate_output_path(output_path, suffixes, *paths, weather_path, stations_path)
    elif index_name:
        raise BadParameter("--index has no effect without --out")
    settings = load_settings(stations=stations_path, index=index_name)
    inputs = Inputs(paths, file_format, timezone, station_id, weather_path, simulated_weather)
    model = select_model(model_name or settings.model, pollutant)
    messages, readings = generate_forecasts(inputs, settings.load_stations(), model, end_time)
    if not output_path:
        print_lines(messages)
        return
    forecasts, index = [*map(orjson.loads, messages)], settings.get_index()
    if output_path.suffix in dataframes.TABLE_SUFFIXES:
        dataframes.save_table(dataframes.create_forecast_table(forecasts), output_path)
    else:
        from smogcast.forecasting.evaluation.forecast_plot import draw_forecasts, save_plot

        save_plot(draw_forecasts(forecasts, readings, index), forecasts, index, output_path)
    print_table([*dataframes.iterate_daily_rows(forecasts, index)])


def run_backtest(
    paths: options.Paths,
    start_time: Annotated[datetime, create_local_time_option("--from", "The first origin.")],
    output_path: Annotated[
        Path, Option("--out", help="A .parquet or .csv file. The report gets the suffix .html.")
    ],
    end_time: Annotated[
        datetime | None, create_local_time_option("--to", "The last origin.")
    ] = None,
    interval_hours: Annotated[
        int | None,
        Option(
            "--every",
            min=1,
            help="Hours between origins. Default: the issue times of the --compare files, or 23, "
            "which covers every time of day.",
        ),
    ] = None,
    comparisons: options.Comparisons = None,
    thresholds: options.Thresholds = None,
    statistic: options.DailyStatistic = None,
    index_name: options.IndexName = None,
    alert_scope: Annotated[
        Literal["sample", "all", "none"],
        Option(
            "--alerts",
            help="The stations whose alerts are simulated, from a forecast at every hour. "
            "`sample` takes about seven station-years.",
        ),
    ] = "sample",
    grouping: Annotated[
        Literal["lead", "station", "area", "month", "day"] | None,
        Option("--by", help="Print the scores of each group instead of the summary."),
    ] = None,
    include_observed: Annotated[
        bool, Option("--observed", help="Add a column of observations to the --out table.")
    ] = False,
    model_name: options.ModelName = None,
    pollutant: options.TargetPollutant = None,
    weather_path: options.WeatherPath = None,
    simulated_weather: options.SimulatedWeather = False,
    allow_in_sample: Annotated[
        bool, Option("--allow-seen", help="Allow origins in the model's training data.")
    ] = False,
    stations_path: options.StationsPath = None,
    file_format: options.FileFormat = None,
    timezone: options.Timezone = None,
    station_id: options.StationId = None,
) -> None:
    """Forecast from past origins, and score the result beside other forecasts."""
    from smogcast.application.backtest import BacktestRequest, backtest_model
    from smogcast.application.inputs import Inputs
    from smogcast.application.model_selection import select_model
    from smogcast.application.verification import VerificationOptions
    from smogcast.cli.verification_output import print_report
    from smogcast.forecasting.inference.dataframes import TABLE_SUFFIXES

    compared_paths = options.parse_comparisons(comparisons)
    input_paths = *paths, *compared_paths.values(), weather_path, stations_path
    options.validate_output_path(output_path, TABLE_SUFFIXES, *input_paths)
    settings = load_settings(stations=stations_path, index=index_name)
    inputs = Inputs(paths, file_format, timezone, station_id, weather_path, simulated_weather)
    request = BacktestRequest(
        select_model(model_name or settings.model, pollutant),
        start_time,
        end_time,
        interval_hours,
        allow_in_sample,
        include_observed,
        alert_scope,
        VerificationOptions(compared_paths, thresholds or (), statistic),
    )
    with show_progress("Forecasting") as on_progress:
        result = backtest_model(inputs, settings.load_stations(), settings, request, on_progress)
    report_path = result.save(output_path)
    print_report(result.report, grouping)
    forecast_count = len(result.report.verification.cases.origins)
    echo(f"Wrote {forecast_count:,} forecasts to {output_path}, and a report to {report_path}.")


def run_training(
    paths: options.Paths,
    output_directory: Annotated[Path, Option("--out", help="A new directory for the model.")],
    network: Annotated[
        str | None,
        Option(
            "--network",
            help=f"One of {', '.join(NETWORK_NAMES)}. Default: the network of --start-from. "
            "Without that, under two years of new readings fine-tune the starter, and other data "
            f"or options train {DEFAULT_NETWORK} from scratch.",
        ),
    ] = None,
    pollutant: options.TargetPollutant = None,
    window_hours: Annotated[
        int | None,
        Option("--window", min=24, max=720, help="Input hours. Default: 720; 24 for att-bilstm."),
    ] = None,
    horizon_hours: Annotated[
        int | None, Option("--horizon", min=24, max=144, help="Forecast hours. Default: 48.")
    ] = None,
    end_time: options.LocalUntil = None,
    weather_path: options.WeatherPath = None,
    parent: Annotated[
        str | None,
        Option(
            "--start-from",
            metavar="MODEL",
            help="Fine-tune a model, such as a directory or `starter`.",
        ),
    ] = None,
    randomize: Annotated[
        bool, Option("--anywhere", help="Randomize the data, to generalize to other regions.")
    ] = False,
    steps: Annotated[
        int | None, Option("--steps", min=1, help="Training steps. Default: scaled to the data.")
    ] = None,
    seed: Annotated[int, Option("--seed", min=0, max=2**31, help="The random seed.")] = 0,
    stations_path: options.StationsPath = None,
    file_format: options.FileFormat = None,
    timezone: options.Timezone = None,
    station_id: options.StationId = None,
) -> None:
    """Train one model on all stations in the files, and print its name."""
    from smogcast.application.inputs import Inputs
    from smogcast.application.offline import TrainingRequest, train_model

    settings = load_settings(stations=stations_path)
    inputs = Inputs(paths, file_format, timezone, station_id, weather_path)
    request = TrainingRequest(
        network, pollutant, window_hours, horizon_hours, parent, end_time, steps, seed, randomize
    )
    with show_progress("Training") as on_progress:
        name = train_model(inputs, settings.load_stations(), request, output_directory, on_progress)
    echo(name)
