"""Tells cross attention to a prompt from the attention of a sequence to itself."""

from collections.abc import Sequence

from trt_fuse.graph_passes.ir.graph import Graph, Value


class InputTracer:
    """Knows which of a graph's inputs each tensor's elements are computed from."""

    def __init__(self, graph: Graph) -> None:
        weights = {tensor.name for tensor in graph.proto.initializer}
        given = [graph.values[x.name] for x in graph.proto.input if x.name not in weights]
        given += (x for x in graph.captured if graph.initializer(x) is None)
        self._bits = {value: 1 << index for index, value in enumerate(given)}
        for node in graph.nodes:
            if node.op not in ("Shape", "Size"):
                bits = self._inputs_of((*node.inputs, *node.captures))
                self._bits.update(dict.fromkeys(node.outputs, bits))

    def is_prompt(self, keys: Sequence[Value], queries: Sequence[Value]) -> bool:
        """Whether the model computes the keys, and without some input that the queries need."""
        is_computed = all(value.producer for value in keys)
        return is_computed and bool(self._inputs_of(queries) & ~self._inputs_of(keys))

    def _inputs_of(self, values: Sequence[Value]) -> int:
        bits = 0
        for value in values:
            bits |= self._bits.get(value, 0)
        return bits
