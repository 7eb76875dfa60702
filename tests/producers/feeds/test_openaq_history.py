"""`ingest openaq-archive`, whose file is checked by reading it back."""

import gzip
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Event
from zoneinfo import ZoneInfo

import pytest
from typer.main import get_command

from helpers.commands import invoke_cli
from helpers.feed_server import DAY, HOUR, parse_timestamp
from smogcast.application import lifecycle
from smogcast.cli.main import app
from smogcast.domain.errors import SmogcastError
from smogcast.domain.timestamps import to_unix_seconds
from smogcast.producers.reader.loader import read_readings
from smogcast.runtime.settings import load_settings

HEADER = '"location_id","sensors_id","location","datetime","lat","lon","parameter","units","value"'
DENVER, DELHI = ("America/Denver", 39.75, -104.99), ("Asia/Kolkata", 28.63, 77.22)
START = parse_timestamp("2024-11-02T00:00:00-06:00")
PERIOD = ("--from", "2024-11-02", "--to", "2024-11-06")


@pytest.fixture(autouse=True)
def _use_manual_clock_and_empty_cache(server, clock, monkeypatch, tmp_path):
    monkeypatch.setenv("SMOGCAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SMOGCAST_OPENAQ_KEY")
    monkeypatch.setattr(lifecycle, "install_stop_handler", Event)
    monkeypatch.setattr("smogcast.producers.feeds.base.Clock", lambda stop_event: clock)


def add_files(server, location, sensors, site=DENVER):
    """`sensors` lists each sensor's (parameter, unit, values by end time)."""
    zone, latitude, longitude = site
    lines_by_day = defaultdict(list)
    for index, (parameter, unit, values) in enumerate(sensors):
        for time, value in values.items():
            local = datetime.fromtimestamp(time, UTC).astimezone(ZoneInfo(zone))
            cells = [f"Park, North-{location}", local.isoformat(), latitude, longitude]
            quoted = ",".join(f'"{cell}"' for cell in [*cells, parameter, unit, value])
            day = (local - timedelta(seconds=1)).date()
            lines_by_day[day].append(f"{location},{100 * location + index},{quoted}")
    for day, lines in lines_by_day.items():
        directory = f"/records/csv.gz/locationid={location}/year={day:%Y}/month={day:%m}"
        content = gzip.compress("\n".join([HEADER, *lines, ""]).encode())
        server.openaq_files[f"{directory}/location-{location}-{day:%Y%m%d}.csv.gz"] = content


def create_values(value, day_count=2, step=HOUR, start=START):
    return dict.fromkeys(range(start + step, start + day_count * DAY + 1, step), value)


def download_readings(*flags, path="history.parquet"):
    invoke_cli("ingest", "openaq-archive", "--out", path, *flags)
    readings = read_readings([Path(path)])
    return readings.set_index(to_unix_seconds(readings["time"]))


@pytest.mark.parametrize("path", ["history.parquet", "history.csv"])
def test_hours_keep_their_end_times_and_units_across_dst(server, path):
    pm25 = {time: 5 + index for index, time in enumerate(create_values(0))}
    sensors = [("pm25", "µg/m³", pm25), ("o3", "ppm", create_values(0.03))]
    sensors += [("temperature", "f", create_values(68)), ("um003", "particles/cm³", pm25)]
    add_files(server, 7, [*sensors, ("relativehumidity", "%", create_values(50))])
    readings = download_readings("--station", 7, *PERIOD, path=path)
    assert readings["pm25"].to_dict() == pm25
    assert readings.iloc[0][["station", "o3", "temperature", "dew_point"]].tolist() == [
        "openaq-7",
        pytest.approx(58.9, abs=0.1),
        20,
        pytest.approx(9.3, abs=0.1),
    ]
    assert load_settings().load_stations().get_timezone_name("openaq-7") == "America/Denver"


def test_indian_samples_are_averaged_by_local_hour_with_true_units(server):
    start = parse_timestamp("2024-11-03T00:00:00+05:30")
    pm25, co, no2 = (create_values(value, 1, 900, start) for value in (100, 1.2, 40))
    pm25 |= {start + HOUR: 140, start + 2 * HOUR: 985, start + 3 * HOUR: "", start + 9900: -999}
    add_files(server, 7, [("pm25", "µg/m³", pm25), ("co", "ppb", co), ("no2", "ppb", no2)], DELHI)
    readings = download_readings("--station", 7, *PERIOD)
    assert readings.index.tolist() == list(create_values(0, 1, HOUR, start))
    assert readings["pm25"].fillna(-1).tolist()[:4] == [110, 100, -1, 100]
    assert readings.iloc[0][["co", "no2"]].tolist() == [1200, 40]


