"""A Transpose that moves data."""

import re
from functools import partial

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common.single_ops import known_shape, match_each
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.site import Decline, Site
from trt_fuse.graph_passes.match.walks import permutation
from trt_fuse.plugins.ops.transpose.spec import SPEC

_TYPES = (*dtypes.PLUGIN_FLOATS, *dtypes.INDICES)
_TYPE_NAMES = "FP32, FP16, BF16, INT32 or INT64"


def _site(node: Node) -> Site:
    (x,) = node.inputs
    if x.dtype not in _TYPES:
        raise Decline(node, "dtype", f"{x.name!r} is {dtypes.name(x.dtype)}, not {_TYPE_NAMES}")
    shape, perm = known_shape(node, x, SPEC.ranks), permutation(node)
    moved = [axis for axis in perm if shape[axis] != 1]
    if moved == sorted(moved):
        reason = f"the permutation {list(perm)} moves no data, so it costs TensorRT nothing"
        raise Decline(node, "permutation", reason)

    def rewrite(writer: Writer, _: bool) -> Node:
        plugin = add_plugin(writer, SPEC.plugin, [x], perm=",".join(map(str, perm)))
        writer.replace(node.output, plugin.output)
        return plugin

    return Site(node, [node], [x], [node.output], rewrite)


def _perm_of(node: Node) -> list[int]:
    text = node.attrs["perm"]
    require(re.fullmatch("[0-7](,[0-7])*", text), f'a perm such as "0,2,1", not {text!r}')
    return [int(axis) for axis in text.split(",")]


def _output_types(node: Node) -> list[TensorType]:
    require(len(node.inputs) == 1, "one input")
    (x,), perm = node.inputs, _perm_of(node)
    require(x.dtype in _TYPES, f"X to be {_TYPE_NAMES}")
    require(x.rank in SPEC.ranks, "X to have a known rank, from 1 to 8")
    shape = x.shape or ()
    require(sorted(perm) == list(range(len(shape))), "a perm that names each axis of X once")
    return [(x.dtype, tuple(shape[axis] for axis in perm))]


def _define(writer: Writer, node: Node) -> list[Value]:
    return [writer.op("Transpose", node.inputs[0], perm=_perm_of(node))]


_match = partial(match_each, is_wanted=lambda node: node.op == "Transpose", site_of=_site)
FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
