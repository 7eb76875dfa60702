"""Read-only access to the stages' state in Redis, from outside their workers."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, product
from typing import Final, NamedTuple

from smogcast.domain.events import Forecast
from smogcast.domain.retraction import Retraction
from smogcast.domain.sliding_window import HEADER_BYTES, SlidingWindow, decode_origins
from smogcast.domain.station_controls import decode_controls
from smogcast.domain.station_events import StationControl
from smogcast.domain.variables import Pollutant
from smogcast.streaming.connection_manager import ConnectionManager
from smogcast.streaming.redis_client import get_many
from smogcast.streaming.state import forecast_summaries, keys
from smogcast.streaming.state.forecast_summaries import LATEST_STAGE, REJECTS_STAGE, SUMMARY_ENTRIES
from smogcast.streaming.state.heartbeat import read_progress
from smogcast.streaming.topics import FORECASTER, FORECASTS, READINGS, REJECTED

STAGE_TOPICS: Final = {FORECASTER: READINGS, LATEST_STAGE: FORECASTS, REJECTS_STAGE: REJECTED}
_STATIONS_PER_PIPELINE: Final = 1000


class KnownStations(NamedTuple):
    active: set[str]
    """The stations that have a window or a pending reading."""
    retracted: set[str]


class StateReader:
    """Thread-safe. Raises TransientConnectionError, or CorruptStateError for undecodable state."""

    def __init__(self, connections: ConnectionManager, namespace: str) -> None:
        self._connections, self._namespace = connections, namespace

    def read_forecasts(
        self, station_ids: Sequence[str], pollutant: Pollutant
    ) -> list[bytes | None]:
        """Return each station's latest forecast event as JSON, or None."""
        return self._get_values(self._build_station_keys(LATEST_STAGE, pollutant, station_ids))

    def read_latest_forecast(self, station_id: str, pollutant: Pollutant) -> Forecast | None:
        (payload,) = self.read_forecasts([station_id], pollutant)
        return Forecast.model_validate_json(payload) if payload else None

    def read_windows(self, station_ids: Sequence[str]) -> list[SlidingWindow | None]:
        entry_keys = self._build_station_keys(FORECASTER, keys.WINDOW_KIND, station_ids)
        values = self._get_values(entry_keys)
        return [SlidingWindow.from_bytes(value) if value else None for value in values]

    def read_retractions(self, station_ids: Sequence[str]) -> dict[str, Retraction]:
        """Return the retraction of each of `station_ids` that has one."""
        entry_keys = self._build_station_keys(FORECASTER, keys.RETRACTION_KIND, station_ids)
        values = zip(station_ids, self._get_values(entry_keys), strict=True)
        return {station_id: Retraction.from_bytes(value) for station_id, value in values if value}

    def read_confirmed_origins(self, station_ids: Sequence[str]) -> dict[str, list[int]]:
        """Return each pollutant's last forecast origin, for the stations that have a window."""
        kinds = keys.TIMESTAMP_JUMP_KIND, keys.PREVIOUS_WINDOW_KIND, keys.WINDOW_KIND
        origins = {}
        for batch in batched(station_ids, _STATIONS_PER_PIPELINE, strict=False):
            keys_by_kind = [self._build_station_keys(FORECASTER, kind, batch) for kind in kinds]
            with self._connections.use_redis() as client:
                pipeline = client.pipeline(transaction=False)
                for station_keys in zip(*keys_by_kind, strict=True):
                    for key in station_keys:
                        pipeline.getrange(key, 0, HEADER_BYTES - 1)
                headers = batched(pipeline.execute(), len(kinds), strict=True)
            for station_id, (jump, previous, current) in zip(batch, headers, strict=True):
                # An unconfirmed timestamp jump may still be undone.
                if header := previous if jump else current:
                    origins[station_id] = decode_origins(header)
        return origins

    def has_entry(self, kind: str, station_id: str) -> bool:
        """Return whether the forecaster stores an entry of `kind` for the station."""
        return any(self._get_values(self._build_station_keys(FORECASTER, kind, [station_id])))

    def read_controls(self) -> dict[str, StationControl]:
        """Return the control of each station that has had a station event."""
        owners = self._list_partition_keys(FORECASTER)
        names = [keys.build_entry_key(owner.checkpoint, keys.CONTROLS_ENTRY) for owner in owners]
        return decode_controls(filter(None, self._get_values(names)))

    def list_known_stations(self) -> KnownStations:
        stations: defaultdict[str, set[str]] = defaultdict(set)
        for name, _ in self._list_entries(FORECASTER):
            kind, _, station_id = name.partition(":")
            stations[kind].add(station_id)
        active = stations[keys.WINDOW_KIND] | stations[keys.PENDING_READING_KIND]
        return KnownStations(active, stations[keys.RETRACTION_KIND])

    def read_summaries(self) -> tuple[list[str], dict[Pollutant, forecast_summaries.Columns]]:
        """Return every station that has a forecast, and each pollutant's rows for them."""
        entries = product(self._list_partition_keys(LATEST_STAGE), SUMMARY_ENTRIES)
        entry_keys = [keys.build_entry_key(owner.checkpoint, name) for owner, name in entries]
        partitions = batched(self._get_values(entry_keys), len(SUMMARY_ENTRIES), strict=True)
        return forecast_summaries.decode_tables(
            dict(zip(SUMMARY_ENTRIES, values, strict=True)) for values in partitions
        )

    def list_rejections(self) -> list[tuple[str, str]]:
        """Return the entry name and checkpoint key of each stored rejection, newest first."""
        return sorted(self._list_entries(REJECTS_STAGE), reverse=True)

    def read_rejections(self, entries: Sequence[tuple[str, str]]) -> list[tuple[int, bytes]]:
        """Return the (timestamp in ms, JSON) of those of `list_rejections` that still exist."""
        values = self._get_values([keys.build_entry_key(prefix, name) for name, prefix in entries])
        rejections = zip((int(name.split(":")[0]) for name, _ in entries), values, strict=True)
        return [(timestamp, value) for timestamp, value in rejections if value]

    def read_offsets(self, stage: str) -> dict[int, int]:
        """Return the stored offset of each partition of `stage`."""
        return {partition: offset for partition, (offset, _) in self._read_progress(stage).items()}

    def is_served(self, stage: str) -> bool:
        """Return whether every partition of `stage` has a live worker."""
        return all(has_worker for _, has_worker in self._read_progress(stage).values())

    def _read_progress(self, stage: str) -> dict[int, tuple[int, bool]]:
        group_id = keys.build_group_id(self._namespace, stage)
        partitions = self._get_partitions(stage)
        with self._connections.use_redis() as client:
            return read_progress(client, group_id, partitions)

    def _get_partitions(self, stage: str) -> range:
        return range(self._connections.get_partitioner().get_partition_count(STAGE_TOPICS[stage]))

    def _list_partition_keys(self, stage: str) -> list[keys.PartitionKeys]:
        group_id = keys.build_group_id(self._namespace, stage)
        return [keys.PartitionKeys(group_id, index) for index in self._get_partitions(stage)]

    def _list_entries(self, stage: str) -> list[tuple[str, str]]:
        """Return the name and checkpoint key of every entry of `stage`."""
        partitions = self._list_partition_keys(stage)
        with self._connections.use_redis() as client:
            pipeline = client.pipeline(transaction=False)
            for partition in partitions:
                pipeline.smembers(partition.entry_names)
            replies = zip(partitions, pipeline.execute(), strict=True)
        return [
            (name.decode(), partition.checkpoint) for partition, names in replies for name in names
        ]

    def _build_station_keys(self, stage: str, kind: str, station_ids: Sequence[str]) -> list[str]:
        partitions, topic = self._list_partition_keys(stage), STAGE_TOPICS[stage]
        get_partition = self._connections.get_partitioner().get_partition
        return [
            keys.build_entry_key(
                partitions[get_partition(station_id.encode(), topic)].checkpoint,
                keys.build_entry_name(kind, station_id),
            )
            for station_id in station_ids
        ]

    def _get_values(self, entry_keys: Sequence[str]) -> list[bytes | None]:
        with self._connections.use_redis() as client:
            return get_many(client, entry_keys)
