"""Parses cells as numbers, with decimal points or commas and thousands separators."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.domain.arrays import BoolArray, FloatArray
from smogcast.producers.reader.formats import FileFormat
from smogcast.producers.reader.raw_table import RawTable, expand_codes

_PLAIN_NUMBER: Final = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_AMBIGUOUS_NUMBER: Final = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_DECIMAL_NUMBERS: Final = {"point": r"^[-+−]?[\d, ']*\.\d+$", "comma": r"^[-+−]?[\d. ']*,\d+$"}
_GROUPED_NUMBERS: Final = {
    "point": re.compile(
        r"[-+]?([1-9]\d{0,2}(,\d\d)*([, ']\d{3})+|\d+|(?=\.\d))(\.\d*)?(e[-+]?\d+)?"
    ),
    "comma": re.compile(r"[-+]?([1-9]\d{0,2}([. ']\d{3})+|\d+|(?=,\d))(,\d*)?(e[-+]?\d+)?"),
}


def parse_numbers(
    table: RawTable, columns: Sequence[int], file_format: FileFormat
) -> tuple[FloatArray, BoolArray]:
    """Return `(values, is_text)`, both of shape (columns, rows). NaN marks a cell with no number.

    `is_text` marks the cells that are neither numbers nor missing-value markers.
    """
    types = [table.cells.column(column).type for column in columns]
    is_numeric = np.array([pa.types.is_floating(t) or pa.types.is_integer(t) for t in types])
    with np.errstate(over="ignore"):
        parsed = _parse_strings(table, np.array(columns)[~is_numeric].tolist(), file_format)
        if not is_numeric.any():
            return parsed
        values = np.empty((len(columns), len(table)), np.float32)
        is_text = np.zeros(values.shape, bool)
        values[~is_numeric], is_text[~is_numeric] = parsed
        for index in np.flatnonzero(is_numeric).tolist():
            values[index] = table.cells.column(columns[index]).to_numpy()
    return values, is_text


def _parse_grouped_number(text: str, decimal_mark: str) -> float | None:
    if not _GROUPED_NUMBERS[decimal_mark].fullmatch(text):
        return np.inf if re.fullmatch(r"[-+]?inf(inity)?", text) else None
    integer, _, fraction = text.partition("." if decimal_mark == "point" else ",")
    return float(re.sub(r"[., ']", "", integer) + "." * bool(fraction) + fraction)


def _detect_decimal_marks(texts: pa.Array) -> set[str]:
    unambiguous = texts.filter(pc.invert(pc.match_substring_regex(texts, _AMBIGUOUS_NUMBER)))
    masks = {mark: pc.match_substring_regex(unambiguous, p) for mark, p in _DECIMAL_NUMBERS.items()}
    return {mark for mark, mask in masks.items() if pc.any(mask).as_py()}


def _parse_strings(
    table: RawTable, columns: list[int], file_format: FileFormat
) -> tuple[FloatArray, BoolArray]:
    code_chunks, texts = table.factorize_chunks(columns)
    shape, declared_mark = (len(columns), len(table)), file_format.decimal_mark
    marks: set[str] = {declared_mark} if declared_mark else _detect_decimal_marks(texts)
    is_plain = pc.match_substring_regex(texts, _PLAIN_NUMBER)
    if "comma" in marks:
        is_plain = pc.and_not(is_plain, pc.match_substring_regex(texts, _AMBIGUOUS_NUMBER))
    values = np.array(pc.if_else(is_plain, texts, None).cast(pa.float64()), np.float32)
    is_text, is_unresolved = np.zeros((2, len(texts)), bool)
    missing_markers = {"", *map(str.lower, file_format.missing_values)}
    mask = pc.invert(is_plain)
    for code, text in zip(np.flatnonzero(mask), texts.filter(mask).to_pylist(), strict=True):
        text = re.sub(r"\s", " ", unicodedata.normalize("NFKC", text).lower())
        text = text.replace("−", "-").replace("’", "'").removeprefix("'")
        if is_ambiguous := re.fullmatch(_AMBIGUOUS_NUMBER, text):
            # Even among decimal commas, 1.023 may be a manually typed decimal.
            is_unresolved[code] = len(marks) != 1 or ("." in text and not declared_mark)
        possible_marks = marks if is_ambiguous else _GROUPED_NUMBERS
        numbers = (_parse_grouped_number(text, mark) for mark in possible_marks)
        value = next((number for number in numbers if number is not None), None)
        values[code] = np.nan if value is None else value
        is_text[code] = value is None and text not in missing_markers
    if is_unresolved.any():
        masks = expand_codes(is_unresolved, code_chunks).reshape(shape)
        for column, mask in zip(columns, masks, strict=True):
            problem = "may contain a decimal mark or a thousands separator"
            table.reject_rows(mask, [column], problem, "decimal=comma", "decimal=point")
    values, is_text = expand_codes(values, code_chunks), expand_codes(is_text, code_chunks)
    return values.reshape(shape), is_text.reshape(shape)
