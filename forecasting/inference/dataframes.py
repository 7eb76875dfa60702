"""Forecasts as DataFrames and as CSV or Parquet files."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Final

import numpy as np
import pandas as pd

from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.arrays import FloatArray, IntArray
from smogcast.domain.averaging import Statistic
from smogcast.domain.index_tables import Band
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.spreadsheet import escape_formula
from smogcast.domain.timestamps import HOUR, to_unix_seconds
from smogcast.domain.variables import Pollutant

TABLE_SUFFIXES: Final = (".parquet", ".csv")
PLOT_SUFFIXES: Final = (".png", ".svg", ".html")


def create_hourly_table(ids: np.ndarray, origins: IntArray, hourly: FloatArray) -> pd.DataFrame:
    """Return a row per lead of each station id and origin. `hourly` is (origins, leads, 7)."""
    count, horizon, _ = hourly.shape
    origins = origins.repeat(horizon)
    times = origins + np.tile(np.arange(1, horizon + 1) * HOUR, count)
    codes, names = pd.factorize(ids)
    return pd.DataFrame(
        {
            "station": pd.Categorical.from_codes(codes.repeat(horizon), pd.Index(names)),
            "origin": pd.to_datetime(origins, unit="s", utc=True),
            "time": pd.to_datetime(times, unit="s", utc=True),
            **dict(zip(QUANTILE_NAMES, hourly.reshape(count * horizon, -1).T, strict=True)),
        }
    )


def get_health_state(message: Mapping[str, Any]) -> str:
    return str(message["inputs"].get("health", {}).get("state", "ok"))


def create_forecast_table(messages: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Return the hourly table of decoded forecast messages, with a last column `health`."""
    tables = []
    # A station's forecasts change their horizon when its model does.
    for horizon, group in groupby(messages, lambda message: len(message["quantiles"]["q50"])):
        events = list(group)
        table = create_hourly_table(
            np.array([event["station"] for event in events], object),
            to_unix_seconds(pd.to_datetime(pd.Series([event["origin"] for event in events]))),
            np.array([[*map(event["quantiles"].get, QUANTILE_NAMES)] for event in events]).swapaxes(
                1, 2
            ),
        )
        states = np.array([*map(get_health_state, events)], object)
        tables.append(table.assign(health=states.repeat(horizon)))
    if not tables:
        return pd.DataFrame(columns=["station", "origin", "time", *QUANTILE_NAMES, "health"])
    return pd.concat(tables, ignore_index=True)


def get_daily_quantiles(message: Mapping[str, Any], statistic: Statistic) -> Any:
    """Return a decoded forecast message's quantiles of `statistic` by name, or None."""
    return message["daily"].get("quantiles" if statistic == "mean" else statistic)


def rate_days(message: Mapping[str, Any], index: AirQualityIndex) -> list[Band | None]:
    """Return the band of each day's median. None if the index or the sensor does not allow one."""
    pollutant, is_healthy = message["pollutant"], get_health_state(message) == "ok"
    statistic = find_rated_statistic(index, pollutant)
    if statistic and is_healthy and (days := get_daily_quantiles(message, statistic)):
        return [index.get_band(median, pollutant) for median in days["q50"]]
    return [None] * len(message["daily"]["dates"])


def find_rated_statistic(index: AirQualityIndex, pollutant: Pollutant) -> Statistic | None:
    """Return the daily statistic that `index` has bands for, if any."""
    return index.get_statistic(pollutant) if pollutant in index.sub_index_pollutants else None


def iterate_daily_rows(
    messages: Sequence[Mapping[str, Any]], index: AirQualityIndex
) -> Iterator[dict[str, Any]]:
    """Yield the mean and the category of each decoded forecast message and local date.

    If the category is that of a maximum, its median has a column too.
    """
    for message in messages:
        daily, health = message["daily"], " ".join(message["inputs"]["health"].values())
        statistic = find_rated_statistic(index, message["pollutant"]) or "mean"
        for day, band in enumerate(rate_days(message, index)):
            row = {"station": message["station"], "date": daily["dates"][day]}
            row["timezone"] = daily["timezone"]
            row |= {name: daily["quantiles"][name][day] for name in ("q10", "q50", "q90")}
            if statistic in daily:
                row[statistic] = daily[statistic]["q50"][day]
            yield row | {"category": band and band.name, "health": health}


def save_table(table: pd.DataFrame, output_path: Path) -> None:
    """Write Parquet if `output_path` ends in .parquet, otherwise CSV that is safe to open."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    if output_path.suffix == ".parquet":
        table.to_parquet(output_path, index=False)
    else:
        table.assign(station=table["station"].map(escape_formula)).to_csv(output_path, index=False)
