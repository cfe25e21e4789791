"""Measures what `--precision fp8` costs two trained models. Exits 1 if either falls short.

python benchmarks/fp8_accuracy.py FOLDER [MODEL ...]

Each is calibrated on Python's licence and evaluated on Python's language reference, both of which
come with Python. The quantized model runs on the CPU, with every result rounded to its type.
Needs the diffusion extra. Exports already in FOLDER are used again.
"""

import argparse
import json
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from measured_cli import export_once, trt_fuse

from trt_fuse.builder.artifacts.caveats import conversion_warnings
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.builder.checks.rounding import narrow_tensors
from trt_fuse.builder.common.signature import Tensors
from trt_fuse.graph_passes.io.model_io import load_model

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"
CALIBRATION_TOKENS, EVALUATION_TOKENS = 1024, 4096
COSINE, HIGHEST_RISE = 0.99, 0.02

Run = Callable[[Tensors], Tensors]


def export(path: Path) -> None:
    import torch
    import transformers

    is_gpt2 = path.parent.name == "gpt2"

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            kind = transformers.AutoModelForCausalLM if is_gpt2 else transformers.AutoModel
            self.model = kind.from_pretrained(GPT2 if is_gpt2 else MINILM, use_cache=False)

        def forward(self, input_ids):
            return self.model(input_ids, attention_mask=torch.ones_like(input_ids))[0]

    torch.onnx.export(
        FirstOutput().eval(),
        (torch.arange(32).reshape(2, 16),),
        str(path),
        dynamo=False,
        opset_version=17,
        input_names=["input_ids"],
        output_names=["output"],
        dynamic_axes={"input_ids": {0: "batch", 1: "tokens"}},
    )


def passages(name: str, text: str, length: int, tokens: int) -> list[np.ndarray]:
    """Returns passages of `length` tokens, from evenly spaced places in `text`."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    words = text.split()
    starts = np.linspace(0, len(words) - length, tokens // length, dtype=int)
    return [np.array([tokenizer.encode(" ".join(words[s : s + length])).ids]) for s in starts]


def cosines(original: Run, quantized: Run, texts: Sequence[np.ndarray]) -> tuple[str, bool]:
    found = []
    for ids in texts:
        a, b = (run({"input_ids": ids})["output"][0].mean(0) for run in (original, quantized))
        found.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    mean, under = float(np.mean(found)), sum(cosine < COSINE for cosine in found)
    line = f"mean cosine {mean:.4f}; {under} of {len(found)} under {COSINE}, to {min(found):.4f}"
    return line, under == 0


def perplexities(original: Run, quantized: Run, texts: Sequence[np.ndarray]) -> tuple[str, bool]:
    def loss(run: Run, ids: np.ndarray) -> float:
        logits = run({"input_ids": ids})["output"][0, :-1]
        logits -= logits.max(1, keepdims=True)
        return (np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[0, 1:]]).mean()

    before, after = (np.exp(np.mean([loss(r, t) for t in texts])) for r in (original, quantized))
    rise = after / before - 1
    return f"perplexity: {before:.2f} to {after:.2f} ({rise:+.2%})", rise < HIGHEST_RISE


@dataclass(frozen=True)
class Case:
    name: str
    length: int  # of a passage, in tokens
    compare: Callable[[Run, Run, Sequence[np.ndarray]], tuple[str, bool]]


MODELS = {"minilm": Case(MINILM, 64, cosines), "gpt2": Case(GPT2, 256, perplexities)}


def measure(case: Case, path: Path) -> tuple[str, bool]:
    export_once(export, path)
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text()
    calibration = passages(case.name, licence, case.length, CALIBRATION_TOKENS)
    inputs, output = path.with_name("inputs.json"), path.with_name("fp8.onnx")
    inputs.write_text(json.dumps([{"input_ids": ids.tolist()} for ids in calibration]))
    options = ("--precision", "fp8", "--inputs", inputs, "--fusions", "none")
    if not trt_fuse("fuse", path, "-o", output, *options).succeeded:
        return "could not be quantized", False
    quantized = load_model(output)
    line, is_met = case.compare(
        Evaluator(load_model(path)),
        Evaluator(quantized, rounded=narrow_tensors(quantized)),
        passages(case.name, " ".join(topics.values()), case.length, EVALUATION_TOKENS),
    )
    line += "" if is_met else ", which falls short"
    return "\n  ".join([line, *conversion_warnings(quantized.proto)]), is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    names = arguments.models or MODELS
    results = {n: measure(MODELS[n], arguments.folder / n / "model.onnx") for n in names}
    for name, (line, _) in results.items():
        print(f"{name}: {line}")
    return not all(is_met for _, is_met in results.values())


if __name__ == "__main__":
    sys.exit(main())
