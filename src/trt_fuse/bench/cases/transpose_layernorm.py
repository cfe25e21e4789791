"""The benchmark cases, peers and targets of `transpose_layernorm`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trt_fuse.bench.case import (
    BF16,
    FP16,
    FP32,
    Case,
    Function,
    Peer,
    Shape,
    liger_functions,
    normal,
)
from trt_fuse.plugins.host import Format
from trt_fuse.plugins.ops.transpose_layernorm.spec import SPEC
from trt_fuse.plugins.spec import Array


class TransposeLayerNormCase(Case):
    def eager(self) -> Function:
        from torch.nn import functional

        return self._transpose_then(
            lambda x, gamma, *others: functional.layer_norm(x, gamma.shape, gamma, *others)
        )

    def liger(self) -> Peer:
        return Peer(self._transpose_then(liger_functions().liger_layer_norm))

    def _transpose_then(self, layer_norm: Callable[..., Any]) -> Function:
        import torch

        epsilon = self.attributes["epsilon"]

        def function(x: Any, gamma: Any, beta: Any) -> list[Any]:
            rows = x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
            return [layer_norm(rows, gamma, beta, epsilon), rows]

        return function


def transpose_layernorm(shape: Shape, dtype: DTypeLike, layout: Format = Format.LINEAR) -> Case:
    def make_inputs(shape: Shape, random: np.random.Generator) -> list[Array]:
        return [normal(random, shape, dtype), *normal(random, (2, shape[1]), dtype)]

    attributes = SPEC.defaults | {"output_transposed": 1}
    return TransposeLayerNormCase(
        SPEC.name, SPEC.plugin, attributes, shape, dtype, make_inputs, format=layout
    )


# Stable Diffusion 1.5's three sites, a large batch of the first, and ConvNeXt's first stage.
_FEATURE_MAPS = [
    (2, 320, 64, 64),
    (2, 640, 32, 32),
    (2, 1280, 16, 16),
    (16, 320, 128, 128),
    (64, 96, 56, 56),
]

CASES = [
    *(transpose_layernorm(shape, FP16, layout) for layout in Format for shape in _FEATURE_MAPS),
    transpose_layernorm((2, 1280, 8, 8), FP16),
    transpose_layernorm((2, 320, 64, 64), BF16),
    *(transpose_layernorm((2, 320, 96, 96), dtype, Format.HWC8) for dtype in (FP16, BF16)),
    transpose_layernorm((64, 96, 56, 56), FP32),
    *(transpose_layernorm((8, channels, 128, 128), FP16) for channels in (10, 21, 100)),
    transpose_layernorm((16, 96, 57, 57), FP16),
]
