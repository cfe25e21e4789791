"""A small Stable Diffusion 1.5 UNet: the same blocks in the same order, on two levels."""

import math

import numpy as np
import onnx

from trt_fuse.models.samples.layers import (
    attention,
    conv,
    geglu,
    group_norm,
    layer_norm,
    linear,
    silu,
)
from trt_fuse.models.samples.tracer import Tensor, Tracer, known_lengths

_LATENT_CHANNELS = 4
_LEVEL_CHANNELS = (32, 64)
_GROUPS = 8
_HEADS = 4
_TIME_FEATURES = 128
_PROMPT_SHAPE = (77, 48)


def unet(*, dynamic: bool = False, seed: int = 0) -> onnx.ModelProto:
    """A small Stable Diffusion-style UNet with random weights.

    It maps `sample` [2,4,16,16], `timestep` [2] and `encoder_hidden_states` [2,77,48] to
    `out_sample`. With `dynamic`, the batch, height and width may be any size.
    """
    batch, height, width = ("batch", "height", "width") if dynamic else (2, 16, 16)
    t = Tracer("unet", seed)
    sample = t.input("sample", np.float32, [batch, _LATENT_CHANNELS, height, width])
    time = _time_embedding(t, t.input("timestep", np.float32, [batch]))
    prompt = t.input("encoder_hidden_states", np.float32, [batch, *_PROMPT_SHAPE])

    x = conv(t, "conv_in", sample, _LEVEL_CHANNELS[0], kernel=3)
    skips = _down(t, x, time, prompt)
    with t.scope("mid_block"):
        x = _resnet(t, "resnets.0", skips[-1], time, _LEVEL_CHANNELS[-1])
        x = _spatial_transformer(t, "attentions.0", x, prompt)
        x = _resnet(t, "resnets.1", x, time, _LEVEL_CHANNELS[-1])
    x = _up(t, x, skips, time, prompt)
    x = silu(t, group_norm(t, "conv_norm_out", x, _GROUPS))
    t.output("out_sample", conv(t, "conv_out", x, _LATENT_CHANNELS, kernel=3), sample.shape)
    return t.export()


def _time_embedding(t: Tracer, timestep: Tensor) -> Tensor:
    batch, count = timestep.shape[0], _LEVEL_CHANNELS[0] // 2
    frequencies = np.exp(-math.log(10_000) * np.arange(count) / count)
    with t.scope("time_embedding"):
        steps = t.op("Unsqueeze", timestep, [1], shape=[batch, 1])
        angles = t.op("Mul", steps, frequencies, shape=[batch, count])
        waves = t.op("Cos", angles), t.op("Sin", angles)
        x = t.op("Concat", *waves, shape=[batch, 2 * count], axis=-1)
        x = silu(t, linear(t, "linear_1", x, _TIME_FEATURES))
        return linear(t, "linear_2", x, _TIME_FEATURES)


def _down(t: Tracer, x: Tensor, time: Tensor, prompt: Tensor) -> list[Tensor]:
    """Returns every stage's result. As in Stable Diffusion, the lowest level has no attention."""
    skips = [x]
    for level, channels in enumerate(_LEVEL_CHANNELS):
        with t.scope(f"down_blocks.{level}"):
            x = _resnet(t, "resnets.0", x, time, channels)
            if level < len(_LEVEL_CHANNELS) - 1:
                x = _spatial_transformer(t, "attentions.0", x, prompt)
                skips.append(x)
                x = conv(t, "downsamplers.0", x, channels, kernel=3, stride=2)
            skips.append(x)
    return skips


def _up(t: Tracer, x: Tensor, skips: list[Tensor], time: Tensor, prompt: Tensor) -> Tensor:
    for level, channels in enumerate(reversed(_LEVEL_CHANNELS)):
        with t.scope(f"up_blocks.{level}"):
            for stage in range(2):
                skip = skips.pop()
                joined = [x.shape[0], x.shape[1] + skip.shape[1], *x.shape[2:]]
                x = t.op("Concat", x, skip, shape=joined, axis=1)
                x = _resnet(t, f"resnets.{stage}", x, time, channels)
                if level > 0:
                    x = _spatial_transformer(t, f"attentions.{stage}", x, prompt)
            if skips:
                x = _upsample(t, "upsamplers.0", x, like=skips[-1])
    return x


def _upsample(t: Tracer, name: str, x: Tensor, like: Tensor) -> Tensor:
    """Resizes to the skip's height and width; doubling would miss the odd ones."""
    with t.scope(name):
        sizes = [t.size(x, 0), t.size(x, 1), t.size(like, 2), t.size(like, 3)]
        x = t.op(
            "Resize",
            *(x, None, None, t.vector(sizes)),
            shape=known_lengths(sizes),
            coordinate_transformation_mode="asymmetric",
            mode="nearest",
            nearest_mode="floor",
        )
        return conv(t, "conv", x, x.shape[1], kernel=3)


def _resnet(t: Tracer, name: str, x: Tensor, time: Tensor, channels: int) -> Tensor:
    with t.scope(name):
        y = conv(t, "conv1", silu(t, group_norm(t, "norm1", x, _GROUPS)), channels, kernel=3)
        shift = linear(t, "time_emb_proj", silu(t, time), channels)
        for axis in (2, 3):
            shift = t.op("Unsqueeze", shift, [axis], shape=[*shift.shape, 1])
        y = t.op("Add", y, shift)
        y = conv(t, "conv2", silu(t, group_norm(t, "norm2", y, _GROUPS)), channels, kernel=3)
        if x.shape[1] != channels:
            x = conv(t, "conv_shortcut", x, channels, kernel=1)
        return t.op("Add", x, y)


def _spatial_transformer(t: Tracer, name: str, x: Tensor, prompt: Tensor) -> Tensor:
    with t.scope(name):
        batch, channels, height, width = (t.size(x, axis) for axis in range(4))
        y = conv(t, "proj_in", group_norm(t, "norm", x, _GROUPS, epsilon=1e-6), channels, kernel=1)
        # The block's first LayerNorm and its residual both read this: a transpose_layernorm site.
        y = t.reshape(t.transpose(y, 0, 2, 3, 1), [batch, t.product(height, width), channels])
        y = _transformer_block(t, "transformer_blocks.0", y, prompt)
        y = t.transpose(t.reshape(y, [batch, height, width, channels]), 0, 3, 1, 2)
        return t.op("Add", conv(t, "proj_out", y, channels, kernel=1), x)


def _transformer_block(t: Tracer, name: str, x: Tensor, prompt: Tensor) -> Tensor:
    width = x.shape[-1]
    with t.scope(name):
        y = layer_norm(t, "norm1", x)
        x = t.op("Add", attention(t, "attn1", y, y, _HEADS), x)
        x = t.op("Add", attention(t, "attn2", layer_norm(t, "norm2", x), prompt, _HEADS), x)
        y = geglu(t, "ff.net.0", layer_norm(t, "norm3", x), 4 * width)
        return t.op("Add", linear(t, "ff.net.2", y, width), x)
