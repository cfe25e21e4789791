"""A transformer's residual stream, whose additions run inside the norm that follows them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trt_fuse.torch.swaps.layers import ops


class Modulation(NamedTuple):
    """What conditions one branch. Each is (batch, tokens or 1, channels)."""

    shift: Tensor
    scale: Tensor
    gate: Tensor


def split_modulations(values: Tensor, count: int) -> list[Modulation]:
    """Splits the last axis into `count` modulations. Without a token axis, it gets one."""
    parts = (values[:, None] if values.ndim == 2 else values).chunk(3 * count, -1)
    return [Modulation(*parts[start : start + 3]) for start in range(0, 3 * count, 3)]


class Residual:
    """Stands for `x + gate * branch`, and puts off that sum until something reads it."""

    def __init__(self, x: Tensor, branch: Tensor | None = None, gate: Tensor | None = None) -> None:
        self._x, self._branch, self._gate = x, branch, gate

    def add(self, branch: Tensor, gate: Tensor | None = None) -> None:
        self._x, self._branch, self._gate = self.value(), branch, gate

    def add_layer(self, norm: nn.Module, layer: nn.Module, modulation: Modulation) -> None:
        """Adds the gated result of `layer`, which reads the modulated norm."""
        self.add(layer(self.modulate(norm, modulation)), modulation.gate)

    def modulate(self, norm: nn.Module, modulation: Modulation) -> Tensor:
        return self.normalize(norm, modulation.scale, modulation.shift)

    def normalize(
        self, norm: Any, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        """Returns `norm(sum) * (1 + scale) + shift` for a LayerNorm, and keeps the sum."""
        if self._branch is None:
            return self.finish(norm, scale, shift)
        normalized, total = ops.adaln_with_sum(*self._operands(norm, scale, shift))
        self._x, self._branch, self._gate = total, None, None
        return normalized

    def finish(self, norm: Any, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        """Computes the stream's last norm, which needn't write the sum."""
        return ops.adaln(*self._operands(norm, scale, shift))

    def value(self) -> Tensor:
        x, branch, gate = self._x, self._branch, self._gate
        if branch is not None:
            total = x + branch if gate is None else torch.addcmul(x, gate, branch).to(x.dtype)
            self._x, self._branch, self._gate = total, None, None
        return self._x

    def saturate(self) -> None:
        """In FP16, replaces infinities with the largest finite values."""
        if self._x.dtype == torch.float16:
            largest = torch.finfo(torch.float16).max
            self._x = self.value().clamp(-largest, largest)

    def without_first(self, tokens: int) -> "Residual":
        """Returns the stream less its first tokens. A pending gate must be per sample."""
        branch = None if self._branch is None else self._branch[:, tokens:]
        return Residual(self._x[:, tokens:], branch, self._gate)

    def _operands(self, norm: Any, scale: Tensor | None, shift: Tensor | None) -> tuple[Any, ...]:
        summands = (self._x, self._branch, self._gate)
        return (*summands, norm.weight, norm.bias, scale, shift, "layer", norm.eps)
