"""A small GPT-2, with the loss that `transformers` computes when it is given labels."""

import numpy as np
import onnx

from trt_fuse.models.samples.layers import attention, gelu, layer_norm, linear
from trt_fuse.models.samples.tracer import Tensor, Tracer

_VOCABULARY = 1001  # odd, like GPT-2's 50257, so that rows of logits start unaligned
_MAX_TOKENS = 1024
_WIDTH = 64
_HEADS = 4
_BLOCKS = 2
_IGNORE_INDEX = -100


def language_model(*, dynamic: bool = False, seed: int = 0) -> onnx.ModelProto:
    """A small causal language model with random weights.

    It maps `input_ids` and `labels`, both [2,16], to `logits` [2,16,1001] and `loss`: the mean
    cross entropy of each position against the next label, skipping labels of -100. With
    `dynamic`, the batch may be any size, and the sequence up to 1024 tokens.
    """
    shape = ("batch", "sequence") if dynamic else (2, 16)
    t = Tracer("language_model", seed)
    input_ids = t.input("input_ids", np.int64, shape)
    labels = t.input("labels", np.int64, shape)

    length = t.size(input_ids, 1)
    positions = t.op("Range", 0, length, 1, shape=shape[1:])
    tokens = _embedding(t, "wte", input_ids, _VOCABULARY)
    x = t.op("Add", tokens, _embedding(t, "wpe", positions, _MAX_TOKENS))
    mask = _causal_mask(t, positions)
    for index in range(_BLOCKS):
        x = _block(t, f"h.{index}", x, mask)
    logits = linear(t, "lm_head", layer_norm(t, "ln_f", x), _VOCABULARY, bias=False)
    t.output("loss", _next_token_loss(t, logits, labels), [])
    t.output("logits", logits, [*shape, _VOCABULARY])
    return t.export()


def _embedding(t: Tracer, name: str, ids: Tensor, count: int) -> Tensor:
    with t.scope(name):
        table = t.weight("weight", [count, _WIDTH], spread=1)
        return t.op("Gather", table, ids, shape=[*ids.shape, _WIDTH])


def _causal_mask(t: Tracer, positions: Tensor) -> Tensor:
    length = positions.shape[0]
    with t.scope("mask"):
        queries = t.op("Unsqueeze", positions, [1], shape=[length, 1])
        is_future = t.op("Greater", positions, queries, shape=[length, length])
        return t.op("Where", is_future, np.finfo(np.float32).min, 0.0)


def _block(t: Tracer, name: str, x: Tensor, mask: Tensor) -> Tensor:
    with t.scope(name):
        y = layer_norm(t, "ln_1", x)
        x = t.op("Add", x, attention(t, "attn", y, y, _HEADS, mask))
        y = gelu(t, linear(t, "mlp.c_fc", layer_norm(t, "ln_2", x), 4 * _WIDTH))
        return t.op("Add", x, linear(t, "mlp.c_proj", y, _WIDTH))


def _next_token_loss(t: Tracer, logits: Tensor, labels: Tensor) -> Tensor:
    """Shifts the labels rather than the far larger logits, as `transformers` does."""
    with t.scope("loss"):
        padded = t.op("Pad", labels, [0, 0, 0, 1], _IGNORE_INDEX, shape=[labels.shape[0], None])
        shifted = t.op("Slice", padded, [1], [np.iinfo(np.int64).max], [1], shape=labels.shape)
        return t.op(
            "SoftmaxCrossEntropyLoss",
            t.reshape(logits, [-1, _VOCABULARY]),
            t.reshape(shifted, [-1]),
            shape=[],
            ignore_index=_IGNORE_INDEX,
            reduction="mean",
        )
