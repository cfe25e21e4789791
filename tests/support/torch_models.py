"""Tiny models for `use_plugins`, with random weights in their norms and biases too."""

import pytest
import torch


def scrambled(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) / 4)
    return model.eval()


def tiny_unet(**options):
    """8 ResNet blocks and 4 transformers."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    defaults = {
        "block_out_channels": (16, 32),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 2,
        "cross_attention_dim": 16,
    }
    return scrambled(diffusers.UNet2DConditionModel(**defaults | options))


def tiny_vae(**options):
    """Halves its images once."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    defaults = {
        "block_out_channels": (16, 32),
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
        "norm_num_groups": 4,
        "sample_size": 8,
    }
    return scrambled(diffusers.AutoencoderKL(**defaults | options))


def unet_inputs(dtype=torch.float32, device="cpu", layout=torch.contiguous_format, batch=2):
    torch.manual_seed(1)
    sample = torch.randn(batch, 4, 8, 12).to(device, dtype, memory_format=layout)
    timestep = torch.arange(batch, device=device) * 100.0 + 7
    return sample, timestep, torch.randn(batch, 5, 16).to(device, dtype)


def tiny_language_model(family="GPT2", **options):
    """2 blocks and 50 tokens."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    if family != "GPT2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = getattr(transformers, f"{family}Config")(
        **sizes | options, **tokens, initializer_range=0.2
    )
    return scrambled(transformers.AutoModelForCausalLM.from_config(config))


def text_inputs(device="cpu"):
    torch.manual_seed(1)
    tokens = torch.randint(2, 50, (2, 9)).to(device)
    labels = tokens.clone()
    labels[0, 5:] = -100
    return {"input_ids": tokens, "labels": labels}
