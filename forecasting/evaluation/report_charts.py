"""The charts of the verification report. Call these inside `apply_style`."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any, Final

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator, PercentFormatter

from smogcast.domain.timestamps import HOUR
from smogcast.forecasting.evaluation import plotting
from smogcast.forecasting.evaluation.cases import BASELINES, get_median
from smogcast.forecasting.evaluation.plotting import add_legend, create_panels
from smogcast.forecasting.evaluation.verification import Verification

WIDTH_INCHES: Final = 10
EPISODE_COUNT: Final = 4
_COMPARISON_COLOURS: Final = ("#d55e00", "#009e73", "#b5539c", "#b08a00", "#56b4e9")

type Styles = dict[str, dict[str, Any]]


def assign_styles(methods: Iterable[str]) -> Styles:
    """Return each method's line style. The first method is the reference."""
    reference, *others = methods
    dashes, colours = dict(zip(BASELINES, ("--", ":"), strict=True)), cycle(_COMPARISON_COLOURS)
    styles: Styles = {reference: {"color": plotting.FORECAST_COLOUR, "lw": 2.2}}
    for name in others:
        colour = plotting.MUTED_COLOUR if name in dashes else next(colours)
        styles[name] = {"color": colour, "lw": 1.5, "ls": dashes.get(name, "-")}
    return {name: style | {"label": name} for name, style in styles.items()}


def draw_leads(by_lead: pd.DataFrame, styles: Styles) -> Figure:
    errors, coverage = panels = create_panels(2, 2, WIDTH_INCHES, 2.9)
    coverage.axhline(0.8, color=plotting.MUTED_COLOUR, lw=0.8)
    for method, rows in by_lead.groupby("method", sort=False):
        errors.plot(rows["lead"], rows["mae"], **styles[str(method)])
        coverage.plot(rows["lead"], rows["coverage_80"], **styles[str(method)])
    errors.set(title="Mean absolute error, µg/m³", ylim=(0, None))
    coverage.set(title="Observations within the 80% range", ylim=(0, 1))
    coverage.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in panels:
        axes.set(xlabel="Lead, hours", xlim=(0, by_lead["lead"].max()))
        axes.xaxis.set_major_locator(MultipleLocator(12))
        axes.grid(axis="y", alpha=0.3)
    return add_legend(panels)


def draw_reliability(reliability: pd.DataFrame, styles: Styles) -> Figure:
    """Draw a panel for each threshold. A marker's area grows with its number of cases."""
    groups = reliability.groupby("threshold")
    column_count = max(3, min(len(groups), 4))
    panels = create_panels(len(groups), column_count, WIDTH_INCHES, WIDTH_INCHES / column_count)
    for axes, (threshold, bins) in zip(panels, groups, strict=True):
        axes.plot([0, 1], [0, 1], color=plotting.MUTED_COLOUR, lw=0.8)
        for method, rows in bins.groupby("method", sort=False):
            points, style = (rows["probability"], rows["frequency"]), styles[str(method)]
            axes.plot(*points, **style)
            sizes = 10 + 120 * np.sqrt(rows["cases"] / rows["cases"].sum())
            axes.scatter(*points, sizes, style["color"], ec="white", zorder=3, clip_on=False)
        axes.set(title=f"Above {threshold:g} µg/m³", xlabel="Forecast probability", aspect=1)
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter(PercentFormatter(1))
    panels[0].set_ylabel("Observed frequency")
    return add_legend(panels)


def draw_episodes(
    verification: Verification, severity: np.ndarray, styles: Styles
) -> Figure | None:
    """Draw the origins of highest `severity` that are at least four days apart, if any."""
    cases, sample, rows = verification.cases, verification.hourly, list[int]()
    severity = np.where(np.isfinite(sample.observed).mean(axis=1) >= 0.5, severity, -np.inf)
    while len(rows) < EPISODE_COUNT and severity.max() > -np.inf:
        rows.append(int(severity.argmax()))
        severity[np.abs(cases.origins - cases.origins[rows[-1]]) < 96 * HOUR] = -np.inf
    if not rows:
        return None
    panels = create_panels(len(rows), 2, WIDTH_INCHES, 2.3)
    leads = np.arange(cases.observed.shape[1]) + 1
    for axes, row in zip(panels, rows, strict=True):
        for method, forecast in sample.forecasts.items():
            if method == verification.reference and forecast.shape[-1] > 1:
                plotting.draw_quantiles(axes, leads, forecast[row])
            elif method not in BASELINES:
                axes.plot(leads, get_median(forecast[row]), **styles[method])
        axes.plot(leads, cases.observed[row], color=plotting.TEXT_COLOUR, lw=1.3, label="observed")
        origin = plotting.format_minute(cases.origins[row])
        axes.set_title(f"{cases.stations[row][:30]}, from {origin}")
        axes.set(ylabel="µg/m³", xlim=(0, len(leads)), ylim=(0, None))
        axes.xaxis.set_major_locator(MultipleLocator(12))
        axes.xaxis.set_major_formatter("{x:.0f} h")
    return add_legend(panels)
