from datetime import timedelta

import numpy as np
import pandas as pd

from helpers import verification
from helpers.alerts import create_raised_alert
from helpers.synthetic_data import START_TIME, get_hour_timestamp
from smogcast.forecasting.evaluation.alert_scores import ObservedDays, score_rule
from smogcast.notebook import run_backtest


def create_alert(episode, hour, first_day=0, end_day=0, status="raised"):
    alert = create_raised_alert(hour=0)
    period = {"start": START_TIME + timedelta(first_day), "end": START_TIME + timedelta(end_day)}
    fields = {"episode": episode, "origin": START_TIME + timedelta(hours=hour), "status": status}
    return alert.model_copy(update=fields | {"outlook": alert.outlook.model_copy(update=period)})


def test_score_rule_counts_timely_late_withdrawn_and_false_alerts():
    is_exceeded = np.isin(np.arange(12), [1, 2, 4, 6])
    edges = np.array([get_hour_timestamp(24 * day) for day in range(13)])
    alerts = [
        create_alert("timely", 6, 1, 2),
        create_alert("timely", 30, 1, 3, "updated"),
        create_alert("late", 4 * 24 + 8, 4, 5),
        create_alert("withdrawn", 5 * 24 + 1, 6, 7),
        create_alert("withdrawn", 5 * 24 + 20, 6, 7, "cleared"),
        create_alert("false", 8 * 24, 9, 10),
        create_alert("unobserved", 10 * 24, 11, 12),
    ]
    assert score_rule([(alerts, ObservedDays(edges, np.arange(12) < 11, is_exceeded))]) == {
        "episodes": 3,
        "episodes_warned": 1,
        "days": 4,
        "days_warned": 2,
        "days_late": 1,
        "alerts": 5,
        "false_alerts": 1,
        "messages": 7,
        "notice_hours": 18,
    }


def test_backtest_alerts_cover_stations_and_areas_whatever_the_origin_interval(monkeypatch):
    readings = verification.generate_local_readings(day_count=14)
    sites = pd.DataFrame(
        {"station": ["roof", "park"], "area": "City", "timezone": verification.TIMEZONE}
    )
    rules = {"each": {"threshold": 45}, "city": {"threshold": 45, "scope": "area"}}

    def score_alerts(**options):
        options = {"stations": sites, "rules": rules} | options
        return run_backtest(readings, "2024-01-03", "2024-01-13", **options).report.alerts

    table = score_alerts(every=24).table.set_index("rule")
    assert table.equals(score_alerts(every=120).table.set_index("rule"))
    days = verification.compute_daily_means(readings).query("'2024-01-03' <= date <= '2024-01-13'")
    exceeded_dates = days.loc[days["pm25"] > 45, "date"]
    assert table["days"].tolist() == [len(exceeded_dates), exceeded_dates.nunique()]
    assert (table["days_warned"] > 0).all()
    assert score_alerts(alerts="none") is None
    monkeypatch.setattr("smogcast.application.alert_simulation.SAMPLE_FORECAST_COUNT", 300)
    assert "at 1 of 2 stations" in score_alerts(rules={"each": rules["each"]}).description
    assert "of 2 stations" not in score_alerts().description
