"""Lists, resends or discards undelivered alerts. The rows' keys are public column names."""

from collections.abc import Collection, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from smogcast.application.factories import connect_bus, create_redis_client
from smogcast.application.lifecycle import UsageError
from smogcast.daemon.delivery.dead_letters import DeadLetter, DeadLetterStore, count_dead_letters
from smogcast.daemon.delivery.redelivery import DeadLetterIndex, resend_letters
from smogcast.daemon.delivery.senders import create_sender
from smogcast.domain.timestamps import format_timestamp
from smogcast.runtime.settings import Settings
from smogcast.streaming.topics import ALERTS, BULLETINS


class Filter(NamedTuple):
    """A field that is None or empty matches everything."""

    receivers: Collection[str] | None
    station_ids: Collection[str] | None
    alert_ids: Collection[str] | None


def list_alerts(settings: Settings, selection: Filter, discard: bool) -> Iterator[dict[str, Any]]:
    """Yield a row for each selected alert, and then remove it if `discard`."""
    for receiver, store, index, letters in _select_letters(settings, selection, to_resend=False):
        for letter in index.sort_letters(letters):
            alert = index.alerts.get(letter.alert_id)
            yield {"receiver": receiver, "id": letter.alert_id, "station": letter.station} | {
                "rule": alert and alert.series[1],
                "status": alert and alert.status,
                "published": format_timestamp(letter.published_at),
                "expires": alert and format_timestamp(int(alert.expires.timestamp())),
                "superseded_by": index.superseded_by.get(letter.alert_id),
                "reason": letter.reason,
            }
        if discard:
            store.remove([letter.alert_id for letter in letters])


def resend_alerts(
    settings: Settings, selection: Filter, include_superseded: bool
) -> Iterator[dict[str, Any]]:
    """Resend each selected alert, and yield a row with its `ResendOutcome`."""
    for receiver, store, index, letters in _select_letters(settings, selection, to_resend=True):
        send = create_sender(receiver, settings.get_delivery_channels()[receiver].receiver)
        results = resend_letters(letters, index, store, send, include_superseded=include_superseded)
        for letter, outcome, detail in results:
            row = {"receiver": receiver, "id": letter.alert_id, "station": letter.station}
            yield row | {"outcome": outcome, "detail": detail}


def _select_letters(
    settings: Settings, selection: Filter, *, to_resend: bool
) -> Iterator[tuple[str, DeadLetterStore, DeadLetterIndex, list[DeadLetter]]]:
    with closing(create_redis_client(settings)) as client, closing(connect_bus(settings)) as bus:
        counts = count_dead_letters(client, settings)
        if unknown := set(selection.receivers or ()) - counts.keys():
            raise UsageError(f"unknown receiver {min(unknown)!r}; known: {sorted(counts)}")
        receivers = selection.receivers or counts.keys()
        names = [name for name, count in counts.items() if count and name in receivers]
        if to_resend and (unconfigured := set(names) - settings.get_delivery_channels().keys()):
            raise UsageError(
                f"receivers.{min(unconfigured)} is not in the settings. Use the daemon's "
                "settings, or select other receivers with --receiver"
            )
        for name in names:
            store = DeadLetterStore(client, settings.namespace, name)
            letters = store.list_entries()
            selected = [
                letter
                for letter in letters
                if (not selection.station_ids or letter.station in selection.station_ids)
                and (not selection.alert_ids or letter.alert_id in selection.alert_ids)
            ]
            topic = BULLETINS if name.endswith(f".{BULLETINS}") else ALERTS
            with closing(bus.follow_topic(topic, from_start=True)) as follower:
                yield name, store, DeadLetterIndex(letters, follower, topic), selected
