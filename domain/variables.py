"""The registry of measured variables. Imports no NumPy, because `--help` lists the pollutants.

A new weather variable needs a `VariableSpec` and a `Variable` literal here, and a field in both
`Reading` and `WeatherForecast`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Final, Literal, NamedTuple, get_args

Pollutant = Literal["pm25", "pm10", "so2", "no2", "co", "o3"]
Variable = Literal[
    Pollutant, "temperature", "pressure", "dew_point", "rain", "wind_speed", "wind_direction"
]


class Conversion(NamedTuple):
    """The value in the canonical unit is `value * factor + offset`."""

    factor: float = 1
    offset: float = 0.0


class StuckRule(NamedTuple):
    """A sensor is stuck if a value above `level` repeats for `run_length` hours."""

    level: float
    run_length: int


@dataclass(frozen=True)
class VariableSpec:
    name: str
    label: str
    units: Mapping[str, Conversion]
    """The accepted units. The first is canonical, and all other fields are in that unit."""
    valid_range: tuple[float, float]
    """Inclusive. Admits wildfires and negative instrument noise, but not sentinels such as -99."""
    stuck_rules: tuple[StuckRule, ...] = ()
    """The levels exempt real constant periods: detection limits, calms, and CO in steps of 100."""
    typical_level: float | None = None
    """A pollutant's typical concentration, which scales a window without values."""
    simulation_error: tuple[float, float] = (0, 0)
    """The standard error of simulated weather at leads 0 and 48 h. For rain and wind speed it
    applies to the logarithm. For direction it is that of each wind component, in mean speeds."""
    is_accumulated: bool = False
    """Whether sub-hourly samples are summed instead of averaged."""

    @property
    def unit(self) -> str:
        return next(iter(self.units))


def _create_units(factors: Mapping[str, float]) -> dict[str, Conversion]:
    return {unit: Conversion(factor) for unit, factor in factors.items()}


def _create_gas_units(grams_per_mole: float) -> dict[str, Conversion]:
    # The US EPA's molar volume in litres, at 25 °C and 1 atm. The EU's 20 °C gives 1.7% more.
    ppb, ppm = grams_per_mole / 24.45, 1000 * grams_per_mole / 24.45
    return _MASS_UNITS | _create_units({"ppb": ppb, "ppm": ppm, "pphm": 10 * ppb})


_MASS_UNITS: Final = _create_units({"µg/m³": 1, "mg/m³": 1000})
_TEMPERATURE_UNITS: Final = {
    "°C": Conversion(),
    "°F": Conversion(5 / 9, -160 / 9),
    "K": Conversion(1, -273.15),
}
_PRESSURE_UNITS: Final = _create_units(
    {"hPa": 1, "Pa": 0.01, "kPa": 10, "mmHg": 1.333224, "inHg": 33.86389}
)
_DEPTH_UNITS: Final = _create_units({"mm": 1, "cm": 10, "in": 25.4})
_SPEED_UNITS: Final = _create_units({"m/s": 1, "km/h": 1 / 3.6, "mph": 0.44704, "kn": 1852 / 3600})

_SPECS: Final = (
    VariableSpec("pm25", "PM2.5", _MASS_UNITS, (-20, 9000),
                 (StuckRule(10, 12), StuckRule(5, 36)), typical_level=40),
    VariableSpec("pm10", "PM10", _MASS_UNITS, (-20, 50_000),
                 (StuckRule(20, 12), StuckRule(10, 36)), typical_level=70),
    VariableSpec("so2", "SO₂", _create_gas_units(64.066), (-20, 9000),
                 (StuckRule(15, 24),), typical_level=10),
    VariableSpec("no2", "NO₂", _create_gas_units(46.006), (-20, 9000),
                 (StuckRule(15, 12),), typical_level=35),
    VariableSpec("co", "CO", _create_gas_units(28.010), (-500, 200_000),
                 (StuckRule(1000, 48),), typical_level=900),
    VariableSpec("o3", "O₃", _create_gas_units(47.998), (-20, 9000),
                 (StuckRule(15, 12),), typical_level=60),
    VariableSpec("temperature", "Temperature", _TEMPERATURE_UNITS, (-90, 65),
                 (StuckRule(-inf, 24),), simulation_error=(1.2, 1.5)),
    VariableSpec("pressure", "Pressure", _PRESSURE_UNITS, (300, 1100),
                 (StuckRule(-inf, 36),), simulation_error=(0.65, 0.85)),
    VariableSpec("dew_point", "Dew point", _TEMPERATURE_UNITS, (-90, 45),
                 (StuckRule(-inf, 48),), simulation_error=(1.5, 2.0)),
    VariableSpec("rain", "Rain", _DEPTH_UNITS, (0, 400),
                 (StuckRule(0.5, 24),), simulation_error=(0.9, 1.2), is_accumulated=True),
    VariableSpec("wind_speed", "Wind speed", _SPEED_UNITS, (0, 95),
                 (StuckRule(1, 24),), simulation_error=(0.18, 0.24)),
    VariableSpec("wind_direction", "Wind direction", _create_units({"°": 1}), (0, 360),
                 simulation_error=(0.38, 0.5)),
)  # fmt: skip

VARIABLE_SPECS: Final = {spec.name: spec for spec in _SPECS}
VARIABLES: Final = tuple(VARIABLE_SPECS)
"""The column order of every array of readings: the pollutants, then the weather variables."""
POLLUTANTS: Final[tuple[Pollutant, ...]] = get_args(Pollutant)
WEATHER_VARIABLES: Final = VARIABLES[len(POLLUTANTS) :]
COLUMNS: Final = {name: column for column, name in enumerate(VARIABLES)}
PM25_COLUMN: Final = COLUMNS["pm25"]
LABELS: Final = {spec.name: spec.label for spec in _SPECS}
VALID_RANGES: Final = {spec.name: spec.valid_range for spec in _SPECS}

# Frozen: the columns of stored data that has format version 1, which does not name them.
V1_WEATHER_VARIABLES: Final = (
    "temperature", "pressure", "dew_point", "rain", "wind_speed", "wind_direction",
)  # fmt: skip
V1_VARIABLES: Final = ("pm25", "pm10", "so2", "no2", "co", "o3", *V1_WEATHER_VARIABLES)
