"""Scores each day's bulletin for tomorrow against the measurements, beside persistence.

    python benchmarks/bulletins.py READINGS --stations STATIONS --from TIME --to TIME [--daemon]

All selected stations form one area. With --daemon, `smogcast replay` sends every hour through
`smogcast run`. Otherwise only the bulletins' hours are forecast, in this process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import date, timedelta
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from hourly_forecasts import add_input_arguments, compute_hourly_forecasts, read_area

from smogcast.application.factories import connect_bus
from smogcast.daemon.alerter.bulletins import get_local_time
from smogcast.daemon.alerter.simulation import simulate_events
from smogcast.domain.alerts import parse_events
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.index_ratings import rate_observed_day
from smogcast.domain.ratings import Rating
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import DAY, HOUR, to_unix_seconds
from smogcast.domain.variables import POLLUTANTS
from smogcast.model_store.model_directory import get_starter_directory
from smogcast.producers.feeds.station_catalog import format_stations_csv
from smogcast.runtime.settings import Settings
from smogcast.streaming.topics import BULLETINS

CLIMATOLOGY_DAYS = 30
IDLE_TIMEOUT_SECONDS = 600
BLOCK_DAYS, RESAMPLE_COUNT = 7, 2000


def simulate_bulletins(
    readings: pd.DataFrame, stations: StationRegistry, settings: Settings, dates: list[date]
) -> list[Bulletin]:
    timezone = stations.get_timezone_name(readings["station"].iloc[0])
    origins = [get_local_time(day, settings.bulletin_hour, timezone) for day in dates]
    period = tuple(pd.Timestamp(origins[i], unit="s", tz="UTC") for i in (0, -1))
    forecasts = sorted(
        pair
        for model in map(get_starter_directory, settings.pollutants)
        for pair in compute_hourly_forecasts(
            readings, stations, model, period, is_selected=lambda times: np.isin(times, origins)
        )
    )
    events = simulate_events(
        (pair[1] for pair in forecasts), settings, stations, settings.pollutants
    )
    return [event for event in events if isinstance(event, Bulletin)]


def replay_bulletins(
    readings: pd.DataFrame, stations: StationRegistry, settings: Settings, dates: list[date]
) -> list[Bulletin]:
    """Return the daemon's bulletins, once it has published that of the last of `dates`."""
    home, timezone = settings.home, stations.get_timezone_name(readings["station"].iloc[0])
    readings.to_parquet(home / "readings.parquet")
    (home / "sites.csv").write_text(format_stations_csv(stations.sites))
    names = ("index", "area_method", "bulletin_hour", "home")
    variables = {f"SMOGCAST_{name.upper()}": str(getattr(settings, name)) for name in names}
    variables |= {"SMOGCAST_POLLUTANTS": ",".join(settings.pollutants), "SMOGCAST_RULES": "{}"}
    options = {"cwd": home, "env": os.environ | variables | {"SMOGCAST_STATIONS": "sites.csv"}}
    command = [Path(sys.executable).with_name("smogcast")]
    start = pd.Timestamp(get_local_time(dates[0], 0, timezone), unit="s", tz="UTC").isoformat()
    bulletins: list[Bulletin] = []
    with subprocess.Popen([*command, "run", "--role", "forecaster,alerter"], **options) as daemon:
        try:
            replay = [*command, "replay", "readings.parquet", "--from", start]
            subprocess.run(replay, check=True, **options)
            deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
            with closing(connect_bus(settings)) as bus:
                follower = bus.follow_topic(BULLETINS, from_start=True)
                while time.monotonic() < deadline and not any(
                    b.date >= dates[-1] for b in bulletins
                ):
                    bulletins += parse_events(Bulletin, follower.poll(1))
        finally:
            daemon.terminate()
    return [bulletin for bulletin in bulletins if bulletin.date in dates]


