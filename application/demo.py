"""The demo: local servers, the daemon and a replay, in a temporary home directory."""

import tempfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Final

import pandas as pd
from pydantic import SecretStr

from smogcast.application.demo_scores import Scoreboard
from smogcast.application.factories import connect_bus, create_connection_manager
from smogcast.application.inputs import Inputs
from smogcast.application.replay.synchronization import synchronize_with_forecaster
from smogcast.application.roles import ROLES
from smogcast.application.supervisor import run_roles
from smogcast.domain.alerts import Alert, parse_alerts, parse_events
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.stations import Site, StationRegistry
from smogcast.domain.variables import POLLUTANTS, Pollutant
from smogcast.forecasting.data.history import History
from smogcast.model_store.model_directory import get_starter_directory, read_manifest
from smogcast.producers import datasets
from smogcast.producers.feeds.station_catalog import StationCatalog, format_stations_csv
from smogcast.producers.replay.plan import ReplayPlan
from smogcast.runtime.settings import Settings
from smogcast.runtime.settings.alerts import Rule
from smogcast.streaming.servers.kafka_server import run_kafka_server
from smogcast.streaming.servers.redis_server import run_redis_server
from smogcast.streaming.state.reader import StateReader
from smogcast.streaming.topics import ALERTS, BULLETINS, FORECASTER, FORECASTS, READINGS
from smogcast.web.server import create_listening_socket, format_url

INHERITED_SETTINGS: Final = (
    "cache", "model", "pollutants", "stations", "topic_prefix", "partitions", "batch", "host",
    "token", "index", "rules", "stale_hours", "retrain", "retrain_steps", "gate_days",
    "read_token", "indices", "area_method", "bulletin_hour",
)  # fmt: skip
"""An allowlist, so that no setting connects the demo to the user's servers, data or receivers."""
BEIJING_AREA: Final = "Beijing"
POLL_TIMEOUT_SECONDS: Final = 0.05


def create_demo_settings(settings: Settings, stack: ExitStack, *, kafka: bool) -> Settings:
    """Start temporary servers, which `stack` stops, and return settings that use only those."""
    home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="smogcast-demo-")))
    cache, broker = settings.cache, None
    # The API's port stays reserved until the servers have bound theirs.
    with create_listening_socket(settings.model_copy(update={"port": settings.port or 0})) as api:
        port = api.getsockname()[1]
        redis = SecretStr(stack.enter_context(run_redis_server(home / "redis", cache)))
        if kafka:
            broker = stack.enter_context(run_kafka_server(home / "kafka", cache))
    inherited = {name: getattr(settings, name) for name in INHERITED_SETTINGS}
    # Unlike the constructor, this reads neither the environment nor smogcast.toml.
    return Settings.model_construct(**inherited, home=home, redis=redis, kafka=broker, port=port)


def _resolve_datasets(inputs: Inputs, cache: Path) -> tuple[Inputs, bool]:
    """Download the sources that name a dataset. Also returns whether all are Beijing's."""
    paths, is_beijing = [], True
    for name in map(str, inputs.sources):
        is_dataset = name in datasets.UCI_FILE_PATTERNS and not Path(name).exists()
        paths += datasets.download_dataset(name, cache) if is_dataset else [Path(name)]
        is_beijing &= is_dataset
    return replace(inputs, sources=paths or [datasets.SAMPLE_PATH]), is_beijing


def _select_pollutants(
    settings: Settings, readings: pd.DataFrame, *, is_beijing: bool
) -> list[Pollutant]:
    """Return the pollutants to forecast. The demo scores the first."""
    model_pollutants = [read_manifest(settings.model).pollutant] if settings.model else []
    if "pollutants" in settings.model_fields_set:
        return list(dict.fromkeys(model_pollutants + settings.pollutants))
    if is_beijing and not model_pollutants:
        return [name for name in POLLUTANTS if readings[name].notna().any()]
    return model_pollutants or settings.pollutants


def _load_beijing_sites(station_ids: list[str]) -> dict[str, Site]:
    sites = StationRegistry(datasets.SAMPLE_PATH.with_name("stations.csv")).sites
    return {
        station_id: site._replace(area=BEIJING_AREA)
        for station_id, site in sites.items()
        if station_id in station_ids
    }


