"""A user's own index in smogcast.toml, as the manual describes it."""

import re
from pathlib import Path

import numpy as np
import pytest

from smogcast.domain.errors import ConfigurationError
from smogcast.domain.index_ratings import rate_current
from smogcast.runtime.settings import load_settings

GUIDE = (Path(__file__).parents[2] / "docs/guides/indices.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"## Your own index.*?```toml\n(.*?)```", GUIDE, re.DOTALL)[1]


def load_toml(text):
    Path("smogcast.toml").write_text(text, encoding="utf-8")
    return load_settings()


def test_example_of_manual_rates_measurements():
    index = load_toml(EXAMPLE).get_index()
    (rating,) = rate_current(index, np.full((1, 24, 6), 35, np.float32))
    assert (index.name, rating.pollutant, rating.value, rating.category) == (
        "city",
        "pm25",
        75,
        "Fair",
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("[20, 50, 150]", "[50, 20, 150]", "ascending"),
        ("[20, 50, 150]", "[20, 50, 150, 200]", "4 upper bounds"),
        ("max_value = 100", "max_value = 90", "max_value"),
        ('"ppb"', '"hPa"', "not a unit of o3"),
        ('"#2e9e4f"', '"red;"', "colour"),
        ('category = "Poor"', 'category = "Bad"', "'Bad' is not a category"),
        ('day = "mean"', 'days = "mean"', "days: unknown name"),
        ("[indices.city]", "[indices.uk-daqi]", "built-in"),
        ('index = "city"', 'index = "town"', "must be one of"),
    ],
)
def test_invalid_definition_is_rejected_with_reason(old, new, expected):
    assert old in EXAMPLE
    with pytest.raises(ConfigurationError, match=expected):
        load_toml(EXAMPLE.replace(old, new))
