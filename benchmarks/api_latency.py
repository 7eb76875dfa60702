"""Measures API latency while the daemon is idle, and while it forecasts a burst of readings.

python benchmarks/api_latency.py [STATION_COUNT]

Runs the daemon on the embedded bus, with 10,000 stations by default. Each has a random slice of
the sample. Requests are sequential, over loopback, and timed to the end of the response.
The overview and the map repeat one URL, as a dashboard does. The page and the search vary.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from threading import Thread

import httpx
import numpy as np
import pandas as pd

from smogcast.application.factories import connect_bus
from smogcast.domain.timestamps import HOUR, to_unix_seconds
from smogcast.domain.weather import WeatherArchive
from smogcast.producers.datasets import SAMPLE_PATH
from smogcast.producers.reader.loader import read_readings
from smogcast.producers.replay.plan import ReplayPlan
from smogcast.runtime.settings import Settings
from smogcast.streaming.servers.server_process import find_free_port

WARM_UP_HOURS, BURST_HOURS = 24, 3
rng = np.random.default_rng(0)


def generate_network(station_ids: list[str], stations_path: Path) -> pd.DataFrame:
    """Write a stations file with sites clustered in towns, and return their readings."""
    count, hour_count = len(station_ids), WARM_UP_HOURS + BURST_HOURS
    towns = rng.uniform([22, 100], [45, 123], (count // 40 + 1, 2))
    coordinates = towns[rng.integers(len(towns), size=count)] + rng.normal(0, 0.4, (count, 2))
    sites = pd.DataFrame(coordinates.round(3), columns=["latitude", "longitude"])
    sites.assign(station=station_ids, timezone="Asia/Shanghai").to_csv(stations_path, index=False)

    sample = read_readings([SAMPLE_PATH]).dropna(subset="pm25")
    rows = rng.integers(len(sample) - hour_count, size=count) + np.arange(hour_count)[:, None]
    times = pd.date_range(end=pd.Timestamp.now("UTC").floor("h"), periods=hour_count, freq="h")
    readings = sample.iloc[rows.ravel()]
    return readings.assign(station=station_ids * hour_count, time=times.repeat(count))


def measure_latency(client: httpx.Client, ids: list[str], is_done: Callable[[int], bool]) -> None:
    """Send rounds of requests until `is_done(round_count)`, then print the percentiles."""
    request_factories = {
        "latest forecast": lambda: ("forecasts/latest", {"station": ids[rng.integers(len(ids))]}),
        "overview, 100 rows": lambda: ("stations", {}),
        "another page": lambda: ("stations", {"offset": rng.integers(len(ids))}),
        "search": lambda: ("stations", {"search": rng.integers(1000)}),
        "map": lambda: ("map", {}),
    }
    latencies_ms: dict[str, list[float]] = {name: [] for name in request_factories}
    while not is_done(len(latencies_ms["map"])):
        for name in [*request_factories, *["latest forecast"] * 9]:
            path, parameters = request_factories[name]()
            started_at = time.perf_counter()
            client.get(path, params=parameters).raise_for_status()
            latencies_ms[name].append(1000 * (time.perf_counter() - started_at))
    for name, samples in latencies_ms.items():
        median, p95 = np.percentile(samples, [50, 95])
        print(f"  {name:<20} median {median:6.1f} ms, p95 {p95:6.1f} ms, n = {len(samples)}")


def main(station_count: int, home: Path) -> None:
    station_ids = [f"station-{number:05}" for number in range(station_count)]
    readings, port = generate_network(station_ids, home / "sites.csv"), find_free_port()
    env = {name: value for name, value in os.environ.items() if not name.startswith("SMOGCAST_")}
    env |= {"SMOGCAST_HOME": str(home), "SMOGCAST_PORT": str(port), "SMOGCAST_RETRAIN": "off"}
    command = [Path(sys.executable).with_name("smogcast"), "run", "--stations", "sites.csv"]
    daemon = subprocess.Popen(command, env=env, cwd=home)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1/", timeout=60, trust_env=False)
    times = to_unix_seconds(readings["time"])
    first_origin = int(times[0]) + (WARM_UP_HOURS - 1) * HOUR

    def replay_and_wait(rows: pd.DataFrame) -> None:
        with closing(connect_bus(Settings.model_construct(home=home))) as bus:
            ReplayPlan(rows, WeatherArchive(), first_origin).send(bus)
        query, origin = {"station": station_ids[-1]}, f"{rows['time'].iloc[-1]:%FT%TZ}"
        while client.get("forecasts/latest", params=query).json().get("origin") != origin:
            time.sleep(0.5)

    try:
        while daemon.poll() is None:
            with suppress(httpx.ConnectError):
                if client.get(client.base_url.join("/ready")).is_success:
                    break
            time.sleep(0.5)
        replay_and_wait(readings[times <= first_origin])
        time.sleep(10)  # Lets the archiver and the alerter catch up.
        print(f"{station_count:,} stations, idle")
        measure_latency(client, station_ids, lambda round_count: round_count >= 100)
        print(f"While {BURST_HOURS} more hours of every station arrive at once")
        replay_thread = Thread(target=replay_and_wait, args=[readings[times > first_origin]])
        replay_thread.start()
        measure_latency(client, station_ids, lambda _: not replay_thread.is_alive())
    finally:
        daemon.terminate()
        daemon.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(int(sys.argv[1]) if sys.argv[1:] else 10_000, Path(directory))
