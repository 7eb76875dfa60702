"""The parts of an index definition, and the scale that maps a concentration to a sub-index."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import AfterValidator, BaseModel, Field, model_validator

from smogcast.domain.arrays import BoolArray, IntArray
from smogcast.domain.averaging import Period, Statistic
from smogcast.domain.errors import ConfigurationError
from smogcast.domain.units import get_conversion
from smogcast.domain.variables import Pollutant

type DoubleArray = NDArray[np.float64]
ConcentrationRounding = Literal["down", "nearest", "half_even"]


def check_ascending(values: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise((0.0, *values))):
        raise ValueError(f"{list(values)} must be positive and strictly ascending")
    return values


class Definition(BaseModel, extra="forbid", allow_inf_nan=False, frozen=True):
    """A table in a TOML definition. docs/guides/indices.md describes the fields."""


class Band(Definition, frozen=True):
    name: str = Field(min_length=1, max_length=60)
    colour: str = Field(pattern=r"^#[0-9a-fA-F]{6}$")
    advice: str = Field("", max_length=1000)
    max_value: int | None = None
    """The highest index value. Unset for the last band, and in an index without values."""


class _PollutantDefinition(Definition, frozen=True):
    pollutant: Pollutant
    unit: str = "µg/m³"

    @model_validator(mode="after")
    def _validate_unit(self) -> Self:
        try:
            get_conversion(self.pollutant, self.unit)
        except ConfigurationError as error:
            raise ValueError(str(error)) from None
        return self

    @cached_property
    def unit_size(self) -> float:
        """One `unit` in µg/m³."""
        return get_conversion(self.pollutant, self.unit).factor


class Table(_PollutantDefinition, frozen=True):
    """One pollutant's breakpoints, for a statistic of a `day`, an average for `now`, or both."""

    day: Statistic | None = None
    now: Period | None = None
    upper: Annotated[tuple[float, ...], Field(min_length=1), AfterValidator(check_ascending)]
    """Inclusive upper bounds in `unit`, for the index's first values or, with `above`, its last."""
    above: float | None = Field(None, gt=0)
    """The table ignores concentrations up to this one."""
    overflow: bool = False
    """Whether it applies only while the pollutant's first table is exceeded."""
    resolution: float | None = Field(None, gt=0)
    """Concentrations are first rounded to a multiple of this."""

    @model_validator(mode="after")
    def _validate_table(self) -> Self:
        if not (self.day or self.now):
            raise ValueError("set day, now or both")
        if self.above and self.above >= self.upper[0]:
            raise ValueError(f"above={self.above} must be less than upper[0]={self.upper[0]}")
        if self.overflow and not self.above:
            raise ValueError("overflow requires above")
        return self


class Term(_PollutantDefinition, frozen=True):
    """Adds `weight * (exp(coefficient * concentration) - 1)` to an additive index."""

    coefficient: float = Field(gt=0, le=0.01)
    weight: float = Field(gt=0)
    day: Statistic
    """The forecast statistic that approximates the 3-hour mean at the day's peak of the sum."""

    def compute_contribution(self, concentrations: ArrayLike) -> DoubleArray:
        exponents = self.coefficient * np.asarray(concentrations, float) / self.unit_size
        return np.asarray(self.weight * np.expm1(exponents.clip(0)))


@dataclass(frozen=True)
class Scale:
    """Breakpoints with their index's rules. Methods are elementwise, on averaged µg/m³."""

    bounds: tuple[float, ...]
    """In the table's unit: the start of the first segment, then each segment's upper bound."""
    values: tuple[int, ...]
    """The index value at each of `bounds`."""
    band_values: tuple[int, ...]
    """The highest index value of each band but the last."""
    is_capped: bool
    """Whether the last value is the maximum. Otherwise the last segment is extrapolated."""
    unit_size: float = 1
    resolution: float | None = None
    rounding: ConcentrationRounding = "nearest"

    @cached_property
    def band_bounds(self) -> DoubleArray:
        """Each band's upper bound in the table's unit, but the last's. Infinite beyond a cap."""
        bounds = np.interp(self.band_values, self.values, self.bounds)
        is_beyond_cap = self.is_capped & (np.array(self.band_values) >= self.values[-1])
        return np.where(is_beyond_cap, np.inf, bounds)

    @cached_property
    def exceedance_thresholds(self) -> DoubleArray:
        """The µg/m³ at which a concentration is rounded to more than each of `band_bounds`."""
        margin = (self.resolution or 0) * (1 if self.rounding == "down" else 0.5)
        return (self.band_bounds + margin) * self.unit_size

    def is_applicable(self, concentrations: ArrayLike) -> BoolArray:
        """Return False for NaN, and for a concentration that a table with `above` ignores."""
        return self._round_concentrations(concentrations) > (self.bounds[0] or -1)

    def is_exceeded(self, concentrations: ArrayLike) -> BoolArray:
        return self._round_concentrations(concentrations) > self.bounds[-1]

    def compute_levels(self, concentrations: ArrayLike) -> IntArray:
        return np.searchsorted(self.band_bounds, self._round_concentrations(concentrations))

    def compute_values(self, concentrations: ArrayLike) -> DoubleArray:
        """Interpolate the index value as the standard does, but do not round the result."""
        # After truncation, a segment starts one step above the previous one.
        step = self.resolution if self.rounding == "down" else None
        values = self._interpolate(self._round_concentrations(concentrations), step)
        return np.minimum(values, self.values[-1]) if self.is_capped else values

    def compute_positions(self, concentrations: ArrayLike) -> DoubleArray:
        """Return a strictly increasing approximation of `compute_values`, which breaks its ties."""
        return self._interpolate(np.asarray(concentrations, float) / self.unit_size, None)

    def _interpolate(self, concentrations: DoubleArray, step: float | None) -> DoubleArray:
        bounds, values = np.array(self.bounds), np.array(self.values)
        segment = np.searchsorted(bounds[1:-1], concentrations)
        low, low_value = bounds[segment], values[segment]
        if step:
            low, low_value = low + step * (low > 0), low_value + (low > 0)
        slope = (values[segment + 1] - low_value) / np.maximum(bounds[segment + 1] - low, 1e-9)
        return np.asarray(low_value + slope * (concentrations - low))

    def _round_concentrations(self, concentrations: ArrayLike) -> DoubleArray:
        # The first rounding keeps float32 error from moving a value across a breakpoint.
        converted = np.maximum(np.asarray(concentrations, float), 0) / self.unit_size
        if self.resolution is None:
            return np.asarray(converted.round(4))
        steps = (converted / self.resolution).round(3)
        if self.rounding == "half_even":
            steps = np.rint(steps)
        else:
            steps = np.floor(steps + (0.5 if self.rounding == "nearest" else 0))
        return np.asarray((steps * self.resolution).round(9))
