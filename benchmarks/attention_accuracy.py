"""Measures 8-bit attention on trained models. Exits 1 if a layer's error is 3% or more.

python benchmarks/attention_accuracy.py [--save FILE.npz | --load FILE.npz]

It runs the plugin on a GPU, and the emulation without one. It needs the diffusion and bench
extras, and the Hugging Face hub. --save records the Q, K and V of each layer's first three heads,
and --load measures those on a machine that has no models.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from trt_fuse.builder.common.backends import find_gpu
from trt_fuse.plugins.harness.accuracy import relative_error
from trt_fuse.plugins.harness.numpy_run import run_plugin
from trt_fuse.plugins.ops.attention_8bit.emulation import emulate
from trt_fuse.plugins.ops.attention_8bit.spec import SPEC
from trt_fuse.plugins.spec import Array

TARGET = 0.03
SAVED_HEADS = 3
PRECISIONS = ("auto", "fp16")
ATTRIBUTES = {"rotation": "none", "input_layout": "bhsd", "value_layout": "bhsd"}
GPU = find_gpu()


def dinov2() -> Callable[[], torch.Tensor]:
    """Embeds matplotlib's sample photograph, at 448x448: 1,025 tokens."""
    import transformers
    from matplotlib import cbook, image

    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    photograph = image.imread(cbook.get_sample_data("grace_hopper.jpg"))[32:480, 32:480] / 255
    pixels = (photograph - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return lambda: model(torch.tensor(pixels).float().permute(2, 0, 1)[None]).last_hidden_state


def whisper() -> Callable[[], torch.Tensor]:
    """Encodes 30 seconds of synthetic syllables: 1,500 tokens."""
    import transformers

    name = "openai/whisper-tiny"
    encoder = transformers.AutoModel.from_pretrained(name).encoder.eval()
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    random = np.random.default_rng(0)
    audio = np.concatenate([syllable(random) for _ in range(120)])
    features = extract(audio, sampling_rate=16000, return_tensors="pt").input_features
    return lambda: encoder(features).last_hidden_state


def syllable(random: np.random.Generator) -> Array:
    """Returns a quarter of a second at 16 kHz: a hiss, then a vowel with three formants."""
    time = np.arange(4000) / 16000
    harmonics = random.uniform(100, 180) * np.arange(1, 31)[:, None]
    formants = random.uniform((300, 900, 2300), (800, 2200, 3000))
    gains = (1 / (1 + ((harmonics - formants) / 80) ** 2)).sum(1)
    vowel = gains @ np.sin(2 * np.pi * harmonics * time * (1 - time / 4)) * np.hanning(len(time))
    return 0.1 * vowel + random.normal(0, 0.02, len(time)) * np.exp(-40 * time)


def attend(qkv: Array, precision: str) -> Array:
    if isinstance(GPU, str):
        return emulate(ATTRIBUTES, list(qkv), fp8=precision == "auto")
    return run_plugin(SPEC.plugin, ATTRIBUTES | {"value_precision": precision}, list(qkv))[0]


class Attentions(torch.overrides.TorchFunctionMode):
    """Records each attention's Q, K and V in FP16. With `replacement`, it computes them too."""

    def __init__(self, replacement: Callable[[Array], Array] | None = None) -> None:
        super().__init__()
        self.replacement = replacement
        self.layers: list[Array] = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            q, k, v = args[:3]
            usual = q.shape[3] ** -0.5
            q = q * ((kwargs.get("scale") or usual) / usual)
            self.layers.append(torch.stack([q, k, v]).half().numpy())
            if self.replacement:
                y = torch.tensor(self.replacement(self.layers[-1])).to(q.dtype)
                return y.unflatten(2, (q.shape[1], -1)).transpose(1, 2)
        return function(*args, **kwargs)


@torch.no_grad()
def record(name: str, run: Callable[[], torch.Tensor]) -> Array:
    """Returns each layer's Q, K and V, and prints what 8 bits do to the whole model."""
    with Attentions() as recorded:
        exact = run()[0]
    for precision in PRECISIONS:
        with Attentions(partial(attend, precision=precision)):
            cosines = torch.cosine_similarity(run()[0].double(), exact.double(), dim=1)
        print(
            f"{name}, {precision}: the cosine of the embeddings is {cosines[0]:.5f} for the first "
            f"token, {cosines.mean():.5f} on average and {cosines.min():.5f} at least"
        )
    return np.stack(recorded.layers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", type=Path)
    files.add_argument("--load", type=Path)
    arguments = parser.parse_args()
    print("By emulation" if isinstance(GPU, str) else f"With the plugin, on {GPU.name}")
    if arguments.load:
        models = dict(np.load(arguments.load))
    else:
        models = {make.__name__: record(make.__name__, make()) for make in (dinov2, whisper)}
    if arguments.save:
        np.savez(arguments.save, **{name: x[:, :, :, :SAVED_HEADS] for name, x in models.items()})
    worst = 0.0
    for name, layers in models.items():
        exact = [SPEC.evaluate(ATTRIBUTES, list(qkv))[0] for qkv in layers]
        for precision in PRECISIONS:
            errors = list(map(relative_error, (attend(x, precision) for x in layers), exact))
            print(f"{name}, {precision}: the layers' errors are", *(f"{e:.2%}" for e in errors))
            worst = np.max([worst, *errors])
    return int(not worst < TARGET)


if __name__ == "__main__":
    sys.exit(main())
