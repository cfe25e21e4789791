"""Finds which tensors of a graph are computed from which."""

from collections.abc import Callable, Iterable

import onnx

from trt_fuse.graph_passes.ir.order import names_read


def downstream(
    graph: onnx.GraphProto,
    sources: Iterable[str],
    carries: Callable[[str], bool] = lambda _: True,
) -> set[str]:
    """Returns `sources` and the tensors that depend on their values, not only on their shapes.

    The search stops at a tensor that fails `carries`.
    """
    reached = set(sources)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(names_read(node)):
            reached.update(filter(carries, filter(None, node.output)))
    return reached
