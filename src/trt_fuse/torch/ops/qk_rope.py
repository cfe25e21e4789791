"""The operator `qk_rope`."""

import torch
from torch import Tensor

from trt_fuse.plugins.ops.qk_rope.spec import SPEC
from trt_fuse.torch.call import OpCall, Shape, TensorType
from trt_fuse.torch.registration import register

_SIDES = (("q", "q2"), ("k", "k2"))


class QkCall(OpCall):
    """The arguments that prepare Q and K, which `attention_8bit` has too."""

    q: Tensor
    k: Tensor
    q2: Tensor | None = None
    k2: Tensor | None = None
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    q2_weight: Tensor | None = None
    k2_weight: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    norm: str = SPEC.defaults["norm"]
    epsilon: float = SPEC.defaults["epsilon"]
    rotation: str = SPEC.defaults["rotation"]
    rotary_size: int = SPEC.defaults["rotary_size"]
    input_layout: str = SPEC.defaults["input_layout"]
    head_size: int = SPEC.defaults["head_size"]
    query_heads: int = SPEC.defaults["query_heads"]
    key_heads: int = SPEC.defaults["key_heads"]
    query_offset: int = SPEC.defaults["query_offset"]
    key_offset: int = SPEC.defaults["key_offset"]

    @property
    def streams(self) -> int:
        return 1 if self.q2 is None else 2

    def check_operands(self) -> None:
        inputs, wanted = self._head_names(), self._wanted()
        self.require(
            set(self.tensors()) == set(wanted),
            f"exactly the tensors {', '.join(wanted)} with norm={self.norm!r} and "
            f"rotation={self.rotation!r}",
        )
        for name in inputs:
            layout = self._packing(name)[0]
            rank = 3 if layout == "packed" else 4
            need = f"{name} with {rank} axes in the layout {layout!r}"
            self.require(getattr(self, name).ndim == rank, need)
            self.require_tensor(name, [self.q.dtype], rank)
        for name in inputs:
            self._check_heads(name)
        self.require(self.rotary_size % 2 == 0, "an even rotary_size")
        if self.cos is not None:
            self._check_tables(self.cos)

    def _head_names(self) -> list[str]:
        return ["q", "k", "q2", "k2"][: 2 * self.streams]

    def _wanted(self) -> list[str]:
        """Names the tensors that these attributes call for, in the plugin's order."""
        heads = QkCall._head_names(self)
        weights = [f"{name}_weight" for name in heads if self.norm != "none"]
        return [*heads, *weights, *(["cos", "sin"] if self.rotation != "none" else [])]

    def _packing(self, name: str) -> tuple[str, int, int]:
        """Returns an input's layout, and its heads and offset if that is packed."""
        if name[0] == "k":
            return self.input_layout, self.key_heads, self.key_offset
        return self.input_layout, self.query_heads, self.query_offset

    def _extents(self, name: str) -> Shape:
        """Returns an input's batch, tokens, heads and head size."""
        shape, (layout, heads, _) = getattr(self, name).shape, self._packing(name)
        if layout == "packed":
            return (*shape[:2], heads, self.head_size)
        return [shape[layout.index(axis)] for axis in "bshd"]

    def _joined(self, side: tuple[str, str]) -> Shape:
        batch, tokens, heads, size = self._extents(side[0])
        return batch, tokens + (0 if self.q2 is None else self._extents(side[1])[1]), heads, size

    def _check_heads(self, name: str) -> None:
        batch, _, heads, size = self._extents(name)
        first_batch, _, first_heads, _ = self._extents(name[0])
        self.require(size == self._extents("q")[3], "one head size")
        self.require(batch == first_batch, "both streams to have one batch size")
        self.require(heads == first_heads, "both streams to have as many heads")
        layout, count, offset = self._packing(name)
        if layout == "packed":
            self.require(
                min(count, self.head_size) > 0, "head_size, query_heads and key_heads, if packed"
            )
            end = offset + heads * size
            self.require(end <= getattr(self, name).shape[2], f"{name} at least {end} wide")
        if self.q_weight is not None and name[0] != "v":
            dtypes = [self.q.dtype, torch.float32] if name == "q" else [self.q_weight.dtype]
            channels = size if self.norm == "head" else heads * size
            self.require_operand(f"{name}_weight", dtypes, [channels], "one value a channel")

    def _check_tables(self, cos: Tensor) -> None:
        head_size = self._extents("q")[3]
        size = self.rotary_size or head_size
        self.require(size % 2 == 0, "an even number of channels to rotate")
        self.require(size <= head_size, "a rotary_size of at most the head size")
        words = "shape (batch or 1, tokens, rotated channels or half as many)"
        self.require(cos.ndim == 3, f"cos of {words}")
        width = size if cos.shape[2] == size else size // 2
        for batch, tokens, _, _ in map(self._joined, _SIDES):
            shape = (1 if cos.shape[0] == 1 else batch, tokens, width)
            self.require_operand("cos", [self.q.dtype, torch.float32], shape, words)
        self.require_operand("sin", [cos.dtype], cos.shape, "cos's shape")


@register
class QkRope(QkCall):
    spec = SPEC
    output_count = 2

    output_layout: str = SPEC.defaults["output_layout"]

    def results(self) -> list[TensorType]:
        order = (0, 2, 1, 3) if self.output_layout == "bhsd" else (0, 1, 2, 3)
        return [
            TensorType([shape[axis] for axis in order], self.q.dtype)
            for shape in map(self._joined, _SIDES)
        ]
