"""Station metadata from providers, and the file of discovered stations."""

import csv
import io
import math
from collections.abc import Mapping
from typing import Final

from smogcast.domain.quality_control import is_valid_station_id
from smogcast.domain.spatial.sectors import EARTH_RADIUS_KM
from smogcast.domain.spreadsheet import FORMULA_PREFIXES
from smogcast.domain.stations import Site, StationRegistry, read_discovered_sites
from smogcast.runtime.filesystem import acquire_file_lock, write_atomically
from smogcast.runtime.settings import Settings
from smogcast.runtime.settings.feeds import Point

MAX_NAME_LENGTH: Final = 200


def create_site(
    name: str | None, latitude: float | None, longitude: float | None, timezone: str | None = None
) -> Site:
    """Return a valid site from a provider's fields. An invalid field is dropped."""
    printable = "".join(letter if letter.isprintable() else " " for letter in name or "")
    name = " ".join(printable.split()).lstrip(FORMULA_PREFIXES + " ")[:MAX_NAME_LENGTH].rstrip()
    is_missing = latitude is None or longitude is None or latitude == longitude == 0  # Placeholder.
    if is_missing or not (abs(latitude or 0) <= 90 and abs(longitude or 0) <= 180):
        latitude = longitude = None
    return Site(name or None, latitude, longitude, timezone).resolve_timezone()


def compute_distance_km(point: Point, latitude: float | None, longitude: float | None) -> float:
    """Return the great-circle distance, or infinity if a coordinate is missing."""
    if latitude is None or longitude is None:
        return math.inf
    lat1, lon1, lat2, lon2 = map(math.radians, (*point, latitude, longitude))
    haversine = math.sin((lat1 - lat2) / 2) ** 2
    haversine += math.cos(lat1) * math.cos(lat2) * math.sin((lon1 - lon2) / 2) ** 2
    return 2 * EARTH_RADIUS_KM * math.asin(math.sqrt(min(max(haversine, 0), 1)))


def format_stations_csv(sites: Mapping[str, Site]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    has_areas = any(site.area for site in sites.values())
    columns = Site._fields if has_areas else Site._fields[:-1]
    writer.writerow(("station", *columns))
    writer.writerows((station_id, *site[: len(columns)]) for station_id, site in sites.items())
    return text.getvalue()


class StationCatalog:
    """The discovered stations, overridden by the user's stations file."""

    def __init__(self, settings: Settings) -> None:
        self._configured = StationRegistry(settings.stations)
        self._path = settings.discovered_stations_path

    def get_configured_sites(self) -> Mapping[str, Site]:
        self._configured.refresh()
        return self._configured.sites

    def register_stations(self, sites: Mapping[str, Site]) -> dict[str, Site]:
        """Save `sites` as discovered. Return them, replaced by configured ones with coordinates."""
        sites = {station_id: create_site(*site[:4]) for station_id, site in sites.items()}
        if valid := {s: site for s, site in sites.items() if any(site) and is_valid_station_id(s)}:
            # Every `ingest` process and the daemon update this file.
            with acquire_file_lock(self._path.with_name(".stations.lock")):
                content = format_stations_csv(read_discovered_sites(self._path) | valid).encode()
                if not self._path.exists() or content != self._path.read_bytes():
                    write_atomically(self._path, content)
        configured = self.get_configured_sites()
        for station_id in sites.keys() & configured.keys():
            if configured[station_id].latitude is not None:
                sites[station_id] = configured[station_id]
        return sites
