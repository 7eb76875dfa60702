"""Rates the forecasts and measurements of stations and areas on an air-quality index.

`quantiles` is a result of `day_statistics.stack_forecasts`. `hours` has shape (stations, hours,
POLLUTANTS) in µg/m³. An area requires one or more stations.
"""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any, Final

import numpy as np

from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.arrays import FloatArray
from smogcast.domain.index_components import NO_LEVEL, IndexEvaluator
from smogcast.domain.index_tables import DoubleArray
from smogcast.domain.joint_probability import AreaMethod, combine_stations
from smogcast.domain.quantiles import MEDIAN_INDEX, QUANTILE_NAMES
from smogcast.domain.ratings import DayRating, Rating

_LOW_INDEX: Final = QUANTILE_NAMES.index("q10")
_HIGH_INDEX: Final = QUANTILE_NAMES.index("q90")


def _describe_samples(
    evaluator: IndexEvaluator, components: DoubleArray, extra_fields: dict[str, DoubleArray]
) -> Iterator[dict[str, Any] | None]:
    """Yield the fields of each sample's rating, or None. `components` is (components, samples).

    Each of `extra_fields` has shape (candidates, samples, ...), and is added to the sub-indices.
    """
    index, scores = evaluator.index, evaluator.compute_scores(components)
    arrays = {"concentration": components.round(2), "level": scores.levels, **extra_fields}
    columns = {name: array.tolist() for name, array in arrays.items()}
    values = scores.values.astype(int).tolist()
    for sample, rows in enumerate(np.argsort(-scores.sort_keys, 0, kind="stable").T.tolist()):
        ranked = []
        sub_indices: dict[str, dict[str, Any]] = {}
        for row in (row for row in rows if columns["level"][row][sample] != NO_LEVEL):
            pollutant, averaging, _, is_term = evaluator.candidates[row]
            fields = {name: column[row][sample] for name, column in columns.items()}
            fields["pollutant"], fields["averaging"] = pollutant, averaging
            fields["category"] = index.bands[fields["level"]].name
            fields["value"] = values[row][sample] if index.values else None
            ranked.append(fields)
            if not is_term:
                sub_indices.setdefault(pollutant, fields)
        rated = {fields["pollutant"] for fields in ranked}
        missing = [pollutant for pollutant in index.pollutants if pollutant not in rated]
        summary = {"sub_indices": list(sub_indices.values()), "missing": missing}
        yield ranked[0] | summary if ranked else None


def _rate_measurements(evaluator: IndexEvaluator, components: DoubleArray) -> list[Rating | None]:
    samples = _describe_samples(evaluator, components, {})
    return [Rating.model_validate(fields) if fields else None for fields in samples]


def _rate_quantiles(
    evaluator: IndexEvaluator, components: DoubleArray, dates: Sequence[Sequence[date]]
) -> list[list[DayRating]]:
    """Rate `components` (components, stations, days, quantiles), given each station's `dates`."""
    day_count = components.shape[2]
    components = components.reshape(len(components), -1, len(QUANTILE_NAMES))
    chances = evaluator.compute_chances(components)
    groups, overall = evaluator.group_chances(chances), evaluator.combine_chances(chances).round(3)
    keys = (None if item.is_term else item.pollutant for item in evaluator.candidates)
    extra_fields = {
        "low": components[..., _LOW_INDEX].round(2),
        "high": components[..., _HIGH_INDEX].round(2),
        "chances": np.array([groups[key] for key in keys]).round(3),
    }
    probabilities = np.abs(np.diff(overall, prepend=1, append=0)).round(3)
    ratings: list[list[DayRating]] = [[] for _ in dates]
    samples = _describe_samples(evaluator, components[..., MEDIAN_INDEX], extra_fields)
    for sample, fields in enumerate(samples):
        if fields:
            station, day = divmod(sample, day_count)
            fields["date"], fields["chances"] = dates[station][day], overall[sample].tolist()
            fields["probabilities"] = probabilities[sample].tolist()
            ratings[station].append(DayRating.model_validate(fields))
    return ratings


def _combine_measurements(components: DoubleArray, method: AreaMethod) -> DoubleArray:
    """Reduce (components, stations) to (components, 1)."""
    if method == "worst":
        return np.asarray(np.fmax.reduce(components, axis=1, keepdims=True))
    counts = np.isfinite(components).sum(axis=1, keepdims=True)
    return np.nansum(components, axis=1, keepdims=True) / np.where(counts, counts, np.nan)


def rate_station_days(
    index: AirQualityIndex, quantiles: DoubleArray, dates_by_station: Sequence[Sequence[date]]
) -> list[list[DayRating]]:
    """Return each station's ratings, without the days for which the index lacks its inputs."""
    evaluator = IndexEvaluator(index, "day")
    return _rate_quantiles(evaluator, evaluator.select_quantiles(quantiles), dates_by_station)


def rate_days(
    index: AirQualityIndex, quantiles: DoubleArray, dates: Sequence[date]
) -> list[list[DayRating]]:
    """Like `rate_station_days`, for stations that have the same `dates`."""
    return rate_station_days(index, quantiles, [dates] * len(quantiles))


def rate_areas(
    index: AirQualityIndex,
    quantiles_by_area: Sequence[DoubleArray],
    dates_by_area: Sequence[Sequence[date]],
    method: AreaMethod,
) -> list[list[DayRating]]:
    """Rate each pollutant's highest or mean value over an area, on the days that have any."""
    evaluator = IndexEvaluator(index, "day")
    stations = evaluator.select_quantiles(np.concatenate(quantiles_by_area)).swapaxes(0, 1)
    boundaries = np.cumsum([len(quantiles) for quantiles in quantiles_by_area[:-1]], dtype=int)
    areas = [combine_stations(members, method) for members in np.split(stations, boundaries)]
    return _rate_quantiles(evaluator, np.stack(areas, axis=1), dates_by_area)


def rate_area_days(
    index: AirQualityIndex, quantiles: DoubleArray, dates: Sequence[date], method: AreaMethod
) -> list[DayRating]:
    """Like `rate_areas`, for one area."""
    return rate_areas(index, [quantiles], [dates], method)[0]


def select_most_probable_band(index: AirQualityIndex, rating: DayRating) -> tuple[int, int | None]:
    """Return the band's level, and its index value that is nearest to `rating.value`.

    `rating.level` is the band of the highest median, which is right less often. Of equally
    probable bands, the highest is selected.
    """
    _, level = max((probability, level) for level, probability in enumerate(rating.probabilities))
    if rating.value is None or level == rating.level:
        return level, rating.value
    if level < rating.level:
        return level, index.bands[level].max_value
    return level, (index.bands[level - 1].max_value or 0) + 1


def rate_current(index: AirQualityIndex, hours: FloatArray) -> list[Rating | None]:
    """Rate each station at the last of `hours`. None if too few hours are measured."""
    evaluator = IndexEvaluator(index, "now")
    return _rate_measurements(evaluator, evaluator.average_current(hours))


def rate_area_current(
    index: AirQualityIndex, hours: FloatArray, method: AreaMethod
) -> Rating | None:
    evaluator = IndexEvaluator(index, "now")
    components = _combine_measurements(evaluator.average_current(hours), method)
    return _rate_measurements(evaluator, components)[0]


def rate_observed_day(
    index: AirQualityIndex, hours: FloatArray, method: AreaMethod
) -> Rating | None:
    """Rate an area's measurements of one local day: the value that `rate_area_days` forecasts."""
    evaluator = IndexEvaluator(index, "day")
    components = _combine_measurements(evaluator.average_day(hours), method)
    return _rate_measurements(evaluator, components)[0]
