"""Selects the unit of a group of values, and checks their magnitude against it."""

from collections.abc import Iterable

import numpy as np

from smogcast.domain.arrays import FloatArray
from smogcast.domain.errors import ConfigurationError
from smogcast.domain.quality_control import is_out_of_range
from smogcast.domain.units import UNITS, convert_units, get_conversion, parse_unit
from smogcast.domain.variables import Conversion
from smogcast.producers.plausibility import UnitMismatch, find_unit_mismatch
from smogcast.producers.reader.formats import FileFormat
from smogcast.producers.reader.import_report import ImportReport
from smogcast.producers.reader.remedies import (
    AmbiguousFormatError,
)


def select_conversion(
    values: FloatArray,
    quantity: str,
    stated: str | None,
    file_format: FileFormat,
    report: ImportReport,
) -> Conversion:
    """Return the conversion of `values`, whose unit in the file is `stated`.

    Precedence: `override_units`, a stated unit that is plausible, `units`, `usual_units`.
    Raises AmbiguousFormatError if the unit is unknown or implausible.
    """
    unit = _select_unit(values, quantity, stated, file_format, report)
    conversion = get_conversion(quantity, unit) if unit else Conversion()
    if unit and conversion != Conversion():
        report.conversions[f"{quantity} from {parse_unit(unit) or unit}"] += 1
    return conversion


def _select_unit(
    values: FloatArray,
    quantity: str,
    stated: str | None,
    file_format: FileFormat,
    report: ImportReport,
) -> str | None:
    declared = file_format.units.get(quantity)
    if overriding := file_format.overriding_units.get(quantity):
        return _apply_declared_unit(values, quantity, overriding, report)
    if stated and (parse_unit(stated) or not (declared or quantity in file_format.default_units)):
        conversion = _get_stated_conversion(quantity, stated)
        mismatch = find_unit_mismatch(quantity, values, stated)
        if declared and (mismatch or conversion == get_conversion(quantity, declared)):
            return _apply_declared_unit(values, quantity, declared, report)
        if mismatch:
            raise _create_mismatch_error(mismatch)
        report.stated_units[quantity] = stated
        return stated
    if declared:
        return _apply_declared_unit(values, quantity, declared, report)
    default = file_format.default_units.get(quantity)
    if not (mismatch := find_unit_mismatch(quantity, values, default)):
        return default
    if not default or len(mismatch.alternatives) > 1:
        raise _create_mismatch_error(mismatch)
    report.warn(f"read {quantity} as {mismatch.alternatives[0]}: {mismatch.describe_problem()}")
    return mismatch.alternatives[0]


def _apply_declared_unit(values: FloatArray, quantity: str, unit: str, report: ImportReport) -> str:
    report.declared_units[quantity] = unit
    if mismatch := find_unit_mismatch(quantity, values, unit):
        report.warn(f"used the declared unit, though {mismatch.describe_problem()}")
    return unit


def _get_stated_conversion(quantity: str, stated: str) -> Conversion:
    try:
        return get_conversion(quantity, stated)
    except ConfigurationError as error:
        key = "override_units" if parse_unit(stated) else "units"
        options = _list_options(key, quantity, UNITS[quantity])
        raise AmbiguousFormatError(str(error), *options) from None


def _create_mismatch_error(mismatch: UnitMismatch) -> AmbiguousFormatError:
    quantity, unit, median, units = mismatch
    if not is_out_of_range(quantity, convert_units(quantity, np.array(median), unit)):
        units = [*units, unit]  # Declaring it confirms it.
    options = _list_options("units", quantity, units)
    return AmbiguousFormatError(mismatch.describe_problem(), *options)


def _list_options(key: str, quantity: str, units: Iterable[str]) -> list[str]:
    return [f"{key}.{quantity}={unit.replace('µ', 'u').replace('³', '3')}" for unit in units]
