"""`smogcast replay` of corrected files, and of more data than it holds in memory."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers.archives import create_readings_archive
from helpers.commands import invoke_cli
from helpers.forecaster_driver import WindowMeanModel
from helpers.pipeline import export_settings, run_stages, update_archive
from helpers.polling import read_topic_events
from helpers.synthetic_data import format_hour, generate_readings, get_hour_timestamp
from smogcast.application.factories import create_connection_manager
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.domain.errors import ConfigurationError, InputFileError
from smogcast.domain.stations import StationRegistry
from smogcast.domain.variables import VARIABLES
from smogcast.producers.replay import spool, station_groups
from smogcast.streaming.state.reader import StateReader
from smogcast.streaming.topics import READINGS, REJECTED

redis_streams_only = pytest.mark.parametrize("settings", ["streams"], indirect=True)


@pytest.fixture(autouse=True)
def _use_test_servers(settings, monkeypatch):
    export_settings(monkeypatch, settings)


def replay_rows(rows, *flags):
    """`rows` has (station, hour, PM2.5, flag)."""
    lines = [f"{station},{format_hour(hour)},{value},{flag}" for station, hour, value, flag in rows]
    Path("corrected.csv").write_text("\n".join(["station,time,pm25,flag", *lines]))
    return invoke_cli("replay", "corrected.csv", *flags)


def read_pm25(settings, station="a"):
    table = update_archive(settings).read_readings(stations=[station]).dropna(subset="pm25")
    hours = (table["time"].map(pd.Timestamp.timestamp) - get_hour_timestamp(0)) // 3600
    return dict(zip(hours.astype(int), table["pm25"], strict=True))


def create_constant_archive(hour_count):
    return create_readings_archive(generate_readings(hour_count=hour_count).assign(pm25=40.1))


def test_replay_of_scattered_corrections_applies_and_reports_all(settings):
    create_constant_archive(24 * 70)
    rows = [("a", 1, 7.5, ""), ("a", 2, 40.1, "invalid")]
    rows += [("a", hour, 40.1, "") for hour in range(1600, 1680)] + [("a", 1680, 9, "")]
    output = replay_rows(rows, "--changes", "changes.csv")
    assert output.splitlines()[1].split() == ["pm25", "1", "1", "1", "80", "0"]
    assert "Changed 1 and withdrew 1 archived values" in output
    assert Path("changes.csv").read_text().splitlines() == [
        "station,time,variable,old,new",
        f'"a","{format_hour(1)}","pm25",40.1,7.5',
        f'"a","{format_hour(2)}","pm25",40.1,',
    ]
    values = read_pm25(settings)
    assert (values[1], 2 in values, values[1680], len(values)) == (7.5, False, 9, 1680)


@redis_streams_only
def test_replace_withdraws_only_covered_values_and_saves_them(settings, bus):
    create_constant_archive(24 * 40)
    # Hour 900 stands for a misdated row: the long gap before it is not covered.
    rows = [("a", 2, 40.1, ""), ("a", 3, "", ""), ("a", 6, 40.1, ""), ("a", 900, 40.1, "")]
    assert "3 values that the files lack are kept" in replay_rows(rows, "--dry-run")
    assert "Would change 0 and withdraw 3" in replay_rows(rows, "--replace", "--dry-run")
    assert read_topic_events(bus, READINGS) == []

    replay_rows(rows, "--backfill", "--replace")
    assert set(range(24 * 40)) - set(read_pm25(settings)) == {3, 4, 5}
    assert update_archive(settings).read_readings().drop(columns="pm25").notna().all(axis=None)
    assert len(read_pm25(settings, "b")) == 24 * 40
    (path,) = (settings.home / "corrections").iterdir()
    assert pd.read_csv(path)["time"].tolist() == [format_hour(hour) for hour in (3, 4, 5)]


@redis_streams_only
def test_replace_without_archive_sends_nothing(bus):
    with pytest.raises(ConfigurationError, match="no archive"):
        replay_rows([("a", 1, 5, "")], "--replace")
    assert read_topic_events(bus, READINGS) == []


def test_bulk_history_fills_archive_and_windows_like_single_readings(settings, bus):
    table = generate_readings(["a", "顺义"], 1400, missing_fraction=0.1)
    table.loc[table["station"] == "a", "time"] += pd.Timedelta(minutes=30)
    table = table.drop(range(100, 160)).sort_values(["time", "station"], ignore_index=True)
    table.to_parquet("history.parquet")
    invoke_cli("replay", "history.parquet", "--backfill")
    assert len(read_topic_events(bus, READINGS)) < 2 * (792 + 6)

    run_stages(settings, Forecaster([WindowMeanModel()], StationRegistry()))
    assert read_topic_events(bus, REJECTED) == []
    pd.testing.assert_frame_equal(
        update_archive(settings).read_readings(), table, check_dtype=False
    )
    with closing(create_connection_manager(settings)) as connections:
        (window,) = StateReader(connections, settings.namespace).read_windows(["a"])
    expected = table[table["station"] == "a"][list(VARIABLES)][-720:]
    np.testing.assert_array_equal(window.to_array(window.newest_time), expected)


@redis_streams_only
def test_replay_in_many_groups_sends_the_events_of_one_group(bus, monkeypatch):
    table = generate_readings(["e", "顺义", "c", "Z", "a"], 60)
    Path("data").mkdir()
    table[table["time"] >= format_hour(20)].to_parquet("data/1.parquet")
    table[table["time"] < format_hour(30)].assign(pm25=5.0).to_csv("data/2.csv", index=False)
    invoke_cli("replay", "data")
    expected = read_topic_events(bus, READINGS)
    monkeypatch.setattr(station_groups, "MAX_GROUP_SAMPLES", 1)
    monkeypatch.setattr(spool, "MAX_OPEN_RUNS", 2)
    invoke_cli("replay", "data")
    events = read_topic_events(bus, READINGS)[len(expected) :]
    assert [event["time"] for event in events] == [event["time"] for event in expected]
    assert sorted(events, key=lambda event: (event["time"], event["station"])) == expected
    assert sum(event["pm25"] == 5 for event in events) == 150


@redis_streams_only
def test_replay_with_invalid_last_file_sends_nothing(bus):
    generate_readings().to_csv("first.csv", index=False)
    Path("last.csv").write_text("no,header\n1,2\n")
    with pytest.raises(InputFileError, match=r"last\.csv"):
        invoke_cli("replay", "first.csv", "last.csv")
    assert read_topic_events(bus, READINGS) == []
