"""Runs one live source in the foreground, outside the daemon."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

import structlog
from pydantic import BaseModel, ValidationError

from smogcast.application.failure_reporting import publish_failures
from smogcast.application.lifecycle import UsageError
from smogcast.domain.errors import ConfigurationError, SmogcastError, format_validation_error
from smogcast.domain.stations import Site
from smogcast.domain.variables import POLLUTANTS
from smogcast.producers.feeds.base import BaseFeed
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.errors import FeedStoppedError
from smogcast.producers.feeds.factory import create_feed, create_network_feed, create_weather_feeds
from smogcast.producers.feeds.providers.stdin import StdinIngester
from smogcast.producers.feeds.runner import FeedRunner
from smogcast.producers.feeds.weather.open_meteo import get_grid_points
from smogcast.runtime.settings.feeds import MqttFeed, NetworkFeed, Sampling


def create_feed_config[M: BaseModel](model: type[M], **values: Any) -> M:
    """Validate a feed's settings, with defaults for values that are None. Raises UsageError."""
    try:
        return model(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        raise UsageError(format_validation_error(error)) from None


def ingest_feeds(
    context: FeedContext, source: str, config: NetworkFeed | MqttFeed | None, *, once: bool = False
) -> None:
    """Run the feed `config` or, without it, the feeds of `source` in the settings."""
    configs = _select_configs(context, source, config)
    _run_feeds(context, [create_feed(config, context) for config in configs], once=once)


def ingest_openaq_history(
    context: FeedContext,
    config: NetworkFeed | None,
    period: tuple[date | None, date | None],
    output_path: Path,
    on_progress: Callable[[int, int], None],
) -> list[dict[str, Any]]:
    """Write the history of the locations of `config`, or else of the settings' OpenAQ feeds.

    Returns one row per station, with its period and its number of hours of each pollutant.
    """
    from smogcast.producers.feeds.output_files import validate_output_path
    from smogcast.producers.feeds.providers.openaq_history import download_history

    validate_output_path(output_path)
    station_ids: dict[str, str] = {}
    for feed in _select_configs(context, "openaq", config):
        if isinstance(feed, NetworkFeed):
            location_ids = feed.stations or create_network_feed(feed, context).discover_stations()
            station_ids |= {key: feed.get_station_id(key) for key in location_ids}
    if not station_ids:
        raise SmogcastError("OpenAQ has no active PM2.5 location nearby. Increase the radius.")
    readings = download_history(context, station_ids, period, output_path, on_progress)
    pollutants = [name for name in POLLUTANTS if readings[name].count()]
    return [
        {"station": station, "from": f"{rows['time'].min():%F}", "to": f"{rows['time'].max():%F}"}
        | {name: int(rows[name].count()) for name in pollutants}
        for station, rows in readings.groupby("station")
    ]


def ingest_weather(context: FeedContext, *, once: bool) -> None:
    """Publish Open-Meteo's current forecasts for the stations in the stations file."""
    _require_coordinates(context.catalog.get_configured_sites())
    _run_feeds(context, create_weather_feeds(context), once=once)


def ingest_weather_history(
    context: FeedContext,
    first_day: date,
    last_day: date | None,
    output_path: Path | None,
    on_progress: Callable[[int, int], None],
) -> None:
    """Fetch Open-Meteo's archived runs into `output_path` or, without it, publish them."""
    from smogcast.producers.feeds.weather.historical_runs import backfill_weather

    _require_coordinates(sites := context.settings.load_stations().sites)
    last_day = last_day or datetime.now(UTC).date()
    backfill_weather(context, sites, first_day, last_day, output_path, on_progress)


def ingest_lines(context: FeedContext, descriptor: int, sampling: Sampling | None) -> None:
    """Publish JSON Lines, averaged by hour if `sampling`. Raises at the end if any is invalid."""
    ingester = StdinIngester(context)
    with closing(context), suppress(FeedStoppedError):
        context.check_connections()
        if sampling:
            ingester.average_samples(descriptor, sampling)
        else:
            ingester.relay_events(descriptor)
    structlog.get_logger().info("ingested", lines=ingester.accepted_count)
    if ingester.rejected_count:
        line_count = ingester.rejected_count + ingester.accepted_count
        raise SmogcastError(f"{ingester.rejected_count:,} of {line_count:,} lines were invalid.")


def _select_configs(
    context: FeedContext, source: str, config: NetworkFeed | MqttFeed | None
) -> list[NetworkFeed | MqttFeed]:
    candidates = [config] if config else context.settings.feeds
    if not (configs := [feed for feed in candidates if feed.source == source]):
        flags = "--url and --topic" if source == "mqtt" else "--station or --near"
        raise UsageError(f"smogcast.toml has no {source} feed, so give {flags}")
    return configs


def _require_coordinates(sites: Mapping[str, Site]) -> None:
    if not get_grid_points(sites):
        raise ConfigurationError("No station has a latitude and longitude. Use --stations.")


def _run_feeds(context: FeedContext, feeds: Sequence[BaseFeed], *, once: bool) -> None:
    runner = FeedRunner(feeds, context)
    context.check_connections()
    if once:
        runner.run_once()
    else:
        with publish_failures(context.settings):
            runner.run_until_stopped(stop_on_permanent_error=True)
