"""Measures the CPU time of the API's routes, on a synthetic network that is stored in Redis.

    python benchmarks/api_cost.py [STATION_COUNT [POLLUTANT_COUNT]]

The app runs in this process, without a socket, a forecaster or an archive. The times exclude
Redis's own. A route that uses the network's snapshot has three: for a repeated request, for a new
one, and without a snapshot, as after five idle seconds.
"""

import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from threading import Event, Thread
from typing import Final

import numpy as np
import orjson
from fastapi.testclient import TestClient
from speed.synthetic_data import get_window_values

from smogcast.application.factories import create_connection_manager
from smogcast.daemon.materialized_views import LatestForecasts
from smogcast.domain.quantiles import LOG_ODDS, QUANTILE_NAMES
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, format_timestamp, get_local_days
from smogcast.domain.variables import POLLUTANTS, VARIABLE_SPECS, Pollutant
from smogcast.runtime.settings import Settings
from smogcast.streaming.records import Checkpoint, Patch, Record
from smogcast.streaming.servers.redis_server import run_redis_server
from smogcast.streaming.state.store import RedisStateStore
from smogcast.streaming.topics import FORECASTER
from smogcast.web import snapshot_cache
from smogcast.web.app import create_app
from smogcast.web.dependencies import AppContext

ORIGIN: Final = int(time.time()) // HOUR * HOUR
STATIONS_PER_AREA: Final = 40
REPETITIONS: Final = 5
SNAPSHOT_PATHS: Final = (
    "stations", "stations?search=12", "stations?order=name", "stations?station=1",
    "stations?limit=500&format=csv", "map", "areas", "areas/outlook?area=0",
)  # fmt: skip
OTHER_PATHS: Final = (
    "forecasts/latest?station=1", "forecasts/latest?station=none", "forecasts/rated?station=1",
    "window?station=1", "indices", "activity", "rejected", "alerts", "models", "../../ready",
    "../../metrics",
)  # fmt: skip
rng = np.random.default_rng(0)


def create_record(station: str, pollutant: Pollutant) -> Record:
    median = (VARIABLE_SPECS[pollutant].typical_level or 0) * rng.lognormal(0, 0.5)
    values = dict(
        zip(QUANTILE_NAMES, (median * np.exp(0.2 * LOG_ODDS)).round(2).tolist(), strict=True)
    )
    days = {name: [value] * 2 for name, value in values.items()}
    forecast = {
        "id": station, "station": station, "pollutant": pollutant, "model": "synthetic",
        "origin": format_timestamp(ORIGIN), "issued_at": datetime.now(UTC), "attention": {},
        "quantiles": {name: [value] * 48 for name, value in values.items()},
        "daily": {"timezone": "UTC", "dates": get_local_days(ORIGIN, "UTC", 2)[0]}
        | dict.fromkeys(("quantiles", "max_8h", "max_1h"), days),
        "inputs": {"coverage": 1, "stuck": {}, "neighbours": 0}
        | dict.fromkeys(("weather_forecast", "weather_simulated"), False),
    }  # fmt: skip
    return Record(0, 0, 0, station.encode(), orjson.dumps(forecast))


def encode_window(station: str) -> bytes:
    window = SlidingWindow(ORIGIN)
    window.origins = [ORIGIN] * len(POLLUTANTS)
    for age, values in zip(range(WINDOW_HOURS), get_window_values(station), strict=True):
        window.set_row(ORIGIN - age * HOUR, values)
    return window.to_bytes()


def store_network(context: AppContext, station_ids: list[str], pollutant_count: int) -> None:
    stage, windows = LatestForecasts(), [encode_window(str(number)) for number in range(20)]
    view, pollutants = stage.restore_state({}), POLLUTANTS[:pollutant_count]
    records = [create_record(station, name) for station in station_ids for name in pollutants]
    with context.connections.use_bus() as bus:
        stage.process_batch(records, {0: view}, bus, publish=True)
    patches_by_stage = {
        stage.name: view.take_patches(snapshot=True),
        FORECASTER: [
            Patch(f"window:{name}", None, windows[int(name) % 20]) for name in station_ids
        ],
    }
    with context.connections.use_redis() as client:
        for name, patches in patches_by_stage.items():
            store = RedisStateStore(client, context.settings.namespace, name, "", "")
            store.save(Checkpoint(0, None, 0, patches, is_snapshot=True))


def measure_cpu_ms(client: TestClient, path: str) -> float:
    durations = []
    for _ in range(REPETITIONS):
        started_at = time.process_time()
        if (response := client.get(client.base_url.join(path))).status_code == 500:
            raise RuntimeError(f"{path}: {response.text}")
        durations.append(time.process_time() - started_at)
    return 1000 * float(np.median(durations))


def main(directory: Path, station_count: int = 10_000, pollutant_count: int = 1) -> None:
    station_ids, stop = [str(number) for number in range(station_count)], Event()
    sites = (f"{name},30,110,UTC,{int(name) // STATIONS_PER_AREA}\n" for name in station_ids)
    (path := directory / "sites.csv").write_text("".join(["station,lat,lon,tz,area\n", *sites]))
    vars(snapshot_cache).update(REFRESH_DELAY_SECONDS=HOUR)
    with run_redis_server(directory, Settings().cache, port=0) as url:
        settings = Settings.model_validate({"home": directory, "redis": url, "stations": path})
        with closing(create_connection_manager(settings)) as connections:
            context = AppContext(settings, connections, stop)
            store_network(context, station_ids, pollutant_count)
            consumer = Thread(
                target=context.alert_consumer.run, args=(connections.connect_bus, stop)
            )
            consumer.start()
            try:
                print_costs(TestClient(create_app(context), "http://localhost/api/v1/"))
            finally:
                stop.set()
                consumer.join()


def print_costs(client: TestClient) -> None:
    for path in SNAPSHOT_PATHS:
        costs = []
        for max_age, response_count in ((0, 0), (HOUR, 0), (HOUR, 1)):
            vars(snapshot_cache).update(MAX_AGE_SECONDS=max_age, MAX_RESPONSE_COUNT=response_count)
            costs.append(measure_cpu_ms(client, path))
        print(f"{path:<32} {costs[2]:6.1f} ms, new {costs[1]:6.1f} ms, cold {costs[0]:6.1f} ms")
    for path in OTHER_PATHS:
        print(f"{path:<32} {measure_cpu_ms(client, path):6.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), *map(int, sys.argv[1:]))
