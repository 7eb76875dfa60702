"""Exactly one forecast for each station-hour, on real servers."""

import json
import signal
import time
import uuid
from contextlib import closing
from pathlib import Path

import confluent_kafka
import pandas as pd
import pytest

from helpers.commands import build_cli_environment, invoke_cli, parse_json_lines
from helpers.polling import read_topic_events, run_worker_to_end, wait_until
from helpers.synthetic_data import (
    assert_forecasts_equal,
    compute_expected_origins,
    create_reading_messages,
    format_hour,
    generate_readings,
    get_hour_timestamp,
    list_forecast_keys,
)
from smogcast.application.factories import connect_bus
from smogcast.producers.reader.weather import read_weather
from smogcast.producers.replay.plan import ReplayPlan
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.redis_client import connect_redis
from smogcast.streaming.state.store import RedisStateStore
from smogcast.streaming.topics import FORECASTS, READINGS, REJECTED
from smogcast.streaming.worker import Worker

kafka_only = pytest.mark.parametrize("settings", ["kafka"], indirect=True)
STATION_IDS = ["Shunyi", "顺义", "a:{b}", "1290A", "=1+1"]


def assert_matches_forecast_command(forecasts, table, origin_hours, *options):
    """Assert one forecast per expected origin, equal to `smogcast forecast` at `origin_hours`."""
    assert list_forecast_keys(forecasts) == sorted(compute_expected_origins(table))
    table.to_parquet("history.parquet")
    forecasts_by_id = {forecast["id"]: forecast for forecast in forecasts}
    for hour in origin_hours:
        output = invoke_cli("forecast", "history.parquet", "--until", format_hour(hour), *options)
        offline_forecasts = parse_json_lines(output)
        assert len(offline_forecasts) == table["station"].nunique()
        for expected in offline_forecasts:
            assert_forecasts_equal(forecasts_by_id[expected["id"]], expected)


@pytest.mark.parametrize("batch_size", [1, 37, 2000])
def test_streamed_forecasts_equal_forecast_command(settings, forecaster, batch_size):
    """Covers a full window, gaps and weather. A large batch has many hours of each station."""
    table = generate_readings(hour_count=790, missing_fraction=0.1)
    table = table.query("not 770 < index // 2 < 780")
    weather_rows = [
        {
            "station": "a",
            "issued_at": format_hour(issued_hour),
            "time": format_hour(issued_hour + lead),
            "wind_speed": issued_hour % 7,
        }
        for issued_hour in range(700, 800, 6)
        for lead in range(1, 55)
    ]
    pd.DataFrame(weather_rows).to_csv("weather.csv", index=False)
    weather = read_weather(Path("weather.csv"), None, simulated=False)
    with closing(connect_bus(settings)) as bus, closing(Worker(forecaster, bus)) as worker:
        bus.send(create_reading_messages(table[table["time"] < format_hour(760)]))
        run_worker_to_end(worker, bus)
    plan = ReplayPlan(table[table["time"] >= format_hour(760)], weather, get_hour_timestamp(760))
    with closing(connect_bus(settings.model_copy(update={"batch": batch_size}))) as bus:
        plan.send(bus)
        with closing(Worker(forecaster, bus)) as worker:
            run_worker_to_end(worker, bus)
        forecasts = read_topic_events(bus, FORECASTS)
        assert read_topic_events(bus, REJECTED) == []
    assert_matches_forecast_command(forecasts, table, [766, 789], "--weather", "weather.csv")


@pytest.mark.slow
def test_killed_worker_neither_skips_nor_repeats_forecasts(settings, bus, spawn):
    table = generate_readings(STATION_IDS, hour_count=500, missing_fraction=0.05)
    expected_count, records = len(compute_expected_origins(table)), []
    bus.send(create_reading_messages(table))
    env = build_cli_environment(settings, batch=15)
    with closing(bus.follow_topic(FORECASTS, from_start=True)) as follower:

        def wait_for_forecasts(count):
            wait_until(lambda: records.extend(follower.poll(0.01)) or len(records) >= count)

        for fraction, delay_seconds in ((0.1, 0.004), (0.4, 0.013)):
            worker = spawn("run", env=env)
            published_count = len(read_topic_events(bus, FORECASTS))
            wait_for_forecasts(max(fraction * expected_count, published_count + 1))
            time.sleep(delay_seconds)
            worker.kill()
            worker.wait()
        published_count = len(read_topic_events(bus, FORECASTS))
        assert published_count < expected_count, "the worker finished before it was killed"
        worker = spawn("run", env=env)
        wait_for_forecasts(expected_count)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert_matches_forecast_command(read_topic_events(bus, FORECASTS), table, [499])


FAILING_METHODS = {
    "failure_before_kafka_commit": ("kafka.KafkaProducer.commit_transaction",),
    "failure_before_checkpoint": (RedisStateStore, "save"),
}


