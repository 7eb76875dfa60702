"""Recovery after a Kafka topic was recreated or truncated, or a transaction was left hanging."""

from collections.abc import Iterator
from contextlib import closing

from smogcast.application.factories import create_redis_client, run_embedded_redis
from smogcast.archive.archive import Archive
from smogcast.daemon.alerter.processor import Alerter
from smogcast.daemon.archiver.processors import create_archivers
from smogcast.daemon.delivery.dead_letters import get_delivery_stage_name
from smogcast.daemon.forecaster.state_restore import read_surviving_entries, rebuild_state
from smogcast.daemon.forecaster.state_validation import FORECASTER_RESTORE_POLICY
from smogcast.daemon.materialized_views import LatestForecasts, RecentRejections
from smogcast.domain.errors import ConfigurationError
from smogcast.domain.stations import StationRegistry
from smogcast.runtime.settings import Settings
from smogcast.streaming.errors import LogDiscontinuityError
from smogcast.streaming.kafka.bus import KafkaBus
from smogcast.streaming.kafka.offsets import OffsetManager
from smogcast.streaming.kafka.transactions import get_group
from smogcast.streaming.records import NO_RESTORE_CHECKS, Checkpoint, RestorePolicy
from smogcast.streaming.state.keys import get_stage_name
from smogcast.streaming.topics import AREA_ALERTER, AREAS, FORECASTER, FORECASTS, READINGS


def recover_deployment(settings: Settings, *, dry_run: bool) -> Iterator[tuple[str, str]]:
    """Call `recover_stages` while the daemon, and therefore its embedded Redis, is stopped."""
    if not settings.kafka:
        raise ConfigurationError("SMOGCAST_KAFKA is not set. Without Kafka, recovery is automatic.")
    with run_embedded_redis(settings):
        yield from recover_stages(settings, dry_run=dry_run)


def recover_stages(settings: Settings, *, dry_run: bool) -> Iterator[tuple[str, str]]:
    """Yield each blocked stage's name and the reason. Repair it too, unless `dry_run`."""
    archive = Archive(settings.archive_directory)
    with closing(KafkaBus(settings, lambda: create_redis_client(settings))) as bus:
        stages = _list_stages(settings, archive)
        topics = {name: topic for name, (topic, _) in stages.items()}
        hanging = bus.repair_transactions(topics, dry_run=dry_run)
        for transaction, transactional_id, is_committed in hanging:
            topic, partition = transaction.partition
            yield (
                get_stage_name(settings.namespace, get_group(transactional_id)),
                f"Kafka left {'a committed' if is_committed else 'an aborted'} transaction "
                f"hanging at offset {transaction.start_offset} of partition {partition} of {topic}",
            )
        if hanging and dry_run:
            return  # The stages' offsets cannot be read until the markers are written.
        for name, (topic, restore_policy) in stages.items():
            with closing(bus.open_offsets(name, topic, restore_policy)) as offsets:
                try:
                    offsets.load_committed_offsets(range(offsets.topic.partition_count))
                except LogDiscontinuityError as error:
                    if not dry_run:
                        stations = settings.load_stations()
                        if topic == READINGS and name != FORECASTER:  # The readings archiver.
                            archive.record_recovery()
                        _reset_stage(name, offsets, archive, bus, stations)
                    yield name, error.reason


def _list_stages(settings: Settings, archive: Archive) -> dict[str, tuple[str, RestorePolicy]]:
    """Return the topic and the restore policy of each stage."""
    stages = {FORECASTER: (READINGS, FORECASTER_RESTORE_POLICY)}
    for stage in (Alerter, LatestForecasts, RecentRejections):
        stages[stage.name] = stage.topic, stage.restore_policy
    stages[AREA_ALERTER] = AREAS, NO_RESTORE_CHECKS
    if archive.directory.exists():
        for archiver in create_archivers(archive, settings):
            stages[archiver.name] = archiver.topic, archiver.restore_policy
    for name, channel in settings.get_delivery_channels().items():
        stages[get_delivery_stage_name(name)] = channel.topic, NO_RESTORE_CHECKS
    return stages


def _reset_stage(
    name: str, offsets: OffsetManager, archive: Archive, bus: KafkaBus, stations: StationRegistry
) -> None:
    store, targets = offsets.store, offsets.get_recovery_offsets()
    # Before the state, because it fails if a worker is running. The stage stays blocked meanwhile.
    offsets.reset_offsets({partition: committed for partition, (_, committed) in targets.items()})
    stale_partitions = store.list_partitions()
    if name == FORECASTER:
        entries = read_surviving_entries(store)
        patches = rebuild_state(entries, archive, bus.read_history(FORECASTS), bus, stations)
        for partition, (offset, _) in targets.items():
            _, previous = store.get_source_and_offset(partition)
            snapshot = Checkpoint(partition, previous, offset, patches[partition], is_snapshot=True)
            store.save(snapshot)
        stale_partitions -= targets.keys()
    # The other stages rebuild their state from their topics.
    for partition in stale_partitions:
        store.delete_partition(partition)
