"""Finds the repairs in this package and applies them until none is left to make."""

import functools
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trt_fuse.graph_passes import repairs
from trt_fuse.graph_passes.fusions.base import Fusion
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import nested_nodes
from trt_fuse.graph_passes.ir.commit import commit
from trt_fuse.graph_passes.ir.graph import Graph, Node
from trt_fuse.graph_passes.ir.inline import Call, inline
from trt_fuse.graph_passes.match.site import Site
from trt_fuse.graph_passes.repairs.opset import drop_unused_domains, raise_opset
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes, ShapeRange
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, GraphRule, Rule, Stage
from trt_fuse.graph_passes.report import Repair, Unrepaired
from trt_fuse.graph_passes.view import copy_of, open_view, without_weights

_MAX_ROUNDS = 500  # only a rule that undoes another's work gets near this

Rules = Sequence[Rule | GraphRule]


@dataclass(frozen=True)
class Repaired:
    """A model that needs no repair is both `model` and `reference`, and isn't copied."""

    model: Model
    reference: Model  # only made valid ONNX
    repairs: tuple[Repair, ...]
    unrepaired: tuple[Unrepaired, ...]
    warnings: tuple[str, ...]  # one for each fault of the original, which the exporter should mend
    needs_profile: tuple[Repair, ...]  # those of `repairs` that hold only within the profile

    @property
    def unrepaired_warnings(self) -> list[str]:
        """One warning for each reason to leave nodes as they are. TensorRT may still build them."""
        alike = defaultdict(list)
        for node in self.unrepaired:
            alike[node.op, node.reason].append(node.node)
        return [
            f"Node {first!r} ({op}){f', like {len(others)} more,' if others else ''} was not "
            f"repaired, so TensorRT may refuse or misread it: {reason}."
            for (op, reason), (first, *others) in alike.items()
        ]


def repair(model: Model) -> tuple[Model, list[str]]:
    """Returns a valid model and a warning for each repair. `model` is left as it is."""
    repairer = _Repairer(model, all_rules())
    valid = repairer.make_valid()
    return valid, [made.description for made in repairer.repairs]


def repair_for_tensorrt(
    model: Model,
    shapes: ShapeRange | None = None,
    rules: Rules | None = None,
    user_ops: Sequence[Fusion] = (),
) -> Repaired:
    """Makes `model` valid, then rewrites what TensorRT can't import. `model` is left as it is.

    `shapes` are the ends of the profile, if there is one. The sites of `user_ops` aren't
    rewritten, since their patterns would no longer match.
    """
    repairer = _Repairer(model, all_rules() if rules is None else rules, user_ops)
    reference = repairer.make_valid()
    warnings = tuple(made.description for made in repairer.repairs)
    repaired = repairer.run(Stage.TENSORRT, shapes)
    if repaired is not reference:
        drop_unused_domains(repaired.proto)
    return Repaired(
        repaired,
        reference,
        tuple(repairer.repairs),
        tuple(repairer.unrepaired),
        warnings,
        tuple(repairer.needs_profile),
    )


@functools.cache
def all_rules() -> Rules:
    """The rules of every module in this package, in the order of the modules' names."""
    names = [info.name for info in pkgutil.walk_packages(repairs.__path__, f"{repairs.__name__}.")]
    found = (item for name in names for item in vars(importlib.import_module(name)).values())
    return list({id(item): item for item in found if isinstance(item, Rule | GraphRule)}.values())


@dataclass(frozen=True)
class _Found:
    rule: Rule | GraphRule
    label: str
    fix: Fix
    needs_profile: bool = False


