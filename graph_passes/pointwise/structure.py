"""The canonical form of a pointwise group, independent of the names and order of its nodes."""

import hashlib
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Fault, Graph, Node, Value, require
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.pointwise import ops

ABSENT = -1  # an operand that is left out
# The type in which the plugin passes each unsupported type. TensorRT casts 8 bits only to floats.
_CARRIERS: dict[int, int] = {
    **dict.fromkeys((TensorProto.INT8, TensorProto.UINT8), dtypes.FP16),
    **dict.fromkeys((dtypes.BOOL, TensorProto.INT16, TensorProto.UINT16), dtypes.INT32),
    **dict.fromkeys((TensorProto.UINT32, TensorProto.UINT64), dtypes.INT64),
}
_COMMUTATIVE = ("Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Mul", "Or", "Xor")

IsLiteral = Callable[[Node, Value], bool]


@dataclass(frozen=True)
class Step:
    """An op of `ops.OPS`, an Input with its `index`, or a Constant with its `value`."""

    op: str
    dtype: int
    operands: tuple[int, ...] = ()  # earlier steps
    attributes: ops.Attributes = ()

    def attribute(self, name: str) -> Any:
        """Returns an attribute. A float or a constant's value is a NumPy scalar."""
        value = dict(self.attributes)[name]
        dtype = dtypes.to_numpy(self.dtype if self.op == "Constant" else dtypes.FP32)
        return np.frombuffer(value, dtype)[0] if isinstance(value, bytes) else value


@dataclass(frozen=True)
class Structure:
    """What a group computes. Equal structures share a kernel. It holds no text from the model."""

    input_types: tuple[int, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]  # steps

    @property
    def output_types(self) -> tuple[int, ...]:
        return tuple(self.steps[index].dtype for index in self.outputs)

    def to_function(self, opset: int) -> onnx.FunctionProto:
        names = {ABSENT: ""} | {index: f"v{index}" for index in range(len(self.steps))}
        nodes = []
        for index, step in enumerate(self.steps):
            attrs = {name: step.attribute(name) for name, _ in step.attributes}
            if step.op == "Input":
                names[index] = f"in{attrs['index']}"
                continue
            if step.op == "Constant":
                attrs["value"] = onnx.numpy_helper.from_array(np.asarray(attrs["value"]))
            elif step.op in ("Cast", "BitCast"):
                attrs["to"] = step.dtype
            operands = [names[operand] for operand in step.operands]
            nodes.append(onnx.helper.make_node(step.op, operands, [names[index]], **attrs))
        return onnx.FunctionProto(
            name="Pointwise",
            input=[f"in{index}" for index in range(len(self.input_types))],
            output=[names[index] for index in self.outputs],
            node=nodes,
            opset_import=[onnx.helper.make_opsetid("", opset)],
        )


@dataclass(frozen=True)
class BoundStructure:
    """A structure, and the tensors that its inputs and outputs stand for."""

    structure: Structure
    inputs: list[Value]
    outputs: list[Value]


def canonical(
    nodes: Collection[Node], outputs: Collection[Value], is_literal: IsLiteral
) -> BoundStructure:
    """Returns a group's structure, for whichever order of its few outputs sorts first."""
    operands = _ordered_operands(nodes, is_literal)
    orders = itertools.permutations(sorted(outputs, key=lambda value: value.name))
    placings = [_Tracer(operands, is_literal, []).trace(order) for order in orders]
    return min(placings, key=lambda placed: repr(placed.structure))


def parse(body: Graph) -> Structure:
    """Reads the structure of an untrusted definition. Raises Fault if it is invalid."""

    def is_literal(_: Node, value: Value) -> bool:
        return value.made_by("Constant") is not None

    nodes = [node for node in body.nodes if node.op != "Constant"]
    for node in nodes:
        try:
            ops.require_supported(node, body.context.opset)
        except Decline as decline:
            raise Fault(f"in its definition, {decline.reason}") from decline
        literals = [value for value in ops.operands(node) if is_literal(node, value)]
        require(all(v.rank == 0 and v.scalar is not None for v in literals), "scalar constants")
    inputs = [body.values[value.name] for value in body.proto.input]
    outputs = body.results
    require(len(set(inputs)) == len(inputs), "a different name for each input of its definition")
    require({value.producer for value in outputs} <= set(nodes), "outputs that ops compute")
    require(len({value.shape for value in outputs}) == 1, "outputs that have one shape")
    tracer = _Tracer(_ordered_operands(nodes, is_literal), is_literal, inputs)
    structure = tracer.trace(outputs).structure
    require(sum(step.op == "Input" for step in structure.steps) == len(inputs), "every input read")
    return structure


