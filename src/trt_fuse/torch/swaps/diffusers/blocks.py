"""The layers and checks that the diffusion transformers' blocks share."""

from typing import Any

from diffusers.models.activations import GELU
from diffusers.models.normalization import AdaLayerNormContinuous, FP32LayerNorm
from torch import Tensor, nn

from trt_fuse.torch.swaps.layers import is_inference
from trt_fuse.torch.swaps.linears import is_dense_linear, linear_gelu
from trt_fuse.torch.swaps.residual import Modulation, Residual, split_modulations
from trt_fuse.torch.swaps.swap import Fusions, Rule, Swapper, is_plain


def are_layer_norms(*norms: Any) -> bool:
    """Whether adaln computes each of these norms, whose parameters are optional."""
    return all(
        (is_plain(norm, nn.LayerNorm) or is_plain(norm, FP32LayerNorm))
        and len(norm.normalized_shape) == 1
        for norm in norms
    )


def is_adaptive_norm(layer: Any, kind: type) -> bool:
    """Whether `layer` is a `kind`, which modulates a LayerNorm by the embedding that it's given."""
    return is_plain(layer, kind) and are_layer_norms(layer.norm) and not getattr(layer, "emb", None)


def modulations_of(layer: Any, embedding: Tensor, count: int) -> list[Modulation]:
    return split_modulations(layer.linear(layer.silu(embedding)), count)


def last_norm(layer: Any, stream: Residual, embedding: Tensor) -> Tensor:
    """Applies an AdaLayerNormContinuous, whose scale comes before its shift."""
    scale, shift = layer.linear(layer.silu(embedding))[:, None].chunk(2, -1)
    return stream.finish(layer.norm, scale, shift)


def has_options(options: dict[str, Any]) -> bool:
    """Whether a model's call has an argument that is set, other than `return_dict`."""
    given = [value for name, value in options.items() if name != "return_dict"]
    return any(isinstance(value, Tensor) or bool(value) for value in given)


def _last_norm_forward(layer: Any, _: Fusions, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
    if (
        are_layer_norms(layer.norm)
        and is_inference(layer, x)
        and conditioning_embedding.dtype == x.dtype
    ):
        return last_norm(layer, Residual(x), conditioning_embedding)
    return AdaLayerNormContinuous.forward(layer, x, conditioning_embedding)


def _swap_last_norm(layer: nn.Module, swapper: Swapper) -> None:
    if is_adaptive_norm(layer, AdaLayerNormContinuous):
        swapper.swap(layer, _last_norm_forward, ["adaln"])


def _gelu_forward(layer: Any, _: Fusions, hidden_states: Tensor) -> Tensor:
    if _is_tanh_gelu(layer):
        return linear_gelu(layer.proj, hidden_states)
    return GELU.forward(layer, hidden_states)


def _is_tanh_gelu(layer: Any) -> bool:
    return layer.approximate == "tanh" and "gelu" not in layer.__dict__


def _swap_gelu(layer: Any, swapper: Swapper) -> None:
    if is_plain(layer, GELU) and _is_tanh_gelu(layer) and is_dense_linear(layer.proj):
        swapper.swap(layer, _gelu_forward, ["pointwise"])


RULES: tuple[Rule, ...] = (_swap_last_norm, _swap_gelu)
