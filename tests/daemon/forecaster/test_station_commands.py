"""Station events in the forecaster, on a simulated log with two partitions."""

import json
from types import SimpleNamespace

import orjson
import pytest

from helpers.fake_bus import SINGLE_PARTITION_BUS
from helpers.forecaster_driver import (
    WindowMeanModel,
    apply_patches,
    create_hourly_readings,
    create_reading,
    create_weather_event,
)
from helpers.synthetic_data import format_hour, get_hour_timestamp
from smogcast.archive.archive import Archive
from smogcast.daemon.archiver.processors import ReadingsArchiver
from smogcast.daemon.forecaster.partition_state import PartitionState
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.daemon.forecaster.state_restore import rebuild_state
from smogcast.daemon.forecaster.station_commands import MAX_FORWARD_COUNT
from smogcast.domain.events import parse_message
from smogcast.domain.rejections import InvalidMessageError
from smogcast.domain.stations import Site, StationRegistry
from smogcast.domain.timestamps import DAY
from smogcast.runtime.settings import Settings
from smogcast.streaming.records import Record
from smogcast.streaming.topics import FORECASTS, READINGS, REJECTED

BUS = SimpleNamespace(
    **vars(SINGLE_PARTITION_BUS)
    | {"get_partition": lambda key, topic: key[0] % 2, "get_partition_count": lambda topic: 2}
)


def create_command(action, station="a", **fields):
    return {"type": "station", "action": action, "station": station, **fields}


def create_maintenance(start_hour, end_hour, **fields):
    times = {"start": format_hour(start_hour), "end": format_hour(end_hour)}
    return create_command("maintenance", **times, **fields)


class LogSimulator:
    """Feeds the stage's own readings messages back to it, and restores its state for each batch."""

    def __init__(self, batch_size=1000, **options):
        self.stage = Forecaster([WindowMeanModel()], StationRegistry(), **options)
        self.batch_size, self.now = batch_size, get_hour_timestamp(200)
        self.entries, self.records, self.forecasts, self.causes = ({}, {}), [], [], []

    def send(self, *events):
        """Process `events` and what they forward. Return each new (station, origin)."""
        forecast_count = len(self.forecasts)
        self._process_until_empty([orjson.dumps(event) for event in events])
        return [(item["station"], item["origin"]) for item in self.forecasts[forecast_count:]]

    def run_timer(self):
        messages = self.stage.handle_timer(self.now, self.load_states())
        self._process_until_empty([message.value for message in messages])
        return len(messages)

    def load_states(self):
        return {index: PartitionState(entries) for index, entries in enumerate(self.entries)}

    def rebuild_from_log(self, first_offset=0):
        self.entries = {}, {}
        self._process_records(self.records[first_offset:], publish=False)

    def _process_until_empty(self, values):
        while values:
            batch, values = values[: self.batch_size], values[self.batch_size :]
            for value in batch:
                partition = BUS.get_partition(json.loads(value)["station"].encode(), READINGS)
                self.records.append(Record(partition, len(self.records), self.now, None, value))
            for topic, _, value, *_ in self._process_records(
                self.records[-len(batch) :], publish=True
            ):
                if topic == READINGS:
                    values.append(value)
                elif topic == FORECASTS:
                    self.forecasts.append(json.loads(value))
                elif topic == REJECTED:
                    self.causes.append(json.loads(value)["cause"])

    def _process_records(self, records, publish):
        states = self.load_states()
        outputs = self.stage.process_batch(records, states, BUS, publish=publish)
        for entries, state in zip(self.entries, states.values(), strict=True):
            apply_patches(entries, state.take_patches(snapshot=False))
            assert entries == apply_patches({}, state.take_patches(snapshot=True))
        return outputs


@pytest.fixture
def log():
    """Station "a" has hours 0 to 29. It is in another partition than "b", and in that of "c"."""
    simulator = LogSimulator()
    simulator.send(create_weather_event(20, 3), *create_hourly_readings(0, 30))
    return simulator


@pytest.mark.parametrize("new_id", ["b", "c"])
@pytest.mark.parametrize("is_forwarded", [False, True])
def test_renamed_station_gets_forecast_of_undisturbed_station(log, new_id, is_forwarded):
    reference = LogSimulator()
    reference.send(create_weather_event(20, 3), *create_hourly_readings(0, 31))
    log.send(create_command("rename", to=new_id))
    readings = create_hourly_readings(29, 31, station="a" if is_forwarded else new_id)
    assert log.send(*readings) == [(new_id, format_hour(30))]
    for field in ("quantiles", "inputs"):
        assert log.forecasts[-1][field] == reference.forecasts[-1][field]
    assert log.forecasts[-1]["inputs"]["weather_forecast"]
    assert "window:a" not in log.entries[1]


