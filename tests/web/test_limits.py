"""Limits on connections, requests in progress and query parameters."""

import json
import resource
import socket
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from helpers.commands import build_cli_environment
from helpers.polling import wait_until
from helpers.synthetic_data import format_hour
from helpers.web import create_api_client, get_from_root, is_api_alive, serve_api
from smogcast.application.factories import create_redis_client
from smogcast.streaming.servers.server_process import LOOPBACK, find_free_port

BODY_BYTES = 8_000_000
READING = {"station": "a", "time": format_hour(0), "pm25": 10}


def create_post_head(body_bytes):
    return (
        "POST /api/v1/readings HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Type: application/json\r\nContent-Length: {body_bytes}\r\n\r\n"
    ).encode()


def open_socket(stack, port, data=b""):
    connection = stack.enter_context(socket.create_connection((LOOPBACK, port), timeout=20))
    connection.sendall(data)
    return connection


def get_health_status(client):
    with suppress(httpx.TransportError):
        url = client.base_url.join("/health")
        return httpx.get(url, timeout=8, trust_env=False).status_code


def is_closed_by_server(connection):
    try:
        while connection.recv(2**20):
            pass
    except ConnectionError:
        pass
    except TimeoutError:
        return False
    return True


@pytest.fixture
def api_process(spawn, streams_settings, tmp_path):
    """Yields an API process limited to 1,024 file descriptors, a client and the log path."""
    port, log_path = find_free_port(), tmp_path / "api.log"
    original_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, original_limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, original_limits[1]))
        log_file = stack.enter_context(log_path.open("w"))
        process = spawn(
            "run",
            "--role",
            "api",
            env=build_cli_environment(streams_settings, port=port),
            stderr=log_file,
        )
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, original_limits[1]))
        client = stack.enter_context(create_api_client(port))
        wait_until(lambda: is_api_alive(client))
        yield psutil.Process(process.pid), client, log_path


def test_health_responds_with_1100_idle_sockets(api_process):
    _, client, log_path = api_process
    with ExitStack() as stack:
        for _ in range(1100):
            open_socket(stack, client.base_url.port)
        assert get_health_status(client) == 200
        assert client.post("readings", json=READING).status_code == 202
    assert log_path.stat().st_size < 2000


def test_unfinished_posts_use_bounded_memory(api_process):
    process, client, log_path = api_process
    initial_bytes = process.memory_info().rss
    unfinished_request = create_post_head(BODY_BYTES) + b" " * (BODY_BYTES - 1)
    with ExitStack() as stack:
        for _ in range(100):
            open_socket(stack, client.base_url.port, unfinished_request)
        assert process.memory_info().rss - initial_bytes < 200 * 2**20
        assert get_health_status(client) == 200
        assert client.post("readings", json=READING).status_code == 202
    large_body = json.dumps(READING).encode().ljust(BODY_BYTES)
    headers = {"Content-Type": "application/json"}
    wait_until(lambda: client.post("readings", content=large_body, headers=headers).is_success)
    assert log_path.stat().st_size < 2000


@pytest.mark.parametrize(
    "request_start",
    [b"", b"GET /health HT", create_post_head(100) + b"{"],
    ids=["idle", "head", "body"],
)
def test_stalled_request_is_closed(streams_settings, monkeypatch, request_start):
    monkeypatch.setattr("smogcast.web.server.IDLE_TIMEOUT_SECONDS", 0.3)
    with serve_api(streams_settings) as client, ExitStack() as stack:
        assert is_closed_by_server(open_socket(stack, client.base_url.port, request_start))


def test_request_sent_byte_by_byte_is_closed(streams_settings, monkeypatch):
    monkeypatch.setattr("smogcast.web.server.REQUEST_TIMEOUT_SECONDS", 0.5)
    with serve_api(streams_settings) as client, ExitStack() as stack:
        connection = open_socket(stack, client.base_url.port, create_post_head(BODY_BYTES))
        with pytest.raises(ConnectionError):
            wait_until(lambda: connection.sendall(b" "), 30)


def test_client_that_reads_no_response_is_closed(streams_settings, monkeypatch):
    monkeypatch.setattr("smogcast.web.server.SEND_TIMEOUT_SECONDS", 0.5)
    requests = b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1000

    def is_open_on_server():
        sockets = psutil.Process().net_connections()
        return any(candidate.raddr == connection.getsockname() for candidate in sockets)

    with serve_api(streams_settings) as client, ExitStack() as stack:
        connection = open_socket(stack, client.base_url.port, requests)
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not is_open_on_server(), 30)


def test_idle_event_stream_stays_open_and_counts_as_read(streams_settings, monkeypatch):
    monkeypatch.setattr("smogcast.web.server.IDLE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("smogcast.web.routes.events.KEEP_ALIVE_SECONDS", 1.5)
    with serve_api(streams_settings) as client, client.stream("GET", "events") as stream:
        chunks = stream.iter_raw()
        assert next(chunks) == next(chunks)
        monkeypatch.setattr("smogcast.web.middleware.MAX_READS", 1)
        response = client.get("indices")
        assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
        assert get_from_root(client, "/health").status_code == 200
        assert client.post("readings", json=READING).status_code == 202


def test_redis_connection_pool_is_bounded(streams_settings):
    with create_redis_client(streams_settings) as client:
        assert client.connection_pool.max_connections == 64


def test_every_api_route_rejects_unknown_query_parameters(streams_settings):
    with serve_api(streams_settings) as client:
        paths = get_from_root(client, "/openapi.json").json()["paths"]
        operations = [
            (method, path, operation)
            for path, methods in paths.items()
            for method, operation in methods.items()
            if path.startswith("/api/")
        ]
        assert len(operations) >= 18
        for method, path, operation in operations:
            parameters = operation.get("parameters", ())
            valid_names = sorted(
                parameter["name"] for parameter in parameters if parameter["in"] == "query"
            )
            with client.stream(method, client.base_url.join(f"{path}?polutant=o3&x=")) as response:
                assert response.status_code == 422, path
                assert json.loads(response.read())["detail"] == (
                    "Unknown query parameters: polutant, x. "
                    f"Valid parameters: {', '.join(valid_names) or 'none'}."
                )


def test_only_list_parameters_may_be_repeated(streams_settings):
    with serve_api(streams_settings) as client:
        response = client.get("forecasts/latest?station=a&station=b")
        assert response.status_code == 422
        assert response.json()["detail"] == "station: expected one value, got 2."
        with client.stream("GET", "events?station=a&station=b&topic=alerts") as stream:
            assert stream.status_code == 200
