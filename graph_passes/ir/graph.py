"""Graphsurgeon's nodes and tensors, with what is known about each before the model runs.

The view is never exported whole: graphsurgeon's round trip drops metadata, doc strings and some
kinds of attribute. Passes add nodes to it, and `commit` patches those into the original proto.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.dims import Shape

DOMAIN = "trt_fuse"
TensorType = tuple[int, Shape | None]
FunctionId = tuple[str, str, str]


class Fault(Exception):
    """A node is invalid for its op. The message is the cause."""


class ShapeInferenceFault(Fault):
    """ONNX's inference rejects the shapes of a node's inputs, but a runtime may accept them."""


def require(condition: object, need: str) -> None:
    if not condition:
        raise Fault(f"it needs {need}")


class Value(gs.Variable):  # type: ignore[misc]
    """A tensor. Graphsurgeon compares tensors by name; a pass needs their identity."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    name: str
    dtype: int
    shape: Shape | None
    # The contents of a small tensor. An array of objects holds Dims, and None where unknown.
    data: NDArray[Any] | None = None
    # The type of a sequence, map or optional.
    other_type: onnx.TypeProto | None = None
    # Whether it is an output of its graph, or read by the body of an If, Loop or Scan.
    escapes = False

    def __init__(self, name: str, dtype: int = dtypes.UNKNOWN, shape: Shape | None = None) -> None:
        super().__init__(name, dtype, shape)
        self.shape_readers: list[Node] = []

    @property
    def producer(self) -> Node | None:
        return self.inputs[0] if self.inputs else None

    @property
    def readers(self) -> list[Node]:
        """The nodes that read its elements, which Shape and Size don't."""
        return [node for node in self.outputs if node.op not in ("Shape", "Size")]

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def constant(self) -> NDArray[Any] | None:
        return None if self.data is None or self.data.dtype == object else self.data

    @property
    def scalar(self) -> Any:
        """The number in a constant of one element, else None."""
        constant = self.constant
        return constant.item() if constant is not None and constant.size == 1 else None

    def is_filled_with(self, number: float) -> bool:
        return self.constant is not None and bool((self.constant == number).all())

    def made_by(self, *ops: str) -> Node | None:
        node = self.producer
        return node if node is not None and node.op in ops and not node.fault else None

    def take_type(self, other: Value) -> None:
        self.dtype, self.shape, self.other_type = other.dtype, other.shape, other.other_type


class Node(gs.Node):  # type: ignore[misc]
    """A node in canonical form.

    `op` has the domain as a prefix unless that is ONNX's own, and `attrs` includes the defaults.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    op: str
    name: str
    attrs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    # Its place in the loaded graph. Added nodes have none.
    position = -1
    # The axes of a reduction, Squeeze or Unsqueeze, whether an attribute, an input or the default.
    # Sorted, and not negative where the rank is known. None if they are computed.
    axes: tuple[int, ...] | None = None
    bodies: tuple[Graph, ...] = ()  # of an If, Loop or Scan, in the order of its attributes
    # The outer tensors that its bodies read.
    captures: tuple[Value, ...] = ()
    # Why its outputs can't be inferred. Passes leave such a node alone.
    fault: str | None = None
    # Whether the fault is certain. Runtimes accept some shapes that ONNX's inference rejects.
    is_invalid = False

    def __init__(self, proto: onnx.NodeProto, inputs: list[Value], outputs: list[Value]) -> None:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        op = f"{domain}.{proto.op_type}" if domain else proto.op_type
        super().__init__(op, proto.name, {}, inputs, outputs, domain)
        self.proto = proto

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def label(self) -> str:
        return label_of(self.proto)

    def input(self, index: int) -> Value | None:
        """An optional input, or None if it was left out."""
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].name else None

    def nested_nodes(self) -> list[Node]:
        """The nodes of its bodies, at any depth."""
        return [node for body in self.bodies for part in body.walk() for node in part.nodes]

    def refuse(self, cause: str, remedy: str = "Correct the node, or export again.") -> NoReturn:
        raise InputError(
            f"Node {self.label!r} ({self.proto.op_type}) is invalid: {cause}. {remedy}"
        )


def label_of(node: onnx.NodeProto) -> str:
    """Returns a name to search the model for: the node's, or else its output's."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def id_of(function: onnx.FunctionProto) -> FunctionId:
    return function.domain, function.name, function.overload


def callee_of(node: onnx.NodeProto) -> FunctionId:
    return node.domain, node.op_type, node.overload


class Names:
    """Generates names that are unique in the whole model."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counters: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            name = f"{hint}_{next(self._counters[hint])}"
        self._taken.add(name)
        return name


@dataclass(frozen=True)
class Context:
    """What the graphs of one model share."""

    opset: int
    folder: Path
    names: Names
    functions: Mapping[FunctionId, onnx.FunctionProto]
    # For ops that ONNX can't infer: checks the node and returns the types of its outputs.
    type_rules: Mapping[str, Callable[[Node], list[TensorType]]]


@dataclass(eq=False)
class Graph:
    """The main graph, or one body. A body sees outer tensors as values with no producer."""

    proto: onnx.GraphProto
    context: Context
    parent: Graph | None = None
    nodes: list[Node] = field(default_factory=list)  # in topological order
    values: dict[str, Value] = field(default_factory=dict)
    bodies: list[Graph] = field(default_factory=list)
    captured: set[Value] = field(default_factory=set)  # the outer tensors among `values`
    added: list[Node] = field(default_factory=list)
    replaced: set[Value] = field(default_factory=set)  # whose names the added nodes took over

    @property
    def results(self) -> list[Value]:
        return [self.values[output.name] for output in self.proto.output]

    def walk(self) -> Iterator[Graph]:
        yield self
        for body in self.bodies:
            yield from body.walk()

    def initializer(self, value: Value) -> onnx.TensorProto | None:
        """Returns the initializer that holds `value`, perhaps in an outer graph, if one does."""
        stored = () if value.producer else self.origin(value)[0].proto.initializer
        return next((tensor for tensor in stored if tensor.name == value.name), None)

    def origin(self, value: Value) -> tuple[Graph, Value]:
        """Returns the graph that defines `value`, perhaps an outer one, and its value there."""
        if self.parent is None or value not in self.captured:
            return self, value
        return self.parent.origin(self.parent.values[value.name])
