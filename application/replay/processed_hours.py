"""Turns the hours that the forecaster has already passed into backfill."""

from contextlib import closing
from typing import Final

import structlog

from smogcast.application.factories import create_connection_manager
from smogcast.domain.errors import ConfigurationError, SmogcastError
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, format_timestamp, to_unix_seconds
from smogcast.domain.variables import POLLUTANTS
from smogcast.producers.replay.plan import ReplayPlan
from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import TransientConnectionError
from smogcast.streaming.state.reader import StateReader

log = structlog.get_logger()
_ORIGIN_RULE: Final = "a station is forecast only from hours after its latest origin"


class ProcessedHours:
    """As backfill, processed hours still correct the windows and the archive."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._is_redis_available = settings, True
        self._reading_count = self._station_count = 0
        self._has_live_hours, self._example = False, ""

    def mark_as_backfill(self, plan: ReplayPlan) -> ReplayPlan:
        readings = plan.readings
        if readings.empty or (origins := self._read_origins(plan.stations)) is None:
            return plan
        # (readings, pollutants): the reading's time, or 0 where it lacks the pollutant.
        times = readings[list(POLLUTANTS)].notna().mul(to_unix_seconds(readings["time"]), axis=0)
        end_times = times.groupby(readings["station"]).max().loc[list(origins)].to_numpy().tolist()
        processed_until = {
            station: _get_processed_time(origins[station], station_end_times)
            for station, station_end_times in zip(origins, end_times, strict=True)
        }
        new_plan, has_pollutant = plan.skip_processed(processed_until), times.any(axis=1).to_numpy()
        is_live = has_pollutant & ~new_plan.get_backfill_mask()
        self._has_live_hours |= bool(is_live.any())
        if not (is_processed := has_pollutant & ~is_live & ~plan.get_backfill_mask()).any():
            return plan
        stations = readings["station"][is_processed].unique()
        self._reading_count += int(is_processed.sum())
        self._station_count += len(stations)
        self._example = (
            f"{stations[0]} has reached {format_timestamp(processed_until[stations[0]])}"
        )
        return new_plan

    def log_warning(self) -> None:
        if self._reading_count:
            effect = "some hours get no" if self._has_live_hours else "no hour gets a"
            log.warning(
                f"{effect} forecast: {_ORIGIN_RULE}. They are sent as backfill, so corrections "
                "apply. To forecast them again, use `smogcast backtest` or `smogcast demo --data`",
                readings=self._reading_count,
                stations=self._station_count,
                example=self._example,
            )

    def _read_origins(self, stations: list[str]) -> dict[str, list[int]] | None:
        if not self._is_redis_available:
            return None
        settings = self._settings
        try:
            if settings.kafka and not settings.redis:  # A Kafka producer needs no access to Redis.
                raise ConfigurationError("SMOGCAST_REDIS is not set")
            with closing(create_connection_manager(settings)) as connections:
                return StateReader(connections, settings.namespace).read_confirmed_origins(stations)
        except (SmogcastError, TransientConnectionError) as error:
            log.info(f"cannot read the latest origins; {_ORIGIN_RULE}", reason=str(error))
            self._is_redis_available = False
            return None


def _get_processed_time(origins: list[int], end_times: list[int]) -> int:
    """An hour stays live while it is in the window and any pollutant lacks its forecast."""
    lagging = [origin for origin, end in zip(origins, end_times, strict=True) if end > origin]
    return max(min(lagging, default=max(origins)), max(origins) - WINDOW_HOURS * HOUR)
