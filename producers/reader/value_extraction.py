"""Extracts each quantity's values from a long or wide table, in canonical units."""

import glob
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Final

import numpy as np

from smogcast.domain.arrays import BoolArray, FloatArray, IntArray
from smogcast.domain.quality_control import is_out_of_range
from smogcast.domain.units import UNITS, parse_unit
from smogcast.domain.variables import Conversion
from smogcast.producers.plausibility import combine_channels
from smogcast.producers.reader.cell_text import parse_text_cells
from smogcast.producers.reader.column_mapping import ColumnMapping, ValueColumn
from smogcast.producers.reader.column_names import QuantityMatch, normalize_name
from smogcast.producers.reader.import_report import ImportReport, format_truncated_list
from smogcast.producers.reader.number_parsing import parse_numbers
from smogcast.producers.reader.raw_table import RawTable
from smogcast.producers.reader.row_validation import validate_station_ids
from smogcast.producers.reader.samples import FLAG_PREFIX, Columns
from smogcast.producers.reader.unit_selection import select_conversion
from smogcast.producers.resampling import MIN_COVERAGE

_VALUE_WITH_UNIT: Final = r"(?i)^-?[\d.,]+\s*(.?g/m.|pp[bm])$"
Masks = Mapping[str, BoolArray]


def match_row_quantities(
    table: RawTable, mapping: ColumnMapping, report: ImportReport
) -> tuple[IntArray, dict[int, QuantityMatch]]:
    """Return each row's code in a long table's variable column, and the recognized codes."""
    if mapping.variable_column is None:
        return np.zeros(len(table), np.int64), {}
    codes, texts = table.factorize_column(mapping.variable_column)
    matches = {}
    for code, text in enumerate(texts.to_pylist()):
        if match := mapping.aliases.match_name(text.removesuffix(".0")):
            matches[code], report.matched_names[text] = match, match.quantity
        else:
            report.ignored_names[f"{mapping.header[mapping.variable_column]} {text}"] += 1
            report.unmatched_names[text] += 1
    return codes, matches


