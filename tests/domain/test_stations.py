"""The stations file and the registry."""

import os
from pathlib import Path

import numpy as np
import pytest

from smogcast.domain.errors import InputFileError
from smogcast.domain.stations import Site, StationRegistry, group_stations_by_area, parse_sites


def test_refresh_reloads_changed_file_and_ignores_invalid_edit():
    file = Path("stations.csv")
    file.write_text("\ufeffStation;name;Timezone\r\n007;顺义;Asia/Shanghai\r\nb;;\r\n")
    stations = StationRegistry(file)
    assert [*map(stations.get_timezone_name, ["007", "b"])] == ["Asia/Shanghai", "UTC"]
    for mtime, zone in enumerate(["Europe/Oslo", "Mars/Olympus"]):
        file.write_text(f"station,timezone\n007,{zone}\n")
        os.utime(file, (mtime, mtime))
        stations.refresh()
        assert stations.get_timezone_name("007") == "Europe/Oslo"
    with pytest.raises(InputFileError, match="Mars/Olympus"):
        StationRegistry(file)


def test_registry_accepts_column_aliases_and_derives_timezone_from_coordinates(tmp_path):
    file = tmp_path / "sites.csv"
    file.write_text("Station,Lat,Lon,Time zone\na,48.8,9.2,\nb,48.8,9.2,UTC\nc,,,\n")
    stations = StationRegistry(file, default_timezone="Asia/Tokyo")
    assert stations.sites["a"][1:3] == (48.8, 9.2)
    assert [*map(stations.get_timezone_name, "abc")] == ["Europe/Berlin", "UTC", "Asia/Tokyo"]


def test_parse_sites_with_invalid_field_keeps_other_fields():
    sites = parse_sites("station,name,latitude,timezone\na,Roof,91,Mars/Olympus\n", "table")
    assert StationRegistry.from_sites(sites).sites == {"a": Site("Roof")}


def test_get_coordinates_returns_latitude_then_longitude_or_nan():
    registry = StationRegistry.from_sites({"a": Site(None, 40.5, 116.25), "b": Site("B")})
    coordinates = registry.get_coordinates(["b", "a", "unknown"])
    np.testing.assert_array_equal(coordinates, [[np.nan] * 2, [40.5, 116.25], [np.nan] * 2])
    assert registry.get_coordinates([]).shape == (0, 2)


def test_area_column_groups_stations_and_rejects_invalid_name(tmp_path):
    file = tmp_path / "sites.csv"
    file.write_text("station,Area\nc,Mexico  City\nb,\na,Mexico City\nd,北京\n")
    areas = group_stations_by_area(StationRegistry(file).sites)
    assert areas == {"Mexico City": ("a", "c"), "北京": ("d",)}
    file.write_text(f"station,area\na,{'x' * 200}\n")
    with pytest.raises(InputFileError, match="of station 'a' must be at most"):
        StationRegistry(file)
