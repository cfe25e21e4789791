"""Adds a model's packed LoRA factors to its profiles and inputs, which users give without them."""

import json
from collections.abc import Mapping, Sequence
from typing import TypeVar

import onnx

from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.common.signature import ModelInput, Tensors, model_inputs
from trt_fuse.builder.common.typed_json import from_json
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.lora.branches import LAYOUT_KEY
from trt_fuse.graph_passes.lora.layout import Layout
from trt_fuse.graph_passes.lora.packing import random_inputs

T = TypeVar("T")


def layout_of(model: onnx.ModelProto) -> Layout | None:
    """Returns the layout of the model's LoRA branches, if it has any."""
    text = next((entry.value for entry in model.metadata_props if entry.key == LAYOUT_KEY), None)
    if text is None:
        return None
    try:
        layout = from_json(Layout, json.loads(text))
        declared = {i.name: (i.dtype.name, *i.dims[:1]) for i in model_inputs(model.graph)}
        if all(declared.get(each.name) == (each.dtype, each.rows) for each in layout.inputs):
            return layout
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"The model's metadata {LAYOUT_KEY!r} doesn't fit its inputs. Pass the original model."
    )


def own_inputs(model: onnx.ModelProto) -> list[ModelInput]:
    """Lists the model's inputs without its factors."""
    inputs = {each.name: each for each in model_inputs(model.graph)}
    return list(without_factors(inputs, layout_of(model)).values())


def without_factors(by_input: Mapping[str, T], layout: Layout | None) -> dict[str, T]:
    packed = layout.shapes(1) if layout else ()
    return {name: value for name, value in by_input.items() if name not in packed}


def with_factors(
    model: onnx.ModelProto, profiles: Sequence[Profile], feeds: Sequence[Tensors]
) -> tuple[tuple[Profile, ...], list[Tensors]]:
    """Lets each profile take any rank. The feeds get random factors, so that checks run them."""
    if (layout := layout_of(model)) is None:
        return tuple(profiles), list(feeds)
    low, high = layout.shapes(1), layout.shapes(layout.max_rank)
    factors = random_inputs(layout, layout.max_rank) if feeds else {}
    widened = (Profile(p.min | low, p.opt | high, p.max | high) for p in profiles)
    return tuple(widened), [feed | factors for feed in feeds]
