"""The benchmark cases, peers and targets of `attention_8bit`."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_fuse.bench.case import BF16, FP16, FP32, Baseline, Case, Function, Shape, normal
from trt_fuse.bench.cases.qk_rope import qk_rope
from trt_fuse.plugins.harness import accuracy
from trt_fuse.plugins.ops.attention_8bit.spec import SPEC, attend_exactly, by_head, prepare
from trt_fuse.plugins.spec import Array

_CHECKED_QUERIES = 64


@dataclass(frozen=True)
class AttentionCase(Case):
    """Its shape is (batch, tokens, heads, head size)."""

    baseline = Baseline.CUDNN
    baseline_target = 1.15
    mean_target = 1.3

    @property
    def flops(self) -> int:
        batch, tokens, heads, size = self.shape
        return 4 * batch * heads * tokens**2 * size

    def expected(self, inputs: Sequence[Array]) -> list[Array]:
        x = prepare(self.attributes, [x[-1:] if x.ndim == 4 else x for x in inputs])
        return [by_head(attend_exactly, x._replace(q=x.q[:, -_CHECKED_QUERIES:]))]

    def disagreement(self, actual: Array, expected: Array) -> str | None:
        return accuracy.disagreement(actual, expected, SPEC.error_limit)

    def eager(self) -> Function:
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel

        is_flash = self.baseline == Baseline.FLASH
        backend = SDPBackend.FLASH_ATTENTION if is_flash else SDPBackend.CUDNN_ATTENTION
        chain = qk_rope("", self.shape[1:2], self.shape[2], "head").eager()
        compiled = torch.compile(chain, dynamic=False)

        def function(*inputs: Any) -> list[Any]:
            *qk, v = inputs
            if self.attributes["norm"] != "none":
                qk = (compiled if v.is_cuda else chain)(*qk)
            with sdpa_kernel(backend) if v.is_cuda else contextlib.nullcontext():
                heads_first = (x.transpose(1, 2) for x in (*qk, v))
                y = torch.nn.functional.scaled_dot_product_attention(*heads_first)
            return [y.transpose(1, 2).flatten(2)]  # a view, since y is laid out like Q

        return function


class VideoCase(AttentionCase):
    baseline_target = 1.45


class MmaSyncCase(AttentionCase):
    """The kernel of GPUs other than Hopper, against the kernel that PyTorch has for those."""

    baseline = Baseline.FLASH
    baseline_target = mean_target = 1.2


def attention(
    model: str, shape: Shape, kind: type[AttentionCase] = AttentionCase, rope: bool = False
) -> Case:
    dtype = FP16 if model in ("SDXL", "SD 1.5") else BF16

    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        q, k, v = (normal(random, shape, dtype) for _ in range(3))
        if not rope:
            return [q, k, v]
        weights = random.uniform(0.8, 1.2, (2, shape[3])).astype(dtype)
        angles = random.uniform(-np.pi, np.pi, (1, shape[1], shape[3] // 2)).repeat(2, 2)
        return [q, k, *weights, np.cos(angles).astype(FP32), np.sin(angles).astype(FP32), v]

    attributes = SPEC.defaults | ({"norm": "head"} if rope else {"rotation": "none"})
    mode = model + " with norms and rotation" * rope
    if kind is MmaSyncCase:
        attributes["value_precision"], mode = "fp16", f"{mode} mma.sync"
    return kind(SPEC.name, SPEC.plugin, attributes, shape, dtype, make_inputs, 0, mode=mode)


_SHAPES = {
    "FLUX": (1, 4608, 24, 128),
    "Wan": (1, 32760, 12, 128),
    "SD3": (2, 4429, 24, 64),
    "SDXL": (2, 4096, 10, 64),
    "SD 1.5": (2, 4096, 8, 40),
}
CASES = [
    *(attention(m, s, VideoCase if m == "Wan" else AttentionCase) for m, s in _SHAPES.items()),
    attention("FLUX", _SHAPES["FLUX"], rope=True),
    *(attention(model, shape, MmaSyncCase) for model, shape in _SHAPES.items()),
]
