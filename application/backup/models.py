"""Copies a model store, each side of which is a directory or a URL."""

from smogcast.domain.variables import POLLUTANTS
from smogcast.model_store.artifact import ARRAYS_FILE, MANIFEST_FILE
from smogcast.model_store.storage import Storage


def has_models(url: str) -> bool:
    return any(Storage(url, pollutant).list_names("decisions") for pollutant in POLLUTANTS)


def copy_model_store(source_url: str, target_url: str) -> None:
    """Safe while the source changes: a version is complete before a decision refers to it."""
    for pollutant in POLLUTANTS:
        source, target = Storage(source_url, pollutant), Storage(target_url, pollutant)
        decisions = [name for name in source.list_names("decisions") if name.endswith(".json")]
        for version in source.list_names("versions"):
            names = [f"versions/{version}/{name}" for name in (MANIFEST_FILE, ARRAYS_FILE)]
            contents = [source.read(name) for name in names]
            if contents[0] and contents[1]:  # Otherwise it is being added or pruned.
                target.write(names[1], contents[1])
                target.write(names[0], contents[0])
        for name in decisions:
            target.write(f"decisions/{name}", source.read(f"decisions/{name}") or b"")
