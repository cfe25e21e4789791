"""ctypes declarations for harness/c_api.cpp, and the TensorRT structs that it takes."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from trt_fuse.errors import TrtFuseError
from trt_fuse.plugins.library import compiled_file
from trt_fuse.plugins.spec import MAX_RANK

_DECLINED = 2


class PluginDeclined(TrtFuseError):
    """The plugin doesn't take its inputs in these types and formats."""


class TensorDescriptor(ctypes.Structure):
    _fields_ = (
        ("rank", c_int32),
        ("extents", c_int64 * MAX_RANK),
        ("type", c_int32),
        ("format", c_int32),
        ("scale", c_float),
    )


class Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class FieldCollection(ctypes.Structure):
    _fields_ = (("count", c_int32), ("fields", POINTER(Field)))


_Descriptors = POINTER(TensorDescriptor)
_Fields = POINTER(FieldCollection)
_Pointers = POINTER(c_void_p)
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "layer_create": (c_char_p, c_char_p, _Fields, _Descriptors, _Descriptors, c_size_t, _Pointers),
    "layer_destroy": (c_void_p,),
    "layer_describe": (c_void_p, POINTER(c_size_t), _Fields, POINTER(c_char_p)),
    "layer_set_shapes": (
        c_void_p,
        _Descriptors,
        c_size_t,
        POINTER(_Descriptors),
        POINTER(c_size_t),
    ),
    "layer_enqueue": (c_void_p, _Pointers, _Pointers, c_void_p, c_void_p),
    "memory_floor_variants": (POINTER(c_int32),),
    "memory_floor": (c_void_p, c_void_p, c_size_t, c_size_t, c_int32, c_void_p),
}


def call(function: str, *arguments: Any) -> None:
    """Calls `trt_fuse_<function>`, and raises the error that it reports."""
    if status := getattr(_library(), f"trt_fuse_{function}")(*arguments):
        message = _library().trt_fuse_host_error().decode(errors="replace")
        raise (PluginDeclined if status == _DECLINED else TrtFuseError)(message)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(compiled_file("libtrt_fuse_host.so")))
    library.trt_fuse_host_error.restype = c_char_p
    for function, parameters in _PARAMETERS.items():
        getattr(library, f"trt_fuse_{function}").argtypes = parameters
    return library
