"""Forecasts as CSV, with a row for each lead."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, Final

from smogcast.domain.events import DAILY_FIELDS, Forecast
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.timestamps import HOUR, format_timestamp, get_local_days

_DAILY_QUANTILES: Final = ("q10", "q50", "q90")
_DAY_COLUMNS: Final = [f"day_{name}_{level}" for name in DAILY_FIELDS for level in _DAILY_QUANTILES]
CSV_COLUMNS: Final = (
    "station", "origin", "model", "lead", "time", *QUANTILE_NAMES, "health", "pollutant", "date",
    *_DAY_COLUMNS,
)  # fmt: skip
_NO_DAY: Final = [None] * (1 + len(_DAY_COLUMNS))


def _build_day_cells(forecast: Forecast, origin: int) -> dict[int, tuple[Any, ...]]:
    """Return the local date and its statistics, for each lead in one of the forecast's days."""
    daily = forecast.daily
    cells: dict[int, tuple[Any, ...]] = {}
    statistics = [getattr(daily, field) for field in DAILY_FIELDS.values()]
    _, midnights = get_local_days(origin, daily.timezone, len(daily.dates))
    for day, (start, end) in enumerate(pairwise(midnights)):
        values = (
            item and getattr(item, name)[day] for item in statistics for name in _DAILY_QUANTILES
        )
        cells |= dict.fromkeys(range(start + 1, end + 1), (daily.dates[day], *values))
    return cells


def build_csv_rows(forecasts: Iterable[Forecast]) -> Iterator[list[Any]]:
    for forecast in forecasts:
        origin = int(forecast.origin.timestamp())
        prefix = forecast.station, format_timestamp(origin), forecast.model
        labels = forecast.inputs.health and forecast.inputs.health.state, forecast.pollutant
        days = _build_day_cells(forecast, origin)
        hours = zip(*(getattr(forecast.quantiles, name) for name in QUANTILE_NAMES), strict=False)
        for lead, quantiles in enumerate(hours, 1):
            time = format_timestamp(origin + lead * HOUR)
            yield [*prefix, lead, time, *quantiles, *labels, *days.get(lead, _NO_DAY)]
