"""Tiny diffusion transformers and language models for `use_plugins`, with their inputs."""

import pytest
import torch

from support.torch_models import scrambled, tiny_language_model

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
WIDTH, TEXT, IMAGE = 32, 5, 12
FLUX = HEADS | {
    "in_channels": 8,
    "num_layers": 2,
    "num_single_layers": 2,
    "joint_attention_dim": 24,
    "pooled_projection_dim": 8,
    "axes_dims_rope": (4, 6, 6),
}
WAN = HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 24, "ffn_dim": 48, "num_layers": 2}


def _diffusers(name, config):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    return scrambled(getattr(diffusers, name)(**config))


def _common(batch, *latents):
    return {
        "hidden_states": torch.randn(batch, *latents),
        "encoder_hidden_states": torch.randn(batch, TEXT, 24),
        "timestep": torch.tensor([0.5, 0.25][:batch]),  # exact in 16 bits, also times 1000
    }


def _positions(axes):
    return {
        "img_ids": torch.randint(9, (IMAGE, axes)).float(),
        "txt_ids": torch.randint(9, (TEXT, axes)).float(),
    }


def flux(batch=2, **config):
    model = _diffusers("FluxTransformer2DModel", FLUX | config)
    inputs = _common(batch, IMAGE, 8) | _positions(3)
    return model, inputs | {"pooled_projections": torch.randn(batch, 8)}


def flux2(batch=2, **config):
    sizes = {"in_channels": 8, "num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 24}
    sizes["axes_dims_rope"] = (4, 4, 4, 4)
    model = _diffusers("Flux2Transformer2DModel", HEADS | sizes | config)
    return model, _common(batch, IMAGE, 8) | _positions(4) | {"guidance": torch.ones(batch)}


def sd3(batch=2, **config):
    """SD3.5: a block with two attentions, a usual one, and the last."""
    sizes = {"in_channels": 4, "out_channels": 4, "num_layers": 3, "joint_attention_dim": 24}
    sizes |= {"caption_projection_dim": WIDTH, "pooled_projection_dim": 8, "pos_embed_max_size": 8}
    sizes |= {"qk_norm": "rms_norm", "dual_attention_layers": (0,), "sample_size": 8}
    model = _diffusers("SD3Transformer2DModel", HEADS | sizes | config)
    return model, _common(batch, 4, 6, 8) | {"pooled_projections": torch.randn(batch, 8)}


def wan(batch=2, **config):
    return _diffusers("WanTransformer3DModel", WAN | config), _common(batch, 4, 2, 4, 6)


def qwen_image(batch=2, **config):
    sizes = {"in_channels": 8, "out_channels": 2, "num_layers": 2, "joint_attention_dim": 24}
    sizes["axes_dims_rope"] = (4, 6, 6)
    model = _diffusers("QwenImageTransformer2DModel", HEADS | sizes | config)
    mask = torch.tensor([[1, 1, 0, 1, 0], [1] * TEXT][:batch])
    extras = {"img_shapes": [[(1, 3, 4)]] * batch, "encoder_hidden_states_mask": mask}
    return model, _common(batch, IMAGE, 8) | extras


def _language_model(family, batch, config):
    """With grouped heads, and padding in the first sample."""
    model = tiny_language_model(family, num_key_value_heads=1, **config)
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 9][-batch:])
    return model, {"input_ids": torch.randint(2, 50, (batch, 9)), "attention_mask": mask}


def llama(batch=2, **config):
    return _language_model("Llama", batch, config)


def qwen2(batch=2, **config):
    return _language_model("Qwen2", batch, config)


def qwen3(batch=2, **config):
    return _language_model("Qwen3", batch, config)


DIFFUSION = [flux, flux2, sd3, wan, qwen_image]
LANGUAGE = [llama, qwen2, qwen3]


def converted(model, inputs, dtype, device="cpu"):
    """Converts the model in place, and returns the inputs for it."""

    def moved(x):
        return x.to(device, dtype if x.is_floating_point() else x.dtype)

    torch.nn.Module.to(model, device, dtype)
    return {name: moved(x) if torch.is_tensor(x) else x for name, x in inputs.items()}


def relative_error(actual, exact):
    return ((actual.cpu().float() - exact).norm() / exact.norm()).item()
