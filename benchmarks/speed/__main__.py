"""Measures the rows of docs/benchmarks/speed.md, for the release and the working tree."""

import argparse
import compileall
import time
from pathlib import Path

from servers import use_temporary_home

import smogcast
from speed import offline, recovery, throughput, upper_bounds, whole_daemon

DEFAULT_BENCHMARKS = {
    "peers": throughput.compare_peers,
    "pollutants": throughput.compare_pollutant_counts,
    "roles": whole_daemon.measure_all_roles,
    "api": whole_daemon.measure_api_latency,
    "history": whole_daemon.measure_history_load,
    "restart": recovery.measure_restart,
    "rebuild": recovery.measure_rebuild,
    "forecast": offline.measure_forecast_command,
    "burst": throughput.measure_burst,
}
BENCHMARKS = DEFAULT_BENCHMARKS | {
    "train": offline.measure_training,
    "bounds": upper_bounds.measure_upper_bounds,
    "burst-bounds": upper_bounds.measure_burst_bounds,
    "neighbours": throughput.compare_spatial_context,
    "latency": throughput.measure_latency,
    "commands": offline.measure_commands,
    "steps": offline.measure_inference_steps,
}
parser = argparse.ArgumentParser("python -m speed", description=__doc__)
parser.add_argument("names", nargs="*", choices=BENCHMARKS, help="Default: those before `train`.")
parser.add_argument("--scale", type=float, default=1, help="Multiplies the numbers of stations.")
arguments = parser.parse_args()
for directory in Path(next(iter(smogcast.__path__))).iterdir():
    if (directory / "__init__.py").exists():
        compileall.compile_dir(directory, quiet=1)  # As pip does on installation.
with use_temporary_home():
    for name in arguments.names or DEFAULT_BENCHMARKS:
        start_time = time.monotonic()
        for label, result in BENCHMARKS[name](arguments.scale):
            print(f"{label:<72}{result}", flush=True)
        print(f"({name} took {time.monotonic() - start_time:.0f} s)\n", flush=True)
