"""The commands of the public forecast: `bulletin`, `override`, `alerts` and `cancel`."""

import getpass
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, echo

from smogcast.cli import options
from smogcast.cli.options import load_settings
from smogcast.cli.output import print_table

Author = Annotated[str | None, Option("--author", help="Published. Default: your login name.")]
Note = Annotated[str, Option("--note", help="The reason, which is published.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON Lines instead of text.")]


def print_bulletins(
    paths: Annotated[
        list[Path] | None,
        Argument(exists=True, help="Files of readings. Default: read the daemon's bulletins."),
    ] = None,
    area: Annotated[str | None, Option("--area", help="Default: every area.")] = None,
    day: Annotated[
        datetime | None,
        Option("--date", formats=["%Y-%m-%d"], help="The daemon's bulletin of this local date."),
    ] = None,
    as_json: AsJson = False,
    as_html: Annotated[bool, Option("--html", help="Print one area's page.")] = False,
    model_path: options.ModelPath = None,
    end_time: options.LocalUntil = None,
    weather_path: options.WeatherPath = None,
    stations_path: options.StationsPath = None,
    file_format: options.FileFormat = None,
    timezone: options.Timezone = None,
    station_id: options.StationId = None,
) -> None:
    """Print each area's latest bulletin: the daemon's, or one computed from files."""
    from smogcast.domain.bulletin_text import format_bulletin

    if as_json and as_html:
        raise BadParameter("give --json or --html, not both")
    settings = load_settings(model=model_path, stations=stations_path)
    if paths:
        from smogcast.application.inputs import Inputs
        from smogcast.application.offline_bulletins import compute_bulletins

        if day:
            raise BadParameter("--date selects a bulletin of the daemon; with files, use --until")
        inputs = Inputs(paths, file_format, timezone, station_id, weather_path)
        bulletins = compute_bulletins(inputs, settings, area, end_time)
    elif any(
        (model_path, end_time, weather_path, stations_path, file_format, timezone, station_id)
    ):
        raise BadParameter("without files, only --area, --date, --json and --html apply")
    else:
        from smogcast.application.bulletins import read_bulletins

        bulletins = read_bulletins(settings, area, day.date() if day else None)
    if as_html:
        from smogcast.web.alerts.bulletin_page import render_bulletin_page

        if len(bulletins) > 1:
            raise BadParameter(f"--html requires --area, as there are {len(bulletins)} areas")
        echo(render_bulletin_page(bulletins[0], time.time()))
    elif as_json:
        echo("\n".join(bulletin.model_dump_json() for bulletin in bulletins))
    else:
        echo("\n".join(map(format_bulletin, bulletins)), nl=False)


def override_category(
    area: Annotated[str, Argument(help="The area's name.")],
    day: Annotated[str, Argument(help="`today` or `tomorrow` in the area, or a date.")],
    category: Annotated[str, Argument(help="A category of the index.")],
    note: Note,
    author: Author = None,
    as_json: AsJson = False,
) -> None:
    """Override a day's category in the latest bulletin, and publish the amended bulletin."""
    from smogcast.application import bulletins
    from smogcast.domain.bulletin_text import format_bulletin

    author = author or getpass.getuser()
    bulletin = bulletins.override_category(load_settings(), area, day, category, author, note)
    echo(bulletin.model_dump_json() if as_json else format_bulletin(bulletin).rstrip())


def list_open_alerts(as_json: AsJson = False) -> None:
    """List the open alerts, newest first."""
    from smogcast.application.bulletins import read_open_alerts

    alerts, columns = read_open_alerts(load_settings()), {"id", "rule", "station", "headline"}
    rows = [alert.model_dump(mode="json", include=None if as_json else columns) for alert in alerts]
    print_table(rows, as_json)
    if not rows:
        echo("No alert is open.", err=True)


def cancel_alert(
    alert_id: Annotated[str, Argument(metavar="ID", help="An `id` or `episode`. See `alerts`.")],
    note: Note,
    author: Author = None,
    as_json: AsJson = False,
) -> None:
    """Cancel an open pollution alert, and publish the closing message."""
    from smogcast.application import bulletins

    alert = bulletins.cancel_alert(load_settings(), alert_id, author or getpass.getuser(), note)
    echo(alert.model_dump_json() if as_json else f"{alert.headline}\n{alert.description}")
