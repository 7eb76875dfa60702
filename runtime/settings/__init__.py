"""Settings. In order of precedence: flags, the environment, and `./smogcast.toml`.

The docstrings of the fields are the text of the settings reference.
"""

import os
import re
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self

import platformdirs
from pydantic import Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsError, TomlConfigSettingsSource

from smogcast.domain.errors import ConfigurationError, format_validation_error
from smogcast.domain.stations import StationRegistry
from smogcast.domain.variables import Pollutant
from smogcast.runtime.settings.alerts import AlertSettings
from smogcast.runtime.settings.feeds import FeedSettings
from smogcast.runtime.settings.security import SecuritySettings, UserPath
from smogcast.runtime.settings.web import WebSettings

KafkaName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,100}$")]


class Settings(BaseSettings, SecuritySettings, AlertSettings, FeedSettings, WebSettings):
    model_config = {
        "env_prefix": "SMOGCAST_",
        "env_ignore_empty": True,
        "toml_file": "smogcast.toml",
        "hide_input_in_errors": True,
        "use_attribute_docstrings": True,
    }

    home: UserPath = Field(default_factory=lambda: platformdirs.user_data_path("smogcast"))
    """Data directory: the archive, the model store and the embedded servers' data."""
    cache: UserPath = Field(default_factory=lambda: platformdirs.user_cache_path("smogcast"))
    """Directory of downloaded executables and data sets."""
    archive: UserPath | None = None
    """Archive directory. Defaults to `archive` in `home`."""
    forecast_retention_days: int | None = Field(None, ge=10)
    """Archived forecasts are deleted this many days before the event time. Unlimited by default."""
    stations: UserPath | None = None
    """CSV file of station names, coordinates and time zones."""
    listed_stations_only: bool = False
    """Reject the messages of stations that are not in the `stations` file."""
    alive: UserPath | None = None
    """Directory in which each stage touches a file for liveness probes."""
    pollutants: Annotated[list[Pollutant], NoDecode] = Field(["pm25"], min_length=1)
    """The pollutants to forecast. Comma-separated in the environment: `pm25,o3`."""

    models: SecretStr | None = None
    """Directory or URL of the model store. Defaults to `models` in `home`."""
    model: UserPath | None = None
    """Model directory written by `smogcast train`. Defaults to the starter model."""
    keep_models: int = Field(10, ge=1)
    """Number of versions that the model store retains, in addition to those in use."""
    retrain: str = "0 3 * * sun"
    """Cron schedule of retraining in UTC, or `off`."""
    retrain_steps: int = Field(600, ge=1)
    """Maximum number of training steps for a challenger."""
    retrain_timeout_minutes: float = Field(120, gt=0)
    """A training job is terminated after this many minutes."""
    gate_days: int = Field(28, ge=21, le=365)
    """Recent days on which the gate compares models. A long archive adds held-out blocks."""

    topic_prefix: KafkaName = "smogcast"
    """Prefix of all topic names."""
    group: KafkaName | None = None
    """Prefix of the consumer groups, as in `GROUP.forecaster`. Defaults to `topic_prefix`."""
    transactional_id: KafkaName | None = None
    """`ID` in the transactional id `GROUP.STAGE:ID`. Unique to each worker; random by default."""
    partitions: int = Field(12, ge=1, le=10_000)
    """Partition count of new topics, which limits the number of workers for each stage."""
    replication: int | None = Field(None, ge=1)
    """Replication factor of new topics. Defaults to 3, or to the broker count if that is lower."""
    workers: int | None = Field(None, ge=1, le=256)
    """Forecaster processes of one daemon on Kafka. By default, one for each 5,000 forecasts an
    hour, up to the number of cores."""
    batch: int = Field(2000, ge=1, le=20_000)
    """Maximum number of records in one transaction. The forecaster divides it by the number of
    pollutants."""

    @field_validator("pollutants", mode="before")
    @classmethod
    def _split_pollutants(cls, pollutants: Any) -> Any:
        return re.findall(r"[\w.]+", pollutants) if isinstance(pollutants, str) else pollutants

    @model_validator(mode="after")
    def _validate_station_restriction(self) -> Self:
        if self.listed_stations_only and not self.stations:
            raise ValueError("listed_stations_only requires the setting `stations`")
        return self

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        return sources["init_settings"], sources["env_settings"], TomlConfigSettingsSource(cls)

    @property
    def namespace(self) -> str:
        """The prefix of consumer groups and of their keys in Redis."""
        return self.group or self.topic_prefix

    @property
    def archive_directory(self) -> Path:
        return self.archive or self.home / "archive"

    @property
    def snapshot_directory(self) -> Path:
        return self.archive_directory / "_work" / "snapshots"

    @property
    def models_url(self) -> str:
        return self.models.get_secret_value() if self.models else str(self.home / "models")

    @property
    def discovered_stations_path(self) -> Path:
        return self.home / "stations.csv"

    def load_stations(self, default_timezone: str | None = None) -> StationRegistry:
        return StationRegistry(self.stations, self.discovered_stations_path, default_timezone)

    def load_allowed_stations(self) -> StationRegistry | None:
        """Return the stations that may be ingested, or None if all may."""
        return StationRegistry(self.stations) if self.listed_stations_only else None


def _suggest_setting_name(name: str) -> str | None:
    """Return the most similar setting, or else one that is a prefix, as `redis` of `redis_url`."""
    name, known_names = name.lower(), Settings.model_fields
    prefixes = [known for known in known_names if name.startswith(f"{known}_")]
    return next(iter(get_close_matches(name, known_names, 1, 0.75) + prefixes), None)


def _check_environment() -> None:
    """Reject misspelled variables, except those that Kubernetes defines for its services."""
    for variable in sorted(os.environ):
        prefix, _, name = variable.lower().partition("_")
        is_unknown = prefix == "smogcast" and name not in Settings.model_fields
        is_service_link = re.search(r"_(SERVICE_HOST|PORT)(_|$)", variable)
        if is_unknown and not is_service_link and (suggestion := _suggest_setting_name(name)):
            raise ConfigurationError(
                f"{variable} is not a setting. Did you mean SMOGCAST_{suggestion.upper()}?"
            )


def load_settings(**flags: Any) -> Settings:
    """Load the settings, ignoring `flags` that are None. Raises ConfigurationError."""
    _check_environment()
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        paths = (detail["loc"] for detail in error.errors() if detail["type"] == "extra_forbidden")
        suggestions = (_suggest_setting_name(str(path[0])) for path in paths if len(path) == 1)
        hints = "".join(f". Did you mean {name}?" for name in suggestions if name)
        reason = format_validation_error(error)
        raise ConfigurationError(f"Invalid setting. {reason}{hints}") from None
    except SettingsError as error:
        raise ConfigurationError(f"Invalid setting: {error}. The value must be JSON.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ConfigurationError(f"smogcast.toml: {error}") from None
