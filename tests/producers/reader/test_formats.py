"""The built-in formats. Expected values and UTC hour ends were derived from the raw rows."""

import json
import tomllib
from pathlib import Path

import openpyxl
import pytest

from helpers.commands import invoke_cli, parse_json_lines
from smogcast.domain.errors import SmogcastError
from smogcast.producers.reader import formats

SAMPLES_DIRECTORY = Path(__file__).parents[4] / "shared/data/formats"
requires_samples = pytest.mark.skipif(
    not SAMPLES_DIRECTORY.is_dir(), reason=f"no samples in {SAMPLES_DIRECTORY}"
)
BTM, BWSSB = "BTM Layout, Bengaluru - CPCB", "BWSSB Kadabesanahalli, Bengaluru - CPCB"


def read_by_station_hour(*arguments):
    readings = parse_json_lines(invoke_cli("read", *arguments))
    return {(event.pop("station"), event.pop("time")[:16]): event for event in readings}


def assert_readings_match(readings, expected):
    for station, time, values in expected:
        assert readings[station, time] == pytest.approx(values, rel=1e-3)


# (file name and options, reading count, a few complete readings)
PUBLISHED_SAMPLES = [
    ("airnow_embassy.csv --timezone Asia/Kolkata", 399, [
        ("Chennai", "2019-12-31T20:30", {"pm25": 15}),
        ("Chennai", "2020-01-01T18:30", {"pm25": 17}),  # 12:00 AM
    ]),
    ("airnow_hourly_aqobs.dat", 5, [
        ("000070119", "2026-11-26T04:00", {"o3": 31.41, "no2": 6.586, "so2": -1.048}),
        ("060190011", "2026-11-26T04:00", {"pm25": 46, "pm10": 49, "co": 458.2, "so2": 2.096}),
    ]),
    ("china_sites_20170301.csv.gz --station 1001A", 24, [
        ("1001A", "2017-03-01T15:00",
         {"pm25": 11, "pm10": 16, "so2": 4, "no2": 25, "co": 500, "o3": 61}),
    ]),
    ("cpcb.xlsx", 8869, [(BWSSB, "2020-03-31T20:30", {"pm25": 9.53, "so2": 6.99})]),
    ("eea.csv", 399, [("BETR740", "2013-01-30T01:00", {"pm10": 11.25})]),
    ("epa_aqs.csv", 334, [("371830021", "2019-08-15T17:00", {"pm25": 11})]),
    ("open_meteo.csv --station x", 360, [
        ("x", "2025-01-11T23:00", {"temperature": -4.1, "dew_point": -4.1, "rain": 0}),
    ]),
    ("openaq_v3_measurements.json --station x", 2, [
        ("x", "2023-03-01T06:00", {"pm25": 1}),
        ("x", "2023-03-01T07:00", {"pm25": 1.01}),
    ]),
    ("sensor_community.csv", 24, [
        ("3659", "2023-01-01T01:00", {"pm25": 288.11 / 24, "pm10": 491.64 / 24}),
        ("3659", "2023-01-02T00:00", {"pm25": 70.68 / 24, "pm10": 188.32 / 24}),
    ]),
    ("stateair.csv", 396, [
        ("Beijing", "2015-12-31T17:00", {"pm25": 231}),
    ]),
    ("ukair_no2.csv", 189, [("Dundee Mains Loan", "2024-01-02T00:00", {"no2": 2.61267})]),
    ("ukair_pm25_untitled.csv --station x", 399, [
        ("x", "2020-01-03T00:00", {"pm25": 5.778, "pm10": 11.05, "no2": 23.9697,
         "temperature": 5.3, "wind_speed": 4.1, "wind_direction": 326.8}),  # 02/01/2020 24:00
    ]),
]  # fmt: skip