@pytest.mark.parametrize("reading_count", [1, 3])
def test_merge_forecasts_newest_hour_of_target(log, reading_count):
    log.send(*create_hourly_readings(30, 30 + reading_count, station="b"))
    assert log.send(create_command("rename", to="b")) == [("b", format_hour(29 + reading_count))]
    assert log.forecasts[-1]["inputs"]["coverage"] == round((30 + reading_count) / 720, 3)


def test_merge_does_not_repeat_origin_of_source(log):
    log.send(*create_hourly_readings(27, 30, station="b"))
    assert log.send(create_command("rename", to="b")) == []


def test_reversed_rename_repeats_no_origin(log):
    log.send(create_command("rename", to="b"))
    log.send(*create_hourly_readings(30, 32))
    log.send(create_command("rename", "b", to="a"))
    assert log.send(*create_hourly_readings(28, 33, station="b")) == [("a", format_hour(32))]


@pytest.mark.parametrize(
    "event",
    [
        create_reading(30, pm25=5),
        create_weather_event(30, 3),
        {"type": "history", "station": "a", "start": format_hour(0), "values": {"pm25": [5]}},
    ],
)
def test_message_for_cycle_of_former_ids_is_rejected(event):
    log = LogSimulator(allowed_stations=StationRegistry())
    log.send(create_command("rename", to="b"))
    control = {"status": "renamed", "renamed_to": "a", "command_offset": 9}
    log.send(create_command("renew", "b", control=control))
    log.send(event)
    assert (log.causes, len(log.records)) == (["forwarding_loop"], 4 + MAX_FORWARD_COUNT)


def test_rename_keeps_pending_first_reading():
    log = LogSimulator()
    log.send(create_reading(0, pm25=5), create_command("rename", to="b"))
    assert log.send(*create_hourly_readings(1, 24)) == [("b", format_hour(23))]


def test_retired_station_is_rejected_until_reset(log):
    log.send(create_command("retire"))
    assert log.send(create_weather_event(30, 3), create_reading(30, pm25=5)) == []
    assert (log.causes, "window:a" in log.entries[1]) == (["retired_station"], False)
    log.send(create_command("reset"))
    assert log.send(*create_hourly_readings(0, 31)) == [("a", format_hour(30))]


def test_reset_empties_window_and_ends_with_next_forecast(log):
    log.send(create_command("reset"))
    assert log.send(*create_hourly_readings(30, 53)) == []
    assert log.load_states()[1].controls["a"].status == "reset"
    assert log.send(create_reading(53, pm25=40)) == [("a", format_hour(53))]
    assert log.forecasts[-1]["inputs"]["coverage"] == round(24 / 720, 3)
    assert log.load_states()[1].controls["a"].status == "active"


def test_maintenance_masks_overlapping_hours_until_cancelled(log):
    log.send(create_maintenance(27, 30.5))
    assert log.send(*create_hourly_readings(30, 33)) == [("a", format_hour(32))]
    assert log.stage.batch_counts == {("skipped", "maintenance"): 2}
    assert log.forecasts[-1]["inputs"]["coverage"] == round((33 - 4) / 720, 3)
    log.send(create_maintenance(28, 99, cancel=True), create_reading(33, pm25=40))
    assert log.forecasts[-1]["inputs"]["coverage"] == round((34 - 1) / 720, 3)


COMMANDS = [
    create_maintenance(5, 7),
    create_command("rename", to="b"),
    create_command("retire", "c"),
    create_command("reset", "d"),
]


def test_outputs_and_state_depend_on_neither_batching_nor_rebuild():
    logs = LogSimulator(1), LogSimulator(7), LogSimulator()
    for log in logs:
        for start_hour, commands in ((0, COMMANDS), (30, [])):
            for station in "acd":
                log.send(*create_hourly_readings(start_hour, start_hour + 30, station=station))
            log.send(*commands)
        entries = log.entries
        log.rebuild_from_log()
        assert log.entries == entries == logs[0].entries
        assert (log.forecasts, log.causes) == (logs[0].forecasts, logs[0].causes)


def test_state_restored_from_archive_keeps_controls_and_origins(log, tmp_path):
    log.send(*create_hourly_readings(0, 30, station="c"), *COMMANDS)
    archive = Archive(tmp_path / "archive")
    archiver = ReadingsArchiver(archive, Settings())
    archiver.process_batch(log.records, {}, BUS, publish=True)
    forecasts = [Record(0, 0, 0, None, json.dumps(item).encode()) for item in log.forecasts]
    snapshots = rebuild_state({}, archive, forecasts, BUS, StationRegistry())
    log.entries = tuple(apply_patches({}, snapshots[partition]) for partition in range(2))
    readings = [*create_hourly_readings(29, 31), create_reading(30, station="c", pm25=5)]
    assert log.send(*readings) == [("b", format_hour(30))]
    assert log.forecasts[-1]["inputs"]["coverage"] == round((31 - 2) / 720, 3)
    assert log.causes == ["retired_station"]


