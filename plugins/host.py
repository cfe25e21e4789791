"""Runs a plugin through its IPluginV3 interface, in TensorRT's order, without TensorRT."""

import ctypes
import enum
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from trt_fuse.errors import InputError
from trt_fuse.plugins.harness import host_api
from trt_fuse.plugins.library import library_path
from trt_fuse.plugins.spec import MAX_RANK

Attributes = Mapping[str, Any]

# The values of TensorRT's DataType and PluginFieldType.
_DATA_TYPES: dict[np.dtype[Any], int] = {
    np.dtype(np.float32): 0,
    np.dtype(np.float16): 1,
    np.dtype(np.int32): 3,
    np.dtype(ml_dtypes.float8_e4m3fn): 6,
    np.dtype(ml_dtypes.bfloat16): 7,
    np.dtype(np.int64): 8,
}
_FIELD_TYPES: dict[np.dtype[Any], int] = {
    np.dtype(np.float32): 1,
    np.dtype(np.float64): 2,
    np.dtype(np.int32): 5,
    np.dtype("S1"): 6,
    np.dtype(np.int64): 10,
}


class Format(enum.IntEnum):
    """TensorRT's TensorFormat."""

    LINEAR = 0
    HWC8 = 2


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's shape, type and format. The shape is the logical one, whatever the format."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    format: Format = Format.LINEAR

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of its memory. In HWC8, the third axis from the end is padded and put last."""
        if self.format == Format.LINEAR:
            return self.shape
        *batch, channels, height, width = self.shape
        return (*batch, height, width, -(-channels // 8) * 8)

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize


class Layer:
    """A plugin that has been built, serialized, loaded again and attached to a context.

    `inputs` are the largest that it will get. With `smallest_inputs`, the extents that differ are
    dynamic. Raises PluginDeclined if the plugin doesn't take these types and formats.
    """

    outputs: list[TensorSpec]

    def __init__(
        self,
        op: str,
        attributes: Attributes,
        inputs: Sequence[TensorSpec],
        smallest_inputs: Sequence[TensorSpec] | None = None,
        library: Path | None = None,
    ) -> None:
        if smallest_inputs is not None and len(smallest_inputs) != len(inputs):
            raise InputError("smallest_inputs must have one entry for each input.")
        values = {name: _field_value(name, value) for name, value in attributes.items()}
        self._handle = ctypes.c_void_p()
        host_api.call(
            "layer_create",
            os.fsencode(library or library_path()),
            op.encode(),
            _field_collection(values),
            _descriptors(smallest_inputs or inputs),
            _descriptors(inputs),
            len(inputs),
            self._handle,
        )
        weakref.finalize(self, host_api.call, "layer_destroy", self._handle)

        size, fields, cache_id = ctypes.c_size_t(), host_api.FieldCollection(), ctypes.c_char_p()
        host_api.call("layer_describe", self._handle, size, fields, cache_id)
        self.workspace_bytes = size.value
        self.serialized_fields = dict(map(_read_field, fields.fields[: fields.count]))
        self.timing_cache_id = (cache_id.value or b"").decode()
        self.set_shapes(inputs)

    def set_shapes(self, inputs: Sequence[TensorSpec]) -> None:
        """Prepares for inputs of these shapes, and updates `outputs`."""
        outputs, count = ctypes.POINTER(host_api.TensorDescriptor)(), ctypes.c_size_t()
        described = _descriptors(inputs)
        host_api.call("layer_set_shapes", self._handle, described, len(inputs), outputs, count)
        self.inputs = list(inputs)
        self.outputs = [_spec(descriptor) for descriptor in outputs[: count.value]]

    def enqueue(
        self, inputs: Sequence[int], outputs: Sequence[int], workspace: int, stream: int
    ) -> None:
        """Launches the plugin. All arguments are device addresses, but for the stream's handle."""
        if (len(inputs), len(outputs)) != (len(self.inputs), len(self.outputs)):
            raise InputError(
                f"The layer has {len(self.inputs)} inputs and {len(self.outputs)} outputs."
            )
        addresses = [(ctypes.c_void_p * len(side))(*side) for side in (inputs, outputs)]
        host_api.call("layer_enqueue", self._handle, *addresses, workspace, stream)


def _field_value(name: str, value: Any) -> np.ndarray[Any, Any]:
    """Converts an attribute as TensorRT's ONNX parser does. NumPy values keep their type."""
    if isinstance(value, str):
        return np.frombuffer(value.encode() + b"\0", "S1")
    if type(value) is float:
        value = np.float32(value)
    elif isinstance(value, int) and -(2**31) <= value < 2**31:
        value = np.int32(value)
    array = np.ascontiguousarray(value)
    if array.dtype not in _FIELD_TYPES:
        raise InputError(f"Attribute {name!r} must be an integer, a float or a string.")
    return array


def _field_collection(values: Mapping[str, np.ndarray[Any, Any]]) -> host_api.FieldCollection:
    fields = [
        host_api.Field(name.encode(), array.ctypes.data, _FIELD_TYPES[array.dtype], array.size)
        for name, array in values.items()
    ]
    return host_api.FieldCollection(len(fields), (host_api.Field * len(fields))(*fields))


def _read_field(field: host_api.Field) -> tuple[str, Any]:
    dtype = _key_of(field.type, _FIELD_TYPES)
    data = ctypes.string_at(field.data, field.length * dtype.itemsize)
    value = data.rstrip(b"\0").decode() if dtype.kind == "S" else np.frombuffer(data, dtype)[0]
    return field.name.decode(), value


def _descriptors(specs: Sequence[TensorSpec]) -> ctypes.Array[host_api.TensorDescriptor]:
    for spec in specs:
        if spec.dtype not in _DATA_TYPES or len(spec.shape) > MAX_RANK:
            raise host_api.PluginDeclined(
                f"No plugin takes a {spec.dtype} tensor with {len(spec.shape)} axes."
            )
    descriptors = [
        host_api.TensorDescriptor(len(s.shape), tuple(s.shape), _DATA_TYPES[s.dtype], s.format, 1)
        for s in specs
    ]
    return (host_api.TensorDescriptor * len(specs))(*descriptors)


def _spec(descriptor: host_api.TensorDescriptor) -> TensorSpec:
    shape = tuple(descriptor.extents[: descriptor.rank])
    return TensorSpec(shape, _key_of(descriptor.type, _DATA_TYPES), Format(descriptor.format))


def _key_of(code: int, codes: Mapping[np.dtype[Any], int]) -> np.dtype[Any]:
    return next(dtype for dtype, candidate in codes.items() if candidate == code)
