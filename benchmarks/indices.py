"""Chooses and verifies the combination of pollutants' and stations' probabilities.

    python benchmarks/indices.py choose CORPUS CACHE
    python benchmarks/indices.py verify WORLD CACHE

CORPUS is the starter's pretraining data, and WORLD holds cities that it has never seen. CACHE
keeps the forecasts between runs. docs/benchmarks/indices.md has the results.
"""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Final

import numpy as np
from area_samples import City, Samples, load_samples

from smogcast.domain import joint_probability as joint
from smogcast.domain.air_quality_index import INDICES
from smogcast.domain.averaging import STATISTICS
from smogcast.domain.index_components import NO_LEVEL, IndexEvaluator
from smogcast.domain.index_tables import DoubleArray
from smogcast.domain.quantiles import MEDIAN_INDEX, compute_pinball_loss, is_covered
from smogcast.domain.variables import COLUMNS

CITIES: Final = {
    "choose": {
        "Paris": City("readings/france.parquet", 48.86, 2.35),
        "Lyon": City("readings/france.parquet", 45.76, 4.84),
        "Marseille": City("readings/france.parquet", 43.3, 5.37),
        "Dallas": City("readings/us_dallas.parquet", 32.8, -97.0),
        "Sydney": City("readings/australia_sydney.parquet", -33.85, 151.0),
        "Toronto": City("readings/canada_ontario.parquet", 43.7, -79.4),
        "Seoul": City("readings/korea.parquet", 37.55, 127.0),
        "Bogotá": City("readings/colombia_bogota.parquet", 4.65, -74.1),
    },
    "verify": {
        "Mexico City": City("readings.parquet", 19.4, -99.13),
        "Vancouver": City("readings.parquet", 49.22, -122.9),
        "Lima": City("readings.parquet", -12.05, -77.0),
        "Lisbon": City("readings.parquet", 38.72, -9.14),
        "Hong Kong": City("readings.parquet", 22.28, 114.1),
    },
}
SCORED_INDICES: Final = ("us-epa-2024", "china-2026", "europe-2024", "india-2014")
IDENTICAL: Final = 20
"""A dependence that is practically that of identical errors."""
MAXIMUM_BY_ODDS: Final = partial(joint.compute_maximum_quantiles, copula=joint.combine_odds)
type Combination = Callable[[DoubleArray], DoubleArray]


def score_stations(samples: Samples, combine: Combination, method: str) -> DoubleArray:
    """Return the pinball loss of log(1 + the area's value), and the coverage of q10 to q90."""
    observed = np.ma.masked_invalid(samples.compute_observed_statistics())
    is_area = observed.count(axis=0) > 1
    values = (observed.max(axis=0) if method == "worst" else observed.mean(axis=0)).data[is_area]
    quantiles = combine(samples.quantiles[:, is_area])
    loss = compute_pinball_loss(np.log1p(quantiles), np.log1p(values.clip(0)))
    return np.array([loss.mean(), is_covered(quantiles, values).mean()])


def compute_chances(
    samples: Samples, name: str, dependence: float
) -> tuple[DoubleArray, DoubleArray]:
    """Return the probabilities and outcomes (station-days, bands - 1) of exceeding each band."""
    evaluator = IndexEvaluator(INDICES[name], "day")
    has_several = np.isfinite(samples.quantiles[..., 0, 0]).sum(axis=-1) > 1
    chances = evaluator.compute_chances(evaluator.select_quantiles(samples.quantiles[has_several]))
    levels = evaluator.compute_scores(evaluator.average_day(samples.hours[has_several])).levels
    outcomes = levels.max(axis=0)[:, None] > np.arange(chances.shape[-1])
    is_rated = levels.max(axis=0) != NO_LEVEL
    return evaluator.combine_chances(chances, dependence)[is_rated], outcomes[is_rated]


def compute_ranked_score(chances: DoubleArray, outcomes: DoubleArray) -> float:
    """Return the ranked probability score: the sum of the bands' Brier scores."""
    return float(((chances - outcomes) ** 2).sum(axis=-1).mean())


def print_row(label: object, values: Iterable[float]) -> None:
    print(f"| {label} | " + " | ".join(f"{value:.4f}" for value in values) + " |")


def print_pollutant_scores(
    cities: Iterable[Samples], names: Iterable[str], dependences: Iterable[float]
) -> None:
    print(f"\nRanked probability score of a station's day, by dependence: {names}")
    for dependence in dependences:
        pairs = ([compute_chances(city, name, dependence) for city in cities] for name in names)
        pooled = (map(np.concatenate, zip(*pair, strict=True)) for pair in pairs)
        print_row(dependence, (compute_ranked_score(*arrays) for arrays in pooled))


def print_station_scores(
    cities: Iterable[Samples], dependences: Iterable[float], correlations: Iterable[float]
) -> None:
    for method, label, function, parameter, values in (
        ("worst", "Gumbel", joint.compute_maximum_quantiles, "dependence", dependences),
        ("worst", "BB1", MAXIMUM_BY_ODDS, "dependence", dependences),
        ("mean", "Gaussian", joint.compute_mean_quantiles, "correlation", correlations),
    ):
        print(f"\nThe area's {method} ({label}), by {parameter}: log pinball loss, 80% coverage")
        for value in values:
            combine = partial(function, **{parameter: value})
            print_row(value, np.mean([score_stations(city, combine, method) for city in cities], 0))


