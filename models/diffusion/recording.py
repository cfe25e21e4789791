"""Runs a pipeline in PyTorch, and records the inputs that each of its engines would get."""

import gc
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import diffusers
import numpy as np
import torch

from trt_fuse.builder.common.signature import Tensors
from trt_fuse.builder.runtime import plan
from trt_fuse.models.diffusion.loading import load_part
from trt_fuse.models.diffusion.manifest import Entry
from trt_fuse.models.diffusion.parts.base import Part
from trt_fuse.models.diffusion.sizes import Axis, Sizes
from trt_fuse.models.diffusion.source import Source
from trt_fuse.models.diffusion.stand_ins import swap_in

OnLoad = Callable[[Part, Any], None]  # gets each model as it is loaded

PROMPT = "a red fox crossing a frozen river at dawn, photographed with a long lens"

# Small enough for a large model to take a few steps on a CPU.
_LARGEST_SIDE = 256
_UNUSED_COMPONENTS = ("safety_checker", "image_encoder", "feature_extractor")


def record_inputs(
    source: Source,
    sizes: Sizes,
    dtypes: Mapping[Part, str],
    prompts: Sequence[str] = (PROMPT,),
    steps: int | None = None,
    largest_side: int = _LARGEST_SIDE,
    on_load: OnLoad = lambda part, model: None,
) -> dict[str, list[Tensors]]:
    """Returns each part's feeds in the order of the calls, with floats in FP32.

    The pipeline runs with its stand-ins, so the feeds are exactly the engines'. It holds one part
    in memory at a time, on the GPU if it fits.
    """
    family = source.family
    kind = getattr(diffusers, family.pipeline_class(source))
    # Without the ControlNets, so that they have no bearing on the other parts' builds.
    parts = [part for part in source.parts if part.name not in source.controlnets]
    left_out = {*(part.component for part in parts), *_UNUSED_COMPONENTS}
    pipeline = kind.from_pretrained(
        source.folder,
        variant=source.variant,
        local_files_only=True,
        **dict.fromkeys(left_out & inspect.signature(kind).parameters.keys()),
    )
    pipeline.set_progress_bar_config(disable=True)
    models = _OneModel(source, dtypes, on_load)
    recorders = {part: _Recorder(part, source, sizes, models) for part in parts}
    entries = {part: Entry.of(source, part, {}) for part in parts}
    swap_in(pipeline, entries, recorders.__getitem__)

    step = family.size_step(source)
    side = max(largest_side // step, 1) * step
    call = {"height": min(sizes.height.opt, side), "width": min(sizes.width.opt, side)}
    if sizes.frames and (video := family.frames(source)):
        call["num_frames"] = min(sizes.frames.opt, 1 + video[1])
    steps = steps or family.recorded_steps
    for seed, prompt in enumerate(prompts):
        generator = torch.Generator().manual_seed(seed)
        pipeline(prompt, num_inference_steps=steps, generator=generator, output_type="pt", **call)
    return {part.name: recorder.feeds for part, recorder in recorders.items()}


class _OneModel:
    """Loads the part that is asked for, and lets go of the one before."""

    def __init__(self, source: Source, dtypes: Mapping[Part, str], on_load: OnLoad) -> None:
        self._source, self.dtypes, self._on_load = source, dtypes, on_load
        self._loaded: dict[Part, Any] = {}

    def __getitem__(self, part: Part) -> Any:
        if part not in self._loaded:
            self._loaded.clear()
            gc.collect()
            model = load_part(self._source, part, self.dtypes[part])
            self._on_load(part, model)
            weights = sum(parameter.nbytes for parameter in model.parameters())
            self._loaded[part] = model.cuda() if fits_on_gpu(weights) else model
        return self._loaded[part]


def fits_on_gpu(weight_bytes: int) -> bool:
    if not torch.cuda.is_available():
        return False
    torch.cuda.empty_cache()
    return bool(1.25 * weight_bytes + 2**31 < torch.cuda.mem_get_info()[0])  # room for activations


class _Recorder:
    """Acts as a part's `Engine`."""

    def __init__(self, part: Part, source: Source, sizes: Sizes, models: _OneModel) -> None:
        self._part, self._models = part, models
        self.feeds: list[Tensors] = []
        self.outputs = part.outputs(source)
        self.inputs = {
            name: plan.Input(
                np.dtype(each.dtype or models.dtypes[part]),
                tuple(a.range.min if isinstance(a, Axis) else a or 0 for a in each.axes),
                tuple(a.range.max if isinstance(a, Axis) else a or 0 for a in each.axes),
            )
            for name, each in part.inputs(source, sizes).items()
        }

    def run(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        widened = {n: t.float() if t.is_floating_point() else t for n, t in tensors.items()}
        self.feeds.append({name: tensor.numpy().copy() for name, tensor in widened.items()})
        model = self._models[self._part]
        results = self._part.call(model, **{n: t.to(model.device) for n, t in tensors.items()})
        return dict(zip(self.outputs, results, strict=True))
