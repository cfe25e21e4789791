"""The benchmark cases, peers and targets of `qk_rope`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trt_fuse.bench.case import BF16, FP32, Case, Function, Peer, Shape, liger_functions, normal
from trt_fuse.plugins.host import TensorSpec
from trt_fuse.plugins.ops.qk_rope.spec import SPEC, operands, pairing
from trt_fuse.plugins.spec import Array


@dataclass(frozen=True)
class QkRopeCase(Case):
    """The sample has a few tokens of each stream, which the full-size inputs repeat."""

    large_target = 0.88

    tokens: tuple[int, ...] = ()  # of each stream

    def full_inputs(self, sample: Sequence[TensorSpec]) -> list[TensorSpec]:
        batch, total = self.shape[:2]
        heads, weights, tables = operands(sample, len(self.tokens), str(self.attributes["norm"]))
        return [
            *(
                replace(spec, shape=(batch, self.tokens[index // 2], *spec.shape[2:]))
                for index, spec in enumerate(heads)
            ),
            *weights,
            *(replace(spec, shape=(1, total, spec.shape[2])) for spec in tables),
        ]

    def expected(self, inputs: Sequence[Array]) -> list[Array]:
        period = inputs[0].shape[1]
        rows = np.concatenate(
            [i * period + np.arange(n) % period for i, n in enumerate(self.tokens)]
        )
        return [y.astype(FP32)[:, rows] for y in super().expected(inputs)]

    def eager(self) -> Function:
        import torch
        from torch.nn import functional

        norm, rotation = (str(self.attributes[name]) for name in ("norm", "rotation"))

        def normalized(x: Any, weight: Any) -> Any:
            rows = x.flatten(2) if norm == "all" else x
            epsilon = float(self.attributes["epsilon"])
            return functional.rms_norm(rows, weight.shape, weight, epsilon).view_as(x)

        def rotated(x: Any, cos: Any, sin: Any) -> Any:
            if rotation == "halves":
                first, second = x.chunk(2, -1)
                partners = torch.cat([-second, first], -1)
            else:
                partners = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
            return (x * cos[:, :, None] + partners * sin[:, :, None]).to(x.dtype)

        def function(*inputs: Any) -> list[Any]:
            heads, weights, tables = operands(inputs, len(self.tokens), norm)
            if weights:
                heads = list(map(normalized, heads, weights))
            if len(heads) == 4:
                heads = [torch.cat(list(heads[side::2]), 1) for side in range(2)]
            return [rotated(x, *tables) for x in heads]

        return function

    def liger(self) -> Peer | None:
        if (self.attributes["norm"], self.attributes["rotation"]) != ("none", "halves"):
            return None
        rope = liger_functions().liger_rope

        def in_place(q: Any, k: Any, cos: Any, sin: Any) -> list[Any]:
            return [y.transpose(1, 2) for y in rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)]

        return Peer(in_place)


def qk_rope(
    model: str,
    tokens: tuple[int, ...],
    heads: int,
    norm: str,
    rotation: str = "interleaved",
    batch: int = 1,
    group: int = 1,
) -> Case:
    """`group` query heads share a key head. Tables are FP32 but in language models."""

    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        period, (heads, size) = math.gcd(64, *tokens), shape[2:]
        counts = [heads, max(heads // group, 1)] * len(tokens)
        inputs = [normal(random, (1, period, count, size), BF16) for count in counts]
        if norm != "none":
            inputs += [normal(random, (size * (n if norm == "all" else 1),), BF16) for n in counts]
        angles = random.uniform(-np.pi, np.pi, (1, period, size // 2))
        angles = np.tile(angles[..., pairing(rotation, size)[2]], (1, len(tokens), 1))
        dtype = BF16 if rotation == "halves" else FP32
        return [*inputs, np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)]

    attributes = SPEC.defaults | {"norm": norm, "rotation": rotation, "streams": len(tokens)}
    shape = (batch, sum(tokens), heads, 128)
    return QkRopeCase(
        SPEC.name, SPEC.plugin, attributes, shape, BF16, make_inputs, 0, mode=model, tokens=tokens
    )


CASES = [
    qk_rope("FLUX.1 joint", (512, 4096), 24, "head"),
    qk_rope("FLUX.1 single", (4608,), 24, "head"),
    qk_rope("Wan 1.3B", (32760,), 12, "all"),
    qk_rope("Llama 8B", (2048,), 32, "none", "halves", batch=4, group=4),
    qk_rope("Qwen3 8B", (2048,), 32, "head", "halves", group=4),
]
