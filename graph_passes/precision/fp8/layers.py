"""Finds the products that FP8 can speed up: those of an activation with a large stored matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE
from trt_fuse.graph_passes.ir.stored import stored_values
from trt_fuse.graph_passes.lora.layers import linear_layers
from trt_fuse.graph_passes.match.walks import is_float_cast, permutation, trace
from trt_fuse.graph_passes.pointwise.folded import constant_tensors
from trt_fuse.graph_passes.precision.decisions import exact_values
from trt_fuse.graph_passes.precision.formats import BF16, NARROW_TYPES
from trt_fuse.graph_passes.precision.origins import Origins
from trt_fuse.graph_passes.precision.weights import ConstantStats

ALIGNMENT = 16  # FP8 tensor cores read rows in pieces of 16 bytes
SMALLEST_SIDE = 32

_LEARNED = ConstantStats(-1, 1, is_whole=False)


@dataclass(frozen=True)
class Layer:
    """A MatMul or Gemm, and the stored matrix that reaches it through casts and transposes."""

    node: Node
    weight: Value
    is_transposed: bool  # on its way to the node

    @property
    def activation(self) -> Value:
        return self.node.inputs[0]

    @property
    def output_axis(self) -> int:
        """The axis of the output channels, in the matrix as the node reads it."""
        return 0 if self.node.attrs.get("transB") else 1

    def operand(self, graph: Graph) -> NDArray[Any]:
        """Reads the matrix, as the node reads it."""
        values = stored_values(graph, self.weight)
        assert values is not None
        return values.T if self.is_transposed else values


def float_layers(graph: Graph) -> Iterator[tuple[str, Layer]]:
    """Yields the main graph's products with a stored float matrix, and their modules' names."""
    constants = constant_tensors(graph)
    for name, uses in linear_layers(graph).items():
        for node, stored in ((use.node, use.weight) for use in uses if use.graph is graph):
            weight, route = trace(node.inputs[1], lambda n: is_float_cast(n) or n.op == "Transpose")
            if (
                weight is stored
                and node.inputs[0] not in constants
                and not node.attrs.get("transA")
            ):
                swaps = sum(n.op == "Transpose" and permutation(n) == (1, 0) for n in route)
                yield name, Layer(node, weight, swaps % 2 == 1)


def quantizable_layers(graph: Graph) -> list[Layer]:
    """Returns the large 16-bit products, except those whose result decides an index or a mask."""
    layers = [layer for _, layer in float_layers(graph)]
    origins = Origins(graph, {layer.weight.name: _LEARNED for layer in layers}, BF16)
    exact = exact_values(graph, origins)
    return [
        layer
        for layer in layers
        if layer.activation.dtype in NARROW_TYPES
        and all(map(_is_large, layer.weight.shape or ()))
        and layer.node.output not in exact
        and not layer.activation.made_by(*DEQUANTIZE)
    ]


def _is_large(size: object) -> bool:
    return isinstance(size, int) and size >= SMALLEST_SIDE and size % ALIGNMENT == 0
