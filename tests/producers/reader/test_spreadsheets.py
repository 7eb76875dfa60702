"""Manually created and re-saved tables, which only the default format describes."""

import datetime
import gzip
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from helpers.commands import invoke_cli, parse_json_lines
from smogcast.cli.main import app
from smogcast.domain.errors import SmogcastError
from smogcast.producers.reader.column_names import get_default_aliases
from smogcast.producers.reader.loader import read_readings
from smogcast.producers.reader.weather import read_weather

CANONICAL_CSV = "time,pm25\n2024-03-13T23:00Z,1.5\n2024-03-14T00:00Z,2\n2024-03-14T13:00Z,1023.5\n"
EXPECTED_PM25 = {"2024-03-13T23:00": 1.5, "2024-03-14T00:00": 2, "2024-03-14T13:00": 1023.5}


def read_text_file(text, *options, name="file.csv"):
    if text is not None:
        Path(name).write_text(text, newline="")
    return parse_json_lines(invoke_cli("read", name, "--station", "roof", *options))


def read_pm25(text, *options, name="file.csv"):
    return {
        event["time"][:16]: event.get("pm25") for event in read_text_file(text, *options, name=name)
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("PM2.5", ("pm25", None)),
        ("pm2_5", ("pm25", None)),
        ("PM25 (ug/m3)", ("pm25", "ug/m3")),
        ("PM₂.₅ concentration [µg/m³]", ("pm25", "µg/m³")),
        ("CO（mg/m³）", ("co", "mg/m³")),
        ("no2_ppb", ("no2", "ppb")),
        ("AIR_TEMP", ("temperature", None)),
        ("Temp °F", ("temperature", "°F")),
        ("wind speed in km/h", ("wind_speed", "km/h")),
        ("ws", ("wind_speed", None)),
        *((other, None) for other in ("PM1.0", "pm1_0", "pm25_aqi", "PM2.5_24h", "CO2", "NO")),
    ],
)
def test_column_name_matches_quantity_and_unit(name, expected):
    match = get_default_aliases().match_name(name)
    assert (match and (match.quantity, match.unit)) == expected


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("Date/Time", "13/03/2024 23:00|14/03/2024|14/03/2024 13:00"),
        ("timestamp", "3/13/24 11:00 PM|3/14/24 12:00 AM|3/14/24 1:00 PM"),
        ("Datum", "13.03.2024 23:00|13.03.2024 24:00|14.03.2024 13:00"),
        ("time", "13-Mar-2024 11pm|Thu, 14 March 2024 00:00|Mar 14, 2024 1:00 p.m."),
        ("time", "2024031323|2024031400|2024031413"),
        ("time", "1710370800|1710374400|1710421200"),
        ("time", "45364.958333333|45365|45365.541666667"),
        ("time", "2024-03-14 04:30+0530|2024-03-13T19:00:00.000-05|2024/3/14 13:00 UTC"),
        ("Time (UTC+2)", "2024-03-14 01:00|2024-03-14 02:00|2024-03-14 15:00"),
        ("start", "2024-03-13 22:00|2024-03-13 23:00|2024-03-14 12:00"),
        ("date;hour", "2024-03-13;23|2024-03-13;24|2024-03-14;13"),
        ("date;time", "20240313;2300|20240314;0000|20240314;1300"),
        ("date;from;to", "2024-03-13;22:00;23:00|2024-03-13;23:00;00:00|2024-03-14;12:00;12:59:59"),
        ("year;month;day;hour", "2024;Mar;13;23|2024;3;14;0|2024;3;14;13"),
    ],
)
def test_time_notations_give_same_hours(header, times):
    rows = zip(times.split("|"), EXPECTED_PM25.values(), strict=True)
    text = f"{header};pm25\n" + "".join(f"{time};{value}\n" for time, value in rows)
    assert read_pm25(text, "--timezone", "UTC") == EXPECTED_PM25


