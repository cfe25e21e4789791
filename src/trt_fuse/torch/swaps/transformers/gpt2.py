"""The blocks of GPT-2."""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from trt_fuse.torch.swaps.layers import (
    add_and_normalize,
    is_layer_norm,
)
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain

# The names of a block's arguments differ between releases of the library.
_BLOCK_ARGUMENTS = list(inspect.signature(GPT2Block.forward).parameters)[2:]


def _gpt2_block_forward(
    block: Any, _: Fusions, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    options = {"use_cache": False, **dict(zip(_BLOCK_ARGUMENTS, args, strict=False)), **kwargs}
    options.pop("encoder_attention_mask", None)
    if options.pop("encoder_hidden_states", None) is not None:
        return GPT2Block.forward(block, hidden_states, *args, **kwargs)
    attended = block.attn(block.ln_1(hidden_states), **options)[0]
    normalized, total = add_and_normalize(block.ln_2, attended, hidden_states)
    return total + block.mlp(normalized)


def _swap_gpt2_block(block: nn.Module, swapper: Swapper) -> None:
    if is_plain(block, GPT2Block) and is_layer_norm(block.ln_2):
        swapper.swap(block, _gpt2_block_forward, ["add_layernorm"])


RULES: tuple[Rule, ...] = (_swap_gpt2_block,)
