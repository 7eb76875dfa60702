"""A person's changes: overriding a bulletin's category, and cancelling an alert."""

from collections.abc import Callable
from datetime import date
from typing import Annotated, Final, Literal

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field
from tenacity import retry, retry_if_result, stop_after_delay, wait_fixed

from smogcast.daemon.alerter.commands import create_cancel_message, create_override_message
from smogcast.domain.alerts import Alert, Author, Intervention, Note
from smogcast.domain.bulletins import Bulletin
from smogcast.streaming.records import Message
from smogcast.web.dependencies import AppContext, ContextDep

router = APIRouter()

APPLY_TIMEOUT_SECONDS: Final = 20


class CancellationRequest(BaseModel, extra="forbid"):
    id: str = Field(max_length=64, description="The id of the episode, or of any of its messages.")
    author: Author
    note: Note


class OverrideRequest(BaseModel, extra="forbid"):
    area: str
    day: Literal["today", "tomorrow"] | date = Field(
        description="A local day that the latest bulletin covers."
    )
    category: Annotated[str, Field(description="One of the bulletin's `categories`.")]
    author: Author
    note: Note


def _send_and_wait[T](
    context: AppContext, command: Message, find_result: Callable[[], T | None]
) -> T:
    with context.connections.use_bus() as bus:
        bus.send([command])
    result = retry(
        retry=retry_if_result(lambda result: result is None),
        stop=stop_after_delay(APPLY_TIMEOUT_SECONDS),
        wait=wait_fixed(0.1),
        retry_error_callback=lambda _: None,
    )(find_result)()
    if result is None:
        raise HTTPException(504, "The command is queued, but no alerter has applied it yet.")
    return result


@router.post("/overrides", name="override")
def override_category(context: ContextDep, request: OverrideRequest) -> Bulletin:
    """Override a day's category in an area's latest bulletin, and return the new revision."""
    consumer, area = context.alert_consumer, request.area
    if (bulletin := consumer.get_bulletins().get_bulletin(area)) is None:
        raise HTTPException(404, f"Area {area[:128]!r} has no bulletin.")
    intervention = Intervention.create(request.author, request.note)
    try:
        command = create_override_message(bulletin, request.day, request.category, intervention)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None

    def find_revision() -> Bulletin | None:
        revised = consumer.get_bulletins().get_bulletin(area, bulletin.date)
        return revised if revised and revised.has_override(intervention) else None

    return _send_and_wait(context, command, find_revision)


@router.post("/cancellations", name="cancel")
def cancel_alert(context: ContextDep, request: CancellationRequest) -> Alert:
    """Cancel an open pollution alert, and return the episode's closing message."""
    consumer, episode_id = context.alert_consumer, request.id.partition("-")[0]
    if (alert := consumer.get_cache().get_last_message(episode_id)) is None:
        raise HTTPException(404, f"No open or recent alert has the id {request.id!r}.")
    try:
        command = create_cancel_message(alert, Intervention.create(request.author, request.note))
    except ValueError as error:
        raise HTTPException(409, str(error)) from None

    def find_closing_message() -> Alert | None:
        last = consumer.get_cache().get_last_message(episode_id)
        return last if last and not last.is_open else None

    return _send_and_wait(context, command, find_closing_message)
