"""Makes a model report a few numbers about each activation. All of them would not fit in memory."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx

from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.graph import Names
from trt_fuse.graph_passes.ir.load import all_names, standard_opset
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.view import copy_of

_SAMPLES = 1024  # about; a short tensor gives up to twice as many
_SAMPLED_ROWS = 32
_FIRST_OPSET_WITH_STEPS = 10


def with_summaries(
    model: Model,
    tensors: Collection[str],
    sampled: bool = False,
    row_lengths: Mapping[str, int] | None = None,
) -> tuple[Model, dict[str, str]]:
    """Returns the model and, in the order that it computes them, each tensor's summary by name.

    A summary is a vector: the minimum, the maximum and, if `sampled`, evenly spaced elements.
    With `row_lengths` it has evenly spaced whole rows instead, and inputs are summarized too.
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

    flat, zero, one, two = map(vector, (-1, 0, 1, 2))

    def spaced(values: str, count: int) -> str:
        size = op("Gather", op("Shape", values), zero)
        # Odd, so that it doesn't meet the same channel every time.
        step = op("Add", op("Mul", op("Div", size, vector(2 * count)), two), one)
        return op("Slice", values, zero, size, zero, step)

    def summarize(name: str) -> None:
        values = op("Reshape", name, flat)
        parts = [op("ReduceMin", values), op("ReduceMax", values)]
        if row_lengths:
            rows = op("Reshape", name, op("Concat", flat, vector(row_lengths[name]), axis=0))
            parts.append(op("Reshape", spaced(rows, _SAMPLED_ROWS), flat))
        elif sampled:
            parts.append(spaced(values, _SAMPLES))
        summaries[name] = op("Concat", *parts, axis=0)

    for name in (value.name for value in graph.input if value.name in (row_lengths or ())):
        summarize(name)
    for node in list(graph.node):
        nodes.append(node)
        for name in (name for name in node.output if name in tensors):
            summarize(name)
    arrange(graph.node, nodes)
    return model, summaries