@requires_samples
@pytest.mark.parametrize(
    ("sample", "count", "expected"), PUBLISHED_SAMPLES, ids=lambda value: str(value)[:20]
)
def test_published_sample_gives_expected_readings(sample, count, expected):
    name, *options = sample.split()
    readings = read_by_station_hour(SAMPLES_DIRECTORY / name, *options)
    assert len(readings) == count
    assert_readings_match(readings, expected)


@requires_samples
def test_openaq_quarter_hours_need_three_samples_per_local_hour():
    readings = read_by_station_hour(SAMPLES_DIRECTORY / "openaq_export.csv")
    hour = readings[BTM, "2020-11-02T04:30"]
    assert hour["pm25"] == pytest.approx((25.91 + 25.91 + 30.53) / 3)
    assert hour["co"] == pytest.approx((1850 + 1480 + 1480) / 3)
    assert (BTM, "2020-11-02T05:30") not in readings


@requires_samples
@pytest.mark.parametrize("name", ["openaq_v3_locations.json", "openaq_v3_sensors.json"])
def test_openaq_response_without_measurements_is_rejected(name):
    with pytest.raises(SmogcastError, match="a time column and a variable"):
        invoke_cli("read", SAMPLES_DIRECTORY / name, "--station", "x")


def create_openaq_row(start, end, value, flagged=False, covered=100):
    times = {"datetimeFrom": {"utc": f"2024-05-01T{start}Z"}}
    times["datetimeTo"] = {"utc": f"2024-05-01T{end}Z"}
    return {
        "value": value,
        "flagInfo": {"hasFlags": flagged},
        "parameter": {"name": "no2", "units": "ppm"},
        "period": times,
        "coverage": {"percentCoverage": covered},
    }


