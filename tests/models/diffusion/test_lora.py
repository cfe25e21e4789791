"""diffusers' LoRA methods on a pipeline with engines, against the same calls without them."""

import copy
import re

import numpy as np
import pytest

import trt_fuse
from support.pipeline_engines import assert_same, build_with_models, images
from support.tiny_pipelines import tiny_pipeline
from trt_fuse import InputError
from trt_fuse.models.diffusion import build
from trt_fuse.models.diffusion.manifest import read_entries, read_lora_layout
from trt_fuse.models.diffusion.onnx_parts import OnnxPart
from trt_fuse.models.diffusion.parts.base import Denoiser

torch = pytest.importorskip("torch")
pytest.importorskip("diffusers")
pytest.importorskip("peft")
pytestmark = pytest.mark.rtx

RANK = 12
SCALE_KEYWORDS = {"sd15": "cross", "sdxl": "cross", "flux": "joint", "sd35": "joint"}
TO_Q = "transformer.transformer_blocks.0.attn.to_q"


class Pair:
    """A pipeline with engines, and its twin without them."""

    def __init__(self, kind, engines):
        self.kind, self.ours, self.plain = kind, tiny_pipeline(kind), tiny_pipeline(kind)
        self.part = next(part for part in read_entries(engines) if isinstance(part, Denoiser))
        self.model = copy.deepcopy(getattr(self.plain, self.part.component))
        trt_fuse.use_engines(self.ours, engines)

    def lora(self, rank, layers=None, seed=0):
        """Random factors for the layers that match, by default all that the engine takes."""
        generator, tensors = torch.Generator().manual_seed(seed), {}
        for name, module in self.model.named_modules():
            if re.fullmatch(layers or self.part.layers, name):
                rows, columns = module.weight.shape[:2]
                for letter, shape in (("A", (rank, columns)), ("B", (rows, rank))):
                    values = torch.randn(shape, generator=generator) / shape[1] ** 0.5
                    tensors[f"{self.part.component}.{name}.lora_{letter}.weight"] = values
        assert tensors
        return tensors

    def both(self, method, *arguments, **keywords):
        for pipeline in (self.ours, self.plain):
            getattr(pipeline, method)(*arguments, **keywords)

    def draw(self, pipeline, scale=None):
        options = {"height": 32, "width": 32, "num_inference_steps": 2}
        if self.kind.startswith("wan"):
            options |= {"num_frames": 5, "num_inference_steps": 4}  # to reach both transformers
        if scale is not None:
            prefix = SCALE_KEYWORDS.get(self.kind)
            options["_".join(filter(None, [prefix, "attention_kwargs"]))] = {"scale": scale}
        return images(pipeline, **options)

    def same_image(self, scale=None, **tolerance):
        actual = self.draw(self.ours, scale)
        assert_same(actual, self.draw(self.plain, scale), **tolerance)
        return actual


@pytest.fixture(scope="module")
def flux_engines(built, tmp_path_factory):
    """Built from the models that the build without LoRAs kept, since exporting takes a minute."""
    plain = built("flux").engines
    models = {
        part.name: OnnxPart(plain / f"{part.name}.onnx", entry, None, ())
        for part, entry in read_entries(plain).items()
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "onnx_parts", lambda *_: models)
        root, options = tmp_path_factory.mktemp("lora"), {"check": False}
        return build_with_models(tiny_pipeline("flux"), root, lora_rank=RANK, **options).engines


@pytest.fixture
def flux(flux_engines):
    return Pair("flux", flux_engines)


def test_only_the_denoisers_attention_and_feed_forward_layers_get_branches(flux, flux_engines):
    layouts = {p.name: read_lora_layout(flux_engines, p.name) for p in read_entries(flux_engines)}
    names = [layer.name for layer in layouts.pop("transformer").layers]
    assert not any(layouts.values())
    # Eight of attention and four of feed-forward in the double block, and five in the single one.
    assert len(names) == 17
    assert all(re.search(r"\.(attn|ff|ff_context)\.|0\.proj_(mlp|out)", name) for name in names)


