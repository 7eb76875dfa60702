"""One seeded run with faults, one reference run without, and their comparison."""

import random
import time
from collections import Counter
from typing import NamedTuple

from fault_injection.clock_faults import ClockFaults
from fault_injection.comparison import assert_complete, assert_same_outputs
from fault_injection.deployment import Deployment
from fault_injection.kafka_faults import KafkaFaults
from fault_injection.storage_faults import StorageFaults
from fault_injection.traffic import Traffic
from fault_injection.worker_faults import WorkerFaults
from smogcast.streaming.topics import ALERTS, FORECASTS

WARM_UP_HOURS = 40
HOURS_PER_ROUND = 2000
HOURS_PER_SECOND = 3
"""Upper bounds on the traffic that a run sends."""


class Result(NamedTuple):
    fault_counts: Counter
    event_counts: dict
    takeover_seconds: list
    shutdown_seconds: list
    fewer_neighbours_count: int


def run_trial(servers, seed, station_count, *, rounds=1, seconds=0, names=(), report=print):
    """Inject `rounds` rounds of faults, and then further faults until `seconds` have elapsed.

    A round has each fault once, in an order that follows from `seed`. `names` selects faults; by
    default all are used. `report` is called with each line of progress.
    """
    rng, fault_counts, deadline = random.Random(seed), Counter(), time.monotonic() + seconds
    traffic = Traffic(station_count, HOURS_PER_ROUND * rounds + HOURS_PER_SECOND * seconds, seed)
    with Deployment(servers, traffic, "faulty") as faulty:
        worker_faults, clock_faults = WorkerFaults(faulty, rng), ClockFaults(faulty, rng)
        faults = worker_faults.list_faults() | clock_faults.list_faults()
        faults |= KafkaFaults(faulty, rng, worker_faults).list_faults()
        faults |= StorageFaults(faulty, rng, worker_faults).list_faults()
        if unknown := set(names) - faults.keys():
            raise ValueError(f"Unknown faults {sorted(unknown)}; available: {sorted(faults)}")
        _warm_up(faulty, 2 if servers.cluster else 1)
        for name in _schedule_faults(list(names or faults), seed, rounds, deadline):
            fault_counts[name] += 1
            report(f"fault {fault_counts.total()}, round {fault_counts[name]}: {name}")
            start_time = time.monotonic()
            detail = faults[name]()
            faulty.wait_for_recovery()
            report(
                f"  {f'{detail}; ' if detail else ''}recovered after "
                f"{time.monotonic() - start_time:.0f} s with {len(faulty.workers)} workers and "
                f"{len(faulty.forecasts):,} forecasts"
            )
        report("checking forecasts and archive against the input")
        faulty.drain_topics()
    assert_complete(faulty, clock_faults.valid_tables)
    report(f"reference run of {faulty.hour_count} hours")
    reference = _run_reference(servers, traffic, faulty.hour_count)
    report("comparing the two runs")
    assert_complete(reference, [])
    event_counts = {topic: len(events) for topic, events in faulty.events.items()}
    event_counts["area alerts"] = sum("area" in alert for alert in faulty.events[ALERTS])
    return Result(
        fault_counts,
        {FORECASTS: len(faulty.forecasts)} | event_counts,
        worker_faults.takeover_seconds,
        worker_faults.shutdown_seconds,
        assert_same_outputs(faulty, reference),
    )


def _schedule_faults(names, seed, rounds, deadline):
    rng, round_index = random.Random(seed), 0
    while True:
        for name in rng.sample(names, len(names)):
            if round_index >= rounds and time.monotonic() >= deadline:
                return
            yield name
        round_index += 1


def _warm_up(deployment, worker_count):
    for _ in range(worker_count):
        deployment.start_worker()
    deployment.send_hours(WARM_UP_HOURS)
    deployment.wait_for_recovery()


def _run_reference(servers, traffic, hour_count):
    """Use one worker and one partition, so that every forecast sees all of its neighbours."""
    with Deployment(servers, traffic, "reference", partitions=1) as reference:
        worker = reference.start_worker()
        reference.wait_until(worker.has_served, "the reference worker to start", sending=False)
        while reference.hour_count < hour_count:
            reference.send_hours(min(10, hour_count - reference.hour_count))
            reference.poll()
        reference.drain_topics()
    return reference
