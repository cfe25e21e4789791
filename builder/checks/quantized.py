"""Takes the rounding out of a quantized model, so that two forms of it can be compared closely.

A difference in the last bit moves a value that lies between two quantization levels by a whole
level, and later layers spread that. Without the rounding, a right rewrite agrees as any other does.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from trt_fuse.builder.rewrite.prepared import Prepared
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.commit import commit
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.quantize_ops import DEQUANTIZE, QUANTIZE
from trt_fuse.graph_passes.ir.stored import stored_values
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.walks import origin
from trt_fuse.graph_passes.view import copy_of, open_view


def without_quantization(prepared: Prepared) -> Prepared | None:
    """Returns the same rewrite with no Q/DQ pair in any of its models, or None if it has none."""
    if not any(_pairs(open_view(prepared.reference))):
        return None
    done: dict[int, Model] = {}  # the checks tell by identity which steps changed the model

    def plain(model: Model) -> Model:
        if id(model) not in done:
            done[id(model)] = bypass_quantization(model)
        return done[id(model)]

    converted, source = prepared.converted, prepared.converted.source
    return dataclasses.replace(
        prepared,
        reference=plain(prepared.reference),
        without_lora=prepared.without_lora and plain(prepared.without_lora),
        converted=dataclasses.replace(
            converted, model=plain(converted.model), source=source and plain(source)
        ),
        original=plain(prepared.original),
        fused=plain(prepared.fused),
        expanded=plain(prepared.expanded),
    )


def bypass_quantization(model: Model) -> Model:
    """Returns a copy in which each Q/DQ pair passes its input on."""
    model = copy_of(model)
    root = open_view(model)
    for graph, quantize, dequantize in _pairs(root):
        writer, source, result = Writer(graph, dequantize), quantize.inputs[0], dequantize.output
        writer.replace(result, writer.cast(source, result.dtype or source.dtype))
    commit(root)
    return model


def _pairs(root: Graph) -> Iterator[tuple[Graph, Node, Node]]:
    """Only those whose DQ undoes its Q: any other changes the values, and must be compared."""
    for graph in root.walk():
        for node in graph.nodes:
            quantize = node.inputs[0].made_by(*QUANTIZE) if node.op in DEQUANTIZE else None
            if not quantize:
                continue
            operands = (1,) if quantize.output.dtype == dtypes.FP8 else (1, 2)  # FP8's zero is 0
            if all(_agree(graph, quantize.input(i), node.input(i)) for i in operands):
                yield graph, quantize, node


def _agree(graph: Graph, a: Value | None, b: Value | None) -> bool:
    if a is b or a is None or b is None:
        return a is b
    first, second = stored_values(graph, origin(a)), stored_values(graph, origin(b))
    if first is None or second is None:
        return False
    return np.array_equal(first.astype(float).squeeze(), second.astype(float).squeeze())
