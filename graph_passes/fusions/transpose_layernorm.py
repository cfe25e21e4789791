"""A Transpose to channels-last, and the layer normalisation over those channels.

    X (N,C,H,W)                         X
        |                               |
Transpose(0,2,3,1)              TransposeLayerNorm
        |                         |Y          |T
 Reshape (N,HW,C)       =>     Reshape     Reshape
   |          |                   |           |
LayerNorm  residual                        residual
"""

from collections.abc import Iterator
from dataclasses import dataclass

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import casts, norms
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match import layer_norm
from trt_fuse.graph_passes.match.layer_norm import LayerNorm
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.match.walks import CASTS, RESHAPES, is_exact_cast, is_view, trace
from trt_fuse.plugins.ops.transpose_layernorm.spec import SPEC


@dataclass(frozen=True)
class _Match:
    norm: LayerNorm
    x: Value
    channels: int
    transposes: list[Node]  # none if the normalisation is channels-first
    views: list[Node]  # the reshapes and casts between those and the normalisation
    output: Value


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _match(graph: Graph) -> Iterator[Site | Decline]:
    for norm in layer_norm.layer_norms(graph):
        yield from attempt(_site, norm)


def _site(norm: LayerNorm) -> Site | None:
    transposed, views = trace(norm.input, is_view)
    is_last = norm.axes == (len(norm.input.shape or ()) - 1,)
    if norm.axes == (1,) and norm.input.rank and not is_last:
        x, transposes, views = norm.input, list[Node](), []
    elif transpose := transposed.made_by("Transpose"):
        for value in (transpose.inputs[0], norm.input):
            if value.shape is None:
                raise Decline(norm.anchor, "shape", f"the rank of {value.name!r} is unknown")
        x, transposes = _behind_transposes(norm, transposed)
        views += norm.input_casts
        if not is_last:
            reason = f"it normalises over axes {list(norm.axes)}, not over the last alone"
            raise Decline(norm.anchor, "axis", reason)
    else:
        return None
    if x.rank not in SPEC.ranks:
        raise Decline(norm.anchor, "shape", f"its input has rank {x.rank}, not 3 to 8")

    # Half precision that is widened and narrowed again: the plugin does both on the way.
    output, narrowing = casts.narrowed(norm.output, x.dtype)
    casts.require_floats(norm.anchor, x, output)
    norms.require_epsilon(norm.anchor, norm.epsilon)
    if not all(is_exact_cast(view) for view in views if view.op in CASTS):
        raise Decline(norm.anchor, "dtype", "its input is rounded after the Transpose")

    found = _Match(norm, x, norms.row_length(norm, x, 1), transposes, views, output)
    return Site(
        norm.anchor,
        nodes=[*transposes, *views, *norm.nodes, *narrowing],
        inputs=[value for value in (x, norm.gamma, norm.beta) if value],
        outputs=[output],
        optional=[node.output for node in (*transposes[-1:], *views)],
        rewrite=lambda writer, with_transposed: _rewrite(writer, found, with_transposed),
    )


def _behind_transposes(norm: LayerNorm, transposed: Value) -> tuple[Value, list[Node]]:
    """Finds the tensor that one Transpose, or several in a row, turn channels-last."""
    _, run = trace(transposed, lambda node: node.op == "Transpose")
    rank = transposed.rank or 0
    perm = list(range(rank))
    for count, node in enumerate(reversed(run), 1):
        step = node.attrs.get("perm", range(rank)[::-1])
        perm = [step[axis] for axis in perm]
        if perm == _channels_last(rank):
            return node.inputs[0], run[-count:]
    reason = f"the permutation {perm} doesn't just move axis 1 to the end"
    raise Decline(norm.anchor, "permutation", reason)


def _rewrite(writer: Writer, found: _Match, with_transposed: bool) -> Node:
    x, dtype = found.x, found.output.dtype
    image = _unflattened(x) if found.transposes else x
    source = writer.cast(image, dtype if dtypes.holds(dtype, x.dtype) else dtypes.FP32)
    if dtypes.holds(x.dtype, dtype):
        source = image
    plugin = add_plugin(
        writer,
        SPEC.plugin,
        [source, *norms.affine(writer, found.norm.gamma, found.norm.beta, found.channels, source)],
        outputs=1 + with_transposed,
        epsilon=float(found.norm.epsilon),
        output_transposed=int(with_transposed),
    )
    y, *extra = plugin.outputs
    if image is not x:
        y, *extra = (writer.reshape(v, [0, -1, found.channels]) for v in plugin.outputs)

    if not found.transposes:
        rank = len(y.shape or ())
        y = writer.op("Transpose", y, perm=[0, rank - 1, *range(1, rank - 1)])
    for node in found.transposes[-1:] + found.views:
        y = writer.repeat(node, y) if node.op in RESHAPES else y
        writer.move_shape_readers(node.output, y)
    for node in found.norm.nodes:
        if node.output is not found.output and node.output.shape == found.norm.input.shape:
            writer.move_shape_readers(node.output, y)
    writer.replace(found.output, writer.cast(y, dtype))
    if with_transposed:
        writer.replace(found.transposes[-1].output, writer.cast(extra[0], x.dtype))
    return plugin


def _unflattened(x: Value) -> Value:
    """Returns the (N,C,H,W) that a 16-bit (N,C,HW) came from, as kHWC8 needs rank 4."""
    reshape = x.made_by("Reshape")
    is_narrow = x.dtype in (dtypes.FP16, dtypes.BF16)
    if reshape is None or x.shape is None or x.rank != 3 or not is_narrow:
        return x
    image = reshape.inputs[0]
    return image if image.shape and image.rank == 4 and image.shape[:2] == x.shape[:2] else x


def _output_types(node: Node) -> list[TensorType]:
    require(len(node.inputs) == 3, "the inputs X, gamma and beta")
    x, gamma, beta = node.inputs
    shape = casts.checked_shape(x, SPEC.ranks)
    norms.check_parameters(node, gamma, beta, shape[1])
    shape = tuple(shape[axis] for axis in _channels_last(len(shape)))
    return [(x.dtype, shape)] * (2 if node.attrs["output_transposed"] else 1)


def _define(writer: Writer, node: Node) -> list[Value]:
    x, gamma, beta = node.inputs
    transposed = writer.op("Transpose", x, perm=_channels_last(len(x.shape or ())))
    y = norms.write_layer_norm(writer, transposed, gamma, beta, node.attrs["epsilon"])
    return [writer.cast(y, x.dtype), transposed][: len(node.outputs)]


FUSION = plugin_fusion(SPEC, _match, _output_types, _define)
