"""Files that must not be read silently, and the advice that makes them readable."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from helpers.commands import invoke_cli, parse_json_lines
from smogcast.cli.main import app
from smogcast.domain.errors import SmogcastError

FLAG = r"--format ('[^']*'|[^\s;]+)"
HOURLY = "site,time,pm25,no2 (ppb)\ns,2023-05-20T06:00Z,5,10\n"


def create_series(header, cells, step="1h", count=8):
    times = pd.date_range("2023-05-20T06:00Z", periods=count, freq=step)
    return f"site,time,{header}\n" + "".join(f"s,{time},{cells}\n" for time in times)


def run_read(text, *options):
    """Return the readings and the summary."""
    Path("a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    result = CliRunner().invoke(app, ["read", "a.csv", *options], catch_exceptions=False)
    return parse_json_lines(result.stdout), result.stderr


def extract_flags(message):
    return [shlex.split(match[0]) for match in re.finditer(FLAG, str(message))]


# (content, the `--format` given, the problem, the first reading after following the first advice)
REFUSALS = {
    "daily rows": (create_series("pm25", 5, "24h"), "", "a day apart", {"pm25": 5}),
    "three-hourly rows": (create_series("pm25", 5, "3h"), "", "3 hours apart", {"pm25": 5}),
    "gas in ppm": (create_series("o3", 0.03), "", "implausible in µg", {"o3": 30}),
    "mislabelled CO": (create_series("co (ppb)", 0.9), "", "implausible in ppb", {"co": 900}),
    "mislabelled PM": (create_series("pm25 (mg/m3)", 30), "", "implausible", {"pm25": 30}),
    "humidity as fraction": (
        create_series("pm25,temp,rh", "5,20,0.5"), "", "humidity", {"dew_point": 9.26},
    ),
    "unknown unit": (create_series("pm25 (conc)", 5), "", "not a unit", {"pm25": 5}),
    "unknown pollutant": (
        create_series("temp,PM2.5 sensor B", "20,5"), "", "no pollutant.*Likely.*sensor B",
        {"pm25": 5},
    ),
    "weather only": (create_series("temp", 20), "", "no pollutant", {"temperature": 20}),
    "dead channel": (
        "time_stamp,sensor_index,pm2.5_atm_a,pm2.5_atm_b\n1684562400,1,70,0\n", "",
        "channels disagree", {"pm25": 70},
    ),
    "unknown names": (
        "Report\nKod;Kiedy;Godzina;Dust, fine (a=1)\nA1;2023-05-20;06:00Z;5\n", "",
        "no header.*Columns: Kod, Kiedy, Godzina", {"pm25": 5, "station": "A1"},
    ),
    "unknown long table": (
        "Where,When,What,Amount\nMill,2023-05-20T06:00Z,PM2.5,5\nMill,2023-05-20T06:00Z,O3,60\n",
        "", "no header", {"pm25": 5, "o3": 60, "station": "Mill"},
    ),
    "unknown date parts": (
        "site,Vuosi,Kk,Pv,Klo,PM2.5\ns,2023,5,20,06:00Z,5\n", "", "no header",
        {"pm25": 5, "time": "2023-05-20T06:00:00Z"},
    ),
    "time column without date": (
        "site,Y,M,D,Time,PM2.5\ns,2023,5,20,06:00Z,5\n", "", "not a date",
        {"pm25": 5, "time": "2023-05-20T06:00:00Z"},
    ),
    "unknown name above time": (
        ",,,PM25_X9\nsite,Time,,UG/M3\ns,2023-05-20T06:00Z,,5\n", "", "no header", {"pm25": 5},
    ),
    "stations as columns": (
        "time,AAA,BBB\n2023-05-20T06:00Z,5,6\n", "", "no header", {"pm25": 5, "station": "AAA"},
    ),
    "hours without variable": (
        f"site,date,{','.join(map(str, range(24)))}\ns,2023-05-20{',5' * 24}\n", "timezone=UTC",
        "no header", {"pm25": 5, "time": "2023-05-20T01:00:00Z"},
    ),
    "wrong column name": (HOURLY, "time=When", "no header.*Columns: site, time", {"pm25": 5}),
    "text cells": (
        HOURLY + "s,2023-05-20T07:00Z,Span check,\ns,2023-05-20T08:00Z,<5,\n", "", "not a number",
        {"pm25": 5},
    ),
    "many text cells": (
        HOURLY + "".join(f"s,2023-05-21T0{i}:00Z,note {i},\n" for i in range(9)), "",
        "not a number", {"pm25": 5},
    ),
    "flag in cell": (HOURLY + "s,2023-05-20T07:00Z,80!,\n", "", "invalid_suffix=!", {"pm25": 5}),
    "wrong date order": (
        "site,time,pm25\ns,05/20/2023 06:00Z,5\n", "dates=dmy", "not a date", {"pm25": 5},
    ),
    "six-digit date": (
        "site,time,pm25\ns,230520 06:00Z,5\n", "", "day or its month first", {"pm25": 5},
    ),
    "second problem": (
        'site,time,Dust\ns,2023-05-20T06:00Z,"1,500"\n', "variables.pm25=Dust", "thousands",
        {"pm25": 1.5},
    ),
    "encoding": (
        "site,时间,pm25\n东城,2023-05-20T06:00Z,5\n".encode("gb18030"), "", "invalid for encoding",
        {"station": "东城"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSALS)
def test_refused_file_is_readable_with_each_printed_option(name):
    content, spec, problem, expected = REFUSALS[name]
    with pytest.raises(SmogcastError, match=f"(?s){problem}") as caught:
        run_read(content, "--format", spec)
    results = [run_read(content, *flag)[0][0] for flag in extract_flags(caught.value)]
    assert {key: results[0][key] for key in expected} == expected


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("station=Code", "no such column"),
        ("flag=QA", "no such column"),
        ("ignore=colour", "no such column"),
        ("variables.o3=Ozon", "no such name"),
        ("units.co=ppm", "found no co"),
        ("units.no2=ug/m3", "states ppb.*override_units.no2=ug/m3"),
        ("timezone=UTC+3", "state a UTC offset"),
        ("measures=pm10", "name their own"),
    ],
)
def test_option_without_effect_is_rejected(option, reason):
    with pytest.raises(SmogcastError, match=f"{re.escape(option)} has no effect.*{reason}"):
        run_read(HOURLY, "--station", "s", "--format", option)


def test_daily_file_with_unknown_names_gets_no_advice():
    with pytest.raises(SmogcastError, match="Likely PM2\\.5: Daily PM2\\.5") as caught:
        run_read("Date,Site ID,Daily PM2.5\n2023-05-20,1,5\n2023-05-21,1,6\n")
    assert not extract_flags(caught.value)


def test_label_that_contradicts_heading_is_rejected():
    with pytest.raises(SmogcastError, match="label=start has no effect"):
        run_read(HOURLY.replace("time", "end"), "--format", "label=start")


def test_override_units_replaces_stated_unit():
    assert run_read(HOURLY, "--format", "override_units.no2=ug/m3")[0][0]["no2"] == 10


def test_option_needs_effect_on_only_one_file():
    Path("b.csv").write_text("site,time,co\nt,2023-05-20T06:00Z,1\n")
    readings, _ = run_read(HOURLY, "b.csv", "--format", "units.co=mg/m3")
    assert readings[1]["co"] == 1000


def test_overruled_timezone_is_reported_with_working_option():
    text = "Samplingpoint,Pollutant,Start,End,Value,AggType\n"
    text += "IT/1,6001,2023-07-01 08:00,2023-07-01 09:00,5,hour\n"
    readings, summary = run_read(text, "--timezone", "Europe/Rome")
    assert readings[0]["time"] == "2023-07-01T08:00:00Z"
    assert "--timezone Europe/Rome was not used" in summary
    assert run_read(text, *extract_flags(summary)[0])[0][0]["time"] == "2023-07-01T07:00:00Z"


def test_unread_pm25_beside_other_pollutant_is_reported_with_working_option():
    text = create_series("Ozon,FSP", "50,5")
    _, summary = run_read(text, "--format", "variables.o3=Ozon")
    reading = run_read(text, *extract_flags(summary)[0])[0][0]
    assert (reading["pm25"], reading["o3"]) == (5, 50)


def test_weather_file_joins_file_with_pollutant():
    Path("weather.csv").write_text(create_series("temp", 20))
    assert run_read(HOURLY, "weather.csv")[0][0]["temperature"] == 20


def test_empty_pollutant_column_is_rejected():
    with pytest.raises(SmogcastError, match="no readings of a pollutant"):
        run_read(create_series("pm25,temp", ",20"))


def test_daily_part_of_hourly_file_is_dropped():
    hourly = "".join(f"s,2023-06-01T0{hour}:00Z,9\n" for hour in range(4))
    readings, summary = run_read(create_series("pm25", 5, "24h") + hourly)
    assert [reading["pm25"] for reading in readings] == [9] * 4
    assert "a day apart (pm25 8)" in summary


def test_station_with_other_unit_is_dropped_and_named():
    other = create_series("co", 0.6, count=24).replace("\ns,", "\nt,").split("\n", 1)[1]
    readings, summary = run_read(create_series("co", 600, count=48) + other)
    assert {reading["station"] for reading in readings} == {"s"}
    assert "dropped co of t" in summary
    with pytest.raises(SmogcastError, match=r"units\.co=mg/m3"):
        invoke_cli("read", "a.csv", "--station", "t")


def test_row_in_far_future_is_skipped_and_named():
    readings, summary = run_read(create_series("pm25", 5) + "s,2124-05-20T06:00Z,5\n")
    assert len(readings) == 8
    assert "years in the future, such as 2124-05-20: 10" in summary
