"""Polling loops that wait for a condition, the end of a topic or a worker."""

import json
import time
from contextlib import closing

from helpers.worker_offsets import has_reached
from smogcast.streaming.topics import READINGS


def wait_until(condition, timeout_seconds=120):
    """Poll `condition()` and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s: {condition}"
        time.sleep(0.005)
    return result


def read_topic_events(bus, topic):
    """Return every record of `topic` as parsed JSON."""
    records = []
    with closing(bus.follow_topic(topic, from_start=True)) as follower:
        wait_until(lambda: records.extend(follower.poll(0.05)) or follower.is_at_end())
    return [json.loads(record.value) for record in records]


def run_worker_to_end(worker, bus, topic=READINGS, poll_timeout_seconds=0.05):
    """Run `worker` until it has processed every record of `topic`."""
    end_offsets = {
        partition: offset for partition, offset in bus.get_end_offsets(topic).items() if offset
    }
    wait_until(
        lambda: not worker.run_once(poll_timeout_seconds) and has_reached(worker, end_offsets)
    )
