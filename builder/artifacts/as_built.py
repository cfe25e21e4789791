"""Lets `check` treat a model as its engine was built, and refuses what contradicts the record."""

import dataclasses
from collections.abc import Iterator, Sequence

import onnx

from trt_fuse.builder.artifacts.record import Record
from trt_fuse.builder.common.lora_inputs import without_factors
from trt_fuse.builder.common.profile import Profile, spell_profiles
from trt_fuse.builder.common.shapes import spell_shape
from trt_fuse.builder.common.signature import ModelInput, Tensors, model_inputs
from trt_fuse.builder.common.user_inputs import settle_inputs
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.trt.build_plan import Binding
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir import dims
from trt_fuse.graph_passes.ir.graph import Value
from trt_fuse.graph_passes.view import open_view

# The types that an engine takes and returns as the model declares them. The parser changes others.
_KEPT_TYPES = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")
_ENGINE_TYPES = {name: name for name in _KEPT_TYPES} | {"float64": "float32"}


def options_as_built(options: BuildOptions, built: Record) -> BuildOptions:
    """Fills in the engine's outputs, precision, error limit and LoRA. Refuses any that conflict."""
    outputs = sorted(binding.name for binding in built.bindings if not binding.is_input)
    if options.outputs and outputs and list(options.outputs) != outputs:
        raise InputError(
            f"The engine was built with the outputs {','.join(outputs)}. Leave --outputs out."
        )
    precision = built.precision.precision if built.precision else options.precision
    if options.precision not in (None, precision):
        raise InputError(
            f"The engine was built with --precision {precision}. Leave the option out."
        )
    limit = built.build_options.error_limit if options.error_limit is None else options.error_limit
    rank, layers = built.build_options.lora_rank, built.build_options.lora_layers
    if options.lora_rank not in (None, rank) or options.lora_layers not in (None, layers):
        raise InputError(
            "The engine was built with another --lora-rank or --lora-layers. Leave those out."
        )
    return dataclasses.replace(
        options,
        outputs=options.outputs or built.outputs or None,
        precision=precision,
        error_limit=limit,
        lora_rank=rank,
        lora_layers=layers,
    )


def profiles_within(
    built: Record, inputs: Sequence[ModelInput], options: BuildOptions
) -> tuple[tuple[Profile, ...], list[Tensors]]:
    """Returns the profiles and inputs to check with: the engine's profiles, or parts of them."""
    engines = [
        Profile(*(without_factors(shapes, built.lora) for shapes in (p.min, p.opt, p.max)))
        for p in built.profiles
    ]
    spelled = spell_profiles(engines)
    if not all(profile.suits(inputs) for profile in engines):
        raise InputError(
            f"The engine was built for other inputs ({spelled}) than the model has. "
            "Pass the model that it was built from."
        )
    requested = options.requested_profiles or [*map(dataclasses.asdict, engines)]
    numbered = bool(options.profiles or requested[1:])
    profiles, feeds = settle_inputs(inputs, requested, options.inputs, numbered)
    for profile in profiles:
        if not any(own.holds(profile.min) and own.holds(profile.max) for own in engines):
            raise InputError(
                f"The shapes to check ({profile}) lie outside the profile of the engine "
                f"({spelled}). Pass shapes within it, or none."
            )
    return profiles, feeds


def require_bindings_of(model: Model, bindings: Sequence[Binding]) -> None:
    """Refuses an engine whose tensors show that it was built from another model."""
    if difference := next(_differences(model, bindings), None):
        raise InputError(
            f"The engine was built from another model: {difference}. "
            "Pass the model that it was built from."
        )


def _differences(model: Model, bindings: Sequence[Binding]) -> Iterator[str]:
    graph = model.proto.graph
    sides = {
        "input": [value.name for value in model_inputs(graph)],
        "output": [value.name for value in graph.output],
    }
    values = open_view(model).values
    for side, names in sides.items():
        bound = {b.name: b for b in bindings if b.is_input == (side == "input")}
        if bound.keys() != set(names):
            yield f"its {side}s are {_listed(list(bound))}, and the model's are {_listed(names)}"
            continue
        for name, binding in bound.items():
            if declared := _conflicting_type(values[name], binding):
                shape = spell_shape(None if size < 0 else size for size in binding.shape)
                yield f"its {side} {name!r} is {binding.dtype} {shape}, and the model's {declared}"


def _conflicting_type(value: Value, binding: Binding) -> str | None:
    """Spells the tensor's type and shape if the binding can't be that tensor."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.dtype).name if value.dtype else "tensor"
    shape = tuple(dims.unknown() if size < 0 else size for size in binding.shape)
    is_retyped = _ENGINE_TYPES.get(dtype, binding.dtype) != binding.dtype
    if is_retyped or dims.conflict(value.shape, shape):
        return f"is {dtype} {dims.describe(value.shape)}"
    return None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "none"
