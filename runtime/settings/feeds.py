"""The live feeds that the daemon runs, and the services that they call."""

import hashlib
import re
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Final, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from smogcast.domain.events import StationId
from smogcast.domain.variables import Variable
from smogcast.runtime.feed_providers import FEED_PROVIDERS

Quantity = Literal[Variable, "humidity"]
Point = tuple[Annotated[float, Field(ge=-90, le=90)], Annotated[float, Field(ge=-180, le=180)]]
"""Latitude and longitude."""
DEFAULT_RADIUS_KM: Final = 10


def _create_url_validator(*schemes: str) -> AfterValidator:
    def validate_url(url: SecretStr) -> SecretStr:
        with suppress(ValueError):  # Its message may quote a password.
            parts = urlsplit(url.get_secret_value())
            if parts.scheme in schemes and parts.hostname and parts.port != 0:
                return url
        raise ValueError(f"must be a URL that begins with {':// or '.join(schemes)}://")

    return AfterValidator(validate_url)


def _validate_api_key(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("must be printable ASCII without spaces; copy it again")
    return SecretStr(text)


def _validate_topic_filter(topic: str) -> str:
    if not topic or not re.fullmatch(r"((\+|[^/+#]*)/)*(\+|#|[^/+#]*)", topic):
        raise ValueError(f"{topic[:80]!r}: + must be an entire topic level, and # the last level")
    return topic


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Url = Annotated[SecretStr, _create_url_validator("https", "http")]
ApiKey = Annotated[SecretStr, AfterValidator(_validate_api_key)]
TopicFilter = Annotated[str, AfterValidator(_validate_topic_filter)]


class _BaseFeed(BaseModel, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False):
    identity_fields: ClassVar[set[str]]
    source: str

    @property
    def name(self) -> str:
        """Stored in Redis keys and MQTT sessions, so the hashed JSON must never change."""
        identity = self.model_dump_json(include=self.identity_fields, exclude_none=True)
        return f"{self.source}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"


class NetworkFeed(_BaseFeed, use_attribute_docstrings=True):
    identity_fields = {"stations", "near", "radius_km", "rename"}
    source: Literal[*FEED_PROVIDERS]  # type: ignore[valid-type]
    """The monitoring network."""
    stations: Annotated[list[str], BeforeValidator(_wrap_scalar)] = []
    """The network's ids: OpenAQ locations, AirNow AQS ids, or the others' sensor numbers."""
    near: Point | None = None
    """Instead of `stations`: selects all PM2.5 stations around this latitude and longitude."""
    radius_km: float = Field(DEFAULT_RADIUS_KM, gt=0, le=500)
    """Search radius around `near` in km; at most 25 for OpenAQ."""
    rename: dict[str, StationId] = {}
    """Station ids to publish, by the network's id. The default has the form `openaq-2178`."""

    @model_validator(mode="after")
    def _validate_station_selection(self) -> Self:
        if bool(self.stations) == bool(self.near):
            raise ValueError("set either `stations` or `near`")
        if self.stations and "radius_km" in self.model_fields_set:
            raise ValueError("`radius_km` has no effect with `stations`; remove it, or use `near`")
        provider, station_ids = FEED_PROVIDERS[self.source], set()
        if self.radius_km > (limit := provider.max_radius_km):
            raise ValueError(f"radius_km={self.radius_km:g} must be at most {limit} km")
        for text in self.stations:
            text = text.strip().removeprefix(f"{self.source}-")
            if (station_id := provider.normalize_station_id(text)) is None:
                raise ValueError(f"{text[:40]!r} is not a station id of {self.source}")
            station_ids.add(station_id)
        self.stations = sorted(station_ids)
        for key in self.rename:
            if key not in station_ids if station_ids else provider.normalize_station_id(key) != key:
                expected = (
                    ", ".join(self.stations[:10]) or f"an id of {self.source} without a prefix"
                )
                raise ValueError(
                    f"the `rename` key {key[:40]!r} has no effect; expected {expected}"
                )
        return self

    def get_station_id(self, provider_id: object) -> str:
        """Return the renamed id, or else prefix `source`, because providers' ids can collide."""
        return self.rename.get(str(provider_id), f"{self.source}-{provider_id}")


class Sampling(BaseModel, use_attribute_docstrings=True):
    """Options for parsing a sensor's own payloads."""

    station: StationId | None = None
    """Station id. Defaults to the payload's `station`, or else the topic's first `+` level."""
    fields: dict[str, Quantity] = {}
    """Quantities by payload key or dotted path, as in `{ "dust.fine" = "pm25" }`."""
    units: dict[Quantity, str] = {}
    """Units that differ from those of a reading, as in `{ temperature = "F" }`."""
    sample_seconds: int | None = Field(None, ge=1, le=3600)
    """Seconds that one sample represents. Defaults to the typical interval between samples."""


class MqttFeed(_BaseFeed, Sampling):
    identity_fields = {"topics", "station"}
    source: Literal["mqtt"]
    """Selects an MQTT subscription."""
    url: Annotated[SecretStr, _create_url_validator("mqtt", "mqtts")]
    """Broker URL, with any user name. `mqtts://` trusts the system CAs or `SSL_CERT_FILE`."""
    topics: Annotated[list[TopicFilter], BeforeValidator(_wrap_scalar), Field(min_length=1)]
    """Topic filters, subscribed at QoS 1 in a persistent session."""

    @property
    def broker(self) -> str:
        return urlsplit(self.url.get_secret_value()).netloc.rpartition("@")[2]

    @property
    def name(self) -> str:
        return f"{super().name}@{self.broker}"


Feed = Annotated[NetworkFeed | MqttFeed, Field(discriminator="source")]


class FeedSettings(BaseModel, use_attribute_docstrings=True):
    feeds: list[Feed] = []
    """The live feeds to run."""
    weather: Literal["open-meteo"] | None = None
    """The provider of weather forecasts for stations with coordinates."""
    weather_days: int = Field(4, ge=2, le=7)
    """Days of weather forecast to request, from midnight UTC. A 144-hour horizon requires 7."""
    openaq_key: ApiKey | None = None
    """OpenAQ API key, from explore.openaq.org."""
    purpleair_key: ApiKey | None = None
    """PurpleAir API read key, from develop.purpleair.com."""
    open_meteo_key: ApiKey | None = None
    """API key of a paid Open-Meteo plan. Lifts the limits and selects the `customer-` hosts."""
    mqtt_password: SecretStr | None = None
    """Password for an MQTT `url` that has a user name and no password."""
    openaq_url: Url = SecretStr("https://api.openaq.org")
    """Base URL of the OpenAQ API."""
    openaq_archive_url: Url = SecretStr("https://openaq-data-archive.s3.amazonaws.com")
    """Base URL of OpenAQ's open archive."""
    purpleair_url: Url = SecretStr("https://api.purpleair.com")
    """Base URL of the PurpleAir API."""
    airnow_url: Url = SecretStr("https://files.airnowtech.org")
    """Base URL of AirNow's hourly files."""
    sensor_community_url: Url = SecretStr("https://data.sensor.community")
    """Base URL of the Sensor.Community API."""
    sensor_community_archive_url: Url = SecretStr("https://archive.sensor.community")
    """Base URL of Sensor.Community's daily archive."""
    open_meteo_url: Url = SecretStr("https://api.open-meteo.com")
    """Base URL of Open-Meteo's forecast API."""
    open_meteo_runs_url: Url = SecretStr("https://single-runs-api.open-meteo.com")
    """Base URL of Open-Meteo's archive of past runs."""
    open_meteo_places_url: Url = SecretStr("https://geocoding-api.open-meteo.com")
    """Base URL of Open-Meteo's geocoding API."""

    @field_validator("feeds")
    @classmethod
    def _reject_conflicting_feeds(cls, feeds: list[Feed]) -> list[Feed]:
        """Only one of the entries with the same name runs."""
        first_entries: dict[str, Feed] = {}
        for number, feed in enumerate(feeds, 1):
            if first_entries.setdefault(feed.name, feed) != feed:
                raise ValueError(
                    f"entry {number} repeats an earlier one with other options; merge them"
                )
        return feeds
