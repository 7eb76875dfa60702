"""A window in memory, and its stored form when the registry's columns change."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smogcast.domain import sliding_window
from smogcast.domain.errors import CorruptStateError
from smogcast.domain.quality_control import is_forecastable
from smogcast.domain.serialization import MatrixCodec
from smogcast.domain.sliding_window import HEADER_BYTES, SlidingWindow, decode_origins
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS
from smogcast.domain.variables import V1_VARIABLES

NOW = 400_000 * HOUR
EXTENDED = (*V1_VARIABLES[:8], "added", *V1_VARIABLES[8:])
REORDERED = (*V1_VARIABLES, "added")


def set_columns(monkeypatch, names):
    monkeypatch.setattr(sliding_window, "_CODEC", MatrixCodec(names, V1_VARIABLES))


def create_window(names):
    """Return a window in which the newest hour's value is the column's index in `names`."""
    window = SlidingWindow(NOW)
    window.origins[1] = NOW
    window.set_row(NOW, range(len(names)))
    return window


def apply_changes(stored, window):
    for offset, data in window.pop_changes(force_snapshot=False):
        stored = data if offset is None else stored[:offset] + data + stored[offset + len(data) :]
    return stored


@pytest.mark.parametrize("hour", [0, 100, 335, 719])
@pytest.mark.parametrize("lag_hours", [0, 5, 500])
def test_get_series_equals_end_of_full_array(hour, lag_hours):
    window = SlidingWindow((1000 * WINDOW_HOURS + hour + lag_hours) * HOUR)
    for age in range(WINDOW_HOURS):
        window.set_row(window.newest_time - age * HOUR, age)
    origin = window.newest_time - lag_hours * HOUR
    expected = window.to_array(origin)[-336:, 1]
    np.testing.assert_array_equal(window.get_series(1, origin, 336), expected)


@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 1, 2, 31, 48, 50, 96, 97, 719, 720, 900]), st.integers(0, 719)
        ),
        max_size=6,
    ),
    st.sampled_from([0, 1, 48, 49, 696, 697, 719, 720, 5000]),
)
def test_advances_and_corrections_match_rows_by_hour(steps, lag_hours):
    window, rng = SlidingWindow(NOW), np.random.default_rng(0)
    rows = {NOW - age * HOUR: rng.random(len(V1_VARIABLES), np.float32) for age in range(720)}
    for time, row in rows.items():
        window.set_row(time, row)
    stored = apply_changes(b"", window)
    for step_hours, age in steps:
        window.advance_to(window.newest_time + step_hours * HOUR)
        rows[time := window.newest_time - age * HOUR] = rng.random(len(V1_VARIABLES), np.float32)
        window.set_row(time, rows[time])
        stored = apply_changes(stored, window)

    origin = window.newest_time - lag_hours * HOUR
    expected = np.full((WINDOW_HOURS, len(V1_VARIABLES)), np.nan, np.float32)
    for time, row in rows.items():
        if window.is_retained(time) and time <= origin:
            expected[(time - origin) // HOUR - 1] = row
    assert stored == window.to_bytes()
    for actual in (window, window.copy(), SlidingWindow.from_bytes(stored)):
        np.testing.assert_array_equal(actual.to_array(origin), expected)
        np.testing.assert_array_equal(actual.get_series(3, origin, 336), expected[-336:, 3])
        assert actual.has_enough_history(3, origin) == is_forecastable(expected[:, 3])


def test_hourly_advances_retain_every_series():
    rows = np.random.default_rng(0).random((1000, len(V1_VARIABLES)), np.float32)
    window, stored = SlidingWindow(NOW), b""
    for index, row in enumerate(rows):
        window.advance_to(time := NOW + index * HOUR)
        assert np.isnan(window.to_array(time)[-1]).all()
        window.set_row(time, row)
        stored = apply_changes(stored, window)
        expected = rows[: index + 1][-WINDOW_HOURS:]
        np.testing.assert_array_equal(window.to_array(time)[-len(expected) :], expected)
        assert stored == window.to_bytes()


@pytest.mark.parametrize(("oldest_age", "expected"), [(23, True), (71, True), (72, False)])
def test_has_enough_history_requires_24_of_72_hours(oldest_age, expected):
    window = SlidingWindow(NOW)
    for age in [*range(23), oldest_age]:
        window.set_row(NOW - age * HOUR, 0)
    assert window.has_enough_history(1, NOW) is expected


def test_copy_to_with_other_memory_layout_raises():
    output = np.empty((WINDOW_HOURS, len(V1_VARIABLES)), np.float32)
    with pytest.raises(ValueError, match="copy"):
        SlidingWindow(NOW).copy_to(output, NOW)


def test_advance_to_earlier_time_changes_nothing():
    window = create_window(V1_VARIABLES)
    window.advance_to(NOW - 5 * HOUR)
    assert window.to_bytes() == create_window(V1_VARIABLES).to_bytes()


def test_to_bytes_with_v1_columns_writes_format_1(monkeypatch):
    set_columns(monkeypatch, V1_VARIABLES)
    rows = np.full((720, 12), np.nan, "<f4")
    rows[NOW // HOUR % 720] = range(12)
    expected = struct.pack("<B7q", 1, NOW, 0, NOW, 0, 0, 0, 0) + rows.tobytes()
    assert create_window(V1_VARIABLES).to_bytes() == expected


@pytest.mark.parametrize("reader_names", [V1_VARIABLES, EXTENDED, REORDERED], ids=len)
@pytest.mark.parametrize("writer_names", [V1_VARIABLES, EXTENDED, REORDERED], ids=len)
def test_from_bytes_maps_columns_by_name_and_stays_patchable(
    monkeypatch, writer_names, reader_names
):
    set_columns(monkeypatch, writer_names)
    stored = create_window(writer_names).to_bytes()
    set_columns(monkeypatch, reader_names)
    window = SlidingWindow.from_bytes(stored)
    expected = [
        writer_names.index(name) if name in writer_names else np.nan for name in reader_names
    ]
    np.testing.assert_array_equal(window.to_array(NOW)[-1], expected)
    assert window.origins == decode_origins(stored[:HEADER_BYTES]) == [0, NOW, 0, 0, 0, 0]

    for time in (NOW + HOUR, NOW + 2 * HOUR):
        window.advance_to(time)
        window.set_row(time, 7)
        stored = apply_changes(stored, window)
        assert stored == window.to_bytes()


@pytest.mark.parametrize("names", [V1_VARIABLES, EXTENDED], ids=len)
@pytest.mark.parametrize("size", [0, 10, HEADER_BYTES, HEADER_BYTES + 9, -48, -1])
def test_from_bytes_with_truncated_value_raises(monkeypatch, names, size):
    set_columns(monkeypatch, names)
    with pytest.raises(CorruptStateError, match="Cannot decode a window"):
        SlidingWindow.from_bytes(create_window(names).to_bytes()[:size])
