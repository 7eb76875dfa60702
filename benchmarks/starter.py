"""Rebuild the starter. docs/benchmarks/accuracy.md describes CORPUS and DATA.

    python benchmarks/starter.py CORPUS DATA OUT

An interrupted run resumes from the checkpoint in OUT. The models are written to OUT/starter.
"""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from pretraining import create_predictor, create_sources, pretrain_weights

from smogcast.domain.stations import StationRegistry
from smogcast.domain.variables import POLLUTANTS, VARIABLES
from smogcast.forecasting.data.history import History
from smogcast.model_store.manifest import TrainingSpan
from smogcast.model_store.model_directory import save_artifact
from smogcast.model_store.serialization import serialize_predictor

LAST_TRAINING_TIMES = {
    "beijing": "2016-10-05T12:00Z",
    "jiangxi": "2017-10-31T16:00Z",
    "monterrey": "2024-01-01T00:00Z",  # 2024 is left for validation with real weather forecasts.
}


def read_history(path: Path, until: str | None = None) -> History:
    table = pd.read_parquet(path).reindex(columns=["station", "time", *VARIABLES])
    table["station"] = table["station"].astype(str).str.strip()
    return History(table[table["time"] <= until] if until else table, "pm25")


def read_regions(corpus: Path, data: Path) -> Iterator[tuple[History, StationRegistry]]:
    stations = StationRegistry(corpus / "stations.csv")
    for path in sorted(corpus.glob("readings/*.parquet")):
        yield read_history(path), stations
    for name, until in LAST_TRAINING_TIMES.items():
        stations = StationRegistry(data / name / "stations.csv")
        yield read_history(data / name / "readings.parquet", until), stations


def main(corpus: Path, data: Path, output: Path, steps: int, seed: int) -> None:
    sources = [
        source for region in read_regions(corpus, data) for source in create_sources(*region)
    ]
    weights = pretrain_weights(sources, steps, seed, output / f"checkpoints-{steps}-{seed}")
    shutil.rmtree(output / "starter", ignore_errors=True)
    for pollutant in POLLUTANTS:
        histories = [source.dataset.history for source in sources]
        histories = [history for history in histories if history.pollutant == pollutant]
        spans = [span for history in histories for span in TrainingSpan.from_history(history)]
        artifact = serialize_predictor(create_predictor(sources, weights, pollutant), spans)
        save_artifact(artifact, output / "starter" / pollutant)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("corpus", "data", "output"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--steps", type=int, default=7000)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
