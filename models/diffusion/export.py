"""Exports one part of a pipeline to ONNX, with PyTorch's dynamo exporter."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trt_fuse.models.diffusion.fingerprint import Fingerprint, fingerprint_of
from trt_fuse.models.diffusion.loading import load_part
from trt_fuse.models.diffusion.parts.base import Part
from trt_fuse.models.diffusion.saving import save_export
from trt_fuse.models.diffusion.sizes import Axis, Input, Sizes
from trt_fuse.models.diffusion.source import Source

_OPSET = 20  # the first with Gelu


class _Exported(torch.nn.Module):
    def __init__(self, part: Part, model: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.part, self.model, self.names = part, model, names

    def forward(self, *tensors: torch.Tensor) -> Any:
        return tuple(self.part.call(self.model, **dict(zip(self.names, tensors, strict=True))))


def export_part(source: Source, part: Part, sizes: Sizes, dtype: str, target: Path) -> Fingerprint:
    """Writes the part to `target`, with its weights as external data."""
    model = load_part(source, part, dtype)
    inputs = part.inputs(source, sizes)
    dynamic_axes = tuple(
        {index: axis.name for index, axis in enumerate(each.axes) if isinstance(axis, Axis)}
        for each in inputs.values()
    )
    with torch.no_grad():
        program = torch.onnx.export(
            _Exported(part, model, list(inputs)).eval(),
            _examples(inputs, dtype),
            dynamo=True,
            opset_version=_OPSET,
            input_names=list(inputs),
            output_names=part.outputs(source),
            dynamic_shapes=(dynamic_axes,),
            verbose=False,
        )
    save_export(program, target)
    return fingerprint_of(model)


def _examples(inputs: Mapping[str, Input], dtype: str) -> tuple[torch.Tensor, ...]:
    """Makes small inputs. The exporter would fix an axis of size 1, and may tie equal ones."""
    sizes: dict[str, int] = {}

    def size(axis: Axis | int | None) -> int:
        if not isinstance(axis, Axis):
            assert axis is not None  # only an ONNX folder leaves an axis to its model
            return axis
        multiples = itertools.count(2 * axis.multiple, axis.multiple)
        return sizes.setdefault(axis.name, next(n for n in multiples if n not in sizes.values()))

    return tuple(
        torch.ones([*map(size, each.axes)], dtype=getattr(torch, each.dtype or dtype))
        for each in inputs.values()
    )
