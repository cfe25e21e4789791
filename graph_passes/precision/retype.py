"""Gives chosen nodes 16-bit operands and results, with a Cast wherever two types meet."""

from collections.abc import Collection, Mapping

import onnx

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.precision.formats import Format
from trt_fuse.graph_passes.precision.policy import changes_type


def retype(
    graph: Graph,
    narrow: Collection[Node],
    constants: Mapping[str, onnx.TensorProto],
    target: Format,
) -> list[onnx.TensorProto]:
    """Edits the graph's proto. Returns the constants whose values are yet to be converted.

    Tensors keep their names, so that a check can compare them with the original's.
    """
    stored = {name for name in constants if _only_read_narrow(graph.values[name], narrow)}
    editor = _Editor(graph, target, stored)
    for node in graph.nodes:
        editor.add(node, node in narrow)
    arrange(graph.proto.node, editor.nodes)
    for declared in (*graph.proto.value_info, *graph.proto.input):  # some list weights as inputs
        if editor.holders.get((declared.name, target.onnx_type)) == declared.name:
            declared.type.tensor_type.elem_type = target.onnx_type
    return [tensor for name, tensor in constants.items() if name in stored]


def _only_read_narrow(value: Value, narrow: Collection[Node]) -> bool:
    uses = [(n, i) for n in value.readers for i, read in enumerate(n.inputs) if read is value]
    return (
        bool(uses)
        and not value.escapes
        and all(n in narrow and changes_type(n, i) for n, i in uses)
    )


class _Editor:
    def __init__(self, graph: Graph, target: Format, stored: Collection[str]) -> None:
        self._names = graph.context.names
        self._target = target
        self.nodes: list[onnx.NodeProto] = []
        # From a tensor of the original and a type, to the tensor that holds it in that type.
        self.holders = {(name, target.onnx_type): name for name in stored}

    def add(self, node: Node, is_narrow: bool) -> None:
        for index, value in enumerate(node.inputs):
            if value.dtype == dtypes.FP32 and node.op not in ("Shape", "Size"):
                reads_narrow = is_narrow and changes_type(node, index)
                node.proto.input[index] = self._read(value.name, reads_narrow)
        self.nodes.append(node.proto)
        if is_narrow:
            self._narrow_results(node)

    def _narrow_results(self, node: Node) -> None:
        narrow = self._target.onnx_type
        for attribute in node.proto.attribute:
            if (node.op, attribute.name) == ("Cast", "to"):
                attribute.i = narrow
        for index, value in enumerate(node.outputs):
            if value.dtype != dtypes.FP32 or not value.name:
                continue
            result = value.name
            if value.escapes:  # the caller, or the body of an If or a Loop, expects FP32 there
                result = node.proto.output[index] = self._names.fresh(
                    f"{result}_{self._target.name}"
                )
                self._cast(result, value.name, dtypes.FP32)
                self.holders[value.name, dtypes.FP32] = value.name
            self.holders[value.name, narrow] = result

    def _read(self, name: str, narrow: bool) -> str:
        dtype = self._target.onnx_type if narrow else dtypes.FP32
        is_held_narrow = self.holders.get((name, self._target.onnx_type)) == name
        if narrow == is_held_narrow:
            return name
        if (name, dtype) not in self.holders:
            suffix = self._target.name if narrow else "fp32"
            self.holders[name, dtype] = self._names.fresh(f"{name}_{suffix}")
            self._cast(name, self.holders[name, dtype], dtype)
        return self.holders[name, dtype]

    def _cast(self, source: str, result: str, dtype: int) -> None:
        name = self._names.fresh(f"{result}_cast")
        self.nodes.append(onnx.helper.make_node("Cast", [source], [result], name, to=dtype))
