"""Names the engines of several models, and assigns each shape option to its models."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from trt_fuse.builder.common.shapes import RequestedProfile, Shape
from trt_fuse.builder.common.signature import ModelInput
from trt_fuse.builder.options import BuildOptions
from trt_fuse.errors import InputError

Signature = Sequence[ModelInput]


def engine_names(models: Sequence[Path]) -> list[str]:
    """Returns each absolute path's stem, prefixed with enough folders to make it unique.

    unet/model.onnx and vae/model.onnx give unet-model and vae-model.
    """
    depths = dict.fromkeys(models, 0)
    while True:
        names = {m: "-".join([*m.parts[-1 - depth : -1], m.stem]) for m, depth in depths.items()}
        uses = Counter(names.values())
        clashing = [model for model, name in names.items() if uses[name] > 1]
        if not clashing:
            return [names[model] for model in models]
        deeper = [model for model in clashing if depths[model] < len(model.parts) - 2]
        if not deeper:
            same = [str(model) for model in clashing if names[model] == names[clashing[0]]]
            raise InputError(f"The engines of {' and '.join(same)} would share a name. Rename one.")
        for model in deeper:
            depths[model] += 1


def options_by_model(
    options: BuildOptions, models: Mapping[str, Signature | None]
) -> dict[str, BuildOptions]:
    """Returns the options of each model that was not refused, with only its own shapes."""
    low = shapes_by_model(options.min_shapes, "--min-shapes", models)
    usual = shapes_by_model(options.opt_shapes, "--opt-shapes", models)
    high = shapes_by_model(options.max_shapes, "--max-shapes", models)
    profiles: dict[str, list[RequestedProfile]] = {name: [] for name in models}
    for profile in options.profiles:
        levels = {level: shapes_by_model(profile[level], "--profile", models) for level in profile}
        for name in models:
            own = {level: shapes[name] for level, shapes in levels.items()}
            if any(own.values()):  # otherwise the profile is for other models
                profiles[name].append(own)
    return {
        name: dataclasses.replace(
            options,
            min_shapes=low[name],
            opt_shapes=usual[name],
            max_shapes=high[name],
            profiles=tuple(profiles[name]),
        )
        for name, signature in models.items()
        if signature is not None
    }


def shapes_by_model(
    shapes: Mapping[str, Shape], flag: str, models: Mapping[str, Signature | None]
) -> dict[str, dict[str, Shape]]:
    """Returns the shapes that apply to each model. `models` has None for one that was refused.

    INPUT is for every model in which that input is dynamic, or else for all that have it.
    NAME/INPUT is for one model, and overrides that.
    """
    inputs = {name: {i.name: i for i in signature or ()} for name, signature in models.items()}
    shared: dict[str, dict[str, Shape]] = {name: {} for name in models}
    for key, shape in shapes.items():
        owners = [name for name in models if key in inputs[name]]
        for name in [name for name in owners if inputs[name][key].is_dynamic] or owners:
            shared[name].setdefault(key, shape)
        if owners:
            continue
        name, _, input_name = key.partition("/")
        if name in models and input_name:
            shared[name][input_name] = shape
        elif None not in models.values():
            known = ", ".join(dict.fromkeys(i for names in inputs.values() for i in names))
            raise InputError(
                f"{flag} names {key!r}, which is not an input of any model. Their inputs are: "
                f"{known or 'none'}. For one model's, write NAME/INPUT, with NAME among: "
                f"{', '.join(models)}."
            )
    return shared
