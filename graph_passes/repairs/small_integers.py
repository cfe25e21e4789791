"""Computes UINT8, and the integer types that TensorRT lacks, in a wider type.

TensorRT takes UINT8 only as an input or output of the engine, takes an INT8 constant only as a
quantized weight, and has no INT16, UINT16 or UINT32. Each connected group of nodes on such tensors
is rewritten at once. Its results are wrapped around to the narrow type's range wherever they could
overflow, and are cast back only where they leave the graph.
"""

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.stored import stored_values
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rule

_WIDE: dict[int, int] = {
    TensorProto.UINT8: dtypes.INT32,
    TensorProto.INT8: dtypes.INT32,
    TensorProto.INT16: dtypes.INT32,
    TensorProto.UINT16: dtypes.INT64,  # INT32 can't hold their products
    TensorProto.UINT32: dtypes.INT64,
}
_MOD_OPSET = 10

_CASTS = ("Cast", "CastLike")
_BITWISE = ("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
_CONTROL_FLOW = ("If", "Loop", "Scan")
_IN_FLOAT = ("MaxPool", "Resize", "Upsample")  # TensorRT has these for floats only
_OVERFLOWING = "Abs Add CumSum Div Einsum MatMul Mul Neg ReduceProd ReduceSum Sub"
_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")
_IN_RANGE = (
    "ArgMax ArgMin Clip Compress Concat DepthToSpace Equal Expand Flatten Gather GatherElements "
    "GatherND Greater GreaterOrEqual Identity Less LessOrEqual Max Min Mod NonZero OneHot Pad Pow"
    " Range ReduceMax ReduceMin Relu Reshape ReverseSequence Shape Sign Size Slice SpaceToDepth "
    "Split Squeeze Tile TopK Transpose Trilu Unsqueeze Where"
)
_OPS = {"ConstantOfShape"}.union(
    _CASTS, _BITWISE, _CONTROL_FLOW, _IN_FLOAT, _OVERFLOWING.split(), _SCATTERS, _IN_RANGE.split()
)

Member = tuple[Graph, Node]


@rule("small_integers", _OPS)
def small_integers(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | Decline | None:
    if not _needs_repair(graph, node):
        return None
    group = _group(graph, node)
    # Q/DQ and other operators give the narrow type a meaning of their own.
    if any(member.op not in _OPS or member.fault for _, member in group):
        return None
    if any(m.op in _IN_FLOAT and m.attrs.get("mode", "nearest") != "nearest" for _, m in group):
        reason = "runtimes round an interpolation of integers differently; resize in float"
        return Decline(reason) if node.op in _IN_FLOAT else None
    narrow = next(value.dtype for value in (*node.inputs, *node.outputs) if value.dtype in _WIDE)
    name, wide_name = dtypes.name(narrow), dtypes.name(_WIDE[narrow])
    # A body changes its signature first, and its nodes join the group in the next round.
    if flow := [member for member in group if member[1].op in _CONTROL_FLOW]:
        owner, carrier = flow[0]
        text = f"Node {carrier.label!r} ({carrier.op}) carries {name}. Changed that to {wide_name}."
        claimed = [carrier, *carrier.nested_nodes()]
        return Fix(text, lambda: _widen_signature(owner, carrier), claimed, _MOD_OPSET)

    subject = f"and {len(group) - 1} more use" if group[1:] else "uses"
    description = (
        f"Node {node.label!r} ({node.op}) {subject} {name} inside the "
        f"graph, which TensorRT doesn't allow. Computed the same values in {wide_name}."
    )
    return Fix(description, lambda: _widen(group), [member for _, member in group], _MOD_OPSET)


def _needs_repair(graph: Graph, node: Node) -> bool:
    """Whether the node has a narrow tensor that TensorRT refuses, and that a rewrite can remove."""
    # The pointwise fusion casts the operands of bitwise ops itself.
    may_border = node.op in (*_CASTS, *_BITWISE, "Identity", "Shape", "Size")
    for value in (*node.inputs, *node.outputs):
        if value.dtype not in _WIDE:
            continue
        owner, source = graph.origin(value)
        constant = source.made_by("Constant")
        if constant and "value" not in constant.attrs:
            continue  # a sparse one, which no rewrite here can read
        if constant or graph.initializer(value):
            is_taken = value.dtype == TensorProto.UINT8 and node.op in ("Cast", *_BITWISE)
        else:
            is_binding = owner.parent is None and (not source.producer or source in owner.results)
            is_taken = value.dtype == TensorProto.INT8 or (is_binding and may_border)
        if not is_taken:
            return True
    return False


def _group(graph: Graph, start: Node) -> list[Member]:
    """Returns the nodes that computed narrow tensors connect to `start`, each after its inputs."""
    found, pending = {start: graph}, [start]
    while pending:
        node = pending.pop()
        for value in (*node.inputs, *node.outputs):
            if value.dtype not in _WIDE:
                continue
            owner, source = found[node].origin(value)
            if source.producer is None or source.producer.op == "Constant":
                continue
            for part, neighbour in ((owner, source.producer), *_readers(owner, source)):
                if neighbour not in found:
                    found[neighbour] = part
                    pending.append(neighbour)
    # A body's result is also an output of the node that the body belongs to.
    for node, part in list(found.items()):
        ends = {*(part.values[value.name] for value in part.proto.input), *part.results}
        touched = {value for value in (*node.inputs, *node.outputs) if value.dtype in _WIDE}
        if part.parent is not None and not ends.isdisjoint(touched):
            found[next(n for n in part.parent.nodes if part in n.bodies)] = part.parent
    members = [(part, node) for node, part in found.items()]
    return sorted(members, key=lambda member: (_depth(member[0]), member[1].position))


def _readers(graph: Graph, value: Value) -> list[Member]:
    """The nodes that read `value`, in `graph` and in its bodies."""
    found = [(graph, node) for node in value.outputs]
    for body in graph.bodies if value.escapes else ():
        twin = body.values.get(value.name)
        if twin is not None and twin in body.captured:
            found += _readers(body, twin)
    return found


def _depth(graph: Graph) -> int:
    return 0 if graph.parent is None else 1 + _depth(graph.parent)


def _widen(group: list[Member]) -> None:
    """Rewrites the nodes of one group, in order."""
    widened: dict[Value, Value] = {}
    for graph, node in group:
        writer = Writer(graph, node)
        inputs = [_operand(writer, graph, value, widened) for value in node.inputs]
        for old, new in zip(node.outputs, _compute(writer, node, inputs), strict=True):
            # A node that nothing reads is kept, so its result must not be narrowed again.
            if old.dtype in _WIDE and (old.outputs or old.escapes):
                widened[old] = new
                writer.replace(old, _convert(writer, new, old.dtype))  # dropped unless it is read
            elif old.name:
                writer.replace(old, new)


def _operand(writer: Writer, graph: Graph, value: Value, widened: dict[Value, Value]) -> Value:
    if value.dtype not in _WIDE:
        return value
    owner, source = graph.origin(value)
    if source in widened:
        return widened[source]
    # The parser reads UINT8 weights, which a Cast keeps small, but not the other types.
    is_read = value.dtype == TensorProto.UINT8 and value.constant is None
    stored = None if is_read else stored_values(graph, value)
    wide = _WIDE[value.dtype]
    made = _convert(writer, value, wide) if stored is None else writer.constant(stored, wide)
    if owner is graph:
        widened[source] = made
    return made


def _convert(writer: Writer, value: Value, dtype: int) -> Value:
    """Casts a value that is in range. TensorRT 10 converts 8 bits only to and from floats."""
    if {value.dtype, dtype} & {TensorProto.UINT8, TensorProto.INT8}:
        value = writer.cast(value, dtypes.FP32)
    return writer.op("Cast", value, to=dtype)


def _compute(writer: Writer, node: Node, inputs: list[Value]) -> list[Value]:
    """Does what `node` does, on wide operands."""
    dtype = node.output.dtype
    if node.op in _CASTS:
        x = inputs[0]
        if dtype not in _WIDE:
            return [writer.op("Cast", x, to=dtype)]
        if x.dtype == dtypes.INT64:  # a cast to INT32 first might saturate
            return [writer.cast(_wrap(writer, x, dtype), _WIDE[dtype])]
        wide = writer.cast(x, _WIDE[dtype])
        return [wide if x.dtype == dtypes.BOOL else _wrap(writer, wide, dtype)]
    if node.op == "ConstantOfShape":
        fill = onnx.numpy_helper.to_array(node.attrs["value"]).reshape(())
        return [writer.op("Expand", writer.constant(fill, _WIDE[dtype]), inputs[0])]
    if node.op == "BitwiseNot":
        limits = np.iinfo(dtypes.to_numpy(dtype))
        return [writer.op("Sub", writer.constant(limits.min + limits.max, _WIDE[dtype]), inputs[0])]
    if node.op == "BitShift":
        return [_shift(writer, inputs[0], inputs[1], dtype, node.attrs["direction"] == "LEFT")]
    if node.op in _IN_FLOAT:
        exact = dtypes.FP64 if dtype == TensorProto.UINT32 else dtypes.FP32
        y, *rest = writer.copy(node, [writer.cast(inputs[0], exact), *inputs[1:]]).outputs
        return [writer.cast(y, _WIDE[dtype]), *rest]
    results = list(writer.copy(node, inputs).outputs)
    reduces = node.op in _SCATTERS and node.attrs.get("reduction", "none") != "none"
    if dtype in _WIDE and (reduces or node.op in _OVERFLOWING.split()):
        return [_wrap(writer, results[0], dtype)]
    return results


def _wrap(writer: Writer, value: Value, dtype: int) -> Value:
    """Reduces `value` to the range of `dtype`, as an overflow does."""
    limits = np.iinfo(dtypes.to_numpy(dtype))
    modulus = writer.constant(2**limits.bits, value.dtype)
    if limits.min == 0:
        return writer.op("Mod", value, modulus)
    lowest = writer.constant(limits.min, value.dtype)
    return writer.op("Add", writer.op("Mod", writer.op("Sub", value, lowest), modulus), lowest)


def _shift(writer: Writer, x: Value, amount: Value, dtype: int, is_left: bool) -> Value:
    """Multiplies or divides by a power of two. A negative amount shifts every bit out."""
    bits = np.iinfo(dtypes.to_numpy(dtype)).bits
    powers = writer.constant([2**exponent for exponent in range(bits + 1)], x.dtype)
    width = writer.constant(bits, x.dtype)
    is_negative = writer.op("Less", amount, writer.constant(0, x.dtype))
    exponent = writer.op("Where", is_negative, width, writer.op("Min", amount, width))
    factor = writer.op("Gather", powers, exponent)
    if is_left:
        return _wrap(writer, writer.op("Mul", x, factor), dtype)
    # Div rounds toward zero, and a shift rounds down.
    return writer.op("Div", writer.op("Sub", x, writer.op("Mod", x, factor)), factor)


def _widen_signature(graph: Graph, node: Node) -> None:
    """Has an If, Loop or Scan carry wide tensors, with casts on both sides of its boundary."""
    writer, bodies = Writer(graph, node), {}
    names = [attribute.name for attribute in node.proto.attribute if attribute.HasField("g")]
    for name, body in zip(names, node.bodies, strict=True):
        bodies[name] = copy = onnx.GraphProto()
        copy.CopyFrom(body.proto)
        nodes = list(body.proto.node)
        for declared in (*copy.input, *copy.output):
            value = body.values[declared.name]
            if value.dtype not in _WIDE:
                continue
            wide = _WIDE[value.dtype]
            declared.name = graph.context.names.fresh(f"{value.name}_wide")
            declared.type.tensor_type.elem_type = wide
            if any(declared is given for given in copy.input):
                nodes.insert(0, make_node("Cast", [declared.name], [value.name], to=value.dtype))
            else:
                nodes.append(make_node("Cast", [value.name], [declared.name], to=wide))
        del copy.node[:]
        copy.node.extend(nodes)
    inputs = [writer.cast(value, _WIDE.get(value.dtype, value.dtype)) for value in node.inputs]
    outputs = writer.copy(node, inputs, **bodies).outputs
    pairs = zip(node.outputs, outputs, strict=True)
    narrowed = [
        _convert(writer, new, old.dtype) if old.dtype in _WIDE else new for old, new in pairs
    ]
    writer.replace_outputs(node, narrowed)
