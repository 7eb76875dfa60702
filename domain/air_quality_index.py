"""Air-quality indices. `indices.toml` defines the built-in ones, and users can add their own."""

import tomllib
from functools import cached_property
from pathlib import Path
from typing import Annotated, Final, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from smogcast.domain.averaging import Statistic
from smogcast.domain.index_tables import (
    Band,
    ConcentrationRounding,
    Definition,
    DoubleArray,
    Scale,
    Table,
    Term,
    check_ascending,
)
from smogcast.domain.variables import POLLUTANTS, Pollutant

Averaging = Literal["hourly", "daily"]


class AirQualityIndex(Definition, frozen=True):
    """The index is the highest of the sub-indices from `tables`, and of the sum of `terms`.

    Methods that take a pollutant use its first daily table, with concentrations in µg/m³ of that
    table's statistic. They raise ValueError unless the pollutant is in `sub_index_pollutants`.
    """

    name: str = ""
    """The key of the definition."""
    title: str = Field(min_length=1, max_length=100)
    bands: tuple[Band, ...] = Field(min_length=2, max_length=20)
    default_alert_category: str
    values: Annotated[tuple[int, ...], AfterValidator(check_ascending)] = ()
    """The index value at each breakpoint. Empty if the index has only bands."""
    min_value: int = 0
    max_value: int | None = None
    value_rounding: Literal["nearest", "up"] = "nearest"
    concentration_rounding: ConcentrationRounding = "nearest"
    min_valid_hours: int = Field(18, ge=1, le=24)
    """The number of hourly values that a day requires."""
    tables: tuple[Table, ...] = ()
    terms: tuple[Term, ...] = ()

    @model_validator(mode="after")
    def _validate_bands(self) -> Self:
        *max_values, last_value = (band.max_value for band in self.bands)
        expected = (
            [value for value in self.values if value in max_values]
            if self.values
            else [None] * len(max_values)
        )
        if last_value is not None or max_values != expected:
            raise ValueError(
                "each band but the last needs an ascending max_value from "
                f"values={list(self.values)}, or none if there are no values"
            )
        if len({band.name.casefold() for band in self.bands}) < len(self.bands):
            raise ValueError("the names of the bands must be unique")
        self.get_level(self.default_alert_category)
        return self

    @model_validator(mode="after")
    def _validate_tables(self) -> Self:
        has_current_table = any(table.now for table in self.tables)
        if not (self.terms or (self.sub_index_pollutants and has_current_table)):
            raise ValueError("set terms, or tables for both day and now")
        if self.terms and not self.values:
            raise ValueError("terms require values")
        for table in self.tables:
            if len(table.upper) > (limit := len(self._breakpoint_values) - bool(table.above)):
                raise ValueError(
                    f"a table of {table.pollutant} has {len(table.upper)} upper bounds, "
                    f"expected at most {limit}"
                )
        return self

    @cached_property
    def pollutants(self) -> tuple[Pollutant, ...]:
        covered = {definition.pollutant for definition in self.tables + self.terms}
        return tuple(pollutant for pollutant in POLLUTANTS if pollutant in covered)

    @cached_property
    def _daily_tables(self) -> dict[Pollutant, tuple[Statistic, Table]]:
        tables = (table for table in reversed(self.tables) if not table.above)
        return {table.pollutant: (table.day, table) for table in tables if table.day}

    @property
    def sub_index_pollutants(self) -> tuple[Pollutant, ...]:
        return tuple(pollutant for pollutant in POLLUTANTS if pollutant in self._daily_tables)

    @property
    def averaging(self) -> Averaging:
        """`daily` if a day's PM2.5 is rated by its mean."""
        is_daily = "pm25" in self._daily_tables and self.get_statistic("pm25") == "mean"
        return "daily" if is_daily else "hourly"

    @cached_property
    def _breakpoint_values(self) -> tuple[int, ...]:
        return self.values or tuple(range(1, len(self.bands)))

    @cached_property
    def _band_values(self) -> tuple[int, ...]:
        return tuple(band.max_value or level for level, band in enumerate(self.bands[:-1], 1))

    @cached_property
    def scales(self) -> dict[Table, Scale]:
        return {table: self._create_scale(table) for table in self.tables}

    @cached_property
    def sum_scale(self) -> Scale:
        """Rates the sum of `terms`, which is an index value itself."""
        values = (0, *self.values)
        return Scale(values, values, self._band_values, is_capped=False, resolution=1)

    def _create_scale(self, table: Table) -> Scale:
        values, count = (0, *self._breakpoint_values), len(table.upper) + 1
        return Scale(
            bounds=(table.above or 0, *table.upper),
            values=values[-count:] if table.above else values[:count],
            band_values=self._band_values,
            is_capped=not table.above and count < len(values),
            unit_size=table.unit_size,
            resolution=table.resolution,
            rounding=self.concentration_rounding,
        )

    def round_values(self, values: DoubleArray) -> DoubleArray:
        values = values.round(6)
        rounded = np.ceil(values) if self.value_rounding == "up" else np.floor(values + 0.5)
        return np.asarray(rounded.clip(self.min_value, self.max_value))

    def _get_daily_table(self, pollutant: Pollutant) -> tuple[Statistic, Table]:
        if pollutant not in self._daily_tables:
            raise ValueError(f"the index {self.name} has no sub-index for {pollutant}")
        return self._daily_tables[pollutant]

    def get_statistic(self, pollutant: Pollutant = "pm25") -> Statistic:
        return self._get_daily_table(pollutant)[0]

    def get_scale(self, pollutant: Pollutant = "pm25") -> Scale:
        return self.scales[self._get_daily_table(pollutant)[1]]

    def get_upper_bounds(self, pollutant: Pollutant = "pm25") -> list[float]:
        """Return the inclusive upper bound of each band that the pollutant's table can exceed."""
        scale = self.get_scale(pollutant)
        bounds = scale.band_bounds[np.isfinite(scale.band_bounds)]
        return [round(bound * scale.unit_size, 2) for bound in bounds.tolist()]

    def get_band_index(self, concentration: float, pollutant: Pollutant = "pm25") -> int:
        return int(self.get_scale(pollutant).compute_levels(concentration))

    def get_band(self, concentration: float, pollutant: Pollutant = "pm25") -> Band:
        return self.bands[self.get_band_index(concentration, pollutant)]

    def get_level(self, category: str) -> int:
        """Return the position of the band `category`. Raises ValueError, also for the first."""
        for level, band in enumerate(self.bands):
            if level and band.name.casefold() == category.strip().casefold():
                return level
        names = ", ".join(band.name for band in self.bands[1:])
        raise ValueError(f"{category!r} is not a category for alerts; {self.name} has {names}")

    def get_threshold(self, category: str, pollutant: Pollutant = "pm25") -> float:
        """Return the exclusive lower bound of the band `category`. Raises ValueError."""
        level, bounds = self.get_level(category), self.get_upper_bounds(pollutant)
        if level > len(bounds):
            raise ValueError(f"the table of {pollutant} in {self.name} ends below {category!r}")
        return bounds[level - 1]


def _read_built_in_indices() -> dict[str, AirQualityIndex]:
    definitions = tomllib.loads(Path(__file__).with_name("indices.toml").read_text("utf-8"))
    return {name: AirQualityIndex(name=name, **fields) for name, fields in definitions.items()}


INDICES: Final = _read_built_in_indices()
"""A revised standard is added as a new index."""
