"""The checks of `smogcast doctor`. Each returns a description, or raises an error with a remedy."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Final, Literal

from redis.exceptions import ResponseError

from smogcast.application.disk_usage import describe_growth
from smogcast.application.factories import create_redis_client
from smogcast.application.recovery import recover_stages
from smogcast.archive.archive import Archive
from smogcast.daemon.trainer.schedule import CronSchedule
from smogcast.domain.errors import BackendError, ConfigurationError, SmogcastError
from smogcast.model_store import promotion
from smogcast.model_store.model_directory import get_starter_directory, read_artifact
from smogcast.model_store.serialization import deserialize_predictor
from smogcast.model_store.starter_upgrade import find_superseded_starter
from smogcast.model_store.store import ModelStore
from smogcast.runtime.settings import Settings, load_settings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.kafka.bus import KafkaBus
from smogcast.streaming.redis_client import translate_redis_errors
from smogcast.streaming.servers.server_process import is_directory_locked
from smogcast.web.server import resolve_bind_address

MIN_FREE_BYTES: Final = 2**30
DISK_NOTE_DAYS: Final = 180
DISK_FAULT_DAYS: Final = 14
MAX_REDIS_MEMORY_FRACTION: Final = 0.9


class _DegradedError(Exception):
    """The configuration works, with reduced accuracy, capacity or durability."""


def run_checks() -> Iterator[tuple[str, Literal["ok", "note", "FAULT"], str]]:
    """Yield the name, result and description of each check."""
    try:
        settings = load_settings()
    except SmogcastError as error:
        yield "settings", "FAULT", str(error)
        return
    for name, check in {
        "settings": _check_settings,
        "stations": _check_stations,
        "redis": _check_redis,
        "kafka": _check_kafka,
        "archive": _check_archive,
        "model": _check_models,
        "device": _check_device,
    }.items():
        try:
            yield name, "ok", check(settings)
        except _DegradedError as error:
            yield name, "note", str(error)
        except TransientConnectionError as error:
            yield name, "FAULT", f"{error}. Check the address, and that the server is running."
        except (SmogcastError, OSError) as error:
            yield name, "FAULT", str(error)


def _check_settings(settings: Settings) -> str:
    CronSchedule(settings.retrain)
    resolve_bind_address(settings)
    path = Path("smogcast.toml")
    return f"From {path.resolve()} and the environment." if path.exists() else "No smogcast.toml."


def _check_stations(settings: Settings) -> str:
    if not (sites := settings.load_stations().sites):
        raise _DegradedError("No stations file, so daily means use UTC. Set `stations`.")
    if utc_stations := [station for station, site in sites.items() if not site.timezone]:
        raise _DegradedError(
            f"{len(utc_stations):,} stations, such as {utc_stations[0]!r}, use UTC for daily "
            "means. Give them coordinates or a `timezone`."
        )
    return f"{len(sites):,}, all with time zones."


def _check_redis(settings: Settings) -> str:
    if settings.redis is None:
        if settings.kafka:
            raise _DegradedError("Embedded, which allows one worker. Set SMOGCAST_REDIS for more.")
        return "Embedded; `smogcast run` starts it."
    with translate_redis_errors(), closing(create_redis_client(settings)) as client:
        # A cluster's client has a connection for each node.
        nodes = [node.redis_connection for node in getattr(client, "get_primaries", list)()]
        for node in nodes or [client]:
            info = node.info()
            if (policy := info.get("maxmemory_policy")) is None:
                raise ConfigurationError(
                    "INFO reports no maxmemory_policy, so this server may evict windows. "
                    "docs/guides/deployment.md lists the supported servers."
                )
            if policy != "noeviction":
                remedy = _describe_config_change(node, {"maxmemory-policy": "noeviction"})
                raise ConfigurationError(f"maxmemory-policy={policy} may evict windows. {remedy}")
            if info["used_memory"] > MAX_REDIS_MEMORY_FRACTION * info["maxmemory"] > 0:
                raise ConfigurationError(
                    f"used_memory={info['used_memory']} is near maxmemory={info['maxmemory']}, "
                    "at which forecasts stop. Raise maxmemory."
                )
        if not settings.kafka:
            remedy = _describe_config_change(client, {"appendonly": "yes", "appendfsync": "always"})
            if not info.get("aof_enabled"):
                raise ConfigurationError(f"Without AOF, a crash would lose the topics. {remedy}")
            with suppress(ResponseError):  # Hosted servers forbid CONFIG.
                if (mode := client.config_get("appendfsync")["appendfsync"]) != "always":
                    raise _DegradedError(f"appendfsync={mode} may lose recent writes. {remedy}")
    return f"Version {info['redis_version']}, with no eviction."


def _describe_config_change(client: Any, parameters: Mapping[str, str]) -> str:
    """Return instructions to set Redis `parameters`, without CONFIG where it is disabled."""
    directives = " and ".join(f"`{name} {value}`" for name, value in parameters.items())
    try:
        client.config_get(*parameters)
    except ResponseError:
        return f"Set {directives} in redis.conf, or in your provider's parameter settings."
    return f"Put {directives} in redis.conf, and use `CONFIG SET` to apply that without a restart."


def _check_kafka(settings: Settings) -> str:
    if not settings.kafka:
        return "Not used: the topics are in Redis."
    with closing(KafkaBus(settings, lambda: create_redis_client(settings))) as bus:
        changes_by_topic = bus.check_topic_configs()
    if settings.redis or is_directory_locked(settings.home / "redis"):
        for _, reason in recover_stages(settings, dry_run=True):
            raise SmogcastError(f"{reason}. Stop every daemon, and run `smogcast recover`.")
    if changes_by_topic:
        changes = "; ".join(
            f"{name}: {','.join(f'{key}={value}' for key, value in config.items())}"
            for name, config in changes_by_topic.items()
        )
        raise _DegradedError(
            "Some topics have unsafe defaults. The daemon replaces them if its Kafka user has "
            f"AlterConfigs. Otherwise use kafka-configs.sh to set {changes}."
        )
    return "Every topic has sufficient retention."


def _check_archive(settings: Settings) -> str:
    directory = settings.archive_directory
    archive = Archive(directory)  # Validates the format version.
    ancestor = next(filter(Path.exists, (directory, *directory.absolute().parents)))
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise ConfigurationError(f"{ancestor} is not a writable directory. Set SMOGCAST_ARCHIVE.")
    if (free_bytes := shutil.disk_usage(ancestor).free) < MIN_FREE_BYTES:
        raise SmogcastError(
            f"{directory} has {free_bytes / 2**20:.0f} MiB free. Free disk space, or set "
            "forecast_retention_days."
        )
    summary = f"{directory}, with {free_bytes / 2**30:,.0f} GiB free."
    growth, day_count = describe_growth(archive, settings, free_bytes)
    if day_count is None or day_count >= DISK_NOTE_DAYS:
        return f"{summary} {growth}"
    error_type = SmogcastError if day_count < DISK_FAULT_DAYS else _DegradedError
    raise error_type(f"{summary} {growth} Add disk space, or lower forecast_retention_days.")


def _check_models(settings: Settings) -> str:
    """Run each model that the daemon would serve, without initializing an empty store."""
    names = []
    for pollutant in promotion.get_enabled_pollutants(settings):
        store = ModelStore(settings.models_url, pollutant)
        path = promotion.get_configured_model_path(store, settings.model)
        path = path or get_starter_directory(pollutant)
        keeps_champion = store.read_state().champion and not find_superseded_starter(store)
        initial = None if keeps_champion else read_artifact(path)
        name = initial.manifest.name if initial else promotion.get_champion(store)
        try:
            deserialize_predictor(initial or store.read_artifact(name)).warm_up(1)
        except BackendError:
            raise
        except SmogcastError as error:
            remedy = "Use `smogcast models rollback`, or `models add` it again."
            raise SmogcastError(f"{error} {remedy}") from None
        names.append(name)
    return f"Loaded and ran {', '.join(names)}."


def _check_device(settings: Settings) -> str:
    from smogcast.forecasting.inference.device import describe_device

    if (device := describe_device()).startswith("cpu") and shutil.which("nvidia-smi"):
        raise _DegradedError(f"{device}, despite an NVIDIA driver. Install smogcast's gpu extra.")
    return device