class Demo(ExitStack):
    """The constructor validates the inputs, `start` starts everything, and `close` stops it."""

    def __init__(self, settings: Settings, inputs: Inputs, last_hours: int | None) -> None:
        super().__init__()
        inputs, is_beijing = _resolve_datasets(inputs, settings.cache)
        readings = inputs.read_readings()
        pollutants = _select_pollutants(settings, readings, is_beijing=is_beijing)
        manifest = read_manifest(settings.model or get_starter_directory(pollutants[0]))
        weather = inputs.load_weather(readings, manifest.horizon)
        StationRegistry(settings.stations)  # Rejects an invalid file before any server starts.
        self.plan = ReplayPlan.from_period(readings, weather, None, None, last_hours)
        self.scoreboard = Scoreboard(History(self.plan.readings, manifest.pollutant), manifest)
        self.settings = settings.model_copy(update={"pollutants": pollutants})
        self.last_alert: Alert | None = None
        self.last_bulletin: Bulletin | None = None
        self._site = Site(timezone=inputs.default_timezone)
        has_default_sites = is_beijing and not settings.stations
        self._beijing_sites = _load_beijing_sites(self.plan.stations) if has_default_sites else {}
        if is_beijing and settings.model_fields_set.isdisjoint({"index", "rules"}):
            self.settings.index = "china-2012"
        if self._beijing_sites and "rules" not in settings.model_fields_set:
            self.settings.rules = {"area": Rule(scope="area")}

    def start(self, stop: Event, *, use_kafka: bool, retrain: bool) -> str:
        """Start the servers and the daemon, and return the dashboard's URL."""
        self.settings = settings = create_demo_settings(self.settings, self, kafka=use_kafka)
        if self._beijing_sites:
            settings.stations = settings.home / "beijing.csv"
            settings.stations.write_text(format_stations_csv(self._beijing_sites))
        StationCatalog(settings).register_stations(dict.fromkeys(self.plan.stations, self._site))
        connections = self.enter_context(closing(create_connection_manager(settings)))
        self._stop, self._state = stop, StateReader(connections, settings.namespace)
        self._bus = self.enter_context(closing(connect_bus(settings)))
        self._forecasts, self._alerts, self._bulletins = (
            self.enter_context(closing(self._bus.follow_topic(topic, from_start=True)))
            for topic in (FORECASTS, ALERTS, BULLETINS)
        )
        self._executor = self.enter_context(ThreadPoolExecutor(2))
        roles = [role for role in ROLES if retrain or role != "trainer"]
        self._daemon = self._executor.submit(run_roles, roles, settings, stop)
        self.callback(self._daemon.result)
        self.callback(stop.set)
        return format_url(settings.host, settings.port or 0)

    def _poll_publications(self) -> None:
        timeout_seconds = POLL_TIMEOUT_SECONDS / 10
        for alert in parse_alerts(self._alerts.poll(timeout_seconds)):
            self.last_alert = alert
        for bulletin in parse_events(Bulletin, self._bulletins.poll(timeout_seconds)):
            self.last_bulletin = bulletin

    def poll_until(
        self, is_done: Callable[[], bool], on_forecasts: Callable[[list[bytes]], None]
    ) -> bool:
        """Pass new forecasts to `on_forecasts` until `is_done`. Returns False if stopped first."""
        while not (self._stop.is_set() or self._daemon.done()):
            self._poll_publications()
            if records := self._forecasts.poll(POLL_TIMEOUT_SECONDS):
                on_forecasts([record.value for record in records])
            elif is_done():
                return True
        return False

    def run_replay(self, speed: float | None, on_forecasts: Callable[[list[bytes]], None]) -> bool:
        """Send the readings and receive all their forecasts. Returns False if stopped first."""
        plan, bus, stop = self.plan, self._bus, self._stop
        if not self.poll_until(lambda: self._state.is_served(FORECASTER), on_forecasts):
            return False
        waiter = self.enter_context(synchronize_with_forecaster(plan, self.settings, stop))
        sending = self._executor.submit(plan.send, bus, speed, stop, wait_for_offsets=waiter)
        if not self.poll_until(sending.done, on_forecasts):
            return False
        sending.result()
        end_offsets = bus.get_end_offsets(READINGS)

        def has_caught_up() -> bool:
            offsets = self._state.read_offsets(FORECASTER)
            return all(offset >= end_offsets[partition] for partition, offset in offsets.items())

        self.poll_until(has_caught_up, on_forecasts)
        if self.settings.kafka:  # Blocks until the last transaction is visible.
            deque(bus.read_history(FORECASTS), 0)
        return self.poll_until(self._forecasts.is_at_end, on_forecasts)
