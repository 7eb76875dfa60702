"""A station's latest forecasts, following renames, and the reason if it has none."""

from pydantic import Field

from smogcast.daemon.monitoring.station_diagnosis import NoForecastCause, diagnose_station
from smogcast.domain.events import Forecast
from smogcast.domain.station_controls import NO_CONTROL, list_former_ids, resolve_station_id
from smogcast.domain.variables import Pollutant
from smogcast.web.dependencies import AppContext
from smogcast.web.responses import ResponseModel


class NoForecast(ResponseModel, schema_name="NoForecast"):
    """Why the station's newest hour has no usable forecast."""

    cause: NoForecastCause
    reason: str = Field(description='Completes the sentence "The station has no forecast: ...".')


class NoForecastError(Exception):
    """The API responds with status 404 and `cause`."""

    def __init__(self, station_id: str, diagnosis: NoForecast) -> None:
        super().__init__(f"Station {station_id!r} has no forecast: {diagnosis.reason}.")
        self.cause = diagnosis.cause


class StationForecasts:
    def __init__(self, context: AppContext, station_id: str) -> None:
        self._context, controls = context, context.state_reader.read_controls()
        self.station_id = resolve_station_id(controls, station_id)
        self.all_ids = [self.station_id, *list_former_ids(controls, self.station_id)]
        self._is_obsolete = controls.get(self.station_id, NO_CONTROL).status != "active"

    def read_stored(self, pollutant: Pollutant) -> bytes | None:
        """Return the latest message, even if the station was retired or reset since."""
        payload, *former = self._context.state_reader.read_forecasts(self.all_ids, pollutant)
        if payload or not any(former):
            return payload
        # The new id has no forecast of its own until its next reading.
        forecasts = map(Forecast.model_validate_json, filter(None, former))
        forecast = max(forecasts, key=lambda forecast: forecast.origin)
        return forecast.model_copy(update={"station": self.station_id}).model_dump_json().encode()

    def read_latest(self, pollutant: Pollutant) -> bytes:
        """Raises NoForecastError."""
        if not self._is_obsolete and (payload := self.read_stored(pollutant)):
            return payload
        pending = NoForecast(cause="awaiting_reading", reason="its first forecast is in progress")
        raise NoForecastError(self.station_id, self.find_missing_cause(pollutant) or pending)

    def find_missing_cause(self, pollutant: Pollutant) -> NoForecast | None:
        reader, settings = self._context.state_reader, self._context.settings
        diagnosis = diagnose_station(reader, settings, self.station_id, pollutant)
        return NoForecast(cause=diagnosis.cause, reason=diagnosis.reason) if diagnosis else None
