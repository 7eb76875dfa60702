"""Open and recent alerts in memory, and the consumer that keeps them and the bulletins current."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import closing
from operator import attrgetter
from threading import Event, Lock
from typing import Any, Final

from smogcast.domain.alerts import Alert, parse_alerts
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.protocols import Bus, Follower
from smogcast.streaming.records import Record
from smogcast.streaming.topics import ALERTS, BULLETINS, RETENTION_DAYS
from smogcast.web.alerts.bulletin_cache import BulletinCache

MAX_RECENT_ALERTS: Final = 10_000
RETRY_INTERVAL_SECONDS: Final = 2
LOAD_TIMEOUT_SECONDS: Final = 2
POLL_TIMEOUT_SECONDS: Final = 0.5


def _sort_newest_first(alerts: Iterable[Alert]) -> list[Alert]:
    return sorted(alerts, key=attrgetter("issued_at", "origin", "sequence", "id"), reverse=True)


class AlertCache:
    """Thread-safe. Must receive each record of one topic once, from the first offset."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._open_by_station_and_rule: dict[tuple[str, str], Alert] = {}
        self._recent_by_id: OrderedDict[str, Alert] = OrderedDict()

    def add_records(self, records: Iterable[Record]) -> list[Alert]:
        """Add and return the alerts in `records`. Invalid records are skipped."""
        alerts = list(parse_alerts(records))
        with self._lock:
            for alert in alerts:
                self._recent_by_id[alert.id] = alert
                previous = self._open_by_station_and_rule.get(alert.series)
                if alert.is_open:
                    self._open_by_station_and_rule[alert.series] = alert
                # After a rule has moved to the other stage, its old episode may close late.
                elif previous and previous.episode == alert.episode:
                    del self._open_by_station_and_rule[alert.series]
            while len(self._recent_by_id) > MAX_RECENT_ALERTS:
                self._recent_by_id.popitem(last=False)
        return alerts

    def remove_issued_before(self, cutoff: float) -> int:
        """Remove the messages issued before Unix time `cutoff`. Return how many were open."""
        with self._lock:
            previous_count = self.count_open()
            mappings: list[dict[Any, Alert]] = [self._recent_by_id, self._open_by_station_and_rule]
            for alerts in mappings:
                for key, alert in list(alerts.items()):
                    if alert.issued_at.timestamp() < cutoff:
                        del alerts[key]
            return previous_count - self.count_open()

    def count_open(self) -> int:
        return len(self._open_by_station_and_rule)

    def list_open(self) -> list[Alert]:
        """Return the last message of each open episode, newest first."""
        return self._copy_sorted(self._open_by_station_and_rule.values())

    def list_recent(self) -> list[Alert]:
        """Return the recent messages of any status, newest first."""
        return self._copy_sorted(self._recent_by_id.values())

    def list_unexpired(self, now: float) -> list[Alert]:
        """Return each episode's last message, open or closing, if it expires after `now`."""
        oldest_first = [*reversed(self.list_recent()), *self.list_open()]
        last_alerts = {alert.episode: alert for alert in oldest_first}.values()
        return _sort_newest_first(alert for alert in last_alerts if alert.expires.timestamp() > now)

    def get_alert(self, alert_id: str) -> Alert | None:
        recent_alert = self._recent_by_id.get(alert_id)
        return recent_alert or next(
            (alert for alert in self.list_open() if alert.id == alert_id), None
        )

    def get_last_message(self, episode_id: str) -> Alert | None:
        alerts = (*self.list_open(), *self.list_recent())
        return next((alert for alert in alerts if alert.episode == episode_id), None)

    def _copy_sorted(self, alerts: Iterable[Alert]) -> list[Alert]:
        with self._lock:
            return _sort_newest_first(alerts)


class AlertConsumer:
    """Maintains an `AlertCache` and a `BulletinCache`. `revision` increases on every change."""

    def __init__(self) -> None:
        self.revision = 0
        self.last_cache = AlertCache()
        """Readable without blocking, but out of date during an outage."""
        self._bulletins = BulletinCache()
        self._is_loaded = Event()

    def get_cache(self) -> AlertCache:
        """Raises TransientConnectionError until loaded, which must not look like zero alerts."""
        if not self._is_loaded.wait(LOAD_TIMEOUT_SECONDS):
            raise TransientConnectionError("The alerts topic has not been read yet. Retry later.")
        return self.last_cache

    def get_bulletins(self) -> BulletinCache:
        """Raises TransientConnectionError until loaded."""
        self.get_cache()
        return self._bulletins

    def run(self, connect_bus: Callable[[], Bus], stop: Event) -> None:
        """Consume the topic until `stop` is set, reconnecting after an outage."""
        while not stop.is_set():
            try:
                with (
                    closing(connect_bus()) as bus,
                    closing(bus.follow_topic(ALERTS, from_start=True)) as follower,
                    closing(bus.follow_topic(BULLETINS, from_start=True)) as bulletin_follower,
                ):
                    self._consume_topics(follower, bulletin_follower, stop)
            except TransientConnectionError:
                self._is_loaded.clear()
                stop.wait(RETRY_INTERVAL_SECONDS)

    def _consume_topics(self, follower: Follower, bulletin_follower: Follower, stop: Event) -> None:
        # The topics may have been recreated since the last connection.
        cache, bulletins = AlertCache(), BulletinCache()
        for source, target in ((follower, cache), (bulletin_follower, bulletins)):
            while not source.is_at_end():
                if stop.is_set():
                    return
                target.add_records(source.poll(POLL_TIMEOUT_SECONDS))
        self.last_cache, self._bulletins = cache, bulletins
        self.revision += 1
        self._is_loaded.set()
        next_cleanup = time.monotonic() + HOUR
        while not stop.is_set():
            self.revision += len(cache.add_records(follower.poll(POLL_TIMEOUT_SECONDS)))
            self.revision += len(bulletins.add_records(bulletin_follower.poll(0.01)))
            if time.monotonic() >= next_cleanup:
                next_cleanup = time.monotonic() + HOUR
                cutoff = time.time() - RETENTION_DAYS[ALERTS] * DAY
                self.revision += cache.remove_issued_before(cutoff)
