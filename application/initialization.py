"""Writes the first smogcast.toml and stations.csv in the working directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

import orjson
import structlog

from smogcast.application.factories import create_feed_context
from smogcast.application.geocoding import resolve_location
from smogcast.application.ingest import create_feed_config
from smogcast.domain.errors import SmogcastError
from smogcast.domain.quality_control import MAX_STATION_ID_LENGTH
from smogcast.domain.stations import Site, StationRegistry
from smogcast.domain.variables import POLLUTANTS, Pollutant
from smogcast.producers.feeds.base import BaseNetworkFeed
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.errors import FeedError
from smogcast.producers.feeds.factory import create_network_feed
from smogcast.producers.feeds.station_catalog import (
    compute_distance_km,
    create_site,
    format_stations_csv,
)
from smogcast.runtime.feed_providers import FEED_PROVIDERS
from smogcast.runtime.settings import load_settings
from smogcast.runtime.settings.feeds import NetworkFeed

SETTINGS_PATH: Final = Path("smogcast.toml")
STATIONS_PATH: Final = Path("stations.csv")
SETTINGS_TEMPLATE: Final = """\
# smogcast settings. Start the daemon in this directory with `smogcast run`.

# Each station's name, coordinates, time zone and area. Edits take effect without a restart.
stations = {stations_path}

# Weather forecasts reduce the error. Open-Meteo receives each station's coordinates, to within
# 4 km. It is free for non-commercial use; for any other, set SMOGCAST_OPEN_METEO_KEY.
weather = "open-meteo"

# Each area gets a bulletin at this local hour. `smogcast bulletin` prints it.
bulletin_hour = 8

