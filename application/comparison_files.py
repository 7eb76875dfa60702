"""Reads another system's forecasts, for `--compare`."""

import io
import re
from pathlib import Path
from typing import Final, cast, get_args

import numpy as np
import pandas as pd

from smogcast.domain.arrays import FloatArray, IntArray, create_nan_array
from smogcast.domain.averaging import Statistic
from smogcast.domain.errors import InputFileError
from smogcast.domain.quality_control import is_out_of_range
from smogcast.domain.quantiles import MEDIAN_INDEX, QUANTILE_NAMES
from smogcast.domain.spreadsheet import escape_formula
from smogcast.domain.stations import StationRegistry
from smogcast.domain.timestamps import DAY, HOUR, to_unix_seconds
from smogcast.domain.variables import VARIABLE_SPECS, Pollutant
from smogcast.forecasting.evaluation.external_forecasts import ExternalForecasts
from smogcast.producers.reader.file_discovery import wrap_file_errors
from smogcast.producers.reader.import_report import format_truncated_list

type ComparisonSource = Path | pd.DataFrame

_ISSUE_COLUMNS: Final = ("origin", "issued_at")
_OFFSET_PATTERN: Final = r":\d\d(?:\.\d+)?\s*(?:Z|[+-]\d\d(?::?\d\d)?)$"


def _read_table(source: ComparisonSource) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source
    if source.suffix.lower() == ".parquet":
        return pd.read_parquet(source)
    if source.suffix.lower() in (".xlsx", ".xls", ".ods"):
        return pd.read_excel(source, engine="calamine", dtype=str, keep_default_na=False)
    content = source.read_bytes()
    separator = chr(max(b",;\t", key=content.partition(b"\n")[0].count))
    return pd.read_csv(io.BytesIO(content), sep=separator, dtype=str, keep_default_na=False)


def _normalize_unit(unit: str) -> str:
    return unit.lower().translate(str.maketrans("µμ³", "uu3", " ^"))


def _parse_heading(heading: object) -> tuple[str, str]:
    """Split a heading such as `PM2.5 (µg/m³)` into `pm25` and its unit, which may be empty."""
    name, *unit = re.split(r"[(\[\])]", str(heading))
    name = re.sub(r"[ -]+", "_", name.strip().lower().replace(".", ""))
    return name, _normalize_unit("".join(unit))


def _reject_cells(column: pd.Series, is_invalid: pd.Series | np.ndarray, problem: str) -> None:
    if is_invalid.any():
        raise InputFileError(f"{column.name}={str(column[is_invalid].iloc[0])[:40]!r} {problem}")


def _parse_values(column: pd.Series, unit: str, pollutant: Pollutant) -> FloatArray:
    """Return µg/m³. An empty cell, `NA` or a sentinel such as -999 becomes NaN."""
    units = VARIABLE_SPECS[pollutant].units
    factors = {"": 1.0} | {_normalize_unit(name): units[name].factor for name in units}
    if unit not in factors:
        raise InputFileError(f"{column.name} has the unit {unit!r}, expected {', '.join(units)}")
    numbers = pd.to_numeric(column, errors="coerce")
    unparsed = column[numbers.isna()].dropna().astype(str)
    is_missing = unparsed.str.strip().str.lower().isin(["", "-", "na", "n/a", "nan", "null"])
    _reject_cells(unparsed, ~is_missing, "is not a number with a decimal point")
    values = numbers.to_numpy(np.float32, na_value=np.nan) * np.float32(factors[unit])
    return np.where(is_out_of_range(pollutant, values), np.float32(np.nan), values)


def _parse_times(column: pd.Series, timezones: pd.Series) -> IntArray:
    """Parse ISO 8601. A time without an offset is in the time zone of its row."""
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        _reject_cells(column, column.isna(), "is not a time")
        return to_unix_seconds(column)
    text = column.astype(str).str.strip()
    times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    _reject_cells(text, times.isna(), "is not an ISO 8601 time, such as 2024-01-31T08:00+01:00")
    seconds, is_naive = to_unix_seconds(times), ~text.str.contains(_OFFSET_PATTERN)
    for timezone in timezones[is_naive].unique():
        rows = (is_naive & (timezones == timezone)).to_numpy()
        local_times = times[rows].dt.tz_localize(None)
        local_times = local_times.dt.tz_localize(timezone, ambiguous="NaT", nonexistent="NaT")
        _reject_cells(text[rows], local_times.isna(), "falls on a DST transition; add its offset")
        seconds[rows] = to_unix_seconds(local_times)
    return seconds


