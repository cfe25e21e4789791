"""Runs a call on PyTorch's tensors, memory and current stream, through the plugin host."""

import functools
import threading
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from trt_fuse.errors import InputError
from trt_fuse.plugins.host import Format, Layer, TensorSpec
from trt_fuse.torch.call import NUMPY_TYPES, Call

# A layer owns no device memory, so dropping one harms no captured graph or kernel in flight.
_MAX_LAYERS = 1024

_Input = tuple[tuple[int, ...], torch.dtype, Format]


def checked_outputs(call: Call) -> list[torch.Tensor]:
    """Checks the call and allocates its outputs. This is also the whole of the fake kernel."""
    first, *others = tensors = call.tensors().values()
    if any(tensor.device != first.device for tensor in others):
        places = ", ".join(f"{name} on {t.device}" for name, t in call.tensors().items())
        raise InputError(f"trt_fuse.{call.name} needs its tensors on one GPU. It got {places}.")
    call.require(all(tensor.layout == torch.strided for tensor in tensors), "dense tensors")
    if forward_ad._current_level >= 0:  # PyTorch would silently drop the tangent
        refuse_gradient(call.name)
    call.check()
    layout = torch.channels_last if call.writes_hwc8() else torch.contiguous_format
    return [
        torch.empty(shape, dtype=dtype, device=first.device, memory_format=layout)
        for shape, dtype in call.results()
    ]


def refuse_gradient(name: str) -> NoReturn:
    raise InputError(
        f"trt_fuse.{name} is for inference, and has no gradient. Train with PyTorch's own ops; "
        "use_plugins(model, fusions=[]) gives a model those back."
    )


def run(call: Call) -> list[torch.Tensor]:
    outputs = checked_outputs(call)
    device = outputs[0].device
    if device.type == "cuda":
        with torch.cuda.device(device):
            enqueue(call, outputs, torch.cuda.current_stream(device).cuda_stream)
    elif torch.onnx.is_in_onnx_export():  # the TorchScript exporter runs the model to trace it
        _evaluate(call, outputs)
    else:
        raise InputError(
            f"trt_fuse.{call.name} runs on an NVIDIA GPU, and its tensors are on {device}. "
            'Move the model and its inputs with .to("cuda").'
        )
    return outputs


def enqueue(call: Call, outputs: list[torch.Tensor], stream: int) -> None:
    """Launches the plugin. Temporaries are freed on return, and reused in stream order."""
    tensors = call.plugin_inputs(torch.Tensor.int)
    formats = [Format.LINEAR] * len(tensors)
    if call.reads_hwc8():
        formats[0] = Format.HWC8
    pairs = list(zip(tensors, formats, strict=True))
    inputs = [tensor if form == Format.HWC8 else tensor.contiguous() for tensor, form in pairs]
    described = tuple((tuple(tensor.shape), tensor.dtype, form) for tensor, form in pairs)
    layer, lock = _layer(call.plugin, tuple(call.plugin_fields().items()), described)
    workspace = None
    if layer.workspace_bytes:
        workspace = outputs[0].new_empty(layer.workspace_bytes, dtype=torch.uint8)
    with lock:  # TensorRT never enqueues one plugin from two threads, so plugins needn't allow it
        layer.enqueue(
            [tensor.data_ptr() for tensor in inputs],
            [tensor.data_ptr() for tensor in outputs],
            0 if workspace is None else workspace.data_ptr(),
            stream,
        )


@functools.lru_cache(_MAX_LAYERS)
def _layer(
    plugin: str, fields: tuple[tuple[str, Any], ...], inputs: tuple[_Input, ...]
) -> tuple[Layer, threading.Lock]:
    specs = [TensorSpec(shape, NUMPY_TYPES[dtype], form) for shape, dtype, form in inputs]
    return Layer(plugin, dict(fields), specs), threading.Lock()


def _evaluate(call: Call, outputs: list[torch.Tensor]) -> None:
    arrays = [
        (t.float() if t.is_floating_point() else t).numpy(force=True)
        for t in call.plugin_inputs(torch.Tensor.int)
    ]
    for output, values in zip(outputs, call.evaluate(arrays), strict=True):
        output.copy_(torch.tensor(values).reshape(output.shape))
