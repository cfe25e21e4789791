"""The operator `attention_8bit`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_fuse.plugins.ops.attention_8bit.spec import LARGEST_HEAD_SIZE, SPEC
from trt_fuse.torch.call import INDICES, TensorType
from trt_fuse.torch.ops.qk_rope import QkCall
from trt_fuse.torch.registration import register


@dataclass
class _Leading:
    """As the last base class, this puts its fields before QkCall's others."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    q2: Tensor | None = None
    k2: Tensor | None = None
    v2: Tensor | None = None


@register
@dataclass
class Attention8Bit(QkCall, _Leading):
    spec = SPEC

    value_layout: str = SPEC.defaults["value_layout"]
    value_offset: int = SPEC.defaults["value_offset"]
    scale: float = SPEC.defaults["scale"]
    value_precision: str = SPEC.defaults["value_precision"]

    @property
    def with_mask(self) -> bool:
        return self.mask is not None

    def check_operands(self) -> None:
        super().check_operands()
        batch, _, heads, size = self._extents("q")
        key_batch, keys, key_heads, _ = self._joined(("k", "k2"))
        self.require(size % 2 == 0, "an even head size")
        self.require(size > 0, "heads that are not empty")
        self.require(size <= LARGEST_HEAD_SIZE, f"a head size of at most {LARGEST_HEAD_SIZE}")
        self.require(batch == key_batch, "q and k to have one batch size")
        self.require(key_heads > 0, "k with at least one head")
        self.require(heads % key_heads == 0, "q's heads to be a multiple of k's")
        for k, v in [("k", "v"), ("k2", "v2")][: self.streams]:
            for own, wanted in zip(self._extents(v), self._extents(k), strict=True):
                self.require(own == wanted, f"{v} with {k}'s batch, tokens and heads")
        if self.mask is not None:
            shape = (1 if self.mask.shape[:1] == (1,) else batch, keys)
            self.require_operand("mask", [torch.bool, *INDICES], shape, "shape (batch or 1, keys)")

    def results(self) -> list[TensorType]:
        batch, tokens, heads, size = self._joined(("q", "q2"))
        return [TensorType([batch, tokens, heads * size], self.q.dtype)]

    def plugin_inputs(self, to_int32: Callable[[Any], Any]) -> list[Any]:
        tensors = self.tensors()
        return [to_int32(self.mask) if n == "mask" else tensors[n] for n in self._wanted()]

    def _value_names(self) -> list[str]:
        return ["v", "v2"][: self.streams]

    def _head_names(self) -> list[str]:
        return [*super()._head_names(), *self._value_names()]

    def _wanted(self) -> list[str]:
        return [*super()._wanted(), *self._value_names(), *["mask"] * self.with_mask]

    def _packing(self, name: str) -> tuple[str, int, int]:
        if name[0] == "v":
            return self.value_layout, self.key_heads, self.value_offset
        return super()._packing(name)
