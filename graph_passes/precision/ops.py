"""The groups of ONNX operators that the conversion treats alike."""

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Node, Value


def op_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


CASTS = op_set("Cast CastLike")
MOVES = CASTS | op_set(
    "Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape "
    "ScatterElements ScatterND Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze "
    "Where"
)
PRODUCTS = op_set("Attention Conv ConvTranspose Einsum Gemm MatMul")
LAYERS = PRODUCTS | op_set(
    "BatchNormalization GroupNormalization InstanceNormalization LayerNormalization "
    "RMSNormalization"
)
ROUNDINGS = op_set("Ceil Floor Mod Round")
# The indices of the inputs that hold coordinates.
COORDINATES = {"DeformConv": (2,), "GridSample": (1,), "Resize": (1, 2), "RoiAlign": (1,)}


def is_discrete(value: Value) -> bool:
    return value.dtype in (*dtypes.INTEGERS, dtypes.BOOL)


def values_read(node: Node) -> list[Value]:
    """Returns the tensors whose elements the node reads, its subgraphs included."""
    if node.op in ("Shape", "Size"):
        return []
    inputs = node.inputs[:1] if node.op == "CastLike" else node.inputs
    return [value for value in (*inputs, *node.captures) if value.name]


def floats_read(node: Node) -> list[Value]:
    """Returns those that may hold floats, which sequences and untyped tensors may too."""
    return [value for value in values_read(node) if not is_discrete(value)]
