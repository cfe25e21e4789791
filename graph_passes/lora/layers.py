"""Finds a model's linear layers, and the names that PyTorch had for them."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Names, Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE, QUANTIZE
from trt_fuse.graph_passes.ir.stored import stored_values
from trt_fuse.graph_passes.match.product import PRODUCTS
from trt_fuse.graph_passes.match.walks import CASTS, casts_after, only_reader, trace

_BEFORE_A_WEIGHT = (*CASTS, "Transpose", *QUANTIZE, *DEQUANTIZE)
_DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"
_CALL_NUMBER = r"_\d+"  # TorchScript adds it to the scope of a module's later calls


@dataclass(frozen=True)
class Use:
    """One product of a layer. `weight` is the stored tensor that its second operand comes from."""

    graph: Graph
    node: Node
    weight: Value

    @property
    def features(self) -> tuple[int, int]:
        """The numbers of input and output features."""
        rows, columns = map(int, self.node.inputs[1].shape or ())
        return (columns, rows) if self.node.attrs.get("transB") else (rows, columns)


def linear_layers(root: Graph) -> dict[str, list[Use]]:
    """Returns each layer's products by its name. A module that is called twice has two."""
    layers: dict[str, list[Use]] = {}
    alike: dict[str, list[tuple[str, list[Use]]]] = defaultdict(list)
    names = Names(())
    for use in _products(root):
        name = _name_of(use)
        candidates = alike[re.sub(_CALL_NUMBER, "", name)]
        for first_name, uses in candidates:
            if _is_later_call(name, first_name) and _have_one_weight(use, uses[0]):
                uses.append(use)
                break
        else:
            candidates.append((name, [use]))
            layers[names.fresh(name)] = candidates[-1][1]
    return layers


def _products(root: Graph) -> Iterator[Use]:
    """Yields the float products whose second operand is a stored matrix."""
    stored = {graph: {tensor.name for tensor in graph.proto.initializer} for graph in root.walk()}
    for graph in stored:
        for node in graph.nodes:
            if node.op not in PRODUCTS or node.fault:
                continue
            matrix = node.inputs[1]
            is_fixed = matrix.rank == 2 and all(isinstance(n, int) for n in matrix.shape or ())
            if is_fixed and matrix.dtype in dtypes.PLUGIN_FLOATS:
                owner, weight = _source_of(graph, matrix)
                if weight.made_by("Constant") or weight.name in stored[owner]:
                    yield Use(graph, node, weight)


def _source_of(graph: Graph, value: Value) -> tuple[Graph, Value]:
    value = trace(value, lambda node: node.op in _BEFORE_A_WEIGHT)[0]
    return _source_of(*graph.origin(value)) if value in graph.captured else (graph, value)


def _name_of(use: Use) -> str:
    """A parameter's name is the surest, but exporters rename a weight when they transpose it."""
    node = use.node
    return (
        _owner_of(node.inputs[1], "weight")
        or _owner_of(_bias_of(node), "bias")
        or _dynamo_scope(node)
        or _torchscript_scope(node)
        or use.weight.name.removesuffix(".weight")
    )


def _owner_of(value: Value | None, parameter: str) -> str | None:
    """Returns the module that a parameter is named after. A shared one may be another's."""
    while value is not None and len(value.readers) == 1 and not value.escapes:
        module, _, last = value.name.rpartition(".")
        if last == parameter:
            return module
        step = value.made_by(*_BEFORE_A_WEIGHT)
        value = step.inputs[0] if step else None
    return None


def _bias_of(product: Node) -> Value | None:
    if product.op == "Gemm":
        return product.input(2)
    result = [product, *casts_after(product.output)][-1].output
    add = only_reader(result)
    return add.inputs[add.inputs[0] is result] if add and add.op == "Add" else None


def _dynamo_scope(node: Node) -> str | None:
    """The metadata lists each enclosing module's full name, and then the operation's."""
    for entry in node.proto.metadata_props:
        if entry.key == _DYNAMO_SCOPES:
            with suppress(ValueError, SyntaxError, TypeError, LookupError):
                return str(ast.literal_eval(entry.value)[-2])
    return None


def _torchscript_scope(node: Node) -> str | None:
    """Reads "/blocks.0/mlp/mlp.2/Gemm" as "blocks.0.mlp.2": a Sequential's child repeats it."""
    scopes = node.name.split("/")[1:-1] if node.name.startswith("/") else []
    inner = [*scopes[1:], ""]
    return ".".join(
        scope
        for scope, child in zip(scopes, inner, strict=False)
        if not child.startswith(f"{scope}.")
    )


def _is_later_call(name: str, first: str) -> bool:
    """The two names are known to differ in numbers alone."""
    pairs = zip(name.split("."), first.split("."), strict=True)
    return all(earlier in (part, part.rpartition("_")[0]) for part, earlier in pairs)


def _have_one_weight(a: Use, b: Use) -> bool:
    """An exporter may store a transposed copy of the weight for each call."""
    if (a.features, a.node.inputs[1].dtype) != (b.features, b.node.inputs[1].dtype):
        return False
    if a.weight is b.weight:
        return True
    first, second = (stored_values(*_source_of(use.graph, use.node.inputs[1])) for use in (a, b))
    return first is not None and second is not None and np.array_equal(first, second)
