"""Decides which nodes compute in 16 bits. Whatever isn't known to be safe stays in FP32."""

from collections.abc import Callable, Collection, Mapping

from trt_fuse.builder.precision.formats import Format
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


CASTS = _ops("Cast CastLike")
MOVES = CASTS | _ops(
    "Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape "
    "ScatterElements ScatterND Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze "
    "Where"
)
_LAYERS = _ops(
    "Attention BatchNormalization Conv ConvTranspose Einsum Gemm GroupNormalization "
    "InstanceNormalization LayerNormalization MatMul RMSNormalization"
)
# Sums, powers, logarithms, exponentials and losses are left out: their range is too wide.
_CONVERTIBLE = (
    MOVES
    | _LAYERS
    | _ops(
        "Abs Add AveragePool Clip Div Elu Erf GeGLU Gelu GlobalAveragePool GlobalMaxPool "
        "HardSigmoid HardSwish LeakyRelu Max MaxPool Mean Min Mish Mul Neg PRelu Reciprocal "
        "ReduceMax ReduceMean ReduceMin Relu Resize RotaryEmbedding Selu Sigmoid Softmax Softplus "
        "Softsign Sqrt Sub Sum SwiGLU Swish Tanh"
    )
)
# A small error in the argument is a large one in the result. BF16 can't even hold timestep 999.
_NEED_EXACT_ARGUMENTS = _ops("BitCast Ceil Cos Floor Log Mod Range Round Sin Tan")
_EXACT_OPERANDS = {"Resize": (1, 2), "GridSample": (1,)}  # coordinates
_CARRY_A_FILL = MOVES | _ops("Add Clip LogSoftmax Max Min Mul Neg Sub Sum")
_CARRY_A_VARIANCE = MOVES | _ops("Add Clip Max ReduceMean ReduceSum Sqrt")


def narrow_nodes(
    graph: Graph, target: Format, peaks: Mapping[str, float], out_of_range: Collection[str]
) -> set[Node]:
    """`peaks` has each constant's largest magnitude, and `out_of_range` names activations."""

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
    wide |= _spread(graph, _is_count_or_dequantized, MOVES)
    wide |= _exact_values(graph)
    wide |= {
        value
        for name, value in graph.values.items()
        if name in out_of_range or target.underflows(peaks.get(name, 0))
    }
    able = {
        node
        for node in graph.nodes
        if _is_convertible(node) and wide.isdisjoint((*operands(node), *node.outputs))
    }
    return able - _between_wide_nodes(graph, able, peaks)


def operands(node: Node) -> list[Value]:
    """The FP32 inputs that change type with the node."""
    return [value for index, value in enumerate(node.inputs) if changes_type(node, index)]


def changes_type(node: Node, index: int) -> bool:
    is_exact = index in _EXACT_OPERANDS.get(node.op, ())
    return node.inputs[index].dtype == dtypes.FP32 and not is_exact


def _is_convertible(node: Node) -> bool:
    results = [value for value in node.outputs if value.name]
    is_typed = all(value.dtype for value in (*node.inputs, *results) if value.name)
    if node.op not in _CONVERTIBLE or node.fault or not is_typed:
        return False
    if node.op in _LAYERS and len(results) > 1:  # a norm's statistics are FP32 by definition
        return False
    return bool(results[0].dtype == dtypes.FP32)


def _spread(
    graph: Graph, is_source: Callable[[Value], bool], through: Collection[str]
) -> set[Value]:
    reached = {v for v in graph.values.values() if v.dtype == dtypes.FP32 and is_source(v)}
    for node in graph.nodes:
        if node.op in through and not reached.isdisjoint(_values_read(node)):
            reached.update(value for value in node.outputs if value.dtype == dtypes.FP32)
    return reached


def _values_read(node: Node) -> list[Value]:
    return node.inputs[:1] if node.op == "CastLike" else node.inputs


def _is_square(value: Value) -> bool:
    if power := value.made_by("Pow"):
        return bool(power.inputs[1].scalar == 2)
    product = value.made_by("Mul")
    return product is not None and product.inputs[0] is product.inputs[1]


def _is_count_or_dequantized(value: Value) -> bool:
    """A count grows with the shapes, and a Cast would part quantized weights from their layer."""
    cast = value.made_by(*CASTS)
    is_count = cast is not None and cast.inputs[0].dtype in dtypes.INDICES
    return is_count or value.made_by("DequantizeLinear") is not None


def _exact_values(graph: Graph) -> set[Value]:
    """What goes into angles, coordinates and integers, back to the last learned layer."""
    exact: set[Value] = set()
    for node in reversed(graph.nodes):
        gives_integers = node.op in CASTS and node.output.dtype in dtypes.INDICES
        passes_on = not exact.isdisjoint(node.outputs)
        if node.op in _NEED_EXACT_ARGUMENTS or gives_integers or passes_on:
            exact.update(filter(_is_fp32_and_not_learned, _values_read(node)))
        coordinates = (node.input(index) for index in _EXACT_OPERANDS.get(node.op, ()))
        exact.update(value for value in coordinates if value and _is_fp32_and_not_learned(value))
    return exact


def _is_fp32_and_not_learned(value: Value) -> bool:
    layer = value.made_by(*_LAYERS)
    return value.dtype == dtypes.FP32 and (layer is None or _is_outer_product(layer))


def _is_outer_product(node: Node) -> bool:
    """As of positions and frequencies."""
    if node.op == "Einsum":
        return all(value.rank == 1 for value in node.inputs)
    if node.op != "MatMul":
        return False
    left, right = (value.shape or () for value in node.inputs)
    return 1 in (*left[-1:], *right[-2:-1])


def _between_wide_nodes(graph: Graph, able: set[Node], constants: Collection[str]) -> set[Node]:
    """The nodes that FP32 both reaches and leaves, where casts would only add error."""
    before_a_layer: set[Node] = set()
    wanted: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = [reader for value in node.outputs for reader in value.readers]
        if node.op in _LAYERS or not before_a_layer.isdisjoint(readers):
            before_a_layer.add(node)
        # Arithmetic between layers is worth narrowing. A mere move follows its readers.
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
