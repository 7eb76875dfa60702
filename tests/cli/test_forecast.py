import base64
import re
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from helpers.commands import invoke_cli, parse_json_lines
from helpers.forecasting import RELEASED_STARTER_DIRECTORY
from helpers.synthetic_data import format_hour, generate_readings
from smogcast.application.model_selection import select_model
from smogcast.cli.main import app
from smogcast.domain.air_quality_index import INDICES
from smogcast.domain.errors import ConfigurationError, InsufficientDataError, ModelNotFoundError


@pytest.mark.parametrize(
    ("argument", "expected_timezone", "expected_date"),
    [
        ("Asia/Shanghai", "Asia/Shanghai", "2020-03-03"),
        ("UTC+8", "Etc/GMT-8", "2020-03-03"),
        ("UTC-5", "Etc/GMT+5", "2020-03-02"),
        ("UTC+5:30", "Asia/Kolkata", "2020-03-02"),
    ],
)
def test_forecast_with_timezone_uses_local_days(argument, expected_timezone, expected_date):
    generate_readings("a", hour_count=42).to_csv("t.csv", index=False)
    (forecast,) = parse_json_lines(invoke_cli("forecast", "t.csv", "--timezone", argument))
    assert (forecast["daily"]["timezone"], forecast["daily"]["dates"][0]) == (
        expected_timezone,
        expected_date,
    )


def test_forecast_with_out_saves_hours_and_prints_days():
    generate_readings(["=1+1", "b"], hour_count=42).to_csv("t.csv", index=False)
    _, forecast = parse_json_lines(invoke_cli("forecast", "t.csv"))
    *_, tomorrow = invoke_cli("forecast", "t.csv", "--out", "f.csv").splitlines()
    days = forecast["daily"]["quantiles"]
    means = [f"{days[name][1]:.2f}" for name in ("q10", "q50", "q90")]
    category = INDICES["us-epa-2024"].get_band(days["q50"][1]).name
    assert re.split("  +", tomorrow) == ["b", "2020-03-03", "UTC", *means, category, "ok"]
    saved = pd.read_csv("f.csv", index_col="station")
    assert set(saved.index) == {"'=1+1", "b"}
    assert saved.loc["b", "q90"].tolist() == forecast["quantiles"]["q90"]
    assert pd.Timestamp(saved.loc["b", "time"].iloc[0]) == pd.Timestamp(format_hour(42))


def test_forecast_with_faulty_sensor_flags_every_output():
    table = generate_readings("a", hour_count=60)
    table.loc[45:, "pm25"] = 985
    table.to_csv("t.csv", index=False)
    (forecast,) = parse_json_lines(invoke_cli("forecast", "t.csv"))
    assert forecast["inputs"].get("health") == {"state": "faulty", "cause": "stuck"}
    assert max(forecast["daily"]["quantiles"]["q50"]) < 100
    assert invoke_cli("forecast", "t.csv", "--out", "f.csv").split()[-2:] == ["faulty", "stuck"]
    assert set(pd.read_csv("f.csv")["health"]) == {"faulty"}


def test_forecast_without_time_zone_options_uses_the_offset_of_the_file():
    table = generate_readings("a", hour_count=60)
    table.assign(time=table["time"].dt.tz_convert("Asia/Tokyo")).to_csv("t.csv", index=False)
    (forecast,) = parse_json_lines(invoke_cli("forecast", "t.csv", "--until", "2020-03-03"))
    assert (forecast["origin"], forecast["daily"]["timezone"]) == (format_hour(39), "Etc/GMT-9")


def test_local_time_with_stations_in_several_time_zones_requires_an_offset():
    generate_readings(hour_count=60).to_csv("t.csv", index=False)
    Path("s.csv").write_text("station,timezone\na,Asia/Tokyo\nb,Europe/Oslo\n")
    with pytest.raises(ConfigurationError, match=r"Asia/Tokyo, Europe/Oslo. Add a UTC offset"):
        invoke_cli("forecast", "t.csv", "--stations", "s.csv", "--until", "2020-03-03")


