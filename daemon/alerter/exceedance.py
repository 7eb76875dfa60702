"""Parses forecast records, and computes the exceedance probabilities of a whole batch."""

import math
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Final, NamedTuple

import numpy as np
import structlog

from smogcast.daemon.alerter.evaluators import PollutantEvaluator
from smogcast.daemon.alerter.rules import Periods
from smogcast.domain.air_quality_index import Averaging
from smogcast.domain.errors import SmogcastError
from smogcast.domain.events import Forecast, Quantiles, list_quantile_values
from smogcast.domain.forecast_decoding import FORECAST_DECODER, ForecastDecoder
from smogcast.domain.quantiles import QUANTILE_NAMES, compute_exceedance_probability
from smogcast.domain.sensor_health import HEALTHY, Health
from smogcast.domain.timestamps import HOUR, load_timezone
from smogcast.domain.variables import Pollutant
from smogcast.streaming.records import Record

log = structlog.get_logger()
_DAILY_PATHS: Final = (
    "pollutant", "daily.timezone", "daily.dates", "daily.quantiles", "inputs.weather_forecast",
    "inputs.health",
)  # fmt: skip
_DAILY_DECODER: Final = ForecastDecoder(*_DAILY_PATHS)
_HOURLY_DECODER: Final = ForecastDecoder(*_DAILY_PATHS, "quantiles")


class ParsedForecast(NamedTuple):
    record: Record
    station_id: str
    pollutant: Pollutant
    origin: int
    timezone: str
    has_weather: bool
    health: Health
    periods: dict[Averaging, Periods]
    quantiles: dict[Averaging, Sequence[list[float]]]

    def add_periods(self, averaging: Averaging, quantiles: Quantiles, edges: Sequence[int]) -> None:
        columns = self.quantiles[averaging] = list_quantile_values(quantiles)
        if (lengths := set(map(len, columns))) != {count := max(len(edges) - 1, 0)}:
            raise ValueError(f"{averaging} quantiles have lengths {lengths}, expected {count}")
        self.periods[averaging] = Periods(edges, quantiles.q50, quantiles.q90)


@lru_cache(maxsize=4096)
def get_day_edges(dates: tuple[date, ...], timezone: str) -> list[int]:
    days, tzinfo = (*dates, dates[-1] + timedelta(1)) if dates else (), load_timezone(timezone)
    return [int(datetime.combine(day, time(), tzinfo).timestamp()) for day in days]


def _parse_forecast(record: Record, *, hourly: bool) -> ParsedForecast:
    event = (_HOURLY_DECODER if hourly else _DAILY_DECODER).decode_message(record.value)
    station_id, origin, daily = event.station, int(event.origin.timestamp()), event.daily
    has_weather, health = event.inputs.weather_forecast, event.inputs.health or HEALTHY
    parsed = ParsedForecast(
        record, station_id, event.pollutant, origin, daily.timezone, has_weather, health, {}, {}
    )
    parsed.add_periods("daily", daily.quantiles, get_day_edges(tuple(daily.dates), daily.timezone))
    if hourly:
        end = origin + len(event.quantiles.q50) * HOUR
        parsed.add_periods("hourly", event.quantiles, range(origin, end + HOUR, HOUR))
    return parsed


def parse_forecasts(records: Sequence[Record], *, hourly: bool) -> Iterator[ParsedForecast]:
    """Yield the forecasts, with hourly periods if `hourly`. Invalid records are logged."""
    for record in records:
        try:
            yield _parse_forecast(record, hourly=hourly)
        except (ValueError, SmogcastError, OverflowError) as error:
            log.warning("invalid forecast", offset=record.offset, reason=str(error))


def parse_complete_forecast(payload: bytes) -> Forecast:
    """Raises ValueError or SmogcastError unless a `Snapshot` can use every field."""
    forecast = FORECAST_DECODER.decode_message(payload)
    daily, lead_count = forecast.daily, len(forecast.quantiles.q50)
    load_timezone(daily.timezone)
    tables = [(table, len(daily.dates)) for table in (daily.quantiles, daily.max_8h, daily.max_1h)]
    for table, count in [(forecast.quantiles, lead_count), *tables]:
        for values in list_quantile_values(table) if table else ():
            if not (len(values) == count > 0 and min(values) >= 0 and math.isfinite(sum(values))):
                raise ValueError(f"expected {count or 'some'} concentrations, got {values[:3]}…")
    return forecast


def compute_probabilities(
    forecasts: Sequence[ParsedForecast], evaluators: Sequence[PollutantEvaluator]
) -> Iterator[list[list[float]]]:
    """Yield each rule's exceedance probabilities, indexed by forecast and then by period."""
    tables = {}
    for averaging in {evaluator.averaging for evaluator in evaluators}:
        columns = [forecast.quantiles[averaging] for forecast in forecasts]
        offsets = list(accumulate((len(quantiles[0]) for quantiles in columns), initial=0))
        values = chain.from_iterable(chain.from_iterable(zip(*columns, strict=True)))
        array = np.fromiter(values, float, offsets[-1] * len(QUANTILE_NAMES))
        tables[averaging] = array.reshape(len(QUANTILE_NAMES), -1).T, offsets
    for evaluator in evaluators:
        table, offsets = tables[evaluator.averaging]
        probabilities = compute_exceedance_probability(table, evaluator.threshold).tolist()
        yield [probabilities[start:end] for start, end in pairwise(offsets)]
