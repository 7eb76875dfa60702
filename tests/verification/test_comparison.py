from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import verification
from helpers.commands import invoke_cli
from helpers.verification import TIMEZONE
from smogcast.notebook import SmogcastError, run_backtest

READINGS = verification.generate_local_readings(day_count=24)
HOURLY = verification.create_hourly_forecasts(READINGS, 5)
DAILY = verification.create_daily_forecasts(READINGS, -2)
QUANTILE_OFFSETS = {"q05": -9, "q10": -6, "q25": -2, "q50": 0, "q75": 2, "q90": 6, "q95": 9}


def create_report(other, **options):
    options = {"timezone": TIMEZONE, "alerts": "none", "compare": {"other": other}} | options
    return run_backtest(READINGS, "2024-01-05", "2024-01-20", **options).report


def get_scores(report, period, method="other"):
    return report.scores.set_index(["period", "method"]).loc[period, method]


def test_hourly_comparison_is_scored_at_its_issue_times_on_common_cases():
    other = HOURLY[(HOURLY["station"] == "roof") & (HOURLY["time"].dt.hour != 3)]
    report = create_report(other)
    hourly = report.scores[report.scores["period"] == "hourly"]
    assert hourly["cases"].tolist() == [15 * 46] * 4
    assert get_scores(report, "hourly")[["mae", "bias"]].tolist() == pytest.approx([5, 5])
    assert get_scores(report, "tomorrow")["mae"] == pytest.approx(5, abs=0.5)
    origins = pd.to_datetime(report.verification.cases.origins, unit="s", utc=True)
    assert set(origins.tz_convert(TIMEZONE).hour) == {9}
    assert report.caveats == []


def test_comparison_at_other_origins_uses_no_later_run_and_reports_its_age():
    ages = (HOURLY["time"] - HOURLY["issued_at"]) / pd.Timedelta(hours=1)
    report = create_report(HOURLY.assign(pm25=HOURLY["pm25"] - 5 + ages), every=24)
    by_lead = report.tabulate_groups("lead").query("method == 'other'")
    assert by_lead["mae"].tolist() == pytest.approx(list(range(16, 49)), abs=1e-3)
    assert any("issued 15 h before the origin" in caveat for caveat in report.caveats)


def test_daily_comparison_is_scored_on_the_local_day_after_its_issue():
    report = create_report(DAILY)
    assert get_scores(report, "tomorrow")[["cases", "bias"]].tolist() == pytest.approx(
        [30, -2], abs=1e-3
    )
    assert "other" not in report.verification.hourly.forecasts
    verdicts = report.differences.set_index("method")["verdict"]
    assert verdicts["other"] == "worse"


def test_daily_comparison_without_issue_times_has_a_caveat():
    report = create_report(DAILY.drop(columns="issued_at"))
    assert get_scores(report, "tomorrow")["mae"] == pytest.approx(2, abs=1e-3)
    assert any("lead is unknown" in caveat for caveat in report.caveats)


def test_comparison_with_short_runs_leaves_tomorrow_to_the_other_methods():
    report = create_report(verification.create_hourly_forecasts(READINGS, 5, lead_count=12))
    assert get_scores(report, "tomorrow", "smogcast")["cases"] == 30
    assert any("only by the hour" in caveat for caveat in report.caveats)


@pytest.mark.parametrize(
    ("names", "expected_pinball", "expected_coverages"),
    [(QUANTILE_OFFSETS, 1.54, [0, 1, 1]), (("q10", "q50", "q90"), np.nan, [np.nan, 1, np.nan])],
)
def test_comparison_with_quantiles_has_the_scores_that_they_allow(
    names, expected_pinball, expected_coverages
):
    quantiles = {name: HOURLY["pm25"] + QUANTILE_OFFSETS[name] for name in names}
    scores = get_scores(create_report(HOURLY.drop(columns="pm25").assign(**quantiles)), "hourly")
    actual = scores[["pinball", "coverage_50", "coverage_80", "coverage_90"]].to_numpy(float)
    np.testing.assert_allclose(actual, [expected_pinball, *expected_coverages], rtol=1e-4)


def test_comparison_file_with_local_times_units_and_semicolons_equals_parquet():
    local_times = {name: HOURLY[name].dt.tz_localize(None) for name in ("time", "issued_at")}
    table = HOURLY.assign(**local_times, pm25=HOURLY["pm25"] / 1000)
    table = table.rename(columns={"pm25": "PM2.5 (mg/m3)", "issued_at": "Issued at"})
    table.to_csv("other.csv", sep=";", index=False)
    table.to_excel("other.xlsx", index=False)
    for name in "other.csv", "other.xlsx":
        assert get_scores(create_report(name), "hourly")["mae"] == pytest.approx(5, abs=1e-3)


