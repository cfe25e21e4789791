"""Replaces the sites that the chosen fusions match with plugin nodes."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions import precedence
from trt_fuse.graph_passes.fusions.base import OLDEST_OPSET, VERSION, Fusion, functions_of
from trt_fuse.graph_passes.fusions.common import single_ops
from trt_fuse.graph_passes.fusions.registry import ALL, OPT_IN
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes, nested_nodes
from trt_fuse.graph_passes.ir import loss_nodes
from trt_fuse.graph_passes.ir.commit import commit
from trt_fuse.graph_passes.ir.graph import DOMAIN, Graph
from trt_fuse.graph_passes.ir.inline import Call, inline
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.match import guards
from trt_fuse.graph_passes.match.site import Decline, Site
from trt_fuse.graph_passes.pointwise import fusion as pointwise
from trt_fuse.graph_passes.report import Fused, Report, Skipped
from trt_fuse.graph_passes.view import (
    copy_of,
    fusion_of,
    is_loss,
    is_plugin,
    open_view,
    without_weights,
)

# The fusions of `--fusions all`. The other choices are opt-in.
FUSIONS = (*(fusion.name for fusion in ALL), pointwise.NEEDED)
CHOICES = (*FUSIONS, *(fusion.name for fusion in OPT_IN), pointwise.NAME)


@dataclass(frozen=True)
class _Accepted:
    graph: Graph
    site: Site
    verdict: guards.Verdict


def fuse(
    model: Model, fusions: Iterable[str] = FUSIONS, extra: Sequence[Fusion] = ()
) -> tuple[Model, Report]:
    """Fuses every site that is proven safe. `model` is left as it is.

    `extra` holds users' fusions, which all apply, and win over ours.
    Whichever fusions are chosen, the result has no loss node that TensorRT can't parse.
    """
    names = set(fusions) - {fusion.name for fusion in extra}
    if unknown := sorted(names.difference(CHOICES)):
        raise InputError(f"There is no fusion {unknown[0]!r}. Choose from {', '.join(CHOICES)}.")
    model = copy_of(model)
    opt_in = [fusion for fusion in OPT_IN if fusion.name in names]
    # An opt-in fusion gets only what the default ones leave, unless it supersedes others.
    first = [*extra, *(f for f in ALL if f.name in names), *(f for f in opt_in if f.supersedes)]
    replaced, skipped = _apply(model, first, extra)
    for later in ([f for f in opt_in if not f.supersedes], _pointwise_fusions(model, names)):
        if later:
            more_replaced, more_skipped = _apply(model, later, extra)
            replaced, skipped = replaced | more_replaced, skipped + more_skipped
    fused = [
        Fused(fusion_of(node), node.name, replaced.get(node.name, ()))
        for node in nested_nodes(model.proto.graph.node)
        if is_plugin(node)
    ]
    return model, Report(tuple(fused), tuple(skipped))


def carried_fusions(model: Model) -> set[str]:
    """Returns the names of the fusions whose plugin nodes a model already contains."""
    return {
        pointwise.choice_of(node) if fusion_of(node) == pointwise.NAME else fusion_of(node)
        for node in model_nodes(model.proto)
        if is_plugin(node)
    }


def _pointwise_fusions(model: Model, names: Collection[str]) -> list[Fusion]:
    if pointwise.NAME in names:
        return [pointwise.EVERY_GROUP]
    if pointwise.NEEDED in names and any(map(pointwise.is_unparsable, model_nodes(model.proto))):
        return [pointwise.NEEDED_GROUPS]
    return []


def _apply(
    model: Model, fusions: Sequence[Fusion], extra: Sequence[Fusion]
) -> tuple[dict[str, tuple[str, ...]], list[Skipped]]:
    """Runs one pass in place. Returns the nodes that each plugin replaces, and the near misses."""
    calls, skipped_in_functions = _survey_functions(model, fusions, extra)
    inline(model.proto, holding=_must_be_inlined, also=calls.__contains__)
    graph = open_view(model, extra)
    findings = list(_find(graph, fusions))
    replaced = {}
    for found in findings:
        if isinstance(found, _Accepted):
            site, verdict = found.site, found.verdict
            writer = Writer(found.graph, site.anchor, verdict.inputs_ready_after)
            plugin = site.rewrite(writer, verdict.with_optional_output)
            replaced[plugin.name] = tuple(dict.fromkeys(node.label for node in site.nodes))
    for part in graph.walk():
        for node in part.nodes:
            if node.op in loss_nodes.LOSS_OPS:
                loss_nodes.write_out(part, node)
    commit(graph)
    has_plugins = any(map(is_plugin, nested_nodes(model.proto.graph.node)))
    if has_plugins and all(opset.domain != DOMAIN for opset in model.proto.opset_import):
        model.proto.opset_import.add(domain=DOMAIN, version=VERSION)
    return replaced, [f for f in findings if isinstance(f, Skipped)] + skipped_in_functions


def _must_be_inlined(node: onnx.NodeProto) -> bool:
    return is_loss(node) or is_plugin(node)


def _find(root: Graph, fusions: Sequence[Fusion]) -> Iterator[_Accepted | Skipped]:
    for graph in root.walk():
        for fusion, found, verdict in precedence.decide(graph, fusions):
            if isinstance(found, Site) and graph.context.opset < OLDEST_OPSET:
                reason = f"the model's opset is {graph.context.opset}, older than {OLDEST_OPSET}"
                verdict = Decline(found.anchor, "opset", reason)
            if isinstance(verdict, Decline):
                yield Skipped(fusion.name, verdict.anchor.label, verdict.reason, verdict.code)
            elif isinstance(found, Site):
                yield _Accepted(graph, found, verdict)


def _survey_functions(
    model: Model, fusions: Sequence[Fusion], extra: Sequence[Fusion]
) -> tuple[set[Call], list[Skipped]]:
    """Returns the function calls to inline for a site, and the near misses in the other calls."""
    if not model.proto.functions or not fusions:
        return set(), []
    trial = without_weights(model.proto)
    origins = inline(trial, holding=_must_be_inlined, also=lambda _: True, keep=functions_of(extra))
    graph = open_view(Model(trial, model.folder), extra)
    findings = list(_find(graph, fusions))
    nodes = [
        node for found in findings if isinstance(found, _Accepted) for node in found.site.nodes
    ]
    nodes += [node for part in graph.walk() for node in part.nodes if _must_be_inlined(node.proto)]
    if any(fusion in OPT_IN for fusion in fusions):  # half of an attention wouldn't be recognised
        nodes += [node for part in graph.walk() for node in single_ops.in_attention(part)]
    calls = {call for node in nodes for call in origins.get(node.name, ())}
    return calls, [
        found
        for found in findings
        if isinstance(found, Skipped) and not calls.issuperset(origins.get(found.node, ()))
    ]
