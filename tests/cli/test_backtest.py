import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers.commands import invoke_cli, parse_json_lines
from helpers.forecasting import RELEASED_STARTER_DIRECTORY
from helpers.synthetic_data import format_hour, generate_readings
from smogcast.domain.errors import SmogcastError
from smogcast.model_store.model_directory import get_starter_directory, read_manifest

MARKUP_STATION_ID = "<script>document.title='ran'</script>"


def run_backtest(table, *options, output_path="out.parquet"):
    table.to_parquet("t.parquet")
    return invoke_cli(
        "backtest", "t.parquet", "--from", format_hour(800), "--out", output_path, *options
    )


def test_backtest_across_gaps_matches_forecast_command():
    table = generate_readings(hour_count=900)
    table = table[
        (table["station"] == "a") | ~table["time"].between(format_hour(750), format_hour(850))
    ]
    output = run_backtest(table, "--every", 40)
    rows = pd.read_parquet("out.parquet")
    assert rows.groupby(["station", "origin"]).size().tolist() == [48] * 6
    assert "simulated" not in output
    forecast = parse_json_lines(
        invoke_cli("forecast", "t.parquet", "--until", format_hour(840), "--station", "a")
    )[0]
    origin_rows = rows[(rows["station"] == "a") & (rows["origin"] == format_hour(840))]
    assert origin_rows["time"].iloc[0] == pd.Timestamp(format_hour(841))
    np.testing.assert_allclose(origin_rows["q90"], forecast["quantiles"]["q90"], atol=0.0101)


def test_backtest_of_in_sample_origins_requires_allow_seen():
    table = generate_readings(hour_count=1000)
    table.to_parquet("t.parquet")
    options = "--start-from", "starter", "--steps", 2, "--out", "model"
    invoke_cli("train", "t.parquet", "--until", format_hour(850), *options)
    manifest, parent = read_manifest(Path("model")), read_manifest(get_starter_directory())
    assert manifest.parent == parent.name
    assert manifest.trained_on[1:] == parent.trained_on

    with pytest.raises(SmogcastError, match=f"{format_hour(800)} to {format_hour(846)}"):
        run_backtest(table, "--model", "model")
    assert "optimistic" in run_backtest(table, "--model", "model", "--allow-seen")
    assert "optimistic" in Path("out.html").read_text()
    assert "optimistic" not in run_backtest(table, "--model", "model", "--from", format_hour(850))
    assert "trained on the hours of 20 " in invoke_cli(
        "demo", "--data", "t.parquet", "--model", "model", "--hours", 160, "--exit"
    )


def test_backtest_csv_escapes_formula_in_station_id():
    run_backtest(generate_readings(["=1+1"], hour_count=810), output_path="out.csv")
    assert set(pd.read_csv("out.csv")["station"]) == {"'=1+1"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_backtest_report_in_browser_escapes_markup_and_matches_printed_scores():
    output = run_backtest(
        generate_readings([MARKUP_STATION_ID, "b"], hour_count=1100), "--simulated-weather"
    )
    assert pd.read_parquet("out.parquet")["weather_simulated"].all()
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        "--user-data-dir=profile",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *flags, "--dump-dom", Path("out.html").resolve().as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>smogcast: Backtest" in page
    assert "&lt;script&gt;" in page
    assert not re.search(r'<script|src="(?!data:)|href=|>nan<', page)
    assert "simulated weather forecasts" in page
    assert page.count("<img") >= 3
    report_mae = float(re.search(r"<th>smogcast</th>\s*<td[^>]*>([\d.]+)", page)[1])
    assert report_mae == float(re.search(r"smogcast +\d+ +([\d.]+)", output)[1])


@pytest.mark.parametrize(
    ("options", "parent_directory"),
    [
        (["--pollutant", "o3"], get_starter_directory("o3")),
        (["--start-from", "starter", "--pollutant", "no2"], get_starter_directory("no2")),
        (["--start-from", RELEASED_STARTER_DIRECTORY], RELEASED_STARTER_DIRECTORY),
    ],
)
def test_fine_tuning_uses_network_and_pollutant_of_parent(monkeypatch, options, parent_directory):
    def train_network(network, dataset, options, on_progress):
        return replace(options.initial_predictor, network=network)

    monkeypatch.setattr("smogcast.forecasting.training.train_network", train_network)
    generate_readings(hour_count=1000).to_parquet("t.parquet")
    invoke_cli("train", "t.parquet", "--out", "model", *options)
    model, parent = read_manifest(Path("model")), read_manifest(parent_directory)
    assert (model.parent, model.network, model.task) == (parent.name, parent.network, parent.task)