@pytest.mark.parametrize(
    "variant",
    [
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace(",", "|"),
        CANONICAL_CSV.replace("time", ""),
        CANONICAL_CSV.replace("time", "obs_time"),
        "sep=;\n"
        + CANONICAL_CSV.replace(",", ";").replace("1.5", "1,5").replace("1023.5", "1.023,5"),
        CANONICAL_CSV.replace("1023.5", '"1,023.5"'),
        CANONICAL_CSV.replace(",2\n", ', "2"\n\n,\n'),
        "Roof, east side\nExported today\n"
        + CANONICAL_CSV
        + "Mean,342.3\n,1027\nSource: us, and, others\n",
        CANONICAL_CSV.replace("pm25\n", "pm25\n,mg/m3\n")
        .replace("1.5", ".0015")
        .replace(",2\n", ",2e-3\n")
        .replace("1023.5", "1.0235"),
        CANONICAL_CSV + "pm25,time\n2,2024-03-14T00:00Z\n",
        "\n".join([CANONICAL_CSV.split()[0], *CANONICAL_CSV.split()[:0:-1]]),
        CANONICAL_CSV.replace("pm25", "parameter,value").replace("Z,", "Z,PM2.5,")
        + "2024-03-14T13:00Z,NO,x",
    ],
)
def test_layout_variants_give_same_readings(variant):
    assert read_pm25(variant) == EXPECTED_PM25


def test_file_types_give_same_readings():
    Path("clean.csv").write_text(CANONICAL_CSV)
    table = pd.read_csv("clean.csv", parse_dates=["time"])
    table.set_index("time").rename_axis(None).tz_convert("Asia/Tokyo").to_parquet("a.parquet")
    table.to_json("a.jsonl", orient="records", lines=True, date_format="iso")
    table.to_json("a.json", orient="records", date_format="iso")
    Path("a.txt.gz").write_bytes(gzip.compress(CANONICAL_CSV.encode()))
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, text in {
            "in/a.csv": CANONICAL_CSV,
            "__MACOSX/a.csv": "\0",
            "sites.csv": "a,b",
        }.items():
            archive.writestr(name, text)
    book = openpyxl.Workbook()
    sheet = book.create_sheet()
    sheet.append(["Date", "Time", "PM2.5"])
    times_of_day = datetime.time(23), datetime.timedelta(hours=24), datetime.time(13)
    for day, time_of_day, value in zip(
        (13, 13, 14), times_of_day, EXPECTED_PM25.values(), strict=True
    ):
        sheet.append([datetime.date(2024, 3, day), time_of_day, value])
    book.save("a.xlsx")
    for name in ("a.parquet", "a.jsonl", "a.json", "a.txt.gz", "a.zip", "a.xlsx"):
        assert read_pm25(None, "--timezone", "UTC", name=name) == EXPECTED_PM25, name


@pytest.mark.parametrize(
    ("text", "problem", "option"),
    [
        ("time,pm25\n01/02/2024 08:00Z,1.5", "day or its month first", "dates=dmy"),
        ("time,pm25 (AQI)\n2024-02-01T08:00Z,1.5", "'AQI' is not a unit", "units.pm25=ug/m3"),
        ('time,pm25\n2024-02-01T08:00Z,"1,500"', "thousands separator", "decimal=comma"),
        ("time,pm25\n2024-02-01T08:00Z,1.5\n2024-02-01T09:00Z,cal", "row 3.*number", "missing=cal"),
        ("time,dust\n2024-02-01T08:00Z,1.5", "no header", "variables.pm25=dust"),
        ("time,roof\n2024-02-01T08:00Z,1.5", "no header", "columns=stations,measures=pm25"),
    ],
)
def test_ambiguous_file_is_readable_with_suggested_option(text, problem, option):
    with pytest.raises(SmogcastError, match=f"(?s){problem}.*--format"):
        read_text_file(text)
    assert read_pm25(text, "--format", option) == {"2024-02-01T08:00": 1.5}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("date,pm25\n2024-02-01,5\n2024-02-02,6", "no time of day"),
        ("time,pm25\n2024-02-01 08:00-09:00,5\n2024-02-01 09:00-10:00,6", "is a range"),
        ("time,pm25\n13/01/2024 08:00Z,5\n01/14/2024 08:00Z,6", "not a date"),
        (CANONICAL_CSV.replace("2024-03-14T00:00Z", ""), "row 3: time '' is not a date"),
        (CANONICAL_CSV.replace("2024-03-14T13", "2024-02-30T13"), "row 4"),
        (CANONICAL_CSV.replace(",1.5", ',"1.5'), "row 2: a quotation mark"),
        (CANONICAL_CSV.replace("pm25\n", "pm25\n,[grains]\n"), "not a unit of pm25"),
        (CANONICAL_CSV.replace("pm25", "pm25 (24h mean, ug/m3)"), "no header"),
        (CANONICAL_CSV.replace("pm25", "pm25 (ppb)"), "not a unit of pm25"),
        (
            "time,co\n" + "".join(f"2024-02-01T0{hour}:00Z,0.{hour + 1}\n" for hour in range(8)),
            "units.co=mg",
        ),
        ("time,temp\n" + "".join(f"2024-02-01T0{hour}:00Z,5{hour}\n" for hour in range(8)), "=°F"),
        ("Date,Time,Nitrogen dioxide,Status\n1/1/2024,1:00,5,\n1/2/2024,1:00,5,", "dates=mdy"),
    ],
)
def test_misreadable_file_is_rejected(text, problem):
    with pytest.raises(SmogcastError, match=problem):
        read_text_file(text)


