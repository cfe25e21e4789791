"""Infers a node's attributes, output types and shapes, and small constant values.

ONNX infers one node at a time here. Its whole-model inference needs the model under 2 GB, believes
stale declarations, and loses track of dimensions at most computed Reshapes.
"""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from trt_fuse.graph_passes.io.model_io import read_tensor
from trt_fuse.graph_passes.ir import dims, dtypes, evaluation
from trt_fuse.graph_passes.ir.folding import MAX_ELEMENTS, fold
from trt_fuse.graph_passes.ir.graph import Context, Fault, Node, ShapeInferenceFault, Value, require

_REQUIRED = onnx.defs.OpSchema.FormalParameterOption.Single
_TO_THE_END = 2**31 - 1
_BROADCASTING = (
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal GeGLU Greater GreaterOrEqual Less "
    "LessOrEqual Max Mean Min Mod Mul Or PRelu Pow Sub Sum SwiGLU Where Xor"
)
# The ops that passes rewrite. Every runtime has ONNX's rules for their shapes.
_STRICT_ABOUT_SHAPES = (
    f"{_BROADCASTING} Concat Expand Flatten Gather Gemm LayerNormalization LogSoftmax MatMul "
    "Reshape Slice Softmax Split Squeeze Transpose Unsqueeze"
).split()
_SHAPED_LIKE_INPUT = ("GroupNormalization", "LayerNormalization", "MeanVarianceNormalization")


@functools.cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None


def infer(node: Node, context: Context) -> None:
    """Fills in the node's attributes and outputs, or else its fault."""
    schema = schema_of(node.op, context.opset)
    node.attrs = default_attributes(node.op, context.opset) | {
        attribute.name: attribute_value(attribute) for attribute in node.proto.attribute
    }
    try:
        if schema is not None:
            _check_signature(node, schema)
        if node.op in context.type_rules:
            for value, found in zip(node.outputs, context.type_rules[node.op](node), strict=False):
                value.dtype, value.shape = found
        elif node.op == "Constant" and schema and "value" in node.attrs:
            read_constant(node.output, node.attrs["value"], context.folder)
        elif schema is not None:
            _infer_standard(node, schema, context)
        # Also before the opsets that have them: ONNX Runtime's optimiser writes them there.
        if node.op in _SHAPED_LIKE_INPUT and node.inputs and node.outputs:
            node.output.take_type(node.inputs[0])
            # Its LayerNormalization may have absorbed a Cast, and gives the type of its scale.
            if schema is None and node.op == "LayerNormalization" and (scale := node.input(1)):
                node.output.dtype = scale.dtype or node.output.dtype
    except Fault as fault:
        node.fault, node.is_invalid = str(fault), not isinstance(fault, ShapeInferenceFault)


def read_constant(value: Value, tensor: onnx.TensorProto, folder: Path) -> None:
    value.dtype, value.shape = tensor.data_type, tuple(tensor.dims)
    if math.prod(tensor.dims) <= MAX_ELEMENTS and value.dtype in dtypes.NUMERIC:
        value.data = read_tensor(tensor, folder)


def read_type(value: Value, proto: onnx.TypeProto, symbol: Callable[[str], dims.Dim]) -> None:
    if proto.WhichOneof("value") not in ("tensor_type", None):
        value.other_type = proto
        return
    value.dtype = proto.tensor_type.elem_type
    if proto.tensor_type.HasField("shape"):
        value.shape = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else symbol(dim.dim_param)
            for dim in proto.tensor_type.shape.dim
        )


@functools.cache
def default_attributes(op: str, opset: int) -> dict[str, Any]:
    schema = schema_of(op, opset)
    attributes = schema.attributes.items() if schema else ()
    return {
        name: attribute_value(a.default_value) for name, a in attributes if a.default_value.type
    }


def attribute_value(attribute: AttributeProto) -> Any:
    """Returns text for a string, and None for a reference to a function's attribute."""
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    return None if attribute.ref_attr_name else onnx.helper.get_attribute_value(attribute)