@kafka_only
@pytest.mark.parametrize(
    "fault", [*FAILING_METHODS, "state_deleted_while_running", "state_deleted_while_stopped"]
)
def test_windows_are_rebuilt_from_log_after_fault(settings, bus, forecaster, monkeypatch, fault):
    table = generate_readings(STATION_IDS, hour_count=90)
    messages = create_reading_messages(table)

    def raise_connection_error(*_):
        raise TransientConnectionError

    def delete_redis_state():
        with connect_redis(settings.redis.get_secret_value()) as client:
            client.delete(*client.scan_iter(f"{{{settings.namespace}.*"))

    with closing(Worker(forecaster, bus)) as worker:
        bus.send(messages[:150])
        run_worker_to_end(worker, bus)
        bus.send(messages[150:300])
        if fault == "state_deleted_while_running":
            delete_redis_state()
        if fault in FAILING_METHODS:
            with monkeypatch.context() as patch:
                patch.setattr(*FAILING_METHODS[fault], raise_connection_error)
                with pytest.raises(TransientConnectionError):
                    run_worker_to_end(worker, bus)
        else:
            run_worker_to_end(worker, bus)
    if fault == "state_deleted_while_stopped":
        delete_redis_state()
    bus.send(messages[300:])
    with closing(Worker(forecaster, bus)) as worker:
        run_worker_to_end(worker, bus)
    assert_matches_forecast_command(read_topic_events(bus, FORECASTS), table, [89])


@kafka_only
@pytest.mark.parametrize(("is_keyed", "codec"), [(True, "lz4"), (True, "snappy"), (False, "zstd")])
def test_readings_from_librdkafka_are_repartitioned_and_forecast(
    settings, bus, forecaster, is_keyed, codec
):
    table = generate_readings(STATION_IDS, hour_count=30)
    servers = {"bootstrap.servers": settings.kafka}
    producer = confluent_kafka.Producer(
        servers | {"compression.type": codec, "sticky.partitioning.linger.ms": 0}
    )
    consumer_options = {
        "group.id": uuid.uuid4().hex,
        "auto.offset.reset": "earliest",
        "isolation.level": "read_committed",
    }
    consumer = confluent_kafka.Consumer(servers | consumer_options)
    consumer.subscribe([bus.get_topic_name(FORECASTS)])
    forecasts, is_mispartitioned = [], []

    def record_delivery(error, message):
        assert error is None
        key = json.loads(message.value())["station"].encode()
        is_mispartitioned.append(message.partition() != bus.get_partition(key))

    def poll_forecast_count():
        worker.run_once(0.02)
        forecasts.extend(json.loads(message.value()) for message in consumer.consume(500, 0.02))
        return len(forecasts)

    def send_and_wait_for_forecasts(rows):
        for message in create_reading_messages(rows):
            key = message.key if is_keyed else None
            topic = bus.get_topic_name(READINGS)
            producer.produce(topic, message.value, key, on_delivery=record_delivery)
        assert producer.flush(30) == 0
        expected_count = len(compute_expected_origins(table[table["time"] <= rows["time"].max()]))
        wait_until(lambda: poll_forecast_count() >= expected_count)

    def is_forwarding_complete():
        expected_count = len(is_mispartitioned) + sum(is_mispartitioned)
        return not worker.run_once(0.5) and len(read_topic_events(bus, READINGS)) == expected_count

    with closing(consumer), closing(Worker(forecaster, bus)) as worker:
        if is_keyed:
            send_and_wait_for_forecasts(table)
        else:
            # Unkeyed readings can be reordered, so send each origin separately, like a live feed.
            send_and_wait_for_forecasts(table[table["time"] < format_hour(23)])
            wait_until(is_forwarding_complete)
            while worker.run_once(1):
                pass
            for _, hour_rows in table[table["time"] >= format_hour(23)].groupby("time"):
                send_and_wait_for_forecasts(hour_rows)
    assert any(is_mispartitioned)
    assert_matches_forecast_command(forecasts, table, [29])


@kafka_only
@pytest.mark.slow
def test_second_worker_takes_over_partitions_of_stopped_worker(settings, bus, spawn):
    table = generate_readings([f"s{number}" for number in range(9)], hour_count=120)
    messages, log_path = create_reading_messages(table), Path("first.log")

    def send_and_wait_for_forecasts(start_hour, end_hour):
        bus.send(messages[9 * start_hour : 9 * end_hour])
        wait_until(lambda: len(read_topic_events(bus, FORECASTS)) >= 9 * (end_hour - 23))

    def is_rebalanced():
        lines = log_path.read_text().splitlines()
        assignments = [json.loads(line)["partitions"] for line in lines if '"serving"' in line]
        return assignments and len(assignments[-1]) < settings.partitions

    with log_path.open("w") as log_file:
        first_worker = spawn("run", env=build_cli_environment(settings), stderr=log_file)
    spawn("run", env=build_cli_environment(settings))
    send_and_wait_for_forecasts(0, 40)
    wait_until(is_rebalanced)
    send_and_wait_for_forecasts(40, 80)
    first_worker.terminate()
    send_and_wait_for_forecasts(80, 120)
    assert_matches_forecast_command(read_topic_events(bus, FORECASTS), table, [119])
