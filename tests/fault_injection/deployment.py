"""Workers on one set of topics, with their input traffic and their published outputs."""

import json
import struct
import time
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from fault_injection.traffic import RETENTION_DAYS
from fault_injection.worker_process import WorkerProcess
from helpers.commands import build_cli_environment
from helpers.polling import wait_until
from helpers.synthetic_data import format_hour
from smogcast.application.factories import connect_bus, create_redis_client
from smogcast.archive.archive import Archive
from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.state.keys import build_checkpoint_key, build_group_id
from smogcast.streaming.topics import (
    ALERTS,
    AREA_ALERTER,
    AREAS,
    BULLETINS,
    FORECASTS,
    READINGS,
    REJECTED,
)

STATION_RULE = {"threshold": 55, "probability": 0.5, "clear_hours": 2}
RULES = {"smog": STATION_RULE, "city": STATION_RULE | {"scope": "area", "clear_ratio": 0.9}}
AREA_WAIT_MINUTES = 720
"""Longer than any step of the host clock, so that no fault drops a station from an area's hour."""
SEND_INTERVAL_SECONDS = 0.4
TIMEOUT_SECONDS = 240
PACKAGE_DIRECTORY = Path(__file__).parent


class Deployment(ExitStack):
    def __init__(self, servers, traffic, name, *, partitions=6):
        super().__init__()
        self.servers, self.traffic = servers, traffic
        self.settings = Settings(
            kafka=servers.cluster and servers.cluster.address,
            redis=servers.redis_url,
            topic_prefix=f"{name}-{uuid.uuid4().hex[:8]}",
            partitions=partitions,
            home=servers.home_disk.path / name,
        )
        self._stations_path = servers.directory / f"{name}-stations.csv"
        self._stations_path.write_text(traffic.format_stations_file())
        self._clock_file = self.enter_context((servers.directory / f"{name}-clock").open("wb", 0))
        self.set_clock_offset(0)
        self.hour_count, self.workers = 0, []
        self.forecasts = {}
        """Each published forecast's JSON, by station and origin."""
        self.events = {ALERTS: [], BULLETINS: [], REJECTED: []}
        self._start_count, self._restarts_on_failure, self._latest_origins = 0, False, {}
        self.bus = self.enter_context(closing(wait_until(self._try_connect)))
        self._followers = {
            topic: self.enter_context(closing(self.bus.follow_topic(topic, from_start=True)))
            for topic in (FORECASTS, *self.events)
        }
        self.callback(self._kill_workers)

    @property
    def archive(self):
        return Archive(self.settings.archive_directory)

    def connect_redis(self):
        return closing(create_redis_client(self.settings))

    def set_clock_offset(self, offset_seconds):
        """Step the wall clock of all workers to `offset_seconds` from the true time."""
        self._clock_file.seek(0)
        self._clock_file.write(struct.pack("q", offset_seconds))

    def start_worker(self, *, multiprocess=False):
        variables = build_cli_environment(
            self.settings,
            rules=json.dumps(RULES),
            stations=self._stations_path,
            area_method="mean",
            area_wait_minutes=AREA_WAIT_MINUTES,
            home=self.settings.home,
            kafka=self.servers.cluster.proxy_address if self.servers.cluster else "",
            forecast_retention_days=RETENTION_DAYS,
        )
        paths = [PACKAGE_DIRECTORY.parent, PACKAGE_DIRECTORY / "clock_hook"]
        variables |= {
            "PYTHONPATH": ":".join(map(str, filter(None, [*paths, variables.get("PYTHONPATH")]))),
            "FAULTS_QUICK": "1" * self.servers.quick,
            "FAULTS_CLOCK": self._clock_file.name,
        }
        self._start_count += 1
        log_path = (
            self.servers.directory / f"{self.settings.topic_prefix}-{self._start_count:03}.log"
        )
        self.workers.append(WorkerProcess(variables, log_path, multiprocess=multiprocess))
        return self.workers[-1]

    def kill_worker(self, worker):
        worker.close()
        self.workers.remove(worker)

    @contextmanager
    def restart_on_failure(self):
        """Act as a service manager: replace each worker that exits with a non-zero status.

        Outside this block, and with status 0, an unexpected exit fails the run.
        """
        self._restarts_on_failure = True
        try:
            yield
        finally:
            self._restarts_on_failure = False

    def wait_until_serving(self, worker):
        self.wait_until(worker.has_served, f"every stage to serve in {worker.log_path}")

    def suspend_at_step(self, worker, stage, step):
        """Run `worker` until `stage` reaches `step`. Return the breakpoint's log event."""
        self.wait_until_serving(worker)
        worker.send_command("break", stage, step)
        self.wait_until(worker.is_suspended, f"{stage} to reach {step} in {worker.log_path}")
        return worker.read_log_events("breakpoint")[-1]

    def send_hours(self, hour_count=1, timestamp=None):
        """Send the next hours of traffic. `timestamp` replaces the record timestamps."""
        for hour in range(self.hour_count, self.hour_count + hour_count):
            messages = self.traffic.get_messages(hour)
            self.bus.send([message._replace(timestamp=timestamp) for message in messages])
        self.hour_count += hour_count

    def poll(self):
        """Check that the workers are running, and read what they have published."""
        for worker in self.workers[:]:
            if (exit_status := worker.poll()) is not None:
                is_restarted = exit_status != 0 and self._restarts_on_failure
                assert is_restarted, worker.describe_exit()
                self.kill_worker(worker)
                self.start_worker(multiprocess=worker.multiprocess)
        for topic, follower in self._followers.items():
            with suppress(TransientConnectionError):
                while records := follower.poll(0.01):
                    for record in records:
                        self._store_output(topic, record)

    def run_for_seconds(self, seconds, *, sending=True):
        self._run_until(lambda: False, seconds, sending)

    def wait_until(self, condition, description, *, sending=True):
        """Poll, and send traffic if `sending`, until `condition()` is true."""
        is_met = self._run_until(condition, TIMEOUT_SECONDS, sending)
        assert is_met, f"timed out after {TIMEOUT_SECONDS} s waiting for {description}"

    def wait_for_recovery(self):
        """Return the seconds until every station has a forecast for an hour not yet sent."""
        start_time, last_hour = time.monotonic(), format_hour(self.hour_count - 1)
        origins, stations = self._latest_origins, self.traffic.stations
        self.wait_until(
            lambda: all(origins.get(station, "") > last_hour for station in stations),
            f"a forecast after {last_hour} for every station",
        )
        return time.monotonic() - start_time

    def drain_topics(self):
        """Wait until every stage has stored its topic's end offsets, then kill the workers."""
        archive_suffix = f"-{self.archive.get_or_create_id()}" if self.settings.kafka else ""
        for stage, topic in (
            ("forecaster", READINGS),
            ("forecaster", READINGS),  # Again, for the records that it forwarded.
            (f"archiver-readings{archive_suffix}", READINGS),
            (f"archiver-forecasts{archive_suffix}", FORECASTS),
            ("alerter", FORECASTS),
            (AREA_ALERTER, AREAS),
        ):
            records = self.bus.read_history(topic)
            end_offsets = {record.partition: record.offset + 1 for record in records}
            self.wait_until(
                partial(self._has_reached, stage, end_offsets),
                f"{stage} to reach offsets {end_offsets}",
                sending=False,
            )
        for follower in self._followers.values():
            wait_until(lambda follower=follower: self.poll() or follower.is_at_end())
        self._kill_workers()

    def read_stored_offsets(self, stage):
        """Return the next offset that Redis holds for each of `stage`'s partitions."""
        partitions = range(self.settings.partitions if self.settings.kafka else 1)
        group_id = build_group_id(self.settings.namespace, stage)
        keys = [build_checkpoint_key(group_id, partition) for partition in partitions]
        with self.connect_redis() as client:
            return [int(client.hget(key, "offset") or 0) for key in keys]

    def _try_connect(self):
        """Return None while some broker has no metadata yet for the new topics."""
        with suppress(TransientConnectionError):
            return connect_bus(self.settings)
        return None

    def _has_reached(self, stage, end_offsets):
        offsets = self.read_stored_offsets(stage)
        return all(offsets[partition] >= end for partition, end in end_offsets.items())

    def _run_until(self, condition, timeout_seconds, sending):
        """The send interval grows with the elapsed time, so a long outage adds little backlog."""
        start_time = next_send_time = time.monotonic()
        while not condition():
            if (elapsed := time.monotonic() - start_time) > timeout_seconds:
                return False
            if sending and time.monotonic() >= next_send_time:
                next_send_time = time.monotonic() + SEND_INTERVAL_SECONDS + elapsed / 4
                self.send_hours()
            self.poll()
            time.sleep(0.05)
        return True

    def _store_output(self, topic, record):
        event = json.loads(record.value)
        if topic != FORECASTS:
            self.events[topic].append(event)
            return
        key = event["station"], event["origin"]
        assert key not in self.forecasts, f"forecast {key} repeated at {record[:2]}"
        self.forecasts[key] = record.value
        self._latest_origins[event["station"]] = event["origin"]

    def _kill_workers(self):
        for worker in self.workers[:]:
            self.kill_worker(worker)
