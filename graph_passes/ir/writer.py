"""Adds standard ONNX nodes to a graph, in the form that its opset requires."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.inference import infer, schema_of
from trt_fuse.graph_passes.ir.inline import rename


class Writer:
    """Adds nodes, named after `anchor`. `commit` drops those that nothing reads."""

    def __init__(self, graph: Graph, anchor: Node, inputs_ready_after: int = -1) -> None:
        self.opset = graph.context.opset
        self._graph = graph
        self._anchor = anchor
        self._inputs_ready_after = inputs_ready_after
        self._unbound: set[Value] = set()
        self._after_plugin: set[Value] = set()

    def node(
        self, op: str, inputs: Sequence[Value], outputs: int = 1, domain: str = "", **attrs: Any
    ) -> Node:
        proto = onnx.helper.make_node(op, [], [op] * outputs, domain=domain, **attrs)
        node = self._add(proto, inputs)
        if node.fault:
            raise InputError(
                f"Node {self._anchor.label!r} ({self._anchor.proto.op_type}) can't be rewritten, "
                f"as {op} rejects its operands: {node.fault}. Check their types and shapes."
            )
        return node

    def copy(self, node: Node, inputs: Sequence[Value], **changes: Any) -> Node:
        """Adds a node like `node`, with other inputs and with the attributes in `changes`."""
        kept = [attribute for attribute in node.proto.attribute if attribute.name not in changes]
        proto = onnx.helper.make_node(
            node.proto.op_type, [], node.proto.output, domain=node.domain, **changes
        )
        proto.attribute.extend(kept)
        return self._add(proto, inputs)

    def _add(self, proto: onnx.NodeProto, inputs: Sequence[Value]) -> Node:
        """Names `proto` and those of its outputs that aren't omitted, and infers their types."""
        names = self._graph.context.names
        proto.name = names.fresh(f"{self._anchor.label}/{proto.op_type}")
        results = [
            Value(output and names.fresh(f"{proto.name}_output_{index}"))
            for index, output in enumerate(proto.output)
        ]
        proto.input[:] = [value.name for value in inputs]
        proto.output[:] = [value.name for value in results]
        node = Node(proto, list(inputs), results)
        infer(node, self._graph.context)
        self._graph.added.append(node)
        self._unbound.update(results)
        if proto.domain or not self._after_plugin.isdisjoint(inputs):
            self._after_plugin.update(results)
        return node

    def op(self, op: str, *inputs: Value, **attrs: Any) -> Value:
        return self.node(op, inputs, **attrs).output

    def constant(self, values: Any, dtype: int) -> Value:
        array = np.asarray(values, onnx.helper.tensor_dtype_to_np_dtype(dtype))
        return self.op("Constant", value=onnx.numpy_helper.from_array(array))

    def ints(self, values: Any) -> Value:
        return self.constant(values, dtypes.INT64)

    def cast(self, value: Value, dtype: int) -> Value:
        return value if value.dtype == dtype else self.op("Cast", value, to=dtype)

    def reshape(self, value: Value, shape: Sequence[Any]) -> Value:
        return value if value.shape == tuple(shape) else self.op("Reshape", value, self.ints(shape))

    def along(self, op: str, value: Value, axes: Sequence[int], **attrs: Any) -> Value:
        """Adds a reduction, Squeeze or Unsqueeze, with `axes` as an attribute or an input."""
        schema = schema_of(op, self.opset)
        if schema is not None and "axes" in schema.attributes:
            return self.op(op, value, axes=list(axes), **attrs)
        return self.op(op, value, self.ints(axes), **attrs)

    def size(self, value: Value, axis: int) -> Value:
        """Returns one dimension of `value`, as an INT64 scalar."""
        if value.shape is not None and isinstance(value.shape[axis], int):
            return self.ints(value.shape[axis])
        return self.op("Gather", self.op("Shape", value), self.ints(axis))

    def repeat(self, node: Node, source: Value) -> Value:
        """Adds a copy of `node` that reads `source` in place of its first input."""
        attrs = {attribute.name: node.attrs[attribute.name] for attribute in node.proto.attribute}
        return self.op(node.op, source, *node.inputs[1:], **attrs)

    def initializers(self, body: Graph) -> dict[str, Value]:
        """Writes a body's initializers as Constant nodes, for its copies to share."""
        proto = body.proto
        return {t.name: self.op("Constant", value=t) for t in proto.initializer} | {
            t.values.name: self.op("Constant", sparse_value=t) for t in proto.sparse_initializer
        }

    def inline(self, body: Graph, given: Mapping[str, Value]) -> list[Value]:
        """Copies the nodes of an If, Loop or SequenceMap body, and returns the body's results.

        `given` stands for its inputs and initializers. The copies' types are not inferred.
        """
        outer = {value.name: self._graph.values[value.name] for value in body.captured} | {**given}
        copy = onnx.GraphProto(node=[node.proto for node in body.nodes], output=body.proto.output)
        scope = ChainMap({name: value.name for name, value in outer.items()}, {"": ""})
        rename(copy, scope, self._anchor.label, self._graph.context.names)
        values = {value.name: value for value in outer.values()} | {"": Value("")}
        for proto in copy.node:
            outputs = [Value(name) for name in proto.output]
            self._graph.added.append(Node(proto, [values[name] for name in proto.input], outputs))
            values.update((value.name, value) for value in outputs if value.name)
        # A nested body reads tensors by name, so `replace` must not rename any of these.
        self._unbound.difference_update(values.values())
        return [values[output.name] for output in copy.output]

    def replace(self, old: Value, new: Value) -> None:
        """Gives `new` the name of `old`, so that every reader of that, anywhere, reads `new`."""
        if new not in self._unbound:
            new = self.op("Identity", new)
        self._unbound.remove(new)
        self._graph.replaced.add(old)
        new.name = old.name

    def replace_outputs(self, node: Node, results: Sequence[Value], strict: bool = True) -> None:
        """Replaces each output of `node` that isn't omitted. `strict` needs a result for each."""
        for old, new in zip(node.outputs, results, strict=strict):
            if old.name:
                self.replace(old, new)

    def move_shape_readers(self, old: Value, substitute: Value) -> None:
        """Redirects the Shape and Size nodes on `old` to `substitute`, of the same shape."""
        readers, old.shape_readers = old.shape_readers, []
        for reader in readers:
            # The plugin's own inputs may be computed from an earlier reader.
            if substitute not in self._after_plugin or reader.position > self._inputs_ready_after:
                self.replace(reader.output, self.repeat(reader, substitute))

    def redirect_shape_readers(self, nodes: Sequence[Node], *substitutes: Value) -> None:
        """Calls `move_shape_readers` on each output of `nodes` that a substitute fits."""
        for value in (value for node in nodes for value in node.outputs if value.shape is not None):
            if substitute := next((v for v in substitutes if v.shape == value.shape), None):
                self.move_shape_readers(value, substitute)

    def rebuild_shape_readers(
        self, old: Value, sources: Sequence[Value], places: Sequence[int]
    ) -> None:
        """Recomputes the Shape and Size nodes on `old` from the shapes of `sources`.

        `places` index those shapes, concatenated. The sources must not depend on those nodes.
        """
        readers, old.shape_readers = old.shape_readers, []
        for reader in readers:
            wanted = places[reader.attrs.get("start", 0) : reader.attrs.get("end")]
            known = self.op("Concat", *(self.op("Shape", source) for source in sources), axis=0)
            sizes = self.op("Gather", known, self.ints(wanted))
            if reader.op == "Size":
                sizes = self.op("ReduceProd", sizes, keepdims=0)
            self.replace(reader.output, sizes)
