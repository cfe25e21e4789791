"""The repair: replaces each of ONNX Runtime's operators by its definition."""

from functools import partial

from trt_fuse.graph_passes.ir.graph import Fault, Graph, Node
from trt_fuse.graph_passes.ir.inference import schema_of
from trt_fuse.graph_passes.repairs.onnx_runtime.definitions import OPSETS, try_out, write
from trt_fuse.graph_passes.repairs.onnx_runtime.formula import DEFINITIONS
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rule


@rule("onnx_runtime_ops", DEFINITIONS)
def onnx_runtime_ops(graph: Graph, node: Node, _: ProfileShapes) -> Fix | Decline | None:
    opset = graph.context.opset
    if schema_of(node.op, opset):
        return None  # LayerNormalization, from opset 17
    for candidate in (opset, *(newer for newer in OPSETS if newer > opset)):
        try:
            try_out(node, candidate)
        except Fault as fault:
            reason = str(fault)
        else:
            description = (
                f"Node {node.label!r} ({node.proto.op_type}) is one of ONNX Runtime's own "
                "operators. Wrote it with standard ones."
            )
            return Fix(description, partial(_replace, graph, node), min_opset=candidate)
    return Decline(f"{reason}; use the model from before ONNX Runtime optimized it")


def _replace(graph: Graph, node: Node) -> None:
    writer, results = write(graph, node, node.inputs)
    writer.replace_outputs(node, results, strict=False)
