"""Each network's layout, on synthetic rows. Expected UTC hour ends were derived from the rows."""

import csv
import io
import shlex
from pathlib import Path
from typing import NamedTuple

import openpyxl
import pandas as pd
import pytest

from helpers.commands import invoke_cli, parse_json_lines
from smogcast.domain.errors import SmogcastError
from smogcast.producers.reader.aggregation import aggregate_readings
from smogcast.producers.reader.import_report import ImportReport
from smogcast.producers.reader.loader import iterate_samples, read_readings


class Case(NamedTuple):
    text: str
    options: str
    expected: dict
    """Values by `STATION DAYTHOUR:MINUTE` in May 2023. A number is PM2.5."""
    encoding: str = "utf-8"


def join_hours(template, hours=range(1, 25), delimiter=","):
    return delimiter.join(template.format(hour) for hour in hours)


CASES = {
    "airgradient": Case(
        "Location ID,Local Date/Time,UTC Date/Time,PM2.5 (μg/m³) raw,PM2.5 (μg/m³) corrected,"
        "Temperature (°C) raw,Temperature (°C) corrected\n"
        "77,2023-05-20 13:00:00,2023-05-20T06:00:00.000Z,41,26.5,33,30\n",
        "",
        {"77 20T06:00": {"pm25": 26.5, "temperature": 30}},
    ),
    "airkorea": Case(
        "지역,측정소코드,측정일시,SO2,NO2,PM25\n서울,123456,2023052024,0.004,0.02,17\n",
        "",
        {"123456 20T15:00": {"pm25": 17, "so2": 10.48, "no2": 37.63}},
        "cp949",
    ),
    "airvision": Case(
        ",Site:,RIDGE,,\n,,,Interval:,001h\n,,OZONE,,PM25_T640\nTime,,PPB,,UG/M3\n"
        "2023-05-20 07:00,,10,,6.5\nMaximum,,10,,6.5\n"
        ",Site:,CREEK,,\n,,,Interval:,001h\n,,PM25LC,,\nTime,,UG/M3,,\n2023-05-20 07:00,,8,,\n",
        "--timezone UTC-6",
        {"RIDGE 20T14:00": {"pm25": 6.5, "o3": 19.63}, "CREEK 20T14:00": 8},
    ),
    "clarity": Case(
        "datasourceId,startOfPeriod,endOfPeriod,pm2_5ConcMass1HourMean.raw,"
        "pm2_5ConcMass1HourMean.value\nD1,2023-05-20T05:00:00Z,2023-05-20T06:00:00Z,30,14\n",
        "",
        {"D1 20T06:00": 14},
    ),
    "cpcb": Case(
        "Station,Harbour,,\nFrom Date,To Date,BP,PM2.5\n20-05-2023 10:00,20-05-2023 11:00,1002,55\n"
        "20-05-2023 11:00,20-05-2023 12:00,,985\n",
        "",
        {"Harbour 20T05:30": {"pm25": 55, "pressure": 1002}},
    ),
    "five-cities": Case(
        "No,year,month,day,hour,season,PM_East Gate,PM_Park,HUMI,PRES,cbwd,Iws\n"
        "1,2023,5,20,9,1,35,48,NA,1004,cv,3\n",
        "",
        {
            "East Gate 20T01:00": {"pm25": 35, "pressure": 1004},
            "Park 20T01:00": {"pm25": 48, "pressure": 1004},
        },
    ),
    "gios": Case(
        "Nr,1,2\nKod stacji,AaOne,AaTwo\nWskaźnik,PM2.5,CO\nCzas uśredniania,1g,1g\n"
        "Jednostka,ug/m3,mg/m3\nKod stanowiska,AaOne-PM2.5-1g,AaTwo-CO-1g\n"
        "2023-05-20 03:00:00,7.25,0.4\n",
        "",
        {"AaOne 20T02:00": 7.25, "AaTwo 20T02:00": {"co": 400}},
    ),
    "grafana": Case(
        "Time,PM2.5,Temperature\n2023-05-20 06:00:00,8.5 µg/m³,50 °F\n"
        "2023-05-20 07:00:00,1.2 mg/m³,11 °C\n",
        "--station s --timezone UTC",
        {
            "s 20T06:00": {"pm25": 8.5, "temperature": 10},
            "s 20T07:00": {"pm25": 1200, "temperature": 11},
        },
    ),
    "home-assistant": Case(
        "entity_id,state,last_changed\nsensor.yard_pm25,4,2023-05-20T05:00:00.2Z\n"
        "sensor.yard_pm25,8,2023-05-20T05:45:00Z\nsensor.yard_pm25,unavailable,2023-05-20T07:10:00Z\n"
        "sensor.yard_battery,90,2023-05-20T05:00:00Z\n",
        "",
        {"sensor.yard_pm25 20T06:00": 5, "sensor.yard_pm25 20T07:00": 8},
    ),
    "hong-kong": Case(
        "Remarks:\nDATE,HOUR,STATION,CO,FSP,RSP,SO2\n20/5/2023,24,PIER,55,13,27,N.A.\n",
        "",
        {"PIER 20T16:00": {"pm25": 13, "pm10": 27, "co": 550}},
    ),
    "influx": Case(
        "#datatype,string,dateTime:RFC3339,dateTime:RFC3339,double,string,string\n"
        ",result,_start,_time,_value,_field,location\n"
        ",,2023-05-01T00:00:00Z,2023-05-20T06:00:00Z,9,pm25,shed\n",
        "",
        {"shed 20T06:00": 9},
    ),
    "london-air": Case(
        "Site,Species,ReadingDateTime,Value,Units\nQQ1,PM2.5,20/05/2023 05:00,7,ug m-3\n",
        "",
        {"QQ1 20T06:00": 7},
    ),
    "madrid": Case(
        f"ESTACION,MAGNITUD,ANO,MES,DIA,{join_hours('H{0:02},V{0:02}')}\n"
        f"8,9,2023,05,20,00015,V,{join_hours('00000,N', range(22))},00019,V\n",
        "",
        {"8 19T23:00": 15, "8 20T22:00": 19},
    ),
    "nsw": Case(
        "Date,Time,OAK HILL PM2.5 1h average [µg/m³],OAK HILL NO2 1h average [pphm],"
        "BAY PM2.5 1h average [µg/m³],BAY OZONE 4h rolling average [pphm]\n"
        "20/05/2023,24:00,5,1,6,2\n",
        "",
        {"OAK HILL 20T14:00": {"pm25": 5, "no2": 18.82}, "BAY 20T14:00": 6},
    ),
    "ontario": Case(
        "".join(
            f"Station,Name ({station})\nLatitude,43.5\n\n"
            f"Station ID,Pollutant,Date,{join_hours('H{:02}')}\n"
            f"{station},Fine Particulate Matter,2023-05-20,{value},{'9999,' * 22}-999,\n"
            for station, value in ((111, 3), (222, 4))
        ),
        "",
        {"111 20T06:00": 3, "222 20T06:00": 4},
    ),
    "openair": Case(
        "site,code,date,co,pm2.5\nQuay,Q1,2023-05-20 05:00:00,0.3,12\n",
        "--timezone UTC",
        {"Quay 20T06:00": {"pm25": 12, "co": 300}},
    ),
    "openaq-india": Case(
        "location_id,sensors_id,datetime,parameter,units,value\n"
        "1,1,2023-05-20T11:00:00+05:30,co,ppb,0.8\n1,2,2023-05-20T11:00:00+05:30,no2,ppb,30\n"
        "1,3,2023-05-20T11:00:00+05:30,pm25,µg/m³,985\n"
        "2,4,2023-05-20T11:00:00+05:30,co,ppb,800\n3,5,2023-05-20T11:00:00+02:00,no2,ppb,10\n",
        "",
        {
            "1 20T05:30": {"co": 800, "no2": 30},
            "2 20T05:30": {"co": 916.5},
            "3 20T09:00": {"no2": 18.82},
        },
    ),
    "openaq-daily-mean": Case(
        "period.datetimeTo.utc,parameter.name,value,coverage.percentCoverage,coverage.observedCount\n"
        "2023-05-20T05:00Z,pm25,20,2400,1\n2023-05-20T06:00Z,pm25,21,400,4\n",
        "--station s",
        {"s 20T06:00": 21},
    ),
    "purpleair-api": Case(
        "time_stamp,sensor_index,temperature,pm2.5_atm,pm2.5_atm_a,pm2.5_atm_b\n"
        "1684562400,42,41,7,6,8\n1684566000,42,,45,0,90\n",
        "",
        {"42 20T06:00": {"pm25": 7, "temperature": 5}},
    ),
    "purpleair-cf1": Case(
        "time_stamp,pm2.5_cf_1\n1684562400,16\n", "--station s", {"s 20T06:00": 16}
    ),
    "purpleair-sd": Case(
        "UTCDateTime,mac_address,current_temp_f,pm2_5_cf_1,pm2_5_atm,pm2_5_atm_b\n"
        + "".join(f"2023/05/20T05:{minute:02}:09z,a:b,59,50,20,22\n" for minute in range(1, 60, 2)),
        "",
        {"a:b 20T06:00": {"pm25": 21, "temperature": 15}},
    ),
    "rama": Case(
        "FECHA,HORA,ONE,TWO\n2023-05-20,24,-99,18\n",
        "--format rama,measures=pm25",
        {"TWO 21T06:00": 18},
    ),
    "sinca": Case(
        "FECHA (YYMMDD),HORA (HHMM),Registros validados,Registros preliminares,"
        "Registros no validados,\n230520,0000,8.5,,,\n230520,0100,,9,,\n230520,1000,,,10,\n",
        "--station s --format measures=pm25",
        {"s 20T04:00": 8.5, "s 20T05:00": 9, "s 20T14:00": 10},
    ),
    "soramame": Case(
        "測定局コード,日付,時,Ox(ppm),SPM(mg/m3),PM2.5(μg/m3),WD(16Dir)\n"
        "13000001,2023/05/20,24,0.01,0.02,9,東南東\n",
        "",
        {"13000001 20T15:00": {"pm25": 9, "o3": 19.63, "wind_direction": 112.5}},
        "cp932",
    ),
    "stateair": Case(
        "Site,Parameter,Date (LST),Year,Month,Day,Hour,Value,QC Name\n"
        + "".join(f"Town,PM2.5,,2023,5,20,{h},{v},Valid\n" for h, v in ((1, 5), (3, 6), (3, 7))),
        "",
        {"Town 19T18:00": 5, "Town 19T19:00": 6, "Town 19T20:00": 7},
    ),
    "taiwan": Case(
        f"測站,日期,測項,{join_hours('{:02}', range(24))}\n"
        f"港口,2023/05/20 00:00:00,PM2.5,14,99#,98*,97x,A,NR{',' * 18}21\n"
        f"港口,2023/05/20 00:00:00,RAINFALL,NR{',' * 23}\n",
        "",
        {"港口 19T17:00": {"pm25": 14, "rain": 0}, "港口 20T16:00": 21},
        "cp950",
    ),
    "uba": Case(
        "Stationscode,Schadstoff,Datenumfang,Datum,Uhrzeit,Messwert,Einheit\n"
        "DE1,\"Feinstaub (PM₂,₅)\",Ein-Stunden-Mittelwert,20.05.2023,'24:00',6,µg/m³\n"
        "DE1,Ozon (O₃),Ein-Stunden-Mittelwert,20.05.2023,'24:00',70,µg/m³\n"
        "DE1,Ozon (O₃),Acht-Stunden-Mittelwert,20.05.2023,'23:00',80,µg/m³\n",
        "",
        {"DE1 20T23:00": {"pm25": 6, "o3": 70}},
    ),
    "stations-above-variables": Case(
        "Date & Time,Mill,,Dock\n,PM2.5,NO2,PM2.5\n,ug/m3,ppb,ug/m3\n2023-05-20 06:00Z,3,10,4\n",
        "",
        {"Mill 20T06:00": {"pm25": 3, "no2": 18.82}, "Dock 20T06:00": 4},
    ),
    "stations-above-header": Case(
        ",Mill,Dock\nTime,PM2.5,PM2.5\n2023-05-20 06:00Z,3,4\n",
        "",
        {"Mill 20T06:00": 3, "Dock 20T06:00": 4},
    ),
    "stations-beside-weather": Case(
        "No,time,Mill,Dock,TEMP\n1,2023-05-20 06:00Z,3,4,20\n",
        "--format columns=stations,measures=pm25",
        {"Mill 20T06:00": 3, "Dock 20T06:00": 4},
    ),
    "stations-in-headings": Case(
        "time,Mill PM2.5 (ug/m3),PM10_Dock,rank\n2023-05-20 06:00Z,3,4,1\n",
        "--format columns=stations",
        {"Mill 20T06:00": 3, "Dock 20T06:00": {"pm10": 4}},
    ),
    "variables-left-of-time": Case(
        "PM2.5,,PM10\nug/m3,Time,ug/m3\n3,2023-05-20 06:00Z,4\n",
        "--station s",
        {"s 20T06:00": {"pm25": 3, "pm10": 4}},
    ),
    "decimal-comma-below-one": Case(
        'time,PM2.5 (mg/m3),NO2\n,-,ppb\n2023052006.0,"0,012",10\n',
        "--station s --timezone UTC",
        {"s 20T06:00": {"pm25": 12, "no2": 18.82}},
    ),
    "hours-with-flags": Case(
        f"site,date,{join_hours('{}:00,flag')}\nMill,2023-05-20,5,ok,{'6,invalid,' * 22}7,\n",
        "--timezone UTC --format measures=pm25",
        {"Mill 20T01:00": 5, "Mill 21T00:00": 7},
    ),
}


