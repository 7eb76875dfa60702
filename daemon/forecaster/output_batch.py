"""Collects one batch's outputs in record order, and submits its windows for inference."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import structlog

from smogcast.daemon.forecaster.inference_queue import InferenceQueue
from smogcast.daemon.forecaster.rejections import Description, build_rejection, describe_non_finite
from smogcast.daemon.forecaster.spatial_context import GridShard, SpatialContext
from smogcast.domain.arrays import FloatArray
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import HOUR, get_record_time
from smogcast.domain.weather import PAST_WEATHER_HOURS, WeatherRun, build_weather_inputs
from smogcast.forecasting.inference.predictor import Predictor
from smogcast.forecasting.inference.serialization import (
    ForecastRequest,
    ModelSelection,
    create_shared_forecast_messages,
)
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Message, Record
from smogcast.streaming.topics import FORECASTS, READINGS

if TYPE_CHECKING:
    from smogcast.daemon.forecaster.station_forecasts import ForecastingState

log = structlog.get_logger()
type SkipCause = Literal["late", "insufficient_history", "maintenance"]
"""The `cause` label of `skipped_forecasts_total`."""


class QueueItem(NamedTuple):
    """One station and origin. The forecasts of `columns` are the outputs from `output_index`."""

    request: ForecastRequest
    past_weather: WeatherRun
    record: Record
    columns: Sequence[int]
    output_index: int


class OutputBatch:
    """`shards` is indexed by partition."""

    def __init__(
        self,
        queue: InferenceQueue,
        shards: Mapping[int, GridShard],
        stations: StationRegistry,
        bus: Bus,
        *,
        publish: bool,
    ) -> None:
        self._queue, self._stations, self._publish = queue, stations, publish
        self._topic_name = bus.get_topic_name(READINGS)
        self._contexts = {key: SpatialContext(key, shards, stations, bus) for key in queue.models}
        self._outputs: list[Message | None] = []
        self._items: list[QueueItem] = []
        """Those whose windows are in the queue's first buffer."""
        self._tasks: list[Future[None]] = []
        self.enabled_columns = frozenset(queue.models)
        self.skip_counts: Counter[SkipCause] = Counter()
        """The hours of enabled pollutants that got no forecast when they arrived."""

    def forward_message(self, message: Message) -> None:
        self._outputs.append(message)

    def reject_record(self, record: Record, description: Description) -> None:
        if self._publish:
            self._outputs.append(build_rejection(record, description, self._topic_name))

    def add_to_grid(
        self,
        partition: int,
        station: ForecastingState,
        window: SlidingWindow,
        columns: Sequence[int],
    ) -> None:
        """Add the current origins of the enabled `columns` to the neighbours' features."""
        if station.id in self._stations.sites:
            for column in columns:
                self._contexts[column].add_station(partition, station.id, window, station.control)

    def add_forecasts(
        self,
        record: Record,
        station: ForecastingState,
        window: SlidingWindow,
        columns: Sequence[int],
    ) -> None:
        """Forecast the enabled `columns`, which have enough history and the same origin."""
        if not self._publish:
            return
        buffer, origin = self._queue.buffers[0], window.origins[columns[0]]
        # Copy now, so that later records in the batch cannot affect this forecast.
        window.copy_to(values := buffer[len(self._items)], origin)
        if station.control:
            station.control.mask_maintenance(values, origin)
        issued_at = get_record_time(record.timestamp) or origin
        timezone = self._stations.get_timezone_name(station.id)
        past_weather, weather_run = station.select_weather(origin)
        request = ForecastRequest(station.id, origin, issued_at, timezone, weather_run)
        self._items.append(QueueItem(request, past_weather, record, columns, len(self._outputs)))
        self._outputs += [None] * len(columns)
        if len(self._items) == len(buffer):
            self._submit_queue()

    def flush_inputs(self) -> None:
        """Start the last inference task and flush the grid. Only `collect_outputs` may follow."""
        if self._items:
            self._submit_queue()
        for context in self._contexts.values():
            context.flush()

    def collect_outputs(self) -> list[Message]:
        """Wait for this batch's inference tasks, and return the messages. It reads no state."""
        for task in self._tasks:
            task.result()
        return [message for message in self._outputs if message]

    def _submit_queue(self) -> None:
        queue = self._queue
        items, self._items, selections = self._items, [], []
        for column, model in queue.models.items():
            if rows := [row for row, item in enumerate(items) if column in item.columns]:
                station_ids, origins, *_ = zip(*(items[row].request for row in rows), strict=True)
                region = self._contexts[column].get_sector_features(station_ids, origins)
                selections.append(ModelSelection(model, np.array(rows), region))
        windows = queue.buffers[0][: len(items)]
        coordinates = self._stations.get_coordinates(item.request.station for item in items)
        task = partial(self._run_inference, selections, items, windows, coordinates)
        self._tasks.append(queue.submit_task(task))

    def _run_inference(
        self,
        selections: list[ModelSelection],
        items: list[QueueItem],
        windows: FloatArray,
        coordinates: FloatArray,
    ) -> None:
        requests = [item.request for item in items]
        starts = np.array([request.origin for request in requests]) - PAST_WEATHER_HOURS * HOUR
        past_runs = [item.past_weather for item in items]
        past_weather = build_weather_inputs(past_runs, starts, PAST_WEATHER_HOURS)
        results = create_shared_forecast_messages(
            selections, requests, windows, past_weather, coordinates
        )
        for (model, rows, _), payloads in zip(selections, results, strict=True):
            self._store_payloads(model, [items[row] for row in rows.tolist()], payloads)

    def _store_payloads(
        self, model: Predictor, items: list[QueueItem], payloads: list[bytes | None]
    ) -> None:
        name, column = model.name, model.task.column
        if count := payloads.count(None):
            station_id = items[payloads.index(None)].request.station
            log.error("non-finite forecasts", model=name, count=count, station=station_id)
        for (request, _, record, columns, index), payload in zip(items, payloads, strict=True):
            self._outputs[index + columns.index(column)] = (
                Message(FORECASTS, request.station.encode(), payload, None, name)
                if payload
                else build_rejection(record, describe_non_finite(name), self._topic_name)
            )
