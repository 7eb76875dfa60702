"""The registry of polled networks. `--help` imports it, so it uses the standard library only."""

import re
from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True)
class FeedProvider:
    help_text: str
    settings_comment: str
    """The comment that `smogcast init` writes above the feed's entry."""
    factory: str
    """Entry point (`module:class`) of the provider's `BaseNetworkFeed` subclass."""
    id_pattern: str = r"[1-9][0-9]*"
    id_width: int = 0
    """Numeric ids are zero-padded to this width, because spreadsheets drop leading zeros."""
    max_radius_km: float = 500

    def normalize_station_id(self, station_id: str) -> str | None:
        """Return the canonical form of a provider's station id, or None if it is invalid."""
        if not re.fullmatch(self.id_pattern, station_id):
            return None
        return station_id.zfill(self.id_width) if station_id.isdigit() else station_id.upper()


FEED_PROVIDERS: Final = {
    "openaq": FeedProvider(
        "OpenAQ's locations, worldwide. Needs SMOGCAST_OPENAQ_KEY.",
        "OpenAQ locations, by id. Keep the API key out of this file: set SMOGCAST_OPENAQ_KEY.",
        "smogcast.producers.feeds.providers.openaq:OpenAqFeed",
        max_radius_km=25,
    ),
    "airnow": FeedProvider(
        "AirNow's monitors, mostly in North America.",
        "AirNow monitors, by AQS id. Their values are preliminary.",
        "smogcast.producers.feeds.providers.airnow:AirNowFeed",
        id_pattern=r"[A-Za-z0-9]+",
        id_width=9,
    ),
    "sensor-community": FeedProvider(
        "Sensor.Community's low-cost sensors.",
        "Sensor.Community low-cost sensors, by id. They overestimate at high humidity.",
        "smogcast.producers.feeds.providers.sensor_community:SensorCommunityFeed",
    ),
    "purpleair": FeedProvider(
        "PurpleAir's outdoor sensors, with EPA's correction. Needs SMOGCAST_PURPLEAIR_KEY.",
        "PurpleAir sensors, by index. Set the API key in SMOGCAST_PURPLEAIR_KEY.",
        "smogcast.producers.feeds.providers.purpleair:PurpleAirFeed",
    ),
}
"""By `source` name, in the order in which `smogcast init` tries them."""
