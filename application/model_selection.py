"""Resolves the value of `--model`: a directory, `starter`, `champion` or a stored version."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Final, NamedTuple

from smogcast.domain.errors import ConfigurationError, ModelNotFoundError
from smogcast.domain.variables import Pollutant
from smogcast.model_store import model_directory
from smogcast.model_store.artifact import ModelArtifact
from smogcast.model_store.manifest import Manifest

if TYPE_CHECKING:
    from smogcast.forecasting.inference.predictor import Predictor

STARTER: Final = "starter"


class SelectedModel(NamedTuple):
    manifest: Manifest
    load_predictor: Callable[[], Predictor]


def _read_stored_artifact(name: str, pollutant: Pollutant | None) -> ModelArtifact:
    from smogcast.application.models import resolve_version
    from smogcast.model_store.store import ModelStore
    from smogcast.runtime.settings import load_settings

    settings = load_settings()
    version, actual = resolve_version(settings, name, pollutant or "pm25")
    if pollutant not in (None, actual):
        raise ConfigurationError(
            f"The model {version} has pollutant={actual}, expected pollutant={pollutant}."
        )
    if version and (store := ModelStore(settings.models_url, actual)).has_version(version):
        return store.read_artifact(version)
    raise ModelNotFoundError(
        f"There is no model {name!r}. Expected a directory from `smogcast train`, a version from "
        f"`smogcast models list`, `champion` or `{STARTER}`."
    )


def select_model(name: str | Path | None, pollutant: Pollutant | None) -> SelectedModel:
    """Return the model `name`, by default the starter. An existing path takes precedence.

    Only a version or `champion` reads the settings. Raises ModelNotFoundError, and
    ConfigurationError if the model does not forecast `pollutant`.
    """
    path = Path(name) if name else None
    if path and not path.exists() and path.name == str(name):
        if path.name != STARTER:
            from smogcast.model_store.serialization import deserialize_predictor

            artifact = _read_stored_artifact(path.name, pollutant)
            return SelectedModel(artifact.manifest, lambda: deserialize_predictor(artifact))
        path = None
    directory = model_directory.select_model_directory(path, pollutant)
    manifest = model_directory.read_manifest(directory)
    return SelectedModel(manifest, lambda: model_directory.load_predictor(directory))
