"""Parses value cells that are not plain numbers: `12 µg/m³`, `300#`, `NNW` or `NR`."""

import re
from typing import Final, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.domain.arrays import BoolArray, FloatArray
from smogcast.domain.units import UNITS, parse_unit
from smogcast.producers.reader.formats import FileFormat
from smogcast.producers.reader.number_parsing import parse_numbers
from smogcast.producers.reader.raw_table import RawTable

_COMPASS_POINTS: Final = "n nne ne ene e ese se sse s ssw sw wsw w wnw nw nnw"
_WIND_DEGREES: Final = {point: 22.5 * index for index, point in enumerate(_COMPASS_POINTS.split())}
_WIND_DEGREES.update(dict.fromkeys(("c", "calm", "cv", "var", "vrb", "variable", "静穏"), np.nan))
_JAPANESE_POINTS: Final = str.maketrans("北東南西", "nesw")
_NUMBER_AND_SUFFIX: Final = (
    r"^(?P<number>(?:[-+−]?[\d.,' ]*\d)?)[\s\x{a0}\x{202f}]*(?P<suffix>(?s).*)$"
)
_MAX_DISTINCT_TEXTS: Final = 1000
_MAX_SUGGESTED_MARKERS: Final = 4


class TextCells(NamedTuple):
    """Arrays of one element per row."""

    numbers: FloatArray
    units: dict[str, BoolArray]
    """The cells that state each unit. Other numbers are in the canonical unit."""
    is_flagged: BoolArray
    is_unrecognized: BoolArray


def parse_text_cells(
    table: RawTable, column: int, quantity: str, mask: BoolArray, file_format: FileFormat
) -> TextCells:
    """Parse the cells in `mask`. Raises AmbiguousFormatError for text that means nothing."""
    codes, texts = table.factorize_column(column)
    groups = pc.extract_regex(texts, _NUMBER_AND_SUFFIX)
    suffixes = groups.field("suffix").dictionary_encode()
    suffix_codes = suffixes.indices.to_numpy()[codes]
    number_cells = pc.if_else(mask, groups.field("number").take(codes), "")
    numbers = parse_numbers(table.replace_column(column, number_cells), [column], file_format)[0][0]
    has_number, units = ~np.isnan(numbers), dict[str, BoolArray]()
    is_flagged, is_unrecognized = np.zeros(len(table), bool), mask.copy()
    words = _get_words(quantity, file_format)
    for code in np.unique(suffix_codes[mask])[:_MAX_DISTINCT_TEXTS].tolist():
        suffix = suffixes.dictionary[code].as_py()
        word = suffix.lower().translate(_JAPANESE_POINTS)
        is_flag = word in map(str.lower, file_format.invalid_suffixes)
        unit = parse_unit(suffix) if len(suffix) < 40 else None
        if not (is_flag or word in words or unit):
            continue
        rows = mask & (suffix_codes == code)
        if is_flag:
            is_flagged |= rows
        elif word in words:
            numbers[rows := rows & ~has_number] = words[word]
        elif unit and unit in UNITS[quantity]:
            units[unit] = units.get(unit, np.False_) | (rows := rows & has_number)
        else:
            continue
        is_unrecognized &= ~rows
    if is_unrecognized.any() and file_format.non_numeric == "error":
        options = _suggest_options(texts.take(np.unique(codes[is_unrecognized])))
        kind = "compass point" if quantity == "wind_direction" else "number"
        table.reject_rows(is_unrecognized, [column], f"is not a {kind}", options)
    numbers[is_unrecognized] = np.nan
    return TextCells(numbers, units, is_flagged, is_unrecognized)


def _get_words(quantity: str, file_format: FileFormat) -> dict[str, float]:
    no_rain = 0 if quantity == "rain" else np.nan
    words = dict.fromkeys(map(str.lower, file_format.no_rain_markers), no_rain)
    return words | _WIND_DEGREES if quantity == "wind_direction" else words


def _suggest_options(texts: pa.Array) -> str:
    """Return the `--format` keys that drop all of `texts`."""
    distinct = texts[:_MAX_DISTINCT_TEXTS].to_pylist()
    matches = [re.fullmatch(r"-?[\d.,]*\d ?([^\d\s,=]{1,3})", text) for text in distinct]
    key, markers = "missing", distinct
    if all(matches):
        key, markers = "invalid_suffix", list({match[1]: None for match in matches if match})
    is_plain = all(re.fullmatch(r"[ -+\--<>-~]{1,30}", marker) for marker in markers)
    if len(markers) > _MAX_SUGGESTED_MARKERS or len(texts) > len(distinct) or not is_plain:
        return "non_numeric=missing"
    return ",".join(f"{key}={marker}" for marker in markers)