# By format: (file content, options, all readings)
SYNTHETIC_FILES = {
    "airnow-embassy": (
        "Site,Parameter,Date (LT),Year,Month,Day,Hour,NowCast Conc.,Raw Conc.,Conc. Unit,QC Name\n"
        "Post,PM2.5 - Principal,2022-06-03 01:00 PM,2022,06,03,13,50.1,44.0,UG/M3,Valid\n"
        "Post,OZONE - Principal,2022-06-03 01:00 PM,2022,06,03,13,-999,10,PPB,Valid\n"
        "Post,PM2.5 - Principal,2022-06-03 02:00 PM,2022,06,03,14,50.1,985.0,UG/M3,Suspect\n",
        "--timezone Asia/Kathmandu",
        [("Post", "2022-06-03T07:15", {"pm25": 44, "o3": 19.63})],
    ),
    "airnow-obs": (
        "AQSID,Status,ValidDate,ValidTime,PM25_AQI,PM25,PM25_Unit,CO,CO_Unit\n"
        "10730023,Active,02/03/2025,23:00,60,14.5,UG/M3,1,PPM\n",
        "",
        [("010730023", "2025-02-04T00:00", {"pm25": 14.5, "co": 1145.6})],
    ),
    "airnow-hourly": (
        "02/03/25|23:00|010730023|North, upper|-6|PM2.5|UG/M3|14.5|Agency\n"
        "02/03/25|23:00|010730023|North, upper|-6|WS|KNOTS|10|Agency\n",
        "--format airnow-hourly",
        [("010730023", "2025-02-04T00:00", {"pm25": 14.5, "wind_speed": 5.144})],
    ),
    "epa-aqs": (
        "State Code,County Code,Site Num,Parameter Code,Date Local,Time Local,Date GMT,Time GMT,"
        "Sample Measurement,Units of Measure,Qualifier\n"
        "6,19,11,88101,2021-08-01,16:00,2021-08-02,00:00,-1.2,Micrograms/cubic meter (LC),IT\n"
        "6,19,11,62101,2021-08-01,16:00,2021-08-02,00:00,95,Degrees Fahrenheit,\n"
        "6,19,11,42601,2021-08-01,16:00,2021-08-02,00:00,3,Parts per billion,\n",
        "--timezone America/Los_Angeles",
        [("060190011", "2021-08-02T01:00", {"pm25": -1.2, "temperature": 35})],
    ),
    "eea": (
        "Samplingpoint,Pollutant,Start,End,Value,Unit,AggType,Validity\n"
        "XX/1,6001,2023-07-01 00:00:00,2023-07-01 01:00:00,7.5,ug.m-3,hour,1\n"
        "XX/1,10,2023-07-01 00:00:00,2023-07-01 01:00:00,0.2,mg.m-3,hour,2\n"
        "XX/1,6001,2023-07-01 01:00:00,2023-07-01 02:00:00,0,ug.m-3,hour,-1\n"
        "XX/1,5,2023-07-01 00:00:00,2023-07-02 00:00:00,20,ug.m-3,day,1\n",
        "",
        [("XX/1", "2023-07-01T00:00", {"pm25": 7.5, "co": 200})],
    ),
    "ukair": (
        "Data supplied by UK-air\nSite Name,,Quay\nDate,Time,Ozone,Status,Carbon monoxide,Status\n"
        "01/07/2023,23:00:00,40,S ugm-3,No data,\n01/07/2023,24:00:00,41,V ugm-3,0.3,P mgm-3\n"
        "End\nSite Name,,Hill\nDate,Time,Ozone,Status\n01/07/2023,24:00:00,55,V ugm-3\n",
        "--timezone Europe/London",
        [("Quay", "2023-07-02T00:00", {"o3": 41, "co": 300}),
         ("Hill", "2023-07-02T00:00", {"o3": 55})],
    ),
    "stateair": (
        "Site,Parameter,Date (LST),Year,Month,Day,Hour,Value,Unit,Duration,QC Name\n"
        "Town,PM2.5,3/1/2015 8:00,2015,3,1,8,77,\ufffdg/m\ufffd,1 Hr,Valid\n"
        "Town,PM2.5,3/1/2015 9:00,2015,3,1,9,-999,\ufffdg/m\ufffd,1 Hr,Missing\n",
        "",
        [("Town", "2015-03-01T01:00", {"pm25": 77})],
    ),
    "openaq": (
        json.dumps({"meta": {}, "results": [
            create_openaq_row("00:00", "01:00", 0.01),
            create_openaq_row("01:00", "02:00", 0.02, flagged=True),
            create_openaq_row("02:00", "03:00", 0.03, covered=50),
        ]}),
        "--station x",
        [("x", "2024-05-01T01:00", {"no2": 18.82})],
    ),
    "open-meteo": (
        "latitude,longitude,utc_offset_seconds,timezone\n52.5,13.4,7200,Europe/Berlin\n\n"
        "time,wind_speed_10m (km/h),pressure_msl (hPa),surface_pressure (hPa)\n"
        "2024-06-01T12:00,18,1013,1008\n\ntime,wind_speed_10m_max (km/h)\n2024-06-01,40\n",
        "--station x",
        [("x", "2024-06-01T10:00", {"wind_speed": 5, "pressure": 1008})],
    ),
    "sensor-community": (
        "sensor_id;sensor_type;location;timestamp;pressure;temperature;humidity\n"
        + "".join(
            f"9;BME280;4;2024-01-01T10:{minute:02}:10;99500;20;50\n" for minute in range(0, 60, 5)
        ),
        "",
        [("9", "2024-01-01T11:00", {"pressure": 995, "temperature": 20, "dew_point": 9.26})],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SYNTHETIC_FILES)
def test_synthetic_file_gives_expected_readings(name):
    text, options, expected = SYNTHETIC_FILES[name]
    path = Path("file.json" if text.startswith("{") else "file.csv")
    path.write_text(text)
    readings = read_by_station_hour(path, *options.split())
    assert len(readings) == len(expected)
    assert_readings_match(readings, expected)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8", "utf-8-sig"])
@pytest.mark.parametrize("title", ["", "A fact sheet,,\r\n\r\n"])
def test_stateair_file_needs_no_encoding_option(title, encoding):
    text, _, expected = SYNTHETIC_FILES["stateair"]
    Path("file.csv").write_text(title + text.replace("\ufffdg/m\ufffd", "µg/m³"), encoding)
    assert_readings_match(read_by_station_hour("file.csv"), expected)


def test_encoding_option_overrides_declared_encoding():
    text = SYNTHETIC_FILES["stateair"][0].replace("\ufffdg/m\ufffd", "µg/m³")
    Path("file.csv").write_text(text, "latin-1")
    with pytest.raises(SmogcastError, match="invalid for encoding=utf-8"):
        invoke_cli("read", "file.csv", "--format", "encoding=utf-8")


def test_cpcb_workbook_merges_variable_blocks():
    book, hour = openpyxl.Workbook(), ["02-03-2022 23:00", "03-03-2022 00:00"]
    book.active.append([None, "Station", "Market"])
    for names, values in [
        (["PM2.5", "CO"], [80, 1.5]),
        (["NH3", "NO"], [7, 7]),
        (["AT", "BP"], [25, 750]),
    ]:
        for row in (["Remarks"], ["From Date", "To Date", *names], [*hour, *values], []):
            book.active.append(row)
    book.save("file.xlsx")
    values = {"pm25": 80, "co": 1500, "temperature": 25, "pressure": 999.9}
    assert_readings_match(
        read_by_station_hour("file.xlsx"), [("Market", "2022-03-02T18:30", values)]
    )


@pytest.mark.parametrize("name", formats.list_builtin_formats())
def test_builtin_format_passes_validation(name):
    keys = tomllib.loads((formats.FORMATS_DIRECTORY / f"{name}.toml").read_text(encoding="utf-8"))
    assert formats.validate_format(keys, name).model_dump(by_alias=True, exclude_unset=True) == keys


def test_format_keys_are_stable():
    expected = """
        name version marks title_mark encoding header columns ignore station station_title time
        label start end duration interval dates usual_dates timezone usual_timezone offset_title
        variables variable value measures units unit unit_pattern decimal missing flag valid invalid
        coverage headings hour_pattern hour_flag_pattern pollutants repairs note multi_hour
        usual_units override_units fallback channels non_numeric no_rain invalid_suffix sample_count
    """
    keys = {field.alias for field in formats.FileFormat.model_fields.values()}
    assert keys == set(expected.split())


def test_default_format_recognizes_variable_without_aliases(monkeypatch):
    monkeypatch.setitem(formats.UNITS, "snow_depth", {"cm": (1, 0)})
    file_format = formats.load_builtin_format.__wrapped__(formats.DEFAULT_FORMAT)
    assert file_format.variable_aliases["snow_depth"] == ["snow_depth"]


def test_documented_declaration_reads_documented_file():
    page = (Path(__file__).parents[3] / "docs/guides/files.md").read_text(encoding="utf-8")
    table, declaration = (page.split(f"```{kind}\n")[1].split("```")[0] for kind in ("csv", "toml"))
    Path("town.csv").write_text(table)
    Path("town.toml").write_text(declaration)
    readings = read_by_station_hour("town.csv", "--format", "town.toml")
    assert readings == {("Markt", "2024-02-01T08:00"): {"pm25": 12.5, "no2": 37.633}}


@pytest.mark.parametrize(
    ("option", "problem"),
    [
        ("nowhere", "Unknown format 'nowhere'.*cpcb"),
        ("absent.toml", "absent.toml: No such file"),
        ("colour=red", "colour: unknown"),
        ("date_order=dmy", "date_order: unknown"),
        ("dates=dym", "dates: .*'dmy'"),
        ("units.co=furlongs", "not a unit of co"),
        ("variables.pm1=x", "'pm1' is not one of"),
        ("encoding=morse", "unknown encoding"),
        ("version=2", "version"),
    ],
)
def test_invalid_format_option_error_names_cause(option, problem):
    with pytest.raises(SmogcastError, match=problem):
        formats.parse_format_option(option)
