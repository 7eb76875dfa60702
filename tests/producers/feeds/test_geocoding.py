import pytest

from smogcast.application.factories import create_feed_context
from smogcast.application.geocoding import resolve_location
from smogcast.runtime.settings import Settings

KEYS = ("name", "latitude", "admin1", "state", "country", "country_code")
TOWNS = [
    ("Richmond", 49, "British Columbia", "BC", "Canada", "CA"),
    ("Richmond", 37.5, "Virginia", "VA", "United States", "US"),
    ("Richmond", 38, "California", "CA", "United States", "US"),
    ("Dover", 39, "Delaware", "DE", "United States", "US"),
    ("Stuttgart", 48, "Baden-Württemberg", "", "Germany", "DE"),
]


@pytest.mark.parametrize(
    ("location", "expected_latitude"),
    [
        ("Richmond", 49),
        ("Richmond, CA", 38),
        ("Richmond,va", 37.5),
        ("Richmond, Canada", 49),
        ("Richmond, BC, CA", 49),
        ("Richmond, US, CA", 38),
        ("Stuttgart, DE", 48),
    ],
)
def test_qualifier_selects_town(server, location, expected_latitude):
    server.towns = [dict(zip(KEYS, town, strict=True), longitude=1) for town in TOWNS]
    assert resolve_location(location, create_feed_context(Settings())) == (expected_latitude, 1)
