"""Renames, retirements, maintenance and bulk history in the archive."""

import json
import shutil
from itertools import count

import pandas as pd
import pytest

from helpers.alerts import create_alert_messages, create_raised_alert
from helpers.areas import POLLUTED, SITES, AreaDriver
from helpers.commands import invoke_cli
from helpers.pipeline import update_archive
from helpers.synthetic_data import (
    create_forecast_payload,
    create_reading_messages,
    format_hour,
    generate_readings,
    get_hour_timestamp,
)
from smogcast.archive.latest_forecasts import iterate_latest_forecasts
from smogcast.archive.maintenance import ArchiveMaintenance
from smogcast.archive.skill_scores import compute_skill
from smogcast.daemon.archiver.processors import ReadingsArchiver
from smogcast.domain import station_events as events
from smogcast.streaming.records import Message
from smogcast.streaming.topics import ALERTS, BULLETINS, FORECASTS, READINGS

redis_streams_only = pytest.mark.parametrize("settings", ["streams"], indirect=True)
TABLE = generate_readings(["a", "other"], 60)


def create_message(event, timestamp=None):
    return Message(READINGS, event.station.encode(), event.model_dump_json().encode(), timestamp)


def create_rename_messages(old_id, new_id):
    """Return the command, and the event with which the forecaster completes it."""
    rename = events.StationRename(station=old_id, to=new_id)
    transfer = events.StationTransfer(station=new_id, previous=old_id, entries={"window": b"\xff"})
    return [create_message(rename), create_message(transfer)]


def send_history(bus):
    forecasts = [create_forecast_payload("a", hour, 40) for hour in (5, 30)]
    bus.send(create_reading_messages(TABLE))
    bus.send([Message(FORECASTS, b"a", payload) for payload in forecasts])


def create_reading_message(station, hour, **values):
    reading = {"station": station, "time": format_hour(hour), **values}
    return Message(READINGS, station.encode(), json.dumps(reading).encode())


def list_stations(archive):
    tables = archive.readings_table, archive.forecasts_table, archive.skill_table
    rows = [*(table.read() for table in tables), archive.origin_index.read()]
    return [sorted(set(table["station"].to_pylist())) for table in rows]


def test_rename_moves_all_tables_and_survives_rebuild_from_log(settings, bus):
    send_history(bus)
    bus.send(create_alert_messages(create_raised_alert("a")))
    expected_skill = compute_skill(update_archive(settings), "model", pollutant="pm25")
    bus.send(create_rename_messages("a", "b") + create_rename_messages("b", "c"))
    bus.send([create_reading_message("a", 0, no2=1)])
    expected = TABLE.replace({"station": {"a": "c"}})
    expected.loc[0, "no2"] = 1
    for _ in ("running", "rebuilt"):
        archive = update_archive(settings)
        pd.testing.assert_frame_equal(archive.read_readings(), expected, check_dtype=False)
        assert list_stations(archive) == [["c", "other"], ["c"], ["c"], ["c"]]
        assert archive.alerts_table.read()["station"].to_pylist() == ["c"]
        assert compute_skill(archive, "model", pollutant="pm25") == expected_skill
        shutil.rmtree(archive.directory)


@redis_streams_only
def test_rename_does_not_affect_area_with_the_same_name(settings, bus):
    driver = AreaDriver(sites={"a": SITES["a"]._replace(area="a")})
    driver.send_hours(range(12), POLLUTED, stations="a")
    for topic in (ALERTS, BULLETINS):
        bus.send([Message(topic, record.key, record.value) for record in driver.topics[topic]])
    bus.send(create_alert_messages(create_raised_alert("a", hour=3)))
    update_archive(settings)
    bus.send(create_rename_messages("a", "b"))
    for _ in ("running", "rebuilt"):
        archive = update_archive(settings)
        rows = archive.alerts_table.read(columns=["station", "area"]).to_pylist()
        assert rows == [{"station": "a", "area": "a"}, {"station": "b", "area": None}]
        for kind, row_count in {"alerts": 2, "bulletins": 1}.items():
            output = invoke_cli("export", kind, "--station", "a", "--out", "rows.csv")
            assert f"{row_count} row" in output
        shutil.rmtree(archive.directory)


