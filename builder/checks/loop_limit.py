"""Stops a Loop that would never end, as one may on inputs that it wasn't written for.

The limit is on iterations, so a model that is only large is never cut short.
"""

import numpy as np
import onnx
from onnx.helper import make_node

from trt_fuse.graph_passes.io.proto_walk import nested_nodes, subgraphs
from trt_fuse.graph_passes.ir.inline import inline

LIMIT = "loop::limit"  # the name of the new input, and of the nodes that fail at it
FIRST_LIMIT = 1000
_LAST_LIMIT = 500_000
_SECONDS = 10
_LARGEST_TRIP_COUNT = 10**6  # a larger one stands for none: PyTorch exports `while` with 2**63 - 1


def limit_loops(proto: onnx.ModelProto) -> bool:
    """Makes each open-ended Loop fail at the iteration that the new input `LIMIT` gives.

    Returns whether the model has a Loop, and so that input.
    """
    inline(proto, holding=_is_loop)
    loops = list(filter(_is_loop, nested_nodes(proto.graph.node)))
    for number, loop in enumerate(loops):
        for body in subgraphs(loop.attribute):
            body.node.extend(_guard(f"{LIMIT}{number}", body.input[0].name, loop.input[0]))
    if loops:
        proto.graph.input.append(
            onnx.helper.make_tensor_value_info(LIMIT, onnx.TensorProto.INT64, [])
        )
    return bool(loops)


def next_limit(limit: int, seconds: float) -> int | None:
    """Returns a limit worth trying after a run took `seconds` to reach `limit`, if there is one."""
    affordable = min(int(limit * _SECONDS / max(seconds, 1e-3)), _LAST_LIMIT)
    return affordable if affordable >= 2 * limit else None


def _is_loop(node: onnx.NodeProto) -> bool:
    return node.op_type == "Loop" and node.domain in ("", "ai.onnx")


def _guard(prefix: str, iteration: str, trip_count: str) -> list[onnx.NodeProto]:
    """ONNX has no assertion, so this indexes past the end of a table."""
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *inputs: str, **attributes: int | onnx.TensorProto) -> str:
        name = f"{prefix}::{len(nodes)}"
        nodes.append(make_node(kind, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def constant(value: int | list[int]) -> str:
        return op("Constant", value=onnx.numpy_helper.from_array(np.array(value, np.int64)))

    index = op("Div", iteration, LIMIT)
    if trip_count:
        is_open = op("Greater", trip_count, constant(_LARGEST_TRIP_COUNT))
        index = op("Mul", index, op("Cast", is_open, to=onnx.TensorProto.INT64))
    op("Gather", constant([0]), index)
    return nodes
