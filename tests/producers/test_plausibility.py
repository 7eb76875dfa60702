import numpy as np
import pytest

from smogcast.domain.timestamps import HOUR
from smogcast.producers import plausibility


@pytest.mark.parametrize(
    ("quantity", "value", "unit", "expected_alternative"),
    [
        ("no2", 0.03, None, "ppm"),
        ("o3", 0.06, "µg/m³", "ppm"),
        ("so2", 0.002, None, "ppm"),
        ("co", 1.2, "ppb", "mg/m³"),
        ("co", 800, "mg/m3", "µg/m³"),
        ("pm25", 0.02, None, "mg/m³"),
        ("pm25", 20, "mg/m3", "µg/m³"),
        ("temperature", 55, None, "°F"),
        ("temperature", 288, "°C", "K"),
        ("pressure", 1010, "mmHg", "hPa"),
        ("humidity", 0.6, None, "fraction"),
    ],
)
def test_unit_mismatch_names_plausible_unit(quantity, value, unit, expected_alternative):
    mismatch = plausibility.find_unit_mismatch(quantity, [value] * 6 + [np.nan], unit)
    assert expected_alternative in mismatch.alternatives


@pytest.mark.parametrize(
    ("quantity", "values", "unit"),
    [
        ("pm25", [0] * 20 + [0.1] * 6, None),
        ("pm25", [950] * 24, None),
        ("co", [11.5] * 24, None),
        ("co", [0.5] * 5, None),
        ("temperature", [52] * 6, "°C"),
        ("rain", [0.01] * 24, None),
        ("no2", [], "ppb"),
    ],
)
def test_extreme_or_few_values_are_no_mismatch(quantity, values, unit):
    assert plausibility.find_unit_mismatch(quantity, values, unit) is None


def test_cpcb_labels_are_corrected_unless_co_is_plausible_in_ppb():
    labels = {"co": "ppb", "no2": "ppb", "pm25": "µg/m³"}
    expected = {"co": "mg/m³", "no2": "µg/m³", "pm25": "µg/m³"}
    assert plausibility.correct_cpcb_units(labels, [0.9, np.nan]) == expected
    assert plausibility.correct_cpcb_units(labels, []) == expected
    assert plausibility.correct_cpcb_units(labels, [900]) == labels


@pytest.mark.parametrize(
    ("quantity", "hours", "expected_hours"),
    [
        ("pm25", [0, 24, 47, 119], [0, 24, 47, 119]),
        ("pm25", range(0, 15, 3), range(0, 15, 3)),
        ("temperature", range(0, 15, 3), []),
        ("pm25", [*range(0, 168, 24), 168, 169, 170], range(0, 168, 24)),
        ("pm25", [0, 1, 25, 49, 73, 74], []),
        ("pm25", [0, 5, 7, 20, 23, 31], []),
    ],
)
def test_only_regular_long_steps_are_multi_hour(quantity, hours, expected_hours):
    hours = np.array(hours)
    mask = plausibility.find_multi_hour_samples(quantity, hours * HOUR)
    assert hours[mask].tolist() == list(expected_hours)


def test_multi_hour_check_separates_series():
    times, series_ids = np.array([0, 1, 2, 0, 24, 48]) * HOUR, np.array([0, 0, 0, 1, 1, 1])
    mask = plausibility.find_multi_hour_samples("pm25", times, series_ids)
    assert mask.tolist() == (series_ids == 1).tolist()


def test_channels_are_averaged_unless_they_disagree():
    means, is_disagreeing = plausibility.combine_channels([10, 0, 1, np.nan], [12, 80, 5, 7])
    np.testing.assert_array_equal(means, [11, np.nan, 3, 7])
    assert is_disagreeing.tolist() == [False, True, False, False]
