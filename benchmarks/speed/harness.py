"""Runs worker processes on new topics, sends them readings, and times them."""

import os
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import batched, groupby
from pathlib import Path
from typing import Any
from unittest import mock

import confluent_kafka
import psutil
from kafka.errors import RetriableError

from smogcast.application.factories import connect_bus, create_redis_client
from smogcast.domain.serialization import split_parts
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.timestamps import HOUR
from smogcast.domain.weather import encode_weather_runs
from smogcast.runtime.settings import Settings
from smogcast.streaming.kafka.transactions import list_member_ids
from smogcast.streaming.records import Checkpoint, Message, Patch
from smogcast.streaming.state.keys import (
    WEATHER_KIND,
    WINDOW_KIND,
    build_entry_name,
    build_group_id,
)
from smogcast.streaming.topics import FORECASTER, READINGS
from speed import synthetic_data
from speed.synthetic_data import HISTORY_END_TIME, SERIES_COUNT, encode_synthetic_reading
from speed.versions import SMOGCAST, Program

FORECASTER_ARGUMENTS = "run", "--role", FORECASTER
FORECASTER_COMMAND = (SMOGCAST, *FORECASTER_ARGUMENTS)
type ResultRow = tuple[str, str]
"""A label and a formatted measurement."""


def scale_count(count: int, scale: float, minimum: int = 50) -> int:
    return max(round(count * scale), minimum)


def get_child_cpu_seconds() -> float:
    """Return the CPU time of the child processes that have exited."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def iterate_buses() -> Iterator[str]:
    """Select each bus in the environment, and yield its name."""
    yield "Kafka"
    with mock.patch.dict(os.environ, SMOGCAST_KAFKA=""):
        yield "Redis Streams"


def stop_process(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        process.terminate()
    process.wait()


def _create_entries(station_id: str) -> dict[str, bytes]:
    """Return a station's state by kind, in the formats that the release also reads."""
    window = SlidingWindow(HISTORY_END_TIME)
    for age, values in enumerate(synthetic_data.get_window_values(station_id)[::-1]):
        window.set_row(HISTORY_END_TIME - age * HOUR, values)
    (weather_run,) = split_parts(encode_weather_runs([synthetic_data.create_weather_run()])[1:])
    return {WINDOW_KIND: window.to_bytes(), WEATHER_KIND: weather_run}


class Deployment(ExitStack):
    """New topics and their workers. Closing it stops the workers and deletes its Redis keys."""

    def __init__(self, station_count: int, home: Path | None = None) -> None:
        """`home` replaces the home directory and the model store of the environment."""
        super().__init__()
        os.environ["SMOGCAST_TOPIC_PREFIX"] = prefix = f"speed-{uuid.uuid4().hex}"
        self._environment = {"SMOGCAST_TOPIC_PREFIX": prefix}
        if home:
            self._environment |= {"SMOGCAST_HOME": str(home), "SMOGCAST_MODELS": f"{home}/models"}
        with mock.patch.dict(os.environ, self._environment):
            self.settings, self.hour = Settings(), 0
        self._marker_count = 0
        """The transaction markers after the last reading of a partition."""
        self._programs: list[Program] = []
        self.stations = [str(index) for index in range(station_count)]
        self.group_id = build_group_id(self.settings.namespace, FORECASTER)
        self.log_path = self.settings.home / f"{prefix}.log"
        self.bus: Any = self.enter_context(closing(connect_bus(self.settings)))
        self.redis = self.enter_context(closing(create_redis_client(self.settings)))
        self.store = self.bus.open_store(FORECASTER, READINGS)
        self.processes: list[psutil.Popen] = []
        self.callback(self.delete_keys)

    def store_initial_windows(self) -> None:
        """Write the forecaster's state as if it had been running for 30 days."""
        templates = [_create_entries(str(index)) for index in range(SERIES_COUNT)]
        partitions = {name: self.bus.get_partition(name.encode()) for name in self.stations}
        for partition, names in groupby(sorted(partitions, key=partitions.get), partitions.get):
            for index, batch in enumerate(batched(names, 500, strict=False)):
                patches = [
                    Patch(build_entry_name(kind, name), None, data)
                    for name in batch
                    for kind, data in templates[int(name) % SERIES_COUNT].items()
                ]
                self.store.save(Checkpoint(partition, 0 if index else None, 0, patches))
        fields = "aof_rewrite_in_progress", "aof_rewrite_scheduled"
        self.wait_until(lambda: not any(map(self.redis.info().get, fields)))

    def start(self, command: Sequence[str | Path], count: int = 1, **environment: str) -> None:
        log = self.enter_context(self.log_path.open("ab"))
        options = {"env": os.environ | environment, "stderr": log, "stdout": subprocess.DEVNULL}
        for _ in range(count):
            self.processes.append(psutil.Popen(command, **options))
            self.callback(stop_process, self.processes[-1])

    def build_environment(self, program: Program) -> dict[str, str]:
        return os.environ | self._environment | dict(program.environment)

    def start_program(self, program: Program) -> None:
        self._programs.append(program)
        self.start(program.command, **self.build_environment(program))

    def stop_programs(self) -> list[Program]:
        """Stop every worker, and return the programs."""
        while self.processes:
            stop_process(self.processes.pop())
        programs, self._programs = self._programs, []
        return programs

    def wait_until(self, condition: Callable[[], object], interval_seconds: float = 0.02) -> None:
        """Exits with the end of the log if a worker has exited."""
        start_time = time.monotonic()
        while not condition():
            if any(process.poll() is not None for process in self.processes):
                sys.exit(self.log_path.read_text()[-3000:])
            # Each check takes CPU time from the workers. The error stays under 1% of the duration.
            time.sleep(max(interval_seconds, (time.monotonic() - start_time) / 100))

    def wait_for_members(self, count: int) -> None:
        """Block until the forecaster's group on Kafka has `count` workers."""

        def count_members(admin: Any) -> int | None:
            try:
                return len(list_member_ids(admin, self.group_id))
            except RetriableError:  # A new broker has no group coordinator yet.
                return None

        with self.bus._connect_admin() as admin:
            self.wait_until(lambda: count_members(admin) == count, 0.2)

    def wait_until_idle(self, seconds: int = 2) -> None:
        """Block until the workers have used under 15% of a core for `seconds` in a row."""
        idle_seconds = 0
        while idle_seconds < seconds:
            cpu_seconds = self.get_cpu_seconds()
            time.sleep(1)
            idle_seconds = idle_seconds + 1 if self.get_cpu_seconds() - cpu_seconds < 0.15 else 0

    def get_end_offsets(self, topic: str) -> dict[int, int]:
        marker_count = self._marker_count if topic == READINGS else 0
        return {key: end - marker_count for key, end in self.bus.get_end_offsets(topic).items()}

    def wait_for_checkpoints(self) -> None:
        """Block until Redis has the state after every reading that was sent."""
        ends = self.get_end_offsets(READINGS).items()
        self.wait_until(lambda: all((self.store.get_offset(key) or 0) >= end for key, end in ends))

    def create_readings(
        self, hour_count: int, station_count: int | None = None, *, backfill: bool = False
    ) -> list[Message]:
        """Return the next hours of the first `station_count` stations, or of all."""
        first_hour, self.hour = self.hour + 1, self.hour + hour_count
        return [
            Message(
                READINGS, name.encode(), encode_synthetic_reading(name, hour, backfill=backfill)
            )
            for hour in range(first_hour, self.hour + 1)
            for name in self.stations[:station_count]
        ]

    def process_hours(self, *arguments: Any, **options: bool) -> float:
        """Return the seconds to send and process the result of `create_readings`."""
        return self._process_readings(self.create_readings(*arguments, **options))

    def _process_readings(self, messages: list[Message]) -> float:
        start = time.monotonic()
        for batch in batched(messages, 2000, strict=False):
            self.bus.send(batch)
        self.wait_for_checkpoints()
        return time.monotonic() - start

    def get_cpu_seconds(self) -> float:
        """Return the CPU time of the running workers and their children."""
        seconds = 0.0
        for root in self.processes:
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    seconds += sum(process.cpu_times()[:4])
        return seconds

    def delete_keys(self) -> None:
        keys = list(self.redis.scan_iter(f"*{self.settings.topic_prefix}*", count=10_000))
        for batch in batched(keys, 100_000, strict=False):
            self.redis.delete(*batch)


