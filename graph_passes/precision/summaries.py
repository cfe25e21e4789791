"""Makes a model report a few numbers about each activation. All of them would not fit in memory."""

from collections.abc import Collection

import numpy as np
import onnx

from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.graph import Names
from trt_fuse.graph_passes.ir.load import all_names, standard_opset
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.view import copy_of

_SAMPLES = 2048
_FIRST_OPSET_WITH_STEPS = 10


def with_summaries(
    model: Model, tensors: Collection[str], sampled: bool = False
) -> tuple[Model, dict[str, str]]:
    """Returns the model and, in the order that it computes them, each tensor's summary by name.

    A summary is a vector: the minimum, the maximum and, if `sampled`, evenly spaced elements.
    """
    model = copy_of(model)
    graph = model.proto.graph
    sampled = sampled and standard_opset(model.proto.opset_import) >= _FIRST_OPSET_WITH_STEPS
    names, nodes, summaries = Names(all_names(graph)), [], {}

    def op(kind: str, *inputs: str, **attributes: object) -> str:
        result = names.fresh("summary")
        nodes.append(onnx.helper.make_node(kind, inputs, [result], **attributes))  # type: ignore[arg-type]
        return result

    def vector(number: int) -> str:
        return op("Constant", value=onnx.numpy_helper.from_array(np.array([number], np.int64)))

    flat, zero, one, two, samples = map(vector, (-1, 0, 1, 2, _SAMPLES))
    for node in list(graph.node):
        nodes.append(node)
        for name in (name for name in node.output if name in tensors):
            values = op("Reshape", name, flat)
            parts = [op("ReduceMin", values), op("ReduceMax", values)]
            if sampled:
                size = op("Shape", values)
                # Odd, so that it doesn't meet the same channel every time.
                step = op("Add", op("Mul", op("Div", size, samples), two), one)
                parts.append(op("Slice", values, zero, size, zero, step))
            summaries[name] = op("Concat", *parts, axis=0)
    arrange(graph.node, nodes)
    return model, summaries
