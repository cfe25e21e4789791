"""Follows an input through the graph to learn which values it may hold."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from trt_fuse.graph_passes.io.model_io import Model, read_tensor
from trt_fuse.graph_passes.io.proto_walk import nested_nodes, subgraphs

# Operators that pass on the values of their first input, and of any input.
_MOVES_FIRST = {
    "Cast",
    "CastLike",
    "Expand",
    "Flatten",
    "Gather",
    "GatherElements",
    "GatherND",
    "Identity",
    "Neg",
    "Pad",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
}
_KEEPS_VALUES = {"Cast", "CastLike", "Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_MOVES_ANY = {"Concat", "ScatterND"}
_SELECTS = {"Clip", "Max", "Min", "Where"}
_PRODUCTS = {"Einsum", "Gemm", "MatMul"}
_KEEPS_SCALE = _MOVES_ANY | _SELECTS | _PRODUCTS | {"Add", "Div", "Mul", "Sub"}
_LARGEST_FACTOR = 4096  # values: a vector of frequencies, but no layer's weights
_LOSSES = {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
_NEEDS_POSITIVE = {("Div", 1), ("Log", 0), ("Reciprocal", 0), ("Sqrt", 0)} | {
    (loss, 2) for loss in _LOSSES
}


@dataclass(frozen=True)
class IndexUse:
    """The input indexes one axis of a tensor: an embedding table, or logits."""

    tensor: str
    axis: int
    ignored: int | None  # the loss's ignore_index
    guarded: bool  # some values may be replaced on the way


@dataclass
class Role:
    index_uses: list[IndexUse] = field(default_factory=list)
    compared_with: list[int] = field(default_factory=list)
    positive: bool = False
    distribution_axis: int | None = None  # soft labels
    gain: float = 0  # the most that constant factors multiply it by
    angle_gain: float = 0  # the same on its way to a Sin or Cos, or 0 if it reaches none

    @property
    def ignored_label(self) -> int | None:
        """A value that the model singles out, and that is safe wherever the input goes."""
        ignored = [use.ignored for use in self.index_uses if use.ignored is not None]
        for value in [*ignored, *self.compared_with] if self.index_uses else []:
            if all(use.guarded or use.ignored == value for use in self.index_uses):
                return value
        return None


class RoleFinder:
    def __init__(self, model: Model) -> None:
        graph = model.proto.graph
        self._folder = model.folder
        self._nodes = list(nested_nodes(graph.node))
        graphs = [graph, *(body for node in self._nodes for body in subgraphs(node.attribute))]
        self._constants = {tensor.name: tensor for part in graphs for tensor in part.initializer}
        self._producers = {name: node for node in self._nodes for name in node.output}
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in graph.node:
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))

    def role_of(self, input_name: str) -> Role:
        role = Role()
        pending = [(input_name, False)]
        seen = set(pending)
        while pending:
            name, guarded = pending.pop()
            for node, position in self._readers[name]:
                op = node.op_type
                selects = op in _SELECTS and (op, position) != ("Where", 0)
                if selects or op in _MOVES_ANY or (op in _MOVES_FIRST and position == 0):
                    steps = [(output, guarded or selects) for output in node.output]
                    pending += [step for step in steps if step not in seen]
                    seen.update(steps)
                else:
                    self._note_use(role, node, position, guarded)
        self._note_gains(role, input_name)
        return role

    def _note_gains(self, role: Role, input_name: str) -> None:
        gains = {input_name: 1.0}
        for node in self._nodes:
            op = node.op_type
            for position, name in enumerate(node.input):
                if name not in gains:
                    continue
                if op in ("Sin", "Cos"):
                    role.angle_gain = max(role.angle_gain, gains[name])
                elif op in _KEEPS_SCALE or (op in _MOVES_FIRST and position == 0):
                    gain = gains[name] * self._factor(node, position)
                    role.gain = max(role.gain, gain)
                    for output in node.output if gain else ():
                        gains[output] = max(gains.get(output, 0), gain)

    def _factor(self, node: onnx.NodeProto, position: int) -> float:
        """The most that the node multiplies an input by, or 0 if the input is lost in it."""
        op = node.op_type
        if op not in ("Mul", "Div", *_PRODUCTS):
            return 1
        if len(node.input) < 2 or position > 1 or (op, position) == ("Div", 1):
            return 0
        other = self._constant(node.input[1 - position], _LARGEST_FACTOR)
        if other is None or not other.size:  # frequencies that are computed start at 1
            return 1
        magnitudes = np.abs(other.astype(float))
        if op in _PRODUCTS and other.size not in other.shape:  # a layer, not an outer product
            return 0
        return float(1 / (magnitudes.min() or np.inf) if op == "Div" else magnitudes.max())

    def _note_use(self, role: Role, node: onnx.NodeProto, position: int, guarded: bool) -> None:
        op = node.op_type
        if op in ("Gather", "GatherElements") and position == 1:
            axis = _attribute(node, "axis", 0)
            role.index_uses.append(IndexUse(node.input[0], axis, None, guarded))
        elif op in _LOSSES and position == 1:
            ignored = _attribute(node, "ignore_index", None)
            role.index_uses.append(IndexUse(node.input[0], 1, ignored, guarded))
        elif (op, position) in _NEEDS_POSITIVE:
            role.positive = True
        elif op == "Equal" and (value := self._integer(node.input[1 - position])) is not None:
            role.compared_with.append(value)
        elif op == "Mul" and (other := self._producers.get(node.input[1 - position])):
            if other.op_type == "Log":
                other = self._producers.get(other.input[0], other)
            if other.op_type in ("Log", "LogSoftmax", "Softmax"):
                role.positive = True
                role.distribution_axis = _attribute(other, "axis", -1)

    def _integer(self, name: str) -> int | None:
        values = self._constant(name, 1)
        is_integer = values is not None and values.size == 1 and values.dtype.kind == "i"
        return int(values.item()) if values is not None and is_integer else None

    def _constant(self, name: str, most_values: int) -> NDArray[Any] | None:
        """The values of a small constant, also where it is cast or reshaped first."""
        while (node := self._producers.get(name)) and node.op_type in _KEEPS_VALUES:
            name = node.input[0]
        value: Any = self._constants.get(name)
        if node and node.op_type == "Constant":
            value = onnx.helper.get_attribute_value(node.attribute[0])
        if isinstance(value, onnx.TensorProto):
            is_small = math.prod(value.dims) <= most_values
            return read_tensor(value, self._folder) if is_small else None
        return np.asarray(value) if isinstance(value, int | float | list) else None


def _attribute(node: onnx.NodeProto, name: str, default: int | None) -> Any:
    values = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(values, default)
