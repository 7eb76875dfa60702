"""The model input that the stream, the backtest and training all build."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Final, Self

import numpy as np

from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array, select_columns
from smogcast.domain.sensor_faults import FaultCauseArray
from smogcast.domain.sensor_health import screen_windows
from smogcast.domain.spatial.grid import REGION_SHAPE
from smogcast.domain.spatial.sectors import RING_RADII_KM, SECTOR_RINGS
from smogcast.domain.variables import POLLUTANTS, VARIABLES, WEATHER_VARIABLES
from smogcast.domain.weather import PAST_WEATHER_HOURS

RING_INPUT_NAMES: Final = tuple(f"region.{ring}" for ring in ("here", *RING_RADII_KM))


def list_weather_inputs(variables: Sequence[str]) -> list[str]:
    return [f"forecast.{name}" for name in variables if name not in POLLUTANTS]


def list_input_names(variables: Sequence[str]) -> list[str]:
    """Name the inputs of a model that reads `variables`. Manifests store these names."""
    return [*variables, *list_weather_inputs(variables), *RING_INPUT_NAMES]


def _create_nan_mask(names: Sequence[str], retained_names: Collection[str]) -> FloatArray:
    return np.array([1 if name in retained_names else np.nan for name in names], np.float32)


@dataclass(frozen=True)
class InputBatch:
    """Everything that is known at the origin of each sample. Missing values are NaN."""

    origins: IntArray
    windows: FloatArray
    """(samples, hours, variables), oldest hour first, ending at the origin."""
    weather: FloatArray
    """(samples, leads, weather variables): the weather forecast available at the origin."""
    past_weather: FloatArray
    """(samples, PAST_WEATHER_HOURS, weather variables): what the provider forecast for the hours
    up to the origin."""
    coordinates: FloatArray
    """(samples, 2): the station's latitude and longitude in degrees."""
    region: FloatArray
    """(samples, sectors, station count and features), one hour before the origin."""
    fault_causes: FaultCauseArray
    """(samples, VARIABLES): the `FaultCause` of each sensor at the origin."""
    stuck_counts: IntArray
    """(samples, VARIABLES): the number of hours that were masked as stuck."""
    variables: tuple[str, ...] = VARIABLES
    """The columns of `windows`. Those that are not pollutants are the columns of `weather`."""

    @classmethod
    def from_windows(
        cls,
        origins: IntArray,
        windows: FloatArray,
        weather: FloatArray,
        region: FloatArray | None = None,
        past_weather: FloatArray | None = None,
        coordinates: FloatArray | None = None,
    ) -> Self:
        """Mask faulty values in `windows`, in place. Omitted inputs are NaN."""
        if region is None:
            region = create_nan_array(len(origins), *REGION_SHAPE)
        if past_weather is None:
            past_weather = create_nan_array(
                len(origins), PAST_WEATHER_HOURS, len(WEATHER_VARIABLES)
            )
        if coordinates is None:
            coordinates = create_nan_array(len(origins), 2)
        findings = screen_windows(windows, region)
        return cls(origins, windows, weather, past_weather, coordinates, region, *findings)

    def __len__(self) -> int:
        return len(self.origins)

    def select_rows(self, rows: IntArray) -> Self:
        """Return the samples at the indices `rows`. No copy if they are all samples, in order."""
        if np.array_equal(rows, np.arange(len(self))):
            return self
        arrays = {name: value[rows] for name, value in vars(self).items() if name != "variables"}
        return replace(self, **arrays)

    def select_inputs(self, variables: tuple[str, ...], trained_inputs: Collection[str]) -> Self:
        """Return a batch with the columns `variables`, and NaN for inputs not in `trained_inputs`.

        The weights of an input that was missing or constant in training are still random.
        """
        weather_names = list_weather_inputs(variables)
        available_names = list_weather_inputs(self.variables)
        windows = select_columns(self.windows, self.variables, variables)
        weather = select_columns(self.weather, available_names, weather_names)
        past_weather = select_columns(self.past_weather, available_names, weather_names)
        region = self.region
        if any(name not in trained_inputs for name in list_input_names(variables)):
            windows = windows * _create_nan_mask(variables, trained_inputs)
            weather_mask = _create_nan_mask(weather_names, trained_inputs)
            weather, past_weather = weather * weather_mask, past_weather * weather_mask
            region = region * _create_nan_mask(RING_INPUT_NAMES, trained_inputs)[SECTOR_RINGS, None]
        return replace(
            self,
            windows=windows,
            weather=weather,
            past_weather=past_weather,
            region=region,
            variables=variables,
        )
