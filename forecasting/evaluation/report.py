"""The verification report of a backtest or of published forecasts, as tables and as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Final

import numpy as np
import pandas as pd

from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.arrays import compute_nanmean
from smogcast.domain.averaging import Statistic
from smogcast.domain.variables import LABELS, Pollutant
from smogcast.forecasting.evaluation import exceedances
from smogcast.forecasting.evaluation.alert_scores import AlertScores
from smogcast.forecasting.evaluation.verification import Grouping, Verification
from smogcast.forecasting.inference.dataframes import find_rated_statistic

STATISTIC_LABELS: Final = {
    "mean": "mean",
    "max_8h": "highest 8-hour mean",
    "max_1h": "highest hour",
}
MAX_GROUP_ROWS: Final = 200
MIN_BIN_CASES: Final = 5
"""Smaller bins are left out of the reliability diagram."""


@dataclass(frozen=True)
class Report:
    """Scores of several methods on the same cases. Concentrations and errors are in µg/m³.

    docs/guides/verification.md describes the tables' columns.
    """

    title: str
    pollutant: Pollutant
    statistic: Statistic
    """Of tomorrow's hours."""
    index: AirQualityIndex
    thresholds: Sequence[float]
    verification: Verification
    weather_fraction: float
    """Of the forecasts that had a weather forecast."""
    alerts: AlertScores | None
    caveats: list[str]

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Errors and coverage, by `period` (`hourly` or `tomorrow`) and `method`."""
        return self.verification.tabulate_scores()

    @cached_property
    def differences(self) -> pd.DataFrame:
        """The model's score minus each other method's, with 95% intervals."""
        return self.verification.tabulate_differences()

    @cached_property
    def exceedances(self) -> pd.DataFrame:
        """Hits and false alarms for tomorrow, by `threshold`, `method` and `warning` level."""
        return exceedances.tabulate_exceedances(self.verification.tomorrow, self.thresholds)

    @cached_property
    def reliability(self) -> pd.DataFrame:
        """The observed `frequency` of exceedances, in bins of forecast `probability`."""
        return exceedances.tabulate_reliability(self.verification.tomorrow, self.thresholds)

    @cached_property
    def categories(self) -> pd.DataFrame:
        """Tomorrow's confusion matrices. Empty unless the index rates `statistic`."""
        index, sample = self.index, self.verification.tomorrow
        if self.statistic != find_rated_statistic(index, self.pollutant):
            return pd.DataFrame(columns=exceedances.CATEGORY_COLUMNS)
        names, scale = [band.name for band in index.bands], index.get_scale(self.pollutant)
        return exceedances.tabulate_categories(sample, names, scale.compute_levels)

    def tabulate_groups(self, grouping: Grouping) -> pd.DataFrame:
        """Return the columns of `scores` for each lead, station, area, month or day."""
        return self.verification.tabulate_groups(grouping)

    def render_html(self) -> str:
        """Return a self-contained page, without scripts. This imports Matplotlib."""
        from smogcast.forecasting.evaluation.plotting import format_minute, render_page

        verification, cases = self.verification, self.verification.cases
        is_pm25_mean = (self.pollutant, self.statistic) == ("pm25", "mean")
        groupings: tuple[Grouping, ...] = ("area", "station", "month")
        return render_page(
            "report.html",
            report=self,
            reference=verification.reference,
            pollutant=LABELS[self.pollutant],
            statistic=STATISTIC_LABELS[self.statistic],
            forecast_count=len(cases.origins),
            station_count=len(set(cases.stations)),
            first_origin=format_minute(cases.origins.min()),
            last_origin=format_minute(cases.origins.max()),
            groups={name: _pivot_groups(self.tabulate_groups(name), name) for name in groupings},
            max_group_rows=MAX_GROUP_ROWS,
            matrices=self._list_matrices(),
            colours={band.name: band.colour for band in self.index.bands},
            indicators=verification.compute_fairmode_indicators() if is_pm25_mean else None,
            charts=self._draw_charts(),
        )

    def save_html(self, output_path: str | PathLike[str]) -> None:
        Path(output_path).parent.mkdir(parents=True, exist_ok=True)
        Path(output_path).write_text(self.render_html(), encoding="utf-8")

    def _list_matrices(self) -> list[dict[str, Any]]:
        matrices = []
        for method, rows in self.categories.groupby("method", sort=False):
            names = rows["observed"].unique().tolist()
            counts = rows["cases"].to_numpy().reshape(len(names), -1)
            accuracy = counts.trace() / counts.sum()
            matrices.append({"method": method, "names": names, "counts": counts, "right": accuracy})
        return matrices

    def _draw_charts(self) -> dict[str, str]:
        from smogcast.forecasting.evaluation import plotting, report_charts

        verification, hourly, figures = self.verification, self.verification.hourly, {}
        styles = report_charts.assign_styles(verification.methods)
        reliability = self.reliability[self.reliability["cases"] >= MIN_BIN_CASES]
        reliability = reliability[reliability.groupby("threshold")["cases"].transform("size") > 1]
        with plotting.apply_style():
            if hourly.count and verification.reference in hourly.forecasts:
                figures["leads"] = report_charts.draw_leads(self.tabulate_groups("lead"), styles)
                errors = hourly.compute_losses(verification.reference)["mae"]
                for name, values in ("episodes", hourly.observed), ("errors", errors):
                    severity = np.nan_to_num(compute_nanmean(values, axis=1))
                    if figure := report_charts.draw_episodes(verification, severity, styles):
                        figures[name] = figure
            if len(reliability):
                figures["reliability"] = report_charts.draw_reliability(reliability, styles)
            return {name: plotting.encode_figure(figure) for name, figure in figures.items()}


def _pivot_groups(groups: pd.DataFrame, grouping: Grouping) -> dict[Any, dict[str, Any]]:
    """Map each group and period to its rows of `groups`, by method."""
    pivoted: dict[Any, dict[str, Any]] = {}
    for row in groups.to_dict("records"):
        pivoted.setdefault(row[grouping], {}).setdefault(row["period"], {})[row["method"]] = row
    return pivoted