@redis_streams_only
def test_latest_forecast_from_before_reset_is_omitted_after_rename(settings, bus):
    send_history(bus)
    assert list(iterate_latest_forecasts(update_archive(settings)))
    bus.send([create_message(events.StationReset(station="a")), *create_rename_messages("a", "b")])
    assert not list(iterate_latest_forecasts(update_archive(settings)))


def test_reversed_rename_restores_the_id(settings, bus):
    def is_in_other_partition(station):
        return bus.get_partition(station.encode()) != bus.get_partition(b"a")

    send_history(bus)
    update_archive(settings)
    new_id = next(name for name in "bcdefgh" if not settings.kafka or is_in_other_partition(name))
    bus.send(create_rename_messages("a", new_id) + create_rename_messages(new_id, "a"))
    archive = update_archive(settings)
    pd.testing.assert_frame_equal(archive.read_readings(), TABLE, check_dtype=False)


@redis_streams_only
def test_interrupted_rename_onto_existing_rows_loses_no_value(settings, bus):
    send_history(bus)
    bus.send([create_reading_message("b", hour, pm25=7) for hour in (59, 60)])
    archive, end_offsets = update_archive(settings), bus.get_end_offsets(READINGS)
    bus.send([*create_rename_messages("a", "b"), create_message(events.StationReset(station="a"))])
    bus.send([create_reading_message("a", 61, pm25=9)])
    records = list(bus.read_history(READINGS, end_offsets))
    ReadingsArchiver(archive, settings).process_batch(records, {}, bus, publish=True)
    for limit in range(40):
        calls = count()
        ArchiveMaintenance(archive, lambda: next(calls) >= limit).compact_tables()  # noqa: B023
    rows = archive.read_readings(stations=["b"])
    original = TABLE[TABLE["station"] == "a"]
    assert rows["pm25"].tolist() == [*original["pm25"][:59], 7, 7]
    assert rows["no2"].tolist()[:60] == original["no2"].tolist()
    assert archive.read_readings(stations=["a"])["pm25"].tolist() == [9]


@redis_streams_only
def test_maintenance_masks_readings_and_scores_until_cancelled(settings, bus):
    def count_hours():
        archive = update_archive(settings)
        (skill,) = compute_skill(archive, "model", pollutant="pm25")
        values = archive.readings_table.read(None, None, ["a"], ["pm25"])
        return len(archive.read_readings()), len(values.drop_null()), skill.hours

    send_history(bus)
    assert count_hours() == (120, 60, 48 + 29)
    times = {"start": pd.Timestamp(format_hour(54)), "end": pd.Timestamp(format_hour(56.5))}
    bus.send([create_message(events.StationMaintenance(station="a", **times))])
    assert count_hours() == (117, 57, 48 + 26)
    bus.send([create_message(events.StationMaintenance(station="a", cancel=True, **times))])
    assert count_hours() == (120, 60, 48 + 29)


@redis_streams_only
def test_retired_station_accepts_only_corrections(settings, bus):
    retirement = events.StationRetirement(station="a")
    bus.send([create_message(retirement, get_hour_timestamp(10) * 1000)])
    bus.send([create_reading_message("a", hour, pm25=hour) for hour in (9, 10, 11)])
    assert update_archive(settings).read_readings()["pm25"].tolist() == [9, 10]


@redis_streams_only
def test_history_is_validated_and_applied_in_log_order(settings, bus, tmp_path):
    def create_history(station, values, **fields):
        history = {"type": "history", "station": station, "start": format_hour(0)} | fields
        payload = json.dumps(history | {"values": values}, separators=(",", ":")).encode()
        return Message(READINGS, station.encode(), payload, get_hour_timestamp(2) * 1000)

    bus.send([create_reading_message("a", hour, pm25=1) for hour in range(3)])
    bus.send(
        [
            create_history("a", {"pm25": [2, None, -999, 2, 2, 2]}),  # The last is in the future.
            create_history("a", {"pm25": [3] * 169}),
            create_history("a", {"unknown": [3]}),
            create_history("typo", {"pm25": [3]}),
            create_reading_message("a", 3, pm25=4),
        ]
    )
    (tmp_path / "stations.csv").write_text("station\na\n")
    settings.stations, settings.listed_stations_only = tmp_path / "stations.csv", True
    assert update_archive(settings).read_readings()["pm25"].tolist() == [2, 1, 1, 4, 2]
