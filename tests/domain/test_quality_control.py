"""Stuck sensors and the history requirement."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smogcast.domain.arrays import create_nan_array
from smogcast.domain.quality_control import has_enough_history, is_forecastable, mask_stuck
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS
from smogcast.domain.variables import VARIABLE_SPECS, VARIABLES, WEATHER_VARIABLES
from smogcast.forecasting.data.input_batch import InputBatch


def create_window(name, run):
    """Return one window that changes every hour, except that the variable `name` ends in `run`."""
    window = np.tile(
        (20 + np.arange(WINDOW_HOURS, dtype=np.float32) % 7)[:, None], (1, 1, len(VARIABLES))
    )
    window[0, -len(run) :, VARIABLES.index(name)] = run
    return window


def test_mask_stuck_with_run_across_gap_keeps_first_value():
    window = create_window("pm25", [64] * 12 + [np.nan, 64, 64, 65])
    expected = create_window("pm25", [64] + [np.nan] * 14 + [65])
    assert mask_stuck(window).tolist() == [[13] + [0] * (len(VARIABLES) - 1)]
    np.testing.assert_array_equal(window, expected)


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("pm25", [64] * 11),
        ("pm25", [3] * 200),
        ("pm25", [8] * 30),
        ("pm25", [30, 900, 2500, 700, 40]),
        ("so2", [2] * 500),
        ("co", [800] * 60),
        ("rain", [0] * 720),
        ("wind_speed", [0] * 100),
        ("wind_direction", [90] * 100),
    ],
)
def test_mask_stuck_with_plausible_run_or_spike_masks_nothing(name, run):
    window = create_window(name, run)
    assert not mask_stuck(window).any()
    np.testing.assert_array_equal(window, create_window(name, run))


@pytest.mark.parametrize("start", [*range(5), *range(704, 709)])
def test_mask_stuck_finds_shortest_run_at_any_offset(start):
    window = create_window("no2", [1])
    window[0, start : start + 12, VARIABLES.index("no2")] = 64
    assert mask_stuck(window).sum() == 11


@pytest.mark.parametrize("start", range(4))
def test_mask_stuck_finds_shortest_run_of_every_rule(start):
    for name, spec in VARIABLE_SPECS.items():
        for level, run_length in spec.stuck_rules:
            window = create_window(name, [1])
            window[0, start : start + run_length, VARIABLES.index(name)] = max(level, 0) + 0.25
            assert mask_stuck(window).sum() == run_length - 1, (name, level)


def test_mask_stuck_does_not_join_runs_of_adjacent_series():
    window = create_window("pm25", [64] * 8)
    window[0, :8, VARIABLES.index("pm10")] = 64
    assert not mask_stuck(window).any()


def test_mask_stuck_with_no_windows_returns_no_counts():
    assert mask_stuck(create_window("pm25", [1])[:0]).shape == (0, len(VARIABLES))


@given(
    st.lists(st.tuples(st.sampled_from([3, 8, 50, 51]), st.integers(1, 45)), min_size=1, max_size=9)
)
def test_mask_stuck_with_random_runs_matches_reference_implementation(runs):
    series = [value for value, hours in runs for _ in range(hours)]
    expected = []
    for value, run in groupby(series):
        hours = len(list(run))
        is_stuck = hours >= {3: np.inf, 8: 36}.get(value, 12)
        expected += [value] + [np.nan if is_stuck else value] * (hours - 1)
    windows = np.concatenate([create_window("no2", [1]), create_window("pm25", series)])
    mask_stuck(windows)
    np.testing.assert_array_equal(
        windows, [create_window("no2", [1])[0], create_window("pm25", expected)[0]]
    )


def test_input_batch_masks_once_and_keeps_stuck_counts():
    weather = create_nan_array(1, 48, len(WEATHER_VARIABLES))
    batch = InputBatch.from_windows(np.array([HOUR]), create_window("pm25", [64] * 30), weather)
    assert np.isnan(batch.windows[0, -29:, 0]).all()
    assert batch.stuck_counts[0, 0] == 29
    assert replace(batch, origins=batch.origins).stuck_counts[0, 0] == 29


@given(st.lists(st.sampled_from([1, 1, 1, 2, 9]), min_size=1, max_size=60))
def test_history_rule_on_times_matches_rule_on_series(steps):
    hours = 72 + np.cumsum(steps)
    series = create_nan_array(hours[-1] + 1)
    series[hours] = 1
    expected = [is_forecastable(series[: hour + 1]) for hour in hours]
    assert has_enough_history(hours * HOUR).tolist() == expected
