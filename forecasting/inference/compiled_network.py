"""Runs a graph with XLA, as a GPU requires.

Weights are arguments, so all versions of a network share the compilation.
"""

import math
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from smogcast.forecasting.backend import compile_with_xla, keras, run_with_cpu_fallback
from smogcast.forecasting.inference.graph import (
    GraphDefinition,
    flatten_weights,
    get_weight_variables,
    pad_batch,
)
from smogcast.forecasting.tensors import Arrays, Tensor

__all__ = ["XlaRunner", "get_weight_variables"]


class _CompiledGraph:
    def __init__(self, definition: GraphDefinition) -> None:
        graph = run_with_cpu_fallback(definition.build)
        variables = get_weight_variables(graph)
        self.input_names = tuple(graph.input)
        self.shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        ranges = list(pairwise(accumulate(map(math.prod, self.shapes.values()), initial=0)))

        def forward(flat_weights: Tensor, inputs: Arrays) -> Any:
            weights = [
                (variable, keras.ops.reshape(flat_weights[start:end], variable.shape))
                for variable, (start, end) in zip(variables.values(), ranges, strict=True)
            ]
            with keras.StatelessScope(weights):
                return graph(inputs, training=False)

        self.forward = compile_with_xla(forward)


_compile_graph = cache(_CompiledGraph)


class XlaRunner:
    """A `GraphRunner` that pads each batch to the next of `batch_sizes`, and compiles for it."""

    def __init__(
        self, definition: GraphDefinition, weights: Arrays, batch_sizes: tuple[int, ...]
    ) -> None:
        self._graph, self._batch_sizes = _compile_graph(definition), batch_sizes
        # One vector, because each argument adds call overhead.
        self._flat_weights = flatten_weights(weights, self._graph.shapes, definition.name)

    def run(self, inputs: Arrays) -> Arrays:
        row_count = len(inputs[self._graph.input_names[0]])
        size = next(size for size in self._batch_sizes if size >= row_count)
        padded = {name: pad_batch(inputs[name], size) for name in self._graph.input_names}

        def compute_outputs() -> Arrays:
            outputs = self._graph.forward(self._flat_weights, padded)
            return {name: np.asarray(tensor)[:row_count].copy() for name, tensor in outputs.items()}

        return run_with_cpu_fallback(compute_outputs)
