"""The transformers' families, built from weights in BF16, as their checkpoints are stored."""

from collections import Counter

import pytest

import trt_fuse
from support.pipeline_engines import OnnxRuntimeEngine, build_with_models, images
from support.tiny_pipelines import tiny_pipeline
from trt_fuse.builder.checks.widen import widen
from trt_fuse.graph_passes.io.model_io import load_model, save_model
from trt_fuse.models.diffusion import swap
from trt_fuse.models.diffusion.manifest import read_lora_layout

REASON = "the diffusion extra is not installed (scripts/setup diffusion)"
torch = pytest.importorskip("torch", reason=REASON)
diffusers = pytest.importorskip("diffusers", reason=REASON)

pytestmark = [pytest.mark.rtx, pytest.mark.slow]

# With two blocks each. SD3.5's first has two attentions, and Wan's cross-attention is no site.
SITES = {
    "sd35": {"adaln": 9, "qk_rope": 3},
    "wan": {"adaln": 7, "qk_rope": 4},
    "qwen": {"adaln": 8, "qk_rope": 2},
}
SELF_ATTENTIONS = {"sd35": 3, "wan": 2, "qwen": 2}
every_kind = pytest.mark.parametrize("kind", SITES)


class WidenedEngine(OnnxRuntimeEngine):
    """Widens the factors of a LoRA too, which are packed in BF16 as ENGINE.json asks."""

    def run(self, arrays):
        factors = {name: each.float() for name, each in arrays.items() if "lora" in name}
        return super().run(arrays | factors)


def load(folder, dtype):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def build(kind, root, **options):
    """Loading keeps some of Wan's modules in FP32, and the saved weights have that mix too."""
    tiny_pipeline(kind, num_layers=2).save_pretrained(root / "fp32")
    if kind == "wan":
        options["frames"] = "1:5:9"
    built = build_with_models(load(root / "fp32", torch.bfloat16), root, **options)
    for part, result in built.results.items():
        assert result.checks[0].status == "passed"
        assert not any("generated" in warning for warning in result.warnings)
        # ONNX Runtime has few BF16 kernels, so it computes with the same weights in FP32.
        path = built.engines / f"{part}.onnx"
        model, narrowest = widen(load_model(path))
        assert narrowest == "bfloat16"
        save_model(model, path)
    return built


def sites(built):
    return Counter(site.fusion for site in built.results["transformer"].report.fused)


def generate(pipeline):
    if isinstance(pipeline, diffusers.WanPipeline):
        # Its VAE has no engine, and with random weights it makes any error ten times as large.
        return images(pipeline, height=32, width=32, num_frames=5, output_type="latent").numpy()
    return images(pipeline, height=32, width=32)


def error_of(actual, expected):
    error = (actual - expected).std() / expected.std()
    print(f"RMS error {error:.4f} of the standard deviation")
    return error


@every_kind
def test_the_fusions_find_their_sites_and_the_result_is_that_of_the_same_weights(kind, tmp_path):
    built = build(kind, tmp_path)
    ours, plain = (load(built.weights, torch.float32) for _ in "ab")
    trt_fuse.use_engines(ours, built.engines)
    # The export's constants, such as the attention's scale, are rounded to BF16.
    assert error_of(generate(ours), generate(plain)) < torch.finfo(torch.bfloat16).eps
    assert {name: sites(built)[name] for name in SITES[kind]} == SITES[kind]


@every_kind
def test_fp8_with_a_lora_and_8_bit_attention(kind, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr(swap, "Engine", WidenedEngine)
    built = build(kind, tmp_path, precision="fp8", lora_rank=4, fusions="all,attention_8bit")
    layers = built.results["transformer"].conversion.layers
    assert sum(bool(layer.scale) for layer in layers) > 0.8 * len(layers) > 4

    ours, plain = (load(built.weights, torch.float32) for _ in "ab")
    trt_fuse.use_engines(ours, built.engines)
    base, lora, generator = generate(plain), {}, torch.Generator().manual_seed(0)
    for layer in read_lora_layout(built.engines, "transformer").layers:
        name = layer.name.replace("model.", "transformer.", 1)
        for letter, shape in (("A", (4, layer.in_features)), ("B", (layer.out_features, 4))):
            values = torch.randn(shape, generator=generator) / shape[1] ** 0.5
            lora[f"{name}.lora_{letter}.weight"] = values
    for pipeline in (ours, plain):
        pipeline.load_lora_weights(lora)
    expected = generate(plain)
    assert error_of(generate(ours), expected) < min(0.05, error_of(base, expected) / 3)
    assert sites(built)["adaln"] == SITES[kind]["adaln"]
    assert sites(built)["attention_8bit"] == SELF_ATTENTIONS[kind]
