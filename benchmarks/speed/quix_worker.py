"""A tuned Quix Streams worker: exactly once, with the model in the directory of its argument.

Like the forecaster, it runs smogcast's batched model in a thread pool. The state is bytes in two
entries, so that a reading adds under 2 kB to the changelog, not 35 kB. It validates nothing, and
requires complete readings in time order.
"""

import gc
import os
import sys
import tempfile
from collections import deque
from collections.abc import Buffer
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from quixstreams import Application, State
from quixstreams.sinks import BaseSink

from smogcast.domain.timestamps import WINDOW_HOURS
from smogcast.domain.variables import VARIABLES
from smogcast.forecasting.inference.predictor import INFERENCE_THREAD_COUNT
from smogcast.forecasting.inference.serialization import ForecastRequest
from smogcast.model_store.model_directory import load_predictor
from speed.inference import create_inference_step
from speed.synthetic_data import create_weather_run, get_window_values

HOUR_BYTES = 4 * len(VARIABLES)
prefix = os.environ["SMOGCAST_TOPIC_PREFIX"]
model, weather_run = load_predictor(Path(sys.argv[1])), create_weather_run()
run_inference = create_inference_step(model)
gc.freeze()
gc.set_threshold(20_000)
sys.setswitchinterval(0.0005)
app = Application(
    os.environ["SMOGCAST_KAFKA"],
    consumer_group=f"{prefix}.forecaster",
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=0.5,
    consumer_poll_timeout=0.05,
    state_dir=tempfile.mkdtemp(dir=os.environ["SMOGCAST_HOME"]),
    producer_extra_config={"queue.buffering.max.messages": 0},
)


def append_reading(message: bytes, state: State) -> tuple[dict[str, Any], Buffer]:
    reading = orjson.loads(message)
    older, recent = state.get_bytes("older"), state.get_bytes("recent", b"")
    if older is None:
        # Staggers the stations' daily rewrites, as in a long-running deployment.
        initial, age = get_window_values(reading["station"]), int(reading["station"]) % 24
        older, recent = np.roll(initial.T, age).tobytes(), initial[WINDOW_HOURS - age :].tobytes()
        state.set_bytes("older", older)
    recent += np.float32([reading[name] for name in VARIABLES]).tobytes()
    rows = np.frombuffer(recent, np.float32).reshape(-1, len(VARIABLES))
    # Each series moves by the number of recent hours, which then replace its last values.
    window = bytearray().join([memoryview(older)[4 * len(rows) :], bytes(4 * len(rows))])
    np.frombuffer(window, np.float32).reshape(-1, WINDOW_HOURS)[:, -len(rows) :] = rows.T
    if len(recent) == 24 * HOUR_BYTES:
        state.set_bytes("older", bytes(window))
        recent = b""
    state.set_bytes("recent", recent)
    return reading, window


def run_model(requests: list[ForecastRequest], windows: list[Buffer]) -> list[tuple[str, Any]]:
    messages = run_inference(requests, windows)
    return list(zip((request.station for request in requests), messages, strict=True))


class ForecastSink(BaseSink):
    """Only a sink is notified of checkpoints, which a batch must not span."""

    def __init__(self) -> None:
        super().__init__()
        self._executor = ThreadPoolExecutor(INFERENCE_THREAD_COUNT)
        self._tasks: deque[Future[list[tuple[str, Any]]]] = deque()
        self._requests: list[ForecastRequest] = []
        self._windows: list[Buffer] = []

    def add(self, value: tuple[dict[str, Any], Buffer], timestamp: int, **_: Any) -> None:
        reading, window = value
        origin = int(datetime.fromisoformat(reading["time"]).timestamp())
        request = ForecastRequest(reading["station"], origin, timestamp // 1000, "UTC", weather_run)
        self._requests.append(request)
        self._windows.append(window)
        if len(self._requests) == model.max_batch_size:
            self._submit_batch(INFERENCE_THREAD_COUNT)

    def flush(self) -> None:
        self._submit_batch(0)

    def _submit_batch(self, max_remaining: int) -> None:
        if self._requests:
            self._tasks.append(self._executor.submit(run_model, self._requests, self._windows))
            self._requests, self._windows = [], []
        while len(self._tasks) > max_remaining:
            for station_id, message in self._tasks.popleft().result():
                # Private, and the only way into the checkpoint's transaction.
                app._producer.produce(f"{prefix}.forecasts", message, station_id)


readings = app.topic(f"{prefix}.readings", value_deserializer="bytes")
app.dataframe(readings).apply(append_reading, stateful=True).sink(ForecastSink())
app.run()