@pytest.mark.parametrize(("end_hour", "expected"), [(53, "reset"), (54, "active")])
def test_state_restored_from_archive_has_status_after_reset(log, tmp_path, end_hour, expected):
    log.now = get_hour_timestamp(29)
    log.send(create_command("reset"))
    log.now = get_hour_timestamp(end_hour)
    log.send(*create_hourly_readings(30, end_hour))
    assert log.load_states()[1].controls["a"].status == expected
    archive = Archive(tmp_path / "archive")
    ReadingsArchiver(archive, Settings()).process_batch(log.records, {}, BUS, publish=True)
    forecasts = [Record(0, 0, 0, None, json.dumps(item).encode()) for item in log.forecasts]
    patches = rebuild_state({}, archive, forecasts, BUS, StationRegistry())[1]
    assert PartitionState(apply_patches({}, patches)).controls["a"].status == expected


@pytest.mark.parametrize("station", ["a", "b"])
@pytest.mark.parametrize("reset_hour", [29, 2000])
def test_window_restored_from_archive_has_only_hours_sent_after_reset(
    log, tmp_path, station, reset_hour
):
    log.now, hours = get_hour_timestamp(reset_hour), [*range(3, 9), *range(10, 30)]
    log.send(create_command("reset"))
    log.send(*(create_reading(hour, pm25=hour, backfill=True) for hour in hours))
    if station != "a":
        log.send(create_command("rename", to=station))
    archive = Archive(tmp_path / "archive")
    ReadingsArchiver(archive, Settings()).process_batch(log.records, {}, BUS, publish=True)
    forecasts = [Record(0, 0, 0, None, json.dumps(item).encode()) for item in log.forecasts]
    snapshots = rebuild_state({}, archive, forecasts, BUS, StationRegistry())
    log.entries = tuple(apply_patches({}, snapshots[partition]) for partition in range(2))
    assert log.send(create_reading(30, pm25=30)) == [(station, format_hour(30))]
    assert log.forecasts[-1]["inputs"]["coverage"] == pytest.approx(27 / 720, abs=0.001)


def test_renewals_preserve_controls_after_commands_expire(log):
    log.send(*COMMANDS)
    assert log.run_timer() == 0
    log.now += 8 * DAY
    first_retained_offset = len(log.records)
    assert (log.run_timer(), log.run_timer()) == (4, 0)
    controls = [state.controls for state in log.load_states().values()]
    log.rebuild_from_log(first_retained_offset)
    assert [state.controls for state in log.load_states().values()] == controls


def test_renewal_restores_expired_command_despite_later_one(log):
    log.send(create_command("retire"))
    first_retained_offset = len(log.records)
    log.send(create_maintenance(5, 7))
    log.now += 8 * DAY
    log.run_timer()
    log.rebuild_from_log(first_retained_offset)
    assert log.load_states()[1].controls["a"].status == "retired"


def test_renewal_does_not_undo_command_that_overtook_it(log):
    log.send(create_command("retire"))
    (renewal,) = log.stage.handle_timer(log.now + 8 * DAY, log.load_states())
    log.send(create_command("reset"), json.loads(renewal.value))
    assert log.load_states()[1].controls["a"].status == "reset"


@pytest.mark.parametrize(
    "event",
    [
        create_command("rename", to="a"),
        create_command("delete"),
        create_maintenance(7, 5),
        create_command("transfer", previous="b", entries={"window": "AQID"}),
        create_command("transfer", previous="b", entries={"held": "AQID"}),
    ],
)
def test_invalid_station_event_is_rejected_without_effect(log, event):
    entries = dict(log.entries[1])
    log.send(event)
    assert (log.causes, log.entries[1]) == (["malformed"], entries)


def test_parse_message_refuses_station_event():
    with pytest.raises(InvalidMessageError):
        parse_message(json.dumps(create_command("retire")).encode())


def test_unlisted_station_is_rejected_and_former_id_is_forwarded():
    log = LogSimulator(allowed_stations=StationRegistry.from_sites({"b": Site()}))
    log.send(create_reading(0, pm25=5), create_command("rename", to="b"))
    assert log.send(*create_hourly_readings(1, 25)) == [("b", format_hour(24))]
    assert log.causes == ["unlisted_station"]
