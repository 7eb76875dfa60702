"""Computes bulletins straight from files of readings, without a server."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

import numpy as np
import structlog

from smogcast.application.inputs import Inputs, truncate_readings
from smogcast.application.offline_data import OfflineData, read_offline_data
from smogcast.application.reading_selection import select_recent_readings, select_usable_readings
from smogcast.daemon.alerter.bulletins import create_bulletin
from smogcast.daemon.alerter.forecast_buffer import MAX_FORECAST_AGE_SECONDS
from smogcast.daemon.alerter.snapshot import Snapshot
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.errors import InsufficientDataError
from smogcast.domain.event_time import get_corroborated_max
from smogcast.domain.events import Forecast
from smogcast.domain.stations import group_stations_by_area
from smogcast.forecasting.data.history import History
from smogcast.forecasting.inference.offline import generate_latest_forecasts
from smogcast.model_store.model_directory import (
    load_predictor,
    read_manifest,
    select_model_directory,
)
from smogcast.runtime.settings import Settings

log = structlog.get_logger()
DEFAULT_AREA = "All stations"


def compute_bulletins(
    inputs: Inputs, settings: Settings, area: str | None, end_time: datetime | None
) -> list[Bulletin]:
    """Return the bulletin of `area`, or of each, from the readings up to `end_time`.

    If no station in the files has an area, they form one, named `area`.
    Raises InsufficientDataError if there is no bulletin.
    """
    data = read_offline_data(inputs, settings.load_stations())
    by_station: dict[str, list[Forecast]] = defaultdict(list)
    for forecast in _generate_forecasts(inputs, data, settings, data.resolve_end_time(end_time)):
        by_station[forecast.station].append(forecast)
    sites = {name: site for name, site in data.stations.sites.items() if name in by_station}
    areas = group_stations_by_area(sites) or {area or DEFAULT_AREA: tuple(sorted(by_station))}
    if area and area not in areas:
        raise InsufficientDataError(
            f"area={area!r} has no forecast. The areas: {', '.join(areas)}."
        )
    bulletins = []
    for name in [area] if area else areas:
        forecasts = [forecast for station in areas[name] for forecast in by_station[station]]
        if bulletin := _create_latest_bulletin(name, forecasts, settings):
            bulletins.append(bulletin)
        else:
            log.warning("no bulletin: the index lacks a healthy sensor's forecast", area=name)
    if not bulletins:
        raise InsufficientDataError(f"No area has the forecasts that index={settings.index} needs.")
    return bulletins


def _generate_forecasts(
    inputs: Inputs, data: OfflineData, settings: Settings, end_time: int | None
) -> Iterator[Forecast]:
    """Yield the latest forecasts of each pollutant that both the index and the files have."""
    readings, stations = data
    own_pollutant = read_manifest(settings.model).pollutant if settings.model else None
    model_paths = {
        name: select_model_directory(settings.model if name == own_pollutant else None, name)
        for name in settings.get_index().pollutants
        if name in readings and readings[name].notna().any()
    }
    horizon = max((read_manifest(path).horizon for path in model_paths.values()), default=0)
    weather, errors = inputs.load_weather(readings, horizon), []
    for pollutant, path in model_paths.items():
        try:
            usable = truncate_readings(select_usable_readings(readings, pollutant), end_time)
            history = History(select_recent_readings(usable, pollutant), pollutant)
            payloads = generate_latest_forecasts(load_predictor(path), history, weather, stations)
            yield from map(Forecast.model_validate_json, payloads)
        except InsufficientDataError as error:
            errors.append(error)
            log.warning("skipped pollutant", pollutant=pollutant, reason=str(error))
    if len(errors) == len(model_paths):
        message = f"The files have none of the pollutants of index={settings.index}."
        raise errors[0] if errors else InsufficientDataError(message)


def _create_latest_bulletin(
    area: str, forecasts: Sequence[Forecast], settings: Settings
) -> Bulletin | None:
    origins = [int(forecast.origin.timestamp()) for forecast in forecasts]
    pairs = list(zip(forecasts, origins, strict=True))
    latest = np.array(list(dict(sorted((f.station, value) for f, value in pairs)).values()))
    # Of three or more stations, one that is far ahead of the others is misdated.
    limit = get_corroborated_max(latest) + MAX_FORECAST_AGE_SECONDS if len(latest) > 2 else np.inf
    origin = int(latest[latest <= limit].max())
    current = [f for f, value in pairs if 0 <= origin - value <= MAX_FORECAST_AGE_SECONDS]
    snapshot = Snapshot(origin, current, settings)
    today = snapshot.dates[0]  # The date of lead 1, which may be after that of `origin`.
    return create_bulletin(area, snapshot, today, settings.bulletin_hour, int(time.time()))
