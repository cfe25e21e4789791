"""A model's inputs, with their types and declared shapes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from trt_fuse.builder.common.shapes import Shape
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.axis_names import axis_name

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ModelInput:
    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | str | None, ...]  # a size, a name shared between inputs, or anything

    @property
    def is_dynamic(self) -> bool:
        return not all(isinstance(dim, int) for dim in self.dims)

    def accepts(self, shape: Shape) -> bool:
        return len(shape) == len(self.dims) and all(
            dim == size for dim, size in zip(self.dims, shape, strict=True) if isinstance(dim, int)
        )


def model_inputs(graph: onnx.GraphProto) -> list[ModelInput]:
    """Lists a graph's inputs, without the initializers that older exporters add to them."""
    weights = {tensor.name for tensor in graph.initializer}
    return [_model_input(value) for value in graph.input if value.name not in weights]


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # BF16 is no subtype of np.floating


def _model_input(value: onnx.ValueInfoProto) -> ModelInput:
    tensor = value.type.tensor_type
    if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes() - {onnx.TensorProto.STRING}:
        raise InputError(
            f"Input {value.name!r} is not a tensor of numbers, and TensorRT takes nothing else. "
            "Export the model with tensors as its inputs."
        )
    if not tensor.HasField("shape"):
        raise InputError(
            f"Input {value.name!r} declares no shape, and TensorRT needs its rank. "
            "Export the model with a shape for each input; its sizes may be dynamic."
        )
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else axis_name(dim)
        for dim in tensor.shape.dim
    )
    return ModelInput(value.name, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), dims)
