"""The commands about the daemon's models: `models`, `retrain` and `skill`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final, Literal

from typer import Argument, Option, Typer, echo

from smogcast.application import lifecycle
from smogcast.cli import options
from smogcast.cli.options import (
    AsJson,
    PollutantName,
    TargetPollutant,
    create_time_option,
    load_settings,
)
from smogcast.cli.output import print_table
from smogcast.domain.variables import Pollutant

if TYPE_CHECKING:
    from smogcast.model_store.store import ModelStore

app = Typer(help="Inspect the model store, and select the serving version.", no_args_is_help=True)
OptionalVersion = Annotated[str | None, Argument(help="A version. Default: the champion.")]
Reason = Annotated[str, Option("--reason", help="The reason to record in the decision log.")]
DEFAULT_REASON: Final = "by command"


def _open_store(pollutant: Pollutant, version: str | None = None) -> ModelStore:
    from smogcast.application.models import find_model_store

    return find_model_store(load_settings(), version, pollutant)


def _print_champion(store: ModelStore) -> None:
    state = store.read_state()
    if (serving := store.find_serving_version(state)) != state.champion:
        echo(f"{state.champion} is damaged and cannot serve. See `smogcast models history`.")
    echo(f"The champion is {serving}." if serving else "There is no champion that can serve.")
    if state.pinned:
        echo(f"{state.pinned} is pinned: automatic promotion is off until `models pin --off`.")


@app.command("list")
def list_versions(pollutant: PollutantName = "pm25", as_json: AsJson = False) -> None:
    """List the versions, oldest first."""
    from smogcast.model_store.store import list_version_statuses

    rows = []
    for manifest, status in list_version_statuses(_open_store(pollutant)):
        labels = [flag.replace("_", " ") for flag, is_set in status._asdict().items() if is_set]
        last_day = max((f"{span.last:%Y-%m-%d}" for span in manifest.trained_on), default=None)
        row = {"version": manifest.name, "status": ", ".join(labels), "trained_until": last_day}
        scores = {name: manifest.scores.get(name) for name in ("pinball", "champion_pinball")}
        rows.append(row | {"parent": manifest.parent} | scores)
    print_table(rows, as_json)


@app.command("history")
def list_decisions(pollutant: PollutantName = "pm25", as_json: AsJson = False) -> None:
    """List the decisions and their reasons, oldest first."""
    rows = [
        {
            "time": f"{decision.time:%Y-%m-%dT%H:%M:%SZ}",
            "as_of": decision.as_of and f"{decision.as_of:%Y-%m-%dT%H:%MZ}",
            "trigger": decision.trigger,
            **decision.model_dump(include={"action", "version", "reason"}),
        }
        for decision in _open_store(pollutant).read_decisions()
    ]
    print_table(rows, as_json)


@app.command("show")
def show_version(name: OptionalVersion = None, pollutant: PollutantName = "pm25") -> None:
    """Print a version's manifest and decisions as JSON."""
    from smogcast.application.models import describe_version

    description = describe_version(_open_store(pollutant, name), name)
    echo(json.dumps(description, indent=2, ensure_ascii=False))


@app.command("add")
def add_version(
    directory: Annotated[str, Argument(metavar="DIR", help="Output of `train`, or `starter`.")],
    pollutant: TargetPollutant = None,
    reason: Reason = DEFAULT_REASON,
) -> None:
    """Copy a model into the store, and print its name. It does not serve until promoted."""
    from smogcast.application.models import add_model

    echo(add_model(load_settings(), directory, reason, pollutant))


@app.command("promote")
def promote_champion(
    name: Annotated[str, Argument(help="A version from `models list`.")],
    reason: Reason = DEFAULT_REASON,
) -> None:
    """Make a version the champion, bypassing the promotion gate."""
    from smogcast.model_store.promotion import promote_version

    promote_version(store := _open_store("pm25", name), name, reason)
    _print_champion(store)


