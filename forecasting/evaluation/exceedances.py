"""Verification of tomorrow's exceedances and categories."""

from collections.abc import Callable, Iterator, Sequence
from typing import Final

import numpy as np
import pandas as pd

from smogcast.domain import scores
from smogcast.domain.arrays import FloatArray
from smogcast.domain.quantiles import QUANTILE_NAMES, compute_exceedance_probability
from smogcast.forecasting.evaluation.cases import get_median
from smogcast.forecasting.evaluation.verification import Sample

WARNING_QUANTILES: Final = ("q75", "q90")
"""Scored as warnings besides the median, which is below most peaks."""
PROBABILITY_BIN_EDGES: Final = (0.1, 0.3, 0.5, 0.7, 0.9)
CATEGORY_COLUMNS: Final = ("method", "observed", "forecast", "cases")


def _drop_unscored_cases(sample: Sample) -> Sample:
    return sample.select(np.isfinite(sample.observed))


def _has_all_quantiles(forecast: FloatArray) -> bool:
    return forecast.shape[-1] > 1 and bool(np.isfinite(forecast).all())


def _iterate_warning_levels(forecast: FloatArray) -> Iterator[tuple[str, FloatArray]]:
    if forecast.shape[-1] == 1:
        yield "value", get_median(forecast)
        return
    for name in ("q50", *WARNING_QUANTILES):
        if np.isfinite(values := forecast[:, QUANTILE_NAMES.index(name)]).all():
            yield name, values


def tabulate_exceedances(sample: Sample, thresholds: Sequence[float]) -> pd.DataFrame:
    """Return a contingency table and its scores for each `threshold`, `method` and `warning`.

    A case has a warning if the method's quantile `warning`, or its `value`, is above the threshold.
    `brier` scores the method's probability, which is 0 or 1 without all seven quantiles.
    """
    sample, rows = _drop_unscored_cases(sample), []
    for threshold in thresholds if sample.count else ():
        is_observed = sample.observed > np.float32(threshold)
        for method, forecast in sample.forecasts.items():
            probabilities: np.ndarray = get_median(forecast) > np.float32(threshold)
            if _has_all_quantiles(forecast):
                probabilities = compute_exceedance_probability(forecast.clip(0), threshold)
            for warning, values in _iterate_warning_levels(forecast):
                is_warned = values > np.float32(threshold)
                counts = is_observed, is_observed & is_warned, ~is_observed & is_warned
                rows.append(
                    (
                        *(threshold, method, warning, *(int(flags.sum()) for flags in counts)),
                        *scores.compute_exceedance_scores(is_warned, is_observed).values(),
                        scores.compute_brier_score(probabilities, is_observed),
                    )
                )
    columns = ["threshold", "method", "warning", "exceedances", "hits", "false_alarms"]
    return pd.DataFrame(rows, columns=[*columns, "pod", "far", "csi", "brier"])


def tabulate_reliability(sample: Sample, thresholds: Sequence[float]) -> pd.DataFrame:
    """Return the mean forecast `probability` and the observed `frequency` in probability bins."""
    sample, rows = _drop_unscored_cases(sample), []
    for threshold in thresholds:
        is_observed = sample.observed > np.float32(threshold)
        for method, forecast in sample.forecasts.items():
            if _has_all_quantiles(forecast):
                probabilities = compute_exceedance_probability(forecast.clip(0), threshold)
                bins = np.digitize(probabilities, PROBABILITY_BIN_EDGES)
                for mask in (bins == index for index in np.unique(bins)):
                    means = probabilities[mask].mean(), is_observed[mask].mean()
                    rows.append((threshold, method, *means, int(mask.sum())))
    return pd.DataFrame(rows, columns=["threshold", "method", "probability", "frequency", "cases"])


def tabulate_categories(
    sample: Sample, names: Sequence[str], compute_levels: Callable[[FloatArray], np.ndarray]
) -> pd.DataFrame:
    """Return each method's confusion matrix, as `cases` by `observed` and `forecast` category.

    `compute_levels` maps concentrations to indices of `names`. Only the categories from the lowest
    to the highest that occurs are listed.
    """
    sample = _drop_unscored_cases(sample)
    rows: list[tuple[str, str, str, int]] = []
    if sample.count:
        observed = compute_levels(sample.observed).astype(int)
        predicted = {
            method: compute_levels(get_median(forecast)).astype(int)
            for method, forecast in sample.forecasts.items()
        }
        all_levels = np.concatenate([observed, *predicted.values()])
        levels = range(all_levels.min(), all_levels.max() + 1)
        for method, forecast in predicted.items():
            counts = np.zeros((len(names), len(names)), int)
            np.add.at(counts, (observed, forecast), 1)
            rows += [(method, names[i], names[j], counts[i, j]) for i in levels for j in levels]
    return pd.DataFrame(rows, columns=CATEGORY_COLUMNS)
