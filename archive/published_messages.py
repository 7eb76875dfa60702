"""Tables of messages that outlive their topics: a few columns, and the whole JSON in `event`."""

from collections.abc import Sequence
from datetime import UTC, datetime, time
from typing import Final

import pyarrow as pa

from smogcast.archive.parquet_table import TIMESTAMP_TYPE, ArrowTable, TableSpec
from smogcast.domain.alerts import Alert
from smogcast.domain.bulletins import Bulletin

_OUTLOOK_FIELDS: Final = {
    **dict.fromkeys(("pollutant", "averaging", "category"), pa.string()),
    **dict.fromkeys(("threshold", "probability", "peak"), pa.float64()),
    **dict.fromkeys(("start", "end"), TIMESTAMP_TYPE),
}
ALERTS_SPEC: Final = TableSpec(
    "alerts",
    pa.schema(
        {"station": pa.string(), "area": pa.string()}
        | dict.fromkeys(("origin", "issued_at", "expires"), TIMESTAMP_TYPE)
        | dict.fromkeys(("id", "episode", "rule", "status"), pa.string())
        | {"sequence": pa.int32()}
        | _OUTLOOK_FIELDS
        | dict.fromkeys(("headline", "event"), pa.string())
    ),
    key=("station", "origin", "id"),
    max_part_rows=20_000,
    is_correctable=False,
)
BULLETINS_SPEC: Final = TableSpec(
    "bulletins",
    pa.schema(
        {"area": pa.string(), "date": TIMESTAMP_TYPE, "revision": pa.int32(), "id": pa.string()}
        | dict.fromkeys(("origin", "issued_at"), TIMESTAMP_TYPE)
        | dict.fromkeys(("index", "today", "today_model"), pa.string())
        | dict.fromkeys(("tomorrow", "tomorrow_model"), pa.string())
        | dict.fromkeys(("headline", "event"), pa.string())
    ),
    key=("area", "date", "revision"),
    max_part_rows=20_000,
    is_correctable=False,
)


def build_alert_rows(messages: Sequence[bytes]) -> ArrowTable:
    """Return one row for each JSON message. Raises ValueError if one is not an alert."""
    rows = []
    for message in messages:
        fields = Alert.model_validate_json(message).model_dump()
        row = {"pollutant": "pm25"} | fields["outlook"] if fields["outlook"] else {}
        area = fields["station"] if "area" in fields else None
        rows.append(row | fields | {"area": area, "event": message.decode()})
    return pa.Table.from_pylist(rows, ALERTS_SPEC.schema)


def build_bulletin_rows(messages: Sequence[bytes]) -> ArrowTable:
    """Return one row for each JSON message. Raises ValueError if one is not a bulletin."""
    rows = []
    for message in messages:
        bulletin = Bulletin.model_validate_json(message)
        row = bulletin.model_dump() | {"event": message.decode()}
        row["date"] = datetime.combine(bulletin.date, time(), UTC)
        for name, day in zip(("today", "tomorrow"), bulletin.days, strict=False):
            row |= {name: day.category, f"{name}_model": day.forecast.category}
        rows.append(row)
    return pa.Table.from_pylist(rows, BULLETINS_SPEC.schema)
