"""Saves an exported model without ever holding all of its weights in memory.

A model that was loaded from safetensors only maps its files, and tracing it reads no weight.
"""

import ctypes
import functools
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import ir

_LARGE_BYTES = 1 << 20
_MADV_PAGEOUT = 21  # Linux's. It never loses data, whether a file backs the pages or not


def save_export(program: Any, target: Path) -> None:
    """Writes an ONNXProgram with its weights as external data, reading one at a time."""
    for value in program.model.graph.initializers.values():
        tensor = value.const_value
        if tensor.nbytes >= _LARGE_BYTES:
            read = functools.partial(_taken_from_its_file, tensor)
            value.const_value = ir.LazyTensor(read, tensor.dtype, tensor.shape, name=tensor.name)
    program.save(target, external_data=True)


def _taken_from_its_file(tensor: Any) -> Any:
    """Copies a weight, and lets the system take back the pages that it was read from."""
    view = tensor.numpy()  # the exporter transposes a linear layer's weight by its strides alone
    as_integers = view.view(f"i{view.itemsize}")  # PyTorch knows none of NumPy's BF16 and FP8
    copy = torch.from_numpy(as_integers).clone(memory_format=torch.contiguous_format).numpy()
    start, end = np.lib.array_utils.byte_bounds(view)
    start -= start % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_PAGEOUT)
    return ir.Tensor(copy.view(view.dtype), tensor.dtype, name=tensor.name)
