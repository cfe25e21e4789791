"""Says what a model holds when little of it is fused, and why that was left."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from trt_fuse.graph_passes.fusing import FUSIONS
from trt_fuse.graph_passes.fusions import precedence
from trt_fuse.graph_passes.fusions.base import OLDEST_OPSET
from trt_fuse.graph_passes.fusions.registry import ALL, OPT_IN
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir.graph import Graph
from trt_fuse.graph_passes.ir.inline import inline
from trt_fuse.graph_passes.match.attention import attention_nodes
from trt_fuse.graph_passes.match.layer_norm import layer_norms
from trt_fuse.graph_passes.match.product import PRODUCTS
from trt_fuse.graph_passes.match.rms_norm import rms_norms
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.graph_passes.pointwise.folded import constant_tensors
from trt_fuse.graph_passes.report import Report
from trt_fuse.graph_passes.view import is_plugin, open_view, without_weights

_NODES_PER_SITE = 50  # with fewer sites than that, little is fused
_OPS_NAMED = 3


def explain_unfused(
    fused: Model, report: Report, tried: Collection[str], was_timed: bool = False
) -> tuple[str, ...]:
    """Returns lines for the summary, or none if much is fused or if the fusions were hand-picked.

    `tried` are the fusions that were asked for. With `was_timed`, selection tried the others too.
    """
    is_little = len(report.fused) * _NODES_PER_SITE < sum(1 for _ in model_nodes(fused.proto))
    if not tried or (report.fused and not (is_little and set(tried).issuperset(FUSIONS))):
        return ()
    trial = without_weights(fused.proto)
    inline(trial, holding=is_plugin, also=lambda _: True)
    graphs = list(open_view(Model(trial, fused.folder)).walk())

    lines = []
    if layers := Counter(layer for graph in graphs for layer in _layers(graph)):
        counted = {name + "s" * (count > 1): count for name, count in layers.items()}
        lines.append(
            f"Left to TensorRT: {_listed(counted)}. It has tuned kernels for such layers, "
            "and fuses their neighbours into them."
        )
    elif not (report.fused or report.skipped or was_timed):
        ops = Counter(n.op for graph in graphs for n in graph.nodes if n.op != "Constant")
        listed = _listed(dict(ops.most_common(_OPS_NAMED))) or "no nodes"
        more = " and others" * (len(ops) > _OPS_NAMED)
        lines.append(f"Left to TensorRT: {listed}{more}. No chosen fusion has its pattern there.")
    if not was_timed and (sites := Counter(n for g in graphs for n in _other_sites(g, tried))):
        is_opt_in = not any(name in FUSIONS for name in sites)
        chosen = ["all"] if set(tried).issuperset(FUSIONS) else tried
        lines.append(
            f"{'Opt-in' if is_opt_in else 'Not asked for'}: {_listed(sites)}. "
            f"To fuse them, pass --fusions {','.join([*chosen, *sites])}"
        )
    return tuple(lines)


def _layers(graph: Graph) -> Iterator[str]:
    """Yields a name for each layer that a user may have expected to be fused."""
    constants = constant_tensors(graph)
    anchor_by_node = attention_nodes(graph, constants)
    yield from ("attention" for _ in set(anchor_by_node.values()))
    yield from ("RMSNorm" for _ in rms_norms(graph))
    yield from ("LayerNorm" for _ in layer_norms(graph))
    for node in graph.nodes:
        if node in anchor_by_node or constants.issuperset(node.outputs):
            continue
        if node.op in PRODUCTS:
            yield "matrix product"
        elif node.op in ("Conv", "ConvTranspose"):
            yield "convolution"


def _other_sites(graph: Graph, tried: Collection[str]) -> Iterator[str]:
    """Yields the fusion's name for each site that one which wasn't tried would take."""
    if graph.context.opset < OLDEST_OPSET:
        return
    others = [f for f in (*ALL, *OPT_IN) if f.name not in tried and not f.lossy]
    for fusion, _, verdict in precedence.decide(graph, others):
        if not isinstance(verdict, Decline):
            yield fusion.name


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