def _literal(value: Value) -> Step:
    content = np.asarray(value.constant, dtypes.to_numpy(value.dtype)).tobytes()
    return Step("Constant", value.dtype, attributes=(("value", content),))


def _step(node: Node, operands: Sequence[int] = ()) -> Step:
    op = "Cast" if node.op == "CastLike" else node.op
    return Step(op, node.output.dtype, tuple(operands), ops.attributes(node))


def _ordered_operands(nodes: Collection[Node], is_literal: IsLiteral) -> dict[Node, list[Value]]:
    """Returns each node's operands, sorted if it is commutative, so that x * 2 equals 2 * x."""
    ordered: dict[Node, list[Value]] = {}
    digests: dict[Value, str] = {}
    for node in sorted(nodes, key=lambda node: node.position):
        keyed = [
            (repr(_literal(v)) if is_literal(node, v) else digests.get(v, str(v.dtype)), v)
            for v in ops.operands(node)
        ]
        if node.op in _COMMUTATIVE:
            keyed.sort(key=lambda pair: pair[0])
        ordered[node] = [value for _, value in keyed]
        described = repr((_step(node), [key for key, _ in keyed]))
        digests[node.output] = hashlib.sha256(described.encode()).hexdigest()
    return ordered


class _Tracer:
    """Numbers the steps depth first from the outputs, and new inputs as it meets them."""

    def __init__(
        self, operands: dict[Node, list[Value]], is_literal: IsLiteral, inputs: list[Value]
    ) -> None:
        self._operands, self._is_literal, self._inputs = operands, is_literal, inputs
        self._steps: list[Step] = []
        self._numbers: dict[Value | Step, int] = {}

    def trace(self, outputs: Sequence[Value]) -> BoundStructure:
        results = tuple(self._cast(self._visit(value), _carrier(value)) for value in outputs)
        structure = Structure(tuple(map(_carrier, self._inputs)), tuple(self._steps), results)
        return BoundStructure(structure, self._inputs, list(outputs))

    def _visit(self, root: Value) -> int:
        pending = [root]  # not recursion: a definition may be deeper than Python's stack
        while pending:
            value, node = pending[-1], pending[-1].producer
            if value in self._numbers:
                pending.pop()
            elif node is None or node not in self._operands:
                self._numbers[value] = self._input(value)
            elif waiting := [v for v in self._operands[node] if self._is_waiting(node, v)]:
                pending += reversed(waiting)
            else:
                numbers = [self._operand(node, operand) for operand in self._operands[node]]
                self._numbers[value] = self._add(_step(node, numbers))
        return self._numbers[root]

    def _is_waiting(self, node: Node, value: Value) -> bool:
        return bool(value.name) and value not in self._numbers and not self._is_literal(node, value)

    def _operand(self, node: Node, value: Value) -> int:
        if not self._is_literal(node, value):
            return self._numbers[value] if value.name else ABSENT
        if (literal := _literal(value)) not in self._numbers:
            self._numbers[literal] = self._add(literal)
        return self._numbers[literal]

    def _input(self, value: Value) -> int:
        if value not in self._inputs:
            self._inputs.append(value)
        index = ("index", self._inputs.index(value))
        return self._cast(self._add(Step("Input", _carrier(value), (), (index,))), value.dtype)

    def _cast(self, number: int, dtype: int) -> int:
        is_same = self._steps[number].dtype == dtype
        return number if is_same else self._add(Step("Cast", dtype, (number,)))

    def _add(self, step: Step) -> int:
        self._steps.append(step)
        return len(self._steps) - 1


def _carrier(value: Value) -> int:
    return _CARRIERS.get(value.dtype, value.dtype)