class ValueExtractor:
    """Returns `Samples.values`. `excluded` maps a reason to a mask of rows to drop."""

    def __init__(
        self, table: RawTable, mapping: ColumnMapping, report: ImportReport, excluded: Masks
    ) -> None:
        self._table, self._mapping, self._format = table, mapping, mapping.format
        self._report, self._excluded_rows = report, excluded
        columns = [value.column for value in mapping.value_columns]
        channels = [v.second_channel for v in mapping.value_columns if v.second_channel is not None]
        self._columns = np.array(columns + channels)
        self._numbers, self._is_text = parse_numbers(table, self._columns.tolist(), self._format)

    def extract_by_variable(self) -> Columns:
        values: Columns = {}
        channel_index = len(self._mapping.value_columns)
        for index, spec in enumerate(self._mapping.value_columns):
            values |= self._extract_columns(spec, slice(index, index + 1))
            if spec.quantity and spec.second_channel is not None:
                second = self._extract_columns(spec, slice(channel_index, channel_index + 1))
                values[spec.quantity] = self._combine_channels(spec.quantity, values, second)
                channel_index += 1
        return values

    def _combine_channels(self, quantity: str, first: Columns, second: Columns) -> FloatArray:
        means, is_disagreeing = combine_channels(first[quantity], second[quantity])
        self._report.count_dropped("the sensor's channels disagree", quantity, is_disagreeing.sum())
        if is_disagreeing.mean() > 0.25:
            options = (f"channels={name}" for name in self._format.channels)
            self._report.warn("the sensor's channels disagree; to read only one", *options)
        return means

    def extract_by_station(self, station: str | None) -> tuple[list[str], IntArray, Columns]:
        """For one column per station: return all ids, the selected codes and their values."""
        header = self._table.column_names
        is_remark = self._is_text.any(axis=1) & np.isnan(self._numbers).all(axis=1)
        if is_remark.any():  # Cells such as `12 µg/m³` are values.
            candidates = self._columns[is_remark].tolist()
            is_remark[is_remark] = ~self._table.match_cells(candidates, _VALUE_WITH_UNIT).any(
                axis=1
            )
        self._report.ignored_names.update(header[column] for column in self._columns[is_remark])
        ids = validate_station_ids([header[column] for column in self._columns[~is_remark]])
        codes = np.flatnonzero([not station or len(ids) == 1 or name == station for name in ids])
        selection = np.flatnonzero(~is_remark)[codes]
        return ids, codes, self._extract_columns(self._mapping.value_columns[0], selection)

    def _extract_columns(self, spec: ValueColumn, selection: IntArray | slice) -> Columns:
        """Extract and concatenate the selected value columns, which `spec` describes alike."""
        numbers, excluded_rows = self._numbers[selection], dict(self._excluded_rows)
        is_retracted = np.zeros(len(self._table), bool)
        if (column := spec.flag_column) is not None:
            is_flagged = excluded_rows["flagged"] = self._parse_flags(column)
            is_missing = self._table.map_cells(column, lambda text: text.lower() == "missing", bool)
            is_retracted = is_flagged & ~np.any([is_missing, *self._excluded_rows.values()], axis=0)
        if (column := self._mapping.coverage_column) is not None:
            percent = parse_numbers(self._table, [column], self._format)[0][0]
            excluded_rows[f"under {MIN_COVERAGE:.0%} of its period"] = percent < 100 * MIN_COVERAGE
        is_included = ~np.any(list(excluded_rows.values()), axis=0)
        codes, matches = match_row_quantities(self._table, self._mapping, self._report)
        matches = {0: QuantityMatch(0, spec.quantity)} if spec.quantity else matches
        result: Columns = {}
        for code, (_, quantity, unit) in matches.items():
            row_mask = codes == code
            values = numbers if len(matches) == 1 else np.where(row_mask, numbers, np.nan)
            for reason, mask in excluded_rows.items():
                self._drop_values(values, mask, reason, quantity)
            self._clean_values(values, quantity, spec._replace(unit=unit or spec.unit))
            is_flagged = np.tile(is_retracted & row_mask, (len(values), 1))
            is_text = self._is_text[selection] & row_mask & is_included
            for i in np.flatnonzero(is_text.any(axis=1)).tolist():
                column = int(self._columns[selection][i])
                text_values, has_flag = self._parse_text(column, quantity, is_text[i])
                np.copyto(values[i], text_values, where=is_text[i])
                is_flagged[i] |= has_flag
            self._drop_values(values, is_out_of_range(quantity, values), "out of range", quantity)
            outputs = {quantity: values}
            if is_flagged.any():
                outputs[FLAG_PREFIX + quantity] = np.where(is_flagged, 1, np.float32(np.nan))
            for name, output in outputs.items():
                # Two aliases of one quantity occupy disjoint rows, and fmax ignores NaN.
                flat = output.ravel()
                result[name] = np.fmax(result[name], flat) if name in result else flat
        return result

    def _parse_text(
        self, column: int, quantity: str, mask: BoolArray
    ) -> tuple[FloatArray, BoolArray]:
        """Return the converted values of the text cells in `mask`, and those flagged as invalid."""
        cells = parse_text_cells(self._table, column, quantity, mask, self._format)
        self._report.count_dropped("not a number", quantity, cells.is_unrecognized.sum())
        self._drop_values(cells.numbers, cells.is_flagged, "flagged", quantity)
        for unit, rows in cells.units.items():
            values = cells.numbers[rows]
            conversion = select_conversion(values, quantity, unit, self._format, self._report)
            _convert_values(cells.numbers, rows, conversion)
        return cells.numbers, cells.is_flagged

    def _parse_flags(self, column: int) -> BoolArray:
        """Return the rows flagged as invalid. A pattern matches `flag` or `column_name=flag`."""
        column_name, unknown_flags = self._table.column_names[column], dict[str, None]()

        def is_invalid(text: str) -> bool:
            flag = text.lower().removesuffix(".0")
            forms = flag, f"{normalize_name(column_name)}={flag}"
            matches_invalid, matches_valid = (
                any(fnmatchcase(form, pattern.lower()) for pattern in patterns for form in forms)
                for patterns in (self._format.invalid_flags, self._format.valid_flags)
            )
            if text and not matches_invalid and not matches_valid:
                unknown_flags[text] = None
            return matches_invalid

        is_flagged: BoolArray = self._table.map_cells(column, is_invalid, bool)
        if flags := format_truncated_list(unknown_flags, 6):
            options = (f"invalid={glob.escape(flag[:60])}" for flag in list(unknown_flags)[:3])
            self._report.warn(f"kept values whose {column_name} is {flags}; to drop some", *options)
        return is_flagged

    def _drop_values(self, values: FloatArray, mask: BoolArray, reason: str, quantity: str) -> None:
        if mask.any():
            self._report.count_dropped(reason, quantity, np.count_nonzero(mask & ~np.isnan(values)))
            np.copyto(values, np.nan, where=mask)

    def _clean_values(self, values: FloatArray, quantity: str, spec: ValueColumn) -> None:
        """Drop sentinels and convert units, in place."""
        for marker in dict.fromkeys(self._format.missing_values):
            marker = marker.removeprefix(f"{quantity}=")
            if re.fullmatch(r"-?\d+(\.\d+)?", marker):
                reason = f"missing-value marker {marker}"
                self._drop_values(values, values == float(marker), reason, quantity)
        for rows, row_unit in self._group_rows_by_unit(values, spec.unit_column):
            conversion = self._select_conversion(values[..., rows], quantity, spec, row_unit)
            _convert_values(values, rows, conversion)

    def _group_rows_by_unit(
        self, values: FloatArray, unit_column: int | None
    ) -> Iterator[tuple[BoolArray | slice, str]]:
        has_value = ~np.isnan(values).all(axis=0)
        if unit_column is not None:
            codes, texts = self._table.factorize_column(unit_column)
            for code in np.unique(codes[has_value]).tolist():
                match = re.search(self._format.unit_pattern, texts[code].as_py())
                yield codes == code, (match[1] or "").strip() if match else ""
        elif has_value.any():
            yield slice(None), ""

    def _select_conversion(
        self, values: FloatArray, quantity: str, spec: ValueColumn, row_unit: str
    ) -> Conversion:
        is_shared = sum(v.unit_column == spec.unit_column for v in self._mapping.value_columns) > 1
        if spec.quantity and is_shared and parse_unit(row_unit) not in (None, *UNITS[quantity]):
            row_unit = ""  # It applies to the table's other variables.
        return select_conversion(
            values, quantity, row_unit or spec.unit, self._format, self._report
        )


def _convert_values(values: FloatArray, rows: BoolArray | slice, conversion: Conversion) -> None:
    if conversion != Conversion():
        with np.errstate(over="ignore"):
            converted = values[..., rows].astype(float) * conversion.factor + conversion.offset
            values[..., rows] = converted.round(3)
