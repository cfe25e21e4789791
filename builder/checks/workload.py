"""Estimates what running a model on the CPU costs, and finds shapes at which that is affordable.

The limits are on counts, not on seconds, so every machine checks the same shapes.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from trt_fuse.builder.checks import stretches
from trt_fuse.builder.common.shapes import Shapes
from trt_fuse.builder.common.signature import model_inputs
from trt_fuse.graph_passes.io.external_data import byte_size
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import all_tensors
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.inline import inline
from trt_fuse.graph_passes.ir.order import names_read
from trt_fuse.graph_passes.repairs.profile_shapes import fix_input_sizes
from trt_fuse.graph_passes.view import open_view, without_weights

MAX_FLOPS = 4e12  # of one run: about half a minute on two cores
_OVERHEAD_BYTES = 3 << 28  # the program itself, and a stretch's weights
_FLOPS_PER_VALUE = 32  # what writing a value to memory costs, beside arithmetic
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LAST_LAYERS = 8


@dataclass(frozen=True)
class Start:
    """The part of a graph, from its inputs on, that is affordable."""

    tensors: frozenset[str]
    results: tuple[str, ...]  # of its last layers with weights, which stand in for the outputs
    share: str  # in words


@dataclass(frozen=True)
class _Estimate:
    flops: float
    is_affordable: bool
    faults: int  # the nodes that shape inference rejects
    start: Start


class Workload:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._inputs = model_inputs(model.proto.graph)
        self._weights = stretches.weight_count(model.proto)
        self._max_bytes = math.inf
        if stretches.is_large(model.proto):
            # For one node's activations. Its neighbours' may add half as much again.
            stored = sum(map(byte_size, all_tensors(model.proto)))
            self._max_bytes = max(stored - _OVERHEAD_BYTES, stored / 4)
        self._estimates: dict[str, _Estimate] = {}

    def is_affordable(self, shapes: Shapes) -> bool:
        values = sum(map(math.prod, shapes.values()))
        is_tiny = (self._weights + values) * values < MAX_FLOPS / 100  # which saves the inference
        return (is_tiny and self._max_bytes == math.inf) or self._at(shapes).is_affordable

    def flops(self, shapes: Shapes) -> float:
        return self._at(shapes).flops

    def start(self, shapes: Shapes) -> Start:
        return self._at(shapes).start

    def smaller(self, shapes: Shapes, floor: Shapes | None) -> Iterator[Shapes]:
        """Yields the smaller shapes that are affordable, largest first, or else the smallest ones.

        Only dynamic axes shrink, and none below its size in `floor`.
        """
        smallest, was_affordable = None, False
        for trial in self._halvings(shapes, floor):
            if self._at(trial).faults <= self._at(shapes).faults:
                smallest = trial
                if self.is_affordable(trial):
                    was_affordable = True
                    yield trial
        if smallest and not was_affordable:
            yield smallest

    def _halvings(self, shapes: Shapes, floor: Shapes | None) -> Iterator[Shapes]:
        """Caps the axes at each power of two in turn, which suits strides and patches.

        Equal axes stay equal. Others stay unequal, or swapping two would go unnoticed, and a batch
        stays a batch.
        """
        axes = [
            (i.name, axis)
            for i in self._inputs
            for axis, dim in enumerate(i.dims)
            if not isinstance(dim, int)
        ]
        sizes = sorted({shapes[name][axis] for name, axis in axes}, reverse=True)
        previous = shapes
        for power in reversed(range(1, max(sizes, default=0).bit_length())):
            cap = 2**power
            capped = {
                size: max(cap * (4 - rank % 3) // 4, 2)
                for rank, size in enumerate(sizes)
                if size >= cap
            }
            trial = {name: list(shape) for name, shape in shapes.items()}
            for name, axis in axes:
                size = shapes[name][axis]
                trial[name][axis] = max(capped.get(size, size), floor[name][axis] if floor else 0)
            if (current := {name: tuple(shape) for name, shape in trial.items()}) != previous:
                yield current
            previous = current

    def _at(self, shapes: Shapes) -> _Estimate:
        key = repr(sorted(shapes.items()))
        if key not in self._estimates:
            proto = without_weights(self._model.proto)
            inline(proto, holding=lambda _: True)
            fix_input_sizes(proto.graph, (shapes, shapes))
            self._estimates[key] = self._estimate(open_view(Model(proto, self._model.folder)))
        return self._estimates[key]

    def _estimate(self, view: Graph) -> _Estimate:
        varying = {i.name for i in self._inputs}
        beyond: set[str] = set()  # the tensors that the start doesn't reach
        results: list[str] = []
        total = spent = left_out = 0
        for node in view.nodes:
            read, written = set(names_read(node.proto)), [v.name for v in node.outputs if v.name]
            if varying.isdisjoint(read):
                continue
            varying.update(written)
            flops = _flops(node)
            total += flops
            values = sum(_size(v) for v in (*node.inputs, *node.outputs) if v.name in varying)
            fits = spent + flops <= MAX_FLOPS and 4 * (values + _scores(node)) <= self._max_bytes
            if fits and beyond.isdisjoint(read):
                spent += flops
                if node.op in _LAYERS and node.inputs[1].name not in varying:
                    results.append(node.output.name)
            else:
                beyond.update(written)
                left_out += 1
        start = Start(
            frozenset(view.values.keys() - beyond),
            tuple(results[-_LAST_LAYERS:]),
            f"{len(view.nodes) - left_out:,} of {len(view.nodes):,} nodes",
        )
        return _Estimate(total, not left_out, sum(bool(node.fault) for node in view.nodes), start)


def _flops(node: Node) -> int:
    """A Loop's body counts once."""
    moved = sum(map(_size, node.outputs)) + _scores(node)
    inner = sum(_flops(each) for body in node.bodies for each in body.nodes)
    return 2 * _multiplications(node) + _FLOPS_PER_VALUE * moved + inner


def _multiplications(node: Node) -> int:
    if node.fault or len(node.inputs) < 2:
        return 0
    first, second = (value.shape or () for value in node.inputs[:2])
    match node.op:
        case "MatMul" | "MatMulInteger":
            return _size(node.output) * _product(first[-1:])
        case "Gemm":
            return _product(first) * _product((node.output.shape or ())[-1:])
        case "Conv":
            return _size(node.output) * _product(second[1:])
        case "ConvTranspose":
            return _product(first) * _product(second[1:])
        case "Attention":
            return 2 * _product(first) * _product(second[-2:-1])
        case "Einsum":
            terms = node.attrs["equation"].replace(" ", "").partition("->")[0].split(",")
            sizes: dict[object, int | str] = {}
            for term, value in zip(terms, node.inputs, strict=False):
                shape, (before, _, after) = value.shape or (), term.partition("...")
                unnamed = range(len(shape) - len(before) - len(after), 0, -1)
                sizes |= zip([*before, *unnamed, *after], shape, strict=False)
            return _product(sizes.values())
    return 0


def _scores(node: Node) -> int:
    """The size of the matrix that an Attention node holds as it runs."""
    if node.op != "Attention" or node.fault:
        return 0
    queries, keys = (value.shape or () for value in node.inputs[:2])
    heads = node.attrs.get("q_num_heads", 1) if len(queries) == 3 else 1
    return int(heads * _product(queries[:-1]) * _product(keys[-2:-1]))


def _size(value: Value) -> int:
    return _product(value.shape or ())


def _product(dims: Iterable[int | str]) -> int:
    """A size that inference can't find counts as 1. Too low an estimate only costs time."""
    return math.prod(dim for dim in dims if isinstance(dim, int))
