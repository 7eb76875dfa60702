"""The archive's copy of the stations' controls, which outlives both Redis and the topic."""

from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from smogcast.domain.serialization import wrap_decode_errors
from smogcast.domain.station_controls import apply_station_event, resolve_station_id
from smogcast.domain.station_events import StationControl, StationEvent
from smogcast.runtime.filesystem import write_atomically


class StationLedger(BaseModel, frozen=True):
    format: Literal[1] = 1
    controls: dict[str, StationControl] = Field(default_factory=dict)
    retired_at: dict[str, int] = Field(default_factory=dict)
    """For each retired station, the record time of its retirement in Unix seconds."""
    applied_aliases: dict[str, str] = Field(default_factory=dict)
    """The result of `get_aliases` when the tables were last rewritten."""

    def get_aliases(self) -> dict[str, str]:
        """Map each former id to the station's current one."""
        renamed_ids = (name for name, control in self.controls.items() if control.renamed_to)
        return {name: resolve_station_id(self.controls, name) for name in renamed_ids}

    def apply_event(self, event: StationEvent, record_time: int, offset: int) -> StationLedger:
        """Return the ledger after `event`, whose record has `record_time` and `offset`."""
        station, retired_at = event.station, dict(self.retired_at)
        control = apply_station_event(self.controls.get(station), event, record_time, offset)
        if control.status == "retired":
            retired_at.setdefault(station, record_time)
        else:
            retired_at.pop(station, None)
        controls = self.controls | {station: control}
        return self.model_copy(update={"controls": controls, "retired_at": retired_at})


class LedgerFile:
    def __init__(self, archive_directory: Path) -> None:
        self._path = archive_directory / "stations.json"

    def read(self) -> StationLedger:
        """Raises CorruptStateError. The result is shared, and must not be modified."""
        with wrap_decode_errors(str(self._path)):
            return _parse_ledger(self._path.read_bytes() if self._path.exists() else b"{}")

    def write(self, ledger: StationLedger) -> None:
        """The caller holds the maintenance lock."""
        write_atomically(self._path, ledger.model_dump_json().encode())


@lru_cache(maxsize=4)
def _parse_ledger(content: bytes) -> StationLedger:
    return StationLedger.model_validate_json(content)
