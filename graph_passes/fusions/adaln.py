r"""A gated residual sum, its LayerNorm or RMSNorm, and the modulation of the result.

   gate  branch
      \   /
  X    Mul
   \   /                            X  branch  gate  scale  shift
    Add                              \    \     |     /     /
   /   \                     =>              AdaLN
norm    next residual                       |Y    |sum
  |
 Mul -- 1 + scale
  |
 Add -- shift
"""

import functools
from collections.abc import Iterator

import numpy as np

from trt_fuse.graph_passes.fusions.base import add_plugin, plugin_fusion
from trt_fuse.graph_passes.fusions.common import norms, rows
from trt_fuse.graph_passes.fusions.common.fp8_output import write_quantizer
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, TensorType, Value, require
from trt_fuse.graph_passes.ir.stored import stored_values
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match.layer_norm import LayerNorm
from trt_fuse.graph_passes.match.modulation import Modulation
from trt_fuse.graph_passes.match.residual import Residual, residual_of, with_gate
from trt_fuse.graph_passes.match.site import Decline, Site, attempt
from trt_fuse.graph_passes.match.walks import RESHAPES, is_float_cast, trace
from trt_fuse.plugins.ops.adaln.spec import AFFINE, MODULATION, OPERANDS, SPEC


def _match(graph: Graph) -> Iterator[Site | Decline]:
    survey, add_adaln = rows.survey(graph), functools.partial(_add_plugin, graph)
    for norm, modulations in survey.norms.items():
        plain = residual_of(norm, survey.taken)
        gated = plain and with_gate(plain, survey.taken)
        site = functools.partial(rows.site, add_adaln, norm, may_write_fp8=True)
        # A constant gate is a layer scale, which TensorRT folds into the weights before it.
        if not modulations and gated and gated.gate not in survey.constants:
            yield from (found for found in attempt(site, gated) if isinstance(found, Site))
        sums = [residual for residual in (gated, plain) if residual]
        for modulation in modulations:
            # Takes as much of the sum as it can. A later modulation reads the first one's sum.
            choices = [*(s for s in sums if _can_precede(s, modulation)), None]
            outcomes = [found for s in choices for found in attempt(site, s, modulation)]
            yield next((found for found in outcomes if isinstance(found, Site)), outcomes[-1])
            sums = []


def _can_precede(residual: Residual, modulation: Modulation) -> bool:
    """Whether the sum has the rows that are modulated, and the modulation doesn't depend on it."""
    if any(view.op in RESHAPES for view in residual.views):
        return False
    first = min(node.position for node in residual.nodes)
    pending = [modulation.scale, modulation.shift, *(v.output for v in modulation.scale_views)]
    seen: set[Node] = set()
    while pending:
        node = value.producer if (value := pending.pop()) else None
        if node and node.position >= first and node not in seen:
            seen.add(node)
            pending += [*node.inputs, *node.captures]
    return seen.isdisjoint(residual.nodes)


def _add_plugin(
    graph: Graph, writer: Writer, norm: LayerNorm, given: rows.Operands, with_sum: bool
) -> Node:
    # Exporters give a LayerNorm without weights a gamma of ones, and often a beta of zeros.
    weights = (_unless_filled(graph, norm.gamma, 1), _unless_filled(graph, norm.beta, 0))
    gamma, beta = norms.affine(writer, *weights, given.channels, given.x)
    named = {**vars(given), "gamma": weights[0] and gamma, "beta": weights[1] and beta}
    return add_plugin(
        writer,
        SPEC.plugin,
        [given.x, *filter(None, (named[name] for name in OPERANDS))],
        outputs=1 + with_sum,
        norm="rms" if norm.is_rms else "layer",
        epsilon=float(norm.epsilon),
        **{f"with_{name}": int(named[name] is not None) for name in OPERANDS},
        output_sum=int(with_sum),
        fp8_scale=given.fp8_scale,
    )


def _unless_filled(graph: Graph, weight: Value | None, number: float) -> Value | None:
    source = weight and trace(weight, lambda n: is_float_cast(n) or n.op == "Expand")[0]
    values = None if source is None else stored_values(graph, source)
    return None if values is not None and np.all(values == number) else weight


def _named_inputs(node: Node) -> dict[str, Value]:
    names = ["X", *(name for name in OPERANDS if node.attrs[f"with_{name}"])]
    require(len(node.inputs) == len(names), f"the inputs {', '.join(names)}")
    return dict(zip(names, node.inputs, strict=True))


def _output_types(node: Node) -> list[TensorType]:
    given = _named_inputs(node)

    def present(*names: str) -> list[Value]:
        return [given[name] for name in names if name in given]

    x, with_sum = given["X"], node.attrs["output_sum"]
    needs_branch = "gate" in given or with_sum
    require("branch" in given or not needs_branch, "a branch, to have a gate or output the sum")
    shape = rows.broadcast_shape(x, present("branch", *MODULATION), SPEC.ranks)
    require(all(v.dtype == x.dtype for v in present("branch")), "the branch to have X's type")
    types = {value.dtype for value in present(*MODULATION)}
    is_typed = types <= {x.dtype} or types == {dtypes.FP32}
    require(is_typed, "gate, scale and shift to be all FP32, or all of X's type")
    if weights := present(*AFFINE):
        norms.check_parameters(node, weights[0], weights[-1], shape[-1])
    sum_shape = rows.broadcast_shape(x, present("branch", "gate"), SPEC.ranks)
    y_type = dtypes.FP8 if node.attrs["fp8_scale"] else x.dtype
    results: list[TensorType] = [(y_type, shape), (x.dtype, sum_shape)]
    return results[: 1 + with_sum]


def _define(writer: Writer, node: Node) -> list[Value]:
    given = {name: writer.cast(value, dtypes.FP32) for name, value in _named_inputs(node).items()}

    def apply(op: str, value: Value, name: str) -> Value:
        return writer.op(op, value, given[name]) if name in given else value

    total = given["X"]
    if "branch" in given:
        total = writer.op("Add", total, apply("Mul", given["branch"], "gate"))
    if node.attrs["norm"] == "rms":
        y = norms.write_rms_norm(writer, total, node.attrs["epsilon"])
        y = apply("Add", apply("Mul", y, "gamma"), "beta")
    else:
        gamma, beta = map(given.get, AFFINE)
        y = norms.write_layer_norm(writer, total, gamma, beta, node.attrs["epsilon"])
    if "scale" in given:
        y = writer.op("Mul", y, apply("Add", writer.constant(1, dtypes.FP32), "scale"))
    y, dtype, fp8_scale = apply("Add", y, "shift"), node.inputs[0].dtype, node.attrs["fp8_scale"]
    y = write_quantizer(writer, y, fp8_scale) if fp8_scale else writer.cast(y, dtype)
    return [y, writer.cast(total, dtype)][: len(node.outputs)]


FUSION = plugin_fusion(
    SPEC,
    _match,
    _output_types,
    _define,
    supersedes=("add_layernorm", "add_rmsnorm", "transpose_layernorm"),
)