@pytest.mark.parametrize("suffix", [".svg", ".html"])
def test_forecast_plot_names_stale_stations_and_escapes_ids(suffix):
    table = generate_readings(["<b>$x^$", "old"], hour_count=150)
    table[(table["station"] != "old") | (table["time"] < format_hour(70))].to_parquet("t.parquet")
    result = CliRunner().invoke(app, ["forecast", "t.parquet", "--out", f"plot{suffix}"])
    assert "'old' by 3 d" in result.stderr
    svg = page = Path(f"plot{suffix}").read_text()
    if suffix == ".html":
        svg = base64.b64decode(re.search(r'base64,([^"]+)', page)[1]).decode()
    texts = [*ElementTree.fromstring(svg).itertext()]
    assert {
        "<b>$x^$",
        "Moderate",
        "observed",
        "Stale: its readings ended 3 d before the others'",
    } <= {*texts}
    assert "<b>" not in page


def test_forecast_of_ozone_rates_the_highest_8_hour_mean():
    generate_readings("a", hour_count=60).to_csv("t.csv", index=False)
    (forecast,) = parse_json_lines(invoke_cli("forecast", "t.csv", "--pollutant", "o3"))
    median = forecast["daily"]["max_8h"]["q50"][1]
    output = invoke_cli("forecast", "t.csv", "--pollutant", "o3", "--out", "plot.png")
    category = INDICES["us-epa-2024"].get_band(median, "o3").name
    assert re.split("  +", output.splitlines()[-1])[-3:-1] == [f"{median:.2f}", category]


@pytest.mark.parametrize("time", ["2124-03-01T00:00Z", "2023-03-01T00:00Z"])
def test_forecast_ignores_and_names_a_misdated_last_row(time):
    table = generate_readings("a", hour_count=60)
    pd.concat([table, table[:1].assign(time=pd.Timestamp(time))]).to_csv("t.csv", index=False)
    result = CliRunner().invoke(app, ["forecast", "t.csv"])
    assert [forecast["origin"] for forecast in parse_json_lines(result.stdout)] == [format_hour(59)]
    assert time[:10] in result.stderr


def test_forecast_after_a_recent_gap_names_the_count_and_a_remedy_that_works():
    table = generate_readings("a", hour_count=200)
    table.drop(range(60, 195)).to_csv("t.csv", index=False)
    with pytest.raises(InsufficientDataError, match=f"'a' has 5 up to {format_hour(199)}.*--until"):
        invoke_cli("forecast", "t.csv")
    assert format_hour(59) in invoke_cli("forecast", "t.csv", "--until", format_hour(190))


@pytest.mark.parametrize(
    "command",
    [
        ["forecast"],
        ["backtest", "--from", "2020-03-01", "--out", "out.csv", "--every", "100"],
        ["train", "--out", "model"],
    ],
)
def test_offline_command_with_many_isolated_readings_uses_little_memory(command):
    times = pd.date_range("1975-01-01", periods=200, freq="61D", tz="UTC")
    isolated = [
        pd.DataFrame({"station": np.arange(20_000).astype(str), "time": times[-1], "pm25": 5.0}),
        *(pd.DataFrame({"station": name, "time": times, "pm25": 5.0}) for name in "abcdefghij"),
    ]
    table = generate_readings("abcdefghij", hour_count=60)[["station", "time", "pm25"]]
    pd.concat([*isolated, table]).to_parquet("t.parquet")
    tracemalloc.start()
    try:
        result = CliRunner().invoke(app, [*command, "t.parquet"])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.exit_code == 0 or "Not enough data to train: 2 days" in str(result.exception)
    assert peak_bytes < 100e6  # A `History` of these readings has 1,500 MB.


def test_model_option_takes_a_version_or_champion():
    generate_readings("a", hour_count=60).to_csv("t.csv", index=False)
    released = invoke_cli("models", "add", RELEASED_STARTER_DIRECTORY).strip()
    ozone = invoke_cli("models", "add", "starter", "--pollutant", "o3").strip()

    def get_model_name(name, *options):
        (forecast,) = parse_json_lines(invoke_cli("forecast", "t.csv", "--model", name, *options))
        return forecast["model"]

    assert get_model_name(ozone) == ozone
    assert get_model_name("champion") == get_model_name("starter") != released
    assert get_model_name("champion", "--pollutant", "o3") == ozone
    with pytest.raises(ConfigurationError, match="pollutant=o3, expected pollutant=no2"):
        get_model_name(ozone, "--pollutant", "no2")
    with pytest.raises(ModelNotFoundError, match=r"no model 'best'.*smogcast models list"):
        get_model_name("best")
    invoke_cli("models", "promote", released)
    assert select_model("champion", None).manifest.name == released
