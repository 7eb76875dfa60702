"""An HTTP client that observes rate limits, retries with backoff and redacts its API key."""

import gzip
import io
import logging
import re
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from threading import Lock
from typing import Any, Final, NamedTuple

import httpx
import structlog
from pydantic import SecretStr

from smogcast.domain.timestamps import HOUR
from smogcast.producers.feeds.base import MINUTE, Clock
from smogcast.producers.feeds.errors import FeedError, PermanentFeedError

log = structlog.get_logger()
logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs URLs, which may contain a key.

MAX_ATTEMPTS: Final = 4
MAX_RESPONSE_SECONDS: Final = 120
MAX_RESPONSE_BYTES: Final = 50_000_000


class HttpResponse(NamedTuple):
    status: int
    headers: httpx.Headers
    body: bytes


class HttpClient:
    """`rate_limits` maps a period in seconds to the maximum number of requests in it."""

    def __init__(
        self,
        name: str,
        url: SecretStr,
        clock: Clock,
        rate_limits: Mapping[int, int],
        api_key: SecretStr | None = None,
        max_wait_seconds: float = HOUR,
    ) -> None:
        self.name, self.api_key = name, api_key.get_secret_value() if api_key else None
        self._clock, self._limits, self._max_wait_seconds = clock, rate_limits, max_wait_seconds
        self._client = httpx.Client(
            base_url=url.get_secret_value(),
            headers={"User-Agent": "smogcast"},
            timeout=httpx.Timeout(30, connect=10),
            follow_redirects=api_key is None,  # A redirect would leak the key to another host.
        )
        self._request_times: deque[float] = deque(maxlen=max(rate_limits.values(), default=0))
        self._blocked_until, self._throttled_count, self._rate_limit_lock = 0.0, 0, Lock()
        self._is_failing = False

    def fetch[T](
        self, path: str, parse: Callable[[HttpResponse], T], cost: int = 1, **options: Any
    ) -> T:
        """GET `path` as `cost` requests, and `parse` the response. `options` go to httpx.

        Retries network errors, 408, 429, 5xx and a ValueError from `parse`, then raises FeedError.
        Raises PermanentFeedError for other statuses, and FeedError if the rate limit would delay
        the request by more than `max_wait_seconds`.
        """
        # During an outage, only the first request is retried.
        attempt_count, self._is_failing = 1 if self._is_failing else MAX_ATTEMPTS, False
        for attempt in range(1, attempt_count + 1):
            self._acquire_rate_limit(cost)
            try:
                status, headers, body = response = self._send_request(path, options)
                self._update_rate_limit(status, headers)
                if status < 300 or status == 304:
                    return parse(response)
                is_json = "json" in headers.get("content-type", "")
                text = self._redact_key(body.decode(errors="replace"))[:200] if is_json else ""
                problem = f"returned HTTP {status}" + (f": {text}" if text else "")
                if status < 500 and status not in (408, 429):
                    raise PermanentFeedError(f"{self.name} {problem}", status, text)
            except httpx.HTTPError as error:
                problem = f"request failed ({type(error).__name__}: {self._redact_key(str(error))})"
            except ValueError:
                problem = "returned a truncated or malformed response"
            if attempt < attempt_count:
                log.warning("retrying request", service=self.name, reason=problem)
                self._clock.wait(2**attempt)
        self._is_failing = True
        raise FeedError(f"{self.name} {problem}")

    def _send_request(self, path: str, options: Mapping[str, Any]) -> HttpResponse:
        body, deadline = bytearray(), self._clock.get_time() + MAX_RESPONSE_SECONDS
        with self._client.stream("GET", path, **options) as response:
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise FeedError(f"{self.name} returned more than {MAX_RESPONSE_BYTES:,} bytes")
                if self._clock.get_time() > deadline:
                    raise httpx.ReadTimeout(f"the response took over {MAX_RESPONSE_SECONDS} s")
        return HttpResponse(response.status_code, response.headers, bytes(body))

    def _acquire_rate_limit(self, cost: int) -> None:
        with self._rate_limit_lock:
            allowed_at = self._blocked_until
            for period_seconds, max_requests in self._limits.items():
                # This many requests back is the newest one that must have left the period.
                if len(self._request_times) >= (distance := max(max_requests - cost + 1, 1)):
                    allowed_at = max(allowed_at, self._request_times[-distance] + period_seconds)
            delay = allowed_at - self._clock.get_time()
            if delay > self._max_wait_seconds:
                raise FeedError(f"{self.name} is rate limited for {delay / MINUTE:.0f} minutes")
            if delay > 10:
                log.info("waiting for the rate limit", service=self.name, seconds=round(delay))
            self._clock.wait(delay)
            self._request_times.extend([self._clock.get_time()] * cost)

    def _update_rate_limit(self, status: int, headers: httpx.Headers) -> None:
        now = self._clock.get_time()
        delay = _parse_delay(headers.get("retry-after", ""), now)
        if status == 429 or headers.get("x-ratelimit-remaining") == "0":
            # OpenAQ's reset time can be negative, and it bans clients that continue to call.
            delay = delay or _parse_delay(headers.get("x-ratelimit-reset", ""), now) or MINUTE
        self._throttled_count = self._throttled_count + 1 if status == 429 else 0
        if self._throttled_count > 1:
            delay = max(delay, MINUTE * 2 ** min(self._throttled_count - 1, 6))
        if delay:
            self._blocked_until = now + min(delay + 1, HOUR)

    def _redact_key(self, text: str) -> str:
        return text.replace(self.api_key, "***") if self.api_key else text


def decompress_body(body: bytes) -> bytes:
    """Decompress `body` if it is gzip. Raises ValueError if it is corrupt or too large."""
    if body.startswith(b"\x1f\x8b"):
        try:
            with gzip.open(io.BytesIO(body)) as file:
                body = file.read(MAX_RESPONSE_BYTES + 1)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"corrupt gzip data: {error}") from error
    if len(body) > MAX_RESPONSE_BYTES:
        raise ValueError(f"the file decompresses to more than {MAX_RESPONSE_BYTES:,} bytes")
    return body


def _parse_delay(header: str, now: float) -> float:
    """Parse seconds or an HTTP date. Return 0 if `header` is neither, or is in the past."""
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    try:
        return max(parsedate_to_datetime(header).timestamp() - now, 0)
    except ValueError:
        return 0