def test_daily_means_and_implausible_variables_are_skipped(server):
    daily = ("pm25", "µg/m³", create_values(99, 4, DAY))
    add_files(server, 7, [("pm25", "µg/m³", create_values(10)), daily])
    add_files(server, 8, [daily])
    add_files(server, 9, [("pm25", "µg/m³", create_values(10)), ("co", "ppb", create_values(0.4))])
    readings = download_readings("--station", "7,8,9,10", *PERIOD)
    assert readings["station"].value_counts().to_dict() == {"openaq-7": 48, "openaq-9": 48}
    assert set(readings["pm25"]) == {10}
    assert not readings["co"].count()


def test_default_is_newest_year_of_configured_stations(server):
    Path("smogcast.toml").write_text('[[feeds]]\nsource="openaq"\nstations=7\nrename.7="park"')
    add_files(server, 7, [("pm25", "µg/m³", create_values(10))])
    header, row, last_line = invoke_cli("ingest", "openaq-archive").splitlines()
    assert dict(zip(header.split(), row.split(), strict=True)) == {
        "station": "park",
        "from": "2024-11-02",
        "to": "2024-11-04",
        "pm25": "48",
    }
    command, *arguments = last_line.partition("Next: smogcast ")[2].split()
    context = get_command(app).commands[command].make_context(command, arguments.copy())
    assert context.params["start_time"]
    assert arguments[:3] == ["history.parquet", "--from", "2024-11-03T00:00Z"]
    days = sorted(request.path[-15:-7] for request in server.requests)
    assert (len(days), days[0], days[-1]) == (365, "20240307", "20250306")

    server.requests.clear()
    invoke_cli("ingest", "openaq-archive")
    assert min(request.path[-15:-7] for request in server.requests) == "20250208"


@pytest.mark.parametrize("fault", [500, 403, "corrupt", "not_csv"])
def test_rerun_downloads_only_the_failed_file(server, fault):
    add_files(server, 7, [("pm25", "µg/m³", create_values(10))])
    path, content = min(server.openaq_files.items())
    if isinstance(fault, int):
        server.failing_paths = {path: fault}
    else:
        server.openaq_files[path] = content[:-9] if fault == "corrupt" else b"<html>"
    with pytest.raises(SmogcastError, match=r"20241102.*lacks their readings\. Rerun"):
        download_readings("--station", 7, *PERIOD)
    assert len(read_readings([Path("history.parquet")])) == 24
    server.failing_paths, server.openaq_files[path], server.requests = {}, content, []
    assert len(download_readings("--station", 7, *PERIOD)) == 48
    assert [request.path for request in server.requests] == [path]


def test_outage_stops_early_and_keeps_previous_file(server):
    Path("history.parquet").write_text("previous")
    server.failing_paths = {"/records/": 503}
    with pytest.raises(SmogcastError, match=r"503.*Rerun"):
        download_readings("--station", 7)
    assert len({request.path for request in server.requests}) < 40
    assert Path("history.parquet").read_text() == "previous"


def test_stop_signal_writes_no_file(server, clock):
    clock.stop_event.set()
    with pytest.raises(SmogcastError, match=r"Stopped\. Rerun"):
        download_readings("--station", 7)
    assert not Path("history.parquet").exists()


@pytest.mark.parametrize(
    ("flags", "message", "expected_request_count"),
    [
        (PERIOD, "no hourly pollutant values from 2024-11-02 to 2024-11-06", 5),
        (("--from", "2025-03-09"), "after the archive's newest day, 2025-03-06", 0),
        (("--from", "2024-02-02", "--to", "2024-02-01"), "after --to", 0),
        (("--from", "1024-01-01"), "limit of 200,000 files", 0),
        (("--out", "absent/history.csv"), "in an existing directory", 0),
    ],
)
def test_error_names_cause_and_writes_no_file(server, flags, message, expected_request_count):
    with pytest.raises(SmogcastError, match=message):
        download_readings("--station", 7, *flags)
    assert len(server.requests) == expected_request_count
    assert not [*Path().glob("history.*")]
