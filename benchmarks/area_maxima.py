"""Compares two copulas for an area's worst station, and two ways to select its category.

    python benchmarks/area_maxima.py DATA CORPUS CACHE

DATA holds beijing/, jiangxi/ and monterrey/, which are read only before their benchmark's first
origin. CACHE keeps the forecasts between runs. docs/benchmarks/indices.md has the results.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Final

import numpy as np
from area_samples import City, Samples, load_samples
from indices import (
    CITIES,
    SCORED_INDICES,
    compute_ranked_score,
    print_row,
    rate_area,
    score_stations,
)

from smogcast.domain import joint_probability as joint
from smogcast.domain.quantiles import is_covered

CITIES_BY_DIRECTORY: Final = {
    "beijing": {"Beijing": City("readings.parquet", 40.05, 116.4, "2016-10-03")},
    "monterrey": {"Monterrey": City("readings.parquet", 25.7, -100.3, "2024-12-30")},
    "jiangxi": {
        "Shanghai": City("readings.parquet", 31.23, 121.47, "2017-10-30"),
        "Nanchang": City("readings.parquet", 28.68, 115.88, "2017-10-30"),
        "Wuhan": City("readings.parquet", 30.58, 114.3, "2017-10-30"),
        "Guangzhou": City("readings.parquet", 23.1, 113.2, "2017-10-30"),
    },
}
CORPUS_CITY_NAMES: Final = ("Paris", "Marseille", "Dallas", "Sydney", "Bogotá")


def score_copula(samples: Samples, copula: joint.Copula) -> list[float]:
    """Return the coverage, and then the category's scores as means over `SCORED_INDICES`."""
    options = {"dependence": joint.STATION_DEPENDENCE, "copula": copula}
    combine, rows = partial(joint.compute_maximum_quantiles, **options), []
    for name in SCORED_INDICES:
        chances, median, observed, previous = rate_area(samples, name, "worst", combine)
        probabilities = -np.diff(chances, prepend=1, append=0)
        row = [compute_ranked_score(chances, observed[:, None] > np.arange(chances.shape[-1]))]
        for levels in (median, probabilities.argmax(axis=-1)):
            confidence = probabilities[np.arange(len(levels)), levels]
            row += [(levels == observed).mean(), confidence.mean(), (levels < observed - 1).mean()]
        rows.append([*row, (previous == observed).mean()])
    return [score_stations(samples, combine, "worst")[1], *np.mean(rows, axis=0)]


def compute_station_coverage(samples: Samples) -> list[float]:
    """Return the coverage of q10 to q90 for each daily statistic, over all pollutants."""
    observed = samples.compute_observed_statistics()
    is_valid = np.isfinite(observed).all(axis=-1)
    return list(is_covered(samples.quantiles, observed)[is_valid].mean(axis=0))


def print_table(title: str, rows: dict[str, list[float]]) -> None:
    print(f"\n{title}")
    for name, row in (rows | {"Mean": np.mean([*rows.values()], axis=0)}).items():
        print_row(name, row)


def main(data: Path, corpus: Path, cache: Path) -> None:
    groups = {data / name: cities for name, cities in CITIES_BY_DIRECTORY.items()}
    groups[corpus] = {name: CITIES["choose"][name] for name in CORPUS_CITY_NAMES}
    cities = {
        name: load_samples(directory, city, cache / f"{name}.npz")
        for directory, group in groups.items()
        for name, city in group.items()
    }
    print_table(
        "A station's 80% coverage: mean, max_8h, max_1h",
        {name: compute_station_coverage(samples) for name, samples in cities.items()},
    )
    for label, copula in (("Gumbel", joint.combine_probabilities), ("BB1", joint.combine_odds)):
        print_table(
            f"{label}: 80% coverage; RPS; hit rate, confidence and rate of two or more bands too "
            "low, for the median's band and then the most probable; persistence's hit rate",
            {name: score_copula(samples, copula) for name, samples in cities.items()},
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("data", "corpus", "cache"):
        parser.add_argument(argument, type=Path)
    main(**vars(parser.parse_args()))
