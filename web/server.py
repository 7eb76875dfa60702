"""The listening socket, and a uvicorn server that limits connections and slow clients."""

import asyncio
import ipaddress
import resource
import socket
import time
from operator import attrgetter
from threading import Event
from typing import Any, Final

import h11
import structlog
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from smogcast.domain.errors import ConfigurationError
from smogcast.runtime.settings.web import DEFAULT_PORT, WebSettings

log = structlog.get_logger()
ACCEPT_BATCH_SIZE: Final = 16
LISTEN_BACKLOG: Final = 2048
MAX_CONNECTIONS: Final = 512
IDLE_TIMEOUT_SECONDS: Final = 10
"""The maximum wait for the next byte of a request."""
REQUEST_TIMEOUT_SECONDS: Final = 120
"""The maximum time to receive one complete request."""
SEND_TIMEOUT_SECONDS: Final = 120
"""The maximum wait for a client to read more of a response."""
MAX_UNSENT_BYTES: Final = 64 * 2**20


def format_url(host: str, port: int) -> str:
    """Return the URL at which a local browser reaches a server that is bound to `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def resolve_bind_address(settings: WebSettings) -> tuple[socket.AddressFamily, str]:
    """Raises ConfigurationError if `host` is unresolvable, or not loopback and without a token."""
    try:
        family, *_, address = socket.getaddrinfo(settings.host, 0, type=socket.SOCK_STREAM)[0]
    except OSError, UnicodeError:
        message = f"Cannot resolve SMOGCAST_HOST={settings.host!r}. Use an address like 127.0.0.1."
        raise ConfigurationError(message) from None
    if not settings.has_token and not ipaddress.ip_address(address[0]).is_loopback:
        raise ConfigurationError(
            f"SMOGCAST_HOST={settings.host!r} is not a loopback address, so the API needs a token. "
            "Set SMOGCAST_TOKEN, for example to the output of `openssl rand -hex 16`."
        )
    return family, str(address[0])


def create_listening_socket(settings: WebSettings) -> socket.socket:
    """Bind `port`, or raise ConfigurationError. Only the default port falls back to a free one."""
    family, host = resolve_bind_address(settings)
    port = DEFAULT_PORT if settings.port is None else settings.port
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if settings.port is None:
            log.warning("default port is unavailable, using a free port", port=port)
            return create_listening_socket(settings.model_copy(update={"port": 0}))
        reason = str(error.strerror).partition(" (")[0]
        raise ConfigurationError(
            f"The API cannot listen on {settings.host} port {port}: {reason}. Stop the process "
            "that uses the port, or change SMOGCAST_PORT or SMOGCAST_HOST."
        ) from None
    # Accepted sockets inherit this. Nagle's algorithm would delay each response body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_connection_limit() -> int:
    """Reserves half of the file descriptors for Redis, Kafka and the archive."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_unlimited = soft_limit == resource.RLIM_INFINITY
    return MAX_CONNECTIONS if is_unlimited else min(MAX_CONNECTIONS, soft_limit // 2)


class LimitedConnection(H11Protocol):
    """At the limit, evicts the most idle connection, so that idle sockets cannot block probes."""

    connections: set[Any]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.active_at = self._request_started_at = time.monotonic()
        self._unsent_bytes = 0
        super().connection_made(transport)
        if len(self.connections) > get_connection_limit():
            candidates = filter(LimitedConnection.is_waiting_for_client, self.connections)
            min(candidates, key=attrgetter("active_at")).abort_connection()

    def data_received(self, data: bytes) -> None:
        self.active_at = time.monotonic()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self.active_at = self._request_started_at = time.monotonic()
        super().on_response_complete()

    def is_waiting_for_client(self) -> bool:
        return self._is_receiving() or self.transport.get_write_buffer_size() > 0

    def has_timed_out(self, now: float) -> bool:
        """Must be called periodically, because it also samples the write buffer's progress."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes != self._unsent_bytes or not self.is_waiting_for_client():
            self.active_at, self._unsent_bytes = now, unsent_bytes
        timeout = SEND_TIMEOUT_SECONDS if unsent_bytes else IDLE_TIMEOUT_SECONDS
        return now - self.active_at > timeout or (
            self._is_receiving() and now - self._request_started_at > REQUEST_TIMEOUT_SECONDS
        )

    def abort_connection(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

    def _is_receiving(self) -> bool:
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY)


def abort_slow_connections(connections: set[Any]) -> None:
    """Abort timed-out connections, then the most idle ones beyond `MAX_UNSENT_BYTES` in total."""
    now, total_bytes = time.monotonic(), 0
    for connection in [connection for connection in connections if connection.has_timed_out(now)]:
        connection.abort_connection()
    for connection in sorted(connections, key=attrgetter("active_at"), reverse=True):
        unsent_bytes = connection.transport.get_write_buffer_size()
        if unsent_bytes and total_bytes > MAX_UNSENT_BYTES:
            connection.abort_connection()
        total_bytes += unsent_bytes


class _Server(uvicorn.Server):
    stop: Event

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio uses `backlog` as both the kernel's queue length and its accept batch size. A
        # batch takes file descriptors before the connection limit applies, so it must be small.
        for listener in sockets or ():
            listener.listen(LISTEN_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        abort_slow_connections(self.server_state.connections)
        return await super().on_tick(counter) or self.stop.is_set()


def serve_http(app: ASGIApp, listener: socket.socket, stop: Event) -> None:
    """Serve `app` on `listener`. Blocks until `stop` is set."""
    config = uvicorn.Config(
        app,
        http=LimitedConnection,
        backlog=ACCEPT_BATCH_SIZE,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    server.stop = stop
    server.run([listener])
