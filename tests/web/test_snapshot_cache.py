"""The cache of a large network's snapshot."""

from types import SimpleNamespace

import pytest

from helpers.polling import wait_until
from smogcast.streaming.errors import TransientConnectionError
from smogcast.web import snapshot_cache
from smogcast.web.snapshot_cache import MIN_CACHED_STATION_COUNT, SnapshotCache


class Network:
    def __init__(self, station_count):
        self.station_count, self.checksum = station_count, 1

    def create_snapshot(self):
        if self.checksum is None:
            raise TransientConnectionError("Redis is unreachable.")
        return SimpleNamespace(station_ids=range(self.station_count), checksum=self.checksum)


def create_cache(station_count=MIN_CACHED_STATION_COUNT):
    """Return a network that has changed since the cache last read it, and the cache."""
    network = Network(station_count)
    (cache := SnapshotCache(network.create_snapshot)).get_snapshot()
    network.checksum = 2
    return network, cache


def test_small_network_is_not_cached():
    _, cache = create_cache(MIN_CACHED_STATION_COUNT - 1)
    assert cache.get_snapshot().checksum == 2


def test_cache_hit_schedules_refresh_that_changes_checksum(monkeypatch):
    monkeypatch.setattr(snapshot_cache, "REFRESH_DELAY_SECONDS", 0.01)
    _, cache = create_cache()
    assert cache.get_snapshot().checksum == 1
    wait_until(lambda: cache.get_checksum() == 2)


def test_only_repeated_request_is_rendered_by_refresh(monkeypatch):
    monkeypatch.setattr(snapshot_cache, "REFRESH_DELAY_SECONDS", 0.5)
    (_, cache), calls = create_cache(), []

    def get_response(url):
        return cache.get_response(url, lambda item: calls.append((url, item.checksum)) or url)

    assert [*map(get_response, ["overview", "search", "overview"])] == [
        "overview",
        "search",
        "overview",
    ]
    wait_until(lambda: cache.get_checksum() == 2)
    get_response("overview")
    assert calls[:3] == [("overview", 1), ("search", 1), ("overview", 2)]
    assert ("search", 2) not in calls


def test_expired_snapshot_is_not_served(monkeypatch):
    monkeypatch.setattr(snapshot_cache, "MAX_AGE_SECONDS", 0)
    _, cache = create_cache()
    assert cache.get_snapshot().checksum == 2


def test_failed_refresh_is_reported_by_next_request(monkeypatch):
    monkeypatch.setattr(snapshot_cache, "REFRESH_DELAY_SECONDS", 0.01)
    network, cache = create_cache()
    network.checksum = None
    cache.get_snapshot()
    wait_until(lambda: cache.get_checksum() == 0)
    with pytest.raises(TransientConnectionError):
        cache.get_snapshot()
