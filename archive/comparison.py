"""Compares readings from a file with the archived ones that they would replace."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Final, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smogcast.archive import parquet_table
from smogcast.archive.archive import Archive
from smogcast.archive.parquet_table import ArrowTable
from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array
from smogcast.domain.timestamps import HOUR, WINDOW_HOURS, to_unix_seconds
from smogcast.domain.variables import COLUMNS, VARIABLES

MAX_COVERED_GAP_SECONDS: Final = WINDOW_HOURS * HOUR
"""A file does not cover a longer gap between two rows, which a misdated row would create."""
_TIME_BITS: Final = 34


class Outcome(IntEnum):
    """The relation of an archived value to the file."""

    UNRELATED = 0
    UNCHANGED = 1
    CHANGED = 2
    FLAGGED = 3
    ABSENT = 4
    """The file lacks the value, but covers its hour and has its variable for that station."""


class Comparison(NamedTuple):
    """The matrices have shape (len(rows), variables)."""

    rows: ArrowTable
    """Of the archive."""
    new_values: FloatArray
    outcomes: NDArray[np.uint8]


def compare_readings(
    archive: Archive, readings: pd.DataFrame, retractions: pd.DataFrame
) -> Iterator[Comparison]:
    """Yield a result for each file of the archive that overlaps the reader's two tables."""
    stations = pd.concat([readings["station"], retractions["station"]])
    times = np.concatenate([to_unix_seconds(table["time"]) for table in (readings, retractions)])
    table = archive.unmasked_readings_table
    period = int(times.min(initial=2**_TIME_BITS)), int(times.max(initial=0))
    if not (len(times) and (table.list_parts(*period) or table.list_sparse_parts())):
        return
    if aliases := archive.ledger_file.read().get_aliases():
        stations = stations.replace(aliases)
    codes, station_ids = pd.factorize(stations)
    keys, key_indices = np.unique(codes << _TIME_BITS | times, return_inverse=True)
    # A final row without values stands for the hours that the file lacks.
    values = create_nan_array(len(keys) + 1, len(VARIABLES))
    values[key_indices[: len(readings)]] = readings[list(VARIABLES)].to_numpy()
    is_flagged = np.zeros(values.shape, bool)
    for index, names in zip(key_indices[len(readings) :], retractions["retract"], strict=True):
        is_flagged[index, [COLUMNS[name] for name in names]] = True
    station_starts = keys.searchsorted(np.arange(len(station_ids)) << _TIME_BITS)
    has_variable = np.logical_or.reduceat(~np.isnan(values) | is_flagged, station_starts)

    for rows in table.scan(*period, id_list := station_ids.tolist()):
        row_codes = pc.index_in(rows["station"], pa.array(id_list)).to_numpy().astype(np.int64)
        row_keys = row_codes << _TIME_BITS | parquet_table.to_unix_seconds(rows["time"])
        indices, is_covered = _locate_keys(keys, row_keys)
        old = np.stack([rows[name].to_numpy() for name in VARIABLES], axis=1).astype(np.float32)
        new, is_absent = values[indices], is_covered[:, None] & has_variable[row_codes]
        conditions = [np.isnan(old), old == new, ~np.isnan(new), is_flagged[indices], is_absent]
        outcomes = np.select(conditions, list(Outcome), Outcome.UNRELATED)
        yield Comparison(rows, new, outcomes.astype(np.uint8))


def _locate_keys(keys: IntArray, queries: IntArray) -> tuple[IntArray, NDArray[np.bool_]]:
    """Return each query's index in the sorted `keys` or -1, and whether the keys cover it."""
    padded_keys = np.concatenate([[-(2**61)], keys, [2**61]])
    indices = keys.searchsorted(queries)
    previous_keys, next_keys = padded_keys[indices], padded_keys[indices + 1]
    is_found = next_keys == queries
    is_covered = is_found | (next_keys - previous_keys <= MAX_COVERED_GAP_SECONDS)
    return np.where(is_found, indices, -1), is_covered
