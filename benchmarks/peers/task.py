"""What every peer is given."""

from dataclasses import dataclass
from functools import cached_property

from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import HORIZON_HOURS
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History, SpatialHistory
from smogcast.forecasting.data.input_batch import InputBatch
from smogcast.forecasting.evaluation.backtest import Origins, create_input_batch


@dataclass(frozen=True)
class PeerTask:
    """A peer returns (origins, HORIZON_HOURS, quantiles) in µg/m³, from data up to each origin."""

    history: History
    weather: WeatherArchive
    stations: StationRegistry
    origins: Origins

    @cached_property
    def _spatial_history(self) -> SpatialHistory:
        return SpatialHistory(self.history, self.stations, self.origins.times)

    def create_batch(self, origins: Origins) -> InputBatch:
        """Return smogcast's own inputs at `origins`, which are some of `self.origins`."""
        inputs = self.history, self.weather, self.stations, self._spatial_history
        return create_input_batch(*inputs, origins, HORIZON_HOURS)
