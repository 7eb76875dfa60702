"""Saves and restores what the archive does not hold: open alerts and their delivery.

Records are restored by key, so the target may have another bus or partition count.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from itertools import batched
from pathlib import Path
from typing import Final

import orjson
import pyarrow as pa

from smogcast.application.backup.container import BackupManifest, ChannelProgress
from smogcast.application.factories import create_redis_client
from smogcast.archive.archive import Archive
from smogcast.archive.latest_forecasts import iterate_latest_forecasts
from smogcast.daemon.alerter.commands import CANCELLATIONS_ENTRY
from smogcast.daemon.alerter.processor import STATION_EXPIRY_SECONDS, Alerter
from smogcast.daemon.archiver.catch_up import read_stage_offsets
from smogcast.daemon.archiver.processors import create_archivers
from smogcast.daemon.delivery.dead_letters import (
    STAGE_PREFIX,
    DeadLetterStore,
    get_delivery_stage_name,
)
from smogcast.daemon.forecaster.state_restore import rebuild_state
from smogcast.daemon.materialized_views import LatestForecasts
from smogcast.runtime.settings import Settings
from smogcast.streaming.kafka.bus import KafkaBus
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import NO_RESTORE_CHECKS, Checkpoint, Message, Patch, Record
from smogcast.streaming.redis_streams.bus import RedisStreamsBus
from smogcast.streaming.state.counters import read_counters
from smogcast.streaming.topics import (
    AREA_ALERTER,
    AREAS,
    DELIVERED_TOPICS,
    FORECASTER,
    FORECASTS,
    READINGS,
)

_BATCH_RECORDS: Final = 1000
_RECORD_SCHEMA: Final = pa.schema(
    dict.fromkeys(("partition", "offset", "timestamp"), pa.int64())
    | dict.fromkeys(("key", "value"), pa.binary())
)
_ALERTER_TOPICS: Final = {Alerter.name: FORECASTS, AREA_ALERTER: AREAS}
"""The input topic of each alerter stage."""


def save_topics(settings: Settings, bus: Bus, directory: Path) -> dict[str, ChannelProgress]:
    """Write the alerts, the bulletins and the alerters' state, and return the delivery progress.

    State is read before records, so it is never ahead of them.
    """
    directory.mkdir()
    channels = _read_channels(settings, bus)
    for stage, topic in _ALERTER_TOPICS.items():
        store, entries = bus.open_store(stage, topic), dict[str, str]()
        for partition in range(bus.get_partition_count(topic)):
            entries |= {name: data.decode() for name, data in store.read_entries(partition).items()}
        if stage == AREA_ALERTER:  # This entry has no record key. The alerts record its effect.
            entries.pop(CANCELLATIONS_ENTRY, None)
        (directory / f"{stage}.json").write_bytes(orjson.dumps(entries))
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    for topic in DELIVERED_TOPICS:
        path = directory / f"{topic}.arrows"
        with pa.ipc.new_stream(str(path), _RECORD_SCHEMA, options=options) as writer:
            for records in batched(bus.read_history(topic), _BATCH_RECORDS, strict=False):
                writer.write_batch(pa.record_batch([*zip(*records, strict=True)], _RECORD_SCHEMA))
    return channels


def _read_channels(settings: Settings, bus: Bus) -> dict[str, ChannelProgress]:
    """Include the channels that only another daemon's settings name."""
    topics: dict[str, str] = {
        name: channel.topic for name, channel in settings.get_delivery_channels().items()
    }
    with closing(create_redis_client(settings)) as client:
        for stage, counters in read_counters(client, settings.namespace).items():
            if stage.startswith(STAGE_PREFIX):
                topics[stage.removeprefix(STAGE_PREFIX)] = counters.topic
        return {
            name: ChannelProgress(
                topic=topic,
                offsets=read_stage_offsets(bus, get_delivery_stage_name(name), topic),
                dead_letters=DeadLetterStore(client, settings.namespace, name).list_entries(),
            )
            for name, topic in topics.items()
        }


def restore_topics(settings: Settings, bus: Bus, directory: Path, manifest: BackupManifest) -> int:
    """Fill the empty topics and the stages' state, and return the number of latest forecasts.

    `directory` is that of `save_topics`. The archive must have been restored.
    """
    archive, channels = Archive(settings.archive_directory), manifest.channels
    windows = rebuild_state({}, archive, (), bus, settings.load_stations())
    _save_stage(bus, FORECASTER, READINGS, patches=windows)
    for stage_name, topic in _ALERTER_TOPICS.items():
        _restore_alerter(bus, stage_name, topic, directory / f"{stage_name}.json")
    for topic in DELIVERED_TOPICS:
        selected = {name: channel for name, channel in channels.items() if channel.topic == topic}
        _restore_delivered_topic(bus, topic, directory / f"{topic}.arrows", selected)
    with closing(create_redis_client(settings)) as client:
        for name, channel in channels.items():
            for letter in channel.dead_letters:
                DeadLetterStore(client, settings.namespace, name).add(letter)
    min_issued_at = manifest.created_at - STATION_EXPIRY_SECONDS
    forecast_count = _restore_latest_forecasts(archive, bus, min_issued_at)
    for stage in create_archivers(archive, settings):  # The archive has all of these records.
        _save_stage(bus, stage.name, stage.topic, bus.get_end_offsets(stage.topic))
    return forecast_count


