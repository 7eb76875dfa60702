"""Maps names such as `PM2.5`, `pm2_5`, `PM25 (ug/m3)` and `temp_f` to a quantity and a unit."""

import re
import unicodedata
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Final, NamedTuple

from smogcast.domain.units import UNITS, parse_unit
from smogcast.producers.reader.formats import DEFAULT_FORMAT, load_builtin_format

_BRACKETS: Final = re.compile(r"[(\[（]([^)\]）]*)[)\]）]")
_AFFIXES: Final = re.compile(r"^(hourly|mean|avg)+|(conc|concentration|mass|mean|avg|value|1h)+$")
_RUNNING_MEAN: Final = re.compile(r"(?<![\d.])(8|24)[ -]?h|rolling|nowcast", re.IGNORECASE)
_MAX_NAME_LENGTH: Final = 200


class QuantityMatch(NamedTuple):
    rank: int
    """Index among the quantity's aliases. Of two matching columns, the lower rank is used."""
    quantity: str
    """A variable, or `humidity`."""
    unit: str | None = None
    """As written in the name, so possibly not a known unit."""


@lru_cache(maxsize=16384)
def normalize_name(name: str) -> str:
    """Return a comparison key without case, whitespace, punctuation and markup."""
    text = re.sub(r"</?su[bp]>", "", unicodedata.normalize("NFKC", name[:_MAX_NAME_LENGTH]).lower())
    text = re.sub(r"(?<=pm)[ _]?1[\W_]0", "1", text)  # PM1.0 is not PM10.
    return re.sub(r"[\W_]+", "", text)


@lru_cache(maxsize=16384)
def normalize_base_name(name: str) -> str:
    """Return the comparison key of the text outside brackets."""
    return normalize_name(_BRACKETS.sub("", name[:_MAX_NAME_LENGTH]))


def split_unit(name: str) -> tuple[str, str]:
    """Return `name` without a bracketed unit, and that unit with its brackets."""
    for match in _BRACKETS.finditer(name[:_MAX_NAME_LENGTH]):
        if parse_unit(match[1]):
            return (name[: match.start()] + name[match.end() :]).strip(), match[0]
    return name, ""


class AliasIndex:
    def __init__(self, aliases_by_quantity: Mapping[str, list[str]]) -> None:
        self._matches: dict[str, QuantityMatch] = {}
        self._suffix_matches: dict[str, QuantityMatch] = {}
        for quantity, aliases in aliases_by_quantity.items():
            for rank, alias in enumerate(aliases):
                matches = self._suffix_matches if alias.startswith("*") else self._matches
                matches.setdefault(normalize_name(alias), QuantityMatch(rank, quantity))

    def match_name(self, name: str) -> QuantityMatch | None:
        """Return None for an unknown name, and for an 8-hour or 24-hour running mean."""
        name = name[:_MAX_NAME_LENGTH]
        if _RUNNING_MEAN.search(name):
            return None
        exact = self._matches.get(key := normalize_name(name))
        brackets = _BRACKETS.findall(name)
        unit = min(brackets, key=lambda text: not parse_unit(text), default=None)
        is_known_unit = bool(unit and parse_unit(unit))
        if exact:  # Any other bracketed text is part of the alias.
            return exact._replace(unit=unit if is_known_unit else None)
        if match := self._look_up(normalize_base_name(name)):
            formula = unit and self._matches.get(normalize_name(unit))  # As in `Ozone (O3)`.
            is_formula = formula and formula.quantity == match.quantity
            return match._replace(unit=None if is_formula else unit)
        if match := self._look_up(key):
            return match
        for separator in re.finditer(r"[\s_,/.-]+(?:in[ _](?=\S))?|(?=[°%])", name):
            match = self._look_up(normalize_name(name[: separator.start()]))
            if match and parse_unit(unit := name[separator.end() :]) in UNITS[match.quantity]:
                return match._replace(unit=unit)
        suffixes = (match for suffix, match in self._suffix_matches.items() if key.endswith(suffix))
        return next(suffixes, None)

    def _look_up(self, key: str) -> QuantityMatch | None:
        return self._matches.get(key) or self._matches.get(_AFFIXES.sub("", key))


@cache
def get_default_aliases() -> AliasIndex:
    return AliasIndex(load_builtin_format(DEFAULT_FORMAT).variable_aliases)
