"""Bounds on a model's size and nesting, so that no later step hangs or overflows its stack."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.proto_walk import subgraphs

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit; external data doesn't count
MAX_NODES = 1_000_000  # with every call of a local function written out
MAX_NESTING = 24  # subgraphs; protobuf gives up at about 32
MAX_CALL_DEPTH = 64

TOO_DEEP = (
    f"its If, Loop and Scan bodies nest more than {MAX_NESTING} deep, which is the limit. "
    "Flatten the control flow and export it again."
)

_FunctionId = tuple[str, str, str]


@dataclass
class _Size:
    nodes: int = 0
    nesting: int = 0
    calls: int = 0

    def include(self, part: "_Size", *, nesting: int = 0, calls: int = 0) -> None:
        self.nodes += part.nodes
        self.nesting = max(self.nesting, part.nesting + nesting)
        self.calls = max(self.calls, part.calls + calls)


def check_limits(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    measurer = _Measurer(functions)
    for function in model.functions:  # runtimes read those that nothing calls, too
        measurer.measure(function.node, _Size(calls=1))
    size = measurer.measure(model.graph.node, _Size())
    if size.nodes > MAX_NODES:
        raise InputError(
            f"it has {size.nodes:,} nodes, counting those of its functions, and the limit is "
            f"{MAX_NODES:,}. Export loops as Loop nodes, or split the model."
        )


def _check_depth(size: _Size) -> None:
    if size.nesting > MAX_NESTING:
        raise InputError(TOO_DEEP)
    if size.calls > MAX_CALL_DEPTH:
        raise InputError(
            f"its local functions are recursive, or call each other more than {MAX_CALL_DEPTH} "
            "deep, which is the limit. Export it again without functions."
        )


@dataclass
class _Measurer:
    """Measures each function once, so that time is linear however often it is called."""

    functions: dict[_FunctionId, onnx.FunctionProto]
    sizes: dict[_FunctionId, _Size] = field(default_factory=dict)

    def measure(self, nodes: Iterable[onnx.NodeProto], above: _Size) -> _Size:
        _check_depth(above)  # on the way down too, or recursion would never come back up
        size = _Size()
        for node in nodes:
            size.nodes += 1
            for graph in subgraphs(node.attribute):
                body = self.measure(graph.node, _Size(0, above.nesting + 1, above.calls))
                size.include(body, nesting=1)
            if (callee := (node.domain, node.op_type, node.overload)) in self.functions:
                if callee not in self.sizes:
                    inside = _Size(0, above.nesting, above.calls + 1)
                    self.sizes[callee] = self.measure(self.functions[callee].node, inside)
                size.include(self.sizes[callee], calls=1)
        _check_depth(size)
        return size
