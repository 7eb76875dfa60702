"""Converts between a `Predictor` and a `ModelArtifact`.

An artifact contains no code or pickles: the network is looked up by name in the registry.
"""

import hashlib
import io
import zipfile
from dataclasses import replace
from itertools import compress
from typing import Any, Final

import numpy as np

from smogcast.domain.errors import CorruptStateError
from smogcast.forecasting.data.input_batch import list_input_names
from smogcast.forecasting.inference.device import Runtime, select_runtime
from smogcast.forecasting.inference.predictor import Predictor
from smogcast.forecasting.networks.base import Arrays
from smogcast.forecasting.networks.min_max_scaling import MinMaxNetwork
from smogcast.forecasting.networks.registry import NETWORKS, create_network
from smogcast.model_store.artifact import ModelArtifact
from smogcast.model_store.manifest import Manifest, TrainingSpan

_KEY_PREFIXES: Final = ("weights", "scaling", "calibration")
_INPUT_MASK_KEY: Final = "taught"
"""The stored key of `trained_inputs`, as a mask over `list_input_names(manifest.variables)`."""


def serialize_predictor(
    predictor: Predictor, trained_on: list[TrainingSpan], parent: Manifest | None = None
) -> ModelArtifact:
    """Return an artifact that is named after its network and checksum."""
    network, input_names = predictor.network, list_input_names(predictor.network.variables)
    input_mask = [name in predictor.trained_inputs for name in input_names]
    arrays: dict[str, Any] = {_INPUT_MASK_KEY: input_mask}
    groups = predictor.weights, predictor.scaling, predictor.calibration
    for prefix, group in zip(_KEY_PREFIXES, groups, strict=True):
        arrays |= {f"{prefix}/{name}": array for name, array in sorted(group.items())}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    digest = hashlib.sha256(buffer.getvalue()).hexdigest()
    manifest = Manifest(
        name=f"{network.name}-{digest[:8]}",
        network=network.name,
        revision=NETWORKS[network.name].revision,
        pollutant=network.task.pollutant,
        window=network.task.window,
        horizon=network.task.horizon,
        variables=network.variables,
        inputs=list(compress(input_names, input_mask)),
        parent=parent.name if parent else None,
        trained_on=trained_on + (parent.trained_on if parent else []),
        sha256=digest,
    )
    return ModelArtifact(manifest, buffer.getvalue())


def deserialize_predictor(artifact: ModelArtifact, runtime: Runtime | None = None) -> Predictor:
    """Raises CorruptStateError for invalid arrays, and BackendError if the runtime cannot start."""
    manifest = artifact.manifest
    groups: dict[str, Arrays] = {prefix: {} for prefix in _KEY_PREFIXES}
    try:
        with np.load(io.BytesIO(artifact.arrays), allow_pickle=False) as arrays:
            inputs = zip(list_input_names(manifest.variables), arrays[_INPUT_MASK_KEY], strict=True)
            trained_inputs = frozenset(name for name, is_trained in inputs if is_trained)
            for key in arrays.keys() - {_INPUT_MASK_KEY}:
                prefix, name = key.split("/", 1)
                groups[prefix][name] = arrays[key]
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise CorruptStateError(f"Model {manifest.name} is damaged: {error}") from None
    network = replace(create_network(manifest.network, manifest.task), variables=manifest.variables)
    weights, scaling, calibration = groups.values()
    if isinstance(network, MinMaxNetwork) and "maximum" not in scaling:
        from smogcast.model_store.input_limits import infer_limits  # Imports pandas.

        scaling |= infer_limits(network, scaling, manifest.trained_on)
    runtime = runtime or select_runtime()
    return Predictor(network, weights, scaling, trained_inputs, calibration, manifest.name, runtime)
