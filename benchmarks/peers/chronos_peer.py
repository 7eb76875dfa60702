"""Amazon's Chronos-2, zero-shot on 720 hours. It downloads its weights from Hugging Face."""

from typing import Any, Final

import numpy as np
import pandas as pd
from chronos import Chronos2Pipeline

from smogcast.domain.arrays import FloatArray, compute_nanmean, create_nan_array
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.timestamps import HORIZON_HOURS, HOUR, WINDOW_HOURS
from smogcast.domain.variables import COLUMNS, WEATHER_VARIABLES
from smogcast.domain.weather import PAST_WEATHER_HOURS
from smogcast.forecasting.evaluation.backtest import Origins

from .task import PeerTask

MODEL_NAME: Final = "amazon/chronos-2"
LEVELS: Final = [int(name[1:]) / 100 for name in QUANTILE_NAMES]


def _create_covariates(weather: FloatArray) -> dict[str, FloatArray]:
    """Average (stations, hours, weather variables) over the stations, with the wind as a vector."""
    series = dict(zip(WEATHER_VARIABLES, np.moveaxis(weather, -1, 0), strict=True))
    speed, angle = series["wind_speed"], np.radians(series.pop("wind_direction"))
    series |= {"wind_east": speed * np.sin(angle), "wind_north": speed * np.cos(angle)}
    return {name: compute_nanmean(values, axis=0) for name, values in series.items()}


def _create_input(task: PeerTask, origins: Origins) -> dict[str, Any]:
    """Return one multivariate series of the stations at one origin.

    The covariates' past is the provider's own, because its forecasts have a steady bias against
    the observed weather.
    """
    station_ids, ages = origins.stations.tolist(), range(0, WINDOW_HOURS, PAST_WEATHER_HOURS)
    pasts, futures = zip(
        *(
            task.weather.build_inputs(station_ids, origins.times - age * HOUR, HORIZON_HOURS)
            for age in ages
        ),
        strict=True,
    )
    past = _create_covariates(np.concatenate(pasts[::-1], axis=1)[:, -WINDOW_HOURS:])
    future = _create_covariates(futures[0])
    names = [
        name for name in past if np.isfinite(past[name]).any() & np.isfinite(future[name]).any()
    ]
    return {
        "target": task.history.get_windows(origins.rows)[..., COLUMNS[task.history.pollutant]],
        "past_covariates": {name: past[name] for name in names},
        "future_covariates": {name: future[name] for name in names},
    }


def forecast_chronos(task: PeerTask) -> FloatArray:
    """Forecast the stations of one origin and area together. Those without an area form one."""
    pipeline, origins = Chronos2Pipeline.from_pretrained(MODEL_NAME), task.origins
    quantiles = create_nan_array(len(origins.times), HORIZON_HOURS, len(LEVELS))
    areas = [task.stations.sites[station].area or "" for station in origins.stations]
    keys = pd.DataFrame({"time": origins.times, "area": areas})
    for rows in keys.groupby(["time", "area"]).indices.values():
        inputs = [_create_input(task, origins.select(rows))]
        (output,), _ = pipeline.predict_quantiles(inputs, HORIZON_HOURS, LEVELS)
        quantiles[rows] = output.numpy()
    return np.sort(quantiles).clip(0)
