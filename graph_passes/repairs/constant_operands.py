"""Replaces computed axes, K, pads and similar operands by constants."""

from trt_fuse.graph_passes.ir.evaluation import Array, evaluate
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rewrite, rule

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
# The parser refuses these unless they are constants.
_REQUIRED: dict[str, dict[int, str]] = {
    **{f"Reduce{name}": {1: "axes"} for name in _REDUCTIONS.split()},
    "Dropout": {2: "training_mode"},
    "STFT": {1: "frame_step", 2: "window", 3: "frame_length"},
}
# TensorRT 10's parser refuses these too. Newer ones take some, so failing to fold is no obstacle.
_REQUIRED_BY_SOME: dict[str, dict[int, str]] = {
    "CumSum": {1: "axis"},
    "Pad": {3: "axes"},
    "Squeeze": {1: "axes"},
    "Unsqueeze": {1: "axes"},
}
# These may be shape tensors, which TensorRT computes with only some of ONNX's operators. They
# aren't worth tying the model to its profile.
_SHAPE_TENSORS: dict[str, dict[int, str]] = {
    "OneHot": {1: "depth"},
    "Pad": {1: "pads"},
    "Resize": {2: "scales"},
    "Split": {1: "split"},
    "Tile": {1: "repeats"},
    "TopK": {1: "K"},
    "Trilu": {1: "k"},
    "Upsample": {1: "scales"},
}


@rule(
    "constant_operands", {*_REQUIRED, *_REQUIRED_BY_SOME, *_SHAPE_TENSORS}, takes_invalid_nodes=True
)
def constant_operands(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | Decline | None:
    if node.is_invalid:  # unlike an STFT of rank 2, which only ONNX's inference rejects
        return None
    needed = _REQUIRED.get(node.op, {}) | _REQUIRED_BY_SOME.get(node.op, {})
    is_required = node.op in _REQUIRED
    if node.op == "Resize" and "axes" in node.attrs:  # the parser spreads the scales over the axes
        needed, is_required = _SHAPE_TENSORS[node.op], True
    roles = _SHAPE_TENSORS.get(node.op, {}) | needed
    folded: dict[int, Array] = {}
    for index, role in roles.items():
        value = node.input(index)
        if value is None or _is_constant(graph, value):
            continue
        array = profile.values(graph, value) if index in needed else evaluate(graph, value)
        if array is not None:
            folded[index] = array
        elif is_required:
            return Decline(
                f"its {role} input is computed at run time, and TensorRT needs a constant; "
                "export with a constant, or fix the sizes that it comes from in the profile"
            )
    if not folded:
        return None

    def write(writer: Writer) -> list[Value]:
        # A new node leaves the operand's other readers as they are.
        inputs = list(node.inputs)
        for index, array in folded.items():
            inputs[index] = writer.constant(array, inputs[index].dtype)
        return writer.copy(node, inputs).outputs

    names = " and ".join(roles[index] for index in folded)
    return rewrite(graph, node, f"has computed {names}. Folded to a constant.", write)


def _is_constant(graph: Graph, value: Value) -> bool:
    producer = graph.origin(value)[1].producer
    return producer.op == "Constant" if producer else graph.initializer(value) is not None
