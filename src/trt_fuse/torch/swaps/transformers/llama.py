"""The decoder layers of Llama, Qwen2 and Qwen3, which differ only in their attention's extras."""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from trt_fuse.torch.swaps.layers import is_inference, ops
from trt_fuse.torch.swaps.linears import is_dense_linear
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain

_LAYERS = (llama.LlamaDecoderLayer, qwen2.Qwen2DecoderLayer, qwen3.Qwen3DecoderLayer)
_ATTENTIONS = (llama.LlamaAttention, qwen2.Qwen2Attention, qwen3.Qwen3Attention)
_MLPS = (llama.LlamaMLP, qwen2.Qwen2MLP, qwen3.Qwen3MLP)
_NORMS = (llama.LlamaRMSNorm, qwen2.Qwen2RMSNorm, qwen3.Qwen3RMSNorm)

# The releases that renamed `past_key_values` to `cache` also give the cache the call's options.
_IS_CACHE_RENAMED = "cache" in inspect.signature(llama.LlamaAttention.forward).parameters
_CACHE, _OTHER_NAME = ("cache", "past_key_values")[:: 1 if _IS_CACHE_RENAMED else -1]


def _is_plain_one_of(module: Any, kinds: tuple[type, ...]) -> bool:
    return any(is_plain(module, kind) for kind in kinds)


def _are_rms_norms(norms: list[Any], x: Tensor | None = None) -> bool:
    """Whether the norms are the library's own. With another type than `x`, they would change it."""
    return all(
        _is_plain_one_of(norm, _NORMS) and (x is None or norm.weight.dtype == x.dtype)
        for norm in norms
    )


def _can_swap(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    # Hooks are allowed: they still run, and output_hidden_states leaves some on every layer.
    return type(module) in kinds and "forward" not in vars(module)


def _layer_norms(layer: Any) -> list[Any]:
    return [layer.input_layernorm, layer.post_attention_layernorm]


def _layer_forward(
    layer: Any, fusions: Fusions, hidden_states: Tensor, *args: Any, **options: Any
) -> Tensor:
    x, (first, second) = hidden_states, _layer_norms(layer)
    if args or not (_are_rms_norms([first, second], x) and is_inference(layer, x)):
        return type(layer).forward(layer, x, *args, **options)

    if "adaln" in fusions:
        normalized = ops.adaln(x, gamma=first.weight, norm="rms", epsilon=first.variance_epsilon)
    else:
        normalized = first(x)
    attended = layer.self_attn(hidden_states=normalized, **{"attention_mask": None, **options})[0]
    if "add_rmsnorm" in fusions:
        normalized, x = ops.add_rmsnorm_with_sum(
            attended, x, second.weight, second.variance_epsilon
        )
    else:
        x = x + attended
        normalized = second(x)
    return x + layer.mlp(normalized)


def _swap_layer(layer: nn.Module, swapper: Swapper) -> None:
    if _can_swap(layer, _LAYERS) and _are_rms_norms(_layer_norms(layer)):
        swapper.swap(layer, _layer_forward, ["adaln", "add_rmsnorm"])


def _head_norms(attention: Any) -> list[Any]:
    return [attention.q_norm, attention.k_norm] if type(attention) is qwen3.Qwen3Attention else []


def _prepare(attention: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    normalization: dict[str, Any] = {"norm": "none"}
    if norms := _head_norms(attention):
        normalization = {
            "norm": "head",
            "q_weight": norms[0].weight,
            "k_weight": norms[1].weight,
            "epsilon": norms[0].variance_epsilon,
        }
    return ops.qk_rope(query, key, cos=cos, sin=sin, rotation="halves", **normalization)


def _attention_forward(
    attention: Any, _: Fusions, hidden_states: Tensor, *args: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    x, tables, norms = hidden_states, options.get("position_embeddings"), _head_norms(attention)
    drops_out = attention.training and attention.attention_dropout > 0
    is_usual_call = not (args or _OTHER_NAME in options or drops_out)
    if not (
        is_usual_call
        and tables is not None
        and tables[0].dtype == x.dtype
        and _are_rms_norms(norms, x)
        and all(norm.variance_epsilon == norms[0].variance_epsilon for norm in norms)
        and is_inference(attention, x)
    ):
        return type(attention).forward(attention, x, *args, **options)

    del options["position_embeddings"]
    mask, cache = options.pop("attention_mask", None), options.pop(_CACHE, None)
    query, key, value = (
        project(x).reshape(x.shape[0], x.shape[1], -1, attention.head_dim)
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    query, key = _prepare(attention, query, key, *tables)
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    if cache is not None:
        for_cache = {"kwargs": dict(options)} if _IS_CACHE_RENAMED else {}
        key, value = cache.update(key, value, attention.layer_idx, **for_cache)
    if hasattr(attention, "sliding_window"):
        options["sliding_window"] = attention.sliding_window
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, llama.eager_attention_forward
    )
    mixed, probabilities = attend(
        attention, query, key, value, mask, dropout=0.0, scaling=attention.scaling, **options
    )
    return attention.o_proj(mixed.reshape(x.shape[0], x.shape[1], -1)), probabilities


def _swap_attention(attention: nn.Module, swapper: Swapper) -> None:
    if _can_swap(attention, _ATTENTIONS) and _are_rms_norms(_head_norms(attention)):
        swapper.swap(attention, _attention_forward, ["qk_rope"])


def _is_swiglu(mlp: Any) -> bool:
    return (
        is_dense_linear(mlp.up_proj)
        and is_dense_linear(mlp.gate_proj)
        and (mlp.up_proj.bias is None) == (mlp.gate_proj.bias is None)
        and _is_plain_one_of(mlp.act_fn, (SiLUActivation, nn.SiLU))
    )


def _mlp_forward(mlp: Any, _: Fusions, x: Tensor) -> Tensor:
    if not (_is_swiglu(mlp) and is_inference(mlp, x)):
        return type(mlp).forward(mlp, x)
    up, gate = mlp.up_proj, mlp.gate_proj
    parameters = (up.weight, gate.weight, up.bias, gate.bias)
    return mlp.down_proj(ops.linear_glu(x, *parameters, activation="silu", transpose_weight=True))


def _swap_mlp(mlp: Any, swapper: Swapper) -> None:
    if _can_swap(mlp, _MLPS) and _is_swiglu(mlp):
        swapper.swap(mlp, _mlp_forward, ["linear_glu"], [mlp.up_proj, mlp.gate_proj])


RULES: tuple[Rule, ...] = (_swap_layer, _swap_attention, _swap_mlp)
