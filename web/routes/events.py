"""Change notification: server-sent events, and a revision number for clients that poll."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Annotated, Any, Final, Literal

from fastapi import APIRouter, Depends, HTTPException, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from fastapi.sse import format_sse_event
from pydantic import Field

from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.protocols import Follower
from smogcast.streaming.state.counters import read_counters
from smogcast.streaming.state.forecast_summaries import LATEST_STAGE
from smogcast.streaming.state.reader import STAGE_TOPICS
from smogcast.streaming.topics import FORECASTER
from smogcast.web.dependencies import ContextDep
from smogcast.web.responses import ResponseModel

router = APIRouter()

SSE_MEDIA_TYPE: Final = "text/event-stream"
WITH_SSE: Final[dict[int | str, Any]] = {200: {"content": {SSE_MEDIA_TYPE: {}}}}
IDLE_POLL_INTERVAL_SECONDS: Final = 0.2
KEEP_ALIVE_SECONDS: Final = 15
ALERTER_STAGE: Final = "alerter"
Topic = Literal["forecasts", "alerts", "rejected"]


class Activity(ResponseModel, schema_name="Activity"):
    revision: int = Field(description="Changes with each reading, forecast, alert or rejection.")
    open_alerts: int
    idle_roles: list[str] = Field(description="Roles that the API needs and no process runs.")
    alerter_running: bool = Field(description="If false, the open alerts may be out of date.")


def _open_followers(
    context: ContextDep, topic: Annotated[Sequence[Topic], Query()] = ("forecasts", "alerts")
) -> Iterator[dict[str, Follower]]:
    """Each stream has its own bus connection, so that a slow client delays no other."""
    if not context.event_stream_slots.acquire(blocking=False):
        raise HTTPException(429, "Too many event streams. Read the topics with a Kafka client.")
    with ExitStack() as stack:
        stack.callback(context.event_stream_slots.release)
        bus = stack.enter_context(closing(context.connections.connect_bus()))
        yield {
            name: stack.enter_context(closing(bus.follow_topic(name, from_start=False)))
            for name in set(topic)
        }


@router.get(
    "/events", name="events", tags=["events"], response_class=StreamingResponse, responses=WITH_SSE
)
def stream_events(
    context: ContextDep,
    followers: Annotated[dict[str, Follower], Depends(_open_followers)],
    station: Annotated[Sequence[str], Query()] = (),
) -> StreamingResponse:
    """Stream the records that are published from now on. An event's name is its topic."""
    station_keys = {station_id.encode() for station_id in station}

    def poll_topics() -> tuple[bool, bytes]:
        records = [(topic, record) for topic in followers for record in followers[topic].poll(0.01)]
        return bool(records), b"".join(
            format_sse_event(event=topic, data_str=record.value.decode(errors="replace"))
            for topic, record in records
            if not station_keys or record.key in station_keys
        )

    async def generate_chunks() -> AsyncIterator[bytes]:
        yield format_sse_event(comment="listening")
        sent_at = time.monotonic()
        with suppress(TransientConnectionError):  # Ends the stream. The client reconnects.
            while not context.stop.is_set():
                has_records, chunk = await run_in_threadpool(poll_topics)
                if chunk or time.monotonic() - sent_at > KEEP_ALIVE_SECONDS:
                    yield chunk or format_sse_event(comment="listening")
                    sent_at = time.monotonic()
                if not has_records:
                    await asyncio.sleep(IDLE_POLL_INTERVAL_SECONDS)

    headers = {"X-Accel-Buffering": "no"}
    return StreamingResponse(generate_chunks(), headers=headers, media_type=SSE_MEDIA_TYPE)


@router.get("/activity", name="activity", tags=["service"])
def get_activity(context: ContextDep) -> Activity:
    """Get a revision number that changes with each event. Cheap enough to poll."""
    reader = context.state_reader
    offset_sum = sum(sum(reader.read_offsets(stage).values()) for stage in STAGE_TOPICS)
    with context.connections.use_redis() as client:
        alerter = read_counters(client, context.settings.namespace).get(ALERTER_STAGE)
    return Activity(
        revision=offset_sum + context.alert_consumer.revision + context.snapshots.get_checksum(),
        alerter_running=bool(alerter and alerter.get_served_partitions()),
        open_alerts=context.alert_consumer.last_cache.count_open(),
        idle_roles=[stage for stage in (FORECASTER, LATEST_STAGE) if not reader.is_served(stage)],
    )
