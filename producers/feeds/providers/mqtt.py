"""Sensors that publish to an MQTT broker."""

import secrets
from collections import Counter
from collections.abc import Iterator
from functools import partial
from threading import Event, Lock
from typing import Any, Final
from urllib.parse import unquote, urlsplit

import structlog
from paho.mqtt.client import Client, ConnectFlags, MQTTMessage, topic_matches_sub
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from smogcast.domain.timestamps import HOUR
from smogcast.producers.feeds.base import BaseFeed, UpdateBatch
from smogcast.producers.feeds.context import FeedContext
from smogcast.producers.feeds.errors import FeedError, PermanentFeedError
from smogcast.producers.feeds.payload_parser import MissingTimestampError, PayloadParser
from smogcast.producers.feeds.sample_buffer import Sample, SampleBuffer
from smogcast.producers.feeds.sample_queue import SampleQueue
from smogcast.runtime.settings.feeds import MqttFeed

log = structlog.get_logger()

BACKLOG_SECONDS: Final = 10
"""A message that arrives this soon after a session resumes may have been queued for hours."""
CLOSE_HOURS_INTERVAL_SECONDS: Final = 20
SUBSCRIBE_TIMEOUT_SECONDS: Final = 15
MAX_LOGGED_TOPICS: Final = 1000
"""Per hour. Further invalid messages are only counted."""