class _Repairer:
    def __init__(self, model: Model, rules: Rules, user_ops: Sequence[Fusion] = ()) -> None:
        self.repairs: list[Repair] = []
        self.needs_profile: list[Repair] = []
        self.unrepaired: list[Unrepaired] = []
        self._model, self._rules, self._user_ops = model, rules, user_ops
        self._view = open_view(model, user_ops)
        self._unreachable_opsets: set[int] = set()

    def make_valid(self) -> Model:
        valid = self.run(Stage.VALID_ONNX, None)
        # In a body, the fault may lie in a branch that these shapes never take.
        for node in self._view.nodes:
            if node.fault and node.is_invalid:
                node.refuse(node.fault)
        return valid

    def run(self, stage: Stage, shapes: ShapeRange | None) -> Model:
        """Applies the rules of `stage` to a fixed point. Copies the model before its first edit."""
        given = self._model
        # A rewrite can leave a declaration stale, so the first stage's graph rules go on running.
        rules = [
            rule
            for rule in self._rules
            if rule.stage == stage or (isinstance(rule, GraphRule) and stage == Stage.TENSORRT)
        ]
        for _ in range(_MAX_ROUNDS):
            fixes, unrepaired = self._find(self._model, self._view, rules, shapes)
            calls, inside = (set(), []) if fixes else self._calls_to_inline(rules, shapes)
            if not fixes and not calls:
                self.unrepaired += unrepaired + inside
                return self._model
            if self._model is given:
                self._model = copy_of(given)  # these fixes edit the original, so find them again
            elif fixes:
                self._apply(fixes, stage)
            if calls:
                inline(self._model.proto, holding=lambda _: False, also=calls.__contains__)
            self._view = open_view(self._model, self._user_ops)
        raise RuntimeError(f"The repairs never settle. The last was {self.repairs[-1:]}.")

    def _apply(self, fixes: list[_Found], stage: Stage) -> None:
        opset = self._view.context.opset
        if newer := [found.fix.min_opset for found in fixes if found.fix.min_opset > opset]:
            if raise_opset(self._model.proto, min(newer)):
                text = f"Raised the model's opset from {opset} to {min(newer)}."
                self.repairs.append(Repair("opset", self._model.proto.graph.name, text))
            else:
                self._unreachable_opsets.add(min(newer))
            return
        for found in fixes:
            found.fix.apply()
            if found.rule.stage == stage:
                self.repairs.append(Repair(found.rule.kind, found.label, found.fix.description))
                self.needs_profile += self.repairs[-1:] * found.needs_profile
        commit(self._view)

    def _find(
        self, model: Model, root: Graph, rules: Rules, shapes: ShapeRange | None
    ) -> tuple[list[_Found], list[Unrepaired]]:
        """Of two fixes that touch one node, the second waits for the next round."""
        fixes, unrepaired, profile = [], [], ProfileShapes(model, root, shapes)
        claimed: set[Node] = set()
        users = self._user_nodes(root)
        for graph, node, rule in _candidates(root, rules):
            if node in claimed or (node in users and rule.stage == Stage.TENSORRT):
                continue
            profile.was_used = False
            verdict = rule.check(graph, node, profile)
            if isinstance(verdict, Fix) and verdict.min_opset in self._unreachable_opsets:
                verdict = Decline(
                    f"its repair needs opset {verdict.min_opset}, and ONNX can't convert the "
                    "model to that; export it with that opset"
                )
            if isinstance(verdict, Decline):
                op = node.proto.op_type
                unrepaired.append(Unrepaired(rule.kind, node.label, op, verdict.reason))
            elif verdict is not None and claimed.isdisjoint(verdict.also):
                if not node.bodies and not users.isdisjoint(verdict.also):
                    continue  # a site survives the inlining of its body, but no other rewrite
                claimed.update((node, *verdict.also))
                fixes.append(_Found(rule, node.label, verdict, profile.was_used))
        fixes[:0] = [
            _Found(whole, label, fix)
            for whole in rules
            if isinstance(whole, GraphRule)
            for graph in root.walk()
            for label, fix in whole.check(graph)
        ]
        return fixes, unrepaired

    def _user_nodes(self, root: Graph) -> set[Node]:
        """Returns the nodes that the users' kernels match."""
        found = (each for op in self._user_ops for part in root.walk() for each in op.match(part))
        return {node for site in found if isinstance(site, Site) for node in site.nodes}

    def _calls_to_inline(
        self, rules: Rules, shapes: ShapeRange | None
    ) -> tuple[set[Call], list[Unrepaired]]:
        """Returns the calls of local functions that hold a node to repair, and the declined nodes.

        Only a call shows the types in a function, so they are all inlined in a trial model.
        """
        proto, node_rules = self._model.proto, [rule for rule in rules if isinstance(rule, Rule)]
        held = {node.op_type for f in proto.functions for node in nested_nodes(f.node)}
        if not held or not any(
            rule.ops is None or any(op.rpartition(".")[2] in held for op in rule.ops)
            for rule in node_rules
        ):
            return set(), []
        trial = Model(without_weights(proto), self._model.folder)
        origins = inline(trial.proto, holding=lambda _: False, also=lambda _: True)
        fixes, declined = self._find(trial, open_view(trial, self._user_ops), node_rules, shapes)
        names = [name for f in fixes for name in (f.label, *(n.name for n in f.fix.also))]
        calls = {call for name in names for call in origins.get(name, ())}
        return calls, [node for node in declined if node.node in origins]


def _candidates(root: Graph, rules: Rules) -> Iterator[tuple[Graph, Node, Rule]]:
    @functools.cache
    def rules_for(op: str) -> list[Rule]:
        return [r for r in rules if isinstance(r, Rule) and (r.ops is None or op in r.ops)]

    for graph in root.walk():
        for node in graph.nodes:
            for rule in rules_for(node.op):
                if not node.fault or rule.takes_invalid_nodes:
                    yield graph, node, rule
