"""Fixtures that connect feeds to a loopback provider server, a manual clock and a real Redis."""

import uuid
from contextlib import closing

import pytest
import structlog

from helpers.feed_server import API_KEY, URL_SETTINGS, FakeProviderServer, parse_timestamp
from helpers.polling import read_topic_events
from smogcast.application.factories import connect_bus, create_connection_manager
from smogcast.producers.feeds.base import Clock
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.factory import create_configured_feeds
from smogcast.producers.feeds.publisher import ReadingPublisher
from smogcast.runtime.settings import Settings
from smogcast.streaming.topics import READINGS


class ManualClock(Clock):
    """`wait` advances the time and returns immediately."""

    time = parse_timestamp("2025-03-10T12:20:00Z")

    def get_time(self):
        return self.time

    def wait(self, seconds):
        self.time += max(seconds, 0)


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture(autouse=True)
def server(clock, monkeypatch, _isolate_environment):
    """Applies to every test here, so that no URL setting points to a real provider."""
    with closing(FakeProviderServer(clock.get_time)) as server:
        for name in URL_SETTINGS:
            monkeypatch.setenv(f"SMOGCAST_{name.upper()}", server.url)
        monkeypatch.setenv("SMOGCAST_OPENAQ_KEY", API_KEY)
        monkeypatch.setenv("SMOGCAST_PURPLEAIR_KEY", API_KEY)
        yield server


class FeedDriver:
    """Replaces `FeedRunner`: polls synchronously, and only when a test calls `poll`."""

    def __init__(self, clock, redis_url):
        self.clock, self.feeds, self._contexts, self._read_count = clock, [], [], 0
        self.connection_settings = {"redis": redis_url, "topic_prefix": f"test-{uuid.uuid4().hex}"}
        self.settings = Settings(**self.connection_settings)
        self.bus = connect_bus(self.settings)

    def start(self, *feeds, **overrides):
        """Create the feeds with no in-memory state, as after a restart."""
        settings = Settings(**self.connection_settings, feeds=feeds, **overrides)
        connections = create_connection_manager(settings, lock_timeout_seconds=None)
        self.context = FeedContext(settings, connections, self.clock)
        self._contexts.append(self.context)
        self.publisher = ReadingPublisher(self.context)
        self.feeds = create_configured_feeds(self.context)

    def poll(self, after_seconds=0):
        self.clock.wait(after_seconds)
        for feed in self.feeds:
            for updates in feed.poll():
                self.publisher.publish_updates(updates)
        return self.read_new_events()

    def read_new_events(self):
        """Return the events on the readings topic since the previous call."""
        events = read_topic_events(self.bus, READINGS)
        new_events, self._read_count = events[self._read_count :], len(events)
        return new_events

    def close(self):
        for resource in [*self.feeds, *self._contexts, self.bus]:
            resource.close()


@pytest.fixture
def driver(clock, redis_url):
    with closing(FeedDriver(clock, redis_url)) as driver:
        yield driver


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as entries:
        yield entries
