"""Inputs for the plugin Attention8Bit, in each of its forms."""

import itertools
from pathlib import Path

import numpy as np
from onnx import helper

from support.kernels import normal
from support.op_cases import INT32
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.plugins.ops.attention_8bit.spec import SPEC

OP = "Attention8Bit"


def call(dtype, batch=2, queries=(70,), keys=None, heads=(4, 2), size=32, **options):
    """Returns the attributes and standard normal inputs. `queries` and `keys` are by stream.

    `options` are attributes, or `mask` (an array), `parameters` (a type), `table` (a shape).
    """
    mask, parameters = options.pop("mask", None), options.pop("parameters", dtype)
    table = options.pop("table", (1, sum(queries), options.get("rotary_size") or size))
    attributes = {"rotation": "none", "streams": len(queries), "with_mask": int(mask is not None)}
    attributes |= {"head_size": size, "query_heads": heads[0], "key_heads": heads[1]} | options
    seeds, keys = itertools.count(), keys or queries

    def tensor(side, tokens):
        count = heads[side != "query"]
        layout = attributes.get("value_layout" if side == "value" else "input_layout", "bshd")
        shapes = {"bshd": (tokens, count, size), "bhsd": (count, tokens, size)}
        packed = (tokens, 2 * attributes.get(f"{side}_offset", 0) + count * size)
        return normal((batch, *shapes.get(layout, packed)), dtype, next(seeds))

    pairs = zip(queries, keys, strict=True)
    inputs = [x for q, k in pairs for x in (tensor("query", q), tensor("key", k))]
    if (norm := attributes.get("norm", "none")) != "none":
        widths = [size * (count if norm == "all" else 1) for count in heads * len(queries)]
        inputs += [(1 + normal(n, "f", next(seeds)) / 8).astype(parameters) for n in widths]
    if attributes["rotation"] != "none":
        angles = normal(table, "f", next(seeds), scale=3)
        inputs += [np.cos(angles).astype(parameters), np.sin(angles).astype(parameters)]
    inputs += [tensor("value", tokens) for tokens in keys]
    return attributes, inputs + ([] if mask is None else [np.asarray(mask, INT32)])


def some_keys(*shape):
    return np.random.default_rng(0).random(shape) < 0.6


PACKED = {"input_layout": "packed", "value_layout": "packed"}
# Together, these have each way to read an input.
FORMS = {
    "cross": {"queries": (130,), "keys": (300,), "scale": 0.125},
    "bhsd": {"input_layout": "bhsd", "value_layout": "bhsd", "queries": (150,), "size": 64},
    "packed": {**PACKED, "query_offset": 8, "key_offset": 16, "value_offset": 24},
    "odd_offsets": {**PACKED, "query_offset": 1, "key_offset": 3, "value_offset": 5, "size": 20},
    "flux": {"queries": (20, 140), "norm": "head", "rotation": "interleaved", "size": 128},
    "wan": {
        **{"norm": "all", "rotation": "interleaved", "input_layout": "packed", "heads": (3, 3)},
        **{"table": (1, 70, 16), "parameters": np.float32},
    },
    "partly_rotated": {"rotation": "halves", "rotary_size": 12, "table": (2, 70, 12), "size": 40},
    "joint_masked": {
        **{"queries": (9, 60), "keys": (140, 30), "mask": some_keys(2, 170)},
        **{"norm": "head", "value_layout": "bhsd", "heads": (3, 1)},
    },
    "one_mask": {"queries": (200,), "mask": some_keys(1, 200), "size": 96},
}


def model_with(attributes, inputs, opset=17):
    """Returns a model of one plugin node, which is named "site", and its feed."""
    feed = {f"x{index}": x for index, x in enumerate(inputs)}
    given = SPEC.defaults | attributes | {"plugin_namespace": "trt_fuse", "plugin_version": "1"}
    node = helper.make_node(OP, list(feed), ["y"], "site", domain="trt_fuse", **given)
    *sources, result = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)
        for name, x, shape in [
            *((n, x, x.shape) for n, x in feed.items()),
            ("y", inputs[0], [None] * 3),
        ]
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("trt_fuse", 1)]
    graph = helper.make_graph([node], "attention", sources, [result])
    return Model(helper.make_model(graph, opset_imports=opsets, ir_version=10), Path()), feed
