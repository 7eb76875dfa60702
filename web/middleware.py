"""ASGI middleware for access control and for limits on the requests in progress."""

import base64
import re
import secrets
from collections import Counter
from contextlib import suppress
from typing import Final

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from smogcast.runtime.settings.web import WebSettings

LOOPBACK_HOST: Final = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
CONTENT_POLICY = b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
SECURITY_HEADERS: Final = [
    (b"content-security-policy", CONTENT_POLICY),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-cache"),
]
RETRY_HEADERS: Final = {"Retry-After": "5"}
READ_METHODS: Final = ("GET", "HEAD")
MAX_READS: Final = 128
MAX_WRITES: Final = 256
"""The sum with `MAX_READS` is below the connection limit, which leaves room for `/health`."""
MAX_BODY_BYTES_IN_FLIGHT: Final = 64 * 2**20
SMALL_BODY_BYTES: Final = 64 * 2**10
"""A body up to this size is accepted even if `MAX_BODY_BYTES_IN_FLIGHT` is exceeded."""


def _parse_token(authorization: str) -> bytes:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":  # Most feed readers support no other scheme.
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip().encode() if scheme.lower() == "bearer" else b""


def _matches_token(credentials: bytes, token: SecretStr | None) -> bool:
    return token is not None and secrets.compare_digest(
        credentials, token.get_secret_value().encode()
    )


class AuthenticationMiddleware:
    """Requires a token on paths with one of `prefixes` or, if none is set, a loopback `Host`.

    Every method but READ_METHODS requires the full `token` on any path, so routes need no check.
    """

    def __init__(self, app: ASGIApp, settings: WebSettings, prefixes: tuple[str, ...]) -> None:
        self._app, self._settings, self._prefixes = app, settings, prefixes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                names = {name for name, _ in message["headers"]}  # A route may set its own policy.
                defaults = (header for header in SECURITY_HEADERS if header[0] not in names)
                message["headers"] = [*message["headers"], *defaults]
            await send(message)

        await (self._get_error_response(scope) or self._app)(scope, receive, send_with_headers)

    def _get_error_response(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        is_write = scope["method"] not in READ_METHODS
        if not self._settings.has_token:
            # Prevents DNS rebinding: a rebound page still sends its own host name.
            if not LOOPBACK_HOST.fullmatch(headers.get("host", "")):
                detail = "Use localhost or 127.0.0.1, or set SMOGCAST_TOKEN to allow other hosts."
                return JSONResponse({"detail": detail}, 403)
        elif is_write or scope["path"].startswith(self._prefixes):
            credentials = _parse_token(headers.get("authorization", ""))
            can_write = _matches_token(credentials, self._settings.token)
            if not (can_write or _matches_token(credentials, self._settings.read_token)):
                detail = "Send the token as `Authorization: Bearer TOKEN`."
                return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
            if is_write and not can_write:
                detail = f"{scope['method']} requires `token`; `read_token` permits GET and HEAD."
                return JSONResponse({"detail": detail}, 403)
        # Prevents CSRF: browsers add these headers to every write, and the dashboard only reads.
        is_browser = "origin" in headers or "sec-fetch-site" in headers
        if is_browser and is_write:
            detail = f"{scope['method']} with an Origin or Sec-Fetch-Site header is forbidden."
            return JSONResponse({"detail": detail}, 403)
        return None


class RequestLimitMiddleware:
    """Responds with 503 above a limit. Runs on the event loop only, so it needs no lock."""

    def __init__(self, app: ASGIApp, exempt_path: str) -> None:
        self._app, self._exempt_path = app, exempt_path
        self._request_counts: Counter[str] = Counter()
        self._bytes_in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_read = scope["method"] in READ_METHODS
        kind, limit = ("read", MAX_READS) if is_read else ("write", MAX_WRITES)
        if self._request_counts[kind] >= limit and scope["path"] != self._exempt_path:
            detail = f"{limit} {kind} requests are already in progress. Retry later."
            await JSONResponse({"detail": detail}, 503, RETRY_HEADERS)(scope, receive, send)
            return
        body_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal body_bytes
            message = await receive()
            chunk_bytes = len(message.get("body", b""))
            body_bytes += chunk_bytes
            self._bytes_in_flight += chunk_bytes
            if body_bytes > SMALL_BODY_BYTES and self._bytes_in_flight > MAX_BODY_BYTES_IN_FLIGHT:
                mebibytes = MAX_BODY_BYTES_IN_FLIGHT // 2**20
                detail = f"Request bodies in progress exceed {mebibytes} MiB. Retry later."
                raise HTTPException(503, detail, RETRY_HEADERS)
            return message

        self._request_counts[kind] += 1
        try:
            await self._app(scope, receive_within_limit, send)
        finally:
            self._request_counts[kind] -= 1
            self._bytes_in_flight -= body_bytes