def test_comparison_in_another_unit_has_a_caveat():
    report = create_report(HOURLY.assign(pm25=HOURLY["pm25"] / 1000))
    assert any("another unit" in caveat for caveat in report.caveats)


@pytest.mark.parametrize(
    ("other", "expected_message"),
    [
        (HOURLY.drop(columns="pm25"), "expected a column pm25, value or q50"),
        (HOURLY.drop(columns="station"), "with station and time or date"),
        (HOURLY.drop(columns="issued_at"), "occurs twice for one station; add a column issued_at"),
        (HOURLY.assign(station="cellar"), r"its stations \(cellar\) do not include"),
        (HOURLY.assign(pollutant="o3"), "no row has pollutant=pm25"),
        (HOURLY.assign(time="01/02/2024 10:00"), "is not an ISO 8601 time"),
        (HOURLY.assign(pm25="12,5"), "pm25='12,5' is not a number"),
        (HOURLY.assign(pm25=-999), "other has no forecast of an observed hour"),
        (HOURLY.rename(columns={"pm25": "pm25 (ppb)"}), "has the unit 'ppb'"),
        (HOURLY.rename(columns={"time": "date"}), "name a column of hours time"),
        (HOURLY[HOURLY["issued_at"].dt.day > 21], "No compared forecast was issued from"),
        (DAILY.rename(columns={"date": "time"}), "one value per day"),
        (DAILY.assign(statistic="median"), "expected one of mean, max_8h, max_1h"),
        (Path("missing.csv"), "missing.csv: No such file"),
    ],
)
def test_invalid_comparison_raises_with_its_cause(other, expected_message):
    with pytest.raises(SmogcastError, match=expected_message):
        create_report(other)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"statistic": "max_1h"}, "other has mean, --statistic has max_1h"),
        ({"thresholds": [float("nan")]}, "--threshold must be positive"),
        ({"compare": {"persistence": DAILY}}, "none of smogcast, persistence"),
        ({"index": "unknown"}, "must be one of us-epa-2024"),
    ],
)
def test_invalid_verification_option_raises(options, expected_message):
    with pytest.raises(SmogcastError, match=expected_message):
        create_report(DAILY, **options)


def test_backtest_compared_with_its_own_table_has_no_difference():
    READINGS.assign(station="=" + READINGS["station"]).to_parquet("t.parquet")
    options = "t.parquet", "--from", "2024-01-05", "--alerts", "none"
    invoke_cli("backtest", *options, "--observed", "--out", "first.csv")
    output = invoke_cli("backtest", *options, "--compare", "first=first.csv", "--out", "second.csv")
    rows = [line.split() for line in output.splitlines() if line.startswith("hourly    first")]
    assert [row[2:6] for row in rows] == [[name, *["0.00"] * 3] for name in ("mae", "pinball")]
    first = pd.read_csv("first.csv", parse_dates=["time"]).query('station == "\'=roof"')
    expected = READINGS[READINGS["station"] == "roof"].set_index("time")["pm25"]
    np.testing.assert_allclose(first["observed"], expected.reindex(first["time"]), rtol=1e-6)


def test_report_tables_agree_with_counts_from_the_daily_means():
    sites = pd.DataFrame({"station": ["roof", "park"], "area": ["North", None]})
    report = create_report(DAILY, thresholds=[45], stations=sites)
    days = verification.compute_daily_means(READINGS).query("'2024-01-06' <= date <= '2024-01-20'")
    is_exceeded, is_warned = days["pm25"] > 45, days["pm25"] - 2 > 45
    row = report.exceedances.set_index("method").loc["other"]
    assert (row["exceedances"], row["hits"], row["false_alarms"]) == (
        is_exceeded.sum(),
        is_warned.sum(),
        0,
    )
    assert 0 < is_warned.sum() < is_exceeded.sum()
    matrix = report.categories.query("method == 'other'").set_index(["observed", "forecast"])
    expected_count = days["pm25"].between(55.5, 57.5).sum()
    assert (
        matrix.loc[("Unhealthy", "Unhealthy for sensitive groups"), "cases"] == expected_count > 0
    )
    assert report.reliability["cases"].sum() == len(days)
    by_area, by_station = map(report.tabulate_groups, ("area", "station"))
    assert by_area["mae"].tolist() == by_station.query("station == 'roof'")["mae"].tolist()
