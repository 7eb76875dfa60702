"""The index tables against their standards' worked examples, breakpoints and special rules."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smogcast.domain.air_quality_index import INDICES
from smogcast.domain.averaging import compute_nowcast
from smogcast.domain.index_components import IndexEvaluator
from smogcast.domain.index_ratings import rate_current, rate_observed_day
from smogcast.domain.units import convert_units
from smogcast.domain.variables import COLUMNS, POLLUTANTS

NAN = np.nan
CONCENTRATIONS = st.floats(0, 3000)


def create_hours(unit="µg/m³", **series):
    """Return 24 hours of one station. Each series is a constant, or has 24 values."""
    hours = np.full((1, 24, len(POLLUTANTS)), NAN, np.float32)
    for pollutant, values in series.items():
        given_unit = "µg/m³" if pollutant.startswith("pm") else unit
        hours[0, :, COLUMNS[pollutant]] = convert_units(pollutant, np.array(values), given_unit)
    return hours


def rate_day(name, unit="µg/m³", **series):
    return rate_observed_day(INDICES[name], create_hours(unit, **series), "worst")


def rate_now(name, unit="µg/m³", **series):
    return rate_current(INDICES[name], create_hours(unit, **series))[0]


@pytest.mark.parametrize(
    ("name", "concentration", "value", "band"),
    [
        ("us-epa-2024", -2, 0, "Good"),
        ("us-epa-2024", 9.09, 50, "Good"),
        ("us-epa-2024", 9.1, 51, "Moderate"),
        ("us-epa-2024", 35.49, 100, "Moderate"),
        ("us-epa-2024", 35.9, 102, "Unhealthy for sensitive groups"),
        ("us-epa-2024", 125.5, 201, "Very unhealthy"),
        ("us-epa-2024", 225.5, 301, "Hazardous"),
        ("us-epa-2024", 325.4, 500, "Hazardous"),
        ("us-epa-2024", 425.3, 699, "Hazardous"),
        ("china-2012", 75, 100, "Good"),
        ("china-2012", 75.1, 101, "Lightly polluted"),
        ("china-2012", 150, 200, "Moderately polluted"),
        ("china-2012", 900, 500, "Severely polluted"),
        ("china-2026", 0, 1, "Excellent"),
        ("china-2026", 60.4, 100, "Good"),
        ("china-2026", 60.5, 100, "Good"),  # GB/T 8170 rounds a half to the even number.
        ("china-2026", 35.5, 52, "Good"),
        ("china-2026", 61, 101, "Lightly polluted"),
        ("india-2014", 75, 150, "Moderate"),
        ("india-2014", 380, 500, "Severe"),
        ("india-2014", 900, 500, "Severe"),
        ("europe-2024", 50, None, "Moderate"),
        ("europe-2024", 141, None, "Extremely poor"),
        ("who-2021", 15.1, None, "Above the guideline"),
        ("uk-daqi", 0, 1, "Low"),
        ("uk-daqi", 35.4, 3, "Low"),
        ("uk-daqi", 35.5, 4, "Moderate"),
        ("uk-daqi", 70, 9, "High"),
        ("uk-daqi", 500, 10, "Very high"),
        ("canada-aqhi-plus", 60, 6, "Moderate"),
        ("canada-aqhi-plus", 60.1, 7, "High"),
        ("canada-aqhi-plus", 101, 11, "Very high"),
    ],
)
def test_pm25_concentration_gives_published_value_and_band(name, concentration, value, band):
    rating = rate_day(name, pm25=concentration)
    assert (rating.value, rating.category) == (value, band)
    assert INDICES[name].get_band(concentration).name == band


def test_us_index_matches_worked_example_with_three_pollutants():
    rating = rate_day("us-epa-2024", "ppm", o3=0.07853333, pm25=35.9, co=8.4)
    assert [(item.pollutant, item.value) for item in rating.sub_indices] == [
        ("o3", 126),
        ("pm25", 102),
        ("co", 90),
    ]
    assert (rating.pollutant, rating.value, rating.missing) == ("o3", 126, ["pm10", "so2", "no2"])


def test_us_index_takes_higher_of_both_ozone_averages():
    rating = rate_day("us-epa-2024", "ppm", o3=[0.066] * 23 + [0.162])  # The 8-hour mean is 0.078.
    # 101 + 49 × (162 - 125) / (164 - 125) = 147.49
    assert (rating.value, rating.averaging, len(rating.sub_indices)) == (147, "max_1h", 1)


@pytest.mark.parametrize(
    ("name", "unit", "series", "expected"),
    [
        ("us-epa-2024", "ppb", {"o3": 71}, 101),
        ("us-epa-2024", "ppb", {"o3": [0] * 23 + [124]}, 14),
        ("us-epa-2024", "ppb", {"o3": [0] * 23 + [125]}, 101),
        ("us-epa-2024", "ppb", {"o3": 300}, 300),
        ("us-epa-2024", "ppb", {"o3": 405}, 301),
        ("us-epa-2024", "ppb", {"so2": [0] * 23 + [900]}, 200),
        ("us-epa-2024", "ppb", {"so2": 305}, 201),
        ("us-epa-2024", "ppb", {"no2": [0] * 23 + [101]}, 101),
        ("us-epa-2024", "ppb", {"pm10": 154.9}, 100),
        ("china-2012", "µg/m³", {"o3": [0] * 23 + [300]}, 150),
        ("china-2012", "µg/m³", {"o3": 900}, 350),
        ("china-2012", "mg/m³", {"co": 4}, 100),
        ("china-2026", "µg/m³", {"o3": [0] * 23 + [300]}, 19),
        ("china-2026", "µg/m³", {"o3": 900}, 300),
        ("china-2026", "µg/m³", {"pm10": 121}, 101),
        ("india-2014", "µg/m³", {"o3": [50] * 23 + [450]}, 100),
        ("india-2014", "µg/m³", {"o3": [200] * 23 + [478]}, 350),
        ("uk-daqi", "µg/m³", {"no2": [0] * 23 + [201]}, 4),
        ("uk-daqi", "µg/m³", {"o3": 161}, 7),
        # 96.15 × (0.01624 + 0.01757 + 0.00488) = 3.72
        ("canada-aqhi", "ppb", {"o3": 30, "no2": 20, "pm25": 10}, 4),
        ("canada-aqhi", "ppb", {"o3": 0, "no2": 0, "pm25": 0}, 1),
        ("canada-aqhi", "ppb", {"o3": 30, "no2": 20, "pm25": 95}, 8),
        ("canada-aqhi-plus", "ppb", {"o3": 30, "no2": 20, "pm25": 95}, 10),
        ("canada-aqhi-plus", "ppb", {"o3": 25, "no2": 18, "pm25": 10}, 3),
    ],
)
def test_day_follows_rules_of_standard(name, unit, series, expected):
    assert rate_day(name, unit, **series).value == expected


def test_aqhi_of_day_sums_simultaneous_means_and_names_largest_term():
    o3, no2 = [0] * 12 + [70] * 12, [30] * 12 + [0] * 12
    rating = rate_day("canada-aqhi", "ppb", o3=o3, no2=no2, pm25=0)
    assert (rating.value, rating.pollutant, rating.sub_indices) == (4, "o3", [])
    assert rate_day("canada-aqhi", "ppb", o3=o3, pm25=0) is None


@pytest.mark.parametrize(
    ("name", "series", "expected"),
    [
        ("china-2026", {"pm25": [20] * 21 + [200] * 3}, (250, "1h")),
        ("china-2012", {"pm25": [20] * 21 + [200] * 3}, (60, "24h")),
        ("china-2026", {"so2": 1700}, (200, "1h")),
        ("china-2012", {"so2": 1700}, (320, "24h")),
        ("china-2012", {"so2": [1700] * 23 + [150]}, (50, "1h")),
        ("us-epa-2024", {"pm25": [NAN] * 8 + [10] * 15 + [26]}, (68, "nowcast")),
        ("india-2014", {"pm25": [NAN] * 8 + [30] * 16}, (50, "24h")),
        ("india-2014", {"pm25": [NAN] * 9 + [30] * 15}, None),
        ("uk-daqi", {"o3": [500] * 16 + [NAN] * 2 + [110] * 6}, (4, "8h")),
        ("uk-daqi", {"o3": [NAN] * 19 + [110] * 5}, None),
        ("canada-aqhi", {"o3": 0, "no2": 0, "pm25": [0] * 21 + [NAN, 80, 120]}, (5, "3h")),
        ("europe-2024", {"co": 5000}, None),
    ],
)
def test_present_uses_averaging_of_standard(name, series, expected):
    rating = rate_now(name, **series)
    assert (rating and (rating.value, rating.averaging)) == expected


def test_dominant_pollutant_without_values_is_highest_within_band():
    rating = rate_now("europe-2024", pm25=20, no2=55, o3=30)
    assert [item.pollutant for item in rating.sub_indices] == ["no2", "pm25", "o3"]


@given(st.sampled_from(list(INDICES.values())), CONCENTRATIONS, CONCENTRATIONS)
def test_index_is_monotonic_in_concentration(index, first, second):
    evaluator = IndexEvaluator(index, "day")
    statistics = np.ones((len(POLLUTANTS), 3)) * np.sort([first, second])[:, None, None]
    for array in evaluator.compute_scores(evaluator.select_statistics(statistics)):
        assert (array[:, 0] <= array[:, 1]).all()


@pytest.mark.parametrize("index", INDICES.values(), ids=list(INDICES))
def test_exceedance_thresholds_separate_levels(index):
    for table, scale in index.scales.items():
        for level, threshold in enumerate(scale.exceedance_thresholds):
            if np.isfinite(threshold):
                below, above = scale.compute_levels(threshold * np.array([0.999, 1.001]))
                assert below <= level < above, table
    assert all(band.advice for band in index.bands)


def test_threshold_is_converted_to_micrograms_or_raises():
    index = INDICES["us-epa-2024"]
    assert index.get_threshold("unhealthy for sensitive groups") == 35.4
    assert index.get_threshold("Unhealthy for sensitive groups", "o3") == 137.42
    with pytest.raises(ValueError, match="ends below"):
        index.get_threshold("Hazardous", "o3")
    with pytest.raises(ValueError, match="no sub-index for co"):
        INDICES["uk-daqi"].get_threshold("High", "co")


@pytest.mark.parametrize(
    ("hours", "expected"),
    [
        ([999, 34.9, 43, 50, 64.9, 69.2, 66.2, 53.7, 48.6, 49.2, 35, NAN, 21], 28.4098),
        ([80, 100], (100 + 0.8 * 80) / 1.8),
        ([0] * 12, 0),
        ([50] * 9 + [NAN, 50, NAN], NAN),
        ([NAN] * 12, NAN),
    ],
)
def test_nowcast_for_hourly_values_matches_epa_method(hours, expected):
    np.testing.assert_allclose(
        compute_nowcast(np.float32([hours, hours])), [expected] * 2, atol=1e-4
    )
