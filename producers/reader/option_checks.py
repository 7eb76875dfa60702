"""Rejects the keys of `--format` that had no effect on any file.

Keys that describe what a cell may contain, such as `missing` or `dates`, are exempt: whether they
apply varies between files of one layout.
"""

from typing import Final

from smogcast.domain.errors import ConfigurationError
from smogcast.producers.reader.column_mapping import ColumnMapping
from smogcast.producers.reader.column_names import AliasIndex, normalize_name
from smogcast.producers.reader.formats import FileFormat
from smogcast.producers.reader.import_report import ImportReport, format_truncated_list
from smogcast.producers.reader.layouts import Layout
from smogcast.producers.reader.raw_table import RawTable

_COLUMN_KEYS: Final = (
    "station", "time", "start", "end", "duration", "variable", "value", "unit", "flag", "coverage",
    "sample_count", "fallback",
)  # fmt: skip
_REASONS: Final = dict.fromkeys(_COLUMN_KEYS, "no such column is read") | {
    "label": "the headings state whether the times are starts or ends",
    "interval": "the rows have both a start and an end",
    "timezone": "the times or their heading state a UTC offset",
    "encoding": "the files are not text",
    "header": "the files are not CSV",
    "columns": "it requires measures= or a variable column",
    "measures": "the columns name their own variables",
    "station_title": "no title row has this label",
}


def list_effective_keys(table: RawTable, layout: Layout) -> set[str]:
    """Return the keys that apply to `table`, which `layout` has reshaped."""
    mapping = layout.mapping
    file_format, values = mapping.format, mapping.value_columns
    has_both_times = bool(mapping.start_columns and mapping.end_columns)
    effects = {
        "station": mapping.station_columns and not layout.has_station_headings,
        "time": True,  # Without it, no header is found.
        "start": mapping.start_columns,
        "end": mapping.end_columns,
        "label": not has_both_times and _get_label(mapping) == file_format.time_label,
        "interval": not has_both_times,
        "duration": mapping.duration_column is not None and not has_both_times,
        "variable": mapping.variable_column is not None,
        "value": mapping.is_long,
        "measures": mapping.is_long or layout.has_station_headings,
        "columns": mapping.is_long
        or layout.has_station_headings
        or file_format.column_kind == "variables",
        "unit": any(value.unit_column is not None for value in values),
        "flag": any(value.flag_column is not None for value in values),
        "coverage": mapping.coverage_column is not None,
        "sample_count": mapping.sample_count_column is not None,
        "fallback": mapping.fallback_columns,
        "station_title": table.get_title_value(file_format.station_title),
    }
    ignored = {*map(normalize_name, file_format.ignored_columns)} & {
        *map(normalize_name, mapping.header)
    }
    return {key for key, effect in effects.items() if effect} | {f"ignore={key}" for key in ignored}


def _get_label(mapping: ColumnMapping) -> str:
    return "end" if mapping.end_columns else "start"


def reject_ineffective_overrides(overrides: FileFormat, report: ImportReport) -> None:
    """Raise ConfigurationError for the first key of `overrides` that `report` shows as unused."""
    problems = {
        f"{key}={value[0] if isinstance(value, list) else value}": _REASONS[key]
        for key, value in overrides.model_dump(by_alias=True, exclude_unset=True).items()
        if key in _REASONS and key not in report.used_keys and value not in ("", [""])
    }
    for name in overrides.ignored_columns:
        if f"ignore={normalize_name(name)}" not in report.used_keys:
            problems[f"ignore={name}"] = "there is no such column"
    aliases = AliasIndex(overrides.variable_aliases)
    matches = [aliases.match_name(name.removesuffix(".0")) for name in report.matched_names]
    for quantity in overrides.variable_aliases.keys() - {m.quantity for m in matches if m}:
        unread = format_truncated_list(report.ignored_names, 40) or "none"
        option = f"variables.{quantity}={overrides.variable_aliases[quantity][0]}"
        problems[option] = f"no such name is read (the unread names are: {unread})"
    for key, units in (("units", overrides.units), ("override_units", overrides.overriding_units)):
        for quantity in units.keys() - report.declared_units.keys():
            option = f"{key}.{quantity}={units[quantity]}"
            if stated := report.stated_units.get(quantity):
                problems[option] = (
                    f"the file states {stated}; if that is wrong, use override_{option}"
                )
            elif quantity not in report.matched_names.values():
                problems[option] = f"found no {quantity}"
    for option, reason in problems.items():
        raise ConfigurationError(f"--format {option} has no effect: {reason}.")
