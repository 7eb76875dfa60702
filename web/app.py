"""Assembles the routers, the dashboard's static files and the middleware into one ASGI app."""

from pathlib import Path
from typing import Final

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from smogcast.domain.errors import SmogcastError
from smogcast.domain.variables import LABELS
from smogcast.streaming.errors import TransientConnectionError
from smogcast.web.dependencies import AppContext, check_query_parameters
from smogcast.web.latest_forecasts import NoForecastError
from smogcast.web.middleware import RETRY_HEADERS, AuthenticationMiddleware, RequestLimitMiddleware
from smogcast.web.routes import (
    alerts,
    archive,
    areas,
    events,
    forecasts,
    indices,
    models,
    monitoring,
    readings,
    stations,
)

API_PREFIX: Final = "/api/v1"
STATIC_DIRECTORY: Final = Path(__file__).resolve().with_name("static")
"""Resolved, because an editable install symlinks each file and StaticFiles rejects symlinks."""


async def _handle_unavailable(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 503, RETRY_HEADERS)


async def _handle_no_forecast(request: Request, error: NoForecastError) -> JSONResponse:
    return JSONResponse({"detail": str(error), "cause": error.cause}, 404)


async def _handle_disconnect(request: Request, error: Exception) -> JSONResponse:
    """No client reads this response. Without a handler, each disconnect logs a traceback."""
    return JSONResponse({"detail": "The connection closed before the body was complete."}, 400)


async def _handle_invalid_request(request: Request, error: RequestValidationError) -> JSONResponse:
    messages = (f"{detail['loc'][1]}: {detail['msg']}" for detail in error.errors())
    return JSONResponse({"detail": "; ".join(messages)}, 422)


def create_app(context: AppContext) -> ASGIApp:
    app = FastAPI(
        title="smogcast",
        summary="48-hour air-quality forecasts. Concentrations are in µg/m³. Times end hours.",
        version="1",
        docs_url=None,  # FastAPI's documentation pages load their scripts from a CDN.
        redoc_url=None,
        max_body_size=readings.MAX_BODY_BYTES,
        exception_handlers={
            TransientConnectionError: _handle_unavailable,
            # Routes raise HTTPException for client errors, so every SmogcastError is a server
            # fault: a CorruptStateError, a ModelNotFoundError or a ConfigurationError.
            SmogcastError: _handle_unavailable,
            RequestValidationError: _handle_invalid_request,
            NoForecastError: _handle_no_forecast,
            ClientDisconnect: _handle_disconnect,
        },
    )
    app.state.context = context
    dependencies = [Depends(check_query_parameters)]
    for module in (stations, areas, indices, forecasts, readings, archive, alerts, models, events):
        app.include_router(module.router, prefix=API_PREFIX, dependencies=dependencies)
    app.include_router(monitoring.router)
    app.add_route("/docs", lambda _: RedirectResponse("./#/api"), include_in_schema=False)
    app.add_route("/variables.json", lambda _: JSONResponse(LABELS), include_in_schema=False)
    app.mount("/", StaticFiles(directory=STATIC_DIRECTORY, html=True))
    limited_app = RequestLimitMiddleware(app, exempt_path="/health")
    prefixes = API_PREFIX, monitoring.METRICS_PATH
    return AuthenticationMiddleware(limited_app, context.settings, prefixes)