def print_aqhi_scores(cities: Iterable[Samples]) -> None:
    index = INDICES["canada-aqhi"]
    observed = [IndexEvaluator(index, "day").average_day(city.hours)[-1].ravel() for city in cities]
    is_valid = np.isfinite(np.concatenate(observed))
    peaks = np.concatenate(observed)[is_valid]
    statistics, quantiles = (
        np.concatenate([array.reshape(-1, *array.shape[2:]) for array in arrays])[is_valid]
        for arrays in (
            [city.compute_observed_statistics() for city in cities],
            [city.quantiles for city in cities],
        )
    )

    def compute_terms(array: DoubleArray, names: Iterable[str]) -> DoubleArray:
        return np.array([
            term.compute_contribution(array[:, COLUMNS[term.pollutant], STATISTICS.index(name)])
            for term, name in zip(index.terms, names, strict=True)
        ])  # fmt: skip

    print(f"\nAQHI from observed statistics of O3, NO2 and PM2.5, n={len(peaks)}: MAE, bias")
    errors = {
        names: compute_terms(statistics, names).sum(axis=0) - peaks
        for names in product(STATISTICS, repeat=len(index.terms))
    }
    for names in sorted(errors, key=lambda names: np.abs(errors[names]).mean())[:4]:
        print_row(", ".join(names), [np.abs(errors[names]).mean(), errors[names].mean()])
    print("\nForecast AQHI, by correlation: pinball loss, coverage of q10 to q90")
    terms = compute_terms(quantiles, [term.day for term in index.terms])
    for correlation in (0, 0.1, 0.2, 0.4, 1):
        total = joint.compute_sum_quantiles(terms, correlation)
        scores = compute_pinball_loss(total, peaks), is_covered(total, peaks)
        print_row(correlation, map(np.mean, scores))


def rate_area(
    samples: Samples, name: str, method: joint.AreaMethod, combine: Combination
) -> list[DoubleArray]:
    """Return each day's chances, and its forecast, observed and persistence levels."""
    evaluator = IndexEvaluator(INDICES[name], "day")
    stations = evaluator.select_quantiles(samples.quantiles).swapaxes(0, 1)
    quantiles = combine(stations)
    components = [quantiles[..., MEDIAN_INDEX]]
    for hours in (samples.hours, samples.previous_hours):
        values = np.ma.masked_invalid(evaluator.average_day(hours))
        components.append((values.max(1) if method == "worst" else values.mean(1)).filled(np.nan))
    levels = [evaluator.compute_scores(values).levels.max(axis=0) for values in components]
    chances = evaluator.combine_chances(evaluator.compute_chances(quantiles))
    return [array[levels[1] != NO_LEVEL] for array in (chances, *levels)]


def print_area_verification(cities: Iterable[Samples]) -> None:
    print("\nAn area's day: right category, ranked score; both for persistence; day count")
    for method in ("worst", "mean"):
        pairs, combine = [], partial(joint.combine_stations, method=method)
        for name in SCORED_INDICES:
            results = zip(*(rate_area(city, name, method, combine) for city in cities), strict=True)
            chances, forecast, observed, previous = map(np.concatenate, results)
            bands = np.arange(chances.shape[-1])
            outcomes = observed[:, None] > bands
            scores = [(forecast == observed).mean(), compute_ranked_score(chances, outcomes)]
            scores += [(previous == observed).mean(), np.abs(previous - observed).mean()]
            print_row(f"{method}, {name}", [*scores, len(observed)])
            pairs.append([chances.ravel(), outcomes.ravel()])
        print("Reliability: mean probability, observed frequency, count")
        chances, outcomes = np.concatenate(pairs, axis=1)
        bins = np.digitize(chances, [0.1, 0.3, 0.5, 0.7, 0.9])
        for is_in_bin in bins == np.unique(bins)[:, None]:
            print_row("", [chances[is_in_bin].mean(), outcomes[is_in_bin].mean(), is_in_bin.sum()])


def main(step: str, data: Path, cache: Path) -> None:
    cities = []
    for name, city in CITIES[step].items():
        cities.append(samples := load_samples(data, city, cache / f"{name}.npz"))
        counts = np.isfinite(samples.quantiles[..., 0, 0]).sum(axis=(0, 1))
        print(f"{name}: {len(samples.hours)} stations, station-days by pollutant {counts}")
    if step == "choose":
        print_pollutant_scores(cities, SCORED_INDICES, (1, 1.25, 1.5, 2, 3, IDENTICAL))
        print_station_scores(cities, (1, 2, 2.5, 3, 4, 6, IDENTICAL), (0, 0.5, 0.7, 0.8, 0.9, 1))
    else:
        print_pollutant_scores(cities, SCORED_INDICES, (1, joint.POLLUTANT_DEPENDENCE, IDENTICAL))
        dependences = 1, joint.STATION_DEPENDENCE, IDENTICAL
        print_station_scores(cities, dependences, (0, joint.STATION_CORRELATION, 1))
        print_area_verification(cities)
    print_aqhi_scores(cities)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=list(CITIES))
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    main(**vars(parser.parse_args()))