def _restore_alerter(bus: Bus, stage: str, topic: str, path: Path) -> None:
    """The first line of an entry's name is its record key, which determines the partition."""
    patches: dict[int, list[Patch]] = defaultdict(list)
    for name, text in orjson.loads(path.read_bytes()).items():
        partition = bus.get_partition(name.partition("\n")[0].encode(), topic)
        patches[partition].append(Patch(name, None, text.encode()))
    _save_stage(bus, stage, topic, patches=patches)


def _restore_delivered_topic(
    bus: Bus, topic: str, path: Path, channels: Mapping[str, ChannelProgress]
) -> None:
    """Publish the records, and move each channel to the first one that it had not delivered."""
    next_offsets, pending_offsets = Counter[int](), {name: dict[int, int]() for name in channels}
    for records in _read_records(path):
        keyed = [record._replace(key=record.key or b"") for record in records]
        _publish_records(bus, topic, keyed)
        for record in keyed:
            partition = bus.get_partition(record.key or b"", topic)
            for name, channel in channels.items():
                if record.offset >= channel.offsets.get(record.partition, 0):
                    pending_offsets[name].setdefault(partition, next_offsets[partition])
            next_offsets[partition] += 1
    for name, offsets in pending_offsets.items():
        _save_stage(bus, get_delivery_stage_name(name), topic, {**next_offsets, **offsets})


def _restore_latest_forecasts(archive: Archive, bus: Bus, min_issued_at: int) -> int:
    """Publish them, and also build the API's view, which then needs no running stage.

    The alerter has no state for a forecast before Unix time `min_issued_at`, and would repeat its
    station's last alerts.
    """
    stage, forecast_count = LatestForecasts(), 0
    partitions = range(bus.get_partition_count(FORECASTS))
    views = {partition: stage.restore_state({}) for partition in partitions}
    for forecasts in iterate_latest_forecasts(archive):
        records = []
        for forecast in forecasts:
            issued_at = int(datetime.fromisoformat(forecast["issued_at"]).timestamp())
            if issued_at >= min_issued_at:
                partition = bus.get_partition(key := forecast["station"].encode(), FORECASTS)
                records.append(Record(partition, 0, issued_at * 1000, key, orjson.dumps(forecast)))
        _publish_records(bus, FORECASTS, records)
        stage.process_batch(records, views, bus, publish=False)
        forecast_count += len(records)
    patches = {partition: view.take_patches(snapshot=True) for partition, view in views.items()}
    _save_stage(bus, stage.name, FORECASTS, patches=patches)
    return forecast_count


def _read_records(path: Path) -> Iterator[list[Record]]:
    with pa.OSFile(str(path)) as file, pa.ipc.open_stream(file) as reader:
        for batch in reader:
            yield [Record(**row) for row in batch.to_pylist()]


def _publish_records(bus: Bus, topic: str, records: Iterable[Record]) -> None:
    bus.send([Message(topic, key, value, timestamp) for _, _, timestamp, key, value in records])
    if isinstance(bus, RedisStreamsBus):
        bus.trim_topics()  # Otherwise only the forecaster trims, and a full stream would block.


def _save_stage(
    bus: Bus,
    stage: str,
    topic: str,
    offsets: Mapping[int, int] | None = None,
    *,
    patches: Mapping[int, Sequence[Patch]] | None = None,
) -> None:
    """Replace the stage's state with `patches`, at `offsets`. A missing offset is 0."""
    partitions, store = range(bus.get_partition_count(topic)), bus.open_store(stage, topic)
    targets = {partition: (offsets or {}).get(partition, 0) for partition in partitions}
    if isinstance(bus, KafkaBus):
        with closing(bus.open_offsets(stage, topic, NO_RESTORE_CHECKS)) as committed_offsets:
            committed_offsets.reset_offsets(targets)
    for partition, offset in targets.items():
        _, previous = store.get_source_and_offset(partition)
        entries = (patches or {}).get(partition, [])
        store.save(Checkpoint(partition, previous, offset, entries, is_snapshot=True))
