"""Fuses and builds trained models from the Hugging Face hub. Exits 1 if any falls short.

python benchmarks/hub_models.py FOLDER [MODEL ...]

Needs the diffusion, bench and rtx extras. Exports already in FOLDER are used again.
"""

import argparse
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from measured_cli import build, export_once, fuse

TOKENS = {0: "batch", 1: "tokens"}
INPUTS = "inputs.npz"  # beside the model, if its export writes real inputs


def export_vit(path: Path) -> None:
    import torch
    import transformers

    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    torch.onnx.export(
        model.eval(),
        (torch.randn(2, 3, 224, 224),),
        str(path),
        dynamo=False,
        opset_version=17,
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch"}},
    )


def export_gpt2(path: Path) -> None:
    import torch
    import transformers

    class WithLabels(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")

        def forward(self, input_ids, mask, labels):
            result = self.model(input_ids, attention_mask=mask, labels=labels, use_cache=False)
            return result.loss, result.logits

    names = ["input_ids", "attention_mask", "labels"]
    tokens = torch.arange(32).reshape(2, 16)
    torch.onnx.export(
        WithLabels().eval(),
        (tokens, torch.ones_like(tokens), tokens.clone()),
        str(path),
        dynamo=False,
        opset_version=17,
        input_names=names,
        output_names=["loss", "logits"],
        dynamic_axes=dict.fromkeys(names, TOKENS),
    )


def published_minilm() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def download_minilm(path: Path) -> None:
    shutil.copyfile(published_minilm(), path)


def optimize_minilm_in_session(path: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(published_minilm(), options)


def optimize_minilm_as_transformer(path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(published_minilm(), "bert").save_model_to_file(str(path))


def export_vae_decoder(path: Path, *, half: bool) -> None:
    """Also saves the latents of a photograph, at 128x128 pixels."""
    import diffusers
    import numpy as np
    import torch
    from matplotlib.cbook import get_sample_data
    from PIL import Image, ImageOps

    vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").eval()
    photograph = ImageOps.fit(Image.open(get_sample_data("grace_hopper.jpg")), (128, 128))
    pixels = torch.tensor(np.array(photograph)).permute(2, 0, 1)[None] / 127.5 - 1
    dtype = torch.float16 if half else torch.float32
    with torch.no_grad():
        latents = vae.encode(pixels).latent_dist.mode().to(dtype)
    np.savez(path.with_name(INPUTS), latents=latents.numpy())
    torch.onnx.export(
        torch.nn.Sequential(vae.post_quant_conv, vae.decoder).to(dtype).eval(),
        (latents[..., :2, :2],),  # FP16 convolutions are slow on a CPU
        str(path),
        dynamo=False,
        opset_version=17,
        input_names=["latents"],
        output_names=["image"],
        dynamic_axes={"latents": {0: "batch", 2: "height", 3: "width"}},
    )


@dataclass(frozen=True)
class Case:
    export: Callable[[Path], None]
    shapes: str
    sites: dict[str, int]
    options: tuple[str, ...] = ()


SENTENCES = "input_ids:2x64,attention_mask:2x64,token_type_ids:2x64"
LATENTS = "latents:1x4x16x16"
# A transformer layer has two residual sums, and the position embedding is one more.
MODELS = {
    "vit": Case(export_vit, "pixel_values:2x3x224x224", {"add_layernorm": 25}),
    "distilgpt2": Case(
        export_gpt2,
        "input_ids:2x64,attention_mask:2x64,labels:2x64",
        {"add_layernorm": 13, "softmax_cross_entropy": 1},
    ),
    "minilm": Case(download_minilm, SENTENCES, {"add_layernorm": 13}),
    "minilm-ort-extended": Case(optimize_minilm_in_session, SENTENCES, {"add_layernorm": 13}),
    "minilm-ort-transformers": Case(
        optimize_minilm_as_transformer, SENTENCES, {"add_layernorm": 13}
    ),
    "vae-fp16": Case(partial(export_vae_decoder, half=True), LATENTS, {"groupnorm": 30}),
    "vae-converted": Case(
        partial(export_vae_decoder, half=False), LATENTS, {"groupnorm": 30}, ("--precision", "fp16")
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    lines, short = [], []
    for name in arguments.models or MODELS:
        case, model = MODELS[name], arguments.folder / name / "model.onnx"
        export_once(case.export, model)
        fused, sites = fuse(model)
        inputs = model.with_name(INPUTS)
        real_inputs = ("--inputs", str(inputs)) if inputs.exists() else ()
        built = build(model, "--opt-shapes", case.shapes, *case.options, *real_inputs)
        lines.append(f"{name}: {dict(sites)}\n  fuse: {fused}\n  build: {built}")
        if sites != case.sites or not built.succeeded:
            short.append(name)
    print(*lines, f"Short: {', '.join(short)}" if short else "All fuse and build.", sep="\n")
    return bool(short)


if __name__ == "__main__":
    sys.exit(main())
