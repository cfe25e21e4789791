"""Decides which nodes compute in 16 bits. Whatever isn't known to be safe stays in FP32."""

from collections.abc import Callable, Collection, Mapping

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE
from trt_fuse.graph_passes.precision.decisions import exact_values
from trt_fuse.graph_passes.precision.formats import Format
from trt_fuse.graph_passes.precision.ops import COORDINATES, LAYERS, MOVES, op_set, values_read
from trt_fuse.graph_passes.precision.origins import Origins
from trt_fuse.graph_passes.precision.weights import ConstantStats

# Sums, powers, logarithms, exponentials and losses are left out: their range is too wide.
_CONVERTIBLE = (
    MOVES
    | LAYERS
    | op_set(
        "Abs Add AveragePool Clip Div Elu Erf GeGLU Gelu GlobalAveragePool GlobalMaxPool "
        "HardSigmoid HardSwish LeakyRelu Max MaxPool Mean Min Mish Mul Neg PRelu Reciprocal "
        "ReduceMax ReduceMean ReduceMin Relu Resize RotaryEmbedding Selu Sigmoid Softmax Softplus "
        "Softsign Sqrt Sub Sum SwiGLU Swish Tanh"
    )
)
_CARRY_A_FILL = MOVES | op_set("Add Clip LogSoftmax Max Min Mul Neg Sub Sum")
_CARRY_A_VARIANCE = MOVES | op_set("Add Clip Max ReduceMean ReduceSum Sqrt")


def narrow_nodes(
    graph: Graph,
    target: Format,
    constants: Mapping[str, ConstantStats],
    out_of_range: Collection[str],
) -> set[Node]:
    """Returns the nodes to convert. `out_of_range` names activations that `target` can't hold."""
    peaks = {name: constant.peak for name, constant in constants.items()}

    def is_fill(value: Value) -> bool:
        if value.name in peaks:
            return target.overflows(peaks[value.name])
        return value.producer is None and "mask" in value.name.lower()

    def is_epsilon_or_square(value: Value) -> bool:
        is_epsilon = value.scalar is not None and target.underflows(peaks.get(value.name, 0))
        return is_epsilon or _is_square(value)

    # The first two hold for all inputs: a sample without padding never shows a mask's fill.
    wide = _spread(graph, is_fill, _CARRY_A_FILL)
    wide |= _spread(graph, is_epsilon_or_square, _CARRY_A_VARIANCE)
    wide |= _spread(graph, _is_dequantized, MOVES)
    wide |= {
        value
        for name, value in graph.values.items()
        if name in out_of_range or target.underflows(peaks.get(name, 0))
    }
    origins = Origins(graph, constants, target)
    wide |= origins.counts
    exact = exact_values(graph, origins)

    def is_able(node: Node) -> bool:
        touched = (*operands(node), *node.outputs)
        # A learned layer may read a rounded copy of what a decision reads in FP32.
        must_not_round = node.outputs if node in origins.learned_layers else touched
        return (
            wide.isdisjoint(touched)
            and exact.isdisjoint(must_not_round)
            and origins.positions.isdisjoint(node.outputs)
        )

    able = {node for node in graph.nodes if _is_convertible(node) and is_able(node)}
    return able - _between_wide_nodes(graph, able, peaks)


def operands(node: Node) -> list[Value]:
    """The FP32 inputs that change type with the node."""
    return [value for index, value in enumerate(node.inputs) if changes_type(node, index)]


def changes_type(node: Node, index: int) -> bool:
    is_exact = index in COORDINATES.get(node.op, ())
    return node.inputs[index].dtype == dtypes.FP32 and not is_exact


def _is_convertible(node: Node) -> bool:
    results = [value for value in node.outputs if value.name]
    is_typed = all(value.dtype for value in (*node.inputs, *results) if value.name)
    if node.op not in _CONVERTIBLE or node.fault or not is_typed:
        return False
    if node.op in LAYERS and len(results) > 1:  # a norm's statistics are FP32 by definition
        return False
    return bool(results[0].dtype == dtypes.FP32)


def _spread(
    graph: Graph, is_source: Callable[[Value], bool], through: Collection[str]
) -> set[Value]:
    reached = {v for v in graph.values.values() if v.dtype == dtypes.FP32 and is_source(v)}
    for node in graph.nodes:
        if node.op in through and not reached.isdisjoint(values_read(node)):
            reached.update(value for value in node.outputs if value.dtype == dtypes.FP32)
    return reached


def _is_square(value: Value) -> bool:
    if power := value.made_by("Pow"):
        return bool(power.inputs[1].scalar == 2)
    product = value.made_by("Mul")
    return product is not None and product.inputs[0] is product.inputs[1]


def _is_dequantized(value: Value) -> bool:
    """A Cast would part quantized weights from their layer."""
    return value.made_by(*DEQUANTIZE) is not None


def _between_wide_nodes(graph: Graph, able: set[Node], constants: Collection[str]) -> set[Node]:
    """The nodes that FP32 both reaches and leaves, where casts would only add error."""
    before_a_layer: set[Node] = set()
    wanted: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = [reader for value in node.outputs for reader in value.readers]
        leads_on = node in able if node.op in LAYERS else not before_a_layer.isdisjoint(readers)
        if leads_on:
            before_a_layer.add(node)
        # Arithmetic before a 16-bit layer is worth narrowing. A mere move follows its readers.
        if node in able and (
            not wanted.isdisjoint(readers) if node.op in MOVES else node in before_a_layer
        ):
            wanted.add(node)
    narrow: set[Node] = set()
    for node in graph.nodes:
        sources = (value.producer for value in operands(node) if value.name not in constants)
        if node in wanted or (node in able and not narrow.isdisjoint(sources)):
            narrow.add(node)
    return able - narrow
