"""The `smogcast` command, and the public name of each subcommand."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import BadParameter, Context, Exit, Option, Typer, echo

from smogcast.application.lifecycle import UsageError, exit_on_error
from smogcast.cli.commands import (
    archive,
    bulletins,
    daemon,
    demo,
    ingest,
    models,
    offline,
    read,
    replay,
    stations,
    topics,
)
from smogcast.runtime.processes import limit_garbage_collection

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("alerts")(bulletins.list_open_alerts)
app.command("backtest")(offline.run_backtest)
app.command("backup")(archive.back_up_deployment)
app.command("bulletin")(bulletins.print_bulletins)
app.command("cancel")(bulletins.cancel_alert)
app.command("demo")(demo.run_demo)
app.command("doctor")(daemon.run_diagnostics)
app.command("export")(archive.export_rows)
app.command("forecast")(offline.print_forecasts)
app.command("init")(ingest.initialize_directory)
app.command("override")(bulletins.override_category)
app.command("read")(read.print_readings)
app.command("recover")(daemon.run_recovery)
app.command("rejected")(topics.list_rejections)
app.command("replay")(replay.replay_readings)
app.command("restore")(archive.restore_deployment)
app.command("retrain")(models.run_retraining)
app.command("run")(daemon.start_daemon)
app.command("services")(daemon.run_services)
app.command("skill")(models.show_skill_scores)
app.command("status")(daemon.show_status)
app.command("tail")(topics.tail_topic)
app.command("train")(offline.run_training)
app.command("undelivered")(topics.list_undelivered_alerts)
app.add_typer(ingest.app, name="ingest")
app.add_typer(models.app, name="models")
app.add_typer(stations.app, name="stations")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        echo(f"smogcast {version('smogcast')}")
        raise Exit


@contextmanager
def _translate_usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise BadParameter(str(error)) from None


@app.callback()
def _configure_process(
    context: Context,
    _: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Streaming 48-hour air-quality forecasts. Start with `smogcast demo`."""
    context.with_resource(_translate_usage_errors())
    limit_garbage_collection()
    if context.invoked_subcommand != "read":  # `read` logs nothing, and skips the slow import.
        from smogcast.runtime.logging_config import configure_logging

        configure_logging()


def main() -> None:
    atexit.register(gc.freeze)  # Skips the full collection at interpreter shutdown.
    with exit_on_error():
        app()