def test_two_loras_swapped_and_mixed(flux, tmp_path):
    swap_and_mix(flux, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sd15", "sdxl", "flux", "sd35", "wan22", "qwen"])
def test_two_loras_in_each_family(built, tmp_path, kind):
    result = built(kind, lora_rank=RANK)
    pair = Pair(kind, result.engines)
    assert "zero factors give the original" in result.results[pair.part.name].checks[0].detail
    swap_and_mix(pair, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "unchosen"),
    [
        ("sdxl", "time_embedding.linear_1"),
        ("sd35", "context_embedder"),
        ("wan22", "condition_embedder.time_proj"),
        ("qwen", "transformer_blocks.0.img_mod.1"),
    ],
)
def test_each_family_refuses_what_it_cannot_apply_whole(built, kind, unchosen):
    pair = Pair(kind, built(kind, lora_rank=RANK).engines)
    pair.both("load_lora_weights", pair.lora(4), "style")
    before, name = pair.same_image(), pair.part.component
    faults = {
        "to_v have rank 13.* --lora-rank 13": pair.lora(RANK + 1, r".*\.to_v"),
        f"no LoRA branch for {unchosen}": pair.lora(2, unchosen),
        "lacks: blocks.9.to_q": factors(f"{name}.blocks.9.to_q"),
        "text encoder.*layers.0.mlp.fc1": factors("text_encoder.encoder.layers.0.mlp.fc1"),
    }
    for message, more in faults.items():
        with pytest.raises(InputError, match=message):
            pair.ours.load_lora_weights(pair.lora(2, seed=1) | more, "other")
    assert pair.ours.get_list_adapters() == {name: ["style"]}
    np.testing.assert_array_equal(pair.draw(pair.ours), before)


