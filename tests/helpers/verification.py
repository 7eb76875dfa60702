"""Readings and other systems' forecasts, for the tests of `backtest`, `skill` and the guides."""

import numpy as np
import pandas as pd

from helpers.synthetic_data import generate_readings

TIMEZONE = "Europe/Berlin"


def generate_local_readings(stations=("roof", "park"), day_count=52):
    """Return readings from 2024-01-01T00:00 in `TIMEZONE`."""
    table = generate_readings(stations, 24 * day_count)
    times = (
        table["time"]
        - table["time"].min()
        + pd.Timestamp("2024-01-01", tz=TIMEZONE).tz_convert("UTC")
    )
    return table.assign(time=times.dt.tz_convert(TIMEZONE))


def create_hourly_forecasts(readings, error, lead_count=48):
    """Return runs that are issued daily at 09:00, and are exactly `error` above the readings."""
    issues = readings.loc[readings["time"].dt.hour == 9, ["station", "time"]]
    runs = issues.rename(columns={"time": "issued_at"}).merge(
        pd.Series(np.arange(1, lead_count + 1), name="lead"), how="cross"
    )
    runs["time"] = runs["issued_at"] + pd.to_timedelta(runs.pop("lead"), unit="h")
    runs = runs.merge(readings[["station", "time", "pm25"]])
    return runs.assign(pm25=runs["pm25"] + error)


def compute_daily_means(readings):
    """Return `station`, the local `date` and the mean `pm25`, without using smogcast's code."""
    dates = (readings["time"] - pd.Timedelta(minutes=30)).dt.strftime("%Y-%m-%d").rename("date")
    days = readings.groupby(["station", dates])["pm25"]
    return days.mean()[days.count() >= 18].reset_index()


def create_daily_forecasts(readings, error):
    """Return forecasts from 09:00 on the day before, exactly `error` above the daily means."""
    days = compute_daily_means(readings)
    issued_at = pd.to_datetime(days["date"]).dt.tz_localize(TIMEZONE) - pd.Timedelta(hours=15)
    return days.assign(issued_at=issued_at, pm25=days["pm25"] + error)
