"""The application's shared state, and the request parameters that several routes accept."""

from collections.abc import Mapping, Sequence
from functools import partial
from threading import BoundedSemaphore, Event
from typing import Annotated, Final, Literal, cast, get_origin

from fastapi import Depends, HTTPException, Query, Request, params
from fastapi.dependencies.utils import get_flat_params

from smogcast.daemon.monitoring.system_status import SystemReader
from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.stations import Site
from smogcast.domain.variables import Pollutant
from smogcast.runtime.settings import Settings
from smogcast.streaming.connection_manager import ConnectionManager
from smogcast.web.alerts.cache import AlertConsumer
from smogcast.web.snapshot import NetworkSnapshot
from smogcast.web.snapshot_cache import SnapshotCache

MAX_EVENT_STREAMS: Final = 16
MAX_REPORTED_NAMES: Final = 10
MAX_REPORTED_NAME_LENGTH: Final = 40


class AppContext(SystemReader):
    """The state that all requests share. The caller runs `alert_consumer` in a thread."""

    def __init__(self, settings: Settings, connections: ConnectionManager, stop: Event) -> None:
        super().__init__(settings, connections)
        self.stop = stop
        self.alert_consumer = AlertConsumer()
        self.event_stream_slots = BoundedSemaphore(MAX_EVENT_STREAMS)
        self.snapshots = SnapshotCache(
            partial(NetworkSnapshot, self.state_reader, settings.stale_hours)
        )
        self._stations = settings.load_stations()

    def get_sites(self) -> Mapping[str, Site]:
        self._stations.refresh()
        return self._stations.sites


async def _get_context(request: Request) -> AppContext:
    return cast(AppContext, request.app.state.context)


ContextDep = Annotated[AppContext, Depends(_get_context)]


async def _resolve_index(
    context: ContextDep,
    index: Annotated[str | None, Query(description="Defaults to the `index` setting.")] = None,
) -> AirQualityIndex:
    try:
        return context.settings.get_index(index)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


IndexDep = Annotated[AirQualityIndex, Depends(_resolve_index)]
FormatQuery = Annotated[Literal["json", "csv"], Query(alias="format")]
PollutantQuery = Annotated[
    Pollutant | None, Query(description="Rate only this pollutant. By default all are rated.")
]
StationQuery = Annotated[str, Query(min_length=1, max_length=128, description="The station id.")]


async def check_query_parameters(request: Request) -> None:
    """Raise a 422 for an unknown or wrongly repeated parameter, which FastAPI would ignore."""
    if not (query := request.query_params):
        return
    annotations = {
        field.alias: field.field_info.annotation
        for field in get_flat_params(request.scope["route"].dependant)
        if isinstance(field.field_info, params.Query)
    }
    if unknown_names := [name for name in query if name not in annotations]:
        reported = (name[:MAX_REPORTED_NAME_LENGTH] for name in unknown_names[:MAX_REPORTED_NAMES])
        hint = f"Valid parameters: {', '.join(sorted(annotations)) or 'none'}."
        raise HTTPException(422, f"Unknown query parameters: {', '.join(reported)}. {hint}")
    for name in query:
        value_count = len(query.getlist(name))
        if value_count > 1 and get_origin(annotations[name]) not in (Sequence, list):
            raise HTTPException(422, f"{name}: expected one value, got {value_count}.")
