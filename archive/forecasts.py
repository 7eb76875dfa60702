"""Schema of the forecasts table: the fields of `Forecast`, with each quantile as a column."""

import io
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.json

from smogcast.archive.parquet_table import TIMESTAMP_TYPE, ArrowTable, TableSpec
from smogcast.domain.events import DAILY_FIELDS
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.spatial.sectors import SECTORS
from smogcast.domain.timestamps import format_timestamp
from smogcast.domain.variables import POLLUTANTS, VARIABLES

_QUANTILE_FIELDS: Final = dict.fromkeys(QUANTILE_NAMES, pa.list_(pa.float32()))
_SCALAR_FIELDS: Final = {
    **dict.fromkeys(("id", "station", "pollutant"), pa.string()),
    **dict.fromkeys(("origin", "issued_at"), TIMESTAMP_TYPE),
    "model": pa.string(),
}
_DAILY_FIELDS: Final = {
    "timezone": pa.string(),
    "dates": pa.list_(pa.string()),
    **dict.fromkeys(DAILY_FIELDS.values(), pa.struct(_QUANTILE_FIELDS)),
}
_ATTENTION_INPUT_NAMES: Final = (*VARIABLES, "year", "month", "weather_forecast")
_ATTENTION_FIELDS: Final = {
    "variables": pa.struct(dict.fromkeys(_ATTENTION_INPUT_NAMES, pa.float32())),
    "time": pa.list_(pa.float32()),
    "time_edges": pa.list_(pa.int16()),
    "region": pa.struct(dict.fromkeys(SECTORS, pa.float32())),
}
_INPUT_FIELDS: Final = {
    "coverage": pa.float32(),
    "weather_forecast": pa.bool_(),
    "weather_simulated": pa.bool_(),
    "stuck": pa.struct(dict.fromkeys(VARIABLES, pa.int16())),
    "neighbours": pa.int32(),
    "health": pa.struct({"state": pa.string(), "cause": pa.string()}),
}
_STRUCT_FIELDS: Final = {
    "daily": pa.struct(_DAILY_FIELDS),
    "attention": pa.struct(_ATTENTION_FIELDS),
    "inputs": pa.struct(_INPUT_FIELDS),
}
_PARSE_OPTIONS: Final = pyarrow.json.ParseOptions(
    pa.schema(_SCALAR_FIELDS | {"quantiles": pa.struct(_QUANTILE_FIELDS)} | _STRUCT_FIELDS),
    unexpected_field_behavior="ignore",
)
FORECASTS_SPEC: Final = TableSpec(
    "forecasts",
    pa.schema(_SCALAR_FIELDS | _QUANTILE_FIELDS | _STRUCT_FIELDS),
    key=("station", "origin", "pollutant"),
    max_part_rows=10_000,
    is_correctable=False,
)


def build_forecast_rows(messages: Sequence[bytes]) -> ArrowTable:
    """Return one row for each JSON message. Raises ValueError if one is not a forecast."""
    lines = b"\n".join(messages)
    read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    parsed = pyarrow.json.read_json(io.BytesIO(lines), read_options, _PARSE_OPTIONS)
    quantiles = dict(zip(QUANTILE_NAMES, parsed["quantiles"].flatten(), strict=True))
    columns = dict(zip(parsed.column_names, parsed.columns, strict=True)) | quantiles
    if len(parsed) != len(messages):
        raise ValueError(f"expected {len(messages)} JSON objects, got {len(parsed)}")
    if missing_names := [name for name, column in columns.items() if column.null_count]:
        raise ValueError(f"missing fields: {', '.join(missing_names)}")
    if unknown_names := set(parsed["pollutant"].unique().to_pylist()) - set(POLLUTANTS):
        raise ValueError(f"unknown pollutant={min(unknown_names)[:40]!r}")
    return pa.table(columns, FORECASTS_SPEC.schema)


def _convert_to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_to_json_value(value[key]) for key in value if value[key] is not None}
    if isinstance(value, list):
        return [_convert_to_json_value(item) for item in value]
    if isinstance(value, datetime):
        return format_timestamp(int(value.timestamp()))
    # The shortest decimal that identifies the float32, which is how forecasts are serialized.
    return float(str(np.float32(value))) if isinstance(value, float) else value


def convert_forecast_rows(rows: ArrowTable) -> list[dict[str, Any]]:
    """Invert `build_forecast_rows`, returning the messages as parsed JSON."""
    events = [{"version": 1, **_convert_to_json_value(row)} for row in rows.to_pylist()]
    for event in events:
        event["quantiles"] = {name: event.pop(name) for name in QUANTILE_NAMES}
    return events
