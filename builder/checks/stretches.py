"""Cuts a graph into stretches that run one after another, each with only its own weights."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from trt_fuse.graph_passes.io.proto_walk import all_tensors
from trt_fuse.graph_passes.ir.inline import called_functions
from trt_fuse.graph_passes.ir.order import names_read, producers_of, with_dependencies

# Both count values. A model is large from 1 GiB in FP32, and a stretch holds 128 MiB of that.
LARGE_MODEL = 2**28
STRETCH = 2**25


def weight_count(proto: onnx.ModelProto) -> int:
    return sum(math.prod(tensor.dims) for tensor in all_tensors(proto))


def is_large(proto: onnx.ModelProto) -> bool:
    return weight_count(proto) >= LARGE_MODEL


@dataclass(frozen=True)
class Stretch:
    nodes: list[onnx.NodeProto]
    inputs: list[str]  # of the model, or from earlier stretches
    weights: list[str]
    outputs: list[str]  # those that are wanted, and those that later stretches read
    last_reads: list[str]  # the inputs and outputs that no later stretch needs


class Cutter:
    """What is computed from weights alone, such as a Cast, is repeated in each stretch that reads
    it. So only activations pass from one stretch to the next."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        graph = proto.graph
        self._proto = proto
        self._dense = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self._sizes = {n: math.prod(t.dims) for n, t in (self._dense | self._sparse).items()}
        self._inputs = {value.name: value for value in graph.input}
        self._declared = {value.name: value for value in (*graph.value_info, *graph.output)}
        self._producers = producers_of(graph.node)
        self._nodes = with_dependencies(graph.node, self._producers)
        self._from_weights: dict[str, onnx.NodeProto] = {}
        for node in self._nodes:
            if all(name in self._sizes or name in self._from_weights for name in names_read(node)):
                self._from_weights |= producers_of([node])

    def cut(self, wanted: Collection[str]) -> list[Stretch]:
        """Returns the stretches that compute `wanted`, without the nodes that they don't need."""
        wanted = dict.fromkeys(wanted)
        stretches: list[Stretch] = []
        read_later: set[str] = set()
        # The last stretch gives the wanted tensors that no node computes.
        given = [name for name in wanted if name not in self._producers]
        for nodes in reversed(list(self._groups(wanted))):
            made = producers_of(nodes)
            read = dict.fromkeys([*given, *(n for node in nodes for n in names_read(node))])
            inputs = [name for name in read if name not in made and name not in self._sizes]
            weights = [name for name in read if name in self._sizes]
            outputs = [*given, *(name for name in made if name in wanted or name in read_later)]
            last_reads = [
                name for name in dict.fromkeys(inputs + outputs) if name not in read_later
            ]
            stretches.append(Stretch(nodes, inputs, weights, outputs, last_reads))
            read_later.update(inputs)
            given = []
        return stretches[::-1]

    def model_of(self, stretch: Stretch, types: Mapping[str, onnx.TypeProto]) -> onnx.ModelProto:
        """`types` are those of the tensors that come from earlier stretches."""
        whole, outputs = self._proto, set(stretch.outputs)
        graph = onnx.GraphProto(name=whole.graph.name, node=stretch.nodes)
        graph.initializer.extend(self._dense[n] for n in stretch.weights if n in self._dense)
        graph.sparse_initializer.extend(
            self._sparse[n] for n in stretch.weights if n in self._sparse
        )
        graph.input.extend(
            self._inputs.get(name) or onnx.ValueInfoProto(name=name, type=types[name])
            for name in stretch.inputs
        )
        graph.input.extend(self._inputs[name] for name in stretch.weights if name in self._inputs)
        graph.output.extend(
            self._declared.get(name) or onnx.ValueInfoProto(name=name) for name in stretch.outputs
        )
        inner = (name for name in producers_of(stretch.nodes) if name not in outputs)
        graph.value_info.extend(self._declared[name] for name in inner if name in self._declared)
        return onnx.ModelProto(
            ir_version=whole.ir_version,
            opset_import=whole.opset_import,
            functions=called_functions(stretch.nodes, whole.functions).values(),
            graph=graph,
        )

    def _groups(self, wanted: Collection[str]) -> Iterator[list[onnx.NodeProto]]:
        """Yields the nodes of each stretch. One node's weights may exceed a stretch's share."""
        ends = (self._producers[name] for name in wanted if name in self._producers)
        needed = {id(node) for node in with_dependencies(ends, self._producers)}
        group: dict[int, onnx.NodeProto] = {}
        held = 0
        for node in self._nodes:
            is_weight = any(name in self._from_weights for name in node.output)
            if id(node) not in needed or (is_weight and not any(n in wanted for n in node.output)):
                continue
            nodes = with_dependencies([node], self._from_weights)
            size = self._weight_count([each for each in nodes if id(each) not in group])
            if held and size and held + size > STRETCH:
                yield list(group.values())
                group, held, size = {}, 0, self._weight_count(nodes)
            group |= {id(each): each for each in nodes}
            held += size
        yield list(group.values())

    def _weight_count(self, nodes: Sequence[onnx.NodeProto]) -> int:
        return sum(self._sizes.get(name, 0) for node in nodes for name in names_read(node))


def parse_type(text: str, rank: int | None = None) -> onnx.TypeProto:
    """Reads a type as ONNX Runtime names it, such as "seq(tensor(float))"."""
    kind, inner = text.removesuffix(")").split("(", 1)
    if kind == "tensor":
        element = onnx.TensorProto.DataType.Value(inner.upper())
        return onnx.helper.make_tensor_type_proto(element, None if rank is None else [None] * rank)
    return onnx.helper.make_sequence_type_proto(parse_type(inner))
