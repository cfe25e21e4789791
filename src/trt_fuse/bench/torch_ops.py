"""Each op as a PyTorch user would write it. They write the same outputs as the plugin does."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from trt_fuse.bench.cases import Case, Yardstick
from trt_fuse.plugins.host import Format

Function = Callable[..., list[Any]]

_LIGER_INSTALLED = importlib.util.find_spec("liger_kernel") is not None


@dataclass(frozen=True)
class Peer:
    function: Function
    capturable: bool = True  # False if it waits for the GPU, which a CUDA graph can't hold


def peers_of(case: Case) -> dict[str, Peer]:
    eager, liger = _SPELLINGS[case.fusion](case)
    if case.held_to == Yardstick.CUBLAS:  # which is all that eager and torch.compile would call
        return {Yardstick.CUBLAS: Peer(eager)}
    torch.compiler.reset()  # or it would stop compiling after a few shapes
    peers = {"eager": Peer(eager), "torch.compile": Peer(torch.compile(eager, dynamic=False))}
    return peers | ({"liger": liger} if liger and _LIGER_INSTALLED else {})


def _liger() -> Any:
    return importlib.import_module("liger_kernel.transformers.functional")


def _transpose_layernorm(case: Case) -> tuple[Function, Peer | None]:
    epsilon = case.attributes["epsilon"]

    def transposed(x: Any) -> Any:
        return x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)

    def eager(x: Any, gamma: Any, beta: Any) -> list[Any]:
        rows = transposed(x)
        return [functional.layer_norm(rows, gamma.shape, gamma, beta, epsilon), rows]

    def liger(x: Any, gamma: Any, beta: Any) -> list[Any]:
        rows = transposed(x)
        return [_liger().liger_layer_norm(rows, gamma, beta, epsilon), rows]

    return eager, Peer(liger)


def _cross_entropy(case: Case) -> tuple[Function, Peer | None]:
    reduction = case.attributes["reduction"]
    with_softmax = case.attributes["extra_output"] == "softmax"

    def eager(logits: Any, labels: Any) -> list[Any]:
        loss = functional.cross_entropy(logits, labels, reduction=reduction)
        return [loss, logits.softmax(1)] if with_softmax else [loss]

    def liger(logits: Any, labels: Any) -> list[Any]:
        return [_liger().liger_cross_entropy(logits, labels, reduction=reduction)]

    liger_has_it = len(case.shape) == 2 and case.mode.startswith("hard") and not with_softmax
    return eager, Peer(liger, capturable=False) if liger_has_it else None


def _groupnorm(case: Case) -> tuple[Function, Peer | None]:
    groups, epsilon = case.attributes["groups"], case.attributes["epsilon"]

    def eager(x: Any, gamma: Any, beta: Any, addend: Any = None) -> list[Any]:
        total = x if addend is None else x + addend[:, :, None, None]
        y = functional.group_norm(total, groups, gamma, beta, epsilon)
        y = functional.silu(y) if case.attributes["activation"] == "silu" else y
        is_last = case.format == Format.HWC8
        return [y.contiguous(memory_format=torch.channels_last) if is_last else y]

    return eager, None


def _add_layernorm(case: Case) -> tuple[Function, Peer | None]:
    def eager(x: Any, residual: Any, gamma: Any, beta: Any, bias: Any = None) -> list[Any]:
        total = x + residual if bias is None else x + bias + residual
        epsilon = case.attributes["epsilon"]
        return [functional.layer_norm(total, gamma.shape, gamma, beta, epsilon), total]

    return eager, None


def _geglu(case: Case) -> tuple[Function, Peer | None]:
    def eager(x: Any) -> list[Any]:
        value, gate = x.chunk(2, -1)
        return [value * functional.gelu(gate)]

    return eager, None


def _softmax(case: Case) -> tuple[Function, Peer | None]:
    axis, scale = case.attributes["axis"], case.attributes["scale"]
    softmax = torch.log_softmax if case.attributes["log"] else torch.softmax
    return lambda x: [softmax(x if scale == 1 else x * scale, axis)], None


def _transpose(case: Case) -> tuple[Function, Peer | None]:
    perm = tuple(map(int, case.attributes["perm"].split(",")))
    return lambda x: [x.permute(perm).contiguous()], None


def _product(case: Case) -> tuple[Function, Peer | None]:
    return lambda a, b: [a @ (b.mT if case.attributes["transpose_b"] else b)], None


def _head(case: Case) -> tuple[Function, Peer | None]:
    reduction = case.attributes["reduction"]

    def eager(x: Any, weight: Any, labels: Any) -> list[Any]:
        return [functional.cross_entropy(functional.linear(x, weight), labels, reduction=reduction)]

    return eager, None


def _pointwise(case: Case) -> tuple[Function, Peer | None]:
    groups: dict[str, Function] = {
        "swiglu": lambda gate, up: [functional.silu(gate) * up],
        "gated residual": lambda x, gate, skip: [x * gate.tanh() + skip],
        "bias silu": lambda x, bias: [functional.silu(x + bias)],
        "bit mask": lambda x, flags: [x * (flags & 1)],
    }
    return groups[case.mode], None


_SPELLINGS = {
    "transpose_layernorm": _transpose_layernorm,
    "softmax_cross_entropy": _cross_entropy,
    "groupnorm": _groupnorm,
    "add_layernorm": _add_layernorm,
    "geglu": _geglu,
    "softmax": _softmax,
    "transpose": _transpose,
    "matmul": _product,
    "bmm": _product,
    "linear_cross_entropy": _head,
    "pointwise": _pointwise,
}
