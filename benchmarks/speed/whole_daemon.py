"""Benchmarks of a daemon that runs more roles than the forecaster."""

import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import httpx
import numpy as np
import pyarrow.dataset

from smogcast.streaming.servers.server_process import find_free_port
from smogcast.streaming.state.counters import count_lag, read_counters
from speed.harness import (
    Deployment,
    ResultRow,
    get_child_cpu_seconds,
    open_deployment,
    scale_count,
    start_warm_deployment,
)
from speed.synthetic_data import create_history_table
from speed.versions import CURRENT, Program, list_versions

YEAR_HOURS = 8760


def _wait_for_stages(deployment: Deployment) -> None:
    """Block until every stage has reported the end of its topic, which it does each second."""
    settings, end_offsets = deployment.settings, {}

    def has_lag() -> bool:
        for stage in read_counters(deployment.redis, settings.namespace).values():
            if stage.topic not in end_offsets:
                end_offsets[stage.topic] = deployment.get_end_offsets(stage.topic)
            ends = end_offsets[stage.topic]
            if count_lag(stage.topic, stage.offsets, ends, on_kafka=bool(settings.kafka)):
                return True
        return False

    deployment.wait_until(lambda: not has_lag(), interval_seconds=0.1)


def _start_daemon(station_count: int, version: Program, port: int) -> Deployment:
    deployment = start_warm_deployment(
        station_count, version.extend("run", SMOGCAST_PORT=str(port))
    )
    _wait_for_stages(deployment)
    deployment.wait_until_idle()
    return deployment


def measure_all_roles(scale: float) -> Iterator[ResultRow]:
    count, hour_count = scale_count(10_000, scale), 3
    for version in list_versions():
        with _start_daemon(count, version, find_free_port()) as daemon:
            cpu_seconds = daemon.get_cpu_seconds()
            seconds, start = daemon.process_hours(hour_count), time.monotonic()
            _wait_for_stages(daemon)
            total_seconds, forecast_count = seconds + time.monotonic() - start, hour_count * count
            cost = (daemon.get_cpu_seconds() - cpu_seconds) / forecast_count
        yield (
            f"every role, {count:,} stations: {version.name}",
            f"{forecast_count / seconds:,.0f}/s published, {forecast_count / total_seconds:,.0f}/s "
            f"through every stage, {1e6 * cost:.0f} µs CPU",
        )


@mock.patch.dict(os.environ, SMOGCAST_KAFKA="")
def measure_api_latency(scale: float) -> list[ResultRow]:
    """Sequential requests for the overview, during a burst on the embedded bus."""
    count, rows = scale_count(10_000, scale), []
    for version in list_versions():
        port, latencies_ms = find_free_port(), []
        with (
            _start_daemon(count, version, port) as daemon,
            httpx.Client(timeout=60, trust_env=False) as client,
            ThreadPoolExecutor(1) as executor,
        ):
            url = f"http://127.0.0.1:{port}/api/v1/stations"
            daemon.wait_until(lambda client=client, url=url: _is_served(client, url))
            burst = executor.submit(daemon.process_hours, 2)
            while not (latencies_ms and burst.done()):
                start = time.perf_counter()
                client.get(url).raise_for_status()
                latencies_ms.append(1000 * (time.perf_counter() - start))
            rate = 2 * count / burst.result()
        result = (
            f"{np.percentile(latencies_ms, 95):.0f} ms of {len(latencies_ms)}, at {rate:,.0f}/s"
        )
        rows.append((f"overview at p95, {count:,} stations: {version.name}", result))
    return rows


def _is_served(client: httpx.Client, url: str) -> bool:
    with suppress(httpx.ConnectError):
        return client.get(url).is_success
    return False


def measure_history_load(scale: float) -> Iterator[ResultRow]:
    """The release, which would take minutes, gets a tenth of the stations."""
    for version in list_versions():
        count = scale_count(500 if version is CURRENT else 50, scale, minimum=2)
        with open_deployment(0) as deployment:
            path = deployment.settings.home / "history.parquet"
            create_history_table(count, YEAR_HOURS).to_parquet(path)
            deployment.start_program(version.extend("run", "--role", "forecaster,archiver"))
            deployment.wait_for_members(1)
            deployment.wait_until_idle()
            start_seconds = deployment.get_cpu_seconds() + get_child_cpu_seconds()
            replay = version.extend("replay", "--backfill", path)
            environment = deployment.build_environment(replay)
            subprocess.run(replay.command, env=environment, check=True, capture_output=True)
            _wait_for_stages(deployment)
            archive = deployment.settings.archive_directory
            deployment.wait_until(lambda root=archive: not any(root.rglob("*.journal")), 0.5)
            seconds = deployment.get_cpu_seconds() + get_child_cpu_seconds() - start_seconds
            row_count = pyarrow.dataset.dataset(archive / "readings").count_rows()
        if row_count != count * YEAR_HOURS:
            raise RuntimeError(f"expected {count * YEAR_HOURS} archived rows, got {row_count}")
        result = f"{seconds:.0f} s CPU, {1e6 * seconds / row_count:.1f} µs a reading"
        yield f"loading a year for {count} stations: {version.name}", result
