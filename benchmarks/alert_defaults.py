"""Scores a grid of rule parameters over many regions and thresholds, to choose the defaults.

    python benchmarks/alert_defaults.py REGION.parquet ... --stations STATIONS.csv --out counts.csv

Each file is one region. docs/benchmarks/alerts.md describes the method.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import pandas as pd
from alert_scores import Scorer, add_ratios, compute_daily_means, group_alerts
from hourly_forecasts import AREA, Period, compute_hourly_forecasts, create_area, select_period

from smogcast.daemon.alerter.simulation import simulate_alerts
from smogcast.domain.stations import StationRegistry
from smogcast.forecasting.data.history import History
from smogcast.forecasting.data.weather_simulation import simulate_weather_archive
from smogcast.model_store.model_directory import get_starter_directory
from smogcast.producers.feeds.station_catalog import compute_distance_km
from smogcast.producers.reader.loader import read_readings
from smogcast.runtime.settings.alerts import AlertSettings

PROBABILITIES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
EVENT_QUANTILES = (0.6, 0.8, 0.93)
"""The thresholds, as quantiles of the period's daily values."""
MAX_STATION_COUNT, AREA_RADIUS_KM, PERIOD_DAYS = 5, 40, 90


def select_city(readings: pd.DataFrame, stations: StationRegistry) -> tuple[pd.DataFrame, Period]:
    """Select the densest group of stations, and the period with the highest sum of PM2.5."""
    counts = readings.groupby("station")["pm25"].count().sort_values(ascending=False)
    points = {key: stations.sites[key][1:3] for key in counts.index}
    clusters = (
        [key for key in points if compute_distance_km(centre, *points[key]) <= AREA_RADIUS_KM]
        for centre in points.values()
    )
    members = max((keys[:MAX_STATION_COUNT] for keys in clusters), key=lambda k: counts[k].sum())
    readings = readings[readings["station"].isin(members)]
    totals = readings.groupby("time")["pm25"].sum().rolling(f"{PERIOD_DAYS}D").sum()
    earliest_end = min(totals.index[0] + pd.Timedelta(days=PERIOD_DAYS + 7), totals.index[-1])
    end = totals[earliest_end:].idxmax()
    period = end - pd.Timedelta(days=PERIOD_DAYS), end
    return select_period(readings, period), period


def count_region(readings: pd.DataFrame, stations: StationRegistry, model: Path) -> Iterator[dict]:
    readings, period = select_city(readings, stations)
    stations = create_area(readings, stations)
    timezone = stations.get_timezone_name(readings["station"].iloc[0])
    means, scorer = compute_daily_means(readings, timezone), Scorer(period, timezone)
    values = {"station": means}
    if len(stations.sites) > 1:
        values["area"] = means.max(axis=1).to_frame(AREA)
    rules = {
        (scope, quantile, probability): {
            "scope": scope,
            "probability": probability,
            "threshold": round(
                float(values[scope].iloc[-PERIOD_DAYS:].stack().quantile(quantile)), 1
            ),
        }
        for scope, quantile, probability in product(values, EVENT_QUANTILES, PROBABILITIES)
    }
    settings = AlertSettings(rules={str(i): rule for i, rule in enumerate(rules.values())})
    has_weather = readings["wind_speed"].notna().mean() > 0.5
    for use_weather in (False, True) if has_weather else (False,):
        weather = simulate_weather_archive(History(readings, "pm25"), 48) if use_weather else None
        forecasts = compute_hourly_forecasts(readings, stations, model, period, weather)
        alerts = group_alerts(simulate_alerts((pair[1] for pair in forecasts), settings, stations))
        for name, ((scope, quantile, _), rule) in zip(settings.rules, rules.items(), strict=True):
            counts = sum(
                scorer.count_outcomes([alerts[name][subject]], daily_values, rule["threshold"])
                for subject, daily_values in values[scope].items()
            )
            case = {"stations": len(stations.sites), "start": period[0], "weather": use_weather}
            yield case | rule | {"quantile": quantile} | counts.to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regions", type=Path, nargs="+")
    parser.add_argument("--stations", type=Path, required=True)
    parser.add_argument(
        "--out", type=Path, required=True, help="a CSV file for every case's counts"
    )
    parser.add_argument("--model", type=Path, default=get_starter_directory())
    arguments = parser.parse_args()
    stations, rows = StationRegistry(arguments.stations), []
    for path in arguments.regions:
        cases = count_region(read_readings([path]), stations, arguments.model)
        rows += ({"region": path.stem} | case for case in cases)
        pd.DataFrame(rows).to_csv(arguments.out, index=False)
    scores = add_ratios(pd.DataFrame(rows)).groupby(["scope", "weather", "probability"])
    columns = ["CSI", "POD", "FAR", "raised_per_episode", "detected_share"]
    print(scores[columns].mean().assign(cases=scores.size()).to_string(float_format="%.3f"))


if __name__ == "__main__":
    main()