def score_bulletins(
    bulletins: list[Bulletin], readings: pd.DataFrame, settings: Settings
) -> pd.DataFrame:
    """Return one row for each day and method. Every method uses only hours up to the origin."""
    index, timezone = settings.get_index(), bulletins[0].timezone
    table = readings.assign(time=to_unix_seconds(readings["time"]))
    table = table.pivot(index="time", columns="station", values=list(POLLUTANTS))

    @cache
    def rate_hours(start: int, end: int) -> Rating | None:
        values = table.reindex(range(start + HOUR, end + HOUR, HOUR)).to_numpy(np.float32)
        hours = values.reshape(len(values), len(POLLUTANTS), -1).transpose(2, 0, 1)
        return rate_observed_day(index, hours, settings.area_method)

    def rate_day(day: date) -> Rating | None:
        return rate_hours(*(get_local_time(day + timedelta(i), 0, timezone) for i in (0, 1)))

    rows, one_hot = [], np.eye(len(index.bands))
    for bulletin in bulletins:
        forecast, origin = bulletin.days[1].forecast, int(bulletin.origin.timestamp())
        past = [rate_day(bulletin.date - timedelta(i + 1)) for i in range(CLIMATOLOGY_DAYS)]
        observed, recent = rate_day(bulletin.days[1].date), rate_hours(origin - DAY, origin)
        if not (observed and recent and past[0]):
            continue
        frequencies = np.mean([one_hot[day.level] for day in past if day], axis=0)
        methods = {
            "bulletin": (forecast.category, forecast.pollutant, forecast.probabilities),
            "last 24 hours": (recent.category, recent.pollutant, one_hot[recent.level]),
            "yesterday": (past[0].category, past[0].pollutant, one_hot[past[0].level]),
            f"last {CLIMATOLOGY_DAYS} days": (
                index.bands[frequencies.argmax()].name,
                pd.Series([day.pollutant for day in past if day]).mode()[0],
                frequencies,
            ),
        }
        rows += (
            {
                "date": bulletin.date,
                "method": method,
                "category": category == observed.category,
                "pollutant": pollutant == observed.pollutant,
                "Brier": np.square(one_hot[observed.level] - probabilities).sum(),
            }
            for method, (category, pollutant, probabilities) in methods.items()
        )
    return pd.DataFrame(rows)


def print_scores(scores: pd.DataFrame) -> None:
    """Print the means, and the bulletin's differences from them with a block bootstrap."""
    by_method = {name: rows.iloc[:, 2:].astype(float) for name, rows in scores.groupby("method")}
    day_count = len(bulletin_scores := by_method["bulletin"].to_numpy())
    starts = np.random.default_rng(0).integers(
        day_count, size=(RESAMPLE_COUNT, day_count // BLOCK_DAYS)
    )
    samples = (starts[..., None] + np.arange(BLOCK_DAYS)).reshape(RESAMPLE_COUNT, -1) % day_count
    print(f"{day_count} days scored. In brackets: 95% interval of the bulletin minus the method.")
    for method, values in by_method.items():
        differences = bulletin_scores - values.to_numpy()
        low, high = np.quantile(differences[samples].mean(1), (0.025, 0.975), axis=0)
        cells = zip(values.mean().items(), low, high, strict=True)
        print(f"{method:14}", *(f"{k} {v:.3f} [{a:+.3f}, {b:+.3f}] " for (k, v), a, b in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_input_arguments(parser)
    parser.add_argument("--daemon", action="store_true")
    parser.add_argument("--index", default="us-epa-2024")
    parser.add_argument("--area-method", choices=("worst", "mean"), default="worst")
    parser.add_argument("--out", type=Path, help="a file for the bulletins, as JSON Lines")
    arguments = parser.parse_args()
    readings, stations = read_area(arguments)
    pollutants = [name for name in POLLUTANTS if readings[name].notna().any()]
    dates = list(pd.date_range(arguments.start.date(), arguments.end.date()).date)
    with tempfile.TemporaryDirectory() as home:
        options = {"index": arguments.index, "area_method": arguments.area_method, "rules": {}}
        settings = Settings(home=home, pollutants=pollutants, **options)
        create_bulletins = replay_bulletins if arguments.daemon else simulate_bulletins
        bulletins = create_bulletins(readings, stations, settings, dates)
    if arguments.out:
        arguments.out.write_text("".join(f"{b.model_dump_json()}\n" for b in bulletins))
    missing = sorted(set(dates) - {bulletin.date for bulletin in bulletins})
    print(f"{len(bulletins)} bulletins for {len(dates)} days. Missing:", *missing or ["none"])
    print_scores(score_bulletins(bulletins, readings, settings))


if __name__ == "__main__":
    main()
