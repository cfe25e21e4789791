"""A GPT-2-like language model with its loss, in PyTorch: stock, and with our custom ops."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

import trt_fuse.torch  # noqa: F401 (it registers the ops)

__all__ = ["Config", "FusedTransformer", "Transformer"]


@dataclass(frozen=True)
class Config:
    """GPT-2 small, with its 50257 tokens padded to a multiple of 64, which is faster in cuBLAS."""

    vocabulary: int = 50304
    positions: int = 1024
    width: int = 768
    heads: int = 12
    layers: int = 12


class _Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _feed_forward(config: Config) -> nn.Module:
    inner = 4 * config.width
    return nn.Sequential(
        nn.Linear(config.width, inner), nn.GELU("tanh"), nn.Linear(inner, config.width)
    )


class Transformer(nn.Module):
    """Maps tokens and labels, both (batch, length), to each position's loss. Weights are random.

    Each label is the next token. A label of -100 has a loss of 0.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width)  # tied to the LM head
        self.positions = nn.Embedding(config.positions, config.width)
        self.branches = nn.ModuleList(
            branch(config) for _ in range(config.layers) for branch in (_Attention, _feed_forward)
        )
        # One before each branch, and one before the LM head.
        self.norms = nn.ModuleList(nn.LayerNorm(config.width) for _ in range(2 * config.layers + 1))
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=config.width**-0.5)  # logits of about 1

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        residual = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        x = self.norms[0](residual)
        for index, branch in enumerate(self.branches):
            norm = cast(nn.LayerNorm, self.norms[index + 1])
            x, residual = self._add_and_normalize(branch(x), residual, norm)
        return self._losses(x, labels)

    def _add_and_normalize(
        self, x: Tensor, residual: Tensor, norm: nn.LayerNorm
    ) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total), total

    def _losses(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = functional.linear(x.flatten(0, 1), self.tokens.weight)
        return functional.cross_entropy(logits, labels.flatten(), reduction="none").view_as(labels)


class FusedTransformer(Transformer):
    """The same model on `add_layernorm` and `linear_cross_entropy`. Its losses are FP32."""

    @classmethod
    def sharing_weights(cls, stock: Transformer) -> "FusedTransformer":
        with torch.device("meta"):
            fused = cls(stock.config)
        fused.requires_grad_(False).load_state_dict(stock.state_dict(), assign=True)
        return fused

    @property
    def sites(self) -> dict[str, int]:
        return {"add_layernorm": len(self.branches), "linear_cross_entropy": 1}

    def _add_and_normalize(
        self, x: Tensor, residual: Tensor, norm: nn.LayerNorm
    ) -> tuple[Tensor, Tensor]:
        y, total = torch.ops.trt_fuse.add_layernorm_with_sum(
            x, residual, norm.weight, norm.bias, epsilon=norm.eps
        )
        return y, total

    def _losses(self, x: Tensor, labels: Tensor) -> Tensor:
        return torch.ops.trt_fuse.linear_cross_entropy(
            x, self.tokens.weight, labels, reduction="none"
        )
