"""Plots of the latest forecasts, on the bands of an air-quality index."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from itertools import pairwise
from pathlib import Path
from textwrap import fill
from typing import Any, Final
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.errors import ConfigurationError
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.timestamps import load_timezone
from smogcast.domain.variables import LABELS
from smogcast.forecasting.evaluation import plotting
from smogcast.forecasting.evaluation.report import STATISTIC_LABELS
from smogcast.forecasting.inference import dataframes
from smogcast.forecasting.inference.dataframes import PLOT_SUFFIXES
from smogcast.forecasting.inference.offline import find_stale_stations

MAX_PANEL_COUNT: Final = 12
PAST_HOURS: Final = 48
TITLE_PAD_POINTS: Final = 46
"""Leaves room for three lines of a day's label."""
_HOUR: Final = timedelta(hours=1)

type Message = Mapping[str, Any]


def _draw_bands(axes: Axes, index: AirQualityIndex, message: Message, top: float) -> None:
    edges = [0, *index.get_upper_bounds(message["pollutant"]), np.inf]
    labels = {}
    for band, (lower, upper) in zip(index.bands, pairwise(np.minimum(edges, top)), strict=False):
        axes.axhspan(lower, upper, color=band.colour, alpha=0.16, lw=0, zorder=0)
        if upper - lower > 0.04 * top:
            labels[(lower + upper) / 2] = band.name
    right = axes.secondary_yaxis("right")
    right.set_yticks([*labels], [*labels.values()], fontsize=8)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)


