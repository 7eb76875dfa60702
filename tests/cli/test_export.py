"""`smogcast export`."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from helpers.alerts import create_raised_alert
from helpers.archives import archive_and_score_forecasts, create_readings_archive
from helpers.commands import invoke_cli
from helpers.synthetic_data import create_forecast_payload, format_hour, generate_readings
from smogcast.archive.compaction import merge_rows
from smogcast.archive.published_messages import build_alert_rows
from smogcast.domain.errors import ConfigurationError, CorruptStateError
from smogcast.producers.reader.loader import read_readings

TABLE = generate_readings(["a", "b"], 100, missing_fraction=0.1)


def export_csv(*arguments):
    return pd.read_csv(io.StringIO(invoke_cli("export", *arguments)))


@pytest.mark.parametrize("name", ["readings.csv", "readings.parquet"])
def test_exported_readings_are_read_back_unchanged(name):
    isolated = generate_readings(["a"], 1).assign(time=pd.Timestamp(format_hour(500)))
    archive = create_readings_archive(isolated)
    assert archive.readings_table.list_sparse_parts()
    create_readings_archive(TABLE)
    assert "201 rows" in invoke_cli("export", "readings", "--out", name)
    expected = pd.concat([TABLE, isolated], ignore_index=True)
    pd.testing.assert_frame_equal(read_readings([Path(name)]), expected, check_dtype=False)
    assert export_csv("readings")["time"].is_monotonic_increasing


def test_export_selects_inclusive_period_and_stations():
    create_readings_archive(TABLE)
    rows = export_csv(
        "readings", "--station", "b", "--from", format_hour(23), "--to", format_hour(48)
    )
    assert rows["time"].tolist() == [format_hour(hour) for hour in range(23, 49)]
    assert set(rows["station"]) == {"b"}


def test_export_period_without_offset_is_local(monkeypatch):
    create_readings_archive(TABLE)
    Path("stations.csv").write_text("station,timezone\na,Asia/Tokyo\nb,UTC\n")
    monkeypatch.setenv("SMOGCAST_STATIONS", "stations.csv")
    rows = export_csv("readings", "--station", "a", "--from", "2020-03-02")
    assert rows["time"][0] == format_hour(15)
    with pytest.raises(ConfigurationError, match="ambiguous"):
        export_csv("readings", "--from", "2020-03-02")


@pytest.mark.parametrize("timezone", ["Asia/Tokyo", "America/Lima"])
def test_bulletin_export_selects_inclusive_local_dates(monkeypatch, timezone):
    Path("stations.csv").write_text(f"station,timezone,area\na,{timezone},town\n")
    monkeypatch.setenv("SMOGCAST_STATIONS", "stations.csv")
    table = create_readings_archive(TABLE).bulletins_table
    dates = pd.date_range("2020-03-01", periods=4, tz="UTC")
    rows = [{"area": "town", "date": date, "revision": 1} for date in dates]
    merge_rows(table, pa.Table.from_pylist(rows, table.spec.schema))
    exported = export_csv("bulletins", "--from", "2020-03-02", "--to", "2020-03-03")
    assert exported["date"].str[:10].tolist() == ["2020-03-02", "2020-03-03"]


def test_alert_export_period_is_local_to_the_selected_area(monkeypatch):
    Path("stations.csv").write_text("station,timezone,area\na,Asia/Tokyo,town\n")
    monkeypatch.setenv("SMOGCAST_STATIONS", "stations.csv")
    alert = create_raised_alert("town")
    rows = build_alert_rows([alert.model_dump_json().encode()])
    merge_rows(create_readings_archive(TABLE).alerts_table, rows)
    origin = pd.Timestamp(rows["origin"][0].as_py()).tz_convert("Asia/Tokyo")
    exported = export_csv("alerts", "--station", "town", "--from", f"{origin:%Y-%m-%dT%H:%M}")
    assert exported["id"].tolist() == [alert.id]


def test_verification_pairs_each_lead_with_its_pollutant_and_hour():
    archive = create_readings_archive(TABLE)
    payloads = [
        create_forecast_payload("a", 22, np.arange(48.0) + 20),
        create_forecast_payload("b", 22, np.arange(72.0) + 20, pollutant="o3"),
        create_forecast_payload("a", 90, 40),
        create_forecast_payload("a", 22.5, 40),
    ]
    archive_and_score_forecasts(archive, payloads)
    rows = export_csv("verification")
    assert len(rows) == 3 * 48 + 72
    values = TABLE.assign(time=TABLE["time"].dt.strftime("%Y-%m-%dT%H:%M:%SZ"))
    values = values.set_index(["station", "time"]).stack()
    for column, time_column in (("observed", "time"), ("persistence", "origin")):
        keys = pd.MultiIndex.from_frame(rows[["station", time_column, "pollutant"]])
        np.testing.assert_allclose(rows[column], values.reindex(keys), rtol=1e-6)
    assert 100 < rows["observed"].count() < len(rows)

    selected = export_csv("forecasts", "--pollutant", "O3", "--lead", 1, "--lead", 72)
    assert selected[["station", "lead", "time", "q50", "q90"]].to_numpy().tolist() == [
        ["b", 1, format_hour(23), 20, 30],
        ["b", 72, format_hour(94), 91, 101],
    ]


def test_daily_export_has_each_statistic_that_a_forecast_has():
    extended = json.loads(create_forecast_payload("b", 1, 40, pollutant="o3"))
    extended["daily"]["max_8h"] = json.loads(create_forecast_payload("b", 1, 70))["daily"][
        "quantiles"
    ]
    payloads = [create_forecast_payload("a", 1, 30), json.dumps(extended).encode()]
    archive_and_score_forecasts(create_readings_archive(TABLE), payloads)
    assert export_csv("daily")[["station", "date", "statistic", "q50"]].to_numpy().tolist() == [
        ["a", "2020-03-01", "mean", 30],
        ["a", "2020-03-02", "mean", 30],
        ["b", "2020-03-01", "mean", 40],
        ["b", "2020-03-01", "max_8h", 70],
        ["b", "2020-03-02", "mean", 40],
        ["b", "2020-03-02", "max_8h", 70],
    ]


def test_csv_escapes_formulas_and_keeps_the_published_alert():
    message = create_raised_alert("=1+1").model_dump_json()
    merge_rows(create_readings_archive(TABLE).alerts_table, build_alert_rows([message.encode()]))
    (row,) = export_csv("alerts").to_dict("records")
    assert (row["station"], row["status"], row["pollutant"]) == ("'=1+1", "raised", "pm25")
    assert row["event"] == message
    invoke_cli("export", "alerts", "--out", "alerts.parquet")
    assert pd.read_parquet("alerts.parquet")["station"].tolist() == ["=1+1"]


@pytest.mark.parametrize(
    "table", ["readings", "forecasts", "daily", "verification", "alerts", "bulletins"]
)
def test_empty_export_has_its_columns(table):
    create_readings_archive(TABLE)
    invoke_cli("export", table, "--station", "unknown", "--out", "empty.parquet")
    rows = export_csv(table, "--station", "unknown")
    assert rows.empty
    assert len(rows.columns) > 10
    assert list(pd.read_parquet("empty.parquet").columns) == list(rows.columns)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no archive"),
        (["--out", "a.xlsx"], "must end in"),
        (["--from", format_hour(2), "--to", format_hour(1)], "is after"),
        (["--lead", 1], "--lead applies"),
        (["--pollutant", "o3"], "--pollutant applies"),
    ],
)
def test_export_refuses_invalid_request(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        invoke_cli("export", "readings", *arguments)


def test_failed_export_keeps_the_previous_file():
    archive = create_readings_archive(TABLE)
    max(archive.readings_table.directory.iterdir()).write_text("corrupt")
    Path("readings.csv").write_text("previous")
    with pytest.raises(CorruptStateError):
        invoke_cli("export", "readings", "--out", "readings.csv")
    assert Path("readings.csv").read_text() == "previous"