class KafkaDeployment(Deployment):
    """Every implementation commits in the forecaster's group, whose offsets show its progress."""

    def __init__(self, station_count: int, home: Path | None = None) -> None:
        super().__init__(station_count, home)
        common = {"bootstrap.servers": self.settings.kafka}
        self._producer = confluent_kafka.Producer(
            common
            | {"partitioner": "murmur2", "linger.ms": 20, "transactional.id": self.group_id}
            | {"transaction.timeout.ms": 300_000, "queue.buffering.max.messages": 0, "log_level": 3}
        )
        self._producer.init_transactions()
        options = {"group.id": self.group_id, "isolation.level": "read_uncommitted"}
        self._consumer = self.enter_context(closing(confluent_kafka.Consumer(common | options)))

    def _process_readings(self, messages: list[Message]) -> float:
        """Return the seconds from when the readings become visible until all are committed."""
        topic, ends = self.bus.get_topic_name(READINGS), {}

        def record_offset(error: Any, message: Any) -> None:
            ends[message.partition()] = message.offset() + 1

        self._producer.begin_transaction()
        self._marker_count = 1
        for message in messages:
            self._producer.produce(topic, message.value, message.key, on_delivery=record_offset)
            self._producer.poll(0)
        self._producer.flush()
        partitions = [confluent_kafka.TopicPartition(topic, partition) for partition in ends]
        start, get_committed = time.monotonic(), self._consumer.committed
        self._producer.commit_transaction()
        self.wait_until(
            lambda: all(item.offset >= ends[item.partition] for item in get_committed(partitions))
        )
        return time.monotonic() - start


def open_deployment(station_count: int) -> Deployment:
    """Return a deployment on the environment's bus, with its own home directory."""
    settings = Settings()
    home = Path(tempfile.mkdtemp(dir=settings.home))
    return (KafkaDeployment if settings.kafka else Deployment)(station_count, home)


def start_warm_deployment(
    station_count: int,
    program: Program,
    *,
    has_state: bool = True,
    warm_up_count: int | None = None,
) -> Deployment:
    """Start `program` on new topics, and send an hour of the first `warm_up_count` stations."""
    with ExitStack() as cleanup:
        deployment = cleanup.enter_context(open_deployment(station_count))
        if has_state:
            deployment.store_initial_windows()
        deployment.start_program(program)
        deployment.process_hours(1, warm_up_count)
        cleanup.pop_all()
    return deployment
