"""Tells the name of a dynamic axis from a placeholder such as "-1", "?" or "None".

ONNX and TensorRT take axes of one name to be equal, but some exporters give every dynamic axis the
same placeholder.
"""

import re
from collections.abc import Iterator

import onnx

from trt_fuse.graph_passes.io.proto_walk import model_bodies

_PLACEHOLDER = re.compile(
    r"[\W_]*(-\d+|none|null|nil|nan|n/a|unk|unknown|undefined|dyn|dynamic|any)?[\W_]*",
    re.IGNORECASE,
)


def axis_name(dim: onnx.TensorShapeProto.Dimension) -> str | None:
    """Returns the name of an axis, or None if it has none or only a placeholder."""
    return None if is_placeholder(dim.dim_param) else str(dim.dim_param)


def is_placeholder(name: str) -> bool:
    return _PLACEHOLDER.fullmatch(name[:100]) is not None


def clear_placeholders(model: onnx.ModelProto) -> None:
    """Makes every axis anonymous that has a placeholder for its name, or a negative size."""
    for value in _declared_values(model):
        for dim in _axes(value.type):
            if dim.dim_value < 0 or (dim.HasField("dim_param") and axis_name(dim) is None):
                dim.ClearField("value")


def _declared_values(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in (model.graph, *model_bodies(model)):
        yield from (*graph.input, *graph.output, *graph.value_info)
    for function in model.functions:
        yield from function.value_info


def _axes(declared: onnx.TypeProto) -> Iterator[onnx.TensorShapeProto.Dimension]:
    match kind := declared.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            yield from getattr(declared, kind).shape.dim
        case "sequence_type" | "optional_type":
            yield from _axes(getattr(declared, kind).elem_type)
        case "map_type":
            yield from _axes(declared.map_type.value_type)
