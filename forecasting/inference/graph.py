"""What the runtimes have in common: a graph's definition, and its weights as one vector."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from smogcast.domain.arrays import FloatArray
from smogcast.domain.errors import CorruptStateError
from smogcast.forecasting.tensors import Arrays

type Shapes = Mapping[str, tuple[int, ...]]


class GraphDefinition(Protocol):
    """A frozen dataclass. Equal instances build equal graphs, and share compilations."""

    @property
    def name(self) -> str: ...

    def build(self) -> Any:
        """Return a Keras model that maps a dict of float32 inputs to a dict of outputs."""

    def __hash__(self) -> int: ...


class GraphRunner(Protocol):
    """A graph with its weights. Thread-safe."""

    def run(self, inputs: Arrays) -> Arrays:
        """Return new arrays with a row for each row of `inputs`. Unused inputs are ignored."""


def pad_batch(array: FloatArray, size: int) -> FloatArray:
    """Return `array` as contiguous float32, with rows of zeros appended up to `size` rows."""
    if len(array) < size:
        array = np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), np.float32)])
    return np.ascontiguousarray(array, np.float32)


def get_weight_variables(graph: Any) -> dict[str, Any]:
    """Return the variables by stored key. Keras's own paths differ between runs."""
    return {
        f"{layer.name}/{index}": variable
        for layer in graph.layers
        for index, variable in enumerate(layer.weights)
    }


def read_weights(graph: Any) -> Arrays:
    """Return the current values of `get_weight_variables`."""
    return {name: variable.numpy() for name, variable in get_weight_variables(graph).items()}


def flatten_weights(weights: Arrays, expected_shapes: Shapes, graph_name: str) -> FloatArray:
    """Concatenate `weights` in the order of `expected_shapes`. Raises CorruptStateError."""
    shapes = {name: array.shape for name, array in weights.items()}
    for name in sorted({*shapes, *expected_shapes}):
        if shapes.get(name) != expected_shapes.get(name):
            raise CorruptStateError(
                f"Weight {name!r} has shape {shapes.get(name)}; network "
                f"{graph_name!r} expects {expected_shapes.get(name)}."
            )
    arrays = [weights[name].ravel() for name in expected_shapes]
    return np.concatenate([np.empty(0), *arrays], dtype=np.float32)
