"""Names each of several models' engines, and gives each model its share of a shape option."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from trt_fuse.builder.common.shapes import Shape
from trt_fuse.builder.common.signature import ModelInput
from trt_fuse.errors import InputError

Signature = Sequence[ModelInput]


def engine_names(models: Sequence[Path]) -> list[str]:
    """Each stem, after as many folders as tell it from the others. The paths are absolute.

    unet/model.onnx and vae/model.onnx give unet-model and vae-model.
    """
    depths = dict.fromkeys(models, 0)
    while True:
        names = {m: _name(m, depth) for m, depth in depths.items()}
        uses = Counter(names.values())
        clashing = [model for model, name in names.items() if uses[name] > 1]
        if not clashing:
            return [names[model] for model in models]
        deeper = [model for model in clashing if depths[model] < len(model.parts) - 2]
        if not deeper:
            twins = [str(model) for model in clashing if names[model] == names[clashing[0]]]
            raise InputError(
                f"The engines of {' and '.join(twins)} would share a name. Rename one."
            )
        for model in deeper:
            depths[model] += 1


def _name(model: Path, depth: int) -> str:
    return "-".join([*model.parts[-1 - depth : -1], model.stem])


def share_shapes(
    shapes: Mapping[str, Shape], flag: str, models: Mapping[str, Signature | None]
) -> dict[str, dict[str, Shape]]:
    """By model, the shapes that are meant for it. `models` has None for one that doesn't load.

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
