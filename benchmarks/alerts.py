"""Compares what a subscriber to a whole city receives from a station rule and from an area rule.

    python benchmarks/alerts.py READINGS --stations STATIONS --from TIME --to TIME --threshold 150

All selected stations form one area. docs/benchmarks/alerts.md describes the method.
"""

import argparse
import tomllib
from pathlib import Path

import pandas as pd
from alert_scores import Scorer, add_ratios, compute_daily_means, group_alerts
from hourly_forecasts import add_input_arguments, compute_hourly_forecasts, read_area

from smogcast.daemon.alerter.simulation import simulate_alerts
from smogcast.model_store.model_directory import get_starter_directory
from smogcast.producers.reader.weather import read_weather
from smogcast.runtime.settings.alerts import AlertSettings

FORMER_PROBABILITIES = {True: 0.65, False: 0.35}
"""The defaults of version 0.1, by whether weather forecasts are used."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_arguments(parser)
    parser.add_argument("--threshold", type=float, required=True, help="of a day's mean, µg/m³")
    parser.add_argument("--index", default="us-epa-2024", help="its bands decide some updates")
    parser.add_argument("--weather", type=Path, help="archived forecasts, for a second run")
    parser.add_argument("--model", type=Path, default=get_starter_directory())
    parser.add_argument("--rules", type=Path, help="a TOML file with further [rules.NAME]")
    arguments = parser.parse_args()
    period, threshold = (arguments.start, arguments.end), arguments.threshold
    readings, stations = read_area(arguments)
    timezone = stations.get_timezone_name(readings["station"].iloc[0])
    worst_means, scorer = (
        compute_daily_means(readings, timezone).max(axis=1),
        Scorer(period, timezone),
    )
    extra_rules = tomllib.loads(arguments.rules.read_text())["rules"] if arguments.rules else {}
    for use_weather in (True, False) if arguments.weather else (False,):
        rules = {
            "stations-former": {"probability": FORMER_PROBABILITIES[use_weather]},
            "stations": {},
            "area": {"scope": "area"},
        } | extra_rules
        rules = {name: rule | {"threshold": threshold} for name, rule in rules.items()}
        weather = read_weather(arguments.weather, None, simulated=False) if use_weather else None
        forecasts = compute_hourly_forecasts(readings, stations, arguments.model, period, weather)
        settings = AlertSettings(index=arguments.index, rules=rules)
        alerts = group_alerts(simulate_alerts((pair[1] for pair in forecasts), settings, stations))
        counts = {
            name: scorer.count_outcomes(list(alerts[name].values()), worst_means, threshold)
            for name in rules
        }
        print(f"{'With' if use_weather else 'Without'} weather: {len(forecasts):,} forecasts")
        print(add_ratios(pd.DataFrame(counts).T).to_string(float_format="%.3f"), flush=True)


if __name__ == "__main__":
    main()
