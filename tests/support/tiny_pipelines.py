"""Pipelines of diffusers' own classes, with random weights and a few thousandths of the size."""

import string

TOKENS = 16
WIDTH = 16  # of the text encoders


def tiny_pipeline(kind, **denoiser_options):
    """`kind` is sd15, sd2, sdxl, flux, sd3, sd35, wan, wan22, wan5b or qwen.

    Sides are multiples of 4 pixels, or of 16 for Wan. The UNets' images are 32 by 32 by default.
    """
    import torch

    torch.manual_seed(0)
    others = {"flux": _flux, "sd3": _sd3, "wan": _wan, "qwen": _qwen_image}
    make = next((make for name, make in others.items() if kind.startswith(name)), _sd)
    pipeline = make(kind, denoiser_options)
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def tiny_controlnet(kind, seed=1, **options):
    """A ControlNet for sd15, sdxl or flux. The layers that start as zeros are random too."""
    import diffusers
    import torch

    torch.manual_seed(seed)
    if kind == "flux":
        model = diffusers.FluxControlNetModel(**_FLUX | options)
    else:
        own = _unet_options(kind) | {"conditioning_embedding_out_channels": (4, 8)}
        del own["sample_size"], own["up_block_types"]
        model = diffusers.ControlNetModel(**own | options)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear) and not module.weight.any():
            module.reset_parameters()
    return model.eval()


def with_controlnet(pipeline, controlnet):
    """Returns diffusers' ControlNet pipeline of the same models. `controlnet` may be a list."""
    import diffusers

    kind = getattr(diffusers, type(pipeline).__name__.replace("Pipeline", "ControlNetPipeline"))
    controlled = kind.from_pipe(pipeline, controlnet=controlnet)
    controlled.set_progress_bar_config(disable=True)
    return controlled


def _tokenizer():
    import transformers

    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {word: i for i, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=TOKENS)


def _clip(projects=False, layers=2, activation="gelu"):
    import transformers

    tokenizer = _tokenizer()
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        hidden_size=WIDTH,
        intermediate_size=32,
        projection_dim=8,
        num_attention_heads=2,
        num_hidden_layers=layers,
        max_position_embeddings=TOKENS,
        hidden_act=activation,
    )
    kind = transformers.CLIPTextModelWithProjection if projects else transformers.CLIPTextModel
    return kind(config)


def _t5(name="T5", width=WIDTH):
    import transformers

    config = getattr(transformers, f"{name}Config")(
        vocab_size=len(_tokenizer()),
        d_model=width,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    return getattr(transformers, f"{name}EncoderModel")(config)


def _vae(**options):
    import diffusers

    return diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        **options,
    )


def _flow_vae():
    return _vae(shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False)


def _unet_options(kind):
    unet = {
        "sample_size": 16,
        "block_out_channels": (16, 32),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 2,
        "cross_attention_dim": 16,
        "use_linear_projection": kind != "sd15",
    }
    if kind == "sdxl":
        unet |= {
            "cross_attention_dim": 32,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 4,
            "projection_class_embeddings_input_dim": 6 * 4 + 8,
        }
    return unet


def _sd(kind, options):
    import diffusers

    parts = {
        "tokenizer": _tokenizer(),
        "text_encoder": _clip(activation="quick_gelu" if kind == "sd15" else "gelu"),
        "unet": diffusers.UNet2DConditionModel(**_unet_options(kind) | options),
        "vae": _vae(),
        # Its timesteps are not whole numbers.
        "scheduler": diffusers.EulerDiscreteScheduler(
            steps_offset=1,
            use_karras_sigmas=True,
            prediction_type="v_prediction" if kind == "sd2" else "epsilon",
        ),
    }
    if kind == "sdxl":
        return diffusers.StableDiffusionXLPipeline(
            **parts,
            text_encoder_2=_clip(projects=True),
            tokenizer_2=_tokenizer(),
            add_watermarker=False,
        )
    return diffusers.StableDiffusionPipeline(
        **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


_FLUX = {
    "in_channels": 16,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 16,
    "num_attention_heads": 2,
    "joint_attention_dim": WIDTH,
    "pooled_projection_dim": WIDTH,
    "axes_dims_rope": (4, 6, 6),
    "guidance_embeds": True,
}


def _flux(kind, options):
    import diffusers

    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_flow_vae(),
        text_encoder=_clip(layers=1),
        tokenizer=_tokenizer(),
        text_encoder_2=_t5(),
        tokenizer_2=_tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(**_FLUX | options),
    )


def _sd3(kind, options):
    import diffusers

    transformer = {
        "sample_size": 16,
        "in_channels": 4,
        "out_channels": 4,
        "num_layers": 2,  # the last block differs
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": 3 * WIDTH,
        "caption_projection_dim": 32,
        "pooled_projection_dim": 16,
        "pos_embed_max_size": 16,
    }
    if kind == "sd35":
        transformer |= {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(**transformer | options),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_flow_vae(),
        text_encoder=_clip(projects=True),
        text_encoder_2=_clip(projects=True),
        text_encoder_3=_t5(width=3 * WIDTH),
        **{f"tokenizer{suffix}": _tokenizer() for suffix in ("", "_2", "_3")},
    )


def _wan(kind, options):
    """wan22 has two transformers, and wan5b a timestep for each token."""
    import diffusers

    transformer = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": WIDTH,
        "freq_dim": 16,
        "ffn_dim": 32,
        "num_layers": 1,
        "rope_max_seq_len": 32,
    } | options
    second = {}
    if kind == "wan22":
        second["transformer_2"] = diffusers.WanTransformer3DModel(**transformer)
        second["boundary_ratio"] = 0.875
    return diffusers.WanPipeline(
        tokenizer=_tokenizer(),
        text_encoder=_t5("UMT5"),
        # Its norms over only four channels would magnify rounding errors tenfold.
        vae=diffusers.AutoencoderKLWan(**_CAUSAL_VAE, dim_mult=[4, 4, 4, 4]),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=12.0
        ),
        transformer=diffusers.WanTransformer3DModel(**transformer),
        expand_timesteps=kind == "wan5b",
        **second,
    )


_CAUSAL_VAE = {
    "base_dim": 4,
    "z_dim": 4,
    "num_res_blocks": 1,
    "latents_mean": [0.1] * 4,
    "latents_std": [1.5] * 4,
}


def _qwen_image(kind, options):
    import diffusers
    import transformers

    transformer = {
        "in_channels": 16,
        "out_channels": 4,
        "num_layers": 1,
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": WIDTH,
        "axes_dims_rope": (4, 6, 6),
    }
    text = {
        "vocab_size": len(_tokenizer()),
        "hidden_size": WIDTH,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6},
        "bos_token_id": None,
        "eos_token_id": None,
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision | {"out_hidden_size": WIDTH}
    )
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(
            **_CAUSAL_VAE, dim_mult=[1, 2], temperal_downsample=[True]
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=_tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(**transformer | options),
    )
