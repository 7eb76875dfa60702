"""Runs the daemon's stages one at a time, in the test's process."""

from contextlib import closing

from helpers.commands import build_cli_environment
from helpers.polling import wait_until
from smogcast.application.factories import connect_bus
from smogcast.archive.archive import Archive
from smogcast.archive.maintenance import ArchiveMaintenance
from smogcast.daemon.archiver.catch_up import archive_topics, read_archived_offsets
from smogcast.streaming.worker import Worker


def export_settings(monkeypatch, settings, **overrides):
    """Make commands use the bus and the home directory of `settings`."""
    for name, value in build_cli_environment(settings, home=settings.home, **overrides).items():
        monkeypatch.setenv(name, value)


def run_stages(settings, *stages):
    """Run each stage until it has applied every record of its topic."""
    with closing(connect_bus(settings)) as bus:
        for stage in stages:
            ends = {record.partition: record.offset + 1 for record in bus.read_history(stage.topic)}
            with closing(Worker(stage, bus)) as worker:

                def is_at_end(worker=worker, ends=ends):
                    worker.run_once(0.05)
                    offsets = worker.offsets
                    return offsets and all(offsets[key].applied >= ends[key] for key in ends)

                wait_until(is_at_end)


def update_archive(settings):
    """Archive and score all records, without storing offsets, and return the archive."""
    archive = Archive(settings.archive_directory)
    with closing(connect_bus(settings)) as bus:
        archive_topics(archive, settings, bus, read_archived_offsets(archive, settings, bus))
    ArchiveMaintenance(archive).score_forecasts()
    return archive
