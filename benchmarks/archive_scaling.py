"""CPU time and peak memory of `export`, `backup` and `restore`, by the size of the archive.

The archive is synthetic: twelve variables each hour, and PM2.5 forecasts with 48 leads.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

EXECUTABLE = str(Path(sys.executable).with_name("smogcast"))
COMMANDS = (
    "export readings --out readings.csv",
    "export forecasts --out forecasts.parquet",
    "export verification --lead 24 --out verification.csv",
    "backup backup.tar",
    "restore backup.tar",
)


def write_archive(directory: Path, station_count: int, day_count: int, origin_hours: int) -> None:
    """Write one day's random rows again for each day, which compresses no better than new ones."""
    import numpy as np
    import orjson
    import pyarrow as pa
    import pyarrow.compute as pc

    from smogcast.archive.archive import Archive
    from smogcast.archive.forecasts import build_forecast_rows
    from smogcast.archive.parquet_table import TIMESTAMP_TYPE
    from smogcast.domain.quantiles import QUANTILE_NAMES
    from smogcast.domain.timestamps import DAY, HOUR, format_timestamp
    from smogcast.domain.variables import VARIABLES

    rng, archive = np.random.default_rng(0), Archive(directory)
    archive.get_or_create_id()
    stations = [f"station-{index}" for index in range(station_count)]

    def create_forecast(station: str, origin: int) -> bytes:
        levels = rng.lognormal(3.3, 0.5) * np.linspace(0.4, 2, 7)[:, None]
        values = (levels * rng.lognormal(0, 0.1, 48)).round(2)
        daily = dict(zip(QUANTILE_NAMES, values[:, :2].tolist(), strict=True))
        forecast = {"id": rng.bytes(16).hex(), "station": station, "pollutant": "pm25"}
        forecast |= dict.fromkeys(("origin", "issued_at"), format_timestamp(origin))
        return orjson.dumps(
            forecast
            | {
                "model": "synthetic",
                "quantiles": dict(zip(QUANTILE_NAMES, values.tolist(), strict=True)),
                "daily": {"timezone": "UTC", "dates": ["2000-01-01"] * 2, "quantiles": daily},
                "attention": {"time": rng.dirichlet(np.ones(24)).round(6).tolist()},
                "inputs": {"coverage": 1, "stuck": {}, "neighbours": 0}
                | dict.fromkeys(("weather_forecast", "weather_simulated"), False),
            }
        )

    origins = range(0, DAY, origin_hours * HOUR)
    forecasts = build_forecast_rows([create_forecast(s, o) for o in origins for s in stations])
    times = np.arange(0, DAY, HOUR).repeat(station_count) * 1000
    values = rng.lognormal(3, 0.5, (len(VARIABLES), len(times))).round(1)
    readings = pa.table([stations * 24, times, *values], archive.readings_table.spec.schema)
    last_day = int(time.time()) // DAY - 1
    for day in range(last_day - day_count + 1, last_day + 1):
        for table, rows in (archive.readings_table, readings), (archive.forecasts_table, forecasts):
            for index, field in enumerate(rows.schema):
                if field.type == TIMESTAMP_TYPE:
                    shifted = pc.add(rows[index], pa.scalar(day * DAY, pa.duration("s")))
                    rows = rows.set_column(index, field, shifted)
            for part, offset in enumerate(range(0, len(rows), table.spec.max_part_rows)):
                table.write(
                    table.get_part_path(day, part), rows.slice(offset, table.spec.max_part_rows)
                )
    archive.origin_index.create_if_missing()


def measure_command(command: str, directory: Path, home: Path) -> tuple[float, float, float]:
    """Return CPU seconds, elapsed seconds and peak MiB, including the embedded Redis."""
    environment = {key: value for key, value in os.environ.items() if "SMOGCAST_" not in key}
    start_time = time.monotonic()
    with subprocess.Popen(
        [EXECUTABLE, *command.split()],
        cwd=directory,
        env=environment | {"SMOGCAST_HOME": str(home)},
        stdout=subprocess.DEVNULL,
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`smogcast {command}` failed")
    return usage.ru_utime + usage.ru_stime, time.monotonic() - start_time, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--station-years", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--stations", type=int, default=100)
    parser.add_argument("--origin-hours", type=int, default=1, help="Hours between forecasts.")
    arguments = parser.parse_args()
    print(
        "| Station-years | Command | CPU s | Elapsed s | Peak MiB | File MB |\n" + "|---" * 6 + "|"
    )
    for station_years in arguments.station_years:
        with TemporaryDirectory() as name:
            directory, day_count = Path(name), 365 * station_years // arguments.stations
            # In a child, because a process inherits its parent's peak memory.
            sizes = arguments.stations, day_count, arguments.origin_hours
            writer = multiprocessing.Process(
                target=write_archive, args=(directory / "home/archive", *sizes)
            )
            writer.start()
            writer.join()
            for command in COMMANDS:
                home = directory / ("restored" if command.startswith("restore") else "home")
                cpu, elapsed, peak = measure_command(command, directory, home)
                size = (directory / command.split()[-1]).stat().st_size / 1e6
                cells = f"{cpu:.1f} | {elapsed:.1f} | {peak:.0f} | {size:,.0f}"
                print(f"| {station_years} | `{command.split(' --out')[0]}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
