"""Sends one alert or bulletin: by signed webhook, or to chat and mail through Apprise."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Final

import httpx
from standardwebhooks import Webhook

from smogcast.domain.alerts import Alert, parse_alerts, parse_events
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.errors import ConfigurationError
from smogcast.runtime.settings.alerts import Receiver
from smogcast.streaming.records import Record
from smogcast.streaming.topics import BULLETINS

REQUEST_TIMEOUT_SECONDS: Final = 10
type Notification = Alert | Bulletin
type Sender = Callable[[Notification], None]
"""Blocks until the receiver has accepted the notification, or raises DeliveryError."""


class FailureScope(Enum):
    ALERT = auto()
    """The receiver refused this alert's content. A retry would fail again."""
    RECEIVER = auto()
    """The receiver is unreachable or overloaded. Any alert would fail."""
    UNKNOWN = auto()
    """Either of these. The response to another alert distinguishes them."""


SCOPE_BY_HTTP_STATUS: Final = {
    **dict.fromkeys((400, 413, 422), FailureScope.ALERT),
    **dict.fromkeys((408, 429, 502, 503, 504), FailureScope.RECEIVER),
}


class DeliveryError(Exception):
    """The receiver did not accept the alert. `reason` must not contain its URL, a secret."""

    def __init__(self, reason: str, scope: FailureScope, retry_after_seconds: float = 0) -> None:
        super().__init__(reason)
        self.scope, self.retry_after_seconds = scope, retry_after_seconds


def parse_notifications(topic: str, records: Iterable[Record]) -> Iterator[Notification]:
    """Yield the events in `records` of the alerts or the bulletins topic."""
    return parse_events(Bulletin, records) if topic == BULLETINS else parse_alerts(records)


def _create_webhook_sender(url: httpx.URL, keys: Sequence[bytes]) -> Sender:
    client, signers = httpx.Client(timeout=REQUEST_TIMEOUT_SECONDS), [Webhook(key) for key in keys]

    def send(event: Notification) -> None:
        body, now = event.model_dump_json(), datetime.now(UTC).replace(microsecond=0)
        headers = {
            "webhook-id": event.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signer.sign(event.id, now, body) for signer in signers),
            "idempotency-key": event.id,
            "content-type": "application/json",
            "user-agent": "smogcast",
        }
        try:
            # Streamed, so that the response body is never read.
            with client.stream("POST", url, content=body.encode(), headers=headers) as response:
                retry_after = response.headers.get("retry-after", "")
        except httpx.RemoteProtocolError as error:  # A handler that crashes closes the connection.
            raise DeliveryError(type(error).__name__, FailureScope.UNKNOWN) from None
        except httpx.HTTPError as error:
            raise DeliveryError(type(error).__name__, FailureScope.RECEIVER) from None
        if not response.is_success:
            scope = SCOPE_BY_HTTP_STATUS.get(response.status_code, FailureScope.UNKNOWN)
            delay_seconds = float(retry_after if retry_after.isdecimal() else 0)
            raise DeliveryError(f"HTTP {response.status_code}", scope, delay_seconds)

    return send


def _create_apprise_sender(url: str) -> Sender:
    from apprise import Apprise, NotifyFormat, NotifyType

    services = Apprise()
    # With several services, each retry for one would send a duplicate to the others.
    if not services.add(url) or len(services) != 1:
        raise ValueError

    def send(event: Notification) -> None:
        notify_type = NotifyType.SUCCESS if event.status == "cleared" else NotifyType.WARNING
        if isinstance(event, Bulletin):
            notify_type = NotifyType.INFO
        # Apprise escapes markup, but a station named @everyone would still notify a whole channel.
        texts = event.headline, event.description
        title, body = (text.replace("@", "@\N{ZERO WIDTH SPACE}") for text in texts)
        if not services.notify(body, title, notify_type, NotifyFormat.TEXT):
            raise DeliveryError("Apprise notification failed", FailureScope.UNKNOWN)

    return send


def create_sender(name: str, receiver: Receiver) -> Sender:
    """Return the sender of `receivers.<name>`. Raises ConfigurationError for an invalid URL."""
    secret_url = receiver.webhook or receiver.apprise
    url = secret_url.get_secret_value() if secret_url else ""
    try:
        if receiver.webhook:
            return _create_webhook_sender(httpx.URL(url), receiver.get_signing_keys())
        return _create_apprise_sender(url)
    except ValueError, httpx.InvalidURL:
        expected = "a valid webhook URL" if receiver.webhook else "the Apprise URL of one service"
        raise ConfigurationError(f"Setting receivers.{name} requires {expected}.") from None