def _parse_dates(column: pd.Series) -> IntArray:
    text = column.astype(str).str.strip()
    dates = pd.to_datetime(text.str[:10], format="%Y-%m-%d", errors="coerce")
    is_invalid = dates.isna() | ~text.str[10:].str.fullmatch("([ T]00:00(:00)?)?")
    _reject_cells(text, is_invalid, "is not a date such as 2024-01-31; name a column of hours time")
    return to_unix_seconds(dates)


def _extract_values(table: pd.DataFrame, units: dict[str, str], pollutant: Pollutant) -> FloatArray:
    """Return the quantiles, with NaN for absent ones, or else the point forecast."""
    point_column = next((name for name in ("q50", pollutant, "value") if name in table), None)
    if point_column is None:
        raise InputFileError(
            f"expected a column {pollutant}, value or q50, found {format_truncated_list([*units])}"
        )
    median = _parse_values(table[point_column], units[point_column], pollutant)
    if not any(name in table for name in QUANTILE_NAMES if name != "q50"):
        return median[:, None]
    values = create_nan_array(len(table), len(QUANTILE_NAMES))
    for index, name in enumerate(QUANTILE_NAMES):
        if name in table:
            values[:, index] = _parse_values(table[name], units[name], pollutant)
    values[:, MEDIAN_INDEX] = median
    return values


def _get_statistic(table: pd.DataFrame) -> Statistic:
    statistics = table["statistic"].unique().tolist() if "statistic" in table else ["mean"]
    if len(statistics) > 1 or statistics[0] not in get_args(Statistic):
        expected = ", ".join(get_args(Statistic))
        raise InputFileError(
            f"statistic has the values {statistics[:5]}, expected one of {expected}"
        )
    return cast("Statistic", statistics[0])


def read_external_forecasts(
    name: str,
    source: ComparisonSource,
    pollutant: Pollutant,
    station_ids: list[str],
    stations: StationRegistry,
) -> ExternalForecasts:
    """Read the forecasts of `pollutant` at `station_ids`. Raises InputFileError.

    docs/guides/verification.md describes the columns.
    """
    with wrap_file_errors(source if isinstance(source, Path) else name):
        table = _read_table(source)
        headings = [*map(_parse_heading, table.columns)]
        table, units = table.set_axis([name for name, _ in headings], axis=1), dict(headings)
        is_daily = "time" not in table
        if (
            "station" not in table
            or (is_daily and "date" not in table)
            or len(units) < len(headings)
        ):
            found = format_truncated_list([name for name, _ in headings])
            raise InputFileError(
                f"expected distinct columns with station and time or date: {found}"
            )
        if "pollutant" in table:
            pollutants = table["pollutant"].astype(str).str.lower().str.replace(".", "")
            if (table := table[pollutants == pollutant]).empty:
                raise InputFileError(f"no row has pollutant={pollutant}")
        known_ids = {alias: id_ for id_ in station_ids for alias in (escape_formula(id_), id_)}
        ids = (file_ids := table["station"].astype(str)).map(known_ids)
        if ids.isna().all():
            raise InputFileError(
                f"its stations ({format_truncated_list(file_ids.dropna().unique().tolist())}) do "
                f"not include any of those that are scored ({format_truncated_list(station_ids)})"
            )
        table, ids = table[ids.notna()].reset_index(drop=True), ids.dropna().reset_index(drop=True)
        timezones = ids.map({id_: stations.get_timezone_name(id_) for id_ in station_ids})
        times = _parse_dates(table["date"]) if is_daily else _parse_times(table["time"], timezones)
        if not is_daily and len(steps := np.diff(np.unique(times))) and steps.min() >= DAY - HOUR:
            raise InputFileError("time has one value per day; name the column of a daily file date")
        issue_column = next((column for column in _ISSUE_COLUMNS if column in table), None)
        issue_times = _parse_times(table[issue_column], timezones) if issue_column else None
        keys = pd.DataFrame({"station": ids, "issued_at": issue_times, "time": times})
        problem = f"occurs twice for one station{f' and {issue_column}' if issue_column else ''}"
        remedy = "" if issue_column else "; add a column issued_at"
        _reject_cells(table["date" if is_daily else "time"], keys.duplicated(), problem + remedy)
        values = _extract_values(table, units, pollutant)
        statistic = _get_statistic(table) if is_daily else None
    return ExternalForecasts(name, ids.to_numpy(object), issue_times, times, values, statistic)
