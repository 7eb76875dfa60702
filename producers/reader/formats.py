"""Format declarations: built-in, from a user's TOML file, and overridden with `--format`."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from smogcast.domain.errors import ConfigurationError, SmogcastError, format_validation_error
from smogcast.domain.units import UNITS, get_conversion

FORMATS_DIRECTORY: Final = Path(__file__).parents[1] / "formats"
DEFAULT_FORMAT: Final = "tidy"
UNTIL_NEXT: Final = "until next"
"""The `interval` of a log of state changes, in which a value holds until the next row."""
_ADDITIVE_FIELDS: Final = (
    "missing_values", "valid_flags", "invalid_flags", "invalid_suffixes", "ignored_columns",
)  # fmt: skip
_UNIT_FIELDS: Final = ("units", "default_units", "overriding_units")
_TABLE_KEYS: Final = ("variables", "units", "usual_units", "override_units")
_TIME_FIELDS: Final = ("time_columns", "start_columns", "end_columns")


def _convert_to_strings(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return [str(item) if isinstance(item, int | float) else item for item in items]


Strings = Annotated[list[str], BeforeValidator(_convert_to_strings)]
Repair = Literal["cpcb_units", "dst_gap", "dst_labels"]


class FileFormat(BaseModel, frozen=True, extra="forbid"):
    """Each alias is a public key of `--format` and of TOML declarations; the manual defines them.

    A `*_columns` field lists alternatives, of which the first that the header contains is used.
    """

    name: str = Field(default="", alias="name")
    version: Literal[1] = Field(default=1, alias="version")
    identifying_headers: list[list[str]] = Field(default=[], alias="marks")
    identifying_title: str = Field(default="", alias="title_mark")
    encoding: str = Field(default="utf-8-sig", alias="encoding")
    header: Strings = Field(default=[], alias="header")
    column_kind: Literal["variables", "stations"] = Field(default="variables", alias="columns")
    ignored_columns: Strings = Field(default=[], alias="ignore")
    heading_patterns: Strings = Field(default=[], alias="headings")
    hour_pattern: str = Field(default="(?!)()", alias="hour_pattern")
    hour_flag_pattern: str = Field(default="(?!)()", alias="hour_flag_pattern")
    pollutants: Literal["required", "optional"] = Field(default="required", alias="pollutants")
    repairs: Annotated[list[Repair], BeforeValidator(_convert_to_strings)] = Field(
        default=[], alias="repairs"
    )
    note: str = Field(default="", alias="note")

    station_columns: Strings = Field(default=[], alias="station")
    station_title: str = Field(default="", alias="station_title")

    time_columns: Strings = Field(default=[], alias="time")
    time_label: Literal["end", "start"] = Field(default="end", alias="label")
    start_columns: Strings = Field(default=[], alias="start")
    end_columns: Strings = Field(default=[], alias="end")
    duration_columns: Strings = Field(default=[], alias="duration")
    multi_hour_durations: Strings = Field(default=[], alias="multi_hour")
    interval: str = Field(default="", alias="interval")
    date_order: Literal["dmy", "mdy", "ymd"] | None = Field(default=None, alias="dates")
    default_date_order: Literal["dmy", "mdy"] | None = Field(default=None, alias="usual_dates")
    timezone: str = Field(default="", alias="timezone")
    default_timezone: str = Field(default="", alias="usual_timezone")
    offset_title: str = Field(default="", alias="offset_title")

    variable_aliases: dict[str, Strings] = Field(default={}, alias="variables")
    variable_columns: Strings = Field(default=[], alias="variable")
    value_columns: Strings = Field(default=[], alias="value")
    fallback_columns: Strings = Field(default=[], alias="fallback")
    channels: Strings = Field(default=[], alias="channels", max_length=2)
    fixed_variable: str = Field(default="", alias="measures")
    units: dict[str, str] = Field(default={}, alias="units")
    default_units: dict[str, str] = Field(default={}, alias="usual_units")
    overriding_units: dict[str, str] = Field(default={}, alias="override_units")
    unit_columns: Strings = Field(default=[], alias="unit")
    unit_pattern: str = Field(default="(.*)", alias="unit_pattern")
    decimal_mark: Literal["point", "comma"] | None = Field(default=None, alias="decimal")
    missing_values: Strings = Field(default=[], alias="missing")
    non_numeric: Literal["error", "missing"] = Field(default="error", alias="non_numeric")
    no_rain_markers: Strings = Field(default=[], alias="no_rain")
    invalid_suffixes: Strings = Field(default=[], alias="invalid_suffix")
    flag_columns: Strings = Field(default=[], alias="flag")
    valid_flags: Strings = Field(default=[], alias="valid")
    invalid_flags: Strings = Field(default=[], alias="invalid")
    coverage_columns: Strings = Field(default=[], alias="coverage")
    sample_count_columns: Strings = Field(default=[], alias="sample_count")

    def merge_overrides(self, overrides: FileFormat) -> FileFormat:
        """Add its aliases, units and `_ADDITIVE_FIELDS`, and replace the other fields it sets."""
        changes = overrides.model_dump(exclude_unset=True)
        if changes.keys() & _TIME_FIELDS:
            changes |= {name: getattr(overrides, name) for name in _TIME_FIELDS}
        for name in _ADDITIVE_FIELDS:
            changes[name] = getattr(overrides, name) + getattr(self, name)
        for name in _UNIT_FIELDS:
            changes[name] = getattr(self, name) | getattr(overrides, name)
        new_aliases, old_aliases = overrides.variable_aliases, self.variable_aliases
        changes["variable_aliases"] = {
            name: new_aliases.get(name, []) + old_aliases.get(name, [])
            for name in new_aliases | old_aliases
        }
        return self.model_copy(update=changes)


_LIST_KEYS: Final = {
    field.alias for field in FileFormat.model_fields.values() if field.annotation == list[str]
}


def list_builtin_formats() -> list[str]:
    """Return the names in detection order. The default is last, since it matches any header."""
    names = sorted(path.stem for path in FORMATS_DIRECTORY.glob("*.toml"))
    return sorted(names, key=lambda name: name == DEFAULT_FORMAT)


@cache
def load_builtin_format(name: str) -> FileFormat:
    if name not in (names := list_builtin_formats()):
        remedy = f"Specify a .toml file, or one of: {', '.join(names)}."
        raise ConfigurationError(f"Unknown format {name!r}. {remedy}")
    if name == DEFAULT_FORMAT:  # Every variable is recognized by its own name, too.
        base = validate_format({"variables": {quantity: quantity for quantity in UNITS}}, name)
    else:
        base = load_builtin_format(DEFAULT_FORMAT)
    keys = tomllib.loads((FORMATS_DIRECTORY / f"{name}.toml").read_text(encoding="utf-8"))
    return base.merge_overrides(validate_format(keys | {"name": name}, name))


def parse_format_option(option: str | None) -> list[FileFormat]:
    """Return the candidate formats for `[NAME or FILE.toml][,KEY=VALUE]...`."""
    name, overrides = split_format_option(option)
    if name.lower().endswith(".toml"):
        formats = [_load_format_file(Path(name).expanduser())]
    else:
        formats = list(map(load_builtin_format, [name.lower()] if name else list_builtin_formats()))
    return [file_format.merge_overrides(overrides) for file_format in formats]


def split_format_option(option: str | None) -> tuple[str, FileFormat]:
    """Return the name or path in `--format`, which may be empty, and its `KEY=VALUE` overrides."""
    name, *assignments = re.split(r"(?:^|,)\s*(?=[\w.]+=)", option or "")
    keys: dict[str, Any] = {}
    for key, value in (assignment.split("=", 1) for assignment in assignments):
        section, _, quantity = key.partition(".")
        if quantity and section in _TABLE_KEYS and type(keys.get(section, {})) is dict:
            keys.setdefault(section, {})[quantity] = value
        else:
            keys[key] = [*keys.get(key, []), value] if key in _LIST_KEYS else value
    return name, validate_format(keys, "--format")


def _load_format_file(path: Path) -> FileFormat:
    try:
        keys = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"{path}: {getattr(error, 'strerror', error)}") from None
    base = load_builtin_format(str(keys.pop("extends", DEFAULT_FORMAT)))
    return base.merge_overrides(validate_format({"name": path.name} | keys, str(path)))


def validate_format(keys: Mapping[str, Any], source_name: str) -> FileFormat:
    """Build a format from public keys. Raises ConfigurationError, prefixed with `source_name`."""
    try:
        result = FileFormat.model_validate(keys)
        units = [item for name in _UNIT_FIELDS for item in getattr(result, name).items()]
        quantities = {*result.variable_aliases, *dict(units), result.fixed_variable}
        if unknown := quantities - {*UNITS, ""}:
            raise ConfigurationError(f"{min(unknown)!r} is not one of {', '.join(UNITS)}")
        for quantity, unit in units:
            get_conversion(quantity, unit)
        "".encode(result.encoding)
        for key in ("unit_pattern", "hour_pattern", "hour_flag_pattern"):
            if re.compile(pattern := getattr(result, key)).groups != 1:
                raise ConfigurationError(f"{key}={pattern!r} must have one group")
        for pattern in result.heading_patterns:
            if "station" not in re.compile(pattern).groupindex:
                raise ConfigurationError(f"headings={pattern!r} must have a group named station")
    except ValidationError as error:
        raise ConfigurationError(f"{source_name}: {format_validation_error(error)}") from None
    except (SmogcastError, LookupError, re.error) as error:
        raise ConfigurationError(f"{source_name}: {error}") from None
    return result
