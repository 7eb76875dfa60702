"""Suggests a `--format` for a file that yields no pollutant, after testing it on the first rows."""

import codecs
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, product
from typing import Final

import numpy as np

from smogcast.domain.errors import SmogcastError
from smogcast.domain.variables import POLLUTANTS
from smogcast.producers.reader import column_guessing as guessing
from smogcast.producers.reader import layouts
from smogcast.producers.reader.file_discovery import InputFile
from smogcast.producers.reader.formats import parse_format_option
from smogcast.producers.reader.import_report import ImportReport, format_truncated_list
from smogcast.producers.reader.parsers import parse_tables
from smogcast.producers.reader.raw_table import RawTable, Row
from smogcast.producers.reader.remedies import (
    AmbiguousFormatError,
    extend_spec,
    format_assignment,
    format_flags,
)
from smogcast.producers.reader.sample_extraction import extract_samples, has_station_ids

_ENCODINGS: Final = ("utf-8", "cp1252", "gb18030", "cp932", "cp949", "cp950", "latin-1")
_SAMPLE_BYTES: Final = 1 << 16
_MAX_TRIAL_COUNT: Final = 100


def explain_columns(heads: Sequence[list[Row]], file_name: str, spec: str | None) -> str:
    """List a file's columns and, if one is found, a `--format` that reads a pollutant from them.

    `heads` are the file's first rows, for each sheet or delimiter.
    """
    rows = max(heads, key=lambda head: sum(len(row) > 1 for row in head), default=[])
    rows = [[cell.strip()[:200] for cell in row] for row in rows]
    columns = guessing.profile_columns(rows)
    if not (names := [column.name for column in columns]):
        return "The file has no table."
    found = f"Columns: {format_truncated_list(_quote_names(names), 40)}."
    if likely := guessing.list_likely_names(name for column in columns for name in column.names):
        found += f"\n  Likely PM2.5: {format_truncated_list(_quote_names(likely))}."
    times = ["", *(format_assignment("time", *n) for n in guessing.list_time_names(columns))]
    candidates = product(guessing.iterate_value_options(columns, file_name), times)
    for (purpose, value_option), time_option in islice(candidates, _MAX_TRIAL_COUNT):
        option = extend_spec(time_option, value_option)
        if option and (extra := _try_option(rows, columns, extend_spec(spec, option))) is not None:
            flag = format_flags(spec, extend_spec(option, extra))
            return f"{found}\n  To read {purpose}, specify {flag}"
    return f"{found}\n  In --format, the keys time= and variables.pm25= name the columns to read."


def list_encoding_options(file: InputFile, spec: str | None) -> list[str]:
    """Return the common encodings that decode `file`; those that reveal a header, if any do."""
    decodable, recognized = [], []
    has_utf16_mark = file.content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if has_utf16_mark else _ENCODINGS:
        with suppress(SmogcastError, UnicodeDecodeError):
            sample = file.content.decode(encoding)[:_SAMPLE_BYTES].encode(encoding)
            decodable.append(option := f"encoding={encoding}")
            formats = parse_format_option(extend_spec(spec, option))
            find_header = partial(layouts.find_header_index, formats=formats)
            if parse_tables(file._replace(content=sample), formats, find_header):
                recognized.append(option)
    return (recognized or decodable or ["encoding=utf-16"])[:4]


def _quote_names(names: Row) -> Row:
    return [f'"{name}"' if "," in name else name for name in names]


def _try_option(rows: list[Row], columns: list[guessing.Column], spec: str) -> str | None:
    """Return None if `spec` reads no pollutant from `rows`, else any `station=` key it needs."""
    with suppress(SmogcastError):
        formats = parse_format_option(spec)
        if (index := layouts.find_header_index(rows, formats)) is None:
            return None
        table = RawTable.from_rows(rows[index], enumerate(rows[index + 1 :]), rows[:index])
        for section, layout in layouts.iterate_sections(table, formats):
            if layout is None:
                continue
            has_ids = has_station_ids(section, layout.mapping)
            with suppress(AmbiguousFormatError):  # The next run asks for that choice.
                station = None if has_ids else "unnamed"
                samples = extract_samples(section, layout.mapping, "UTC", station, ImportReport())
                if not any(np.isfinite(samples.get_column(name)).any() for name in POLLUTANTS):
                    continue
            unused_names = [] if has_ids else layout.mapping.list_unused_names()
            return guessing.guess_station_option(columns, unused_names)
    return None