@app.command("rollback")
def restore_champion(pollutant: PollutantName = "pm25", reason: Reason = DEFAULT_REASON) -> None:
    """Restore the previous champion."""
    from smogcast.model_store.promotion import roll_back_champion

    roll_back_champion(store := _open_store(pollutant), reason)
    _print_champion(store)


@app.command("pin")
def pin_champion(
    name: OptionalVersion = None,
    unpin: Annotated[bool, Option("--off", help="Remove the pin.")] = False,
    pollutant: PollutantName = "pm25",
    reason: Reason = DEFAULT_REASON,
) -> None:
    """Make a version the champion, and suspend automatic promotion and rollback."""
    from smogcast.application.models import set_pin

    set_pin(store := _open_store(pollutant, name), name, reason, pinned=not unpin)
    _print_champion(store)


def run_retraining(
    as_of: Annotated[
        int | None, create_time_option("--as-of", "Ignore later data. Default: the latest hour.")
    ] = None,
    pollutant: PollutantName = "pm25",
) -> None:
    """Fine-tune on the archive now, and promote the result if it passes the gate."""
    from smogcast.application.models import retrain_model

    decision = retrain_model(load_settings(), pollutant, as_of, lifecycle.install_stop_handler())
    echo(f"{' '.join(filter(None, (decision.action, decision.version)))}: {decision.reason}")


def show_skill_scores(
    group_by: Annotated[
        Literal["model", "station", "lead", "day", "area", "month"],
        Option("--by", help="The grouping of the rows."),
    ] = "model",
    days: Annotated[int, Option("--days", min=1, help="Score this many latest days.")] = 30,
    station_ids: options.StationFilter = None,
    version: Annotated[
        str | None, Option("--model", help="Select this version, or `champion`.")
    ] = None,
    pollutant: PollutantName = "pm25",
    output_path: Annotated[
        Path | None, Option("--out", help="Write the verification report to this .html file.")
    ] = None,
    comparisons: options.Comparisons = None,
    interval_hours: Annotated[
        int | None,
        Option(
            "--every",
            min=1,
            help="Hours between scored origins. Default: the issue times of the --compare files, "
            "or 1.",
        ),
    ] = None,
    thresholds: options.Thresholds = None,
    statistic: options.DailyStatistic = None,
    index_name: options.IndexName = None,
    as_json: AsJson = False,
) -> None:
    """Score the published forecasts against the observations, beside other forecasts."""
    from smogcast.application.models import resolve_version
    from smogcast.application.monitoring import open_scored_archive
    from smogcast.archive.skill_scores import compute_skill

    if output_path:
        options.validate_output_path(output_path, [".html"])
    compared_paths, settings = (
        options.parse_comparisons(comparisons),
        load_settings(index=index_name),
    )
    version, pollutant = resolve_version(settings, version, pollutant)
    archive = open_scored_archive(settings)
    report_options = output_path, comparisons, interval_hours, thresholds, statistic, index_name
    if group_by == "area" or group_by == "month" or any(report_options):
        from smogcast.application.live_verification import SkillRequest, verify_published_forecasts
        from smogcast.application.verification import VerificationOptions
        from smogcast.cli.verification_output import print_report

        scoring = VerificationOptions(compared_paths, thresholds or (), statistic)
        request = SkillRequest(days, station_ids, version, pollutant, interval_hours, scoring)
        report = verify_published_forecasts(archive, settings, request)
        print_report(report, None if group_by == "model" else group_by, as_json)
        if output_path:
            report.save_html(output_path)
            echo(f"Wrote a report to {output_path}.", err=as_json)
        return
    scores = compute_skill(archive, group_by, days, station_ids, version, pollutant=pollutant)
    if not scores:
        echo(f"No matching forecast in {archive.directory} has been scored yet.", err=True)
    rows = [dict(zip((group_by, *score._fields[1:]), score, strict=True)) for score in scores]
    print_table(rows, as_json)