def test_non_utf8_file_requires_encoding_option():
    Path("a.csv").write_bytes(
        "site,time,T,pm25 (µg/m³)\nQuébec,2024-02-01T08:00Z,é,1".encode("cp1252")
    )
    with pytest.raises(SmogcastError, match="--format encoding=cp1252"):
        invoke_cli("read", "a.csv")
    (reading,) = parse_json_lines(invoke_cli("read", "a.csv", "--format", "encoding=cp1252"))
    assert (reading["station"], reading["pm25"]) == ("Québec", 1)


def test_utf16_file_requires_encoding_option():
    Path("file.csv").write_bytes(CANONICAL_CSV.encode("utf-16"))
    with pytest.raises(SmogcastError, match=r"byte 0 .*encoding=utf-8.*--format encoding=utf-16"):
        read_text_file(None)
    assert read_pm25(None, "--format", "encoding=utf-16") == EXPECTED_PM25


@pytest.mark.parametrize(
    ("heading", "expected_hour"),
    [
        *((name, "12") for name in ("date_gmt", "dateutc", "datetimeUtc", "UTCTime", "Time (UTC)")),
        ("Time (UTC+2)", "10"),
        *((name, "11") for name in ("Dutch time", "outcome_time", "mgmt_time")),
    ],
)
def test_heading_sets_timezone_only_with_word_or_suffix(heading, expected_hour):
    pm25_by_hour = read_pm25(f"{heading},pm25\n2024-02-01 12:00,5\n", "--timezone", "UTC+1")
    assert pm25_by_hour == {f"2024-02-01T{expected_hour}:00": 5}


DST_END_ROWS = [f"2021-10-31 0{hour}:00,{value}\n" for value, hour in enumerate((0, 1, 2, 2, 3, 4))]


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        (DST_END_ROWS[::-1], [0, 1, 2, 3, 4, 5]),
        (DST_END_ROWS + DST_END_ROWS, [0, 1, 2, 3, 4, 5]),
        (sorted(DST_END_ROWS * 2), [0, 1, 2, 3, 4, 5]),
        ([DST_END_ROWS[index] for index in (4, 3, 0, 2, 5, 1)], [0, 1, None, None, 4, 5]),
    ],
)
def test_repeated_dst_hour_is_resolved_by_row_order(rows, values):
    pm25_by_hour = read_pm25("time,pm25\n" + "".join(rows), "--timezone", "Europe/Berlin")
    hours = pd.date_range("2021-10-30T22:00", periods=6, freq="h").strftime("%Y-%m-%dT%H:%M")
    assert [pm25_by_hour.get(hour) for hour in hours] == values


def test_dst_gap_hour_is_accepted_only_if_empty():
    text = "time,pm25\n2021-03-28 01:00,1\n2021-03-28 02:00,\n2021-03-28 03:00,3\n"
    assert read_pm25(text, "--timezone", "Europe/Berlin") == {
        "2021-03-28T00:00": 1,
        "2021-03-28T01:00": 3,
    }
    with pytest.raises(SmogcastError, match=r"row 3.*--timezone UTC\+1"):
        read_text_file(text.replace(",\n", ",2\n"), "--timezone", "Europe/Berlin")
    assert len(read_text_file(None, "--timezone", "UTC+1")) == 3


