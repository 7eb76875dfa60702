"""Reads the daemon's bulletins and alerts, and submits a person's changes."""

import time
from collections.abc import Generator
from contextlib import closing
from datetime import date
from itertools import batched
from typing import Final

from pydantic import ValidationError

from smogcast.application.factories import connect_bus
from smogcast.application.lifecycle import UsageError
from smogcast.archive.archive import Archive
from smogcast.daemon.alerter.commands import create_cancel_message, create_override_message
from smogcast.domain.alerts import Alert, Intervention, parse_alerts, parse_events
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.errors import SmogcastError, format_validation_error
from smogcast.domain.events import Event
from smogcast.domain.stations import group_stations_by_area
from smogcast.runtime.settings import Settings
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Message
from smogcast.streaming.topics import ALERTS, BULLETINS
from smogcast.web.alerts.cache import AlertCache

APPLY_TIMEOUT_SECONDS: Final = 30
READ_BATCH_SIZE: Final = 1000


def read_bulletins(settings: Settings, area: str | None, day: date | None) -> list[Bulletin]:
    """Return the last revision of the bulletin of `day`, or the latest, for `area` or for each."""
    archived = []
    if day:
        areas = [area] if area else group_stations_by_area(settings.load_stations().sites)
        archive = Archive(settings.archive_directory)
        events = (event for name in areas for event in archive.read_bulletins(name, day))
        archived = list(map(Bulletin.model_validate_json, events))
    with closing(connect_bus(settings)) as bus:
        return _select_bulletins([*archived, *_read_topic(bus)], area, day)


def override_category(
    settings: Settings, area: str, day: str, category: str, author: str, note: str
) -> Bulletin:
    """Override a day of the area's latest bulletin. Return the revision once it is published."""
    intervention = _create_intervention(author, note)
    with closing(connect_bus(settings)) as bus:
        (bulletin,) = _select_bulletins(_read_topic(bus), area, None)
        try:
            command = create_override_message(bulletin, day, category, intervention)
        except ValueError as error:
            raise UsageError(str(error)) from None
        revisions = _send_and_follow(bus, command, BULLETINS, Bulletin)
        with closing(revisions):
            return next(revised for revised in revisions if revised.has_override(intervention))


def read_open_alerts(settings: Settings) -> list[Alert]:
    """Return the last message of each open episode, newest first."""
    cache = AlertCache()
    with closing(connect_bus(settings)) as bus:
        for records in batched(bus.read_history(ALERTS), READ_BATCH_SIZE, strict=False):
            cache.add_records(records)
    return cache.list_open()


def cancel_alert(settings: Settings, alert_id: str, author: str, note: str) -> Alert:
    """Cancel the episode of `alert_id`, and return its closing message once it is published."""
    intervention, episode_id = _create_intervention(author, note), alert_id.partition("-")[0]
    with closing(connect_bus(settings)) as bus:
        history = [a for a in parse_alerts(bus.read_history(ALERTS)) if a.episode == episode_id]
        if not history:
            raise SmogcastError(f"No alert has the id {alert_id[:64]!r}. See `smogcast alerts`.")
        try:
            command = create_cancel_message(history[-1], intervention)
        except ValueError as error:
            raise SmogcastError(f"Cannot cancel: {error}.") from None
        with closing(_send_and_follow(bus, command, ALERTS, Alert)) as alerts:
            return next(a for a in alerts if a.episode == episode_id and not a.is_open)


def _create_intervention(author: str, note: str) -> Intervention:
    try:
        return Intervention.create(author, note)
    except ValidationError as error:
        raise UsageError(format_validation_error(error)) from None


def _read_topic(bus: Bus) -> list[Bulletin]:
    return list(parse_events(Bulletin, bus.read_history(BULLETINS)))


def _select_bulletins(
    bulletins: list[Bulletin], area: str | None, day: date | None
) -> list[Bulletin]:
    selected = {b.area: b for b in bulletins if area in (None, b.area) and day in (None, b.date)}
    if not selected:
        areas = ", ".join(sorted({bulletin.area for bulletin in bulletins})[:20])
        subject = f" for area {area!r}" * bool(area) + f" of {day}" * bool(day)
        hint = "Stations need an `area` in the stations file, and a forecast after `bulletin_hour`."
        raise SmogcastError(
            f"There is no bulletin{subject}. {f'Areas with bulletins: {areas}.' if areas else hint}"
        )
    return [selected[name] for name in sorted(selected)]


def _send_and_follow[E: Event](
    bus: Bus, command: Message, topic: str, event_type: type[E]
) -> Generator[E]:
    """Send `command`, and yield the new events of `topic`. Raises SmogcastError at the timeout."""
    with closing(bus.follow_topic(topic, from_start=False)) as follower:
        bus.send([command])
        deadline = time.monotonic() + APPLY_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            yield from parse_events(event_type, follower.poll(0.5))
    raise SmogcastError(
        f"The command is queued, but no alerter applied it within {APPLY_TIMEOUT_SECONDS} s. "
        "Check `smogcast status`."
    )
