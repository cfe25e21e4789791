"""The transformer in trt_fuse.models, whose two fusable steps are methods."""

import functools

from torch import Tensor, nn

from trt_fuse.models.transformer import Transformer
from trt_fuse.torch.swaps.layers import (
    add_and_normalize,
    has_dense_weight,
    is_eligible,
    is_layer_norm,
    ops,
)
from trt_fuse.torch.swaps.swap import Rule, Swapper


def _add_and_normalize(x: Tensor, residual: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
    return add_and_normalize(norm, x, residual)


def _losses(model: Transformer, x: Tensor, labels: Tensor) -> Tensor:
    if not is_eligible(x, 2):
        return Transformer._losses(model, x, labels)
    return ops.linear_cross_entropy(x, model.tokens.weight, labels, reduction="none").to(x.dtype)


def _swap_transformer(model: nn.Module, swapper: Swapper) -> None:
    if type(model) is not Transformer:
        return
    if "add_layernorm" in swapper.fusions:
        sites = ["add_layernorm" for norm in model.norms[1:] if is_layer_norm(norm)]
        swapper.set(model, "_add_and_normalize", _add_and_normalize, sites)
    if "linear_cross_entropy" in swapper.fusions and has_dense_weight(model.tokens):
        swapper.set(model, "_losses", functools.partial(_losses, model), ["linear_cross_entropy"])


RULES: tuple[Rule, ...] = (_swap_transformer,)
