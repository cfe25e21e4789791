"""Converts a Resize's scales to FP32. ONNX Runtime's FP16 converter may leave them in FP16."""

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Fix, Stage, rewrite, rule

_FIRST_OPSET_WITH_ROI = 11


@rule("resize_scales", ["Resize", "Upsample"], Stage.VALID_ONNX, takes_invalid_nodes=True)
def resize_scales(graph: Graph, node: Node, _: ProfileShapes) -> Fix | None:
    index = 2 if node.op == "Resize" and graph.context.opset >= _FIRST_OPSET_WITH_ROI else 1
    scales = node.input(index)
    if scales is None or scales.dtype not in (dtypes.FP16, dtypes.BF16, dtypes.FP64):
        return None

    def write(writer: Writer) -> list[Value]:
        inputs = list(node.inputs)
        if scales.constant is None:
            inputs[index] = writer.cast(scales, dtypes.FP32)
        else:
            inputs[index] = writer.constant(scales.constant, dtypes.FP32)
        return writer.copy(node, inputs).outputs

    fault = f"has {dtypes.name(scales.dtype)} scales, which ONNX doesn't allow"
    return rewrite(graph, node, f"{fault}. Converted them to FP32.", write)
