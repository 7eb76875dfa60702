"""`WeatherArchive.build_inputs` against a direct implementation of its definition."""

import tracemalloc

import numpy as np
import pytest

from smogcast.domain.arrays import create_nan_array
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import WEATHER_VARIABLES
from smogcast.domain.weather import (
    PAST_WEATHER_HOURS,
    WeatherArchive,
    WeatherRun,
    build_weather_inputs,
)

START = 400_000 * HOUR
COLUMN_COUNT = len(WEATHER_VARIABLES)


def create_run(issue_hour, start_hour, hour_count, value):
    values = np.full((hour_count, COLUMN_COUNT), value, np.float32)
    return WeatherRun(START + int(issue_hour * HOUR), START + int(start_hour * HOUR), values)


def generate_runs(rng):
    """Return unsorted runs with repeats, outages, missing hours and hours before the issue time."""
    runs = []
    for hour in rng.choice(
        [0, 0.25, 1, 6, 30, 2000], 40, p=[0.1, 0.1, 0.2, 0.4, 0.15, 0.05]
    ).cumsum():
        lead = rng.choice([-200, -30, -3, 1, 1, 1, 8])
        run = create_run(hour, int(hour) + lead, rng.choice([1, 5, 54, 240]), 0)
        run.values[:] = rng.random(run.values.shape)
        run.values[rng.random(len(run.values)) < 0.1] = np.nan
        run.values[rng.random(run.values.shape) < 0.1] = np.nan
        runs.append(run)
    return [runs[index] for index in rng.permutation(len(runs))]


def compute_expected_past(runs, origin):
    expected = create_nan_array(PAST_WEATHER_HOURS, COLUMN_COUNT)
    for issued_at, run in sorted({run.issued_at: run for run in runs}.items()):
        if issued_at <= origin:
            starts = np.array([origin - PAST_WEATHER_HOURS * HOUR])
            (rows,) = build_weather_inputs([run], starts, PAST_WEATHER_HOURS)
            np.copyto(expected, rows, where=np.isfinite(rows).any(axis=1, keepdims=True))
    return expected


@pytest.mark.parametrize("seed", range(10))
def test_past_hour_is_from_newest_covering_run_issued_by_origin(seed):
    rng = np.random.default_rng(seed)
    runs = {"a": generate_runs(rng), "empty": [], "b": generate_runs(rng)}
    stations = rng.choice(["a", "a", "b", "b", "empty", "unknown"], 100).tolist()
    issue_hours = rng.choice([run.issued_at // HOUR for run in runs["a"] + runs["b"]], 100)
    origins = (issue_hours + rng.choice([-1, 0, 1, 5, 100, 300, 1500], 100)) * HOUR
    past_weather, _ = WeatherArchive(runs).build_inputs(stations, origins, 48)
    expected = [
        compute_expected_past(runs.get(station, []), origin)
        for station, origin in zip(stations, origins.tolist(), strict=True)
    ]
    assert np.isfinite(expected).any()
    np.testing.assert_array_equal(past_weather, expected)


@pytest.mark.parametrize("offset_hours", [0, 0.25, 0.5, 0.75])
def test_past_ends_at_origin_and_forecast_starts_after_it(offset_hours):
    run = create_run(0, 1 + offset_hours, 10, np.arange(1, 11)[:, None])
    origins = np.array([START + int((3 + offset_hours) * HOUR)])
    past_weather, weather = WeatherArchive({"a": [run]}).build_inputs(["a"], origins, 2)
    np.testing.assert_array_equal(past_weather[0, -4:, 0], [np.nan, 1, 2, 3])
    np.testing.assert_array_equal(weather[0, :, 0], [4, 5])


def test_older_run_fills_past_but_not_forecast_after_newest_run_ends():
    archive = WeatherArchive({"a": [create_run(0, 1, 54, 1), create_run(2, 3, 1, 2)]})
    past_weather, weather = archive.build_inputs(["a"], np.array([START + 4 * HOUR]), 48)
    assert past_weather[0, -4:, 0].tolist() == [1, 1, 2, 1]
    assert np.isnan(weather).all()


@pytest.mark.parametrize("sample_count", [0, 2])
def test_empty_archive_returns_nan(sample_count):
    origins = np.full(sample_count, START)
    past_weather, weather = WeatherArchive().build_inputs(["a"] * sample_count, origins, 48)
    assert past_weather.shape == (sample_count, PAST_WEATHER_HOURS, COLUMN_COUNT)
    assert np.isnan(past_weather).all()
    assert np.isnan(weather).all()


def test_index_is_smaller_than_runs_despite_misdated_runs():
    runs = [create_run(hour, hour + 1, 54, 1) for hour in range(0, 6000, 6)]
    runs += [create_run(10**7, 10**7, 54, 2), create_run(3, 10**7, 54, 3)]
    archive = WeatherArchive({"a": runs})
    tracemalloc.start()
    try:
        past_weather, _ = archive.build_inputs(["a"], np.array([START + 170 * HOUR]), 48)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (past_weather == 1).all()
    assert retained_bytes < sum(run.values.nbytes for run in runs) / 2
