"""The Matplotlib style and the page template that reports and forecast plots share."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final, SupportsInt

import jinja2
import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from smogcast.domain.arrays import FloatArray
from smogcast.domain.quantiles import MEDIAN_INDEX

FORECAST_COLOUR: Final = "#1463b3"
TEXT_COLOUR: Final = "#1d2630"
MUTED_COLOUR: Final = "#5c6773"
_FONT_FAMILIES: Final = (
    *("DejaVu Sans", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "WenQuanYi Zen Hei"),
    *("Noto Sans Devanagari", "Noto Sans Thai", "Arial Unicode MS"),
)
"""Matplotlib's own font, then fallbacks for station names in other scripts."""


@contextmanager
def apply_style() -> Iterator[None]:
    """Set the style of the figures that are created or saved in the block."""
    installed = set(font_manager.get_font_names())
    style: dict[Any, Any] = {
        "font.family": [*(name for name in _FONT_FAMILIES if name in installed), "sans-serif"],
        "font.size": 9,
        "text.parse_math": False,  # Station ids may contain dollar signs.
        "text.color": TEXT_COLOUR,
        "svg.fonttype": "none",
        "svg.hashsalt": "smogcast",
        "figure.constrained_layout.use": True,
        "figure.constrained_layout.h_pad": 0.1,
        "figure.constrained_layout.w_pad": 0.1,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 10,
        "axes.titleweight": "bold",
        "legend.frameon": False,
    } | dict.fromkeys(
        ("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), MUTED_COLOUR
    )
    with matplotlib.rc_context(style):
        yield


def create_panels(count: int, column_count: int, width: float, height: float) -> list[Axes]:
    """Return `count` axes of one figure. `width` is the figure's in inches, `height` a row's."""
    row_count = math.ceil(count / column_count)
    figure = Figure((width, height * row_count + 0.4))
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def draw_quantiles(axes: Axes, x: Any, quantiles: FloatArray) -> None:
    """Draw the median and the central ranges of `quantiles` (hours, quantiles)."""
    for index, label, alpha in (1, "80% range", 0.2), (2, "50% range", 0.42):
        lower, upper = quantiles[:, index], quantiles[:, -1 - index]
        axes.fill_between(x, lower, upper, color=FORECAST_COLOUR, alpha=alpha, lw=0, label=label)
    axes.plot(x, quantiles[:, MEDIAN_INDEX], color=FORECAST_COLOUR, lw=2, label="median")


def add_legend(panels: list[Axes]) -> Figure:
    """Add one legend below all `panels`, and return their figure."""
    figure = panels[0].get_figure(root=True)
    assert figure is not None
    handles = {
        label: handle
        for axes in panels
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend([*handles.values()], [*handles], loc="outside lower center", ncols=6)
    return figure


def encode_figure(figure: Figure) -> str:
    """Return a `data:` URL of `figure` as SVG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def format_minute(seconds: SupportsInt) -> str:
    return f"{datetime.fromtimestamp(int(seconds), UTC):%Y-%m-%d %H:%M} UTC"


def format_number(value: float, spec: str) -> str:
    return "–" if math.isnan(value) else format(value, spec).replace("-", "−")


def render_page(template_name: str, **context: Any) -> str:
    """Render a template of this package, with escaping."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["number"] = format_number
    return environment.get_template(template_name).render(context)
