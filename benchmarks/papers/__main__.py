"""Run both papers' experiments: `make papers SHUNYI=FILE JIANGXI="STATIONS READINGS..."`.

Each result is cached in the output directory, so an interrupted run resumes.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from experiments import (
    Result,
    compute_city_means,
    plan_jiangxi_experiments,
    plan_shunyi_experiments,
)
from figures import save_figures
from tables import format_tables

from smogcast.producers.reader.loader import read_readings


def load_or_run(path: Path, experiment: Callable[[], Result]) -> Result:
    if not path.exists():
        start_time = time.monotonic()
        np.savez(temporary_path := path.with_name("temporary.npz"), **experiment())
        temporary_path.rename(path)
        print(f"{path.stem}: {time.monotonic() - start_time:.0f} s", flush=True)
    return dict(np.load(path))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shunyi", type=Path, help="PRSA_Data_Shunyi_20130301-20170228.csv")
parser.add_argument("stations", type=Path, help="a CSV of CNEMC stations, with their `city`")
parser.add_argument("jiangxi", type=Path, nargs="+", help="their readings of 2017 and 2018")
parser.add_argument("output", type=Path)
parser.add_argument("--steps", type=int, default=2800, help="maximum training steps per network")
arguments = parser.parse_args()

cache_directory = arguments.output / f"{arguments.steps}-steps"
cache_directory.mkdir(parents=True, exist_ok=True)
city_readings = compute_city_means(
    read_readings(arguments.jiangxi), pd.read_csv(arguments.stations)
)
plans = {
    "shunyi": plan_shunyi_experiments(read_readings([arguments.shunyi]), arguments.steps),
    "jiangxi": plan_jiangxi_experiments(city_readings, arguments.steps),
}
shunyi, jiangxi = (
    {name: load_or_run(cache_directory / f"{site} {name}.npz", run) for name, run in plan.items()}
    for site, plan in plans.items()
)
(arguments.output / "tables.md").write_text("\n\n".join(format_tables(shunyi, jiangxi)) + "\n")
save_figures(shunyi, jiangxi, arguments.output)
print(f"The tables and figures are in {arguments.output}.")
