"""Assigns a role (station, time, value, unit or flag) to each column of a header."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from smogcast.domain.errors import InputFileError
from smogcast.domain.units import parse_unit
from smogcast.producers.plausibility import PARTICULATES
from smogcast.producers.reader.column_names import (
    AliasIndex,
    QuantityMatch,
    normalize_base_name,
    normalize_name,
)
from smogcast.producers.reader.formats import DEFAULT_FORMAT, FileFormat
from smogcast.producers.reader.raw_table import Row

_TIMEZONE_AFFIX: Final = re.compile(r"^(utc|gmt|local)|(utc|gmt|local|lst)$")
_METADATA_KEY: Final = re.compile(
    r"no|nr|id|index|row|unnamed\d+|year|month|day|hour|minute|weekday|season|mean|average|total"
)


class ValueColumn(NamedTuple):
    column: int
    quantity: str | None
    """None in a long table, whose variable column gives each row's quantity."""
    unit: str | None
    unit_column: int | None
    flag_column: int | None
    second_channel: int | None = None
    """The column of a particulate sensor's other channel."""


class ColumnMapping:
    """The column indices of `header` under `file_format`. Without `value_columns`, no match."""

    def __init__(self, header: Row, file_format: FileFormat) -> None:
        self.header, self.format = header, file_format
        self.aliases = AliasIndex(file_format.variable_aliases)
        ignored = set(map(normalize_name, file_format.ignored_columns))
        keys = {column: normalize_name(name) for column, name in enumerate(header) if name}
        self._candidates = [column for column, key in keys.items() if key not in ignored]
        self._columns_by_key: dict[str, list[int]] = {}
        self._columns_by_unnumbered_key: dict[str, list[int]] = {}
        for column in self._candidates:
            self._columns_by_key.setdefault(keys[column], []).append(column)
            # pandas saves a repeated name as Status.1.
            unnumbered_key = normalize_name(re.sub(r"\.\d+$", "", header[column]))
            self._columns_by_unnumbered_key.setdefault(unnumbered_key, []).append(column)
        # Secondary keys: the name without brackets, then without a time zone. UTC columns win.
        for column in sorted(self._candidates, key=lambda i: not re.search("utc|gmt", keys[i])):
            base_key = normalize_base_name(header[column])
            self._columns_by_key.setdefault(base_key, [column])
            self._columns_by_key.setdefault(_TIMEZONE_AFFIX.sub("", base_key), [column])

        self._assigned: set[int] = set()
        self.station_columns, self.id_widths = self._assign_columns(file_format.station_columns)
        self.start_columns = self._assign_columns(file_format.start_columns)[0]
        self.end_columns = self._assign_columns(file_format.end_columns)[0]
        if not self.start_columns and not self.end_columns:
            has_index = header[:1] == [""] and all(header[1:])  # pandas' unnamed time index.
            columns = self._assign_columns(file_format.time_columns)[0] or [0] * has_index
            is_start = any(re.search("start|begin", keys.get(column, "")) for column in columns)
            if is_start or file_format.time_label == "start":
                self.start_columns = columns
            else:
                self.end_columns = columns
        self.time_columns = self.end_columns or self.start_columns
        self.duration_column = self._assign_column(file_format.duration_columns)
        self.coverage_column = self._assign_column(file_format.coverage_columns)
        self.sample_count_column = self._assign_column(file_format.sample_count_columns)
        fallbacks = (self._assign_column([name]) for name in file_format.fallback_columns)
        self.fallback_columns = [column for column in fallbacks if column is not None]
        self.variable_column: int | None = None
        self.is_long = True
        """Whether the variable comes from `variable_column` or `measures`, not from headings."""
        self.value_columns = self._assign_value_columns() if self.time_columns else []

    def get_name(self, value: ValueColumn) -> str:
        """Return the part of a value column's heading that names its quantity."""
        name = self.header[value.column]
        return name if self.aliases.match_name(name) else self._remove_channel_suffix(name)

    def list_unused_names(self) -> Row:
        used: set[int | None] = set(self._assigned)
        for value in self.value_columns:
            used |= {value.column, value.unit_column, value.flag_column, value.second_channel}
        return [name for column, name in enumerate(self.header) if name and column not in used]

    def find_duplicate_name(self) -> str | None:
        """Return the name of a column that is read, if another column has the same name."""
        for column in self._assigned | {value.column for value in self.value_columns}:
            first, *duplicates = self._columns_by_key[normalize_name(self.header[column])]
            if duplicates:
                return self.header[first]
        return None

    def reject_duplicate_columns(self) -> None:
        if (name := self.find_duplicate_name()) is not None:
            raise InputFileError(f"the column {name!r} appears twice; rename or remove one")

    def _assign_columns(self, alternatives: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the columns and padding widths of the first `NAME[:WIDTH] + ...` that exists."""
        for alternative in alternatives:
            terms = [re.split(r":(?=\d$)", term) for term in alternative.split(" + ")]
            columns = [column for term in terms for column in self._find_columns(term[0])[:1]]
            if len(columns) == len(terms):
                self._assigned.update(columns)
                return columns, [int(term[1]) if term[1:] else 0 for term in terms]
        return [], []

    def _assign_column(self, alternatives: Sequence[str]) -> int | None:
        return next(iter(self._assign_columns(alternatives)[0]), None)

    def _find_columns(self, pattern: str) -> list[int]:
        key = normalize_name(pattern)
        if not pattern.startswith("*"):
            return self._columns_by_key.get(key, [])
        return [i for i in self._candidates if normalize_base_name(self.header[i]).endswith(key)]

    def _assign_value_columns(self) -> list[ValueColumn]:
        file_format, previously_assigned = self.format, set(self._assigned)
        if not (quantity := file_format.fixed_variable or None):
            self.variable_column = self._assign_column(file_format.variable_columns)
        if quantity or self.variable_column is not None:
            if file_format.column_kind == "stations":
                unit_column = self._assign_column(file_format.unit_columns)
                columns = [i for i in self._candidates if self._is_station_heading(i)]
                return [ValueColumn(i, quantity, None, unit_column, None) for i in columns]
            column = self._assign_column(file_format.value_columns)
            # A network's value column is read as one variable if the user names it as such.
            is_network = file_format.name != DEFAULT_FORMAT
            if column is not None and not (is_network and self._match_column(column)):
                brackets = re.search(r"[(\[](.*)[)\]]", self.header[column])
                unit = brackets[1] if brackets else None
                unit_column = self._assign_column(file_format.unit_columns)
                flag_column = self._assign_column(file_format.flag_columns)
                return [ValueColumn(column, quantity, unit, unit_column, flag_column)]
        self.variable_column, self._assigned, self.is_long = None, previously_assigned, False
        return self._find_wide_value_columns()

    def _match_column(self, column: int) -> QuantityMatch | None:
        return self.aliases.match_name(self.header[column])

    def _is_station_heading(self, column: int) -> bool:
        is_metadata = _METADATA_KEY.fullmatch(normalize_name(self.header[column]))
        return not (column in self._assigned or is_metadata or self._match_column(column))

    def _find_wide_value_columns(self) -> list[ValueColumn]:
        """Select one column per quantity: by a recognized unit, then alias rank, then position."""
        ranking = []
        for column in set(self._candidates) - self._assigned:
            name = self.header[column]
            if not (match := self.aliases.match_name(name)):
                match = self.aliases.match_name(name := self._remove_channel_suffix(name))
            if match:
                has_unknown_unit = bool(match.unit and not parse_unit(match.unit))
                is_mean = name == self.header[column]  # Channels can be checked, their mean cannot.
                ranking.append((has_unknown_unit, match.rank, is_mean, column, name, match))
        best: dict[str, ValueColumn] = {}
        for *_, column, name, (_, quantity, unit) in sorted(ranking):
            unit_column = self._find_companion(column, self.format.unit_columns)
            flag_column = self._find_companion(column, self.format.flag_columns)
            others = [i for c in self.format.channels[1:] for i in self._find_columns(name + c)]
            second = others[0] if others and quantity in PARTICULATES else None
            value = ValueColumn(column, quantity, unit, unit_column, flag_column, second)
            best.setdefault(quantity, value)
        return sorted(best.values())

    def _remove_channel_suffix(self, name: str) -> str:
        for channel in self.format.channels[:1]:
            return re.sub(rf"(?i)[ _]{re.escape(channel)}$", "", name)
        return name

    def _find_companion(self, column: int, alternatives: Sequence[str]) -> int | None:
        """Find a value's unit or flag column: named after it, shared by all, or following it."""
        base_key = normalize_base_name(self.header[column])
        for key in map(normalize_name, alternatives):
            if named_columns := self._columns_by_key.get(base_key + key):
                return named_columns[0]
            generic_columns = self._columns_by_unnumbered_key.get(key, [])
            if len(generic_columns) == 1:
                return generic_columns[0]
            if following := [other for other in generic_columns if 0 < other - column <= 2]:
                return following[0]
        return None
