"""Operations on the model store that an operator requests."""

from pathlib import Path
from threading import Event
from typing import Any

import structlog

from smogcast.application.factories import open_model_store
from smogcast.domain.errors import InsufficientDataError, SmogcastError
from smogcast.domain.timestamps import HOUR
from smogcast.domain.variables import POLLUTANTS, Pollutant
from smogcast.model_store.decisions import Decision
from smogcast.model_store.model_directory import read_artifact, select_model_directory
from smogcast.model_store.promotion import get_champion, pin_version
from smogcast.model_store.store import ModelStore
from smogcast.runtime.settings import Settings


def _find_pollutant(settings: Settings, version: str | None, default: Pollutant) -> Pollutant:
    """Return the pollutant whose store contains `version`, or else `default`."""
    stores = (ModelStore(settings.models_url, pollutant) for pollutant in POLLUTANTS)
    return next(
        (store.pollutant for store in stores if version and store.has_version(version)), default
    )


def _get_serving_version(store: ModelStore) -> str:
    return store.find_serving_version(store.read_state()) or get_champion(store)


def find_model_store(settings: Settings, version: str | None, pollutant: Pollutant) -> ModelStore:
    """Open the store that contains `version`, or else the store of `pollutant`."""
    return open_model_store(settings, _find_pollutant(settings, version, pollutant))


def resolve_version(
    settings: Settings, version: str | None, pollutant: Pollutant
) -> tuple[str | None, Pollutant]:
    """Replace `champion` by the version that serves `pollutant`, and find a version's pollutant."""
    if version == "champion":
        return _get_serving_version(open_model_store(settings, pollutant)), pollutant
    return version, _find_pollutant(settings, version, pollutant)


def describe_version(store: ModelStore, version: str | None) -> dict[str, Any]:
    """Return the manifest and decisions of `version`, by default the serving one, as JSON data."""
    version = version or _get_serving_version(store)
    manifest = store.read_manifest(version)
    decisions = [
        decision.model_dump(mode="json", exclude_none=True)
        for decision in store.read_decisions()
        if decision.version == manifest.name
    ]
    return manifest.model_dump(mode="json") | {"decisions": decisions}


def add_model(settings: Settings, directory: str, reason: str, pollutant: Pollutant | None) -> str:
    """Copy a model directory, or `starter`, into its pollutant's store. Returns the version."""
    model_path = None if directory == "starter" else Path(directory)
    artifact = read_artifact(select_model_directory(model_path, pollutant))
    return open_model_store(settings, artifact.manifest.pollutant).add_version(artifact, reason)


def set_pin(store: ModelStore, version: str | None, reason: str, *, pinned: bool) -> None:
    """Pin `version`, by default the champion, or remove the current pin."""
    if pinned:
        pin_version(store, version or get_champion(store), reason)
    else:
        version = store.read_state().pinned
        store.record_decision(Decision(action="unpin", version=version, reason=reason))


def retrain_model(
    settings: Settings, pollutant: Pollutant, as_of: int | None, stop: Event
) -> Decision:
    """Run a job on the archive up to Unix time `as_of`. Raises if it fails or is stopped."""
    from smogcast.archive.valid_readings import find_latest_reading_time
    from smogcast.daemon.trainer.job_selection import Job
    from smogcast.daemon.trainer.supervisor import Trainer

    trainer = Trainer(settings, stop, pollutant)
    archive = trainer.archive

    def create_job() -> Job:
        latest = max(find_latest_reading_time(archive) or 0, archive.get_event_time() or 0)
        if not latest:
            raise InsufficientDataError(
                f"The archive in {archive.directory} is empty. With the daemon running, load "
                "your history with `smogcast replay --backfill`."
            )
        # A later `as_of` is accepted if a station that is ahead of the others has that hour.
        if as_of and (as_of <= latest or len(archive.readings_table.read(as_of - HOUR + 1, as_of))):
            return Job("demand", as_of)
        return Job("demand", latest)

    if (decisions := trainer.run_job(create_job, wait=False)) is None:
        structlog.get_logger().info("waiting for another trainer to finish")
        decisions = trainer.run_job(create_job, wait=True)
    if not decisions:
        raise SmogcastError("Stopped before the job finished. The model store is unchanged.")
    if decisions[-1].action == "fail":
        raise SmogcastError(decisions[-1].reason)
    return decisions[-1]
