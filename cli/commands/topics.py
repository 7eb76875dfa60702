"""The commands that read topics: `tail`, `rejected` and `undelivered`."""

from collections import Counter
from contextlib import closing
from typing import Annotated, Literal

from typer import Argument, BadParameter, Exit, Option, echo

from smogcast.application import lifecycle
from smogcast.cli import options
from smogcast.cli.options import create_time_option, load_settings
from smogcast.cli.output import print_lines, print_table


def tail_topic(
    topic: Annotated[str, Argument(help="forecasts, alerts, bulletins, rejected or readings.")],
    from_start: Annotated[bool, Option("--from-start", help="Start at the oldest record.")] = False,
    exit_at_end: Annotated[bool, Option("--exit", help="Exit at the end of the topic.")] = False,
) -> None:
    """Follow a topic, and print its records as JSON Lines."""
    from smogcast.application.monitoring import follow_topic

    batches = follow_topic(load_settings(), topic, from_start=from_start, stop_at_end=exit_at_end)
    stop = None
    with closing(batches):
        for values in batches:
            # Installed only now, so that Ctrl-C can still interrupt a connection attempt.
            stop = stop or lifecycle.install_stop_handler()
            print_lines(value.replace(b"\n", b" ") for value in values)
            if stop.is_set():
                break


def list_rejections(
    group_by: Annotated[
        Literal["reason", "station"], Option("--by", help="The grouping of the rows.")
    ] = "reason",
    station_ids: options.StationFilter = None,
    reason_text: Annotated[str, Option("--reason", help="Select reasons with this text.")] = "",
    since: Annotated[int | None, create_time_option("--since", "Skip older rejections.")] = None,
    print_messages: Annotated[
        bool, Option("--messages", help="Print the unapplied messages, to fix for `ingest stdin`.")
    ] = False,
    resend: Annotated[bool, Option("--resend", help="Resend the unapplied messages.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Summarize the messages that the forecaster rejected, or resend them."""
    from smogcast.application import rejections

    if print_messages and resend:
        raise BadParameter("give --messages or --resend, not both")
    settings = load_settings()
    selected = rejections.read_rejections(settings, station_ids, reason_text, since)
    if print_messages:
        messages = rejections.list_unapplied_messages(selected)
        print_lines(b" ".join(message.splitlines()) for message in messages)
    elif resend:
        messages = rejections.list_unapplied_messages(selected)
        sent_count = rejections.resend_messages(settings, messages)
        echo(f"Resent {sent_count:,}.")
        if invalid_count := len(messages) - sent_count:
            echo(f"Skipped {invalid_count:,} that are still invalid. --messages prints them.")
    elif rows := rejections.summarize_rejections(selected, group_by):
        print_table(rows, as_json)
    else:
        echo("No rejected message matches.", err=True)


def list_undelivered_alerts(
    receivers: Annotated[
        list[str] | None, Option("--receiver", help="Select this receiver. Repeatable.")
    ] = None,
    station_ids: options.StationFilter = None,
    alert_ids: Annotated[
        list[str] | None, Option("--id", help="Select the alert with this id. Repeatable.")
    ] = None,
    resend: Annotated[
        bool, Option("--resend", help="Resend the alerts. Exits with 1 if any stays undelivered.")
    ] = False,
    include_superseded: Annotated[
        bool, Option("--include-superseded", help="Also resend alerts that a newer one replaced.")
    ] = False,
    discard: Annotated[bool, Option("--discard", help="Delete the alerts unsent.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """List the alerts that a receiver refused or that expired undelivered, or resend them."""
    from smogcast.application import dead_letters
    from smogcast.daemon.delivery.redelivery import ResendOutcome

    if resend and discard:
        raise BadParameter("give --resend or --discard, not both")
    if include_superseded and not resend:
        raise BadParameter("--include-superseded requires --resend")
    settings, selection = load_settings(), dead_letters.Filter(receivers, station_ids, alert_ids)
    if resend:
        rows = [*dead_letters.resend_alerts(settings, selection, include_superseded)]
    else:
        rows = [*dead_letters.list_alerts(settings, selection, discard)]
    print_table(rows, as_json)
    if not rows:
        echo("No undelivered alert matches.", err=True)
    elif discard:
        echo(f"Discarded {len(rows):,}.", err=True)
    elif resend:
        counts = Counter(row["outcome"] for row in rows)
        delivered_count = counts[ResendOutcome.DELIVERED] + counts[ResendOutcome.OUT_OF_ORDER]
        echo(f"Delivered {delivered_count:,} of {len(rows):,}.", err=True)
        if counts[ResendOutcome.SUPERSEDED]:
            echo("Superseded alerts need --include-superseded, or --discard.", err=True)
        if delivered_count < len(rows):
            raise Exit(1)
