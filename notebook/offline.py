"""The commands that need no server, as functions.

A table is a DataFrame or a path, and `readings` may be a list of them. Other arguments mean what
the commands' options do; `layout` is `--format`. A time without a UTC offset is the stations'
local time. Invalid input raises SmogcastError. No settings are read, except to find the model
store when `model` is `champion` or a version.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import orjson
import pandas as pd

from smogcast.application import offline
from smogcast.application.alert_simulation import AlertScope
from smogcast.application.backtest import Backtest, BacktestRequest, backtest_model
from smogcast.application.model_selection import SelectedModel, select_model
from smogcast.application.verification import VerificationOptions
from smogcast.domain.averaging import STATISTICS, Statistic
from smogcast.domain.errors import ConfigurationError
from smogcast.domain.timestamps import WINDOW_HOURS
from smogcast.domain.variables import POLLUTANTS, Pollutant
from smogcast.forecasting.task import MAX_HORIZON_HOURS, MIN_HORIZON_HOURS, MIN_WINDOW_HOURS
from smogcast.notebook import arguments
from smogcast.notebook.arguments import FilePath, Readings, Table, Time
from smogcast.producers.reader.import_report import ImportReport

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _select_model(model: FilePath | None, pollutant: Pollutant | None) -> SelectedModel:
    arguments.validate_choice("pollutant", pollutant, POLLUTANTS)
    return select_model(Path(model) if model else None, pollutant)


def read_readings(
    readings: Readings,
    *,
    timezone: str | None = None,
    station: str | None = None,
    layout: str | None = None,
) -> pd.DataFrame:
    """Return validated hourly readings, as `smogcast read` does.

    The columns are `station`, `time` and every variable, in standard units. `time` ends the hour,
    and is in the files' time zone if they have only one, and otherwise in UTC.
    `attrs["summary"]` describes what was converted, ignored and dropped.
    """
    inputs, report = arguments.create_inputs(readings, layout, timezone, station), ImportReport()
    table = inputs.read_readings(report)
    report.log_warnings()
    table.attrs["summary"] = report.format_summary(table)
    zones = {inputs.default_timezone or report.timezones.get(id_) for id_ in set(table["station"])}
    if len(zones) == 1 and (zone := zones.pop()):
        table["time"] = table["time"].dt.tz_convert(zone)
    return table


def forecast(
    readings: Readings,
    *,
    weather: Table | None = None,
    stations: Table | None = None,
    model: FilePath | None = None,
    timezone: str | None = None,
    station: str | None = None,
    layout: str | None = None,
    pollutant: Pollutant | None = None,
    until: Time | None = None,
) -> pd.DataFrame:
    """Forecast the hours after each station's latest reading, as `smogcast forecast` does.

    The result has quantiles in µg/m³ for each `station` and `time`. `attrs["forecasts"]` maps each
    station to its full `Forecast` event, with daily values and attention weights.
    """
    selected, registry = _select_model(model, pollutant), arguments.load_stations(stations)
    inputs = arguments.create_inputs(readings, layout, timezone, station, weather)
    end_time = arguments.parse_time("until", until) if until else None
    messages, _ = offline.generate_forecasts(inputs, registry, selected, end_time)
    return arguments.tabulate_forecasts([*map(orjson.loads, messages)])


def plot_forecast(
    forecasts: pd.DataFrame,
    readings: Readings | None = None,
    *,
    index: str | None = None,
    output_path: FilePath | None = None,
) -> Figure:
    """Draw the result of `forecast` or `Client.get_forecast` on the bands of `index`.

    `readings` adds the observations from two days before. Select rows of `forecasts` to draw fewer
    stations. `output_path` ends in .png, .svg or .html, as for `smogcast forecast --out`.
    """
    from smogcast.forecasting.evaluation.forecast_plot import draw_forecasts, save_plot

    events = getattr(forecasts, "attrs", {}).get("forecasts")
    if not events or forecasts.empty:
        raise ConfigurationError("forecasts must be rows of the result of forecast().")
    events = [events[station] for station in forecasts["station"].unique()]
    definition = arguments.create_alert_settings(index).get_index()
    figure = draw_forecasts(
        events, None if readings is None else read_readings(readings), definition
    )
    if output_path:
        save_plot(figure, events, definition, Path(output_path))
    return figure


def run_backtest(
    readings: Readings,
    start: Time,
    end: Time | None = None,
    *,
    every: int | None = None,
    compare: Mapping[str, Table] | None = None,
    thresholds: Sequence[float] = (),
    statistic: Statistic | None = None,
    index: str | None = None,
    rules: Mapping[str, Mapping[str, Any]] | None = None,
    alerts: AlertScope = "sample",
    weather: Table | None = None,
    simulated_weather: bool = False,
    stations: Table | None = None,
    model: FilePath | None = None,
    pollutant: Pollutant | None = None,
    allow_seen: bool = False,
    timezone: str | None = None,
    station: str | None = None,
    layout: str | None = None,
) -> Backtest:
    """Forecast from the origins from `start` to `end`, as `smogcast backtest --observed` does.

    `compare` maps a name to another forecast. `rules` is the setting of that name: a mapping of
    rule names to their fields. The result has the `forecasts`, their `report`, and `save(path)`.
    """
    arguments.validate_range("every", every, 1)
    arguments.validate_choice("statistic", statistic, STATISTICS)
    arguments.validate_choice("alerts", alerts, get_args(AlertScope))
    comparisons = {
        name: table if isinstance(table, pd.DataFrame) else Path(table).expanduser()
        for name, table in (compare or {}).items()
    }
    request = BacktestRequest(
        _select_model(model, pollutant),
        arguments.parse_time("start", start),
        arguments.parse_time("end", end) if end else None,
        every,
        allow_seen,
        include_observed=True,
        alert_scope=alerts,
        options=VerificationOptions(comparisons, list(thresholds), statistic),
    )
    inputs = arguments.create_inputs(
        readings, layout, timezone, station, weather, simulated_weather
    )
    settings = arguments.create_alert_settings(index, rules)
    return backtest_model(inputs, arguments.load_stations(stations), settings, request)


def train_model(
    readings: Readings,
    output_directory: FilePath,
    *,
    start_from: FilePath | None = None,
    until: Time | None = None,
    weather: Table | None = None,
    stations: Table | None = None,
    pollutant: Pollutant | None = None,
    network: str | None = None,
    window: int | None = None,
    horizon: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    anywhere: bool = False,
    timezone: str | None = None,
    station: str | None = None,
    layout: str | None = None,
) -> Path:
    """Train one model on all stations, as `smogcast train` does.

    Returns `output_directory`, which must be new or empty, for use as `model`.
    """
    arguments.validate_choice("pollutant", pollutant, POLLUTANTS)
    arguments.validate_range("window", window, MIN_WINDOW_HOURS, WINDOW_HOURS)
    arguments.validate_range("horizon", horizon, MIN_HORIZON_HOURS, MAX_HORIZON_HOURS)
    arguments.validate_range("steps", steps, 1)
    arguments.validate_range("seed", seed, 0)
    parent = str(Path(start_from)) if start_from else None
    end_time = arguments.parse_time("until", until) if until else None
    request = offline.TrainingRequest(
        network, pollutant, window, horizon, parent, end_time, steps, seed, anywhere
    )
    inputs = arguments.create_inputs(readings, layout, timezone, station, weather)
    directory = Path(output_directory).expanduser()
    offline.train_model(inputs, arguments.load_stations(stations), request, directory)
    return directory
