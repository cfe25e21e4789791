"""The swaps for PyTorch's own layers, and helpers for the model families."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from trt_fuse.plugins.spec import MAX_RANK
from trt_fuse.torch import registration
from trt_fuse.torch.call import FLOATS
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain

ops = registration.built_in


def is_eligible(x: Tensor, min_rank: int) -> bool:
    """Whether the operators take `x`. Under autocast they don't, since it chooses the types."""
    is_autocast = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    return x.dtype in FLOATS and min_rank <= x.ndim <= MAX_RANK and not is_autocast


def is_inference(module: nn.Module, x: Tensor, rank: int = 3) -> bool:
    """Whether the operators take `x`, which has this rank, and `module` isn't being trained."""
    is_training = module.training and torch.is_grad_enabled()
    return x.ndim == rank and is_eligible(x, rank) and not is_training


def is_group_norm(norm: Any) -> bool:
    return is_plain(norm, nn.GroupNorm) and _is_affine(norm)


def is_layer_norm(norm: Any) -> bool:
    return is_plain(norm, nn.LayerNorm) and _is_affine(norm) and len(norm.normalized_shape) == 1


def group_norm(
    norm: nn.GroupNorm, x: Tensor, addend: Tensor | None = None, activation: str = "none"
) -> Tensor:
    return ops.groupnorm(x, norm.weight, norm.bias, addend, norm.num_groups, norm.eps, activation)


def add_and_normalize(norm: nn.Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `norm(x + residual)` and the sum."""
    if (
        is_layer_norm(norm)
        and is_eligible(x, 2)
        and x.dtype == residual.dtype
        and x.shape == residual.shape
    ):
        normalized, total = ops.add_layernorm_with_sum(
            x, residual, norm.weight, norm.bias, None, norm.eps
        )
        return normalized, total
    total = x + residual
    return norm(total), total


def _is_affine(norm: Any) -> bool:
    return norm.weight is not None and norm.bias is not None


def _group_norm_forward(norm: nn.GroupNorm, _: Fusions, input: Tensor) -> Tensor:
    return group_norm(norm, input) if is_eligible(input, 3) else nn.GroupNorm.forward(norm, input)


def _linear_forward(linear: nn.Linear, _: Fusions, input: Tensor) -> Tensor:
    if linear.bias is None and is_eligible(input, 2):
        return ops.matmul(input, linear.weight, True)
    return nn.Linear.forward(linear, input)


def _softmax_forward(softmax: nn.Module, _: Fusions, input: Tensor) -> Tensor:
    if is_eligible(input, 1):
        return ops.softmax(input, softmax.dim, isinstance(softmax, nn.LogSoftmax))
    return type(softmax).forward(softmax, input)


def has_dense_weight(linear: Any) -> bool:
    """Whether the weight is a plain parameter, not a quantised or sharded subclass."""
    # torch.export puts a FakeTensor in a plain parameter's place.
    return type(linear.weight) in (nn.Parameter, FakeTensor)


def _swap_layer(module: nn.Module, swapper: Swapper) -> None:
    if is_group_norm(module):
        swapper.swap(module, _group_norm_forward, ["groupnorm"])
    elif is_plain(module, nn.Linear) and module.bias is None and has_dense_weight(module):
        swapper.swap(module, _linear_forward, ["matmul"])
    elif (
        is_plain(module, nn.Softmax) or is_plain(module, nn.LogSoftmax)
    ) and module.dim is not None:
        swapper.swap(module, _softmax_forward, ["softmax"])


RULES: tuple[Rule, ...] = (_swap_layer,)
