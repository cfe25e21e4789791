"""Runs a plugin on NumPy arrays, on the GPU, through the plugin host."""

import contextlib
from collections.abc import Sequence

import numpy as np

from trt_fuse.plugins.gpu import current_gpu
from trt_fuse.plugins.harness.device_memory import DeviceMemory
from trt_fuse.plugins.harness.host_api import PluginDeclined
from trt_fuse.plugins.host import Attributes, Format, Layer, TensorSpec
from trt_fuse.plugins.spec import Array


def accepted_formats(op: str, attributes: Attributes, inputs: Sequence[Array]) -> list[Format]:
    """Returns the formats in which the plugin takes its first input. Needs no GPU."""
    accepted = []
    for candidate in Format:
        with contextlib.suppress(PluginDeclined):
            Layer(op, attributes, specs_of(inputs, candidate))
            accepted.append(candidate)
    return accepted


def run_plugin(
    op: str, attributes: Attributes, inputs: Sequence[Array], input_format: Format = Format.LINEAR
) -> list[Array]:
    """Runs a plugin on arrays in their logical shapes. It gets the first in `input_format`."""
    current_gpu()
    layer = Layer(op, attributes, specs_of(inputs, input_format))
    sources = [
        DeviceMemory.holding(stored(a, s)) for a, s in zip(inputs, layer.inputs, strict=True)
    ]
    # All ones is NaN in every float type, so an element that the plugin skips can't pass.
    *results, workspace = (
        DeviceMemory.holding(np.full(nbytes, 0xFF, np.uint8))
        for nbytes in [*(spec.nbytes for spec in layer.outputs), layer.workspace_bytes]
    )
    layer.enqueue([m.address for m in sources], [m.address for m in results], workspace.address, 0)
    return [logical(m.read(s.dtype), s) for m, s in zip(results, layer.outputs, strict=True)]


def specs_of(inputs: Sequence[Array], first_format: Format) -> list[TensorSpec]:
    return [
        TensorSpec(array.shape, array.dtype, first_format if index == 0 else Format.LINEAR)
        for index, array in enumerate(inputs)
    ]


def stored(array: Array, spec: TensorSpec) -> Array:
    """Lays an array out as `spec` says. Padding is NaN, since a plugin must not depend on it."""
    if spec.format == Format.LINEAR:
        return array
    padded = np.full(spec.stored_shape, np.nan, spec.dtype)
    padded[..., : spec.shape[-3]] = np.moveaxis(array, -3, -1)
    return padded


def logical(memory: Array, spec: TensorSpec) -> Array:
    array = memory.reshape(spec.stored_shape)
    if spec.format == Format.LINEAR:
        return array
    return np.moveaxis(array[..., : spec.shape[-3]], -1, -3)