class MqttSubscriber(BaseFeed):
    poll_interval_seconds = 1

    def __init__(self, config: MqttFeed, context: FeedContext) -> None:
        self.name, self._config, self._settings = config.name, config, context.settings
        self._store, self._clock = context.store, context.clock
        self._parser = PayloadParser(config, context.clock)
        self._buffer = SampleBuffer(config.name, context, config.sample_seconds)
        self._queue = SampleQueue(self._buffer, context.clock, self._expect_backlog)
        self._client: Client | None = None
        self._refusal: str | None = None
        self._handshake_done, self._is_subscribed = Event(), False
        self._backlog_until, self._hours_closed_at = 0.0, 0.0
        self._drops_logged_at, self._logged_topics = context.clock.get_time(), set[str]()
        self._lock = Lock()
        """Guards the next two attributes, which the client's thread also changes."""
        self._connection_number = 0
        self._drop_counts: Counter[str] = Counter()

    def poll(self) -> Iterator[UpdateBatch]:
        now, broker = self._clock.get_time(), self._config.broker
        if self._drop_counts["queue_full"] or now >= self._drops_logged_at + HOUR:
            self._log_drop_counts()
        self._queue.flush()
        if now >= self._hours_closed_at + CLOSE_HOURS_INTERVAL_SECONDS:
            yield from self._buffer.close_hours(now)
            self._hours_closed_at = now
        if self._client is None:
            self._handshake_done.clear()
            self._client = self._connect_client()
            self._queue.start_writer()
            self._handshake_done.wait(SUBSCRIBE_TIMEOUT_SECONDS)
        if refusal := self._refusal:
            self.close()
            raise PermanentFeedError(f"The MQTT broker at {broker} refused {refusal}")
        if not self._is_subscribed:
            raise FeedError(f"Not connected to the MQTT broker at {broker}; retrying.")

    def close(self) -> None:
        self._queue.stop_writer()
        try:
            try:
                self._queue.flush()  # While the acknowledgements can still be sent.
            finally:
                if client := self._client:
                    client.disconnect()
                    client.loop_stop()
                self._client, self._refusal, self._is_subscribed = None, None, False
            self._queue.flush()
        finally:
            self._log_drop_counts()
            if len(self._queue):
                log.error("messages not stored", feed=self.name, count=len(self._queue))

    def _log_drop_counts(self) -> None:
        with self._lock:
            counts, self._drop_counts, self._logged_topics = self._drop_counts, Counter(), set()
        self._drops_logged_at = self._clock.get_time()
        if counts:
            log.warning("dropped messages", feed=self.name, **counts)

    def _expect_backlog(self) -> None:
        self._backlog_until = self._clock.get_time() + BACKLOG_SECONDS

    def _send_ack(self, client: Client, connection_number: int, packet_id: int, qos: int) -> None:
        with self._lock:
            # On a later connection, `packet_id` may belong to a message that is not yet stored.
            if connection_number == self._connection_number:
                client.ack(packet_id, qos)

    def _connect_client(self) -> Client:
        url = urlsplit(self._config.url.get_secret_value())
        # The broker queues messages for this client id while no daemon is connected.
        session = self._store.get_fields(self.name).get("session")
        session = session or f"smogcast{secrets.token_hex(7)}"
        self._store.update_fields(self.name, {"session": session})
        client = Client(CallbackAPIVersion.VERSION2, session, clean_session=False, manual_ack=True)
        if url.username:
            secret = self._settings.mqtt_password
            password = secret.get_secret_value() if secret else None
            client.username_pw_set(unquote(url.username), unquote(url.password or "") or password)
        if uses_tls := url.scheme == "mqtts":
            client.tls_set()
        client.on_connect, client.on_subscribe = self._on_connect, self._on_subscribe
        client.on_message, client.on_disconnect = self._on_message, self._on_disconnect
        client.reconnect_delay_set(1, 30)
        try:
            client.connect(url.hostname or "", url.port or (8883 if uses_tls else 1883))
        except OSError as error:
            broker = self._config.broker
            raise FeedError(f"Cannot connect to the MQTT broker at {broker}: {error}") from None
        client.loop_start()  # The client's thread reconnects automatically.
        return client

    # The methods below run on the client's thread.

    def _on_connect(
        self, client: Client, _: Any, flags: ConnectFlags, reason: ReasonCode, __: Any
    ) -> None:
        if reason.is_failure:
            self._refusal = f"the connection: {reason}. Check the user name and the password."
            self._handshake_done.set()
            return
        self._backlog_until = 0
        if flags.session_present:
            self._expect_backlog()
        client.subscribe([(topic, 1) for topic in self._config.topics])

    def _on_subscribe(self, _: Any, __: Any, ___: int, codes: list[ReasonCode], ____: Any) -> None:
        if any(code.is_failure for code in codes):
            self._refusal = f"the subscription to {', '.join(self._config.topics)}."
        else:
            self._is_subscribed = True
            log.info("subscribed", broker=self._config.broker, topics=self._config.topics)
        self._handshake_done.set()

    def _on_disconnect(self, _: Any, __: Any, ___: Any, reason: ReasonCode, ____: Any) -> None:
        self._is_subscribed = False
        with self._lock:
            self._connection_number += 1
        if reason.is_failure and not self._refusal:
            log.warning("reconnecting", broker=self._config.broker, reason=str(reason))

    def _on_message(self, client: Client, _: Any, message: MQTTMessage) -> None:
        sample, acknowledge, qos = self._parse_message(message), None, message.qos
        if qos:
            acknowledge = partial(self._send_ack, client, self._connection_number, message.mid, qos)
        if (sample or acknowledge) and not self._queue.put(sample, acknowledge):
            self._count_drop("queue_full")

    def _parse_message(self, message: MQTTMessage) -> Sample | None:
        """Return None, and count the message as dropped, if it is invalid."""
        topic, now = message.topic, self._clock.get_time()
        is_live = not message.retain and now >= self._backlog_until
        try:
            data = bytes(message.payload)
            key, station = self._parse_topic(topic, is_object=data.lstrip().startswith(b"{"))
            return self._parser.parse_payload(data, now, is_live=is_live, key=key, station=station)
        except MissingTimestampError:
            self._count_drop("no_timestamp")
        except Exception as error:  # An exception would terminate the client's thread.
            self._count_drop("unusable")
            topic, logged_topics = topic[:200], self._logged_topics
            if topic not in logged_topics and len(logged_topics) < MAX_LOGGED_TOPICS:
                logged_topics.add(topic)
                log.warning("skipped message", topic=topic, reason=str(error))
        return None

    def _count_drop(self, cause: str) -> None:
        with self._lock:
            self._drop_counts[cause] += 1

    def _parse_topic(self, topic: str, *, is_object: bool) -> tuple[str, str]:
        """Return the key of a bare number, and the default station id, which may be empty."""
        levels, key_index, station = topic.split("/"), -1, ""
        is_state = levels[-1] == "state" and "state" not in self._config.fields
        if is_state and len(levels) > 1 and not is_object:
            key_index = len(levels) - 2
            if levels[-3:-2] == ["sensor"]:  # ESPHome's PREFIX/sensor/NAME/state.
                station = "-".join(levels[:-3])
        for pattern in self._config.topics:
            if "+" in (wildcards := pattern.split("/")) and topic_matches_sub(pattern, topic):
                index = wildcards.index("+")
                # In such a topic, only a level of PREFIX identifies the device.
                if not station or index < key_index - 1:
                    station = levels[index]
                break
        return levels[key_index], station
