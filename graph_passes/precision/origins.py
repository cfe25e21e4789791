"""Follows a graph forwards, to tell learned features from positions, masks and counts."""

from collections.abc import Mapping

from onnx import TensorProto

from trt_fuse.graph_passes.io.proto_walk import nested_nodes
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.precision.formats import Format
from trt_fuse.graph_passes.precision.ops import (
    CASTS,
    MOVES,
    PRODUCTS,
    ROUNDINGS,
    floats_read,
    is_discrete,
    op_set,
    values_read,
)
from trt_fuse.graph_passes.precision.weights import ConstantStats

_FIT_IN_16_BITS = (dtypes.BOOL, TensorProto.INT8, TensorProto.UINT8)
_COUNTERS = PRODUCTS | op_set("CumSum Loop ReduceSum Scan")
_TALLIES = op_set("CumSum Loop Range Scan")
_KEEP_A_COUNT = op_set("Abs Add Clip If Max Min Neg Sub")


class Origins:
    """What each tensor of the main graph is computed from."""

    def __init__(
        self, graph: Graph, constants: Mapping[str, ConstantStats], target: Format
    ) -> None:
        stats = {v: constants[name] for name, v in graph.values.items() if name in constants}
        # Whole numbers that may be too large for the 16-bit type to tell apart.
        self.counts = {value for value, each in stats.items() if _is_table(each, target)}
        # Computed from integers, booleans and constants, by no learned layer. Includes masks.
        self.positions = set(self.counts)
        # Products with weights or between features.
        self.learned_layers: set[Node] = set()
        self._fixed = {*stats, *(v for v in graph.values.values() if v.constant is not None)}
        self._fixed |= {graph.values[tensor.name] for tensor in graph.proto.initializer}
        self._weights = {value for value, each in stats.items() if not each.is_whole}
        self._depths: dict[Value, int] = {}
        for node in graph.nodes:
            self._visit(node)

    def depth(self, value: Value) -> int:
        """Returns the most learned layers on any path of floats that leads to `value`."""
        return self._depths.get(value, 0)

    def _visit(self, node: Node) -> None:
        floats = floats_read(node)
        results = [value for value in node.outputs if not is_discrete(value)]
        is_learned = node.op in PRODUCTS and not _is_outer_product(node) and not self._counts(node)
        if is_learned:
            self.learned_layers.add(node)
        depth = max(map(self.depth, floats), default=0) + is_learned
        self._depths.update(dict.fromkeys(results, depth))

        reads_data = any(v not in self._fixed and v not in self.positions for v in floats)
        is_embedding = node.op == "Gather" and node.inputs[0] in self._weights
        is_position = not (reads_data or is_learned or is_embedding)
        # What looks like data before any learned layer may be a mask, or be read for its shape.
        is_tally = depth == 0 and _may_tally(node)
        if is_tally or self._gives_a_count(node, is_position):
            self.counts.update(results)
        elif self._fixed.issuperset(values_read(node)) and self.positions.isdisjoint(floats):
            if node.op not in ("Shape", "Size"):
                self._fixed.update(node.outputs)
            if not self._weights.isdisjoint(floats):
                self._weights.update(results)
            return
        if is_position or is_tally:
            self.positions.update(results)

    def _counts(self, layer: Node) -> bool:
        """Whether a product only adds up or picks, as a mask times a triangle of ones does."""
        operands = floats_read(layer)
        if any(value in self._weights or self.depth(value) for value in operands):
            return False
        return any(value in self._fixed or value in self.positions for value in operands)

    def _gives_a_count(self, node: Node, is_position: bool) -> bool:
        if node.op in CASTS and is_discrete(node.inputs[0]):
            return node.inputs[0].dtype not in _FIT_IN_16_BITS
        if node.op == "Range" or node.op in ROUNDINGS:
            return True
        floats = floats_read(node)
        if is_position and node.op in _COUNTERS:
            return self._weights.isdisjoint(floats)
        passes_it_on = node.op in MOVES or (is_position and node.op in _KEEP_A_COUNT)
        return passes_it_on and not self.counts.isdisjoint(floats)


def _is_table(constant: ConstantStats, target: Format) -> bool:
    """Whether it lists whole numbers past those that `target` holds, as saved positions do."""
    is_varied = constant.lowest < constant.highest
    return constant.is_whole and is_varied and constant.highest > target.largest_exact_integer


def _may_tally(node: Node) -> bool:
    """Whether it is a running sum, or control flow with no layer in it that may count."""
    ops = {inner.op_type for inner in nested_nodes([node.proto])}
    return not ops.isdisjoint(_TALLIES) and ops.isdisjoint(PRODUCTS)


def _is_outer_product(node: Node) -> bool:
    """Whether it sums over nothing, as the product of positions and frequencies does."""
    if node.op == "Einsum":
        return all(value.rank == 1 for value in node.inputs)
    if node.op != "MatMul":
        return False
    left, right = (value.shape or () for value in node.inputs)
    return 1 in (*left[-1:], *right[-2:-1])