# The air-quality index of bulletins, alerts and the dashboard. Default: us-epa-2024.
# docs/guides/indices.md lists the others.
# index = "europe-2024"
{feed_table}{rule_tables}
# A sensor of your own, over MQTT. Set its password in SMOGCAST_MQTT_PASSWORD, and its coordinates
# in the stations file. A script can pipe readings to `smogcast ingest stdin` instead.
# [[feeds]]
# source = "mqtt"
# url = "mqtt://user@localhost:1883"
# topics = ["tele/roof/SENSOR"]
# station = "roof"
"""
POLLUTANTS_TEMPLATE: Final = """
# The pollutants that these stations measure. The worst one sets the index.
pollutants = {names}
"""
POLLUTANTS_HINT: Final = """
# Only PM2.5 is forecast by default. List every measured pollutant, or the index can be too low:
# pollutants = ["pm25", "pm10", "o3", "no2", "so2", "co"]
"""
AREA_RULE: Final = """
# One alert for each episode in an area, from the index's alert category upwards.
[rules.area]
scope = "area"
"""
STATION_RULE_TEMPLATE: Final = """
# Alerts for the stations that have no area.
[rules.default]
stations = {names}
"""
NO_AREA_HINT: Final = """
# Each station has its own alerts. For bulletins, and one alert for each episode in a city, add an
# `area` column to the stations file, and this rule:
# [rules.area]
# scope = "area"
"""
MAX_AREA_RADIUS_KM: Final = 100
"""Stations that were selected by id form an area only within this distance of the first."""


def initialize_from_file(stations_path: Path) -> Mapping[str, Site]:
    """Write settings for an existing stations file, and return its stations."""
    _require_absent(SETTINGS_PATH)
    sites = StationRegistry(stations_path).sites
    _write_settings(stations_path, sites, POLLUTANTS_HINT)
    return sites


def initialize_from_network(
    sources: Sequence[str],
    location: str | None,
    station_ids: Sequence[str] | None,
    radius_km: float | None,
    max_station_count: int,
) -> tuple[Mapping[str, Site], Mapping[str, list[Pollutant]]]:
    """Write both files for the first of `sources` that has stations.

    Returns each station's site, and the pollutants that the feed lists for it.
    """
    _require_absent(SETTINGS_PATH, STATIONS_PATH)
    context = create_feed_context(load_settings())
    point = resolve_location(location, context) if location else None
    values = {"stations": station_ids, "near": point, "radius_km": radius_km}
    candidates = [create_feed_config(NetworkFeed, source=source, **values) for source in sources]
    source, sites_by_id, network = _select_stations(candidates, max_station_count, context)
    feed = NetworkFeed(source=source, stations=list(sites_by_id))
    sites = {feed.get_station_id(source_id): site for source_id, site in sites_by_id.items()}
    area = _create_area_name(location, list(sites.values()))
    sites = {station_id: site._replace(area=area) for station_id, site in sites.items()}
    STATIONS_PATH.write_text(format_stations_csv(sites), encoding="utf-8")
    table = f'\n# {FEED_PROVIDERS[source].settings_comment}\n[[feeds]]\nsource = "{source}"\n'
    items = "".join(
        f'    "{source_id}",  # {sites[feed.get_station_id(source_id)].name or "no name"}\n'
        for source_id in feed.stations
    )
    measured = {
        feed.get_station_id(key): network.get_measured_variables(key) for key in sites_by_id
    }
    pollutants = {key: [name for name in POLLUTANTS if name in measured[key]] for key in sites}
    names = [name for name in POLLUTANTS if name in set().union(*measured.values())]
    if len(names) > 1:
        table = POLLUTANTS_TEMPLATE.format(names=orjson.dumps(names).decode()) + table
    _write_settings(STATIONS_PATH, sites, f"{table}stations = [\n{items}]\n")
    return sites, pollutants


def _select_stations(
    candidates: Sequence[NetworkFeed], max_count: int, context: FeedContext
) -> tuple[str, Mapping[str, Site], BaseNetworkFeed]:
    reasons = []
    for feed in candidates:
        try:
            network = create_network_feed(feed, context)
            sites = network.discover_stations()
        except FeedError as error:
            reasons.append(str(error))
            structlog.get_logger().warning("skipped source", source=feed.source, reason=str(error))
            continue
        if missing := [source_id for source_id in feed.stations if source_id not in sites]:
            raise SmogcastError(f"{feed.source} has no outdoor station {', '.join(missing)} now.")
        if feed.near:
            distances = {
                source_id: compute_distance_km(feed.near, site.latitude, site.longitude)
                for source_id, site in sites.items()
            }
            nearest = sorted(sites, key=distances.__getitem__)[:max_count]
            sites = {source_id: sites[source_id] for source_id in nearest}
        if sites:
            return feed.source, sites, network
        reasons.append(f"{feed.source} has no PM2.5 within {feed.radius_km:g} km")
    raise SmogcastError(f"Found no stations: {'; '.join(reasons)}")


def _require_absent(*paths: Path) -> None:
    for path in filter(Path.exists, paths):
        raise SmogcastError(f"{path} already exists. Move it, or use another directory.")


def _create_area_name(location: str | None, sites: Sequence[Site]) -> str | None:
    """Name the area after the town or else the first site. None if the sites are far apart."""
    first, name = sites[0], location if location and any(map(str.isalpha, location)) else None
    if not location and len(sites) > 1:
        if first.latitude is None or first.longitude is None:
            return None
        centre = first.latitude, first.longitude
        distances = (compute_distance_km(centre, site.latitude, site.longitude) for site in sites)
        if max(distances) > MAX_AREA_RADIUS_KM:
            return None
    name = create_site(name or first.name, None, None).name or "Local area"
    return name[:MAX_STATION_ID_LENGTH].rstrip()


def _format_rules(sites: Mapping[str, Site]) -> str:
    unassigned = [station_id for station_id, site in sites.items() if not site.area]
    if len(unassigned) == len(sites):
        return NO_AREA_HINT
    station_rule = STATION_RULE_TEMPLATE.format(names=orjson.dumps(unassigned).decode())
    return AREA_RULE + station_rule * bool(unassigned)


def _write_settings(stations_path: Path, sites: Mapping[str, Site], feed_table: str) -> None:
    quoted_path = orjson.dumps(str(stations_path)).decode()
    text = SETTINGS_TEMPLATE.format(
        stations_path=quoted_path, feed_table=feed_table, rule_tables=_format_rules(sites)
    )
    SETTINGS_PATH.touch(0o600, exist_ok=False)  # Users add receivers' secrets and passwords to it.
    SETTINGS_PATH.write_text(text, encoding="utf-8")
