"""The forecaster stage: validates each record and routes it to its station."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from threading import Lock
from typing import Final

from smogcast.daemon.forecaster import rejections, station_commands
from smogcast.daemon.forecaster.inference_queue import InferenceQueue
from smogcast.daemon.forecaster.output_batch import OutputBatch
from smogcast.daemon.forecaster.partition_state import PartitionState
from smogcast.daemon.forecaster.state_validation import FORECASTER_RESTORE_POLICY
from smogcast.daemon.forecaster.station import Station
from smogcast.domain.events import Reading, WeatherForecast
from smogcast.domain.history_events import is_history_message, parse_history_message
from smogcast.domain.rejections import InvalidMessageError
from smogcast.domain.station_controls import NO_CONTROL
from smogcast.domain.station_events import parse_station_event
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import HOUR
from smogcast.domain.validation import validate_timed_message
from smogcast.domain.weather import WeatherRun
from smogcast.forecasting.inference.predictor import Predictor
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Counts, Message, Record
from smogcast.streaming.topics import FORECASTER, READINGS

MAX_STATION_COUNT: Final = 200_000
"""Divided equally among the partitions, so that workers need no coordination."""
MIN_PARTITION_LIMIT: Final = 100
"""With many partitions, uneven hashing alone would exceed a lower limit."""
PARSE_CHUNK_SIZE: Final = 128
type PartitionStates = Mapping[int, PartitionState]
type _ParseResult = tuple[Reading | WeatherForecast, int, int] | InvalidMessageError | None
"""What `validate_timed_message` returns or raises. None for a history message."""


class Forecaster:
    """Publishes at most one forecast per station, pollutant and origin, and the rejections.

    With `allowed_stations`, it rejects the readings and weather runs of all other stations.
    """

    name = FORECASTER
    topic = READINGS
    restore_policy = FORECASTER_RESTORE_POLICY
    timer_interval_seconds = float(HOUR)

    def __init__(
        self,
        models: Iterable[Predictor],
        stations: StationRegistry,
        max_station_count: int = MAX_STATION_COUNT,
        allowed_stations: StationRegistry | None = None,
    ) -> None:
        self._queue = InferenceQueue({model.task.column: model for model in models})
        self._swap_lock = Lock()
        self._stations, self._allowed_stations = stations, allowed_stations
        self._max_station_count = max_station_count
        self.batch_counts: Counts = {}

    def swap_model(self, model: Predictor) -> None:
        """Use `model` for its pollutant from the next batch. Thread-safe."""
        with self._swap_lock:
            self._queue = InferenceQueue({**self._queue.models, model.task.column: model})

    def restore_state(self, entries: Mapping[str, bytes]) -> PartitionState:
        return PartitionState(entries)

    def restore_from_outputs(self, states: PartitionStates, bus: Bus) -> None:
        """Do nothing, because the outputs of `handle_timer` are this stage's input."""

    def handle_timer(self, now: int, states: PartitionStates) -> list[Message]:
        renewals = (station_commands.create_renewals(state, now) for state in states.values())
        return [message for messages in renewals for message in messages]

    def process_batch(
        self, records: Sequence[Record], states: PartitionStates, bus: Bus, *, publish: bool
    ) -> list[Message]:
        return self.start_batch(records, states, bus, publish=publish)()

    def start_batch(
        self, records: Sequence[Record], states: PartitionStates, bus: Bus, *, publish: bool = True
    ) -> Callable[[], list[Message]]:
        self._stations.refresh()
        if allowed := self._allowed_stations:
            allowed.refresh()
        shards = {partition: state.grid_shard for partition, state in states.items()}
        batch = OutputBatch(self._queue, shards, self._stations, bus, publish=publish)
        for record, parsed in _parse_records(records):
            state = states[record.partition]
            if parsed is None:
                if publish:
                    self._validate_history(record, state, batch)
                continue
            if isinstance(parsed, InvalidMessageError):
                self._process_other_message(record, parsed, state, bus, batch)
                continue
            event, time, record_time = parsed
            station = state.get_station_for_update(event.station)
            if station is None or (allowed and event.station not in allowed.sites):
                station = self._admit_station(record, event, record_time, state, bus, batch)
                if station is None:
                    continue
            state.record_activity(station, record_time)
            if isinstance(event, Reading):
                station.add_reading(record, event, time, batch)
            else:
                station.add_weather_run(WeatherRun.from_event(event))
            if station.control and station.control.status == "reset" and station.confirmed_window:
                state.set_control(
                    station.id, station.control.model_copy(update={"status": "active"})
                )
        self.batch_counts = {
            ("skipped", cause): count for cause, count in (+batch.skip_counts).items()
        }
        batch.flush_inputs()
        return batch.collect_outputs

    def _validate_history(self, record: Record, state: PartitionState, batch: OutputBatch) -> None:
        """Reject or forward `record` if the archiver, which alone stores history, skips it."""
        try:
            station_id = parse_history_message(record.value).station
        except InvalidMessageError as error:
            batch.reject_record(record, (error.cause, str(error)))
            return
        if self._allowed_stations and station_id not in self._allowed_stations.sites:
            if new_id := state.controls.get(station_id, NO_CONTROL).renamed_to:
                station_commands.forward_record(record, new_id, batch)
            else:
                batch.reject_record(record, rejections.describe_unlisted_station(station_id))

    def _admit_station(
        self,
        record: Record,
        event: Reading | WeatherForecast,
        record_time: int,
        state: PartitionState,
        bus: Bus,
        batch: OutputBatch,
    ) -> Station | None:
        """Register and return the event's station, or else forward or reject `record`."""
        station_id, allowed = event.station, self._allowed_stations
        if _forward_if_mispartitioned(record, station_id, bus, batch):
            return None
        control, limit = state.controls.get(station_id, NO_CONTROL), self._get_limit(bus)
        if control.renamed_to:
            station_commands.forward_record(record, control.renamed_to, batch)
        elif control.status == "retired":
            if isinstance(event, Reading):  # The weather feed covers the whole stations file.
                batch.reject_record(record, rejections.describe_retired_station(station_id))
        elif allowed and station_id not in allowed.sites:
            batch.reject_record(record, rejections.describe_unlisted_station(station_id))
        elif station := state.register_station(station_id, record_time, limit):
            return station
        else:
            batch.reject_record(record, rejections.describe_station_limit(limit))
        return None

    def _process_other_message(
        self,
        record: Record,
        error: InvalidMessageError,
        state: PartitionState,
        bus: Bus,
        batch: OutputBatch,
    ) -> None:
        """Apply a station event, or else reject `record` with `error`."""
        try:
            if (event := parse_station_event(record.value)) is None:
                batch.reject_record(record, (error.cause, str(error)))
            elif _forward_if_mispartitioned(record, event.station, bus, batch):
                return
            elif event.station in state.controls or len(state.controls) < self._get_limit(bus):
                station_commands.apply_command(state, record, event, batch)
            else:
                batch.reject_record(record, rejections.describe_station_limit(self._get_limit(bus)))
        except InvalidMessageError as event_error:
            batch.reject_record(record, (event_error.cause, str(event_error)))

    def _get_limit(self, bus: Bus) -> int:
        share = math.ceil(self._max_station_count / bus.get_partition_count(READINGS))
        return max(share, MIN_PARTITION_LIMIT)


def _parse_record(record: Record) -> _ParseResult:
    if is_history_message(record.value):
        return None
    try:
        return validate_timed_message(record.value, record.timestamp)
    except InvalidMessageError as error:
        return error


def _parse_records(records: Sequence[Record]) -> Iterator[tuple[Record, _ParseResult]]:
    """Parse ahead in chunks, which keeps the parser's code in the CPU's caches."""
    for chunk in batched(records, PARSE_CHUNK_SIZE, strict=False):
        yield from zip(chunk, [*map(_parse_record, chunk)], strict=True)


def _forward_if_mispartitioned(
    record: Record, station_id: str, bus: Bus, batch: OutputBatch
) -> bool:
    """Clients hash keys differently, and a station's records need one partition."""
    key = station_id.encode()
    if is_mispartitioned := bus.get_partition(key, READINGS) != record.partition:
        batch.forward_message(
            Message(READINGS, key, record.value, max(record.timestamp, 0) or None)
        )
    return is_mispartitioned
