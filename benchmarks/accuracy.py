"""Train and backtest through the command line. docs/benchmarks/accuracy.md describes DATA.

    python benchmarks/accuracy.py DATA OUT folds       # validation periods, for design choices
    python benchmarks/accuracy.py DATA OUT cases       # the test set, once for each final candidate
    python benchmarks/accuracy.py DATA OUT starter     # the starter model on the test set
    python benchmarks/accuracy.py DATA OUT elsewhere   # trained on one region, scored on the other

Models that exist in OUT are reused, so an interrupted run resumes.
"""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path

from smogcast.model_store.model_directory import get_starter_directory

EXECUTABLE = str(Path(sys.executable).with_name("smogcast"))
FIRST_ORIGINS = {"beijing": "2016-10-05T12:00Z", "jiangxi": "2017-10-31T16:00Z"}
FOLDS = [
    ("beijing", "2014-10-05T12:00Z", "2015-04-03T12:00Z"),
    ("beijing", "2015-10-05T12:00Z", "2016-04-03T12:00Z"),
    ("jiangxi", "2017-09-01T00:00Z", "2017-10-29T16:00Z"),
]


def run_smogcast(*arguments: object) -> str:
    return subprocess.check_output([EXECUTABLE, *map(str, arguments)], text=True)


def get_weather_options(region: Path) -> list[object]:
    path = region / "weather_forecasts.parquet"
    return ["--weather", path] if path.exists() else []


def train_model(region: Path, until: str, model: Path, *options: object) -> Path:
    if not model.exists():
        start_time = time.monotonic()
        options += ("--until", until, "--stations", region / "stations.csv", "--out", model)
        run_smogcast("train", region / "readings.parquet", *options, *get_weather_options(region))
        print(f"trained {model.name} in {time.monotonic() - start_time:.0f} s", flush=True)
    return model


def run_backtests(region: Path, model: Path, start: str, end: str | None = None) -> None:
    """Backtest without weather forecasts, and with them if the region has any."""
    variants: dict[str, list[object]] = {"history": []}
    if weather_options := get_weather_options(region):
        variants["simulated-weather"] = [*weather_options, "--simulated-weather"]
    for variant, options in variants.items():
        output_path = model.with_name(f"{model.name}-on-{region.name}-{variant}.parquet")
        options += ["--alerts", "none", "--from", start, *(["--to", end] if end else [])]
        options += ["--stations", region / "stations.csv", "--model", model, "--out", output_path]
        scores = run_smogcast("backtest", region / "readings.parquet", *options)
        if end is None:
            scorer = [sys.executable, region.parent / "score.py", region, output_path]
            scores = subprocess.check_output(scorer, text=True)
        print(output_path.stem, scores, sep="\n", flush=True)


def main(data: Path, output: Path, study: str) -> None:
    if study == "folds":
        for name, start, end in FOLDS:
            model = train_model(data / name, start, output / f"{name}-{start[:4]}")
            run_backtests(data / name, model, start, end)
        return
    for name, other in (("beijing", "jiangxi"), ("jiangxi", "beijing")):
        if study == "cases":
            model = train_model(data / name, FIRST_ORIGINS[name], output / name)
        elif study == "starter":
            model = shutil.copytree(get_starter_directory(), output / "starter", dirs_exist_ok=True)
        else:
            model = output / f"{other}-anywhere"
            train_model(data / other, FIRST_ORIGINS[other], model, "--anywhere", "--steps", 1200)
        run_backtests(data / name, model, FIRST_ORIGINS[name])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("study", choices=["folds", "cases", "starter", "elsewhere"])
    main(**vars(parser.parse_args()))
