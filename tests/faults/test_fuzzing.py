"""Mutation fuzzing of the parsers and stages: only documented errors may be raised.

Set the environment variable FUZZ_CASES, for example to 5000, for a longer run.
"""

import json
import os
import random
from contextlib import suppress
from pathlib import Path

import pytest

from fault_injection.instrumented_worker import InputChecksumModel
from helpers.fake_bus import SINGLE_PARTITION_BUS
from helpers.forecaster_driver import (
    RECORD_TIMESTAMP_MS,
    create_hourly_readings,
    create_reading,
    create_weather_event,
)
from helpers.synthetic_data import create_forecast_payload
from smogcast.archive.archive import Archive
from smogcast.archive.maintenance import ArchiveMaintenance
from smogcast.daemon.alerter.processor import Alerter
from smogcast.daemon.archiver.processors import ForecastsArchiver, ReadingsArchiver
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.daemon.materialized_views import LatestForecasts
from smogcast.daemon.trainer.schedule import CronSchedule
from smogcast.domain.errors import SmogcastError
from smogcast.domain.rejections import MalformedMessageError
from smogcast.domain.stations import StationRegistry
from smogcast.producers.feeds.payload_parser import PayloadParser
from smogcast.producers.reader.loader import read_readings
from smogcast.producers.reader.weather import read_weather
from smogcast.runtime.settings import Settings
from smogcast.runtime.settings.feeds import Sampling
from smogcast.streaming.records import Record

CASE_COUNT = int(os.environ.get("FUZZ_CASES", 150))
TOKENS = [
    *(b'"', b",", b";", b"\t", b"\n", b"\r", b"\0", b"\xff", b" ", b"-", b"+", b":", b"/", b"."),
    *(b"[", b"]", b"{", b"}", b"(", b")", b"*", b"=", b"\\", b"null", b"NaN", b"inf", b"true"),
    *(b"0", b"00", b"24", b"99", b"9999", b"1e400", b"1e30", b"9" * 25, "٣顺义²".encode()),
]
WIDE_CSV = b"""Roof sensor
station,Time (UTC+1),PM2.5,NO2 (ppb),temp_f,humidity,wd,ws
a,2024-01-15 08:00,41.5,20,40,80,NNE,1.5
a,2024-01-15 08:30,42,21,41,81,N,2
b,2024-01-15 09:00,NA,22,-999,82,350,0
b,2024-01-15 24:00,"1,043.5",23,43,83,10,3
"""
LONG_CSV = b"""site;date;hour;parameter;value;unit;flag
a;31.01.2024;11:00 PM;pm25;12,5;ug/m3;valid
a;31.01.2024;10:00 PM;co;0,4;mg/m3;valid
a;01.02.2024;12:00 AM;pm25;13;ug/m3;invalid
"""
JSON_LINES = b"""{"station": "a", "time": 1705305600, "pm25": 4}
{"station": "a", "time": 1705309200, "pm25": 5.5, "o3": null}
"""
WEATHER_CSV = b"""station,issued_at,time,wind_speed,temperature
a,2024-01-15T06:00Z,2024-01-15T07:00Z,1.5,3
a,2024-01-15T06:00Z,2024-01-15T08:00Z,2.5,4
"""
STATIONS_CSV = b"station,name,latitude,longitude,timezone\na,Roof,39.9,116.4,Asia/Shanghai\n"
SENSOR_PAYLOAD = (
    b'{"ts": "2024-01-15T08:00:00+01:00", "station": 7, "S": {"PM2.5": 4, "Humidity": 50, '
    b'"Temperature": 40}, "TempUnit": "F", "time": 1705305600}'
)


def mutate_bytes(original, rng):
    """Return `original` with one to three random insertions, deletions or replacements."""
    data = bytearray(original)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        start, source = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        replacement = rng.choice([b"", rng.choice(TOKENS), rng.choice(TOKENS), data[source:][:9]])
        data[start : start + rng.choice([0, 0, 1, 1, 2, 4, 20])] = replacement
    return bytes(data)


