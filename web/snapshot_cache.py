"""Shares a large network's snapshot and its responses, and refreshes them in the background."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Lock, Timer
from typing import Final

from fastapi import Response

from smogcast.domain.errors import SmogcastError
from smogcast.streaming.errors import TransientConnectionError
from smogcast.web.snapshot import NetworkSnapshot

MIN_CACHED_STATION_COUNT: Final = 1000
"""A smaller network is read for each request."""
REFRESH_DELAY_SECONDS: Final = 1
MAX_AGE_SECONDS: Final = 5
MAX_RESPONSE_COUNT: Final = 32
MAX_REFRESHED_RESPONSE_COUNT: Final = 4
type Renderer = Callable[[NetworkSnapshot], Response]


@dataclass(frozen=True)
class _Entry:
    read_at: float
    """By `time.monotonic`."""
    snapshot: NetworkSnapshot
    responses: dict[str, Response] = field(default_factory=dict)


class SnapshotCache:
    """Thread-safe. Each cache hit schedules a refresh, so an idle API reads nothing.

    The getters return data at most `MAX_AGE_SECONDS` old, and raise like `StateReader`.
    """

    def __init__(self, create_snapshot: Callable[[], NetworkSnapshot]) -> None:
        self._create_snapshot = create_snapshot
        self._entry: _Entry | None = None
        self._repeated_requests: dict[str, Renderer] = {}
        self._creation_lock, self._refresh_lock = Lock(), Lock()

    def get_snapshot(self) -> NetworkSnapshot:
        return self._get_entry().snapshot

    def get_response(self, url: str, render: Renderer) -> Response:
        """Return the result of `render`, which must depend only on `url` and the snapshot.

        If `url` is requested repeatedly, a background thread also calls `render`.
        """
        entry = self._get_entry()
        if response := entry.responses.get(url):
            if len(self._repeated_requests) < MAX_REFRESHED_RESPONSE_COUNT:
                self._repeated_requests[url] = render
            return response
        response = render(entry.snapshot)
        if len(entry.responses) < MAX_RESPONSE_COUNT:
            entry.responses[url] = response
        return response

    def get_checksum(self) -> int:
        """Return a number that changes when a refresh finds new forecasts or statuses."""
        return entry.snapshot.checksum if (entry := self._entry) else 0

    def _get_entry(self) -> _Entry:
        if self._entry is None:
            return self._reload_entry({})
        if (entry := self._get_unexpired()) is None:
            with self._creation_lock:  # Concurrent requests wait for one read.
                if (entry := self._get_unexpired()) is None:
                    return self._reload_entry({})
        if self._refresh_lock.acquire(blocking=False):
            timer = Timer(REFRESH_DELAY_SECONDS, self._refresh_entry)
            timer.daemon = True
            timer.start()
        return entry

    def _get_unexpired(self) -> _Entry | None:
        entry = self._entry
        return entry if entry and time.monotonic() - entry.read_at <= MAX_AGE_SECONDS else None

    def _reload_entry(self, renderers: dict[str, Renderer]) -> _Entry:
        """After a failure the cache is empty, so that the next request also reports the error."""
        retained = None
        try:
            entry = _Entry(time.monotonic(), self._create_snapshot())
            for url in list(renderers):
                entry.responses[url] = renderers[url](entry.snapshot)
            if len(entry.snapshot.station_ids) >= MIN_CACHED_STATION_COUNT:
                retained = entry
        finally:
            self._entry = retained
        return entry

    def _refresh_entry(self) -> None:
        with self._creation_lock, suppress(TransientConnectionError, SmogcastError):
            renderers, self._repeated_requests = self._repeated_requests, {}
            self._refresh_lock.release()  # A request during the read schedules another refresh.
            self._reload_entry(renderers)
