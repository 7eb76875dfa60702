"""Encodes forecasts in the JSON schema of `domain.events.Forecast`, without pydantic for speed."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, Final, NamedTuple

import numpy as np
import orjson

from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.sensor_health import HEALTH_BY_CODE
from smogcast.domain.spatial.grid import REGION_SHAPE
from smogcast.domain.spatial.sectors import SECTORS
from smogcast.domain.timestamps import format_timestamp
from smogcast.domain.variables import VARIABLES
from smogcast.domain.weather import WeatherRun, build_weather_inputs
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.inference.predictor import Prediction, Predictor
from smogcast.forecasting.networks.base import Network

_HEALTH_JSON: Final = tuple(
    orjson.Fragment(health.model_dump_json(exclude_none=True)) for health in HEALTH_BY_CODE
)


class ForecastRequest(NamedTuple):
    station: str
    origin: int
    issued_at: int
    timezone: str
    weather: WeatherRun


class ModelSelection(NamedTuple):
    """A model and the requests that it forecasts."""

    predictor: Predictor
    rows: IntArray
    region: FloatArray
    """`InputBatch.region` of the model's pollutant, for each of `rows`."""


def compute_forecast_id(station: str, pollutant: str, origin: int) -> str:
    key = f"{station}\n{pollutant}\n{format_timestamp(origin)}"
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _encode_objects(keys: Sequence[str], values: np.ndarray) -> list[orjson.Fragment]:
    """Return a JSON object for each row of `values`, of shape (rows, keys[, list items]).

    One call formats the whole batch, because each array costs orjson as much as 20 numbers.
    """
    has_lists = values.ndim == 3
    flat = np.ascontiguousarray(values).reshape(-1, *values.shape[2:])
    text = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    parts = text[2:-2].split(b"],[") if has_lists else text[1:-1].split(b",")
    template = orjson.dumps(dict.fromkeys(keys, orjson.Fragment(b"[%b]" if has_lists else b"%b")))
    return [orjson.Fragment(template % row) for row in batched(parts, len(keys), strict=True)]


def _encode_quantiles(quantiles: FloatArray) -> list[orjson.Fragment]:
    return _encode_objects(QUANTILE_NAMES, quantiles.swapaxes(1, 2).round(2))


def _encode_attention(prediction: Prediction, network: Network) -> list[dict[str, Any]]:
    """Return each sample's `attention` field."""
    weights = {name: _round_attention(array) for name, array in prediction.attention.items()}
    rows: list[dict[str, Any]] = [{} for _ in prediction.dates]
    if "time" in weights:
        time_edges = orjson.Fragment(orjson.dumps(network.get_time_spans()))
        for row, values in zip(rows, weights["time"].tolist(), strict=True):
            row["time"], row["time_edges"] = values, time_edges
    if "variables" in weights:
        objects = _encode_objects(network.feature_names, weights["variables"])
        for row, encoded in zip(rows, objects, strict=True):
            row["variables"] = encoded
    if "region" in weights and len(indices := np.flatnonzero(prediction.neighbour_counts)):
        objects = _encode_objects(SECTORS, weights["region"][indices])
        for index, encoded in zip(indices.tolist(), objects, strict=True):
            rows[index]["region"] = encoded
    return rows


def _round_attention(weights: FloatArray) -> np.ndarray:
    """Round to six decimals so that each row still sums to 1."""
    rounded = weights.astype(float).round(6)
    rounded[np.arange(len(rounded)), rounded.argmax(axis=1)] += 1 - rounded.sum(axis=1)
    return rounded.round(6)


