"""Bulletins as JSON, as text and as a page."""

import time
from datetime import date
from typing import Annotated, Any, Final, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import HTMLResponse, PlainTextResponse

from smogcast.domain.bulletin_text import format_bulletin
from smogcast.domain.bulletins import Bulletin
from smogcast.web.alerts.bulletin_page import CONTENT_POLICY, render_bulletin_page
from smogcast.web.dependencies import ContextDep
from smogcast.web.responses import Page, PaginationDep

router = APIRouter()

WITH_TEXT: Final[dict[int | str, Any]] = {200: {"content": {"text/html": {}, "text/plain": {}}}}


@router.get("/bulletins", name="bulletins")
def list_bulletins(context: ContextDep, pagination: PaginationDep) -> Page[Bulletin]:
    """List each area's latest bulletin."""
    return pagination.paginate_items(context.alert_consumer.get_bulletins().list_latest())


@router.get("/bulletins/{area:path}", name="bulletin", response_model=Bulletin, responses=WITH_TEXT)
def get_bulletin(
    context: ContextDep,
    area: str,
    day: Annotated[date | None, Query(alias="date", description="Defaults to the latest.")] = None,
    output_format: Annotated[Literal["json", "text", "html"], Query(alias="format")] = "json",
) -> Bulletin | Response:
    """Get the last revision of an area's bulletin."""
    bulletin = context.alert_consumer.get_bulletins().get_bulletin(area, day)
    if bulletin is None and day:
        revisions = context.archive.read_bulletins(area, day)
        bulletin = Bulletin.model_validate_json(revisions[-1]) if revisions else None
    if bulletin is None:
        raise HTTPException(404, f"Area {area[:128]!r} has no bulletin{f' of {day}' * bool(day)}.")
    if output_format == "html":
        page = render_bulletin_page(bulletin, time.time())
        return HTMLResponse(page, headers={"Content-Security-Policy": CONTENT_POLICY})
    return PlainTextResponse(format_bulletin(bulletin)) if output_format == "text" else bulletin
