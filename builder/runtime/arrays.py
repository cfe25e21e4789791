"""Reads and creates arrays of NumPy, PyTorch, CuPy and PyCUDA. It imports only NumPy."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of BF16 and FP8)
import numpy as np

from trt_fuse.builder.common.shapes import Shape
from trt_fuse.builder.runtime.cuda import DEFAULT_STREAM
from trt_fuse.errors import InputError


@dataclass(frozen=True)
class View:
    """An array's memory, dense and in C order."""

    owner: Any  # keeps the memory alive; a NumPy array if it is on the host
    address: int
    shape: Shape
    dtype: np.dtype[Any]
    on_device: bool
    stream: int | None = None  # where its library is working on it, if the library says

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def overlaps(self, other: "View") -> bool:
        end = min(self.address + self.nbytes, other.address + other.nbytes)
        return self.on_device == other.on_device and max(self.address, other.address) < end


def view_of(array: Any, label: str, *, writable: bool = False) -> View:
    """Returns a view of an array's memory. Only a non-contiguous host input is copied."""
    if _is_a(array, "torch", "Tensor"):
        return _torch_view(array, label, writable)
    if isinstance(array, np.ndarray | np.generic):
        return _host_view(array, label, writable)
    if hasattr(array, "__cuda_array_interface__"):
        return _interface_view(array, label, writable)
    raise InputError(
        f"{label} is of type {type(array).__name__}. "
        "Pass an array of NumPy, PyTorch, CuPy or PyCUDA."
    )


def empty_like(views: Iterable[View], shape: Shape, dtype: np.dtype[Any]) -> Any:
    """Creates an array with the library of the first device array in `views`, or with NumPy."""
    for array in (view.owner for view in views if view.on_device):
        if _is_a(array, "torch", "Tensor"):
            torch = sys.modules["torch"]
            return torch.empty(shape, dtype=getattr(torch, dtype.name), device=array.device)
        if _is_a(array, "cupy", "ndarray"):
            return sys.modules["cupy"].empty(shape, dtype)
        if _is_a(array, "pycuda.gpuarray", "GPUArray"):
            return sys.modules["pycuda.gpuarray"].empty(shape, dtype, allocator=array.allocator)
    return np.empty(shape, dtype)


def _is_a(array: Any, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def _host_view(array: Any, label: str, writable: bool) -> View:
    if writable and not (array.flags.writeable and array.flags.c_contiguous):
        raise InputError(f"{label} is read-only or not contiguous. Pass a new array.")
    dense = np.asarray(array, order="C")
    return View(dense, dense.ctypes.data, dense.shape, dense.dtype, on_device=False)


def _torch_view(tensor: Any, label: str, writable: bool) -> View:
    """Views a tensor directly, since its __cuda_array_interface__ has no stream and no BF16."""
    torch = sys.modules["torch"]
    try:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        raise InputError(f"{label} is {tensor.dtype}, which no engine takes.") from None
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise InputError(f"{label} is not a dense tensor on the CPU or a CUDA device.")
    if not tensor.is_cuda:
        bits = tensor.detach().view(getattr(torch, f"int{8 * min(dtype.itemsize, 8)}"))
        return _host_view(bits.numpy().view(dtype), label, writable)
    if not tensor.is_contiguous() or tensor.is_neg():
        raise _not_contiguous(label)
    stream = torch.cuda.current_stream(tensor.device).cuda_stream or DEFAULT_STREAM
    return View(tensor, tensor.data_ptr(), tuple(tensor.shape), dtype, True, stream)


def _interface_view(array: Any, label: str, writable: bool) -> View:
    interface = array.__cuda_array_interface__
    address, read_only = interface["data"]
    shape = tuple(map(int, interface["shape"]))
    dtype = getattr(array, "dtype", None)  # a typestr can't spell BF16
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(interface["typestr"])
    if interface.get("mask") is not None:
        raise InputError(f"{label} has a mask. Pass a plain array.")
    if writable and read_only:
        raise InputError(f"{label} is read-only. Pass a new array.")
    strides = interface.get("strides")
    if strides is not None and 0 not in shape:
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            if size > 1 and stride != math.prod(shape[axis + 1 :]) * dtype.itemsize:
                raise _not_contiguous(label)
    return View(array, int(address or 0), shape, dtype, True, interface.get("stream") or None)


def _not_contiguous(label: str) -> InputError:
    return InputError(
        f"{label} is not contiguous in C order, and a device array is used in place. "
        "Pass a contiguous copy."
    )
