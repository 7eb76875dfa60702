"""smogcast's worker loop with the least that any design must do for a reading.

It decodes the JSON and stores one row in Redis. It validates nothing, and its windows never change.
The arguments are the model's directory and the number of forecasts for each reading. The
environment variable `THREAD_COUNT` sets the number of inference threads.
"""

import gc
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import batched
from pathlib import Path

import orjson

from smogcast.application.factories import connect_bus
from smogcast.application.roles import BATCHES_PER_POLL, SWITCH_INTERVAL_SECONDS
from smogcast.domain.variables import VARIABLES
from smogcast.forecasting.inference.predictor import INFERENCE_THREAD_COUNT
from smogcast.forecasting.inference.serialization import ForecastRequest
from smogcast.model_store.model_directory import load_predictor
from smogcast.runtime.processes import limit_garbage_collection, limit_malloc_arenas
from smogcast.runtime.settings import Settings
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import NO_RESTORE_CHECKS, Message, Patch, Record
from smogcast.streaming.topics import FORECASTER, FORECASTS, READINGS
from smogcast.streaming.worker import Worker, WorkerOptions
from speed.inference import create_inference_step
from speed.synthetic_data import HISTORY_END_TIME, create_weather_run, get_window_values

ROW = bytes(4 * len(VARIABLES))
limit_malloc_arenas()
model, forecast_count = load_predictor(Path(sys.argv[1])), int(sys.argv[2])
thread_count = int(os.getenv("THREAD_COUNT", INFERENCE_THREAD_COUNT))
run_inference, executor = create_inference_step(model), ThreadPoolExecutor(thread_count)


@cache
def load_station(station: str) -> tuple[ForecastRequest, bytes]:
    now = HISTORY_END_TIME
    request = ForecastRequest(station, now, now, "UTC", create_weather_run())
    return request, get_window_values(station).T.tobytes()


def create_messages(stations: Sequence[str]) -> list[Message]:
    requests, windows = zip(*map(load_station, stations), strict=True)
    pairs = zip(stations, run_inference(requests, list(windows)), strict=True)
    return [Message(FORECASTS, station.encode(), value) for station, value in pairs]


class PendingPatches(list[Patch]):
    def take_patches(self, *, snapshot: bool) -> list[Patch]:
        patches = self.copy()
        self.clear()
        return patches


class MinimalStage:
    name, topic, restore_policy = FORECASTER, READINGS, NO_RESTORE_CHECKS

    def restore_state(self, entries: Mapping[str, bytes]) -> PendingPatches:
        return PendingPatches()

    def start_batch(
        self, records: Sequence[Record], states: Mapping[int, PendingPatches], bus: Bus
    ) -> Callable[[], list[Message]]:
        tasks = []
        for group in batched(records, model.max_batch_size, strict=False):
            stations = [orjson.loads(record.value)["station"] for record in group]
            for record, station in zip(group, stations, strict=True):
                states[record.partition].append(Patch(station, 0, ROW))
            tasks += [executor.submit(create_messages, stations) for _ in range(forecast_count)]
        return lambda: [message for task in tasks for message in task.result()]


gc.freeze()
limit_garbage_collection()
sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
batch_size = Settings().batch // forecast_count
bus = connect_bus(Settings(batch=BATCHES_PER_POLL * batch_size))
worker = Worker(MinimalStage(), bus, WorkerOptions(batch_size=batch_size))
while True:
    worker.run_once(1)
