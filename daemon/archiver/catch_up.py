"""Archives, from outside the daemon, the records that its archivers have not read yet."""

from collections.abc import Mapping
from itertools import batched

from smogcast.archive.archive import Archive
from smogcast.archive.maintenance import ArchiveMaintenance
from smogcast.daemon.archiver.processors import create_archivers
from smogcast.runtime.settings import Settings
from smogcast.streaming.protocols import Bus
from smogcast.streaming.records import Offsets


def read_stage_offsets(bus: Bus, stage: str, topic: str) -> dict[int, int]:
    """Return the stored offset of each partition, which is 0 without a checkpoint."""
    store, partitions = bus.open_store(stage, topic), range(bus.get_partition_count(topic))
    return {partition: store.get_offset(partition) or 0 for partition in partitions}


def read_archived_offsets(archive: Archive, settings: Settings, bus: Bus) -> dict[str, Offsets]:
    """Return, by topic, the offsets before which every record is in `archive`."""
    stages = create_archivers(archive, settings)
    return {stage.topic: read_stage_offsets(bus, stage.name, stage.topic) for stage in stages}


def archive_topics(
    archive: Archive, settings: Settings, bus: Bus, start_offsets: Mapping[str, Offsets]
) -> None:
    """Archive each topic in `start_offsets` from there to its end, and compact the tables.

    Safe beside running archivers, because compaction drops repeated records. Downstream topics are
    read first, so the archive has the readings of every forecast, and the forecast of every alert.
    """
    for stage in reversed(create_archivers(archive, settings)):
        if stage.topic in start_offsets:
            records = bus.read_history(stage.topic, start_offsets[stage.topic])
            for batch in batched(records, settings.batch, strict=False):
                stage.process_batch(batch, {}, bus, publish=True)
    ArchiveMaintenance(archive).compact_tables()
