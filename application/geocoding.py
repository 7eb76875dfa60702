"""Resolves a location argument to coordinates."""

import re

import structlog
from pydantic import BaseModel

from smogcast.domain.errors import SmogcastError
from smogcast.producers.feeds.base import parse_finite_float
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.http_client import HttpClient
from smogcast.runtime.settings.feeds import Point


class _Town(BaseModel):
    name: str
    latitude: float
    longitude: float
    admin1: str = ""
    country: str = ""
    country_code: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.name, self.admin1, self.country)))

    def has_qualifier(self, qualifier: str) -> bool:
        names = self.admin1, self.country, self.country_code
        return qualifier.casefold() in map(str.casefold, names)


class _SearchResponse(BaseModel):
    results: list[_Town] = []


def resolve_location(location: str, context: FeedContext) -> Point:
    """Parse `latitude,longitude`, or look up `town[, region][, country]` at Open-Meteo."""
    name, *qualifiers = (text.strip() for text in location.split(","))
    if re.fullmatch(r"[-+\d\s°NSEW]*[.,][-+\d\s°NSEW.,;]*", location):
        latitude = parse_finite_float(name)
        longitude = parse_finite_float(qualifiers[0]) if len(qualifiers) == 1 else None
        if latitude is None or longitude is None or abs(latitude) > 90 or abs(longitude) > 180:
            raise SmogcastError(
                f"Invalid location {location!r}: expected the latitude and longitude in degrees, "
                "as in 40.71,-74.01."
            )
        return latitude, longitude
    client = context.create_open_meteo_client(context.settings.open_meteo_places_url)
    # The geocoder resolves one qualifier, including abbreviations, and ignores any further ones.
    towns = _search_towns(client, ", ".join([name, *qualifiers[:1]]))
    matches = towns
    for qualifier in qualifiers[1:]:
        qualified = _search_towns(client, f"{name}, {qualifier}")
        matches = [town for town in matches if town in qualified or town.has_qualifier(qualifier)]
    if qualifiers and not matches:  # It takes a country code such as DE for a state's abbreviation.
        towns = _search_towns(client, name)
        matches = [town for town in towns if all(map(town.has_qualifier, qualifiers))]
    if not matches:
        hint = f" Similar: {'; '.join(map(str, towns[:5]))}." if towns else ""
        raise SmogcastError(f"Location {location!r} not found.{hint} Or give latitude,longitude.")
    town, alternatives = matches[0], [*map(str, matches[1:4])]
    structlog.get_logger().info("resolved location", town=str(town), alternatives=alternatives)
    return town.latitude, town.longitude


def _search_towns(client: HttpClient, name: str) -> list[_Town]:
    query = {"name": name, "count": 100} | ({"apikey": client.api_key} if client.api_key else {})
    return client.fetch(
        "/v1/search", lambda reply: _SearchResponse.model_validate_json(reply.body), params=query
    ).results
