"""What the graph itself says of its obstacles: which values reach each node and decide shapes."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import onnx

from trt_fuse.builder.common.shapes import Shape
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.evaluation import has_at_most
from trt_fuse.graph_passes.ir.graph import DOMAIN, Graph, Node, Value, callee_of
from trt_fuse.graph_passes.ir.inline import inline
from trt_fuse.graph_passes.repairs.profile_shapes import fix_input_sizes
from trt_fuse.graph_passes.view import copy_of, open_view

MAX_SHAPE_TENSOR_VALUES = 64  # TensorRT's limits
MAX_TOP_K = 3840

# The inputs whose values decide the shape of an operator's result.
_SHAPE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Upsample": (1,),
}
# Some of what TensorRT computes on the host, as part of a shape. It reads the results of others,
# such as Softmax, back from the GPU, and their inputs are then no shape tensors.
_SHAPE_ARITHMETIC = (
    *("Abs", "Add", "Cast", "Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg"),
    *("Round", "Sub", "Equal", "Greater", "Less", "Where"),
    *("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
    *("Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"),
)
_SIZE_READERS = ("Shape", "Size")


class Survey:
    """A model with its local functions inlined, and the origins of each tensor's values."""

    def __init__(self, model: Model) -> None:
        self.model = copy_of(model)
        with contextlib.suppress(InputError):  # a function of another opset stays a call
            inline(self.model.proto, holding=lambda _: True)
        self.graph = open_view(self.model)
        weights = {tensor.name for tensor in self.graph.proto.initializer}
        inputs = [value.name for value in self.graph.proto.input if value.name not in weights]
        self.inputs = {name: self.graph.values[name] for name in inputs}
        self.nodes: list[Node] = []  # of every subgraph, but for our own plugins
        self._weights: dict[Value, onnx.TensorProto] = {}
        # The inputs whose values reach a tensor, and those that do through shape arithmetic alone.
        self._sources = {value: frozenset([name]) for name, value in self.inputs.items()}
        self._near_sources = {v: names for v, names in self._sources.items() if is_small(v)}
        self._visit(self.graph)

    def weight(self, value: Value) -> onnx.TensorProto | None:
        """Returns the initializer or Constant that holds `value`, if one does."""
        return self._weights.get(value)

    def sources(self, value: Value) -> frozenset[str]:
        """Returns the model's inputs whose values, and not only shapes, decide `value`."""
        return self._sources.get(value, frozenset())

    def shape_sources(self, node: Node) -> frozenset[str]:
        """Returns the model's inputs whose values decide the shape of the node's result."""
        return frozenset().union(*map(self.sources, _shape_inputs(node)))

    @functools.cached_property
    def shape_tensor_inputs(self) -> dict[str, list[Node]]:
        """The inputs that TensorRT takes for shape tensors, with the nodes that make them so."""
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            near = (self._near_sources.get(value, ()) for value in _shape_inputs(node))
            for name in sorted(set[str]().union(*near)):
                found.setdefault(name, []).append(node)
        return found

    def long_sorts(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """Returns the K of each TopK, by label, that is over the limit at these input shapes."""
        if not any(node.op == "TopK" for node in self.nodes):
            return {}
        fixed = copy_of(self.model)
        fix_input_sizes(fixed.proto.graph, (shapes, shapes))
        graph = open_view(fixed)
        sorts = (node for part in graph.walk() for node in part.nodes if node.op == "TopK")
        sizes = {
            node.label: k.scalar if (k := node.input(1)) else node.attrs.get("k") for node in sorts
        }
        return {label: k for label, k in sizes.items() if k is not None and k > MAX_TOP_K}

    def uneven_branches(self) -> Iterator[Node]:
        """Yields each If that the inputs' values decide, and whose branches differ in rank."""
        for node in self.nodes:
            if node.op == "If" and self.sources(node.inputs[0]):
                ranks = ([value.rank for value in body.results] for body in node.bodies)
                if any(len(set(pair) - {None}) > 1 for pair in zip(*ranks, strict=False)):
                    yield node

    def _visit(self, graph: Graph) -> None:
        self._weights |= {graph.values[tensor.name]: tensor for tensor in graph.proto.initializer}
        for node in graph.nodes:
            if node.domain != DOMAIN and callee_of(node.proto) not in graph.context.functions:
                self.nodes.append(node)
            if node.op == "Constant" and node.proto.attribute[0].HasField("t"):
                self._weights[node.output] = node.proto.attribute[0].t
            if node.op not in _SIZE_READERS:
                self._follow(node)
        for body in graph.bodies:
            for value in body.captured:
                outer = graph.values[value.name]
                for facts in (self._weights, self._sources, self._near_sources):
                    if outer in facts:
                        facts[value] = facts[outer]  # type: ignore[assignment]
            self._visit(body)

    def _follow(self, node: Node) -> None:
        read = [*node.inputs, *node.captures]
        sources = frozenset[str]().union(*map(self.sources, read))
        near = frozenset[str]().union(*(self._near_sources.get(value, ()) for value in read))
        for value in node.outputs:
            self._sources[value] = sources
            if node.op in _SHAPE_ARITHMETIC and all(is_small(v) for v in (value, *read) if v.name):
                self._near_sources[value] = near


def _shape_inputs(node: Node) -> Iterator[Value]:
    given = map(node.input, _SHAPE_INPUTS.get(node.op, ()))
    return (value for value in given if value is not None)


def is_small(value: Value) -> bool:
    """Whether the tensor has a fixed shape, and few enough values for a shape tensor."""
    return has_at_most(value, MAX_SHAPE_TENSOR_VALUES)
