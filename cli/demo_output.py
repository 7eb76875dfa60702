"""The demo's output: a live view for a terminal, and a summary of the errors."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import Final

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from smogcast.application.demo import Demo
from smogcast.application.demo_scores import Scoreboard
from smogcast.domain.events import Forecast
from smogcast.domain.quality_control import describe_history_requirement
from smogcast.domain.variables import LABELS

BARS: Final = "▁▂▃▄▅▆▇█"
BAR_THRESHOLDS: Final = (12, 25, 50, 75, 115, 150, 250)
"""In µg/m³."""
MAX_STATION_ROWS: Final = 12


def format_forecast(forecast: Forecast, current_value: float | None) -> str:
    """Show a sparkline of the median, and the 80% interval at 24 h."""
    low, median, high = forecast.quantiles.q10, forecast.quantiles.q50, forecast.quantiles.q90
    current = "" if current_value is None else f"{current_value:.0f}"
    sparkline = "".join(BARS[bisect_left(BAR_THRESHOLDS, value)] for value in median[1::2])
    return (
        f"{forecast.station:<18.18} now {current:>3}  {sparkline}  "
        f"in 24 h {median[23]:3.0f} ({low[23]:3.0f} to {high[23]:3.0f})"
    )


class DemoView:
    """A Rich renderable, which `Live` renders from its own thread."""

    def __init__(self, demo: Demo, dashboard_line: str) -> None:
        self.is_replaying = True
        self._demo, self._dashboard_line = demo, dashboard_line
        self._forecast_count = 0
        self._status = "Starting the daemon and loading the history…"
        self._rows: dict[str, tuple[Forecast, float | None]] = {}

    def add_forecast(self, forecast: Forecast) -> None:
        """Count `forecast`, and score and list it if it is of the scored pollutant."""
        scoreboard = self._demo.scoreboard
        self._forecast_count += 1
        if forecast.pollutant != scoreboard.history.pollutant:
            return
        current_value = scoreboard.add(forecast)
        if forecast.station in self._rows or len(self._rows) < MAX_STATION_ROWS:
            self._rows[forecast.station] = forecast, current_value
        self._status = (
            f"{forecast.origin:%Y-%m-%d %H:%MZ}: {self._forecast_count:,} forecasts. "
            f"{LABELS[forecast.pollutant]} in µg/m³:"
        )

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Omits station rows that do not fit, so that the dashboard's URL stays on the screen."""
        events = {"Last bulletin": self._demo.last_bulletin, "Last alert": self._demo.last_alert}
        headlines = [Text(f"{name}: {event.headline}") for name, event in events.items() if event]
        yield Text()
        if self.is_replaying:
            used_height = sum(len(text.wrap(console, options.max_width)) for text in headlines)
            rows = list(self._rows.values())[: max(options.size.height - used_height - 4, 0)]
            for line in (self._status, *(format_forecast(*row) for row in rows)):
                yield Text(line, no_wrap=True, overflow="ellipsis")
        yield from headlines
        yield Text(self._dashboard_line, style="bold")


def format_summary(scoreboard: Scoreboard) -> Iterator[str]:
    if not (scores := scoreboard.compute_scores()):
        yield f"No forecast was due: {describe_history_requirement(scoreboard.history.pollutant)}."
        return
    label, model_names = (
        LABELS[scoreboard.history.pollutant],
        ", then ".join(scoreboard.model_names),
    )
    yield f"\n{scores.forecast_count:,} {label} forecasts from {model_names}."
    if not math.isnan(scores.coverage_80):
        horizon = len(scores.mae_by_method["smogcast"][0])
        yield f"Mean absolute error, µg/m³     1 h     6 h    24 h  {horizon:4} h     all"
        for method, (by_lead, overall) in scores.mae_by_method.items():
            cells = (f"{error:8.1f}" for error in (*by_lead[[0, 5, 23, -1]], overall))
            yield f"  {method:<24}{''.join(cells).replace('nan', '  -')}"
        yield f"The 80% interval covered {scores.coverage_80:.0%} of the observations."
    if scoreboard.used_simulated_weather:
        yield "These forecasts used simulated weather forecasts."
    if count := scores.in_sample_count:
        yield f"The model was trained on the hours of {count:,} of them, so these are optimistic."
