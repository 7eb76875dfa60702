import re

import numpy as np
import pandas as pd
import pytest
from peers.__main__ import app
from typer.testing import CliRunner

from helpers import verification
from helpers.commands import invoke_cli

READINGS = verification.generate_local_readings(day_count=45)


def invoke_peers(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_persistence_peer_equals_the_baseline_in_backtest_and_scorer():
    READINGS.to_parquet("t.parquet")
    options = "t.parquet", "--from", "2024-02-01"
    invoke_peers("forecast", "persistence", *options, "--out", "last.csv")
    output = invoke_cli(
        "backtest", *options, "--compare", "last=last.csv", "--alerts", "none", "--out", "s.csv"
    )
    maes = dict(re.findall(r"(\w+) +\d+ +([\d.]+) ", output.partition("\n\n")[0]))
    assert maes["last"] == maes["persistence"]
    scores = invoke_peers("score", "t.parquet", "smogcast=s.csv", "last=last.csv")
    actual = float(re.search(r"hourly +smogcast +\d+ +([\d.]+)", scores)[1])
    assert actual == pytest.approx(float(maes["smogcast"]), abs=0.006)


def test_lightgbm_peer_ignores_readings_after_its_origin(monkeypatch):
    pytest.importorskip("lightgbm")
    monkeypatch.setattr("peers.lightgbm_peer.ROUND_COUNT", 5)

    def forecast_with_changes_after(time):
        factors = np.where(READINGS["time"] > time, 3, 1)
        READINGS.assign(pm25=READINGS["pm25"] * factors).to_parquet("t.parquet")
        options = "--from", "2024-02-05T00:00Z", "--to", "2024-02-05T00:00Z", "--out", "l.parquet"
        invoke_peers("forecast", "lightgbm", "t.parquet", *options)
        return pd.read_parquet("l.parquet")

    expected = forecast_with_changes_after("2025-01-01T00:00Z")
    assert forecast_with_changes_after("2024-02-05T00:00Z").equals(expected)
    assert not forecast_with_changes_after("2024-02-04T23:00Z").equals(expected)
