"""The commands that copy stored data."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, cast

from typer import Argument, BadParameter, Option, echo

from smogcast.cli import options
from smogcast.cli.options import create_local_time_option, load_settings, split_commas
from smogcast.domain.variables import POLLUTANTS, Pollutant


def export_rows(
    table: Annotated[
        Literal["readings", "forecasts", "daily", "verification", "alerts", "bulletins"],
        Argument(
            metavar="TABLE",
            help="readings, forecasts (a row for each lead), daily (a row for each forecast day), "
            "verification (forecasts beside their observations), alerts or bulletins.",
        ),
    ],
    output_path: Annotated[
        Path | None,
        Option("--out", dir_okay=False, help="A .csv or .parquet file. Default: CSV on stdout."),
    ] = None,
    start_time: Annotated[
        datetime | None, create_local_time_option("--from", "The first hour, or the first origin.")
    ] = None,
    end_time: Annotated[
        datetime | None, create_local_time_option("--to", "The last hour, or the last origin.")
    ] = None,
    stations: options.StationFilter = None,
    pollutants: Annotated[
        list[str] | None, Option("--pollutant", help="Select this pollutant. Repeatable.")
    ] = None,
    leads: Annotated[
        list[int] | None, Option("--lead", min=1, help="Select this lead in hours. Repeatable.")
    ] = None,
) -> None:
    """Export archived readings, forecasts, alerts or bulletins as CSV or Parquet."""
    from smogcast.application.export import export_table, resolve_export_time
    from smogcast.archive.export import Selection

    names = [name.lower() for name in split_commas(pollutants) or ()]
    if unknown_names := set(names) - set(POLLUTANTS):
        raise BadParameter(f"--pollutant={min(unknown_names)!r} is not in {', '.join(POLLUTANTS)}")
    selected = cast(list[Pollutant], names) or None
    settings = load_settings()
    period = start_time, end_time
    first, last = (resolve_export_time(time, settings, table, stations) for time in period)
    selection = Selection(first, last, stations or None, selected, leads or None)
    row_count = export_table(settings, table, selection, output_path)
    if output_path:
        echo(f"Exported {row_count:,} rows to {output_path}.")


def back_up_deployment(
    path: Annotated[Path, Argument(dir_okay=False, help="The file to create, such as backup.tar.")],
    include_secrets: Annotated[
        bool, Option("--include-secrets", help="Also store smogcast.toml, with its credentials.")
    ] = False,
) -> None:
    """Save the archive, the models, the stations and the open alerts, while the daemon runs."""
    from smogcast.application.backup.creation import create_backup

    create_backup(load_settings(), path, include_secrets=include_secrets)
    echo(f"Wrote {path}: {path.stat().st_size / 1e6:,.1f} MB.")


def restore_deployment(
    path: Annotated[Path, Argument(exists=True, dir_okay=False, help="A file from `backup`.")],
    replace: Annotated[
        bool, Option("--replace", help="Move existing data aside instead of refusing.")
    ] = False,
    keep_topics: Annotated[
        bool, Option("--keep-topics", help="Restore only the files. The topics are intact.")
    ] = False,
    verify: Annotated[
        bool, Option("--verify", help="Only check that the backup is complete and undamaged.")
    ] = False,
) -> None:
    """Restore a backup, while the daemon is stopped."""
    from smogcast.application.backup.container import open_backup
    from smogcast.application.backup.restoration import restore_backup

    if verify:
        with open_backup(path) as backup:
            backup.verify_members()
        echo(f"{path} is intact: {len(backup.manifest.checksums):,} files.")
        return
    for step in restore_backup(load_settings(), path, replace=replace, keep_topics=keep_topics):
        echo(step)
