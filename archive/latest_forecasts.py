"""Finds each station's latest forecasts in the archive."""

from collections.abc import Iterator
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smogcast.archive.archive import Archive
from smogcast.archive.forecasts import convert_forecast_rows
from smogcast.archive.parquet_table import get_day_range, to_unix_seconds
from smogcast.domain.timestamps import DAY

MAX_POLLUTANT_LAG_DAYS: Final = 3
"""A pollutant's forecast is omitted if it is this much older than the station's latest one."""
_CONVERSION_BATCH_ROWS: Final = 200


def iterate_latest_forecasts(archive: Archive) -> Iterator[list[dict[str, Any]]]:
    """Yield batches of parsed messages: one for each station and pollutant.

    Forecasts of a retired station, or from before its last reset, are omitted.
    """
    index, ledger = archive.origin_index.read(), archive.ledger_file.read()
    index = index.filter(~pc.field("station").isin(pa.array(list(ledger.retired_at), pa.string())))
    stations, last_days = index["station"], to_unix_seconds(index["origin"]) // DAY
    days = np.unique(last_days[:, None] - np.arange(MAX_POLLUTANT_LAG_DAYS + 1))
    reset_times = {station: control.reset_at for station, control in ledger.controls.items()}
    for former_id, station in ledger.get_aliases().items():
        reset_times[station] = max(reset_times.get(station, 0), reset_times[former_id])
    table, found_series = archive.forecasts_table, set[tuple[str, str]]()
    for day in reversed(days.tolist()):
        is_candidate = (last_days >= day) & (last_days - MAX_POLLUTANT_LAG_DAYS <= day)
        selection = *get_day_range(day), stations.filter(is_candidate).to_pylist()
        keys = table.read(*selection, ["station", "pollutant", "origin"])
        latest = keys.group_by(["station", "pollutant"]).aggregate([("origin", "max")])
        series = zip(latest["station"].to_pylist(), latest["pollutant"].to_pylist(), strict=True)
        pairs = zip(series, to_unix_seconds(latest["origin_max"]).tolist(), strict=True)
        if not (origins := {key: origin for key, origin in pairs if key not in found_series}):
            continue
        found_series |= origins.keys()
        period = min(origins.values()), max(origins.values())
        for rows in table.scan(*period, {station for station, _ in origins}):
            columns = [rows[name].to_pylist() for name in ("station", "pollutant")]
            columns += [to_unix_seconds(rows[name]).tolist() for name in ("origin", "issued_at")]
            indices = [
                row
                for row, (station, pollutant, origin, issued_at) in enumerate(
                    zip(*columns, strict=True)
                )
                if origins.get((station, pollutant)) == origin
                and issued_at >= reset_times.get(station, 0)
            ]
            for offset in range(0, len(indices), _CONVERSION_BATCH_ROWS):
                yield convert_forecast_rows(rows.take(indices[offset:][:_CONVERSION_BATCH_ROWS]))
