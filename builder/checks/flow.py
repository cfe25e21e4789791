"""Finds which tensors of a graph are computed from which."""

from collections.abc import Callable, Iterable

import onnx

from trt_fuse.graph_passes.ir.order import names_read, producers_of

_REARRANGE = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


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


def joined_into(graph: onnx.GraphProto, outputs: Iterable[str]) -> dict[str, list[str]]:
    """Maps each output to the computed tensors that Concat nodes put into it unchanged."""
    producers = producers_of(graph.node)

    def parts(output: str) -> list[str]:
        found: dict[str, None] = {}
        pending = [output]
        while pending:
            node = producers.get(pending.pop())
            if node is not None and node.op_type == "Concat":
                new = [name for name in node.input if name in producers and name not in found]
                found |= dict.fromkeys(new)
                pending += new
            elif node is not None and node.op_type in _REARRANGE:
                pending.append(node.input[0])
        return list(found)

    return {output: parts(output) for output in outputs}
