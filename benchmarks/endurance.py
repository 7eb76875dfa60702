"""A worker's memory over a million forecasts.

    python benchmarks/endurance.py

It uses the Kafka and Redis in the settings, or else starts local ones.
"""

import confluent_kafka
import numpy as np
import orjson
from servers import get_private_memory_mib, use_temporary_home
from speed.harness import FORECASTER_COMMAND, Deployment
from speed.synthetic_data import HISTORY_END_TIME, TYPICAL_VALUES

from smogcast.domain.quality_control import MIN_RECENT_VALUE_COUNT
from smogcast.domain.timestamps import HOUR, format_timestamp
from smogcast.domain.variables import VARIABLES
from smogcast.streaming.topics import READINGS


def send_hours(deployment: Deployment, hour_count: int) -> None:
    options = {"partitioner": "murmur2", "linger.ms": 50}
    producer = confluent_kafka.Producer({"bootstrap.servers": deployment.settings.kafka} | options)
    topic, stations = deployment.bus.get_topic_name(READINGS), deployment.stations
    for hour in range(deployment.hour, deployment.hour + hour_count):
        noise = np.random.default_rng(hour).uniform(0.95, 1.05, (len(stations), len(VARIABLES)))
        timestamp = format_timestamp(HISTORY_END_TIME + hour * HOUR)
        for station, row in zip(stations, (TYPICAL_VALUES * noise).round(1).tolist(), strict=True):
            reading = dict(zip(VARIABLES, row, strict=True), station=station, time=timestamp)
            producer.produce(topic, orjson.dumps(reading), station)
        producer.flush()
    deployment.hour += hour_count


def measure_memory(station_count: int = 1000) -> None:
    with Deployment(station_count) as deployment:
        deployment.start(FORECASTER_COMMAND)
        send_hours(deployment, MIN_RECENT_VALUE_COUNT - 1)
        sizes = []
        for _ in range(11):
            send_hours(deployment, 100)
            deployment.wait_for_checkpoints()
            sizes.append(get_private_memory_mib(deployment.processes[0]))
    print(f"MiB after each {100 * station_count:,} forecasts:", *map(round, sizes))
    print(f"growth from the first to the last: {sizes[-1] / sizes[0] - 1:+.1%}")


if __name__ == "__main__":
    with use_temporary_home():
        measure_memory()
