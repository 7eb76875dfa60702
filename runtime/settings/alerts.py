"""Alert rules, bulletins and their receivers."""

import base64
from collections.abc import Collection
from typing import Annotated, Final, Literal, NamedTuple, Self

from pydantic import AnyHttpUrl, BaseModel, Field, SecretStr, model_validator

from smogcast.domain.air_quality_index import AirQualityIndex, Averaging
from smogcast.domain.averaging import Statistic
from smogcast.domain.variables import Pollutant
from smogcast.runtime.settings.indices import IndexSettings

STALE_RULE_NAME: Final = "stale"
"""The `rule` of alerts about a station that has no recent forecast or a faulty sensor."""
KEY_PREFIX: Final = "whsec_"
MIN_KEY_BYTES: Final = 16
PROBABILITY_WITH_WEATHER: Final = 0.4
PROBABILITY_WITHOUT_WEATHER: Final = 0.3
"""Lower, because forecasts without weather input rarely reach a high probability."""
CLEAR_HOURS: Final = {"station": 12, "area": 24}

Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,60}$")]
NameFilter = Annotated[frozenset[str], Field(min_length=1)]
Target = Literal[Pollutant, "index"]
DeliveredTopic = Literal["alerts", "bulletins"]


class _TomlTable(
    BaseModel, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, frozen=True
):
    """Numbers are coerced because TOML parses a numeric station id as a number."""


class Rule(_TomlTable, frozen=True, use_attribute_docstrings=True):
    scope: Literal["station", "area"] = "station"
    """Whether each station has its own episodes, or each area of the stations file."""
    pollutant: Target | None = None
    """A pollutant, or `index` for the worst of all. Defaults to `pm25` if no other is forecast, or
    with `threshold`, `averaging` or `statistic`. Otherwise it defaults to `index`."""
    threshold: float | None = Field(None, gt=0)
    """Alert above this concentration in µg/m³. Excludes `category`."""
    category: str | None = None
    """Alert in this band of the index or a worse one. Defaults to the index's alert band."""
    averaging: Averaging | None = None
    """`daily` for each local day, or `hourly`. Defaults to that of the index."""
    statistic: Statistic | None = None
    """A day's `mean`, `max_8h` or `max_1h`. Defaults to the index's for gases, else to `mean`."""
    probability: float | None = Field(None, gt=0, lt=1)
    """Exceedance probability that raises an alert. Defaults to 0.4, or 0.3 without weather."""
    clear_ratio: float = Field(0.25, gt=0, le=1)
    """A period that was alerted on stays at risk down to this fraction of `probability`."""
    clear_hours: int | None = Field(None, ge=1, le=48)
    """Hours without a period at risk after which the alert clears: 12, or 24 for an area."""
    leads: tuple[int, int] = (1, 48)
    """The first and last lead in hours. A day is included if any of its hours is."""
    stations: NameFilter | None = None
    """Ids of the stations to evaluate. Defaults to all."""
    areas: NameFilter | None = None
    """With `scope = "area"`, the names of the areas to evaluate. Defaults to all."""

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        if self.threshold and self.category:
            raise ValueError("set threshold or category, not both")
        if not 1 <= self.leads[0] <= self.leads[1]:
            raise ValueError(f"leads={list(self.leads)} must be ascending from 1, such as [1, 48]")
        if self.stations and self.scope == "area":
            raise ValueError('stations requires scope = "station"; use areas')
        if self.areas and self.scope == "station":
            raise ValueError('areas requires scope = "area"')
        if self.statistic and self.averaging == "hourly":
            raise ValueError(f'statistic={self.statistic!r} requires averaging = "daily"')
        if self.pollutant == "index" and (
            self.threshold or self.statistic or self.averaging == "hourly"
        ):
            raise ValueError(
                'pollutant = "index" excludes threshold, statistic and hourly averaging'
            )
        return self

    def resolve_target(self, index: AirQualityIndex, served: Collection[Pollutant]) -> Target:
        """Return `pollutant`, or its default when the pollutants `served` are forecast."""
        if self.pollutant:
            return self.pollutant
        is_pm25_alone = set(served) == {"pm25"} and "pm25" in index.sub_index_pollutants
        is_specific = self.threshold or self.averaging or self.statistic
        return "pm25" if is_pm25_alone or is_specific else "index"

    def get_probability_threshold(self, has_weather: bool) -> float:
        default = PROBABILITY_WITH_WEATHER if has_weather else PROBABILITY_WITHOUT_WEATHER
        return self.probability or default

    def get_clear_hours(self) -> int:
        return self.clear_hours or CLEAR_HOURS[self.scope]

    def get_level(self, index: AirQualityIndex) -> int:
        """Return the position of the rule's band in `index`. Raises ValueError."""
        return index.get_level(self.category or index.default_alert_category)

    def get_concentration_threshold(
        self, index: AirQualityIndex, pollutant: Pollutant = "pm25"
    ) -> float:
        """Return the threshold in µg/m³. Raises ValueError if `index` defines none."""
        category = self.category or index.default_alert_category
        return self.threshold or index.get_threshold(category, pollutant)


