"""Reads a MatMul or a Gemm as one kind of matrix product."""

from dataclasses import dataclass

from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.match.walks import MAX_STEPS, permutation, trace

PRODUCTS = ("MatMul", "Gemm")
LORA_SUM = "Adds a LoRA branch."  # the doc string of such an Add

Route = list[tuple[Node, Value]]  # each node after a product, and the result as it reads it


@dataclass(frozen=True)
class Product:
    """a @ b + addend, where b's last two axes are swapped first if `transpose_b`."""

    a: Value
    b: Value
    transpose_b: bool
    addend: Value | None
    transpose: Node | None  # the node, if any, whose work `transpose_b` accounts for


def product_of(node: Node) -> Product:
    a, b, addend = node.inputs[0], node.inputs[1], node.input(2)
    plain = {"transA": 0, "alpha": 1} | ({"beta": 1} if addend else {})
    for name, wanted in plain.items():
        if (given := node.attrs.get(name, wanted)) != wanted:
            raise Decline(node, "operand", f"the Gemm's {name} is {given:g}, not {wanted}")
    is_transposed = bool(node.attrs.get("transB"))
    transpose = trace(b, lambda step: step.op == "Identity")[0].made_by("Transpose")
    if transpose and b.rank and permutation(transpose) == last_two_swapped(b.rank):
        return Product(a, transpose.inputs[0], not is_transposed, addend, transpose)
    return Product(a, b, is_transposed, addend, None)


def route_from_product(value: Value, through: tuple[str, ...]) -> tuple[Node, Route] | None:
    """Walks back `through` those ops to a product, if there is one. Takes the larger operand."""
    route: Route = []
    while len(route) < MAX_STEPS and (node := value.made_by(*through)):
        operands = node.inputs if node.op in ("Add", "Mul") else node.inputs[:1]
        value = max(operands, key=_likeness_to_a_result)
        route.insert(0, (node, value))
    node = value.made_by(*PRODUCTS)
    return (node, route) if node else None


def require_no_lora(anchor: Node, product: Node, route: Route) -> None:
    """Declines a site that would take in a product whose result a LoRA branch is added to."""
    if any(node.proto.doc_string == LORA_SUM for node, _ in route):
        reason = f"the product {product.label!r} has a LoRA branch, which the plugin can't add"
        raise Decline(anchor, "operand", reason)


def _likeness_to_a_result(operand: Value) -> tuple[int, int, bool]:
    shape = operand.shape or ()
    return sum(size != 1 for size in shape), len(shape), operand.producer is not None


def last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)
