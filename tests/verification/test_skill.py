import re
from pathlib import Path

import pandas as pd
import pytest

from helpers.alerts import create_raised_alert
from helpers.archives import archive_and_score_forecasts, create_readings_archive
from helpers.commands import invoke_cli, parse_json_lines
from helpers.synthetic_data import create_forecast_payload, format_hour, generate_readings
from smogcast.archive.compaction import merge_rows
from smogcast.archive.published_messages import build_alert_rows
from smogcast.archive.station_changes import replace_station_ids
from smogcast.domain.errors import InsufficientDataError


@pytest.fixture
def archive():
    """Readings of 50, and of 120 on day 2. Model `x` forecasts 40 for `a`, and `y` 45 for `b`."""
    table = generate_readings(["a", "b"], 24 * 6).assign(pm25=50.0)
    table.loc[table["time"].between(format_hour(49), format_hour(72)), "pm25"] = 120.0
    archive = create_readings_archive(table)
    forecasts = [create_forecast_payload("a", hour, 40, "x") for hour in range(24, 72)]
    forecasts += [create_forecast_payload("b", hour, 45, "y") for hour in range(24, 72)]
    archive_and_score_forecasts(archive, forecasts)
    return archive


def list_hourly_scores(*options):
    rows = parse_json_lines(invoke_cli("skill", "--json", *options))
    return {row["method"]: row for row in rows if row["period"] == "hourly"}


def test_skill_report_agrees_with_the_running_scores(archive):
    (expected,) = parse_json_lines(invoke_cli("skill", "--json", "--model", "y"))
    scores = list_hourly_scores("--model", "y", "--by", "month")
    model_scores = scores["smogcast"]
    assert model_scores["month"] == "2020-03"
    actual = (
        model_scores["cases"],
        model_scores["mae"],
        model_scores["pinball"],
        model_scores["coverage_80"],
        scores["persistence"]["mae"],
    )
    assert actual == pytest.approx(tuple(expected.values())[1:], rel=1e-5)


def test_skill_with_comparison_scores_the_origins_of_its_issue_times(archive):
    times = [format_hour(hour) for hour in range(34, 44)]
    other = {"station": "b", "issued_at": "2020-03-02T09:40Z", "time": times, "value": 57}
    pd.DataFrame(other).to_csv("other.csv", index=False)
    scores = list_hourly_scores("--compare", "other=other.csv", "--out", "report/skill.html")
    assert [(row["cases"], row["mae"]) for row in scores.values()][:2] == [(10, 5), (10, 7)]
    assert "Skill of the published forecasts" in Path("report/skill.html").read_text()


@pytest.mark.parametrize("published_id", ["a", "former-id"])
def test_skill_summary_has_episodes_and_archived_alerts(archive, published_id):
    Path("smogcast.toml").write_text("[rules.smog]\nthreshold = 100\n")
    alert = create_raised_alert(published_id, hour=30).model_dump_json().encode()
    rows = replace_station_ids(build_alert_rows([alert]), {"former-id": "a"})
    merge_rows(archive.alerts_table, rows)
    output = invoke_cli("skill", "--threshold", 100)
    assert re.search(r"\n100 +48  0 \(0 false\)", output)
    assert re.search(r"\nsmog +100.00 +2 +1 +2 +1 +0 +1 +0 +1 +18.00", output)


def test_skill_above_the_forecast_limit_thins_origins_and_says_so(archive, monkeypatch):
    monkeypatch.setattr("smogcast.application.live_verification.MAX_FORECAST_COUNT", 30)
    monkeypatch.setattr("smogcast.application.live_verification.STATION_BATCH_SIZE", 1)
    output = invoke_cli("skill", "--threshold", 100)
    assert "One origin in 5 is scored, of 96 forecasts." in output
    assert int(re.search(r"smogcast +(\d+)", output)[1]) in (18 * 48, 20 * 48)


def test_skill_report_without_matching_forecasts_raises(archive):
    with pytest.raises(InsufficientDataError, match="No forecast of the last 30 days"):
        invoke_cli("skill", "--out", "skill.html", "--pollutant", "o3")
