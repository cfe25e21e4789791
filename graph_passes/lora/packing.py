"""Packs LoRAs into the inputs of a layout. It takes NumPy arrays and PyTorch tensors alike."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name of BF16)
import numpy as np

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.lora.layout import Layout, spell_names

# By layer, A as (rank, in features) and B as (out features, rank). Its weight gains B @ A.
Lora = Mapping[str, tuple[Any, Any]]

_RANK_STEP = 8  # tensor cores read rows that are multiples of 16 bytes
_RANDOM_GAIN = 0.1  # of a random branch: enough to show, and little enough to keep the ranges


def pack(
    layout: Layout,
    loras: Sequence[Lora] = (),
    zeros: Callable[[tuple[int, ...], str], Any] = np.zeros,
) -> dict[str, Any]:
    """Returns the inputs that apply all of `loras`. `zeros` makes one, from its shape and type."""
    rank = max(rank_of(layout, loras), 1)
    shapes = layout.shapes(min(math.ceil(rank / _RANK_STEP) * _RANK_STEP, layout.max_rank))
    inputs = {each.name: zeros(shapes[each.name], each.dtype) for each in layout.inputs}
    for layer in layout.layers:
        packed, start = inputs[layer.input], 0
        for a, b in (lora[layer.name] for lora in loras if layer.name in lora):
            columns = slice(start, start + len(a))
            packed[layer.a_rows, columns], packed[layer.b_rows, columns] = a.T, b
            start = columns.stop
    if loras and not all(map(_is_finite, inputs.values())):
        bad = [
            layer.name
            for layer in layout.layers
            if not _is_finite(inputs[layer.input][layer.a_rows.start : layer.b_rows.stop])
        ]
        raise InputError(
            f"The factors of {spell_names(bad)} hold NaN, or values too large for the engine's "
            "type. Check the LoRA and its scale."
        )
    return inputs


def _is_finite(values: Any) -> bool:
    return math.isfinite(values.min()) and math.isfinite(values.max())


def rank_of(layout: Layout, loras: Sequence[Lora]) -> int:
    """Returns the rank that `loras` need together. Refuses them unless all of them fit."""
    layers = {layer.name: layer for layer in layout.layers}
    if lacking := sorted({name for lora in loras for name in lora if name not in layers}):
        raise InputError(
            f"The engine has no LoRA branch for {spell_names(lacking)}. It has them for "
            f"{spell_names(list(layers))}. Build it with a --lora-layers that includes them all."
        )
    ranks: Counter[str] = Counter()
    for name, (a, b) in (item for lora in loras for item in lora.items()):
        layer, shapes = layers[name], (tuple(a.shape), tuple(b.shape))
        rank = shapes[0][:1]
        if shapes != ((*rank, layer.in_features), (layer.out_features, *rank)) or not rank:
            raise InputError(
                f"The factors of {name} have the shapes {shapes[0]} and {shapes[1]}, and the "
                f"layer takes (rank, {layer.in_features}) and ({layer.out_features}, rank). "
                "Pass a LoRA for this model."
            )
        ranks[name] += len(a)
    for name, total in ranks.most_common(1):
        if total > layout.max_rank:
            together = " together" * (sum(name in lora for lora in loras) > 1)
            raise InputError(
                f"The factors of {name}{together} have rank {total}, and the engine takes up to "
                f"{layout.max_rank}. Build it with --lora-rank {total} or more."
            )
    return max(ranks.values(), default=0)


def random_lora(layout: Layout, rank: int) -> Lora:
    """Returns factors for every layer, in its own type. A rank always gives the same ones."""
    random, types = np.random.default_rng(0), {each.name: each.dtype for each in layout.inputs}

    def matrix(rows: int, columns: int, gain: float, dtype: str) -> Any:
        values = random.standard_normal((rows, columns), np.float32)
        return (values * (gain / math.sqrt(columns))).astype(dtype)

    return {
        layer.name: (
            matrix(rank, layer.in_features, 1, types[layer.input]),
            matrix(layer.out_features, rank, _RANDOM_GAIN, types[layer.input]),
        )
        for layer in layout.layers
    }


def random_inputs(layout: Layout, rank: int) -> dict[str, Any]:
    """Returns packed random factors with exactly `rank` columns."""
    narrowed = Layout(rank, layout.inputs, layout.layers)
    return pack(narrowed, [random_lora(narrowed, rank)])