def assert_file_matches(path, case):
    events = parse_json_lines(invoke_cli("read", path, *shlex.split(case.options)))
    actual = {f"{event.pop('station')} {event.pop('time')[8:16]}": event for event in events}
    expected = {
        key: pytest.approx(values if isinstance(values, dict) else {"pm25": values}, rel=1e-3)
        for key, values in case.expected.items()
    }
    assert actual == expected


@pytest.mark.parametrize("name", CASES)
def test_layout_gives_expected_readings(name):
    Path("a.csv").write_text(CASES[name].text, CASES[name].encoding)
    assert_file_matches("a.csv", CASES[name])


def convert_cell(cell):
    """Convert a cell as a spreadsheet program does on import, which drops leading zeros."""
    try:
        return float(cell)
    except ValueError:
        return cell or None


@pytest.mark.parametrize("name", CASES)
def test_resaved_layout_gives_same_readings(name):
    rows = list(csv.reader(io.StringIO(CASES[name].text)))
    with Path("a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";", quoting=csv.QUOTE_ALL)
        writer.writerows([["Export"], [], *rows, [], ["End of report"]])
    assert_file_matches("a.csv", CASES[name])

    book = openpyxl.Workbook()
    for row in [[], *rows]:
        book.active.append([None, *map(convert_cell, row)])
    book.save("a.xlsx")
    assert_file_matches("a.xlsx", CASES[name])


def test_workbook_error_names_sheet_row():
    book = openpyxl.Workbook()
    for row in [[], [], [None, "time", "pm25"], [], [None, "2023-05-20 06:00Z", "high"]]:
        book.active.append(row)
    book.save("a.xlsx")
    with pytest.raises(SmogcastError, match="row 5: pm25 'high'"):
        invoke_cli("read", "a.xlsx", "--station", "s")


def test_flag_inside_cell_retracts_value():
    Path("a.csv").write_text(CASES["taiwan"].text)
    report = ImportReport()
    (samples,) = iterate_samples([Path("a.csv")], None, None, None, report)
    _, retractions = aggregate_readings(samples, report)
    assert retractions["time"].dt.hour.tolist() == [18, 19, 20, 21]
    assert set(retractions["retract"]) == {("pm25",)}


def test_hour_columns_with_incomplete_flags_are_rejected():
    Path("a.csv").write_text(CASES["madrid"].text.replace("V24", "remark"))
    with pytest.raises(SmogcastError, match="no header"):
        invoke_cli("read", "a.csv")


def test_madrid_hour_skipped_by_dst_is_dropped():
    header = CASES["madrid"].text.splitlines()[0]
    Path("a.csv").write_text(f"{header}\n8,9,2023,03,26,{join_hours('{},V')}\n")
    assert read_readings([Path("a.csv")])["pm25"].tolist() == [1, *range(3, 25)]


@pytest.mark.parametrize("label", ["end", "start"])
@pytest.mark.parametrize("is_hourly_first", [True, False])
def test_interval_may_change_within_file(label, is_hourly_first):
    steps = ["60min", "60min", "60min", "10min", "10min"][:: 1 if is_hourly_first else -1]
    rows = []
    for hour, step in enumerate(steps):
        starts = pd.date_range(f"2023-05-20 0{hour}:00Z", f"2023-05-20 0{hour}:59Z", freq=step)
        times = starts + pd.Timedelta(step) if label == "end" else starts
        rows += [f"s,{time},{2 * hour}\n" for time in times]
    Path("a.csv").write_text("site,time,pm25\n" + "".join(rows))
    readings = read_readings([Path("a.csv")], f"label={label}")
    assert readings["time"].dt.hour.tolist() == [1, 2, 3, 4, 5]
    assert readings["pm25"].tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("date;time", "230520;0615|230520;630|230520;645|230520;700", "dates=ymd"),
        ("date;time", "20052023;0615|20052023;0630|20052023;0645|20052023;0700", ""),
        ("time", "|".join(f"{1684562400 + 900 * step}000000000" for step in range(1, 5)), ""),
    ],
)
def test_compact_times_give_same_hour(header, cells, options):
    Path("a.csv").write_text(f"{header};pm25\n" + "".join(f"{c};3\n" for c in cells.split("|")))
    readings = read_readings([Path("a.csv")], options, "UTC", "s")
    assert readings["time"].tolist() == [pd.Timestamp("2023-05-20T07:00Z")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("airkorea", {"123456": "Asia/Seoul"}),
        ("london-air", {}),
        ("openaq-india", {"1": "Asia/Kolkata", "2": "Asia/Kolkata", "3": "Etc/GMT-2"}),
    ],
)
def test_report_has_timezone_of_each_station(name, expected):
    Path("a.csv").write_text(CASES[name].text)
    read_readings([Path("a.csv")], report=(report := ImportReport()))
    assert report.timezones == expected
