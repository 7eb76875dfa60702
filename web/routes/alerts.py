"""Alerts as JSON, as CAP 1.2 messages and as an Atom feed."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response

from smogcast.domain.alerts import Alert
from smogcast.domain.station_controls import assign_areas, list_former_ids
from smogcast.web.alerts import cap
from smogcast.web.dependencies import ContextDep
from smogcast.web.responses import Page, PaginationDep
from smogcast.web.routes import bulletins, overrides

router = APIRouter(tags=["alerts"])
router.include_router(bulletins.router)
router.include_router(overrides.router)


@router.get("/alerts", name="alerts")
def list_alerts(
    context: ContextDep,
    pagination: PaginationDep,
    station: str | None = None,
    area: Annotated[str | None, Query(description="An area's and its stations' alerts.")] = None,
    history: Annotated[bool, Query(description="List recent messages of every status.")] = False,
) -> Page[Alert]:
    """List the last message of each open episode, newest first."""
    cache = context.alert_consumer.get_cache()
    alerts = cache.list_recent() if history else cache.list_open()
    if station is not None:
        station_ids = {station, *list_former_ids(context.state_reader.read_controls(), station)}
        alerts = [alert for alert in alerts if not alert.area and alert.station in station_ids]
    if area is not None:
        listed = context.get_sites()  # Includes the retired and former ids of earlier alerts.
        current = assign_areas(listed, context.state_reader.read_controls())
        members = {key for key, site in (*listed.items(), *current.items()) if site.area == area}
        alerts = [a for a in alerts if (a.area.name == area if a.area else a.station in members)]
    return pagination.paginate_items(alerts)


@router.get("/alerts.atom", name="feed", response_class=Response)
def get_atom_feed(context: ContextDep, request: Request) -> Response:
    """Get an Atom feed of the CAP messages that have not expired."""
    now, alerts_url = datetime.now(UTC), request.url_for("alerts")
    document = cap.render_atom_feed(
        context.alert_consumer.get_cache().list_unexpired(now.timestamp()),
        context.settings.cap_sender,
        str(request.url_for("feed")),
        lambda alert: f"{alerts_url}/{alert.id}.cap",
        now,
    )
    return Response(document, media_type=cap.ATOM_MEDIA_TYPE)


@router.get("/alerts/{message}.cap", name="cap", response_class=Response)
def get_cap_message(context: ContextDep, message: str) -> Response:
    """Get the alert with the id `message` in CAP 1.2."""
    if (alert := context.alert_consumer.get_cache().get_alert(message)) is None:
        raise HTTPException(404, f"No open or recent alert has the id {message!r}.")
    document = cap.render_cap_message(
        alert, context.settings.cap_sender, context.settings.available_indices
    )
    return Response(document, media_type=cap.CAP_MEDIA_TYPE)
