"""Conversion of scalars and arrays to the canonical units of a reading."""

import re
import unicodedata
from functools import lru_cache
from typing import Any, Final, cast

import numpy as np
from numpy.typing import NDArray

from smogcast.domain.errors import ConfigurationError
from smogcast.domain.variables import VARIABLE_SPECS, Conversion

UNITS: Final = {name: spec.units for name, spec in VARIABLE_SPECS.items()}
"""The accepted units of each quantity, canonical unit first."""
UNITS["humidity"] = {"%": Conversion(), "fraction": Conversion(100)}

# Matched against the result of `_normalize_unit_text`, which drops an undecodable µ or ³.
_UNIT_PATTERNS: Final = {
    "µg/m³": r"(u|mc)?g(per)?m3?|microgram(me)?s?(per)?(cubicmet(er|re)|m3)(lc|\d+c|stp)?",
    "mg/m³": r"mg(per)?m3?|milligram(me)?s?(per)?(cubicmet(er|re)|m3)(lc|\d+c|stp)?",
    "ppb": r"ppbv?|partsperbillion|nmolmol1?",
    "ppm": r"ppmv?|partspermillion|umolmol1?",
    "°C": r"(o|deg(rees?)?)?(c|celsius|centigrade)",
    "°F": r"(o|deg(rees?)?)?(f|fahrenheit)",
    "K": r"(deg(rees?)?)?(k|kelvin)",
    "hPa": r"hpa|mb(ar)?|millibars?|hectopascals?",
    "Pa": r"pa|pascals?",
    "kPa": r"kpa|kilopascals?",
    "mmHg": r"mmhg|torr|millimet(er|re)s(of)?mercury",
    "inHg": r"inhg|inches(of)?mercury",
    "mm": r"mm(hr?|m2)?|millimet(er|re)s?(rainfall)?",
    "in": r"in(hr?)?|inch(es)?(rainfall)?",
    "m/s": r"ms(ec|1)?|mps|met(er|re)s(per)?second",
    "km/h": r"kmh(r|1)?|km?ph|kilomet(er|re)s(per)?hour",
    "mph": r"mph|mih|miles(per)?hour",
    "kn": r"kn|kts?|knots?",
    "°": r"°|deg(rees?)?(compass|true|n)?",
    "%": r"%(rh)?|rh%?|pct|percent(relativehumidity)?",
}
_SCALED_UNIT: Final = r"(10{1,3}|0\.0{0,2}1) ?(\D.*)"


def _normalize_unit_text(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).lower().replace("μ", "u")
    return re.sub(r"[^a-z0-9%]", "", text) or ("°" if "°" in text or "�" in text else "")


@lru_cache(maxsize=1024)
def parse_unit(text: str) -> str | None:
    """Return the symbol of the unit in `text`, such as `UG/M3` or `Parts per billion`, or None."""
    if re.match(r"\s*g", text, re.IGNORECASE):  # Grams, as opposed to an undecodable µ.
        return None
    normalized = _normalize_unit_text(text)
    for unit in (unit for units in UNITS.values() for unit in units):
        if re.fullmatch(_UNIT_PATTERNS.get(unit) or _normalize_unit_text(unit), normalized):
            return unit
    return None


def get_conversion(quantity: str, unit: str) -> Conversion:
    """Raises ConfigurationError if `unit` does not apply to `quantity`, a key of `UNITS`.

    `unit` may begin with a power of ten, as in `10 µg/m³` or `0.1ppm`.
    """
    units = UNITS[quantity]
    if match := re.fullmatch(_SCALED_UNIT, unit):
        factor, offset = get_conversion(quantity, match[2])
        return Conversion(float(match[1]) * factor, offset)
    if (symbol := parse_unit(unit)) is None or symbol not in units:
        raise ConfigurationError(f"{unit[:40]!r} is not a unit of {quantity} ({', '.join(units)})")
    return units[symbol]


def convert_units[T: (float, NDArray[Any])](quantity: str, values: T, unit: str) -> T:
    factor, offset = get_conversion(quantity, unit)
    converted: T = values * factor + offset
    return converted


def compute_dew_point[T: (float, NDArray[Any])](temperature: T, humidity: T) -> T:
    """Apply the Magnus formula to °C and percent. Returns °C; NaN for an invalid humidity."""
    # Saturated sensors report slightly over 100%.
    fraction = np.where((humidity > 0) & (humidity <= 105), np.minimum(humidity / 100, 1), np.nan)
    with np.errstate(all="ignore"):
        gamma = np.log(fraction) + np.divide(17.625 * temperature, 243.04 + temperature)
        return cast(T, 243.04 * gamma / (17.625 - gamma))
