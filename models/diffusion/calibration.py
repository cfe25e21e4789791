"""Finds the largest input of each of a denoiser's linear layers, in real denoising steps.

The FP8 scales must cover every step and prompt, and the build sees only a few calls of the model.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch

from trt_fuse.graph_passes.io.model_io import load_model
from trt_fuse.graph_passes.precision.fp8.calibration import note_peaks
from trt_fuse.graph_passes.precision.fp8.layers import float_layers
from trt_fuse.graph_passes.view import open_view
from trt_fuse.models.diffusion.parts.base import Part
from trt_fuse.models.diffusion.recording import PROMPT, fits_on_gpu, record_inputs
from trt_fuse.models.diffusion.sizes import Sizes
from trt_fuse.models.diffusion.source import Source

PROMPTS = (
    PROMPT,
    "neon",
    "a watercolour poster of a crowded night market, with lanterns, steam, three cats asleep on "
    'a red awning, and a wooden sign that reads "OPEN LATE" in bold white letters',
)
_STEPS_ON_GPU, _STEPS_ON_CPU = 20, 4


def calibrate(
    source: Source, sizes: Sizes, dtypes: Mapping[Part, str], exports: Mapping[Part, Path]
) -> None:
    """Runs the pipeline, and notes in each of `exports` what its layers were given.

    On a GPU that holds the denoiser, it runs at the opt height and width.
    """
    peaks: dict[Part, dict[str, torch.Tensor]] = defaultdict(dict)

    def watch(part: Part, model: Any) -> None:
        for name, module in model.named_modules(prefix="model") if part in exports else ():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(functools.partial(_see, peaks[part], name))

    size = max(sum(f.stat().st_size for f in path.parent.iterdir()) for path in exports.values())
    if fits_on_gpu(size):
        side = max(sizes.height.opt, sizes.width.opt)
        record_inputs(source, sizes, dtypes, PROMPTS, _STEPS_ON_GPU, side, watch)
    else:
        record_inputs(source, sizes, dtypes, PROMPTS, _STEPS_ON_CPU, on_load=watch)
    for part, path in exports.items():
        _note(path, {name: float(peak) for name, peak in peaks[part].items()})


def _see(peaks: dict[str, torch.Tensor], name: str, _: Any, inputs: tuple[Any, ...]) -> None:
    if inputs[0].numel():
        peak = inputs[0].abs().max().float()
        peaks[name] = torch.maximum(peak, peaks.get(name, peak))


def _note(path: Path, by_module: Mapping[str, float]) -> None:
    by_weight: dict[str, float] = defaultdict(float)  # the exporter merges equal weights
    for name, layer in float_layers(open_view(load_model(path))):
        if name in by_module:
            by_weight[layer.weight.name] = max(by_module[name], by_weight[layer.weight.name])
    proto = onnx.load(path, load_external_data=False)
    note_peaks(proto, by_weight)
    path.write_bytes(proto.SerializeToString())
