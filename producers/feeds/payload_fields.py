"""Selects the key of a sensor's payload that holds each quantity."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

from smogcast.producers.feeds.base import parse_finite_float
from smogcast.producers.reader.column_names import QuantityMatch, get_default_aliases

MAX_NESTING_DEPTH: Final = 4
_COMPENSATED_SUFFIX: Final = "Compensated"
"""AirGradient's suffix for a value that is corrected for humidity or for the housing's heat."""
_AIRGRADIENT_KEYS: Final = {"atmp": "temperature", "rhum": "humidity"}
_DEVICE_OBJECT: Final = re.compile(
    r"esp\d+\w*|cpu\d*|chip|mcu|soc|board|internal|battery|energy|switch:\d+", re.IGNORECASE
)
"""Keys of objects that describe the device's own electronics, such as Tasmota's `ESP32`."""
_SENSOR_PREFIX: Final = re.compile(r"^((?!esp\d|pm\d)[a-z]{2,4}\d{2,}[a-z]*|outdoor|outside)[_-]")
"""A sensor model or location before the quantity, as in ESPHome's `bme280_temperature`."""
_ESPHOME_PARTICULATES: Final = re.compile(r"particulate_matter_+(2_?5|10_?0)_*u?m_concentration")


class Field(NamedTuple):
    path: str
    """The keys from the payload's root, joined by dots."""
    value: float
    unit: str | None
    """The unit in the key, if any."""


def iterate_leaves(message: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yield (dotted path, key, value)."""
    for key, value in message.items():
        if not isinstance(value, dict):
            yield prefix + key, key, value
        elif prefix.count(".") < MAX_NESTING_DEPTH:
            yield from iterate_leaves(value, f"{prefix}{key}.")


def select_fields(message: Mapping[str, Any], mapping: Mapping[str, str]) -> dict[str, Field]:
    """Return the field of each quantity. `mapping` is the `fields` setting, which has precedence.

    Of several keys, the least nested is used, then a compensated one, then the preferred alias.
    """
    candidates: dict[str, list[tuple[tuple[int, ...], Field]]] = {}
    for path, key, raw_value in iterate_leaves(message):
        parents = path.removesuffix(key).split(".")[:-1]
        if quantity := mapping.get(path) or mapping.get(key):
            match: QuantityMatch | None = QuantityMatch(0, quantity)
        else:
            match = None if any(map(_DEVICE_OBJECT.fullmatch, parents)) else _match_key(key)
            match = match if match and match.quantity not in mapping.values() else None
        if match and (value := parse_finite_float(raw_value)) is not None:
            priority = len(parents), not key.endswith(_COMPENSATED_SUFFIX), match.rank
            field = Field(path, value, match.unit)
            candidates.setdefault(match.quantity, []).append((priority, field))
    return {name: min(fields, key=lambda pair: pair[0])[1] for name, fields in candidates.items()}


def find_channels(message: Mapping[str, Any], field: Field) -> tuple[float, float, bool] | None:
    """Return the values of a two-channel sensor, and whether `field` already combines them."""
    numbers = {path: parse_finite_float(value) for path, _, value in iterate_leaves(message)}
    raw_path = field.path.removesuffix(_COMPENSATED_SUFFIX)
    layouts = (
        (f"channels.1.{raw_path}", f"channels.2.{raw_path}", True),  # AirGradient.
        (field.path, f"{field.path.removesuffix('_a')}_b", False),  # PurpleAir.
    )
    for first_path, second_path, is_combined in layouts:
        first, second = numbers.get(first_path), numbers.get(second_path)
        if first is not None and second is not None:
            return first, second, is_combined
    return None


def _match_key(key: str) -> QuantityMatch | None:
    name = _SENSOR_PREFIX.sub("", key.removesuffix(_COMPENSATED_SUFFIX))
    name = _AIRGRADIENT_KEYS.get(name, name)
    if particulates := _ESPHOME_PARTICULATES.fullmatch(name):
        return QuantityMatch(0, "pm25" if particulates[1].startswith("2") else "pm10")
    return get_default_aliases().match_name(key) or get_default_aliases().match_name(name)
