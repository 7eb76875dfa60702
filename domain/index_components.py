"""Vectorized evaluation of an index, for a day or for the present.

An array of components has these rows on its first axis: the concentration (µg/m³) for each table,
the concentration for each term of an additive index, and then the sum of the terms, if any.
"""

from collections.abc import Callable, Sequence
from typing import Final, Literal, NamedTuple, cast

import numpy as np

from smogcast.domain import averaging
from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.arrays import FloatArray, IntArray
from smogcast.domain.averaging import STATISTICS, Period, Statistic
from smogcast.domain.index_tables import DoubleArray, Scale
from smogcast.domain.joint_probability import (
    POLLUTANT_CORRELATION,
    POLLUTANT_DEPENDENCE,
    combine_probabilities,
    compute_sum_quantiles,
)
from smogcast.domain.quantiles import compute_exceedance_probability
from smogcast.domain.variables import COLUMNS, Pollutant

TERM_HOURS: Final = 3
NO_LEVEL: Final = -1
_KEY_BASE: Final = 1e5


class Candidate(NamedTuple):
    """A table or a term: a possible source of the overall index."""

    pollutant: Pollutant
    averaging: Statistic | Period
    scale: Scale
    is_term: bool


class Scores(NamedTuple):
    """Each array has shape (candidates, ...). A term has the level and value of the sum."""

    levels: IntArray
    """`NO_LEVEL` where the candidate does not apply."""
    values: DoubleArray
    sort_keys: DoubleArray
    """Orders by level, value and then concentration. Negative for `NO_LEVEL`."""


class IndexEvaluator:
    """The tables and terms of `index` that apply to `scope`."""

    def __init__(self, index: AirQualityIndex, scope: Literal["day", "now"]) -> None:
        self.index = index
        self._tables = [table for table in index.tables if getattr(table, scope)]
        self.candidates = [
            Candidate(table.pollutant, getattr(table, scope), index.scales[table], is_term=False)
            for table in self._tables
        ]
        for term in index.terms:
            period: Statistic | Period = term.day if scope == "day" else "3h"
            self.candidates.append(Candidate(term.pollutant, period, index.sum_scale, is_term=True))

    def select_statistics(self, statistics: DoubleArray) -> DoubleArray:
        """Return components (components, ...) from (..., POLLUTANTS, STATISTICS) of a day."""
        return self._create_components(
            lambda column, name: statistics[..., column, STATISTICS.index(cast(Statistic, name))]
        )

    def select_quantiles(self, quantiles: DoubleArray) -> DoubleArray:
        """Return (components, ..., quantiles) from (..., POLLUTANTS, STATISTICS, quantiles)."""
        components = self.select_statistics(np.moveaxis(quantiles, -1, -3))
        if self.index.terms:
            contributions = self._compute_contributions(components[len(self._tables) : -1])
            total = compute_sum_quantiles(contributions, POLLUTANT_CORRELATION)
            components[-1] = np.where(np.isnan(components[-1]), np.nan, total)
        return components

    def average_current(self, hours: FloatArray) -> DoubleArray:
        """Return components from measurements (..., hours, POLLUTANTS) that end at present."""
        return self._create_components(
            lambda column, name: averaging.compute_current_average(
                hours[..., column], cast(Period, name), self.index.min_valid_hours
            )
        )

    def average_day(self, hours: FloatArray) -> DoubleArray:
        """Return components from a local day's measurements (..., hours, POLLUTANTS)."""
        components = self._create_components(
            lambda column, name: averaging.compute_day_statistic(
                hours[..., column], cast(Statistic, name), self.index.min_valid_hours
            )
        )
        if terms := self.index.terms:
            series = np.array([hours[..., COLUMNS[term.pollutant]] for term in terms])
            means = averaging.compute_running_means(series, TERM_HOURS).astype(float)
            peak = np.fmax.reduce(self._compute_contributions(means).sum(axis=0), axis=-1)
            components[-1] = np.where(np.isnan(components[-1]), np.nan, peak)
        return components

    def _create_components(
        self, get_average: Callable[[int, str], DoubleArray | FloatArray]
    ) -> DoubleArray:
        rows = [get_average(COLUMNS[item.pollutant], item.averaging) for item in self.candidates]
        pollutants = [candidate.pollutant for candidate in self.candidates]
        for row, table in enumerate(self._tables):
            if table.overflow:
                first = pollutants.index(table.pollutant)
                rows[row] = rows[row] * self.candidates[first].scale.is_exceeded(rows[first])
        if self.index.terms:
            rows.append(self._compute_contributions(rows[len(self._tables) :]).sum(axis=0))
        return np.array(rows, float)

    def _compute_contributions(
        self, concentrations: Sequence[DoubleArray | FloatArray] | DoubleArray
    ) -> DoubleArray:
        pairs = zip(self.index.terms, concentrations, strict=True)
        return np.array([term.compute_contribution(values) for term, values in pairs])

    def compute_scores(self, components: DoubleArray) -> Scores:
        """Rate components (components, ...) that are measurements or medians."""
        shape = len(self.candidates), *components.shape[1:]
        scores = Scores(np.full(shape, NO_LEVEL), np.zeros(shape), np.full(shape, -1.0))
        for row, (_, _, scale, is_term) in enumerate(self.candidates):
            if np.isnan(rated := components[-1 if is_term else row]).all():
                continue
            is_applicable, rated = scale.is_applicable(rated), np.nan_to_num(rated)
            positions = scale.compute_positions(rated)
            if is_term:  # The largest term is the dominant one.
                term = self.index.terms[row - len(self._tables)]
                positions += np.nan_to_num(term.compute_contribution(components[row])) / 1000
            if self.index.values:
                scores.values[row] = self.index.round_values(scale.compute_values(rated))
            levels = scores.levels[row] = np.where(
                is_applicable, scale.compute_levels(rated), NO_LEVEL
            )
            keys = (levels * _KEY_BASE + scores.values[row]) * _KEY_BASE + positions.clip(0)
            scores.sort_keys[row] = np.where(is_applicable, keys, -1)
        return scores

    def compute_chances(self, components: DoubleArray) -> DoubleArray:
        """Return the probability of exceeding each band but the last: (candidates, ..., bands - 1).

        `components` has shape (components, ..., quantiles). Missing ones have probability 0.
        """
        chances = []
        for row, (_, _, scale, is_term) in enumerate(self.candidates):
            quantiles = components[-1 if is_term else row][..., None, :]
            is_reachable = np.isfinite(scale.exceedance_thresholds)
            thresholds = np.where(is_reachable, scale.exceedance_thresholds, 0)
            chances.append(compute_exceedance_probability(quantiles, thresholds) * is_reachable)
        return np.nan_to_num(chances)

    def group_chances(self, chances: DoubleArray) -> dict[Pollutant | None, DoubleArray]:
        """Reduce the result of `compute_chances` to each pollutant, and to None for the sum."""
        groups: dict[Pollutant | None, DoubleArray] = {}
        for candidate, values in zip(self.candidates, chances, strict=True):
            # Two statistics of one pollutant are treated as perfectly dependent.
            key = None if candidate.is_term else candidate.pollutant
            groups[key] = np.maximum(groups.get(key, 0), values)
        return groups

    def combine_chances(
        self, chances: DoubleArray, dependence: float = POLLUTANT_DEPENDENCE
    ) -> DoubleArray:
        """Reduce the result of `compute_chances` to that of the overall index."""
        return combine_probabilities(np.array([*self.group_chances(chances).values()]), dependence)
