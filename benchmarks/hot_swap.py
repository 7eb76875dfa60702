"""Twenty model swaps on two workers under load: lost forecasts, latency and memory.

    python benchmarks/hot_swap.py

It uses the Kafka and Redis in the settings, or else starts local ones.
"""

import os
import time
from dataclasses import replace
from itertools import count, pairwise
from threading import Event, Thread

import numpy as np
import orjson
from servers import get_private_memory_mib, use_temporary_home
from speed.harness import FORECASTER_COMMAND, Deployment
from speed.synthetic_data import HISTORY_END_TIME
from untrained import create_untrained_predictor

from smogcast.application.factories import open_model_store
from smogcast.domain.timestamps import HOUR, format_timestamp
from smogcast.model_store.artifact import ModelArtifact
from smogcast.model_store.model_directory import get_starter_directory, load_predictor
from smogcast.model_store.promotion import promote_version
from smogcast.model_store.serialization import serialize_predictor
from smogcast.streaming.records import Message
from smogcast.streaming.topics import FORECASTS, READINGS

STATION_COUNT = 20
SEND_INTERVAL_SECONDS = 0.1
SWAP_COUNT = 20


def create_artifacts() -> list[ModelArtifact]:
    """Return perturbed copies of the starter model, and last an untrained other network."""
    starter, rng, models = load_predictor(get_starter_directory()), np.random.default_rng(0), []
    for _ in range(SWAP_COUNT):
        weights = {name: array * rng.normal(1, 0.01) for name, array in starter.weights.items()}
        models.append(replace(starter, weights=weights))
    models.append(create_untrained_predictor("cnn-bilstm-attention"))
    return [serialize_predictor(model, []) for model in models]


def send_readings(deployment: Deployment, send_times: dict[str, float], stop: Event) -> None:
    start = time.monotonic()
    for hour in count():
        fields = {"time": format_timestamp(HISTORY_END_TIME + hour * HOUR), "pm25": 30 + hour % 17}
        send_times[fields["time"]] = time.monotonic()
        values = {name: orjson.dumps({"station": name} | fields) for name in deployment.stations}
        deployment.bus.send([Message(READINGS, name.encode(), values[name]) for name in values])
        if stop.wait(start + (hour + 1) * SEND_INTERVAL_SECONDS - time.monotonic()):
            return


def measure_swaps(deployment: Deployment) -> None:
    store = open_model_store(deployment.settings, "pm25")
    versions = [store.add_version(artifact, "") for artifact in create_artifacts()]
    deployment.start(FORECASTER_COMMAND, 2)
    deployment.wait_until(lambda: deployment.log_path.read_text().count("serving") >= 2)
    deployment.callback((follower := deployment.bus.follow_topic(FORECASTS, from_start=True)).close)
    send_times, served, received, latencies_ms = {}, {}, [], []

    def receive_forecasts(seconds: float, until_version: str | None = None) -> float:
        start = time.monotonic()
        while time.monotonic() - start < seconds and {*served.values()} != {until_version}:
            for forecast in (orjson.loads(record.value) for record in follower.poll(0.02)):
                served[forecast["station"]] = forecast["model"]
                received.append((forecast["station"], forecast["origin"]))
                latencies_ms.append(1000 * (time.monotonic() - send_times[forecast["origin"]]))
        return time.monotonic() - start

    deployment.callback((stop := Event()).set)
    (sender := Thread(target=send_readings, args=(deployment, send_times, stop))).start()
    receive_forecasts(20)
    boundaries, swap_seconds, memory_mib = [len(received)], [], []
    receive_forecasts(30)
    for version in versions:
        boundaries.append(len(received))
        promote_version(store, version, "")
        swap_seconds.append(receive_forecasts(60, version))
        receive_forecasts(1)
        memory_mib.append(np.mean([*map(get_private_memory_mib, deployment.processes)]))
    boundaries.append(len(received))
    stop.set()
    sender.join()
    receive_forecasts(5)

    expected = {(name, origin) for name in deployment.stations for origin in [*send_times][23:]}
    lost_count, duplicate_count = len(expected - {*received}), len(received) - len({*received})
    print(f"{len(received):,} forecasts: {lost_count} lost, {duplicate_count} duplicated")
    baseline, *swaps = (latencies_ms[start:end] for start, end in pairwise(boundaries))
    print(f"without swaps: median {np.median(baseline):.0f} ms, max {max(baseline):.0f} ms")
    print(f"max in each of {SWAP_COUNT} swaps, ms:", *(round(max(swap)) for swap in swaps[:-1]))
    print(f"served by both workers after at most {max(swap_seconds[:-1]):.2f} s")
    print(f"memory after the first and the last: {memory_mib[0]:.0f}, {memory_mib[-2]:.0f} MiB")
    print(f"to an uncompiled network: {swap_seconds[-1]:.1f} s, max {max(swaps[-1]):.0f} ms")


if __name__ == "__main__":
    os.environ["SMOGCAST_PARTITIONS"] = "4"
    with use_temporary_home(), Deployment(STATION_COUNT) as deployment:
        measure_swaps(deployment)