class Receiver(_TomlTable, frozen=True, use_attribute_docstrings=True):
    webhook: SecretStr | None = None
    """URL to POST alerts to. Excludes `apprise`."""
    secret: SecretStr | None = None
    """The webhook's signing key of 16 or more bytes: text, or `whsec_` followed by Base64."""
    apprise: SecretStr | None = None
    """Apprise URL of one notification service."""
    rules: NameFilter | None = None
    """Names of the rules to deliver. Defaults to all, including `stale`."""
    stations: NameFilter | None = None
    """Ids of the stations whose alerts to deliver. Defaults to all, or with `areas` to none."""
    areas: NameFilter | None = None
    """Areas whose alerts and bulletins to deliver. Defaults to all, or with `stations` to none."""
    topics: Annotated[frozenset[DeliveredTopic], Field(min_length=1)] = frozenset({"alerts"})
    """What to deliver: `alerts`, `bulletins` or both."""
    include_past: bool = False
    """Whether to also deliver expired alerts, such as those of a replay."""

    @model_validator(mode="after")
    def _validate_destination(self) -> Self:
        if bool(self.webhook) == bool(self.apprise):
            raise ValueError("set either webhook or apprise")
        if self.webhook:
            try:
                AnyHttpUrl(self.webhook.get_secret_value())
            except ValueError:
                raise ValueError("webhook must be a URL such as https://host/path") from None
            if len(self.get_signing_keys()[0]) < MIN_KEY_BYTES:
                raise ValueError(f"a webhook needs a secret of {MIN_KEY_BYTES} bytes or more")
        if "bulletins" in self.topics and self.stations and not self.areas:
            raise ValueError("with stations, set areas to select the bulletins")
        return self

    def is_subscribed(self, name: str, *, is_area: bool) -> bool:
        """Return whether `stations` and `areas` select the station or area `name`."""
        names = self.areas if is_area else self.stations
        return name in (names or ()) or not (self.areas or self.stations)

    def get_signing_keys(self) -> list[bytes]:
        """Return the HMAC keys of a webhook.

        Without the prefix, the text of `secret` is the first key. Standard Webhooks libraries
        Base64-decode every secret, so the decoded text, if it decodes, is a second key.
        """
        secret = self.secret.get_secret_value() if self.secret else ""
        has_prefix = secret.startswith(KEY_PREFIX)
        try:
            decoded_key = base64.b64decode(secret.removeprefix(KEY_PREFIX) + "==")
        except ValueError:
            if has_prefix:
                raise ValueError(f"a secret with the prefix {KEY_PREFIX} must be Base64") from None
            decoded_key = b""
        if has_prefix:
            return [decoded_key]
        return [secret.encode(), decoded_key] if decoded_key else [secret.encode()]


class Channel(NamedTuple):
    """The delivery of one topic to one receiver. It has its own offsets and dead letters."""

    receiver: Receiver
    topic: DeliveredTopic


class AlertSettings(IndexSettings, use_attribute_docstrings=True):
    rules: dict[Label, Rule] = Field({"default": Rule()})
    """Alert rules, by name. `rules = {}` leaves only `stale` alerts."""
    stale_hours: float = Field(6, gt=0, le=240)
    """A `stale` alert is raised after this many hours without a forecast for a station."""
    bulletin_hour: int = Field(8, ge=0, le=23)
    """The local hour at which each area's bulletin is issued."""
    area_wait_minutes: float = Field(5, gt=0, le=720)
    """How long an hour's first forecast waits for the area's other stations and pollutants."""
    receivers: dict[Label, Receiver] = Field({})
    """Webhooks and Apprise services, by name."""
    cap_sender: str = Field("smogcast", pattern=r"^[A-Za-z0-9@._:/-]{1,200}$")
    """The `sender` of CAP messages, such as `air@example.org`."""

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        if STALE_RULE_NAME in self.rules:
            raise ValueError(f"rules.{STALE_RULE_NAME}: this name is reserved for stale alerts")
        index = self.get_index()
        for name, rule in self.rules.items():
            try:
                if (target := rule.resolve_target(index, ["pm25"])) == "index":
                    rule.get_level(index)
                else:
                    rule.get_concentration_threshold(index, target)
            except ValueError as error:
                raise ValueError(f"rules.{name}: {error}") from None
        for name, receiver in self.receivers.items():
            if unknown_names := (receiver.rules or frozenset()) - {*self.rules, STALE_RULE_NAME}:
                raise ValueError(f"receivers.{name}: there is no rule {min(unknown_names)!r}")
            has_area_rule = any(
                rule.scope == "area" and rule_name in (receiver.rules or self.rules)
                for rule_name, rule in self.rules.items()
            )
            if receiver.areas and not (has_area_rule or "bulletins" in receiver.topics):
                raise ValueError(
                    f'receivers.{name}: areas requires a rule with scope = "area", or "bulletins" '
                    "in topics"
                )
        return self

    def get_delivery_channels(self) -> dict[str, Channel]:
        """Return the channels by name: `RECEIVER` for alerts, and `RECEIVER.bulletins`."""
        return {
            name if topic == "alerts" else f"{name}.{topic}": Channel(receiver, topic)
            for name, receiver in self.receivers.items()
            for topic in sorted(receiver.topics)
        }
