"""Compares an engine's recorded inputs and outputs with a model's."""

from collections.abc import Iterator, Sequence

import onnx

from trt_fuse.builder.common.signature import model_inputs, spell_shape
from trt_fuse.builder.trt.build_plan import Binding
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.view import open_view

# The types that an engine takes and returns as the model declares them. The parser changes others.
_KEPT_TYPES = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")
_ENGINE_TYPES = {name: name for name in _KEPT_TYPES} | {"float64": "float32"}


def require_bindings_of(model: Model, bindings: Sequence[Binding]) -> None:
    """Refuses an engine whose tensors show that it was built from another model."""
    if difference := next(_differences(model, bindings), None):
        raise InputError(
            f"The engine was built from another model: {difference}. "
            "Pass the model that it was built from."
        )


def _differences(model: Model, bindings: Sequence[Binding]) -> Iterator[str]:
    graph = model.proto.graph
    sides = {
        "input": [value.name for value in model_inputs(graph)],
        "output": [value.name for value in graph.output],
    }
    values = open_view(model).values
    for side, names in sides.items():
        bound = {b.name: b for b in bindings if b.is_input == (side == "input")}
        if bound.keys() != set(names):
            yield f"its {side}s are {_listed(list(bound))}, and the model's are {_listed(names)}"
            continue
        for name, binding in bound.items():
            if declared := _conflicting_type(values[name], binding):
                shape = spell_shape(None if size < 0 else size for size in binding.shape)
                yield f"its {side} {name!r} is {binding.dtype} {shape}, and the model's {declared}"


def _conflicting_type(value: Value, binding: Binding) -> str | None:
    """Spells the tensor's type and shape if the binding can't be that tensor."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.dtype).name if value.dtype else "tensor"
    shape = tuple(dims.unknown() if size < 0 else size for size in binding.shape)
    is_retyped = _ENGINE_TYPES.get(dtype, binding.dtype) != binding.dtype
    if is_retyped or dims.conflict(value.shape, shape):
        return f"is {dtype} {dims.describe(value.shape)}"
    return None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "none"
