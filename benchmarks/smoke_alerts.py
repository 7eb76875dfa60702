"""Compares when two versions of smogcast alert on real wildfire smoke.

python benchmarks/smoke_alerts.py run DATA OUTPUT    # once with each version on the import path
python benchmarks/smoke_alerts.py compare BASELINE_OUTPUT OUTPUT

DATA holds `corpus/`. `run` also writes the baseline OUTPUT/ungated: the alerts from the same
forecasts if the alerter ignored their sensor health.
"""

import sys
from itertools import product
from pathlib import Path
from typing import Final

import pandas as pd
from hourly_forecasts import compute_hourly_forecasts

from smogcast.daemon.alerter.simulation import simulate_alerts
from smogcast.domain.stations import StationRegistry
from smogcast.model_store.model_directory import get_starter_directory
from smogcast.producers.reader.loader import read_readings
from smogcast.runtime.settings.alerts import AlertSettings

PERIODS: Final = {
    "australia_sydney": ("2019-10-25T00:00Z", "2020-02-05T00:00Z"),
    "canada_ontario": ("2023-06-01T00:00Z", "2023-07-31T00:00Z"),
}
VARIANTS: Final = ("neighbours", "alone")
OPEN_EPISODE_END: Final = pd.Timestamp("2100", tz="UTC")
THRESHOLD: Final = 35.4
"""The default rule's limit for a day's mean, in µg/m³."""


def prepare_inputs(corpus: Path, region: str, variant: str, directory: Path) -> None:
    start, end = map(pd.Timestamp, PERIODS[region])
    readings = pd.read_parquet(corpus / f"readings/{region}.parquet")[["station", "time", "pm25"]]
    directory.mkdir(parents=True, exist_ok=True)
    is_needed = readings["time"].between(start - pd.Timedelta(days=31), end)
    readings[is_needed].to_parquet(directory / "readings.parquet")
    columns = ["station", "timezone"] + ["latitude", "longitude"] * (variant == "neighbours")
    pd.read_csv(corpus / "stations.csv")[columns].to_csv(directory / "stations.csv", index=False)


def write_alerts(data_directory: Path, output_directory: Path) -> None:
    for variant, (region, times) in product(VARIANTS, PERIODS.items()):
        directory = output_directory / f"{region}-{variant}"
        prepare_inputs(data_directory / "corpus", region, variant, directory)
        readings = read_readings([directory / "readings.parquet"])
        stations, period = (
            StationRegistry(directory / "stations.csv"),
            tuple(map(pd.Timestamp, times)),
        )
        forecasts = compute_hourly_forecasts(readings, stations, get_starter_directory(), period)
        ungated_directory = output_directory / "ungated" / directory.name
        ungated_directory.mkdir(parents=True, exist_ok=True)
        payloads = [payload for _, payload in forecasts]
        ungated = (payload.replace(b'"health":', b'"ignored":') for payload in payloads)
        for target, inputs in ((directory, payloads), (ungated_directory, ungated)):
            events = simulate_alerts(inputs, AlertSettings(), stations)
            alerts = pd.DataFrame(event.model_dump(mode="json") for event in events)
            alerts.to_csv(target / "alerts.csv", index=False)


def read_episodes(directory: Path, rule: str = "default") -> pd.DataFrame:
    """Return each episode's `station`, `start` and `end`."""
    alerts = pd.read_csv(directory / "alerts.csv", parse_dates=["origin"])
    by_episode = alerts[alerts["rule"] == rule].groupby("episode")[["station", "origin", "status"]]
    first, last = by_episode.first(), by_episode.last()
    end = last["origin"].mask(last["status"].isin(["raised", "updated"]), OPEN_EPISODE_END)
    return pd.DataFrame({"station": first["station"], "start": first["origin"], "end": end})


def compare_episodes(baseline_directory: Path, directory: Path) -> pd.DataFrame:
    """For each baseline episode: the delay until an alert is open, and the highest daily mean."""
    episodes, baseline = read_episodes(directory), read_episodes(baseline_directory)
    readings = pd.read_parquet(directory / "readings.parquet").set_index("time")
    timezones = pd.read_csv(directory / "stations.csv", index_col="station")["timezone"]
    rows = []
    for station, start, end in baseline.itertuples(index=False):
        overlapping = episodes[
            (episodes["station"] == station) & (episodes["end"] > start) & (episodes["start"] < end)
        ]
        delay = (overlapping["start"].min() - start) / pd.Timedelta(hours=1)
        pm25 = readings.loc[readings["station"] == station, "pm25"].tz_convert(timezones[station])
        daily_means = pm25.resample("D").transform("mean")
        is_during = (daily_means.index >= start) & (daily_means.index <= end)
        rows.append((station, start, delay, daily_means[is_during].max()))
    return pd.DataFrame(rows, columns=["station", "start", "delay_hours", "daily_mean"])


def compare_runs(baseline_directory: Path, output_directory: Path) -> None:
    for name in (f"{region}-{variant}" for region in PERIODS for variant in VARIANTS):
        table = compare_episodes(baseline_directory / name, output_directory / name)
        outcomes = pd.cut(
            table["delay_hours"].fillna(1e9),
            [-1e9, 0, 1, 1e8, 1e9],
            labels=["no delay", "1 hour", "later", "never"],
        )
        fault_count = len(read_episodes(output_directory / name, "stale"))
        print(f"\n{name}: {fault_count} sensor fault alerts")
        print(pd.crosstab((table["daily_mean"] > THRESHOLD).rename("exceeded"), outcomes))
        print(table[outcomes.isin(["later", "never"])].to_string(index=False))


if __name__ == "__main__":
    {"run": write_alerts, "compare": compare_runs}[sys.argv[1]](*map(Path, sys.argv[2:]))