def write_file(name, data):
    Path(name).write_bytes(data)
    return Path(name)


def run_stages(stages, archive, payloads):
    records = [
        Record(0, offset, RECORD_TIMESTAMP_MS, b"a", payload)
        for offset, payload in enumerate(payloads)
    ]
    for stage in stages:
        state = stage.restore_state({})
        stage.process_batch(records, {0: state}, SINGLE_PARTITION_BUS, publish=True)
        state.take_patches(snapshot=True)
    ArchiveMaintenance(archive).compact_tables()
    ArchiveMaintenance(archive).score_forecasts()


def process_readings_record(payload):
    archive = Archive(Path("archive"))
    forecaster = Forecaster([InputChecksumModel()], StationRegistry())
    stages = forecaster, ReadingsArchiver(archive, Settings.model_construct())
    history = [json.dumps(reading).encode() for reading in create_hourly_readings(0, 25)]
    run_stages(stages, archive, [*history, payload])


def process_forecasts_record(payload):
    archive, settings = Archive(Path("archive")), Settings.model_construct()
    alerter = Alerter(settings, StationRegistry())
    run_stages(
        (alerter, LatestForecasts(), ForecastsArchiver(archive, settings)), archive, [payload]
    )


PARSER_TARGETS = {
    "wide table": (WIDE_CSV, lambda data: read_readings([write_file("f.csv", data)])),
    "long table": (
        LONG_CSV,
        lambda data: read_readings([write_file("f.csv", data)], None, "Europe/Oslo"),
    ),
    "JSON Lines": (JSON_LINES, lambda data: read_readings([write_file("f.jsonl", data)])),
    "weather file": (
        WEATHER_CSV,
        lambda data: read_weather(write_file("f.csv", data), None, simulated=True),
    ),
    "stations file": (STATIONS_CSV, lambda data: StationRegistry(write_file("f.csv", data))),
    "format": (
        b"tidy,dates=dmy,units.no2=ppb,interval=60min,missing=Calib,timezone=UTC+1",
        lambda data: read_readings([write_file("f.csv", WIDE_CSV)], data.decode("latin-1")),
    ),
    "cron": (
        b"0,30 3-5 * 1-12/2 mon-fri",
        lambda data: CronSchedule(data.decode("latin-1")).list_fire_times(0, 9),
    ),
    "sensor": (
        SENSOR_PAYLOAD,
        lambda data: PayloadParser(Sampling()).parse_payload(data, 2e9, is_live=True),
    ),
}
STAGE_TARGETS = {
    "reading": (
        json.dumps(create_reading(25, pm25=3.5, retract=["co"])).encode(),
        process_readings_record,
    ),
    "weather": (json.dumps(create_weather_event(20, 2.5)).encode(), process_readings_record),
    "forecast": (create_forecast_payload("a", 0, 300), process_forecasts_record),
}
TARGETS = PARSER_TARGETS | STAGE_TARGETS


@pytest.mark.parametrize("target_name", TARGETS)
def test_mutated_input_raises_no_unexpected_exception(target_name):
    # A stage must not raise at all, because it would read the same record after every restart.
    allowed_errors = () if target_name in STAGE_TARGETS else (SmogcastError, MalformedMessageError)
    (original, process), rng = TARGETS[target_name], random.Random(target_name)
    process(original)
    distinct_errors = {}
    for _ in range(CASE_COUNT):
        data = mutate_bytes(original, rng)
        try:
            with suppress(*allowed_errors):
                process(data)
        except Exception as error:
            error.add_note(f"input: {data!r}")
            distinct_errors.setdefault((type(error), str(error)[:30]), error)
    if distinct_errors:
        raise ExceptionGroup(target_name, list(distinct_errors.values()))
