"""Aggregated scores of the published forecasts and of the persistence baseline."""

import time
from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.archive.archive import Archive
from smogcast.archive.verification import SUM_COLUMNS, get_max_list_length, to_padded_matrix
from smogcast.domain.event_time import MAX_CLOCK_SKEW_SECONDS
from smogcast.domain.timestamps import DAY
from smogcast.domain.variables import Pollutant

SkillGrouping = Literal["model", "station", "lead", "day"]


class Skill(NamedTuple):
    """Errors are in µg/m³. The field names are public CSV and JSON columns."""

    group: str | int
    """A model, a station, a lead in hours, or the UTC date of the origins."""
    hours: int
    """The number of scored forecast hours."""
    mae: float
    pinball: float
    coverage: float
    """The fraction of observations between q10 and q90."""
    persistence_mae: float


def get_scored_period(
    archive: Archive, days: int | None, last: int | None = None
) -> tuple[int | None, int]:
    """Return the first and last origin of the `days` UTC days up to `last`, in Unix seconds.

    Without `last`, the period counts back from the event time, and also includes stations that are
    ahead of it but not of the host clock.
    """
    first = None
    if days is not None:
        reference_time = (archive.get_event_time() or 0) if last is None else last
        first = max(0, reference_time // DAY - days + 1) * DAY
    return first, int(time.time()) + MAX_CLOCK_SKEW_SECONDS if last is None else last


def compute_skill(
    archive: Archive,
    by: SkillGrouping,
    days: int | None = None,
    stations: Collection[str] | None = None,
    model: str | None = None,
    last: int | None = None,
    *,
    pollutant: Pollutant,
) -> list[Skill]:
    """Aggregate the scores in `get_scored_period`. `model` takes precedence over `pollutant`."""
    first, last = get_scored_period(archive, days, last)
    row_filter = pc.field("model") == model if model else pc.field("pollutant") == pollutant
    totals: dict[str | int, np.ndarray] = {}
    for rows in archive.skill_table.scan(first, last, stations):
        rows = rows.filter(row_filter)
        lead_count = get_max_list_length(rows["hours"])
        matrices = [to_padded_matrix(rows[name], lead_count) for name in SUM_COLUMNS]
        sums = np.nan_to_num(np.stack(matrices, axis=2))
        if by == "lead":
            groups, group_sums = list(range(1, lead_count + 1)), sums.sum(axis=0, dtype=float)
        else:
            labels = rows[by].cast(pa.date32()).cast(pa.string()) if by == "day" else rows[by]
            encoded = labels.combine_chunks().dictionary_encode()
            groups = encoded.dictionary.to_pylist()
            group_sums = np.zeros((len(groups), len(SUM_COLUMNS)))
            np.add.at(group_sums, encoded.indices.to_numpy(), sums.sum(axis=1))
        for group, group_sum in zip(groups, group_sums, strict=True):
            totals[group] = totals.get(group, 0) + group_sum
    return [
        Skill(group, int(total[0]), *(total[1:] / total[0]).tolist())
        for group, total in sorted(totals.items())
        if total[0]
    ]
