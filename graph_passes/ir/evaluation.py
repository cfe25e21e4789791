"""Runs nodes on constant operands, with ONNX's reference implementation."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.order import with_dependencies
from trt_fuse.graph_passes.ir.stored import stored_values

Array = NDArray[Any]

_LARGEST_TENSOR = 1 << 20  # elements, of any tensor on the way to a result
_RANDOM = ("Bernoulli", "Dropout", "Multinomial")
# The reference gives these their newest meaning at every opset.
_REDEFINED = ("Hardmax", "LogSoftmax", "Resize", "Softmax")
_QUANTIZATION = ("DequantizeLinear", "QuantizeLinear")  # TensorRT needs to see these
_NO_LARGER_THAN_INPUT = ("Compress", "NonZero", "Unique")


def is_deterministic(node: Node) -> bool:
    """Whether a node is known to give the same outputs for the same inputs."""
    is_opaque = node.domain or node.fault or node.captures
    return not (is_opaque or node.op in _RANDOM or node.op.startswith("Random"))


def is_evaluable(node: Node, limit: int) -> bool:
    """Whether a node always gives the same numbers, and at most about `limit` in each output."""
    if not is_deterministic(node) or node.op in (*_REDEFINED, *_QUANTIZATION):
        return False
    return all(
        value.dtype in dtypes.NUMERIC
        and (node.op in _NO_LARGER_THAN_INPUT or has_at_most(value, limit))
        for value in node.outputs
        if value.name
    )


def has_fixed_shape(value: Value) -> bool:
    return value.shape is not None and all(isinstance(size, int) for size in value.shape)


def has_at_most(value: Value, limit: int) -> bool:
    """Whether a tensor has a fixed shape of at most `limit` elements."""
    return has_fixed_shape(value) and math.prod(map(int, value.shape or ())) <= limit


def run(node: Node, operands: Mapping[str, Array], opset: int) -> dict[str, Array]:
    """Returns the node's outputs by name, or none if it fails on these operands."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models don't need it

    outputs = [value for value in node.outputs if value.name]
    graph = onnx.GraphProto(
        node=[node.proto],
        input=[onnx.ValueInfoProto(name=name) for name in operands],
        output=[onnx.ValueInfoProto(name=value.name) for value in outputs],
    )
    graph.node[0].domain = ""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = ReferenceEvaluator(graph, {"": opset}).run(None, dict(operands))
            return {
                value.name: np.asarray(result).astype(dtypes.to_numpy(value.dtype))
                for value, result in zip(outputs, results, strict=True)
            }
    except Exception:  # its operators raise whatever NumPy does
        return {}


def evaluate(graph: Graph, value: Value) -> Array | None:
    """Computes a tensor that follows from constants and fixed shapes. Returns None for any other.

    Unlike `Value.constant`, this goes through tensors too large for the view to hold.
    """
    graph, value = graph.origin(value)
    if value.constant is not None:
        return value.constant
    if value.producer is None or _is_tensor_constant(value.producer):
        return _stored(graph, value)
    # Walks back first, so that nothing is computed unless every source is a constant.
    known: dict[str, Array] = {}
    needed: dict[str, onnx.NodeProto] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        if item.name in known or item.name in needed:
            continue
        node = item.producer
        if node is None or item.constant is not None or _is_tensor_constant(node):
            if (array := evaluate(graph, item)) is None:
                return None
            known[item.name] = array
        elif is_evaluable(node, _LARGEST_TENSOR):
            needed[item.name] = node.proto
            pending += (operand for operand in node.inputs if operand.name)
        else:
            return None
    nodes = {id(node.proto): node for node in graph.nodes}
    for proto in with_dependencies([value.producer.proto], needed):
        operands = {name: known[name] for name in proto.input if name}
        if not (results := run(nodes[id(proto)], operands, graph.context.opset)):
            return None
        known |= results
    return known[value.name]


def _is_tensor_constant(node: Node) -> bool:
    return node.op == "Constant" and "value" in node.attrs


def _stored(graph: Graph, value: Value) -> Array | None:
    try:
        return stored_values(graph, value) if has_at_most(value, _LARGEST_TENSOR) else None
    except InputError:  # a copy of the model without its weights
        return None
