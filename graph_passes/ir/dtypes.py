"""ONNX element types."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

UNKNOWN: int = TensorProto.UNDEFINED
FP8: int = TensorProto.FLOAT8E4M3FN
FP16: int = TensorProto.FLOAT16
BF16: int = TensorProto.BFLOAT16
FP32: int = TensorProto.FLOAT
FP64: int = TensorProto.DOUBLE
INT32: int = TensorProto.INT32
INT64: int = TensorProto.INT64
BOOL: int = TensorProto.BOOL

PLUGIN_FLOATS = (FP32, FP16, BF16)
FLOATS = (*PLUGIN_FLOATS, FP64)
INDICES = (INT32, INT64)
SIGNED = (TensorProto.INT8, TensorProto.INT16, *INDICES)
UNSIGNED = (TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64)
INTEGERS: tuple[int, ...] = (*SIGNED, *UNSIGNED)
NUMERIC = (*FLOATS, *INTEGERS, BOOL)

_WIDER = {FP16: (FP32, FP64), BF16: (FP32, FP64), FP32: (FP64,), INT32: (INT64,)}


def holds(wide: int, narrow: int) -> bool:
    """Whether a Cast from `narrow` to `wide` changes no value."""
    return (wide == narrow != UNKNOWN) or wide in _WIDER.get(narrow, ())


def common_float(types: list[int]) -> int | None:
    """The narrowest floating-point type that holds all of `types`, if there is one."""
    return next((t for t in (FP16, BF16, FP32, FP64) if all(holds(t, u) for u in types)), None)


def to_numpy(dtype: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(dtype))


def name(dtype: int) -> str:
    return str(TensorProto.DataType.Name(dtype)) if dtype in _NAMED else f"type {dtype}"


_NAMED = frozenset(TensorProto.DataType.values())
