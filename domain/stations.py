"""Station metadata (name, coordinates, time zone and area) and the CSV files that hold it."""

import csv
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Final, NamedTuple, Self

import numpy as np
import structlog
from tzfpy import get_tz

from smogcast.domain.arrays import FloatArray, IntArray
from smogcast.domain.errors import InputFileError, SmogcastError
from smogcast.domain.quality_control import MAX_STATION_ID_LENGTH, is_valid_station_id
from smogcast.domain.spatial.sectors import NO_CELL, compute_cell
from smogcast.domain.timestamps import load_timezone

log = structlog.get_logger()
_COLUMN_ALIASES: Final = {
    **dict.fromkeys(("lon", "long", "lng"), "longitude"),
    **dict.fromkeys(("tz", "time zone", "time_zone"), "timezone"),
    "lat": "latitude",
}


class Site(NamedTuple):
    name: str | None = None
    latitude: float | None = None
    longitude: float | None = None
    timezone: str | None = None
    area: str | None = None
    """The name of the area, such as a city, whose public forecast includes the station."""

    def resolve_timezone(self) -> Site:
        """Replace an absent or unknown time zone with that of the coordinates, or with None."""
        timezone = _get_known_timezone(self.timezone)
        if timezone is None and self.latitude is not None and self.longitude is not None:
            timezone = _get_known_timezone(get_tz(self.longitude, self.latitude))
        return self._replace(timezone=timezone)


def _get_known_timezone(name: str | None) -> str | None:
    with suppress(SmogcastError):
        return load_timezone(name).key if name else None
    return None


def group_stations_by_area(sites: Mapping[str, Site]) -> dict[str, tuple[str, ...]]:
    """Return the station ids of each area. Both the areas and the ids are sorted."""
    pairs = sorted((site.area, station) for station, site in sites.items() if site.area)
    return {
        area: tuple(station for _, station in group)
        for area, group in groupby(pairs, itemgetter(0))
    }


class StationRegistry:
    """The user's stations file merged, field by field, over the one that feeds write."""

    def __init__(
        self,
        path: Path | None = None,
        discovered_path: Path | None = None,
        default_timezone: str | None = None,
    ) -> None:
        self._path, self._discovered_path = path, discovered_path
        self._default_timezone = default_timezone or "UTC"
        self._file_versions = self._get_file_versions()
        self.sites: Mapping[str, Site] = self._read_sites()
        """Replaced, never mutated, when a file changes."""

    @classmethod
    def from_sites(cls, sites: Mapping[str, Site], default_timezone: str | None = None) -> Self:
        registry = cls(default_timezone=default_timezone)
        registry.sites = {station: site.resolve_timezone() for station, site in sites.items()}
        return registry

    def get_timezone_name(self, station: str) -> str:
        site = self.sites.get(station)
        return (site and site.timezone) or self._default_timezone

    def get_cell(self, station: str) -> int:
        site = self.sites.get(station)
        return compute_cell(site.latitude, site.longitude) if site else NO_CELL

    def get_cells(self, stations: Iterable[str]) -> IntArray:
        return np.fromiter(map(self.get_cell, stations), np.int64)

    def get_coordinates(self, stations: Iterable[str]) -> FloatArray:
        """Return (stations, 2): latitude and longitude in degrees, NaN where unknown."""
        sites = map(self.sites.get, stations)
        pairs = [(site.latitude, site.longitude) if site else (None, None) for site in sites]
        return np.array(pairs, np.float32).reshape(-1, 2)

    def refresh(self) -> None:
        """Reload the files if they changed. If one is invalid, log it and keep the old sites."""
        if (file_versions := self._get_file_versions()) != self._file_versions:
            self._file_versions = file_versions
            try:
                self.sites = self._read_sites()
            except InputFileError as error:
                log.error("failed to reload stations", reason=str(error))

    def _get_file_versions(self) -> list[tuple[int, int]]:
        # The size distinguishes two writes within the resolution of the mtime.
        paths = self._path, self._discovered_path
        stats = [path.stat() for path in paths if path and path.exists()]
        return [(stat.st_mtime_ns, stat.st_size) for stat in stats]

    def _read_sites(self) -> dict[str, Site]:
        sites = read_discovered_sites(self._discovered_path) if self._discovered_path else {}
        for station, site in (_read_user_sites(self._path) if self._path else {}).items():
            fields = {name: value for name, value in site._asdict().items() if value is not None}
            sites[station] = sites.get(station, Site())._replace(**fields)
        return {station: site.resolve_timezone() for station, site in sites.items()}


def _parse_degrees(row: Mapping[str, str], column: str, limit: int) -> float | None:
    if not (text := row.get(column)):
        return None
    with suppress(ValueError):
        if abs(degrees := float(text.replace(",", "."))) <= limit:
            return degrees
    raise InputFileError(
        f"{column}={text!r} of station {row['station']!r} must be decimal degrees within ±{limit}"
    )


def _parse_area(row: Mapping[str, str]) -> str | None:
    area = " ".join(row.get("area", "").split())
    if area and not is_valid_station_id(area):
        raise InputFileError(
            f"area={area[:40]!r} of station {row['station']!r} must be at most "
            f"{MAX_STATION_ID_LENGTH} characters, none of them a control character"
        )
    return area or None


def _parse_site(row: Mapping[str, str]) -> Site:
    coordinates = _parse_degrees(row, "latitude", 90), _parse_degrees(row, "longitude", 180)
    timezone = load_timezone(row["timezone"]).key if row.get("timezone") else None
    return Site(row.get("name") or None, *coordinates, timezone, _parse_area(row))


def read_discovered_sites(path: Path) -> dict[str, Site]:
    """Apply `parse_sites` to the file that feeds write. A missing file has no sites."""
    try:
        return parse_sites(path.read_text(encoding="utf-8-sig", errors="replace"), str(path))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputFileError(f"{path}: {error}") from None


def parse_sites(csv_text: str, source: str) -> dict[str, Site]:
    """Parse untrusted CSV without raising. An invalid field is ignored and logged with `source`."""
    column_names, *rows = map(_parse_line, csv_text.split("\n"))
    sites = {}
    for fields in rows:
        row = dict(zip(column_names, fields, strict=False))
        if not (station := row.get("station")):
            continue
        for column in Site._fields:
            try:
                _parse_site({"station": station, column: row.get(column, "")})
            except SmogcastError as error:
                log.warning("ignored a field", path=source, station=station, reason=str(error))
                del row[column]
        sites[station] = _parse_site(row)
    return sites


def _parse_line(line: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line]), [])
    return []


def _read_user_sites(path: Path) -> dict[str, Site]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines() or [""]
        header, *records = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
        header = [name.strip().lower() for name in header]
        aliases = {alias: name for alias, name in _COLUMN_ALIASES.items() if name not in header}
        names = [aliases.get(name, name) for name in header]
        if "station" not in names:
            raise InputFileError("the header row must have a `station` column")
        rows = (dict(zip(names, map(str.strip, record), strict=False)) for record in records)
        return {row["station"]: _parse_site(row) for row in rows if row.get("station")}
    except UnicodeDecodeError:
        raise InputFileError(f"{path}: not UTF-8 text. Save it as CSV UTF-8.") from None
    except (OSError, csv.Error, SmogcastError) as error:
        raise InputFileError(f"{path}: {error}") from None
