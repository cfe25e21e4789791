"""Measures the time and peak memory of each step, on a FLUX transformer of fewer blocks.

python benchmarks/large_model.py FOLDER [--blocks DOUBLE SINGLE] [--steps STEP ...]

The blocks have FLUX.1's full width and random BF16 weights. The default, 1 and 1, weighs 1.1 GB,
7 and 12 weigh 8.3 GB, and FLUX.1 has 19 and 38. FOLDER needs room for four times the weights.
"""

import argparse
import functools
import json
import sys
from pathlib import Path

from measured_cli import build, export_once, measured, trt_fuse

# An image of 1024x1024, and a prompt of full length.
SHAPES = ("--opt-shapes", "hidden_states:1x4096x64,encoder_hidden_states:1x512x4096")
STEPS = ("export", "check", "convert", "build")
INDEX = "diffusion_pytorch_model.safetensors.index.json"
SHARD_BYTES = 1 << 29


def write_weights(double: int, single: int, index: Path) -> None:
    """Writes what the export reads of a pipeline's folder, a shard at a time."""
    import torch
    from diffusers import FluxTransformer2DModel
    from safetensors.torch import save_file

    with torch.device("meta"):
        model = FluxTransformer2DModel(num_layers=double, num_single_layers=single)
    transformer, folder = index.parent, index.parent.parent
    model.save_config(transformer)
    classes = {"transformer": ["diffusers", type(model).__name__]}
    (folder / "model_index.json").write_text(json.dumps(classes))

    torch.manual_seed(0)
    parameters, shard, files = dict(model.named_parameters()), {}, {}
    for number, (name, parameter) in enumerate(parameters.items(), 1):
        bound = parameter.shape[-1] ** -0.5
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        values = torch.empty(parameter.shape).uniform_(is_gain - bound, is_gain + bound)
        shard[name] = values.bfloat16()
        if number == len(parameters) or sum(t.nbytes for t in shard.values()) > SHARD_BYTES:
            save_file(shard, transformer / f"{number}.safetensors")
            files |= dict.fromkeys(shard, f"{number}.safetensors")
            shard = {}
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))


def export(folder: Path) -> None:
    from trt_fuse.models.diffusion.export import export_part
    from trt_fuse.models.diffusion.families import FAMILIES
    from trt_fuse.models.diffusion.sizes import resolve_sizes
    from trt_fuse.models.diffusion.source import Source

    family = FAMILIES["flux"]
    source = Source(folder, family, (family.denoiser,))
    sizes = resolve_sizes(source, 1, 1024, 1024)
    export_part(source, family.denoiser, sizes, "bfloat16", folder / "model.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="keeps the weights and the export for a rerun")
    parser.add_argument("--blocks", nargs=2, type=int, default=[1, 1], metavar=("DOUBLE", "SINGLE"))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    # A process's peak starts at that of its parent, so this one never imports PyTorch.
    parser.add_argument("--only-export", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    double, single = arguments.blocks
    folder = arguments.folder / f"flux-{double}-{single}"
    if arguments.only_export:
        export(folder)
        return

    model = folder / "model.onnx"
    export_once(functools.partial(write_weights, double, single), folder / "transformer" / INDEX)
    weights = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
    to_fp8 = ("-o", folder / "fp8.onnx", "--precision", "fp8", "--no-check")
    steps = {
        "export": lambda: measured(sys.executable, *sys.argv, "--only-export"),
        "check": lambda: trt_fuse("check", model, *SHAPES),
        "convert": lambda: trt_fuse("fuse", model, *to_fp8, *SHAPES),
        "build": lambda: build(model, *SHAPES, "--no-check", "--no-cache"),
    }
    print(f"{weights / 1e9:.2f} GB of weights", flush=True)
    for step in arguments.steps:
        run = steps[step]()
        print(f"{step}: {run}, {run.peak_bytes / weights:.2f} times the weights", flush=True)
        if not run.succeeded:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
