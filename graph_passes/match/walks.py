"""Short walks along a graph's edges, through casts and reshapes."""

from collections.abc import Callable, Iterable, Sequence

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Node, Value

CASTS = ("Cast", "CastLike", "Identity")
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# The longest walk. No export needs more, and the bound keeps matching linear in the graph's size.
MAX_STEPS = 16


def is_exact_cast(node: Node) -> bool:
    """Whether the node is a cast that changes no value."""
    if node.op not in CASTS:
        return False
    return node.op == "Identity" or dtypes.holds(node.output.dtype, node.inputs[0].dtype)


def is_view(node: Node) -> bool:
    """Whether the node is a reshape or a float cast, and so keeps the elements in order."""
    return node.op in RESHAPES or is_float_cast(node)


def is_float_cast(node: Node) -> bool:
    """Whether the node casts between float types. Skipping it only removes a rounding error."""
    return node.op in CASTS and all(v.dtype in dtypes.FLOATS for v in (node.inputs[0], node.output))


def is_transparent_cast(node: Node) -> bool:
    """Whether the node is a cast that changes no value, or only rounds a float."""
    return is_exact_cast(node) or is_float_cast(node)


def is_unit_scale(node: Node) -> bool:
    """Whether the node multiplies or divides by 1, as diffusers does after every attention."""
    is_scale = node.op in ("Mul", "Div") and node.inputs[1].scalar == 1
    return is_scale and node.output.rank == node.inputs[0].rank


def trace(value: Value, through: Callable[[Node], bool]) -> tuple[Value, list[Node]]:
    """Walks back along first inputs `through` nodes. Returns the source, and the nodes in order."""
    nodes: list[Node] = []
    while len(nodes) < MAX_STEPS and (node := value.producer) and not node.fault and through(node):
        nodes.append(node)
        value = node.inputs[0]
    return value, nodes[::-1]


def origin(value: Value) -> Value:
    """Returns the tensor that `value` is an exact cast of, or else `value`."""
    return trace(value, is_exact_cast)[0]


def permutation(transpose: Node) -> tuple[int, ...]:
    return tuple(transpose.attrs.get("perm", range(transpose.inputs[0].rank or 0)[::-1]))


def only_reader(value: Value) -> Node | None:
    readers = value.readers
    return readers[0] if len(readers) == 1 and not value.escapes else None


def steps_after(value: Value, through: Callable[[Node], bool]) -> list[Node]:
    """Walks forward `through` nodes, while each is the only reader of its first input."""
    nodes: list[Node] = []
    while len(nodes) < MAX_STEPS and (reader := only_reader(value)) and not reader.fault:
        if reader.inputs[0] is not value or not through(reader):
            break
        nodes.append(reader)
        value = reader.output
    return nodes


def casts_after(value: Value) -> list[Node]:
    return steps_after(value, is_float_cast)


def casts_from(source: Value, nodes: Iterable[Node]) -> tuple[Node, ...]:
    """Returns the exact casts through which `nodes` read `source`."""
    routes = [trace(value, is_exact_cast) for node in nodes for value in node.inputs]
    return tuple(dict.fromkeys(cast for start, way in routes if start is source for cast in way))


def is_sealed(nodes: Sequence[Node], result: Value) -> bool:
    """Whether `result` is all that the rest of the graph reads of `nodes`."""
    inside = set(nodes)
    others = (value for node in nodes for value in node.outputs if value is not result)
    return all(not value.escapes and inside.issuperset(value.readers) for value in others)


def is_vector_along(vector: Value, axis: int, like: Value) -> bool:
    """Whether `vector` broadcasts against `like` as one number for each index of `axis`."""
    if vector.shape is None or like.shape is None or len(vector.shape) > len(like.shape):
        return False
    padded = (1,) * (len(like.shape) - len(vector.shape)) + vector.shape
    return padded == tuple(size if i == axis else 1 for i, size in enumerate(like.shape))


def channel_operand(value: Value, kind: str, axis: int) -> tuple[Value, list[Node]] | None:
    """Finds a Mul or Add of `value` with a vector along `axis`, as its only reader.

    Returns the vector, and the nodes up to and including the Mul or Add.
    """
    casts = casts_after(value)
    read = casts[-1].output if casts else value
    node = only_reader(read)
    if node is None or node.op != kind or node.fault:
        return None
    operand = node.inputs[node.inputs[0] is read]
    return (origin(operand), [*casts, node]) if is_vector_along(operand, axis, value) else None


def has_fewer_rows(value: Value, like: Value) -> bool:
    """Whether `value` is known to be broadcast against `like`, along an axis before the last."""
    if value.shape is None or like.shape is None:
        return False
    padded = (1,) * len(like.shape) + value.shape
    sizes = zip(padded[-2::-1], like.shape[-2::-1], strict=False)
    return any(ours == 1 != theirs for ours, theirs in sizes)
