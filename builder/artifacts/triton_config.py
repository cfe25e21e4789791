"""Writes Triton's config.pbtxt for an engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from google.protobuf.text_encoding import CEscape

from trt_fuse.builder.common.profile import Profile, envelope
from trt_fuse.builder.trt.build_plan import Binding
from trt_fuse.errors import InputError

if TYPE_CHECKING:
    import onnx

# All that Triton's TensorRT backend takes.
_TYPES = {
    "bfloat16": "TYPE_BF16",
    "bool": "TYPE_BOOL",
    "float16": "TYPE_FP16",
    "float32": "TYPE_FP32",
    "int8": "TYPE_INT8",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "uint8": "TYPE_UINT8",
}


def config_text(name: str, bindings: Sequence[Binding], profiles: Sequence[Profile]) -> str:
    lines = [
        f"name: {_quoted(name)}",
        'backend: "tensorrt"',
        # Only the model's author knows whether requests may be joined along the first axis.
        "max_batch_size: 0",
    ]
    for binding in bindings:
        dims = _dims(binding, envelope(profiles))
        if not dims:
            raise _no_scalars(binding.name)
        if 0 in dims or binding.dtype not in _TYPES:
            raise InputError(
                f"Triton can't serve {binding.name!r}, which is {binding.dtype} {dims}. It takes "
                f"no empty axis, and only these types: {', '.join(_TYPES)}. Change the model."
            )
        lines += [
            "input {" if binding.is_input else "output {",
            f"  name: {_quoted(binding.name)}",
            f"  data_type: {_TYPES[binding.dtype]}",
            f"  dims: {dims}",
            *["  is_shape_tensor: true"] * binding.is_shape_tensor,
            "}",
        ]
    if profiles[1:]:  # Triton would use only the first. Given several, it picks for each request.
        numbers = ", ".join(f'"{number}"' for number in range(len(profiles)))
        lines += ["instance_group {", "  kind: KIND_GPU", f"  profile: [{numbers}]", "}"]
    return "\n".join(lines) + "\n"


def refuse_scalars(graph: onnx.GraphProto) -> None:
    """Refuses a scalar input or output now, since `config_text` would after a long build."""
    weights = {tensor.name for tensor in graph.initializer}
    for value in (*graph.input, *graph.output):
        tensor = value.type.tensor_type
        if tensor.HasField("shape") and not tensor.shape.dim and value.name not in weights:
            raise _no_scalars(value.name)


def _no_scalars(name: str) -> InputError:
    return InputError(
        f"Triton can't serve the scalar {name!r}. Export the model with that tensor of shape [1]."
    )


def _dims(binding: Binding, profile: Profile) -> list[int]:
    """Returns Triton's dims. An axis that the profile fixes gets its size, and others -1."""
    if not binding.is_input or binding.name not in profile.min:
        return list(binding.shape)
    sizes = zip(profile.min[binding.name], profile.max[binding.name], strict=True)
    return [low if low == high else -1 for low, high in sizes]


def _quoted(text: str) -> str:
    return f'"{CEscape(text, as_utf8=True)}"'