@pytest.mark.slow
def test_each_of_wans_transformers_has_loras_of_its_own(built):
    pair = Pair("wan22", built("wan22", lora_rank=RANK).engines)
    seen = [pair.same_image()]
    pair.both("load_lora_weights", pair.lora(8), "late", load_into_transformer_2=True)
    assert_new_image(pair, seen)
    pair.both("load_lora_weights", pair.lora(4, seed=1), "both")
    pair.both("load_lora_weights", pair.lora(5, seed=2), "both", load_into_transformer_2=True)
    assert_new_image(pair, seen)
    pair.both("set_adapters", "both", {"transformer": 0.3, "transformer_2": 0.9})
    assert_new_image(pair, seen, scale=0.5)
    assert_new_image(pair, seen)

    # The first transformer could take these, and must not before the second has refused them.
    with pytest.raises(InputError, match="together have rank 13"):
        pair.ours.set_adapters(["late", "both"], [1.0, 1.0])
    np.testing.assert_array_equal(pair.draw(pair.ours), seen[-1])
    pair.both("unload_lora_weights")
    np.testing.assert_array_equal(pair.same_image(), seen[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layer", "their_name"),
    [
        ("wan22", "blocks.0.attn1.to_v", "diffusion_model.blocks.0.self_attn.v"),
        ("qwen", "transformer_blocks.0.attn.to_v", "lora_unet_transformer_blocks_0_attn_to_v"),
    ],
)
def test_the_names_of_other_trainers(built, kind, layer, their_name):
    pair = Pair(kind, built(kind, lora_rank=RANK).engines)
    names = (f"{their_name}.{end}" for end in ("lora_down.weight", "lora_up.weight", "alpha"))
    tensors = dict(zip(names, [*pair.lora(4, layer).values(), torch.tensor(3.0)], strict=True))
    seen = [pair.same_image()]
    pair.both("load_lora_weights", tensors)
    assert_new_image(pair, seen)
    with pytest.raises(InputError, match=r"not low-rank factors.*norm_q\.diff"):
        pair.ours.load_lora_weights(tensors | {"diffusion_model.norm_q.diff": torch.ones(32)})


@pytest.mark.slow
def test_a_lora_over_fp8_weights(built):
    result = built("flux", lora_rank=RANK, precision="fp8")
    layers = result.results["transformer"].conversion.layers
    assert sum(bool(layer.scale) for layer in layers) > 16
    pair = Pair("flux", result.engines)
    base = pair.draw(pair.plain)
    pair.both("load_lora_weights", pair.lora(4))
    actual, expected = pair.draw(pair.ours), pair.draw(pair.plain)
    error, effect = ((image - expected).std() / expected.std() for image in (actual, base))
    print(f"RMS error {error:.3f} and effect {effect:.3f}, of the standard deviation")
    assert error < min(0.05, effect / 3)


def assert_new_image(pair, seen, scale=None):
    image = pair.same_image(scale)
    assert min(np.abs(image - earlier).max() for earlier in seen) > 1e-3
    seen.append(image)


def swap_and_mix(pair, tmp_path):
    seen = [pair.same_image()]

    # One from a file whose metadata has an alpha, and one for fewer layers.
    name = pair.part.component
    own = {key.removeprefix(f"{name}."): value for key, value in pair.lora(4).items()}
    targets = sorted({key.partition(".lora_")[0] for key in own})
    metadata = {"r": 4, "lora_alpha": 2, "target_modules": targets}
    files = {f"{name}_lora_layers": own, f"{name}_lora_adapter_metadata": metadata}
    pair.plain.save_lora_weights(tmp_path, **files)
    pair.both("load_lora_weights", tmp_path / "pytorch_lora_weights.safetensors", "style")
    assert_new_image(pair, seen)
    assert_new_image(pair, seen, scale=0.5)
    pair.both("load_lora_weights", pair.lora(7, r".*\.to_[qv]", seed=1), "face")
    assert_new_image(pair, seen)
    pair.both("set_adapters", ["style", "face"], [0.7, -0.4])
    assert_new_image(pair, seen)
    assert pair.ours.get_active_adapters() == ["style", "face"]
    assert pair.ours.get_list_adapters() == {name: ["style", "face"]}

    pair.both("disable_lora")
    np.testing.assert_array_equal(pair.same_image(), seen[0])
    pair.both("enable_lora")
    np.testing.assert_array_equal(pair.same_image(), seen[-1])
    pair.both("delete_adapters", "style")
    assert_new_image(pair, seen)
    pair.both("unload_lora_weights")
    np.testing.assert_array_equal(pair.same_image(), seen[0])
    assert pair.ours.get_list_adapters() == {}
    pair.both("load_lora_weights", pair.lora(RANK, seed=2), "face")
    assert_new_image(pair, seen)


def factors(layer, rank=2, rows=32, columns=32):
    shapes = {"A": (rank, columns), "B": (rows, rank)}
    return {f"{layer}.lora_{letter}.weight": torch.ones(shape) for letter, shape in shapes.items()}


def test_a_refused_lora_is_named_and_changes_nothing(flux):
    flux.ours.load_lora_weights(flux.lora(8), "style")
    before, good = flux.draw(flux.ours), flux.lora(2, seed=1)
    faults = {
        r"attn.to_q have rank 13.* --lora-rank 13": factors(TO_Q, rank=13),
        r"attn.to_q have the shapes \(2, 8\)": factors(TO_Q, columns=8),
        "no LoRA branch for x_embedder": factors("transformer.x_embedder", columns=16),
        "FluxTransformer2DModel lacks: blocks.9.to_q": factors("transformer.blocks.9.to_q"),
        "not linear.*: norm_out": factors("transformer.norm_out"),
        "text encoder.*layers.0.mlp.fc1": factors("text_encoder.encoder.layers.0.mlp.fc1"),
        "outside transformer.*: unet.to_q": factors("unet.to_q"),
        "lacks a factor of proj_out": {"transformer.proj_out.lora_A.weight": torch.ones(2, 32)},
        **{
            f"not low-rank factors.*{name}": {name: torch.ones(32)}
            for name in (
                f"{TO_Q}.lora_B.bias",
                f"{TO_Q}.lora_magnitude_vector",
                f"{TO_Q}.dora_scale",  # diffusers would drop this one
                "transformer.transformer_blocks.0.attn.norm_q.weight",
            )
        },
    }
    for message, more in faults.items():
        with pytest.raises(InputError, match=message):
            flux.ours.load_lora_weights(good | more, "other")
    with pytest.raises(InputError, match="init_lora_weights=pissa"):
        flux.ours.transformer.load_lora_adapter(
            good, metadata={"transformer.init_lora_weights": "pissa"}
        )
    with pytest.raises(RuntimeError, match="size mismatch"):  # PEFT's own, halfway through
        flux.ours.transformer.load_lora_adapter(
            good,
            adapter_name="sty",
            metadata={"transformer.r": 3, "transformer.target_modules": []},
        )
    with pytest.raises(InputError, match="can't be fused"):
        flux.ours.fuse_lora()
    assert flux.ours.get_list_adapters() == {"transformer": ["style"]}
    np.testing.assert_array_equal(flux.draw(flux.ours), before)

    flux.ours.load_lora_weights(flux.lora(5), "other")
    flux.ours.set_adapters("style")
    with pytest.raises(InputError, match="together have rank 13"):
        flux.ours.set_adapters(["style", "other"], [0.5, 0.5])
    np.testing.assert_array_equal(flux.draw(flux.ours), before)


def test_a_hotswap_replaces_the_factors(flux):
    flux.both("load_lora_weights", flux.lora(4), "style")
    first = flux.same_image()
    flux.both("load_lora_weights", flux.lora(4, seed=1), "style", hotswap=True)
    assert np.abs(flux.same_image() - first).max() > 1e-3


def test_the_factors_are_packed_once_for_all_steps(flux):
    flux.ours.load_lora_weights(flux.lora(4))
    for _ in range(2):
        flux.draw(flux.ours, scale=0.5)
    runs = flux.ours.transformer.engine.addresses
    assert len(runs) == 4
    assert len({addresses["lora_factors_0"] for addresses in runs}) == 1


def test_a_pipeline_that_was_loaded_without_its_denoiser(flux, flux_engines):
    flux.ours = tiny_pipeline("flux")
    flux.ours.transformer = None
    trt_fuse.use_engines(flux.ours, flux_engines)
    flux.both("load_lora_weights", flux.lora(4))
    flux.same_image()


def test_engines_without_branches_name_the_option(built, flux):
    trt_fuse.use_engines(flux.plain, built("flux").engines)
    with pytest.raises(InputError, match=r"can't take a LoRA\. Build it with --lora-rank"):
        flux.plain.load_lora_weights(flux.lora(4))


@pytest.mark.slow
def test_a_kohya_file_and_weights_by_block(built):
    pair = Pair("sd15", built("sd15", lora_rank=RANK).engines)
    tensors = {}
    for key, value in pair.lora(4).items():
        layer, letter = re.fullmatch(r"unet\.(.*)\.lora_(.)\.weight", key).groups()
        layer = f"lora_unet_{layer.replace('.', '_')}"
        tensors[f"{layer}.lora_{'down' if letter == 'A' else 'up'}.weight"] = value
        tensors[f"{layer}.alpha"] = torch.tensor(3.0)
    base = pair.same_image()
    pair.both("load_lora_weights", tensors, "style")
    pair.both("set_adapters", "style", {"unet": {"down": 0.2, "up": {"block_0": [0.9, 0.0]}}})
    assert np.abs(pair.same_image() - base).max() > 1e-3
    with pytest.raises(InputError, match=r"such as convolutions.*: conv_in"):
        pair.ours.load_lora_weights(pair.lora(2, "conv_in"))