def test_quarter_hours_average_to_local_hours_with_either_label():
    times = pd.date_range("2024-01-01 00:00", periods=6, freq="15min")
    text = "time,pm25\n" + "".join(f"{time},{index}\n" for index, time in enumerate(times))
    zone = ("--timezone", "Asia/Kolkata")
    assert read_pm25(text, *zone) == {"2023-12-31T19:30": 2.5}
    assert read_pm25(text, *zone, "--format", "label=start") == {"2023-12-31T19:30": 1.5}


def test_hourly_times_with_jitter_are_rounded():
    assert (
        read_pm25(CANONICAL_CSV.replace("23:00Z", "23:00:40Z").replace("13:00Z", "12:58Z"))
        == EXPECTED_PM25
    )


def test_station_option_selects_or_renames():
    single_station = CANONICAL_CSV.replace("time", "site,time").replace("\n2", "\na,2")
    assert (
        read_pm25(single_station)
        == read_pm25(single_station.replace("\na,", "\na ,", 1))
        == EXPECTED_PM25
    )
    assert read_pm25(single_station + "roof,2024-03-14T13:00Z,7") == {"2024-03-14T13:00": 7}
    with pytest.raises(SmogcastError, match="only of a, b"):
        read_text_file(single_station + "b,2024-03-14T13:00Z,7")


def test_summary_accounts_for_every_value():
    Path("a.csv").write_text(
        "station,time,pm25,pm25_flag,temp_f,colour\n"
        "a,2024-01-01T01:00Z,-2,ok,50,red\na,2024-01-01T02:00Z,-999,,500,\n"
        "a,2024-01-01T03:00Z,0,invalid,41,\nb,2024-01-01T03:00Z,7,odd,,\nb,2024-01-01T03:00Z,800,,,\n"
    )
    assert CliRunner().invoke(app, ["read", "a.csv"]).stderr.splitlines() == [
        "Read as    tidy, with each period's end in time, at its own UTC offset",
        "Stations   2: a, b",
        "Span       3 readings, of hours that end from 2024-01-01T01:00Z to 2024-01-01T03:00Z",
        "Variables  pm25 2, temperature 2",
        "Converted  temperature from °F",
        "Ignored    colour",
        "Dropped    flagged (pm25 1)",
        "Dropped    missing-value marker -999 (pm25 1)",
        "Dropped    out of range (temperature 1)",
        "Dropped    replaced by a later row for the same time (pm25 1)",
        "Note       kept values whose pm25_flag is odd; to drop some, specify --format invalid=odd",
    ]


def test_weather_file_converts_units_and_suggests_no_format_option():
    path, header = Path("w.csv"), "station,issued_at,time,Wind speed (km/h)\n"
    path.write_text(header + "a,2024-02-01T00:00Z,2024-02-01T01:00Z,36\n\n")
    assert read_weather(path, None, simulated=False).runs["a"][0].values[0, 4] == 10
    path.write_text(header + "a,01/02/2024 00:00Z,01/02/2024 01:00Z,36\n")
    with pytest.raises(SmogcastError, match="month first; save it"):
        read_weather(path, None, simulated=False)


CELLS = [
    "",
    "1",
    "1,5",
    "-999",
    "1e99",
    "NNW",
    "ppb",
    '"',
    "time",
    "24:00",
    "01/02/03",
    "99999",
    "é",
]
CELLS += ["2021-10-31 02:00", "2021-10-31 02:15", "2021-03-28 02:00", "2021-10-31T02:00Z", "no2"]
NAMES = [
    "time",
    "date",
    "start",
    "end",
    "pm25",
    "wd",
    "rh",
    "unit",
    "flag",
    "site",
    "parameter",
    "value",
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.lists(st.sampled_from(NAMES), max_size=3),
    st.lists(st.lists(st.sampled_from(CELLS), max_size=5), max_size=4),
)
def test_arbitrary_table_gives_hourly_readings_or_smogcast_error(names, rows):
    rows = [["time", "no2", *names], ["2021-10-31 01:00", "4"], *rows]
    Path("a.csv").write_text("\n".join(map(";".join, rows)))
    try:
        table = read_readings([Path("a.csv")], None, "Europe/Berlin", "a")
    except SmogcastError:
        return
    assert table["time"].is_unique
    assert not (table["time"].dt.minute % 15).any()
