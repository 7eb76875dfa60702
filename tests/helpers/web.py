"""Runs the API on a loopback socket, and creates synthetic forecasts for it to serve."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from threading import Event

import httpx
from prometheus_client.parser import text_string_to_metric_families

from helpers.polling import wait_until
from helpers.synthetic_data import create_forecast_payload, get_hour_timestamp
from smogcast.application.supervisor import run_roles
from smogcast.streaming.records import Message
from smogcast.streaming.servers.server_process import find_free_port
from smogcast.streaming.topics import FORECASTS

TOKEN = "a-token-for-the-tests"
SPECIAL_STATION_IDS = [
    "<script>",
    "=1+1",
    "顺义",
    '<img src=x onerror="alert(1)">',
    "../a/b?c=d&e#f",
]
CURRENT_HOUR = (int(time.time()) - get_hour_timestamp(0)) // 3600
"""The current hour, counted from `synthetic_data.START_TIME`."""


def create_api_client(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1/", timeout=60, trust_env=False)


def get_from_root(client, path):
    return client.get(client.base_url.join(path))


def is_api_alive(client):
    with suppress(httpx.ConnectError):
        return get_from_root(client, "/health").is_success


def scrape_metrics(client):
    """Return the samples, keyed by "NAME LABEL_VALUE..." without the `smogcast_` prefix."""
    response = get_from_root(client, "/metrics").raise_for_status()
    return {
        " ".join([sample.name.removeprefix("smogcast_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }


@contextmanager
def run_in_thread(function, stop):
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function)
        try:
            yield
        finally:
            stop.set()
        future.result()


@contextmanager
def serve_api(settings, *roles, **overrides):
    """Run the API and `roles`, with `overrides` applied to `settings`. Yields a client."""
    stop = Event()
    settings = settings.model_copy(update={"port": find_free_port()} | overrides)
    with ThreadPoolExecutor(1) as executor, create_api_client(settings.port) as client:
        future = executor.submit(run_roles, ["api", *roles], settings, stop)
        try:
            wait_until(lambda: future.done() or is_api_alive(client))
            yield client
        finally:
            stop.set()
            future.result()


def create_current_forecast(station, median, hour=CURRENT_HOUR, issued_at=None, pollutant="pm25"):
    fields = json.loads(
        create_forecast_payload(station, hour, median, spread=1, pollutant=pollutant)
    )
    fields["issued_at"] = issued_at or datetime.now(UTC).isoformat()
    return Message(FORECASTS, station.encode(), json.dumps(fields).encode())


def publish_forecasts(bus, client, *forecasts):
    """Send `forecasts`, and wait until the API serves the last one of each series."""
    bus.send(forecasts)
    values = {(item.key, json.loads(item.value)["pollutant"]): item.value for item in forecasts}
    for (key, pollutant), value in values.items():
        query = {"station": key.decode(), "pollutant": pollutant}
        wait_until(lambda: client.get("forecasts/latest", params=query).content == value)  # noqa: B023


def fetch_all_items(client, path, **parameters):
    page = client.get(path, params=parameters).json()
    items = page["items"]
    while page["next"]:
        page = get_from_root(client, page["next"]).json()
        items += page["items"]
    assert len(items) == page["total"]
    return items
