"""The `replay` command, which streams historical readings."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option, echo

from smogcast.cli import options
from smogcast.cli.options import create_local_time_option, load_settings
from smogcast.cli.output import print_table, show_progress

if TYPE_CHECKING:
    from smogcast.application.replay.corrections import ChangeLog

Speed = Annotated[
    float | None, Option("--speed", min=1e-6, help="Hours of data per second. Default: unlimited.")
]


def replay_readings(
    paths: options.Paths,
    start_time: Annotated[
        datetime | None,
        create_local_time_option("--from", "The first origin. Default: 30 days into the data."),
    ] = None,
    end_time: Annotated[
        datetime | None, create_local_time_option("--to", "The last hour to send.")
    ] = None,
    backfill: Annotated[bool, Option("--backfill", help="Send history without forecasts.")] = False,
    replace: Annotated[
        bool,
        Option("--replace", help="Also withdraw the archived values that the files lack."),
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Report the changes, and send nothing.")
    ] = False,
    changes_path: Annotated[
        Path | None,
        Option(
            "--changes",
            dir_okay=False,
            help="Write each changed and withdrawn value to this CSV file. With --replace, the "
            "default is a new file in HOME/corrections.",
        ),
    ] = None,
    pause: Annotated[
        bool, Option("--pause-for-retraining", help="Wait for each scheduled retraining.")
    ] = False,
    lockstep: Annotated[
        bool,
        Option(
            "--lockstep/--no-lockstep",
            help="On Kafka, wait for each hour's forecasts, so that the next use all neighbours.",
        ),
    ] = True,
    speed: Speed = None,
    weather_path: options.WeatherPath = None,
    simulated_weather: options.SimulatedWeather = False,
    stations_path: options.StationsPath = None,
    file_format: options.FileFormat = None,
    timezone: options.Timezone = None,
    station_id: options.StationId = None,
) -> None:
    """Send past readings to the daemon in time order, and report changes to archived values."""
    from smogcast.application.inputs import Inputs
    from smogcast.application.replay.runner import ReplayRequest, prepare_replay, run_replay

    if backfill and (start_time or pause):
        raise BadParameter("--backfill makes no forecasts: omit --from and --pause-for-retraining")
    settings = load_settings(stations=stations_path)
    inputs = Inputs(paths, file_format, timezone, station_id, weather_path, simulated_weather)
    request = ReplayRequest(start_time, end_time, backfill, replace, dry_run, changes_path)
    with prepare_replay(inputs, settings, request) as (plan, changes):
        if not dry_run:
            with show_progress("Replaying") as on_progress:
                run_replay(
                    plan,
                    settings,
                    speed,
                    on_progress,
                    lockstep=lockstep,
                    pause_for_retraining=pause,
                )
        if changes and (dry_run or changes.has_overlap()):
            _print_changes(changes, dry_run=dry_run)


def _print_changes(changes: ChangeLog, *, dry_run: bool) -> None:
    print_table(changes.list_counts())
    if examples := changes.list_examples():
        echo()
        print_table(examples)
    changed_count, withdrawn_count = map(changes.get_total, ("changed", "withdrawn"))
    verbs = ("Would change", "withdraw") if dry_run else ("Changed", "withdrew")
    echo(f"\n{verbs[0]} {changed_count:,} and {verbs[1]} {withdrawn_count:,} archived values.")
    if changes.saved_path:
        echo(f"They are listed in {changes.saved_path}.")
    elif changed_count + withdrawn_count > len(examples):
        echo("--dry-run --changes FILE lists all of them before a replay.")
    if kept_count := changes.get_total("kept"):
        echo(f"{kept_count:,} values that the files lack are kept. --replace withdraws them.")
