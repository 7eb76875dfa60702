"""The terminal summary of a verification report."""

from typing import Any

import pandas as pd
from typer import echo

from smogcast.cli.output import print_table
from smogcast.forecasting.evaluation.report import STATISTIC_LABELS, Report
from smogcast.forecasting.evaluation.verification import Grouping


def _list_rows(table: pd.DataFrame) -> list[Any]:
    """Return the rows as mappings, with None for NaN."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _print_section(heading: str, rows: list[Any]) -> None:
    if rows:
        echo(heading)
        print_table(rows)
        echo()


def _list_episode_rows(report: Report) -> list[Any]:
    """Return a row per threshold, with the hits and false alarms of each method's median."""
    table, rows = report.exceedances, []
    is_own = (table["method"] == report.verification.reference) & (table["warning"] == "q75")
    for threshold, group in table[table["warning"].isin(["q50", "value"]) | is_own].groupby(
        "threshold"
    ):
        row = {"above": f"{threshold:g}", "cases": int(group["exceedances"].iloc[0])}
        for item in group.to_dict("records"):
            name = item["method"] + " q75" * (item["warning"] == "q75")
            row[name] = f"{item['hits']} ({item['false_alarms']} false)"
        rows.append(row)
    return rows


def _print_summary(report: Report) -> None:
    scores, tomorrow = report.scores, f"tomorrow's {STATISTIC_LABELS[report.statistic]}"
    for period, heading in ("hourly", "Each hour"), ("tomorrow", tomorrow.capitalize()):
        table = scores[scores["period"] == period].drop(columns="period")
        _print_section(f"{heading}, in µg/m³:", _list_rows(table))
    heading = f"{report.verification.reference} minus each method, with a 95% interval:"
    _print_section(heading, _list_rows(report.differences.drop(columns="days")))
    _print_section(f"Episodes: cases detected, by {tomorrow}:", _list_episode_rows(report))
    if report.alerts:
        _print_section(f"{report.alerts.description}:", _list_rows(report.alerts.table))


def print_report(report: Report, grouping: Grouping | None, as_json: bool = False) -> None:
    """Print the summary, or the scores of each group, and then the caveats."""
    if grouping or as_json:
        table = report.tabulate_groups(grouping) if grouping else report.scores
        print_table(_list_rows(table), as_json)
        if grouping == "area" and table.empty:
            echo("No scored station has an `area` in the stations file.", err=True)
    else:
        _print_summary(report)
    for caveat in report.caveats:
        echo(caveat, err=as_json)
