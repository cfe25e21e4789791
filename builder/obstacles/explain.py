"""Turns a failed build into one message that lists every obstacle."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx

from trt_fuse.builder.common.backends import Backend
from trt_fuse.builder.common.child import ChildFailed
from trt_fuse.builder.common.profile import envelope, spell_profiles
from trt_fuse.builder.common.signature import is_float
from trt_fuse.builder.common.tensorrt_log import plain, plain_messages
from trt_fuse.builder.obstacles import remedies
from trt_fuse.builder.obstacles.probes import refused_nodes
from trt_fuse.builder.obstacles.survey import MAX_SHAPE_TENSOR_VALUES, MAX_TOP_K, Survey, is_small
from trt_fuse.builder.rewrite.prepared import Prepared
from trt_fuse.builder.trt.parse import ParserError, Refused
from trt_fuse.errors import InputError, TrtFuseError
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir.graph import Node, label_of
from trt_fuse.graph_passes.pointwise.fusion import is_unparsable

_COMPUTED_SHAPE = re.compile(r"isInFlight|is a shape tensor and must have type")
_UNKNOWN_TYPE = re.compile(r"convertDtype|Unsupported ONNX data type")
_EXCEPTION_CLASS = re.compile(r"^\w*(Error|Exception): ")
_MISSING_TYPES = {"INT16", "UINT16", "UINT32", "UINT64", "STRING", "COMPLEX64", "COMPLEX128"}
_SEE_THE_LOG = "--verbose shows TensorRT's whole log"


@dataclass(frozen=True)
class Obstacle:
    """One node or input. Those with the same `problem` and `remedy` share a line."""

    problem: str  # a sentence, with "{}" for the nodes or the inputs
    remedy: str
    op: str  # or "input"
    label: str


def explain_refusal(
    backend: Backend, prepared: Prepared, model: Model, ranged: Collection[str], refusal: Refused
) -> InputError:
    """`model` is what TensorRT was given, and `ranged` its inputs with a known range of values."""
    finder = _Finder(backend, prepared, model)
    nodes = list(finder.refused_by_parser(refusal.errors)) if refusal.errors else []
    # TensorRT knows best, but can't say until the model parses.
    unranged = refusal.unranged or finder.integer_shape_inputs().difference(ranged)
    obstacles = [*nodes, *finder.inputs(unranged), *finder.refused_by_builder()]
    lines = [*_lines(obstacles), *finder.unlocated(refusal.errors, obstacles)]
    if len(lines) == 1:
        return InputError(lines[0])
    heading = f"{backend.title} cannot build this model, for {len(lines)} reasons:"
    return InputError("\n  - ".join([heading, *lines]))


def explain_failure(
    backend: Backend, prepared: Prepared, model: Model, failure: ChildFailed
) -> TrtFuseError:
    """Explains a failure of the builder, or of a plugin, on a model that the parser knows."""
    finder, profile = _Finder(backend, prepared, model), envelope(prepared.profiles)
    obstacles = list(finder.refused_by_builder())
    cause = _EXCEPTION_CLASS.sub("", failure.cause)
    said = [*plain_messages(cause.splitlines()), *failure.reasons]
    explained = [obstacle.label for obstacle in obstacles]
    others = [f"{line}." for line in said if not any(_names(line, name) for name in explained)]
    lines = [*_lines(obstacles), *others, *finder.declined(" ".join(said))]
    shapes = f"profile{'s' * (len(prepared.profiles) > 1)} ({spell_profiles(prepared.profiles)})"
    heading = f"{backend.title} failed to build the engine for the {shapes}:"
    message = "\n  - ".join([heading, *(lines or ["It gives no reason."])])
    if obstacles and not others:
        return TrtFuseError(message)
    options = ["--fusions none"] * bool(prepared.report.fused)
    options += ["a narrower range of shapes"] * (profile.min != profile.max)
    remedy = " or ".join(options) or "other shapes, or another export of the model"
    return TrtFuseError(f"{message}\nTry {remedy}. {_SEE_THE_LOG}.")


class _Finder:
    def __init__(self, backend: Backend, prepared: Prepared, model: Model) -> None:
        self._backend, self._title, self._prepared = backend, backend.title, prepared
        self._survey = Survey(model)
        self._is_quantized = any(map(remedies.is_quantized_op, self._survey.nodes))
        self._declined = {entry.node: entry.reason for entry in prepared.unrepaired}
        self._located: set[str] = set()  # the descriptions of errors that a node accounts for
        # A pointwise group renames the nodes that it takes, and users know only their own names.
        fusible = list(filter(is_unparsable, model_nodes(prepared.original.proto)))
        self._first_of = {node.op_type: label_of(node) for node in reversed(fusible)}

    def refused_by_parser(self, errors: Sequence[ParserError]) -> Iterator[Obstacle]:
        found = dict(refused_nodes(self._backend, self._survey, errors))
        self._located = {error.description for error in found.values()}
        for error in errors:
            if error.description not in self._located and (nodes := self._nodes_named_by(error)):
                found = dict.fromkeys(nodes, error) | found
                self._located.add(error.description)
        for node in self._survey.nodes:
            if node in found:
                yield from self._refusal(node, found[node])

    def refused_by_builder(self) -> Iterator[Obstacle]:
        """Yields the nodes that parse and then don't build."""
        profile = envelope(self._prepared.profiles)
        always = self._survey.long_sorts(profile.min)
        for label, k in self._survey.long_sorts(profile.max).items():
            problem = f"{{}} has a K over {self._title}'s limit of {MAX_TOP_K}"
            remedy = "outside the engine, or export the model with a smaller K."
            if label in always:
                yield Obstacle(f"{problem}: {k}.", f"Sort {remedy}", "TopK", label)
            else:
                problem = f"{problem}: {k}, at the profile's max shapes."
                yield Obstacle(problem, f"Lower --max-shapes, or sort {remedy}", "TopK", label)
        for node in self._survey.nodes:
            if remedies.parses_but_never_builds(node.proto, self._backend):
                yield self._missing(node)
        for node in self._survey.uneven_branches():
            problem = "The branches of {} give results of different ranks."
            yield self._of_node(node, problem, "Export the model with one rank in both.")

    def integer_shape_inputs(self) -> set[str]:
        return {name for name in self._survey.shape_tensor_inputs if not self._is_float(name)}

    def inputs(self, unranged: Collection[str]) -> Iterator[Obstacle]:
        for name, value in self._survey.inputs.items():
            readers = self._survey.shape_tensor_inputs.get(name)
            where = f", that of {_spell(readers[0].op, [readers[0].label])}" if readers else ""
            decides = f"The values of {{}} decide a shape{_escaped(where)}"
            if (dtype := onnx.TensorProto.DataType.Name(value.dtype)) in _MISSING_TYPES:
                problem = f"{self._title} has no {dtype}, the type of {{}}."
                yield Obstacle(problem, "Export it as INT32, INT64 or FP32.", "input", name)
            elif readers and self._is_float(name):
                problem = f"{decides}, and TensorRT takes only integer inputs for that."
                yield Obstacle(problem, remedies.INTEGER_SIZES, "input", name)
            elif name in unranged and not is_small(value):
                limit = f"a fixed number of them, up to {MAX_SHAPE_TENSOR_VALUES}"
                problem = f"{decides}, and TensorRT takes only {limit}."
                yield Obstacle(problem, remedies.INTEGER_SIZES, "input", name)
            elif name in unranged:
                remedy = "Pass --inputs with examples that hold its smallest and largest values."
                yield Obstacle(f"{decides}, so TensorRT needs their range.", remedy, "input", name)

    def unlocated(self, errors: Sequence[ParserError], found: Sequence[Obstacle]) -> Iterator[str]:
        """Yields a line for each of the parser's errors that no obstacle accounts for."""
        has_input = any(obstacle.op == "input" for obstacle in found)
        for error in dict.fromkeys(errors):
            is_located = error.description in self._located
            if not is_located and not (has_input and _UNKNOWN_TYPE.search(error.description)):
                where = _spell(error.op, [error.node]) if error.node else error.op or "the model"
                reason = plain(error.description) or _SEE_THE_LOG
                yield f"{self._title} cannot import {where}: {reason}. {remedies.EXPORT_AGAIN}"

    def declined(self, text: str) -> Iterator[str]:
        """Yields a line for each node that `text` names and that a repair declined."""
        for entry in self._prepared.unrepaired:
            if _names(text, entry.node):
                yield f"{_spell(entry.op, [entry.node])} could not be repaired: {entry.reason}."

    def _nodes_named_by(self, error: ParserError) -> list[Node]:
        alike = [node for node in self._survey.nodes if node.proto.op_type == error.op]
        if error.lacks_op:
            return alike
        # An unnamed node's layer is named after its output.
        named = [n for n in alike if n.name == error.node and (n.name or len(alike) == 1)]
        return named or [node for node in alike if _names(error.description, node.label)]

    def _refusal(self, node: Node, error: ParserError) -> list[Obstacle]:
        if error.lacks_op:
            return [self._missing(node)]
        if _COMPUTED_SHAPE.search(error.description):
            return self._computed_shape(node)
        # Without its layer's name, the reason is the same for every node of its kind.
        layer = rf"(?<!\S)(node_of_\S+|{re.escape(node.label)}(_\d+)?): "
        reason = re.sub(layer, "", plain(error.description)) or _SEE_THE_LOG
        remedy = remedies.for_refused_node(node, self._backend, self._is_quantized)
        types = {onnx.TensorProto.DataType.Name(v.dtype) for v in (*node.inputs, *node.outputs)}
        if reduction := remedies.scatter_reduction(node):
            reason = f"it has reduction={reduction}, which is not supported"
        elif remedy == remedies.FLOAT_FILE:
            reason = "it takes only signed, symmetric quantization"
        elif missing := sorted(types & _MISSING_TYPES):
            reason = f"it has no type {' or '.join(missing)}"
            remedy = "Export the model with INT32, INT64 or FP32 there."
        problem = f"{self._title} cannot import {{}}: {_escaped(reason)}."
        return [self._of_node(node, problem, remedy)]

    def _computed_shape(self, node: Node) -> list[Obstacle]:
        """Returns nothing if a float input gives the shape, since that input has its own line."""
        inputs = self._survey.shape_tensor_inputs.items()
        if any(node in readers and self._is_float(name) for name, readers in inputs):
            return []
        sources = _spell("input", sorted(self._survey.shape_sources(node))) or "other tensors"
        problem = f"The shape of {{}} is computed from the values of {_escaped(sources)}."
        return [self._of_node(node, problem, remedies.INTEGER_SIZES)]

    def _missing(self, node: Node) -> Obstacle:
        remedy = remedies.for_missing_op(node, self._backend)
        return self._of_node(node, f"{self._title} has no operator {{}}.", remedy)

    def _of_node(self, node: Node, problem: str, remedy: str) -> Obstacle:
        if reason := self._declined.get(node.label):
            problem = f"{problem} It could not be repaired: {_escaped(reason)}."
        op = node.proto.op_type
        return Obstacle(problem, remedy, op, self._first_of.get(op, node.label))

    def _is_float(self, name: str) -> bool:
        return is_float(onnx.helper.tensor_dtype_to_np_dtype(self._survey.inputs[name].dtype))


def _lines(obstacles: Iterable[Obstacle]) -> Iterator[str]:
    groups: dict[tuple[str, str], dict[str, list[str]]] = {}
    for each in obstacles:
        labels = groups.setdefault((each.problem, each.remedy), {})
        labels.setdefault(each.op, []).append(each.label)
    for (problem, remedy), labels in groups.items():
        yield f"{problem.format(', '.join(map(_spell, labels, labels.values())))} {remedy}"


def _spell(op: str, labels: Sequence[str]) -> str:
    if op == "input":
        return ", ".join(f"input {name!r}" for name in labels)
    count = "node" if len(labels) == 1 else f"{len(labels)} nodes, the first"
    return f"{op} ({count} {labels[0]!r})"


def _names(text: str, label: str) -> bool:
    """Whether `text` names a layer that was made from the node."""
    layer = rf"(node_of_)?{re.escape(label)}(_\d+|_\w+Layer)?"
    return bool(re.search(rf"(?<![\w/.]){layer}(?![\w/])", text))


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