def _check_signature(node: Node, schema: onnx.defs.OpSchema) -> None:
    """Checks the node against its schema, so that later steps can rely on its operands."""
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        raise Fault(f"it can't have {len(node.inputs)} inputs")
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        raise Fault(f"it can't have {len(node.outputs)} outputs")
    for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        for formal, value in zip(formals, values, strict=False):
            require(value.name or formal.option != _REQUIRED, f"a tensor as {formal.name!r}")
    given = {attribute.name: attribute.type for attribute in node.proto.attribute}
    for name, (kind, is_required) in _attribute_types(node.op, schema.since_version).items():
        if name in given or is_required:
            kind_name = AttributeProto.AttributeType.Name(kind)
            require(given.get(name) == kind, f"an attribute {name!r} of type {kind_name}")


@functools.cache
def _attribute_types(op: str, opset: int) -> dict[str, tuple[int, bool]]:
    schema = schema_of(op, opset)
    attributes = schema.attributes.items() if schema else ()
    return {name: (int(a.type), a.required) for name, a in attributes}  # type: ignore[call-overload]


def _infer_standard(node: Node, schema: onnx.defs.OpSchema, context: Context) -> None:
    inputs = [value for value in node.inputs if value.name]
    if all(value.dtype or value.other_type for value in inputs):
        types = {value.name: value.dtype for value in inputs}
        if node.op == "Concat" and (common := dtypes.common_float(list(types.values()))):
            types = dict.fromkeys(types, common)  # as `repair` makes them
        # Exporters write BF16 for ops that ONNX only allowed it later, and TensorRT takes those.
        if not _ask_onnx(node, schema, context, types) and dtypes.BF16 in types.values():
            as_fp16 = {name: dtypes.FP16 if t == dtypes.BF16 else t for name, t in types.items()}
            _ask_onnx(node, schema, context, as_fp16)
            for value in node.outputs:
                value.dtype = dtypes.BF16 if value.dtype == dtypes.FP16 else value.dtype
    if node.op in ("Cast", "CastLike") and not node.output.dtype:
        target = node.attrs.get("to", 0) if node.op == "Cast" else node.inputs[1].dtype
        node.output.dtype, node.output.shape = target, node.inputs[0].shape
    if node.op.startswith("Reduce") or node.op in ("Squeeze", "Unsqueeze"):
        node.axes = _axes(node)
    if node.output.dtype:
        if node.op in _SHAPE_RULES:
            node.output.shape = _SHAPE_RULES[node.op](node) or node.output.shape
        node.output.data = _listed_constant(node) if node.op == "Constant" else fold(node)
        if node.output.data is None and node.op != "Constant":
            _evaluate(node, context)


def _evaluate(node: Node, context: Context) -> None:
    """Fills in the small results of any op whose operands are all constants."""
    operands = {v.name: v.constant for v in node.inputs if v.constant is not None}
    is_constant = all(value.name in operands for value in node.inputs if value.name)
    if is_constant and evaluation.is_evaluable(node, MAX_ELEMENTS):
        results = evaluation.run(node, operands, context.opset)
        for value in node.outputs:
            if value.name in results and results[value.name].size <= MAX_ELEMENTS:
                value.data, value.shape = results[value.name], results[value.name].shape


def _ask_onnx(
    node: Node, schema: onnx.defs.OpSchema, context: Context, types: dict[str, int]
) -> bool:
    """Runs ONNX's inference. Returns False if it rejects types or attributes that runtimes take."""
    inputs = [value for value in node.inputs if value.name]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema,
            node.proto,
            {v.name: _type_proto(v, types[v.name], v.shape) for v in inputs},
            {
                v.name: onnx.numpy_helper.from_array(v.constant)
                for v in inputs
                if v.constant is not None and v.dtype == types[v.name]
            },
            opset_imports=[onnx.helper.make_opsetid("", context.opset)],
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        cause = re.sub(r"\[\w+Error\] *", "", str(error)).strip().rstrip(".")
        if "inconsistent type" in cause:
            listed = ", ".join(f"{v.name!r} is {dtypes.name(v.dtype)}" for v in inputs)
            raise Fault(f"its inputs must have one type, but {listed}") from error
        if isinstance(error, onnx.shape_inference.InferenceError):
            listed = ", ".join(dims.describe(value.shape) for value in inputs)
            is_strict = node.op in _STRICT_ABOUT_SHAPES or not _infer_types(node, schema, context)
            kind = Fault if is_strict else ShapeInferenceFault
            raise kind(f"{cause} (input shapes: {listed})") from error
        return False
    for value in node.outputs:
        if value.name in found:
            read_type(value, found[value.name], lambda symbol: symbol or dims.unknown())
    return True


