r"""Adds the branches, and notes their layout in the model's metadata.

    X                   X
    |                 /   \
 MatMul W   =>   MatMul W  MatMul A'      A' and B are rows of a packed input
    |                |     MatMul B'
                      \   /
                       Add
"""

import dataclasses
import fnmatch
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions.base import Fusion, functions_of
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.commit import commit, value_info
from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.ir.inline import inline
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE, QUANTIZE
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.lora.layers import Use, linear_layers
from trt_fuse.graph_passes.lora.layout import Layer, lay_out, spell_names
from trt_fuse.graph_passes.match.product import LORA_SUM, PRODUCTS
from trt_fuse.graph_passes.match.walks import is_float_cast, trace
from trt_fuse.graph_passes.view import copy_of, is_plugin, open_view

LAYOUT_KEY = "trt_fuse.lora"

_RANK_AXIS = "lora_rank"
_FIRST_OPSET_WITH_SLICE_INPUTS = 10


@dataclass(frozen=True)
class Branched:
    model: Model
    base: Model  # without the branches, and with the same names for all else


def add_branches(
    model: Model, max_rank: int, patterns: Sequence[str] | None = None, extra: Sequence[Fusion] = ()
) -> Branched:
    """Gives a branch to the layers that match `patterns`, or to all. `model` is left as it is.

    Calls of the user ops in `extra` stay whole, so the layers in them get none.
    """
    has_branches = any(entry.key == LAYOUT_KEY for entry in model.proto.metadata_props)
    if has_branches or any(map(is_plugin, model_nodes(model.proto))):
        state = "has LoRA branches" if has_branches else "is fused"
        raise InputError(f"The model {state} already. Pass the original, or leave --lora-rank out.")
    base = copy_of(model)
    inline(base.proto, holding=lambda node: node.op_type in PRODUCTS, keep=functions_of(extra))
    result = copy_of(base)
    root = open_view(result, extra)
    layers = linear_layers(root)
    layout = lay_out(
        (
            (name, *uses[0].features, dtypes.to_numpy(uses[0].node.inputs[1].dtype).name)
            for name in _chosen(layers, patterns)
            for uses in [layers[name]]
        ),
        max_rank,
    )
    packs = {}
    for packed in layout.inputs:
        if root.context.names.fresh(packed.name) != packed.name:
            raise InputError(f"The model has a tensor named {packed.name!r} already. Rename it.")
        dtype = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(packed.dtype))
        packs[packed.name] = Value(packed.name, dtype, (packed.rows, dims.named(_RANK_AXIS)))
    for layer in layout.layers:
        for use in layers[layer.name]:
            _add_branch(use, layer, packs[layer.input])
    commit(root)
    result.proto.graph.input.extend(map(value_info, packs.values()))
    result.proto.metadata_props.add(key=LAYOUT_KEY, value=json.dumps(dataclasses.asdict(layout)))
    return Branched(result, base)


def _chosen(names: Collection[str], patterns: Sequence[str] | None) -> list[str]:
    if not names:
        raise InputError(
            "The model has no linear layer, a MatMul or Gemm with a stored matrix, that could "
            "take a LoRA. Leave --lora-rank out."
        )
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        if not (found := set(filter(_compiled(pattern).fullmatch, names))):
            raise InputError(
                f"--lora-layers has {pattern!r}, which matches no linear layer. "
                f"The model's are {spell_names(list(names), shown=12)}."
            )
        chosen |= found
    return [name for name in names if name in chosen]


def _compiled(pattern: str) -> re.Pattern[str]:
    """A pattern is a glob, or "re:" and a regular expression, for a name or its last parts."""
    expression = pattern[3:] if pattern.startswith("re:") else fnmatch.translate(pattern)
    try:
        return re.compile(rf"(?:.*\.)?(?:{expression})")
    except re.error as error:
        raise InputError(f"--lora-layers has {pattern!r}, which is invalid: {error}.") from error


def _add_branch(use: Use, layer: Layer, pack: Value) -> None:
    product, writer = use.node, Writer(use.graph, use.node)
    x = writer.cast(_unquantized(product.inputs[0]), pack.dtype)
    a = _rows(writer, pack, layer.a_rows)
    alpha, transposed = product.attrs.get("alpha", 1.0), product.attrs.get("transA", 0)
    if alpha != 1 or transposed:  # a Gemm keeps alpha in FP32. Before opset 11 it needs an addend
        zero = writer.constant(0, pack.dtype)
        thin = writer.op("Gemm", x, a, zero, alpha=alpha, transA=transposed)
    else:
        thin = writer.op("MatMul", x, a)
    b = writer.op("Transpose", _rows(writer, pack, layer.b_rows), perm=[1, 0])
    base = writer.copy(product, product.inputs)
    base.proto.name = product.label  # the loaded node goes, and reports still name this one
    base.proto.metadata_props.extend(product.proto.metadata_props)
    total = writer.node("Add", [base.output, writer.op("MatMul", thin, b)])
    total.proto.doc_string = LORA_SUM
    writer.replace(product.output, total.output)


def _unquantized(x: Value) -> Value:
    """Skips a Q/DQ pair, which TensorRT fuses only into products whose weight has one too."""
    dequantize = trace(x, is_float_cast)[0].made_by(*DEQUANTIZE)
    quantize = dequantize and dequantize.inputs[0].made_by(*QUANTIZE)
    return quantize.inputs[0] if quantize else x


def _rows(writer: Writer, pack: Value, rows: slice) -> Value:
    bounds = {"starts": [rows.start], "ends": [rows.stop], "axes": [0]}
    if writer.opset < _FIRST_OPSET_WITH_SLICE_INPUTS:
        return writer.node("Slice", [pack], 1, "", **bounds).output
    return writer.op("Slice", pack, *map(writer.ints, bounds.values()))
