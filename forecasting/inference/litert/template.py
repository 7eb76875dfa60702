"""Turns a LiteRT model's weight inputs into constants whose values are appended at load time.

XNNPACK packs a constant once, but an input at every call.
"""

import copy
from collections import defaultdict
from typing import Any, Final

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import NDArray

from smogcast.forecasting.inference.litert.export import ModelTemplate

type WeightIndices = dict[int, NDArray[np.int32]]
"""By tensor index: the index of each of its values in the flattened weights."""

_ALIGNMENT_BYTES: Final = 64
_MAX_WEIGHT_COUNT: Final = 2**24
"""The indices pass through the model as float32, which is exact up to this number."""
_REARRANGING_OPERATORS: Final = {
    "CONCATENATION", "EXPAND_DIMS", "PACK", "RESHAPE", "SLICE", "SPLIT", "SPLIT_V", "SQUEEZE",
    "STRIDED_SLICE", "TRANSPOSE", "UNPACK",
}  # fmt: skip


def create_template(content: bytes, input_count: int) -> ModelTemplate:
    """The model `content` has `input_count` data inputs, followed by one input for each weight."""
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    graph = model.subgraphs[0]
    weight_inputs, graph.inputs = list(graph.inputs[input_count:]), graph.inputs[:input_count]
    weight_tensors = _remove_weight_rearrangements(model, weight_inputs)
    indices = _trace_weight_indices(content, weight_inputs, weight_tensors)
    _fuse_dense_layers(model, indices)
    _remove_unused_tensors(model, indices)
    flatbuffer_utils.strip_strings(model)
    model.metadata = model.metadataBuffer = None
    return _serialize_model(model, indices)


def _remove_weight_rearrangements(model: Any, weight_inputs: list[int]) -> set[int]:
    """Remove the operators that only move weights. Return all tensors that hold only weights."""
    graph, weight_tensors, remaining = model.subgraphs[0], set(weight_inputs), []
    for operator in graph.operators:
        tensors = [(index, graph.tensors[index]) for index in operator.inputs if index >= 0]
        reads_only_weights = all(
            index in weight_tensors
            or (tensor.type == schema.TensorType.INT32 and _is_constant(model, tensor))
            for index, tensor in tensors
        ) and not weight_tensors.isdisjoint(operator.inputs)
        name = flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)
        if reads_only_weights and name in _REARRANGING_OPERATORS:
            weight_tensors.update(operator.outputs)
        else:
            remaining.append(operator)
    graph.operators = remaining
    return weight_tensors


def _is_constant(model: Any, tensor: Any) -> bool:
    return model.buffers[tensor.buffer].data is not None


def _trace_weight_indices(
    content: bytes, weight_inputs: list[int], weight_tensors: set[int]
) -> WeightIndices:
    """Run the model with each weight set to its own index, and read `weight_tensors`."""
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    start = 0
    for index in weight_inputs:
        weight = interpreter.get_tensor(index)
        values = np.arange(start, start := start + weight.size, dtype=np.float32)
        interpreter.set_tensor(index, values.reshape(weight.shape))
    if start > _MAX_WEIGHT_COUNT:
        raise ValueError(f"The graph has {start} weights, expected at most {_MAX_WEIGHT_COUNT}.")
    interpreter.invoke()
    return {index: interpreter.get_tensor(index).astype(np.int32) for index in weight_tensors}


def _fuse_dense_layers(model: Any, indices: WeightIndices) -> None:
    """Join a product and its bias, which the converter does only for weights that are constant."""
    graph, readers = model.subgraphs[0], defaultdict(list)
    for operator in graph.operators:
        for index in operator.inputs:
            readers[index].append(operator)
    code = schema.BuiltinOperator.FULLY_CONNECTED
    model.operatorCodes.append(
        schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code, version=5)
    )
    transposed_kernels: dict[int, int] = {}
    for product in list(graph.operators):
        if flatbuffer_utils.opcode_to_name(model, product.opcodeIndex) != "BATCH_MATMUL":
            continue
        (data, kernel), (result,), options = product.inputs, product.outputs, product.builtinOptions
        if kernel not in indices or indices[kernel].ndim != 2 or options.adjX or options.adjY:
            continue
        if len(readers[result]) != 1 or result in graph.outputs:
            continue
        (addition,) = readers[result]
        if flatbuffer_utils.opcode_to_name(model, addition.opcodeIndex) != "ADD":
            continue
        bias = addition.inputs[1]
        if bias not in indices or indices[bias].shape != indices[kernel].shape[1:]:
            continue
        # Unrolled steps share a kernel, and so its transpose.
        if kernel not in transposed_kernels:
            transposed_kernels[kernel] = len(graph.tensors)
            indices[len(graph.tensors)] = indices[kernel].T
            graph.tensors.append(copy.copy(graph.tensors[kernel]))
            graph.tensors[-1].shape = list(indices[kernel].T.shape)
        addition.opcodeIndex = len(model.operatorCodes) - 1
        addition.inputs = [data, transposed_kernels[kernel], bias]
        addition.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
        addition.builtinOptions = schema.FullyConnectedOptionsT(
            addition.builtinOptions.fusedActivationFunction, keepNumDims=True
        )
        graph.operators.remove(product)


def _remove_unused_tensors(model: Any, indices: WeightIndices) -> None:
    """Renumber the main graph's tensors, and the keys of `indices`, in place."""
    graph = model.subgraphs[0]
    owners = [graph, *graph.operators]
    used = sorted({index for owner in owners for index in (*owner.inputs, *owner.outputs)} - {-1})
    renumbered = {old: new for new, old in enumerate(used)} | {-1: -1}
    graph.tensors = [graph.tensors[index] for index in used]
    for owner in owners:
        owner.inputs = [renumbered[index] for index in owner.inputs]
        owner.outputs = [renumbered[index] for index in owner.outputs]
    retained = {renumbered[index]: indices[index] for index in used if index in indices}
    indices.clear()
    indices.update(retained)


def _align_bytes(content: bytes) -> bytes:
    return content + bytes(-len(content) % _ALIGNMENT_BYTES)


def _serialize_model(model: Any, indices: WeightIndices) -> ModelTemplate:
    """Lay out the FlatBuffer, the constants and the weights, which buffers address by offset."""
    constants = [
        (tensor, bytes(model.buffers[tensor.buffer].data))
        for graph in model.subgraphs
        for tensor in graph.tensors
        if _is_constant(model, tensor)
    ]
    tensors = model.subgraphs[0].tensors
    weights = [(tensors[index], array.tobytes()) for index, array in indices.items()]
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            tensor.buffer = 0
    model.buffers = [schema.BufferT()]
    for tensor, data in constants + weights:
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(offset=1, size=len(data)))

    def pack_model() -> bytes:
        return _align_bytes(bytes(flatbuffer_utils.convert_object_to_bytearray(model)))

    offset = len(pack_model())  # The size does not depend on the offsets, unless they are 0.
    for buffer in model.buffers[1:]:
        buffer.offset, offset = offset, offset + buffer.size + -buffer.size % _ALIGNMENT_BYTES
    constant_bytes, index_bytes = (
        b"".join(_align_bytes(data) for _, data in group) for group in (constants, weights)
    )
    return ModelTemplate(pack_model() + constant_bytes, np.frombuffer(index_bytes, np.int32))