def _draw_days(axes: Axes, index: AirQualityIndex, message: Message) -> None:
    """Draw the value that rates each day, and name its category above the panel."""
    statistic = dataframes.find_rated_statistic(index, message["pollutant"]) or "mean"
    statistic = statistic if statistic in message["daily"] else "mean"
    medians = dataframes.get_daily_quantiles(message, statistic)["q50"]
    timezone, bands = (
        load_timezone(message["daily"]["timezone"]),
        dataframes.rate_days(message, index),
    )
    for text, median, band in zip(message["daily"]["dates"], medians, bands, strict=True):
        day = date.fromisoformat(text)
        start, end = (datetime.combine(day + timedelta(i), time(), timezone) for i in (0, 1))
        span = dates.date2num([start, end])  # type: ignore[no-untyped-call]
        label = f"day's {STATISTIC_LABELS[statistic]}"
        axes.plot(span, [median] * 2, color="#8a2b0f", lw=1.6, ls=(0, (4, 2)), label=label)
        colour = band.colour if band else plotting.MUTED_COLOUR
        position: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.fill_between(
            span + np.array([0.01, -0.01]), 1.01, 1.035, color=colour, lw=0, **position
        )
        name = fill(band.name, 88 // (len(medians) + 2), break_long_words=False) if band else ""
        text = f"{day:%a} {day.day}: {median:.0f} µg/m³\n{name}".strip()
        axes.text(span.mean(), 1.05, text, ha="center", va="bottom", fontsize=8.5, **position)


def _draw_panel(
    axes: Axes, message: Message, readings: pd.DataFrame, index: AirQualityIndex, notes: list[str]
) -> None:
    origin, pollutant = datetime.fromisoformat(message["origin"]), message["pollutant"]
    timezone = load_timezone(message["daily"]["timezone"])
    quantiles = np.array([message["quantiles"][name] for name in QUANTILE_NAMES], np.float32).T
    times = pd.date_range(origin - PAST_HOURS * _HOUR, origin + len(quantiles) * _HOUR, freq="h")
    observed = readings.set_index("time")[pollutant].reindex(times)
    plotting.draw_quantiles(axes, times[PAST_HOURS + 1 :], quantiles)
    if observed.count():
        axes.plot(times, observed, ".-", color=plotting.TEXT_COLOUR, lw=1.2, ms=3, label="observed")
    axes.axvline(dates.date2num(origin), color=plotting.MUTED_COLOUR, lw=0.8)
    _draw_days(axes, index, message)
    top = 1.08 * max(axes.dataLim.ymax, 1)
    if dataframes.find_rated_statistic(index, pollutant):
        _draw_bands(axes, index, message, top)
    axes.set(xlim=(times[0], times[-1]), ylim=(0, top), ylabel=f"{LABELS[pollutant]}, µg/m³")
    # Ticks mark the midnights, and each date is written at its noon.
    axes.xaxis.set_major_locator(dates.DayLocator(tz=timezone))
    axes.xaxis.set_minor_locator(dates.HourLocator(12, tz=timezone))
    axes.xaxis.set_minor_formatter(dates.DateFormatter("%a %d %b", timezone))
    axes.tick_params(axis="x", which="major", labelbottom=False, length=8)
    axes.tick_params(axis="x", which="minor", length=0, pad=5)
    axes.grid(axis="x", color="white", lw=1)
    axes.set_axisbelow(True)
    subtitle = (
        f"From {origin.astimezone(timezone):%Y-%m-%d %H:%M} {_format_timezone(origin, timezone)}"
    )
    colour = "#b3261e" if notes else plotting.MUTED_COLOUR
    axes.set_title(message["station"][:45], pad=TITLE_PAD_POINTS, size=11)
    axes.set_title(
        "\n".join([*notes, subtitle]),
        loc="right",
        pad=TITLE_PAD_POINTS,
        size=8.5,
        weight="normal",
        color=colour,
    )


def _format_timezone(origin: datetime, timezone: ZoneInfo) -> str:
    """Return the zone's name, or the UTC offset of an `Etc/` zone, whose name reverses the sign."""
    is_fixed = timezone.key.startswith("Etc/GMT")
    return f"UTC{origin.astimezone(timezone):%Z}" if is_fixed else timezone.key


def draw_forecasts(
    messages: Sequence[Message], readings: pd.DataFrame | None, index: AirQualityIndex
) -> Figure:
    """Draw a panel for each decoded forecast, or for the `MAX_PANEL_COUNT` with the highest days.

    `readings` has the columns `station`, `time` and the forecasts' pollutant.
    """
    ages = find_stale_stations(
        {
            item["station"]: int(datetime.fromisoformat(item["origin"]).timestamp())
            for item in messages
        }
    )
    ranked = sorted(
        messages,
        key=lambda item: (item["station"] in ages, -max(item["daily"]["quantiles"]["q50"])),
    )
    if readings is None:
        readings = pd.DataFrame(columns=["station", "time", messages[0]["pollutant"]], dtype=float)
    with plotting.apply_style():
        panels = plotting.create_panels(min(len(ranked), MAX_PANEL_COUNT), 1, 10, 3.7)
        for axes, message in zip(panels, ranked, strict=False):
            notes = []
            if age := ages.get(message["station"]):
                notes.append(f"Stale: its readings ended {age} d before the others'")
            if (state := dataframes.get_health_state(message)) != "ok":
                notes.append(f"Not rated: the sensor is {state}")
            _draw_panel(
                axes, message, readings[readings["station"] == message["station"]], index, notes
            )
        figure = plotting.add_legend(panels)
        rated = dataframes.find_rated_statistic(index, messages[0]["pollutant"])
        parts = (
            [f"{index.title}, whose bands apply to the day's {STATISTIC_LABELS[rated]}"]
            if rated
            else []
        )
        if len(ranked) > len(panels):
            parts.append(f"The {len(panels)} most polluted of {len(ranked):,} stations")
        parts.append(f"Model {messages[0]['model']}")
        panels[-1].set_xlabel(". ".join(parts), size=8, labelpad=10)
    return figure


def save_plot(
    figure: Figure, messages: Sequence[Message], index: AirQualityIndex, output_path: Path
) -> None:
    """Write the result of `draw_forecasts` as .png, .svg, or .html with a table of every day."""
    if output_path.suffix not in PLOT_SUFFIXES:
        raise ConfigurationError(f"{output_path} must end in one of {', '.join(PLOT_SUFFIXES)}.")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with plotting.apply_style():
        if output_path.suffix != ".html":
            figure.savefig(output_path, dpi=150)
            return
        page = plotting.render_page(
            "forecast.html",
            pollutant=LABELS[messages[0]["pollutant"]],
            chart=plotting.encode_figure(figure),
            rows=[*dataframes.iterate_daily_rows(messages, index)],
            colours={band.name: band.colour for band in index.bands},
            statistic_labels=STATISTIC_LABELS,
        )
    output_path.write_text(page, encoding="utf-8")
