"""The commands about stations."""

import json
import time
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Final

from typer import Argument, BadParameter, Option, Typer, echo

from smogcast.cli import options
from smogcast.cli.output import print_table
from smogcast.domain.variables import Pollutant

if TYPE_CHECKING:
    from smogcast.application.stations import StationAdministrator

app = Typer(no_args_is_help=True, help="Inspect and change a running daemon's stations.")
StationArgument = Annotated[str, Argument(metavar="STATION", help="A station id.")]
END_OF_TIME: Final = 7_258_118_399
"""The last second of 2199, which is the last year that an event can have."""


def _open_administrator() -> closing[StationAdministrator]:
    from smogcast.application.stations import StationAdministrator

    return closing(StationAdministrator(options.load_settings()))


def _report_result(is_applied: bool, description: str) -> None:
    echo(description if is_applied else "Queued. The forecaster has not applied the command yet.")


@app.command("list")
def list_stations(
    include_inactive: Annotated[
        bool, Option("--all", help="Add retired and renamed ids, and listed stations without data.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """List the stations, with their status and latest forecast."""
    with _open_administrator() as administrator:
        rows = administrator.list_stations(include_inactive=include_inactive)
    print_table(rows, as_json)
    if not rows:
        echo("No station has sent a reading.", err=True)


@app.command("show")
def show_station(
    station_id: StationArgument,
    pollutant: Annotated[
        Pollutant | None,
        Option("--pollutant", case_sensitive=False, help="Default: the setting `pollutants`."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a station's latest forecast, or why it has none."""
    with _open_administrator() as administrator:
        fields = administrator.describe_station(station_id, pollutant)
    if as_json:
        echo(json.dumps(fields, ensure_ascii=False))
        return
    for name, entry in fields.pop("forecasts").items():
        is_forecast = "origin" in entry
        fields[name] = f"from {entry['origin']}" if is_forecast else f"none: {entry['reason']}"
    rows = [
        {"field": name, "value": ", ".join(value) if isinstance(value, list) else str(value)}
        for name, value in fields.items()
        if value not in (None, [])
    ]
    print_table(rows)


@app.command("rename")
def rename_station(
    old_id: Annotated[str, Argument(metavar="OLD", help="The current id.")],
    new_id: Annotated[str, Argument(metavar="NEW", help="The new id.")],
    merge: Annotated[bool, Option("--merge", help="Allow a NEW that has readings.")] = False,
) -> None:
    """Change a station's id and keep its history. Later readings for OLD count for NEW."""
    with _open_administrator() as administrator:
        is_applied = administrator.rename_station(old_id, new_id, merge=merge)
    _report_result(is_applied, f"Renamed {old_id!r} to {new_id!r}.")


@app.command("retire")
def retire_station(station_id: StationArgument) -> None:
    """Remove a station from the lists, close its alerts and reject its readings."""
    with _open_administrator() as administrator:
        is_applied = administrator.retire_station(station_id)
    _report_result(is_applied, f"Retired {station_id!r}. Its archived history is unchanged.")


@app.command("maintenance")
def set_maintenance(
    station_id: StationArgument,
    start: Annotated[int | None, options.create_time_option("--from", "Default: now.")] = None,
    end: Annotated[
        int | None, options.create_time_option("--until", "Required, except with --cancel.")
    ] = None,
    cancel: Annotated[bool, Option("--cancel", help="Unmask the period instead.")] = False,
) -> None:
    """Mask a station's readings for a past or future period, and mute its alerts."""
    if end is None and not cancel:
        raise BadParameter("--until is required, except with --cancel")
    period = int(time.time()) if start is None else start, END_OF_TIME if end is None else end
    with _open_administrator() as administrator:
        is_applied = administrator.set_maintenance(station_id, *period, cancel=cancel)
    _report_result(
        is_applied, f"{'Unmasked' if cancel else 'Masked'} the period of {station_id!r}."
    )


@app.command("reset")
def reset_station(station_id: StationArgument) -> None:
    """Empty a station's window, or reactivate a retired or former id. The archive is unchanged."""
    with _open_administrator() as administrator:
        is_applied = administrator.reset_station(station_id)
    _report_result(is_applied, f"Reset {station_id!r}. It is forecast after 24 hourly readings.")