def _infer_types(node: Node, schema: onnx.defs.OpSchema, context: Context) -> bool:
    """Infers the outputs' types alone. Returns False if no input shapes would suit the node."""
    types = {v.name: _type_proto(v, v.dtype, None) for v in node.inputs if v.name}
    imports = [onnx.helper.make_opsetid("", context.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, {}, {}, imports)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        return False
    for value in node.outputs:
        if value.name in found:
            value.dtype = found[value.name].tensor_type.elem_type
    return True


def _type_proto(value: Value, dtype: int, shape: dims.Shape | None) -> onnx.TypeProto:
    return value.other_type or onnx.helper.make_tensor_type_proto(dtype, shape)


def _listed_constant(node: Node) -> np.ndarray[Any, Any] | None:
    for name, dtype in (("float", np.float32), ("int", np.int64)):
        listed = node.attrs.get(f"value_{name}", node.attrs.get(f"value_{name}s"))
        if listed is not None and np.size(listed) <= MAX_ELEMENTS:
            return np.array(listed, dtype)
    return None


def _axes(node: Node) -> tuple[int, ...] | None:
    axes = node.attrs.get("axes", [])
    if given := node.input(1):
        if given.constant is None:
            return None
        axes = given.constant.reshape(-1).tolist()
    rank = (node.output if node.op == "Unsqueeze" else node.inputs[0]).rank
    if axes:
        return tuple(sorted(axis % rank if rank else axis for axis in axes))
    if node.attrs.get("noop_with_empty_axes"):
        return ()
    return None if rank is None or node.op == "Squeeze" else tuple(range(rank))


def _entries(sizes: Value | None) -> list[dims.Dim | None] | None:
    """The elements of a tensor of sizes, with None for each that is unknown."""
    if sizes is None or sizes.shape is None or len(sizes.shape) != 1:
        return None
    if sizes.data is not None:
        return list(sizes.data.tolist())
    count = sizes.shape[0]
    return [None] * count if isinstance(count, int) and count <= MAX_ELEMENTS else None


def _reshaped(node: Node) -> dims.Shape | None:
    source, target = node.inputs[0].shape, _entries(node.input(1))
    if target is None:
        return None
    for axis, size in enumerate(target):
        if size == 0 and not node.attrs.get("allowzero"):
            target[axis] = source[axis] if source and axis < len(source) else None
    known = [size for size in target if size is not None and size != -1]
    rest = None
    if source is not None and len(known) == len(target) - 1:
        rest = dims.quotient(dims.product(source), dims.product(known))
    filled = (rest if size in (None, -1) else size for size in target)
    return tuple(dims.unknown() if size is None else size for size in filled)


def _sized_by(index: int) -> Callable[[Node], dims.Shape | None]:
    def rule(node: Node) -> dims.Shape | None:
        sizes = _entries(node.input(index))
        exact = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        if not sizes or not exact or "axes" in node.attrs:
            return None
        return tuple(dims.unknown() if size is None else size for size in sizes)

    return rule


def _sliced(node: Node) -> dims.Shape | None:
    """Keeps the other axes of a Slice along one, and knows x[1:] to be as long as x[:-1]."""
    source, axes, steps = node.inputs[0].shape, node.input(3), node.input(4)
    if not source or axes is None or axes.scalar is None:
        return None
    axis = axes.scalar % len(source)
    start, end = node.inputs[1].scalar, node.inputs[2].scalar
    size = node.output.shape[axis] if node.output.shape else dims.unknown()
    is_plain = None not in (start, end) and (steps is None or steps.scalar == 1)
    if is_plain and start >= 0 and (end < 0 or end >= _TO_THE_END):
        size = dims.shortened(source[axis], start - min(end, 0))
    return (*source[:axis], size, *source[axis + 1 :])


def _concatenated(node: Node) -> dims.Shape | None:
    found = node.output.shape
    if not found or any(value.rank != len(found) for value in node.inputs):
        return None
    axis = node.attrs.get("axis", 1) % len(found)
    length = dims.total((value.shape or ())[axis] for value in node.inputs)
    return (*found[:axis], length, *found[axis + 1 :])


def _elementwise(node: Node) -> dims.Shape | None:
    shapes = [value.shape for value in node.inputs if value.shape is not None]
    is_old_style = "broadcast" in node.attrs  # before opset 7, operands weren't aligned at the end
    return None if is_old_style or len(shapes) < len(node.inputs) else dims.broadcast(*shapes)


def _expanded(node: Node) -> dims.Shape | None:
    source, target = node.inputs[0].shape, _sized_by(1)(node)
    return None if source is None or target is None else dims.broadcast(source, target)


def _tiled(node: Node) -> dims.Shape | None:
    source, repeats = node.inputs[0].shape, _sized_by(1)(node)
    if source is None or repeats is None or len(source) != len(repeats):
        return None
    return tuple(map(dims.product, zip(source, repeats, strict=True)))


def _resized(node: Node) -> dims.Shape | None:
    """Infers a Resize. Whole-number scales multiply the dimensions, so 1 keeps the batch."""
    source, found, scales = node.inputs[0].shape, node.output.shape, node.input(2)
    is_cropped = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    factors = None if scales is None or "axes" in node.attrs or is_cropped else scales.constant
    if source is None or found is None or factors is None or factors.shape != (len(source),):
        return _sized_by(3)(node)
    return tuple(
        dims.product([size, int(factor)]) if factor.is_integer() and factor > 0 else inferred
        for size, factor, inferred in zip(source, factors.tolist(), found, strict=True)
    )


def _convolved(node: Node) -> dims.Shape | None:
    """Infers a Conv. An axis keeps its length at stride 1 if the padding offsets the kernel."""
    source, kernel, found = node.inputs[0].shape, node.inputs[1].shape, node.output.shape
    if source is None or kernel is None or found is None or len(kernel) != len(source):
        return None
    count, shape = len(source) - 2, list(found)
    strides, dilations = (node.attrs.get(name, [1] * count) for name in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0] * 2 * count)
    is_same = node.attrs["auto_pad"].startswith("SAME")
    for axis, size in enumerate(kernel[2:]):
        if strides[axis] == 1 and isinstance(size, int):
            lost = dilations[axis] * (size - 1) - pads[axis] - pads[axis + count]
            shape[axis + 2] = source[axis + 2] if is_same or lost == 0 else found[axis + 2]
    return tuple(shape)


def _multiplied(node: Node) -> dims.Shape | None:
    a, b = (value.shape or () for value in node.inputs)
    return (*dims.broadcast(a[:-2], b[:-2]), a[-2], b[-1]) if min(len(a), len(b)) >= 2 else None


def _counted(node: Node) -> dims.Shape | None:
    start, limit, step = node.inputs
    if start.scalar != 0 or step.scalar != 1 or limit.data is None or limit.data.size != 1:
        return None
    return (size,) if isinstance(size := limit.data.item(), str) else None


_SHAPE_RULES: dict[str, Callable[[Node], dims.Shape | None]] = {
    **dict.fromkeys(_BROADCASTING.split(), _elementwise),
    "Concat": _concatenated,
    "Conv": _convolved,
    "Expand": _expanded,
    "Tile": _tiled,
    "MatMul": _multiplied,
    "Range": _counted,
    "Reshape": _reshaped,
    "Slice": _sliced,
    "Resize": _resized,
    "ConstantOfShape": _sized_by(0),
}
