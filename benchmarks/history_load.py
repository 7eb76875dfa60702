"""CPU time to load history with `replay --backfill` into a daemon on the embedded bus.

The input is synthetic: twelve variables each hour, in one CSV file for each week.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from archive_scaling import EXECUTABLE

from smogcast.domain.timestamps import HOUR, format_timestamp
from smogcast.domain.variables import VARIABLES

START_TIME = 1_700_002_800
TYPICAL_VALUES = {"co": 600, "pressure": 1000, "temperature": 15, "dew_point": 5, "rain": 1}


def write_files(directory: Path, station_count: int, hour_count: int) -> None:
    rng, stations = np.random.default_rng(0), pa.array(f"s{n}" for n in range(station_count))
    directory.mkdir()
    for first_hour in range(0, hour_count, 168):
        hours = range(first_hour, min(first_hour + 168, hour_count))
        times = pa.array(format_timestamp(START_TIME + hour * HOUR) for hour in hours)
        hour_indices, station_indices = np.indices((len(hours), station_count)).reshape(2, -1)
        columns = {"station": stations.take(station_indices), "time": times.take(hour_indices)}
        for name in VARIABLES:
            noise = rng.lognormal(0, 0.01 if name == "pressure" else 0.2, len(hour_indices))
            columns[name] = (TYPICAL_VALUES.get(name, 20) * noise).round(1)
        pyarrow.csv.write_csv(pa.table(columns), directory / f"{first_hour:06}.csv")


def read_cpu_seconds(daemon: psutil.Process) -> dict[str, float]:
    """Return the CPU time of the forecaster's process, of Redis, and of the other roles."""
    seconds = {"forecaster": sum(daemon.cpu_times()[:2]), "redis": 0.0, "other roles": 0.0}
    for child in daemon.children(recursive=True):
        seconds["redis" if "redis" in child.name() else "other roles"] += sum(child.cpu_times()[:2])
    return seconds


def count_archived_readings(home: Path) -> int:
    return sum(pq.read_metadata(path).num_rows for path in home.glob("archive/readings/*.parquet"))


def measure_load(directory: Path, reading_count: int) -> None:
    home = directory / "home"
    environment = {key: value for key, value in os.environ.items() if "SMOGCAST_" not in key}
    options = {"cwd": directory, "env": environment | {"SMOGCAST_HOME": str(home)}}
    command = [EXECUTABLE, "run", "--role", "forecaster,archiver"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, **options) as daemon:
        try:
            next(line for line in daemon.stderr if "serving" in line and "forecaster" in line)
            time.sleep(10)  # Excludes the model's warm-up.
            before, peak_bytes = read_cpu_seconds(daemon), 0
            replay = psutil.Popen([EXECUTABLE, "replay", "input", "--backfill"], **options)
            while not (result := os.wait4(replay.pid, os.WNOHANG))[0]:
                peak_bytes = max(peak_bytes, read_peak_bytes(replay.pid))
                time.sleep(0.2)
            if result[1]:
                sys.exit("`smogcast replay` failed")
            while count_archived_readings(home) < reading_count:
                time.sleep(2)
            time.sleep(5)  # The forecaster is at most 20,000 records behind.
            seconds = {
                name: value - before[name] for name, value in read_cpu_seconds(daemon).items()
            }
        finally:
            daemon.terminate()
    seconds["replay"] = result[2].ru_utime + result[2].ru_stime
    details = ", ".join(f"{name} {value:.1f}" for name, value in seconds.items())
    print(f"{reading_count:,} readings: {sum(seconds.values()):.1f} CPU s ({details})")
    print(f"Peak memory of replay: {peak_bytes / 2**20:.0f} MiB")


def read_peak_bytes(process_id: int) -> int:
    """Linux only. Unlike `ru_maxrss`, it excludes the parent's memory before `exec`."""
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{process_id}/status").read_text(encoding="utf-8")
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stations", type=int, default=500)
    parser.add_argument("--days", type=int, default=365)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        write_files(Path(name, "input"), arguments.stations, 24 * arguments.days)
        measure_load(Path(name), arguments.stations * 24 * arguments.days)
