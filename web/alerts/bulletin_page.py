"""A bulletin as one self-contained HTML page, without scripts or outside requests."""

import math
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Final, NamedTuple

from jinja2 import Environment, StrictUndefined, Template

from smogcast.domain import bulletin_text
from smogcast.domain.bulletins import Bulletin, HourlySeries
from smogcast.domain.timestamps import load_timezone
from smogcast.domain.variables import LABELS, Pollutant

CONTENT_POLICY: Final = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'"
"""Allows framing, so that a site can embed the page."""
POLLUTANT_NAMES: Final[dict[Pollutant, str]] = {
    "pm25": "Fine particles",
    "pm10": "Inhalable particles",
    "so2": "Sulphur dioxide",
    "no2": "Nitrogen dioxide",
    "co": "Carbon monoxide",
    "o3": "Ozone",
}
_MAX_Y_INTERVALS: Final = 4
_X_TICK_HOURS: Final = 6


class Chart(NamedTuple):
    """Coordinates are percentages of the plot area, from its top left corner."""

    pollutant: Pollutant
    band: str
    median: str
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    days: list[tuple[float, float, str]]
    """The start, the end and the name of each day."""
    peak: float
    peak_time: str


def _select_text_colour(background: str) -> str:
    """Return black or white, whichever has the higher WCAG contrast with `#rrggbb`."""
    channels = (value / 255 for value in bytes.fromhex(background[1:]))
    red, green, blue = (
        c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels
    )
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return "#000" if (luminance + 0.05) ** 2 > 1.05 * 0.05 else "#fff"


def _compute_y_ticks(maximum: float) -> range:
    magnitude = 10 ** max(math.floor(math.log10(max(maximum, 1) / _MAX_Y_INTERVALS)), 0)
    step = next(n * magnitude for n in (1, 2, 5, 10) if n * magnitude * _MAX_Y_INTERVALS >= maximum)
    return range(0, max(math.ceil(maximum / step), 1) * step + 1, step)


def _create_chart(series: HourlySeries, timezone: str) -> Chart:
    """Each value is plotted at the centre of its hour."""
    hour_count, ticks = len(series.q50), _compute_y_ticks(max(series.q90))
    times: list[datetime] = [
        (series.origin + timedelta(hours=hour)).astimezone(load_timezone(timezone))
        for hour in range(hour_count)
    ]

    def list_points(values: list[float]) -> list[str]:
        positions = [0, *(hour + 0.5 for hour in range(hour_count)), hour_count]
        pairs = zip(positions, [values[0], *values, values[-1]], strict=True)
        return [f"{100 * x / hour_count:.2f},{100 - 100 * y / ticks[-1]:.2f}" for x, y in pairs]

    midnight = 100 * sum(time.date() == times[0].date() for time in times) / hour_count
    days = zip((0, midnight), (midnight, 100), bulletin_text.DAY_NAMES, strict=True)
    peak_hour = series.q50.index(max(series.q50))
    return Chart(
        pollutant=series.pollutant,
        band=" ".join(list_points(series.q90) + list_points(series.q10)[::-1]),
        median=" ".join(list_points(series.q50)),
        y_ticks=[(100 - 100 * tick / ticks[-1], f"{tick:,}") for tick in ticks],
        x_ticks=[
            (100 * hour / hour_count, f"{time:%H:%M}")
            for hour, time in enumerate(times)
            if time.hour % _X_TICK_HOURS == 0
        ],
        days=list(days),
        peak=series.q50[peak_hour],
        peak_time=bulletin_text.format_hour(times[peak_hour], timezone),
    )


@cache
def _load_template() -> Template:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "text_colour": _select_text_colour,
        "percent": bulletin_text.format_probability,
        "long_date": lambda day: f"{day:%A} {day.day} {day:%B}",
        "pollutant_name": lambda name: f"{POLLUTANT_NAMES[name]} ({LABELS[name]})",
    }
    return environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))


def render_bulletin_page(bulletin: Bulletin, now: float) -> str:
    """Return the page. It has a notice if the bulletin's `today` is past at Unix time `now`."""
    today = datetime.fromtimestamp(now, load_timezone(bulletin.timezone)).date()
    return _load_template().render(
        bulletin=bulletin,
        text=bulletin_text,
        charts=[_create_chart(series, bulletin.timezone) for series in bulletin.chart],
        is_past=today > bulletin.date,
    )
