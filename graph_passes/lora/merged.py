"""Merges a LoRA into the weights, as a second statement of what the branches must compute."""

from typing import Any

from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.commit import commit, value_info
from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.lora.layers import linear_layers
from trt_fuse.graph_passes.lora.packing import Lora
from trt_fuse.graph_passes.view import copy_of, open_view


def merge(base: Model, lora: Lora) -> tuple[Model, dict[str, str]]:
    """Returns the model with W + B @ A as each weight, and the layer of each product's result.

    The sums are nodes, so that the weights stay on disk. Their factors are `factor_inputs`.
    """
    model = copy_of(base)
    root = open_view(model)
    layers, results = linear_layers(root), {}
    for name, arrays in lora.items():
        dtype = layers[name][0].node.inputs[1].dtype
        a, b = (Value(n, dtype, array.shape) for n, array in factor_inputs({name: arrays}).items())
        model.proto.graph.input.extend([value_info(a), value_info(b)])
        for use in layers[name]:
            product, writer = use.node, Writer(use.graph, use.node)
            x, weight, *bias = product.inputs
            change = writer.op("MatMul", b, a)
            if not product.attrs.get("transB"):
                change = writer.op("Transpose", change, perm=[1, 0])
            merged = writer.copy(product, [x, writer.op("Add", weight, change), *bias])
            writer.replace(product.output, merged.output)
            if use.graph is root:
                results[product.output.name] = name
    commit(root)
    return model, results


def factor_inputs(lora: Lora) -> dict[str, Any]:
    """Returns the arrays that a merged model takes beside its own inputs."""
    return {
        f"{name}::lora_{letter}": array
        for name, arrays in lora.items()
        for letter, array in zip("AB", arrays, strict=True)
    }
