"""Shrinks a fine-tuned model towards its parent, because it memorizes a region's few episodes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product, starmap
from typing import Final, NamedTuple

import numpy as np

from smogcast.domain.arrays import FloatArray
from smogcast.domain.quantiles import compute_pinball_loss
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.inference.predictor import Predictor
from smogcast.forecasting.networks.base import Arrays

WEATHER_LAYER_PREFIXES: Final = ("weather_", "regression_", "location_", "provider")
WEATHER_FRACTIONS: Final = (1, 0.7)
OTHER_FRACTIONS: Final = (1, 0.5, 0.15)
"""Candidate fractions of the change in weights to keep. The effect of weather is the most local."""


class BlendFractions(NamedTuple):
    weather: float
    other: float


def blend_weights(parent: Arrays, tuned: Arrays, fractions: BlendFractions) -> Arrays:
    weights = {}
    for name, array in parent.items():
        fraction = fractions.weather if name.startswith(WEATHER_LAYER_PREFIXES) else fractions.other
        weights[name] = array + np.float32(fraction) * (tuned[name] - array)
    return weights


def select_blend_fractions(
    parent: Arrays, tuned: Predictor, validation: Sequence[tuple[InputBatch, FloatArray]]
) -> BlendFractions:
    """Return the fractions whose blend of `parent` and `tuned` has the least validation loss."""

    def compute_loss(fractions: BlendFractions) -> float:
        predictor = replace(tuned, weights=blend_weights(parent, tuned.weights, fractions))
        losses = [
            compute_pinball_loss(predictor.predict_uncalibrated(batch)["values"], observed)
            for batch, observed in validation
        ]
        return float(np.nanmean(np.concatenate(losses)))

    candidates = starmap(BlendFractions, product(WEATHER_FRACTIONS, OTHER_FRACTIONS))
    return min(candidates, key=compute_loss)
