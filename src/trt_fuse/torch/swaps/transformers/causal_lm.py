"""The LM head and loss of causal language models."""

import inspect
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast
from transformers.models.gpt2.modeling_gpt2 import GPT2LMHeadModel

from trt_fuse.torch.call import FLOATS
from trt_fuse.torch.swaps.layers import (
    has_dense_weight,
    is_eligible,
    ops,
)
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain

# Their logits are `lm_head` of the base model's result. Many others scale or cap them.
_PLAIN_HEADS = {
    "transformers.models.gpt2.modeling_gpt2.GPT2LMHeadModel",
    "transformers.models.llama.modeling_llama.LlamaForCausalLM",
    "transformers.models.mistral.modeling_mistral.MistralForCausalLM",
    "transformers.models.qwen2.modeling_qwen2.Qwen2ForCausalLM",
    "transformers.models.qwen3.modeling_qwen3.Qwen3ForCausalLM",
}
_LOSS_OPTIONS = ("num_items_in_batch", "ignore_index", "shift_labels")


def _next_token_loss(
    loss_of: Any,
    inputs: tuple[Tensor, ...],
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **operands: Tensor | None,
) -> Tensor:
    """Computes ForCausalLMLoss with the operator `loss_of`. `inputs[0]` has a row per token."""
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.reshape(-1).to(inputs[0].device)
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = loss_of(*inputs, targets, **operands, reduction=reduction, ignore_index=ignore_index)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _loss_options(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in _LOSS_OPTIONS if name in given}


def _loss_of_logits(
    logits: Tensor, labels: Tensor, vocab_size: int, *args: Any, **kwargs: Any
) -> Tensor:
    if logits.dtype not in FLOATS:
        return ForCausalLMLoss(logits, labels, vocab_size, *args, **kwargs)
    rows = logits.reshape(-1, vocab_size)
    return _next_token_loss(
        ops.softmax_cross_entropy, (rows,), labels, *args, **_loss_options(kwargs)
    )


def _has_causal_loss(model: Any) -> bool:
    if "_loss_function" in model.__dict__:
        return model._loss_function is ForCausalLMLoss
    return LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss) is ForCausalLMLoss


def _head_forward(model: Any, _: Fusions, *args: Any, **kwargs: Any) -> Any:
    """Computes the loss without logits, unless the call has `logits_to_keep` or wants a tuple."""
    head, return_dict = model.lm_head, kwargs.get("return_dict")
    wants_loss_alone = (
        kwargs.get("labels") is not None
        and "logits_to_keep" not in kwargs
        and (model.config.return_dict if return_dict is None else return_dict)
    )
    can_fuse = is_plain(head, nn.Linear) and is_eligible(head.weight, 2) and _has_causal_loss(model)
    if len(args) > 1 or not (wants_loss_alone and can_fuse):
        return type(model).forward(model, *args, **kwargs)

    labels = kwargs.pop("labels")
    body = model.base_model(*args, **{**kwargs, "return_dict": True})
    inputs = (body.last_hidden_state.flatten(0, -2), head.weight)
    options = _loss_options(kwargs)
    loss = _next_token_loss(ops.linear_cross_entropy, inputs, labels, bias=head.bias, **options)
    is_gpt2 = isinstance(model, GPT2LMHeadModel)
    output = CausalLMOutputWithCrossAttentions if is_gpt2 else CausalLMOutputWithPast
    return output(loss=loss, **{key: body[key] for key in body if key != "last_hidden_state"})


def _swap_loss(model: nn.Module, swapper: Swapper) -> None:
    if not isinstance(model, PreTrainedModel) or not _has_causal_loss(model):
        return
    kind = type(model)
    if (
        "linear_cross_entropy" in swapper.named  # since it changes what the model returns
        and f"{kind.__module__}.{kind.__name__}" in _PLAIN_HEADS
        and is_plain(model, kind)
        and is_plain(model.lm_head, nn.Linear)
        and has_dense_weight(model.lm_head)
    ):
        swapper.swap(model, _head_forward, ["linear_cross_entropy"], [model.lm_head])
    elif "softmax_cross_entropy" in swapper.fusions and _calls_loss_function(model):
        swapper.set(model, "_loss_function", _loss_of_logits, ["softmax_cross_entropy"])


def _calls_loss_function(model: Any) -> bool:
    return "loss_function" in inspect.unwrap(type(model).forward).__code__.co_names


RULES: tuple[Rule, ...] = (_swap_loss,)
