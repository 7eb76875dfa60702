from pathlib import Path

import pandas as pd
import pytest

from helpers.commands import invoke_cli, parse_json_lines
from helpers.synthetic_data import assert_forecasts_equal, format_hour, generate_readings
from smogcast.model_store.model_directory import get_starter_directory, read_manifest
from smogcast.notebook import SmogcastError, forecast


def test_forecast_matches_command_without_modifying_input():
    table = generate_readings(["a", "顺义"], hour_count=60, missing_fraction=0.05)
    weather = pd.DataFrame(
        {"station": "a", "issued_at": format_hour(50), "wind_speed": 6.0}, range(70)
    )
    weather["time"] = [format_hour(51 + lead) for lead in range(70)]
    table.to_parquet("t.parquet")
    weather.to_csv("w.csv", index=False)
    before, result = table.copy(), forecast(table, weather=weather)
    assert table.equals(before)
    for expected in parse_json_lines(invoke_cli("forecast", "t.parquet", "--weather", "w.csv")):
        assert_forecasts_equal(expected, result.attrs["forecasts"][expected["station"]])
        station_rows = result[result["station"] == expected["station"]]
        assert station_rows["q90"].tolist() == expected["quantiles"]["q90"]
        assert station_rows["time"].tolist() == list(
            pd.date_range(expected["origin"], None, 49, "h")[1:]
        )
    assert result.attrs["forecasts"]["a"]["inputs"]["weather_forecast"]


def test_forecast_with_naive_index_and_text_values_matches_tidy_table():
    table = generate_readings(["a"], hour_count=40)[["station", "time", "pm25"]]
    local_times = table["time"].dt.tz_convert("Europe/Berlin").dt.tz_localize(None).to_numpy()
    untidy = pd.DataFrame({"PM2.5": ["n/a", *table["pm25"][1:]]}, local_times)
    with pytest.raises(SmogcastError, match="no UTC offset; specify --timezone"):
        forecast(untidy, station="a")
    result = forecast(untidy, station="a", timezone="Europe/Berlin")
    assert result.equals(forecast(table[1:]))
    assert result.attrs["forecasts"]["a"]["daily"]["timezone"] == "Europe/Berlin"


def test_forecast_with_stations_table_uses_time_zones_and_neighbours():
    sites = pd.DataFrame({"station": ["a", "b"], "latitude": [40, 41], "longitude": 116})
    result = forecast(generate_readings(), stations=sites.assign(timezone="Asia/Shanghai"))
    event = result.attrs["forecasts"]["a"]
    assert (event["inputs"]["neighbours"], event["daily"]["timezone"]) == (1, "Asia/Shanghai")


def test_pollutant_selects_its_starter_in_forecast_and_backtest():
    table = generate_readings(["a"], hour_count=60)
    table.to_parquet("t.parquet")
    (expected,) = parse_json_lines(invoke_cli("forecast", "t.parquet", "--pollutant", "o3"))
    name = read_manifest(get_starter_directory("o3")).name
    assert (expected["pollutant"], expected["model"]) == ("o3", name)
    assert_forecasts_equal(expected, forecast(table, pollutant="o3").attrs["forecasts"]["a"])
    options = "--pollutant", "o3", "--from", format_hour(30), "--out", "out.csv"
    invoke_cli("backtest", "t.parquet", *options)
    assert name in Path("out.html").read_text()


def test_forecast_with_unknown_or_conflicting_pollutant_raises():
    with pytest.raises(SmogcastError, match="expected one of pm25"):
        forecast(generate_readings(), pollutant="ozone")
    with pytest.raises(SmogcastError, match="pollutant=pm25, expected pollutant=o3"):
        forecast(generate_readings(), model=get_starter_directory(), pollutant="o3")
