"""Corrects the known defects of particular networks' files, as their formats request."""

from typing import Final

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.domain.arrays import IntArray
from smogcast.domain.timestamps import HOUR
from smogcast.producers.plausibility import CPCB_FAULT_CODE, PARTICULATES, correct_cpcb_units
from smogcast.producers.reader.column_mapping import ColumnMapping
from smogcast.producers.reader.import_report import ImportReport
from smogcast.producers.reader.number_parsing import parse_numbers
from smogcast.producers.reader.raw_table import RawTable
from smogcast.producers.reader.value_extraction import match_row_quantities

_INDIA_UTC_OFFSET: Final = 11 * HOUR // 2


def fill_from_fallback_columns(table: RawTable, mapping: ColumnMapping) -> RawTable:
    """Fill the empty cells of the first value column from the `fallback` columns, in order."""
    column = mapping.value_columns[0].column
    for fallback in mapping.fallback_columns:
        texts = table.get_texts(column)
        filled = pc.if_else(pc.equal(texts, ""), table.get_texts(fallback), texts)
        table = table.replace_column(column, filled)
    return table


def repair_dst_labels(times: IntArray, series_ids: IntArray, report: ImportReport) -> IntArray:
    """Restore 02:00 where software with DST relabelled the hours as 01:00, 03:00 and 03:00."""
    order = np.argsort(series_ids, kind="stable")
    steps = np.where(np.diff(series_ids[order]) == 0, np.diff(times[order]), -1)
    rows = order[1:-1][(steps[:-1] == 2 * HOUR) & (steps[1:] == 0)]
    if len(rows):
        report.warn("read the first of two rows for one hour as the missing hour before it")
    repaired = times.copy()
    repaired[rows] -= HOUR
    return repaired


def repair_cpcb_rows(
    table: RawTable,
    mapping: ColumnMapping,
    station_codes: IntArray,
    utc_offsets: IntArray,
    report: ImportReport,
) -> RawTable:
    """Correct OpenAQ's unit labels, and blank the fault code, in a long table's Indian rows."""
    value, is_indian = mapping.value_columns[0], utc_offsets == _INDIA_UTC_OFFSET
    if value.quantity or value.unit_column is None or not is_indian.any():
        return table
    codes, matches = match_row_quantities(table, mapping, ImportReport())
    quantities = pd.Series(codes).map({code: match.quantity for code, match in matches.items()})
    rows = pd.DataFrame({"station": station_codes, "quantity": quantities})
    rows["unit"] = table.get_texts(value.unit_column).to_pandas()
    rows["number"] = parse_numbers(table, [value.column], mapping.format)[0][0]
    units = rows["unit"].to_numpy(object, copy=True)
    for _, station_rows in rows[is_indian].groupby("station"):
        for unit, group in station_rows.groupby("unit"):
            labels = dict.fromkeys(group["quantity"].unique(), str(unit))
            co_values = group["number"][group["quantity"] == "co"].to_numpy()
            if (corrected := correct_cpcb_units(labels, co_values)) != labels:
                units[group.index] = group["quantity"].map(corrected).to_numpy()
                report.warn("read India's gases labelled ppb as µg/m³, and its CO as mg/m³")
    is_fault = is_indian & rows["quantity"].isin(PARTICULATES) & (rows["number"] == CPCB_FAULT_CODE)
    for quantity, count in rows["quantity"][is_fault].value_counts().items():
        report.count_dropped(f"fault code {CPCB_FAULT_CODE}", str(quantity), count)
    cells = pc.if_else(is_fault.to_numpy(), "", table.get_texts(value.column))
    table = table.replace_column(value.unit_column, pa.array(units, pa.string()))
    return table.replace_column(value.column, cells) if is_fault.any() else table
