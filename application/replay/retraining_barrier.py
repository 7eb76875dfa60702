"""Pauses a replay at each scheduled retraining, so that the job takes no event time."""

from collections.abc import Mapping
from contextlib import closing
from threading import Event
from typing import Final

from smogcast.application.factories import create_connection_manager
from smogcast.application.replay.synchronization import wait_for_forecaster
from smogcast.daemon.archiver.catch_up import archive_topics, read_archived_offsets
from smogcast.daemon.forecaster.model_reloader import POLL_INTERVAL_SECONDS
from smogcast.daemon.trainer.supervisor import Trainer
from smogcast.domain.errors import ConfigurationError
from smogcast.model_store.promotion import get_enabled_pollutants
from smogcast.producers.replay.sender import PauseSchedule
from smogcast.producers.replay.spool import SpooledPlan
from smogcast.runtime.settings import Settings
from smogcast.streaming.protocols import Bus
from smogcast.streaming.topics import FORECASTS, READINGS

_TRAINING_TOPICS: Final = (READINGS, FORECASTS)


def create_retraining_barrier(
    plan: SpooledPlan, settings: Settings, bus: Bus, stop: Event
) -> PauseSchedule:
    """Pause at the first origin at or after each fire time of `settings.retrain`."""
    pollutants = get_enabled_pollutants(settings)
    trainers = [Trainer(settings, stop, pollutant) for pollutant in pollutants]
    if not (schedule := trainers[0].schedule):
        raise ConfigurationError("--pause-for-retraining needs a schedule, but `retrain` is off.")
    archive, times = trainers[0].archive, plan.get_times(pollutants)
    fire_times = schedule.list_fire_times(plan.start_time, int(times.max(initial=0)))

    def run_due_jobs(origin: int, end_offsets: Mapping[int, int]) -> None:
        with closing(create_connection_manager(settings)) as connections:
            wait_for_forecaster(connections, settings, end_offsets, stop)
        if not archive.directory.is_dir():
            raise ConfigurationError(
                f"There is no archive in {archive.directory}. Pausing needs a running daemon with "
                "the same `home`, `archive` and `models` settings."
            )
        offsets = read_archived_offsets(archive, settings, bus)
        archive_topics(archive, settings, bus, {name: offsets[name] for name in _TRAINING_TOPICS})
        for trainer in trainers:
            trainer.run_due_jobs(origin, wait=True)
        stop.wait(4 * POLL_INTERVAL_SECONDS)  # Until the workers have loaded a new champion.

    return PauseSchedule(frozenset(times[times.searchsorted(fire_times)].tolist()), run_due_jobs)
