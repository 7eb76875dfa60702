"""Records how a replay changes the archived readings, and withdraws values that it replaces."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, Final

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather

from smogcast.archive.archive import Archive
from smogcast.archive.comparison import Comparison, Outcome, compare_readings
from smogcast.archive.parquet_table import TIMESTAMP_TYPE, ArrowTable, to_unix_seconds
from smogcast.archive.table_writers import write_csv
from smogcast.domain.arrays import BoolArray
from smogcast.domain.errors import SmogcastError
from smogcast.domain.timestamps import format_timestamp
from smogcast.domain.variables import VARIABLES
from smogcast.producers.replay.plan import ReplayPlan
from smogcast.runtime.filesystem import open_atomically

_CHANGE_SCHEMA: Final = pa.schema(
    {"station": pa.string(), "time": TIMESTAMP_TYPE, "variable": pa.string()}
    | {"old": pa.float64(), "new": pa.float32()}
)
EXAMPLE_COUNT: Final = 10
COUNT_NAMES: Final = ("added", "changed", "withdrawn", "unchanged", "kept")


class ChangeLog:
    """Accumulates the changes in `directory`."""

    def __init__(self, archive: Archive, directory: Path) -> None:
        self._archive, self._directory = archive, directory
        self._counts = {name: np.zeros(len(VARIABLES), np.int64) for name in COUNT_NAMES}
        self._table_count = 0
        self.saved_path: Path | None = None

    def has_overlap(self) -> bool:
        """Return whether the archive already had values that the files cover."""
        return any(self.get_total(name) for name in COUNT_NAMES if name != "added")

    def get_total(self, count_name: str) -> int:
        return int(self._counts[count_name].sum())

    def list_counts(self) -> list[dict[str, Any]]:
        """Return `variable` and the `COUNT_NAMES` for each variable that the files have."""
        columns = np.stack(list(self._counts.values()), axis=1).tolist()
        return [
            {"variable": name, **dict(zip(COUNT_NAMES, counts, strict=True))}
            for name, counts in zip(VARIABLES, columns, strict=True)
            if any(counts)
        ]

    def list_examples(self) -> list[dict[str, Any]]:
        """Return the first changes, with their times and values as text."""
        tables = (rows.slice(0, EXAMPLE_COUNT) for rows in self.iterate_changes())
        examples = list(islice(chain.from_iterable(map(pa.Table.to_pylist, tables)), EXAMPLE_COUNT))
        for row in examples:
            row["time"] = format_timestamp(int(row["time"].timestamp()))
            row["old"] = f"{row['old']:g}"
            row["new"] = "withdrawn" if row["new"] is None else f"{row['new']:g}"
        return examples

    def iterate_changes(self) -> Iterator[ArrowTable]:
        """Yield tables of the changed and withdrawn values. The first is empty."""
        yield _CHANGE_SCHEMA.empty_table()
        for index in range(self._table_count):
            yield pyarrow.feather.read_table(self._directory / f"changes-{index}")

    def save_changes(self, path: Path) -> None:
        try:
            with open_atomically(path) as file:
                write_csv(self.iterate_changes(), file)
        except OSError as error:
            raise SmogcastError(f"Cannot write the changes to {path}: {error}") from None
        self.saved_path = path

    def record_plan(
        self, plan: ReplayPlan, retractions: pd.DataFrame, replace_from: int | None
    ) -> ReplayPlan:
        """Compare `plan`, which sends `retractions`, and return it with any further ones.

        Archived values that `plan` lacks are withdrawn from Unix time `replace_from` on, and kept
        if it is None.
        """
        counts, all_retractions = self._counts, [retractions]
        counts["added"] += plan.readings[list(VARIABLES)].count().to_numpy()
        for comparison in compare_readings(self._archive, plan.readings, retractions):
            rows, _, outcomes = comparison
            is_absent, is_replaced = outcomes == Outcome.ABSENT, np.zeros(outcomes.shape, bool)
            if replace_from is not None:
                is_selected = to_unix_seconds(rows["time"]) >= replace_from
                is_replaced = is_absent & is_selected[:, None]
            masks = {
                "changed": outcomes == Outcome.CHANGED,
                "withdrawn": (outcomes == Outcome.FLAGGED) | is_replaced,
                "unchanged": outcomes == Outcome.UNCHANGED,
                "kept": is_absent & ~is_replaced,
            }
            for name, mask in masks.items():
                counts[name] += mask.sum(axis=0)
            counts["added"] -= (masks["changed"] | masks["unchanged"]).sum(axis=0)
            self._store_changes(comparison, masks["changed"] | masks["withdrawn"])
            if is_replaced.any():
                all_retractions.append(_build_retractions(rows, is_replaced))
        if len(all_retractions) == 1:
            return plan
        combined = pd.concat(table for table in all_retractions if len(table))
        return replace(plan, retractions=combined.sort_values("time", kind="stable"))

    def _store_changes(self, comparison: Comparison, mask: BoolArray) -> None:
        row_indices, columns = np.nonzero(mask)
        if not len(row_indices):
            return
        rows = comparison.rows.take(row_indices)
        old_values = np.stack([rows[name].to_numpy() for name in VARIABLES], axis=1)
        arrays = [
            rows["station"],
            rows["time"],
            pa.array(VARIABLES).take(columns),
            old_values[np.arange(len(rows)), columns],
            pa.array(comparison.new_values[mask], from_pandas=True),
        ]
        path = self._directory / f"changes-{self._table_count}"
        pyarrow.feather.write_feather(pa.table(arrays, _CHANGE_SCHEMA), path)
        self._table_count += 1


def _build_retractions(rows: ArrowTable, mask: BoolArray) -> pd.DataFrame:
    is_affected = mask.any(axis=1)
    names = [tuple(compress(VARIABLES, flags)) for flags in mask[is_affected].tolist()]
    keys: pd.DataFrame = rows.select(["station", "time"]).filter(is_affected).to_pandas()
    return keys.assign(retract=pd.Series(names, dtype="O"))
