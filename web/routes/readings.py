"""Readings: publishing them over HTTP, a station's stored window, and rejected messages."""

import json
from collections import Counter
from itertools import islice
from threading import Lock
from typing import Annotated, Any, Final

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from smogcast.domain.events import Reading, Rejection, WeatherForecast, parse_message
from smogcast.domain.rejections import InvalidMessageError
from smogcast.domain.station_controls import NO_CONTROL, resolve_station_id
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, format_timestamp
from smogcast.domain.variables import VARIABLES
from smogcast.streaming.records import Message
from smogcast.streaming.state.forecast_summaries import get_rejection_station
from smogcast.streaming.topics import READINGS
from smogcast.web.dependencies import AppContext, ContextDep, FormatQuery, StationQuery
from smogcast.web.responses import WITH_CSV, Page, PaginationDep, ResponseModel, create_csv_response

router = APIRouter()

MAX_BODY_BYTES: Final = 8 * 2**20
MAX_EVENTS: Final = 10_000
MAX_REPORTED_ERRORS: Final = 20
JSON: Final = "application/json"
JSON_LINES: Final = "application/x-ndjson"
_EVENT_SCHEMA: Final = {"anyOf": [Reading.model_json_schema(), WeatherForecast.model_json_schema()]}
_EXAMPLE: Final = {"station": "roof", "time": "2024-01-15T08:00:00+01:00", "pm25": 41.5}
_BODY_SCHEMAS: Final = {
    JSON: {
        "schema": {"anyOf": [_EVENT_SCHEMA, {"type": "array", "items": _EVENT_SCHEMA}]},
        "example": _EXAMPLE,
    },
    JSON_LINES: {"schema": _EVENT_SCHEMA},
}
_BODY_SPEC: Final = {"requestBody": {"required": True, "content": _BODY_SCHEMAS}}
_parse_lock: Final = Lock()
"""Bounds memory: parsed JSON can take 25 times its size. Parsing holds the GIL in any case."""


class PublishResult(ResponseModel, schema_name="Accepted"):
    accepted: int


class WindowReadings(ResponseModel, schema_name="Hours"):
    station: str
    time: list[str] = Field(description="The end of each hour, oldest first.")
    values: dict[str, list[float | None]] = Field(description="By variable. Null if missing.")


class TimestampedRejection(Rejection, ResponseModel, schema_name="Rejected"):
    rejected_at: str
    station: str | None = Field(description="The message's key, if it is known.")
    station_count: int = Field(description="The number of stored rejections with that key.")


def _decode_json(text: bytes, location: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f"{location} is not JSON: {error}") from None


def _decode_events(body: bytes, media_type: str) -> list[Any]:
    if media_type == JSON:
        document = _decode_json(body, "The body")
        return document if isinstance(document, list) else [document]
    lines = enumerate(body.splitlines(), 1)
    events = (_decode_json(line, f"Line {number}") for number, line in lines if line.strip())
    return list(islice(events, MAX_EVENTS + 1))


def _parse_messages(body: bytes, media_type: str) -> list[Message]:
    events = _decode_events(body, media_type)
    if len(events) > MAX_EVENTS:
        raise HTTPException(413, f"Send at most {MAX_EVENTS:,} events in one request.")
    messages, errors = [], []
    for number, event in enumerate(events, 1):
        try:
            value = json.dumps(event, ensure_ascii=False).encode(errors="backslashreplace")
            messages.append(Message(READINGS, parse_message(value).station.encode(), value))
        except (InvalidMessageError, RecursionError) as error:
            errors.append(f"Item {number}: {error}.")
    if errors:
        summary = f"Nothing was accepted: {len(errors):,} of {len(events):,} events are invalid."
        raise HTTPException(422, " ".join([summary, *errors[:MAX_REPORTED_ERRORS]]))
    return messages


def _publish_body(context: AppContext, body: bytes, media_type: str) -> PublishResult:
    with _parse_lock:
        try:
            messages = _parse_messages(body, media_type)
        except HTTPException as error:
            raise error.with_traceback(None) from None  # The frames reference the parsed JSON.
    with context.connections.use_bus() as bus:
        bus.send(messages)
    return PublishResult(accepted=len(messages))


@router.post(
    "/readings", name="post_readings", tags=["readings"], status_code=202, openapi_extra=_BODY_SPEC
)
async def publish_readings(request: Request, context: ContextDep) -> PublishResult:
    """Publish one event, an array or JSON Lines. If any event is invalid, none is published."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    # These types need a CORS preflight, which is never granted, so other origins cannot post.
    if media_type not in _BODY_SCHEMAS:
        raise HTTPException(415, f"Content-Type is {media_type!r}. Use {JSON} or {JSON_LINES}.")
    return await run_in_threadpool(_publish_body, context, await request.body(), media_type)


@router.get(
    "/window", name="window", tags=["readings"], response_model=WindowReadings, responses=WITH_CSV
)
def get_window(
    context: ContextDep,
    station: StationQuery,
    hours: Annotated[int, Query(ge=1, le=WINDOW_HOURS)] = WINDOW_HOURS,
    output_format: FormatQuery = "json",
) -> WindowReadings | Response:
    """Get a station's newest hourly readings, with all corrections applied."""
    controls = context.state_reader.read_controls()
    station = resolve_station_id(controls, station)
    (window,) = context.state_reader.read_windows([station])
    if window is None:
        raise HTTPException(404, f"Station {station!r} has no window: that needs two readings.")
    times = [format_timestamp(window.newest_time - age * HOUR) for age in reversed(range(hours))]
    measurements = window.to_array(window.newest_time)[-hours:]
    controls.get(station, NO_CONTROL).mask_maintenance(measurements, window.newest_time)
    # Converting through text gives the shortest decimal of each float32: 41.3, not 41.29999924.
    columns = [
        [None if text == "nan" else float(text) for text in column]
        for column in measurements.T.astype(str).tolist()
    ]
    if output_format == "csv":
        rows = ([station, *row] for row in zip(times, *columns, strict=True))
        return create_csv_response(f"{station}-readings", ["station", "time", *VARIABLES], rows)
    values = dict(zip(VARIABLES, columns, strict=True))
    return WindowReadings(station=station, time=times, values=values)


@router.get("/rejected", name="rejected", tags=["service"])
def list_rejections(
    context: ContextDep,
    pagination: PaginationDep,
    station: Annotated[str | None, Query(description="An exact message key.")] = None,
    per_station: Annotated[int | None, Query(ge=1, description="Keep only the newest.")] = None,
) -> Page[TimestampedRejection]:
    """List the most recently rejected messages with their reasons, newest first."""
    entries, counts = [], Counter[str]()
    for entry in context.state_reader.list_rejections():
        counts[key := get_rejection_station(entry[0])] += 1
        if station in (None, key) and counts[key] <= (per_station or counts[key]):
            entries.append(entry)
    page = pagination.paginate_items(entries)
    names, rejections = (name for name, _ in page.items), []
    for timestamp_ms, payload in context.state_reader.read_rejections(page.items):
        # An entry that was evicted after the listing has no payload, and is skipped.
        name = next(name for name in names if int(name.partition(":")[0]) == timestamp_ms)
        rejection = TimestampedRejection(
            **Rejection.model_validate_json(payload).model_dump(),
            rejected_at=format_timestamp(timestamp_ms // 1000),
            station=(key := get_rejection_station(name)) or None,
            station_count=counts[key],
        )
        rejections.append(rejection)
    return page.replace_items(rejections)
