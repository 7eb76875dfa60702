"""Combines forecasts whose errors are correlated: of an area's stations, or of several pollutants.

Maxima follow a copula whose `dependence` is 1 or more, and infinite for identical errors. Sums have
one correlation between all pairs. docs/benchmarks/indices.md shows how the parameters were chosen.
All functions reduce the first axis, ignore NaN members, and return a single member unchanged.
"""

from collections.abc import Callable
from typing import Final, Literal

import numpy as np
from numpy.typing import ArrayLike

from smogcast.domain.index_tables import DoubleArray
from smogcast.domain.quantiles import LOG_ODDS, MEDIAN_INDEX, compute_exceedance_probability

AreaMethod = Literal["worst", "mean"]
type Copula = Callable[[DoubleArray, float], DoubleArray]

POLLUTANT_DEPENDENCE: Final = 1.5
STATION_DEPENDENCE: Final = 2.5
POLLUTANT_CORRELATION: Final = 0.1
STATION_CORRELATION: Final = 0.7
_TAIL_STEPS: Final = np.array([1, 3, 8])
"""Evaluation points above the highest q95, in multiples of its log distance from q90."""


def _compute_hazards(probabilities: DoubleArray) -> DoubleArray:
    return np.asarray(-np.log1p(-np.minimum(np.nan_to_num(probabilities), 1 - 1e-12)))


def _compute_norm(values: DoubleArray, order: float) -> DoubleArray:
    return np.asarray((values**order).sum(axis=0) ** (1 / order))


def combine_probabilities(probabilities: DoubleArray, dependence: float) -> DoubleArray:
    """Return the probability of at least one of the events (events, ...). NaN counts as 0.

    This is the Gumbel copula, for which a `dependence` of 1 is independence.
    """
    return np.asarray(-np.expm1(-_compute_norm(_compute_hazards(probabilities), dependence)))


def combine_odds(probabilities: DoubleArray, dependence: float) -> DoubleArray:
    """Like `combine_probabilities`, with lower tail dependence too: a BB1 (Clayton-Gumbel) copula.

    On a clean day, all of an area's stations are below their forecasts together. The Gumbel copula
    makes that too unlikely, which raises the maximum's median and its lower quantiles.
    """
    odds = _compute_norm(np.expm1(_compute_hazards(probabilities)), dependence)
    return odds / (1 + odds)


def compute_maximum_quantiles(
    quantiles: DoubleArray, dependence: float, copula: Copula = combine_probabilities
) -> DoubleArray:
    """Return the quantiles of the highest of the members (members, ..., quantiles)."""
    highest = np.fmax.reduce(quantiles, axis=0)
    has_several = np.isfinite(quantiles[..., :1]).sum(axis=0) > 1
    if not has_several.any():
        return np.asarray(highest)
    # Evaluate the distribution at and above `highest`, and invert it by interpolating log-odds.
    logs = np.log1p(highest)
    tail = logs[..., -1:] + _TAIL_STEPS * np.maximum(np.diff(logs[..., -2:]), 0.01)
    points = np.concatenate([logs, tail], axis=-1)
    probabilities = compute_exceedance_probability(quantiles[..., None, :], np.expm1(points))
    exceedances = copula(probabilities, dependence).clip(1e-9, 1 - 1e-9)
    log_odds = np.log(1 / exceedances - 1)
    upper = (log_odds[..., None] <= LOG_ODDS).sum(axis=-2).clip(1, points.shape[-1] - 1)
    (low, high), (low_odds, high_odds) = (
        [np.take_along_axis(array, index, -1) for index in (upper - 1, upper)]
        for array in (points, log_odds)
    )
    fraction = ((LOG_ODDS - low_odds) / np.maximum(high_odds - low_odds, 1e-9)).clip(0, 1)
    maxima = np.maximum(np.expm1(low + fraction * (high - low)), highest)
    return np.asarray(np.where(has_several, maxima, highest))


def compute_sum_quantiles(quantiles: DoubleArray, correlation: float) -> DoubleArray:
    """Return the quantiles of the sum of the members (members, ..., quantiles)."""
    medians = quantiles[..., MEDIAN_INDEX, None]
    distances = np.nan_to_num(quantiles - medians)
    total = distances.sum(axis=0)
    variance = correlation * total**2 + (1 - correlation) * (distances**2).sum(axis=0)
    return np.asarray(np.nansum(medians, axis=0) + np.sign(total) * np.sqrt(variance))


def compute_mean_quantiles(quantiles: DoubleArray, correlation: float) -> DoubleArray:
    """Return the quantiles of the mean of the members (members, ..., quantiles)."""
    counts = np.isfinite(quantiles[..., :1]).sum(axis=0)
    return compute_sum_quantiles(quantiles, correlation) / np.where(counts, counts, np.nan)


def combine_stations(
    quantiles: ArrayLike, method: AreaMethod, *, is_hourly: bool = False
) -> DoubleArray:
    """Return the quantiles of an area's value from (stations, ..., quantiles) in µg/m³.

    Requires one or more stations. The result is NaN where all of them are. Set `is_hourly` for
    single hours, whose errors are less dependent than those of daily statistics.
    """
    quantiles = np.asarray(quantiles, float)
    if method == "mean":
        return compute_mean_quantiles(quantiles, STATION_CORRELATION)
    maxima, is_forecast = quantiles[0].copy(), np.isfinite(quantiles[..., 0]).any(axis=0)
    copula = combine_probabilities if is_hourly else combine_odds
    members = quantiles[:, is_forecast]
    maxima[is_forecast] = compute_maximum_quantiles(members, STATION_DEPENDENCE, copula)
    return np.asarray(maxima)
