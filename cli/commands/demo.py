"""The `demo` command."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from smogcast.application import lifecycle
from smogcast.cli import options
from smogcast.cli.commands.replay import Speed
from smogcast.cli.options import load_settings


def run_demo(
    extra_paths: Annotated[list[Path] | None, Argument(hidden=True, metavar="")] = None,
    paths: Annotated[
        list[Path] | None,
        Option(
            "--data",
            metavar="PATH...",
            help="Files or directories, or `shunyi` or `beijing` to download that UCI dataset. "
            "Default: a bundled sample from Beijing.",
        ),
    ] = None,
    use_kafka: Annotated[bool, Option("--kafka", help="Use a local Kafka broker.")] = False,
    last_hours: Annotated[
        int | None, Option("--hours", min=1, help="Forecast only this many final hours.")
    ] = None,
    output_path: Annotated[
        Path | None, Option("--out", help="Write the forecasts to this JSON Lines file.")
    ] = None,
    exit_at_end: Annotated[bool, Option("--exit", help="Exit when the replay ends.")] = False,
    retrain: Annotated[bool, Option("--retrain", help="Let the trainer replace models.")] = False,
    speed: Speed = None,
    model_path: options.ModelPath = None,
    weather_path: options.WeatherPath = None,
    simulated_weather: options.SimulatedWeather = False,
    stations_path: options.StationsPath = None,
    file_format: options.FileFormat = None,
    timezone: options.Timezone = None,
    station_id: options.StationId = None,
) -> None:
    """Replay readings through a temporary daemon, serve its dashboard and score it."""
    from rich.console import Console
    from rich.live import Live

    from smogcast.application.demo import Demo
    from smogcast.application.inputs import Inputs
    from smogcast.cli.demo_output import DemoView, format_summary
    from smogcast.domain.events import Forecast

    def handle_forecasts(messages: list[bytes]) -> None:
        output.writelines(message + b"\n" for message in messages)
        output.flush()
        for forecast in map(Forecast.model_validate_json, messages):
            view.add_forecast(forecast)

    paths = (paths or []) + (extra_paths or [])
    inputs = Inputs(paths, file_format, timezone, station_id, weather_path, simulated_weather)
    demo = Demo(load_settings(model=model_path, stations=stations_path), inputs, last_hours)
    with (output_path or Path(os.devnull)).open("wb") as output, demo:
        url = demo.start(lifecycle.install_stop_handler(), use_kafka=use_kafka, retrain=retrain)
        print(dashboard := f"Dashboard: {url}", flush=True)
        view, console = DemoView(demo, dashboard), Console()
        if console.is_terminal:  # Logs and the summary scroll above the view.
            is_shared = sys.stderr.isatty()
            demo.enter_context(
                Live(view, console=console, transient=True, redirect_stderr=is_shared)
            )
        if not demo.run_replay(speed, handle_forecasts):
            return
        view.is_replaying = False
        lines = list(format_summary(demo.scoreboard))
        if not exit_at_end:
            variable = f"KAFKA={demo.settings.kafka}" if use_kafka else f"HOME={demo.settings.home}"
            hint = f"Set SMOGCAST_{variable} for `replay` and `tail`."
            lines.append(f"\nStill serving {url}. {hint} Ctrl-C stops.")
        print(*lines, sep="\n", flush=True)
        if not exit_at_end:
            demo.poll_until(lambda: False, handle_forecasts)