def create_forecast_messages(
    predictor: Predictor,
    requests: Sequence[ForecastRequest],
    windows: FloatArray,
    region: FloatArray | None = None,
    past_weather: FloatArray | None = None,
    coordinates: FloatArray | None = None,
) -> list[bytes | None]:
    """Return a JSON message for each request, or None where the forecast is not finite.

    The arrays have a row for each request, and go to `InputBatch.from_windows`.
    """
    region = create_nan_array(len(requests), *REGION_SHAPE) if region is None else region
    selection = ModelSelection(predictor, np.arange(len(requests)), region)
    (messages,) = create_shared_forecast_messages(
        [selection], requests, windows, past_weather, coordinates
    )
    return messages


def create_shared_forecast_messages(
    selections: Sequence[ModelSelection],
    requests: Sequence[ForecastRequest],
    windows: FloatArray,
    past_weather: FloatArray | None = None,
    coordinates: FloatArray | None = None,
) -> list[list[bytes | None]]:
    """Return the result of `create_forecast_messages` for the rows of each selection.

    The windows are screened once, in place, however many pollutants are forecast from them.
    """
    origins = np.array([request.origin for request in requests])
    horizon = max(selection.predictor.task.horizon for selection in selections)
    weather = build_weather_inputs([request.weather for request in requests], origins, horizon)
    # Only the health of a PM2.5 sensor depends on the neighbours.
    pm25_region = create_nan_array(len(requests), *REGION_SHAPE)
    for predictor, rows, region in selections:
        if predictor.task.pollutant == "pm25":
            pm25_region[rows] = region
    shared = InputBatch.from_windows(
        origins, windows, weather, pm25_region, past_weather, coordinates
    )
    results = []
    for predictor, rows, region in selections:
        batch = shared.select_rows(rows)
        batch = replace(batch, region=region, weather=batch.weather[:, : predictor.task.horizon])
        selected = [requests[row] for row in rows.tolist()]
        results.append(_encode_forecasts(predictor, selected, batch) if selected else [])
    return results


@np.errstate(over="ignore", invalid="ignore")
def _encode_forecasts(
    predictor: Predictor, requests: Sequence[ForecastRequest], batch: InputBatch
) -> list[bytes | None]:
    task, windows = predictor.task, batch.windows
    prediction = predictor.predict_unchecked(batch, [request.timezone for request in requests])

    hourly, attention = (
        _encode_quantiles(prediction.hourly),
        _encode_attention(prediction, predictor.network),
    )
    statistics = {"quantiles": prediction.daily, **prediction.daily_maxima}
    daily = {name: _encode_quantiles(array) for name, array in statistics.items()}
    is_present = np.isfinite(windows[:, -task.window :, task.column])
    coverage = (is_present.sum(axis=1, dtype=np.int16) / task.window).round(3).tolist()
    had_weather, neighbours = prediction.had_weather.tolist(), prediction.neighbour_counts.tolist()
    fault_causes = batch.fault_causes[:, task.column].tolist()
    stuck: list[dict[str, int]] = [{} for _ in requests]
    for row, column in np.argwhere(batch.stuck_counts).tolist():
        stuck[row][VARIABLES[column]] = int(batch.stuck_counts[row, column])
    messages: list[bytes | None] = []
    for row, (station, origin, issued_at, timezone, weather_run) in enumerate(requests):
        forecast = {
            "version": 1,
            "id": compute_forecast_id(station, task.pollutant, origin),
            "station": station,
            "pollutant": task.pollutant,
            "origin": format_timestamp(origin),
            "issued_at": format_timestamp(issued_at),
            "model": predictor.name,
            "quantiles": hourly[row],
            "daily": {
                "timezone": timezone,
                "dates": prediction.dates[row],
                **{name: objects[row] for name, objects in daily.items()},
            },
            "attention": attention[row],
            "inputs": {
                "coverage": coverage[row],
                "stuck": stuck[row],
                "neighbours": neighbours[row],
                "weather_forecast": had_weather[row],
                "weather_simulated": had_weather[row] and weather_run.simulated,
                "health": _HEALTH_JSON[fault_causes[row]],
            },
        }
        messages.append(orjson.dumps(forecast) if prediction.is_finite[row] else None)
    return messages
