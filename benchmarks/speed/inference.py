"""The inference step of the workers that smogcast is compared with.

With a message in the environment variable `FORECAST`, the step is reduced to its library calls.
"""

import os
from collections.abc import Buffer, Callable, Sequence
from functools import partial
from unittest import mock

import numpy as np
import orjson

from smogcast.daemon.forecaster.past_weather import PastWeather
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS
from smogcast.domain.weather import PAST_WEATHER_HOURS, build_weather_inputs
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.inference.litert.runner import LitertRunner
from smogcast.forecasting.inference.predictor import Predictor
from smogcast.forecasting.inference.serialization import ForecastRequest, create_forecast_messages
from speed.synthetic_data import HISTORY_END_TIME, create_weather_run, stack_windows

type InferenceStep = Callable[[Sequence[ForecastRequest], Sequence[Buffer]], list[bytes | None]]
"""Maps requests and their windows, serialized series by series, to forecast messages."""
_PAST_WEATHER_RUN = PastWeather().combine_runs([create_weather_run()])


def _run_inference(
    model: Predictor, requests: Sequence[ForecastRequest], windows: Sequence[Buffer]
) -> list[bytes | None]:
    values = np.frombuffer(bytearray().join(windows), np.float32)
    starts = np.array([request.origin for request in requests]) - PAST_WEATHER_HOURS * HOUR
    runs = [_PAST_WEATHER_RUN] * len(starts)
    past_weather = build_weather_inputs(runs, starts, PAST_WEATHER_HOURS)
    values = values.reshape(len(requests), -1, WINDOW_HOURS).swapaxes(1, 2)
    return create_forecast_messages(model, requests, values, None, past_weather)


def _record_library_calls(model: Predictor, forecast: bytes) -> InferenceStep:
    """Return a step that runs the graphs on constant inputs and formats constant numbers."""
    size = model.max_batch_size
    origins = np.full(size, HISTORY_END_TIME)
    windows = stack_windows(range(size))
    weather = build_weather_inputs([create_weather_run()] * size, origins, model.task.horizon)
    with mock.patch.object(LitertRunner, "run", autospec=True, side_effect=LitertRunner.run) as spy:
        result = model.predict(InputBatch.from_windows(origins, windows, weather), ["UTC"] * size)
    arrays = result.hourly, result.daily, *result.daily_maxima.values()
    numbers = np.hstack([array.reshape(size, -1) for array in arrays]).round(2).copy()

    def replay_calls(
        requests: Sequence[ForecastRequest], _: Sequence[Buffer]
    ) -> list[bytes | None]:
        for (runner, inputs), _ in spy.call_args_list:
            runner.run({name: array[: len(requests)] for name, array in inputs.items()})
        orjson.dumps(numbers[: len(requests)], option=orjson.OPT_SERIALIZE_NUMPY)
        return [forecast] * len(requests)

    return replay_calls


def create_inference_step(model: Predictor) -> InferenceStep:
    model.warm_up()
    if forecast := os.getenv("FORECAST"):
        return _record_library_calls(model, forecast.encode())
    return partial(_run_inference, model)
