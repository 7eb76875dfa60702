"""Converts and merges the sensors of an OpenAQ location, for both the API and the archive."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
import structlog
from numpy.typing import NDArray

from smogcast.domain.arrays import IntArray
from smogcast.domain.errors import SmogcastError
from smogcast.domain.stations import Site
from smogcast.domain.units import UNITS, compute_dew_point, convert_units, get_conversion
from smogcast.producers.feeds.base import HourlyValues
from smogcast.producers.plausibility import CPCB_FAULT_CODE, correct_cpcb_units

QUANTITIES: Final = {name: name for name in UNITS} | {"relativehumidity": "humidity"}
"""By OpenAQ's parameter name."""


class SensorSeries(NamedTuple):
    sensor_id: int
    quantity: str
    unit: str
    times: IntArray
    """The sorted ends of the values' periods, in Unix seconds."""
    values: NDArray[Any]
    """NaN if invalid."""


def find_quantity(sensor_id: int, parameter: str, unit: str) -> str | None:
    """Return what a sensor measures, or None if it is unused. An unknown `unit` is logged."""
    if (quantity := QUANTITIES.get(parameter)) is not None:
        try:
            get_conversion(quantity, unit)
        except SmogcastError as error:
            structlog.get_logger().warning("skipped sensor", sensor=sensor_id, reason=str(error))
            return None
    return quantity


def is_in_india(site: Site) -> bool:
    return site.timezone in ("Asia/Kolkata", "Asia/Calcutta")


def mask_cpcb_faults(series: SensorSeries, maxima: NDArray[Any]) -> SensorSeries:
    """Invalidate each particulate value whose highest sample, in `maxima`, is the fault code."""
    is_fault = (maxima == CPCB_FAULT_CODE) & (series.quantity in ("pm25", "pm10"))
    return series._replace(values=np.where(is_fault, np.nan, series.values))


def convert_series(sensors: Sequence[SensorSeries], *, is_cpcb: bool) -> list[SensorSeries]:
    """Convert one location's values to canonical units. `is_cpcb` corrects India's labels."""
    co_in_ppb = [s.values for s in sensors if (s.quantity, s.unit) == ("co", "ppb")]
    co_values, converted = np.concatenate([[], *co_in_ppb]), []
    for series in sensors:
        quantity, unit = series.quantity, series.unit
        if is_cpcb:
            unit = correct_cpcb_units({"co": "ppb", quantity: unit}, co_values)[quantity]
        values = convert_units(quantity, series.values, unit)
        converted.append(series._replace(unit=next(iter(UNITS[quantity])), values=values))
    return converted


def merge_series(sensors: Iterable[SensorSeries]) -> HourlyValues:
    """Merge converted hourly series, and replace humidity with the dew point."""
    hours: HourlyValues = {}
    # Of two sensors for one quantity, the newer one's valid values take precedence.
    for series in sorted(sensors, key=lambda series: -series.sensor_id):
        for end, value in zip(series.times.tolist(), series.values.tolist(), strict=True):
            values = hours.setdefault(end, {})
            if math.isnan(values.get(series.quantity, math.nan)):
                values[series.quantity] = value
    for values in hours.values():
        if (humidity := values.pop("humidity", None)) is not None and "temperature" in values:
            values.setdefault(
                "dew_point", float(compute_dew_point(values["temperature"], humidity))
            )
    return hours
