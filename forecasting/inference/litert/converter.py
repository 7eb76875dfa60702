"""Converts a graph for LiteRT. It needs the TensorFlow backend, so `cache` runs it in a child."""

from typing import Any, Final

import tensorflow as tf

from smogcast.forecasting.backend import keras
from smogcast.forecasting.inference.graph import GraphDefinition, get_weight_variables
from smogcast.forecasting.inference.litert.export import GraphExport
from smogcast.forecasting.inference.litert.template import create_template
from smogcast.forecasting.tensors import Tensor

BATCH_SIZES: Final = (2, 32)
"""Shapes are static. The tensors of a larger batch would not fit a core's cache. In a batch of 1,
Keras turns some additions into a channels-first `BiasAdd`, which the converter rejects."""
MAX_UNROLLED_STEPS: Final = 48


def _unroll_short_recurrences(graph: Any) -> None:
    """XNNPACK cannot run a loop, and packs the weights inside one again at every step."""
    for layer in graph.layers:
        is_bidirectional = isinstance(layer, keras.layers.Bidirectional)
        for inner in [layer.forward_layer, layer.backward_layer] if is_bidirectional else [layer]:
            if isinstance(inner, keras.layers.RNN):
                inner.unroll = keras.tree.flatten(layer.input)[0].shape[1] <= MAX_UNROLLED_STEPS


def convert_graph(definition: GraphDefinition) -> GraphExport:
    graph = definition.build()
    _unroll_short_recurrences(graph)
    variables = get_weight_variables(graph)
    input_names, output_names = list(graph.input), list(graph.output)

    # As arguments, the weights cannot be folded into other constants.
    def forward(*arguments: Tensor) -> list[Tensor]:
        inputs, weights = arguments[: len(input_names)], arguments[len(input_names) :]
        with keras.StatelessScope(list(zip(variables.values(), weights, strict=True))):
            outputs = graph(dict(zip(input_names, inputs, strict=True)), training=False)
        return [outputs[name] for name in output_names]

    weight_shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    templates = {}
    for size in BATCH_SIZES:
        shapes = [(size, *graph.input[name].shape[1:]) for name in input_names]
        specs = [tf.TensorSpec(shape) for shape in (*shapes, *weight_shapes.values())]
        function = tf.function(forward, autograph=False).get_concrete_function(*specs)
        content = tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
        templates[size] = create_template(content, len(input_names))
    return GraphExport(input_names, output_names, weight_shapes, templates)
