"""Wrong clocks on producers and on the workers' host."""

import time
from contextlib import closing
from functools import partial

import pandas as pd
from kafka.admin import ConfigResource

from helpers.polling import wait_until
from helpers.synthetic_data import compute_expected_origins, create_reading_messages
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.streaming.topics import READINGS, REJECTED

NO_TIMESTAMP = -1
YEAR = 365 * DAY
MAX_AHEAD_SECONDS = 2 * HOUR
"""The documented limit on a reading's time after its record timestamp."""


class ClockFaults:
    def __init__(self, deployment, rng):
        self._deployment, self._rng = deployment, rng
        self.valid_tables = []
        """Extra stations' correctly dated readings, which must be forecast and archived."""
        if cluster := deployment.servers.cluster:
            # Kafka 3's default. Kafka 4 refuses a record timestamp over an hour ahead.
            config = {"message.timestamp.after.max.ms": str(2**63 - 1)}
            with cluster.connect_admin() as admin:
                topic = deployment.bus.get_topic_name(READINGS)
                admin.alter_configs([ConfigResource("TOPIC", topic, config)])

    def list_faults(self):
        return {
            "wrong record timestamps": self.send_wrong_timestamps,
            "producer clock hours ahead": partial(self.send_future_readings, 5 * HOUR, 40 * HOUR),
            "producer clock decades ahead": partial(
                self.send_future_readings, 20 * YEAR, 30 * YEAR
            ),
            "host clock behind": partial(self.step_host_clock, -9 * HOUR, -3 * HOUR),
            "host clock ahead": partial(self.step_host_clock, 3 * HOUR, 9 * HOUR),
        }

    def send_wrong_timestamps(self):
        """Send the regular traffic with each kind of wrong record timestamp."""
        now = int(time.time())
        timestamps = [now, now * 10**6, NO_TIMESTAMP]
        timestamps += [(now + offset) * 1000 for offset in (-5 * HOUR, 5 * HOUR, 25 * YEAR)]
        for timestamp in self._rng.sample(timestamps, len(timestamps)):
            self._send_and_verify(partial(self._deployment.send_hours, 2), timestamp)

    def send_future_readings(self, min_offset_seconds, max_offset_seconds):
        """Send three new stations' readings, dated by a clock that is ahead.

        Their record timestamps are from the same clock, from a correct clock, and absent.
        """
        offset_seconds = self._rng.randint(min_offset_seconds, max_offset_seconds)
        now = int(time.time())
        for timestamp in ((now + offset_seconds) * 1000, now * 1000, NO_TIMESTAMP):
            self._send_extra_station(now + offset_seconds, timestamp)
        return f"{offset_seconds / HOUR:+.0f} h"

    def step_host_clock(self, min_offset_seconds, max_offset_seconds):
        """Step the workers' clock, send two new stations' current readings, and step it back.

        One station's record timestamps are correct, and the other's are from the wrong clock.
        """
        deployment = self._deployment
        offset_seconds = self._rng.randint(min_offset_seconds, max_offset_seconds)
        deployment.set_clock_offset(offset_seconds)
        for worker in deployment.workers[:]:
            assert abs(self._read_clock(worker) - time.time() - offset_seconds) < HOUR / 2
        now = int(time.time())
        for sent_seconds in (now, now + offset_seconds):
            table = self._send_extra_station(now, 1000 * sent_seconds)
            limit = pd.Timestamp(sent_seconds + MAX_AHEAD_SECONDS, unit="s", tz="UTC")
            self._wait_for_outputs(table[table["time"] <= limit], table[table["time"] > limit])
        deployment.wait_for_recovery()
        deployment.set_clock_offset(0)
        return f"{offset_seconds / HOUR:+.1f} h"

    def _wait_for_outputs(self, valid_table, misdated_table):
        """Wait for the forecasts of `valid_table`, and a rejection for each misdated reading."""
        deployment, expected_forecasts = self._deployment, compute_expected_origins(valid_table)
        self.valid_tables.append(valid_table)
        deployment.wait_until(
            lambda: expected_forecasts <= deployment.forecasts.keys(),
            f"the forecasts from {min(expected_forecasts)} to {max(expected_forecasts)}",
        )
        if not misdated_table.empty:
            expected = {
                message.value.decode() for message in create_reading_messages(misdated_table)
            }
            deployment.wait_until(
                lambda: expected <= {event["message"] for event in deployment.events[REJECTED]},
                f"rejections of {sorted(expected)}",
            )

    def _read_clock(self, worker):
        reply_count = len(worker.read_log_events("clock"))
        worker.send_command("clock")
        return wait_until(lambda: worker.read_log_events("clock")[reply_count:], 120)[0]["time"]

    def _send_extra_station(self, clock_seconds, timestamp):
        clock_time = pd.Timestamp(clock_seconds, unit="s", tz="UTC")
        table = self._deployment.traffic.create_extra_readings(clock_time)

        def send_table(timestamp):
            batch = [
                message._replace(timestamp=timestamp) for message in create_reading_messages(table)
            ]
            self._deployment.bus.send(batch)

        self._send_and_verify(send_table, timestamp)
        return table

    def _send_and_verify(self, send, timestamp):
        """Call `send(timestamp)`, and wait until the topic returns a record with `timestamp`."""
        timestamps = set()
        with closing(self._deployment.bus.follow_topic(READINGS, from_start=False)) as follower:
            send(timestamp)

            def is_timestamp_stored():
                timestamps.update(record.timestamp for record in follower.poll(0.05))
                return timestamp in timestamps

            self._deployment.wait_until(
                is_timestamp_stored, f"a record with timestamp={timestamp}", sending=False
            )
