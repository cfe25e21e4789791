"""Linear layers that take in the activation or concatenation beside them, which saves a pass.

Each function calls the layers as they are if it can't read their weights, as with a LoRA.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trt_fuse.torch.swaps.layers import has_dense_weight, is_eligible
from trt_fuse.torch.swaps.swap import is_plain

# Above these, on an H100, copying the weights costs more than the two launches that it saves.
_MAX_JOINED_WEIGHT = 1280 * 1280
_MAX_JOINED_MULTIPLICATIONS = 2**30


def is_dense_linear(linear: Any) -> bool:
    return is_plain(linear, nn.Linear) and has_dense_weight(linear)


def is_eager_inference() -> bool:
    """Whether nothing records the ops, so that they needn't be differentiable or exportable."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    return not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def linear_gelu(linear: Any, x: Tensor) -> Tensor:
    """Computes the tanh GELU of `linear(x)`, in cuBLASLt's epilogue."""
    # On the CPU, _addmm_activation has the exact GELU instead.
    if not (x.is_cuda and _can_bypass(linear, x) and linear.bias is not None):
        return functional.gelu(linear(x), approximate="tanh")
    rows = torch._addmm_activation(linear.bias, x.flatten(0, -2), linear.weight.T, use_gelu=True)
    return rows.unflatten(0, x.shape[:-1])


def linear_of_joined(linear: Any, first: Tensor, second: Tensor) -> Tensor:
    """Computes `linear` of two tensors joined on their last axis, as a sum of two products."""
    # In FP16 one of the two may overflow where their sum doesn't.
    if not _can_bypass(linear, first) or first.dtype == torch.float16:
        return linear(torch.cat([first, second], -1))
    for_first, for_second = linear.weight.split([first.shape[-1], second.shape[-1]], 1)
    rows = functional.linear(first.flatten(0, -2), for_first, linear.bias)
    return rows.addmm_(second.flatten(0, -2), for_second.T).unflatten(0, first.shape[:-1])


def joined_linears(linears: Sequence[Any], inputs: Sequence[Tensor]) -> Tensor:
    """Applies each layer to its (batch, tokens, channels) input, and joins the tokens."""
    pairs = list(zip(linears, inputs, strict=True))
    if len(pairs) == 1:
        return linears[0](inputs[0])
    # With more samples, a layer's part of the result isn't one matrix.
    if not all(_can_bypass(linear, x) and x.shape[0] == 1 for linear, x in pairs):
        return torch.cat([linear(x) for linear, x in pairs], 1)
    tokens = [x.shape[1] for x in inputs]
    joined = inputs[0].new_empty(sum(tokens), linears[0].out_features)
    for (linear, x), part in zip(pairs, joined.split(tokens), strict=True):
        if linear.bias is None:
            torch.mm(x[0], linear.weight.T, out=part)
        else:
            torch.addmm(linear.bias, x[0], linear.weight.T, out=part)
    return joined[None]


def linears_of_one(linears: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Applies each layer to `x`. Small ones share a product, so their results are strided.

    The weights are joined on each call, since a kept copy would miss a change to them.
    """
    if not all(_can_bypass(linear, x) and _is_small_product(linear, x) for linear in linears):
        return [linear(x) for linear in linears]
    joined = functional.linear(x, torch.cat([linear.weight for linear in linears]))
    return joined.split([linear.weight.shape[0] for linear in linears], -1)


def _is_small_product(linear: Any, x: Tensor) -> bool:
    return (
        linear.bias is None
        and linear.weight.numel() <= _MAX_JOINED_WEIGHT
        and x.numel() * linear.weight.shape[0] <= _MAX_JOINED_MULTIPLICATIONS
    )


def _can_bypass(linear: Any, x: Tensor) -> bool:
    return is_eager_inference() and is_dense_linear(linear) and is_eligible(x, 2)
