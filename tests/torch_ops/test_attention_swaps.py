"""`use_plugins` with attention_8bit. On the CPU the operator is exact attention."""

import copy

import pytest

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")

from support.torch_models import scrambled
from support.torch_transformers import (
    IMAGE,
    TEXT,
    converted,
    flux,
    flux2,
    qwen_image,
    relative_error,
    sd3,
    wan,
)
from trt_fuse.torch import use_plugins
from trt_fuse.torch.swaps import lossy_attention

KEYS = TEXT + IMAGE


def unet(batch=2):
    """With self-attention over tokens and over an image, and cross-attention."""
    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=24,
        attention_head_dim=(2, 16),
    )
    inputs = {"sample": torch.randn(batch, 4, 8, 8), "timestep": torch.tensor(500)}
    return scrambled(model), inputs | {"encoder_hidden_states": torch.randn(batch, 20, 24)}


def sd3_without_norms(batch=2):
    return sd3(batch, qk_norm=None, dual_attention_layers=())


SITES = {flux: 4, flux2: 4, sd3: 4, sd3_without_norms: 3, wan: 2, qwen_image: 2, unet: 3}


@pytest.fixture(autouse=True)
def tiny_sites_are_taken(monkeypatch):
    monkeypatch.setattr(lossy_attention, "FEWEST_KEYS", IMAGE)
    with torch.no_grad():
        yield


def lossy_calls(stock, inputs, calls, fusions="all,attention_8bit"):
    """Checks a swapped copy's result, and returns its sites and calls of the operator."""
    model = copy.deepcopy(stock)
    sites = use_plugins(model, fusions)["attention_8bit"]
    torch.testing.assert_close(model(**inputs)[0], stock(**inputs)[0], rtol=1e-4, atol=1e-4)
    return sites, [name for name, _ in calls].count("attention_8bit")


@pytest.mark.parametrize("family", SITES)
@pytest.mark.parametrize("fusions", ["all,attention_8bit", "attention_8bit"])
def test_each_self_attention_is_one_call(family, fusions, calls):
    assert lossy_calls(*family(), calls, fusions) == (SITES[family],) * 2
    names = {name for name, _ in calls}
    assert ("qk_rope" in names) == (family is wan and "all" in fusions)  # its cross-attention
    assert "all" in fusions or names == {"attention_8bit"}


@pytest.mark.parametrize("family", [flux, flux2, wan])
def test_fused_projections_are_read_in_place(family, calls):
    stock, inputs = family()
    stock.fuse_qkv_projections()
    assert lossy_calls(stock, inputs, calls) == (SITES[family],) * 2


@pytest.mark.parametrize(
    ("mask", "taken"),
    [
        (torch.arange(KEYS).reshape(1, 1, 1, KEYS) % 3 > 0, True),
        (torch.arange(2 * KEYS).reshape(2, 1, 1, KEYS) % 3 > 0, True),
        (torch.arange(2 * KEYS).reshape(1, 2, 1, KEYS) % 3 > 0, False),
        (torch.arange(KEYS).reshape(1, 1, 1, KEYS) % 2.0, False),
        (torch.ones(1, 1, KEYS, KEYS).tril() > 0, False),
    ],
)
def test_only_a_mask_that_drops_keys_is_taken(mask, taken, calls):
    stock, inputs = flux()
    inputs["joint_attention_kwargs"] = {"attention_mask": mask}
    assert lossy_calls(stock, inputs, calls) == (4, 4 * taken)


@pytest.mark.parametrize(("family", "left"), [(flux, 0), (sd3_without_norms, 0), (unet, 1)])
def test_calls_with_few_keys_stay_exact(family, left, calls, monkeypatch):
    monkeypatch.setattr(lossy_attention, "FEWEST_KEYS", 64)
    assert lossy_calls(*family(), calls) == (SITES[family], left)


def test_large_heads_stay_exact(calls):
    assert lossy_calls(*flux(attention_head_dim=132, axes_dims_rope=(44,) * 3), calls) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", [qwen_image, unet])
def test_a_swapped_model_compiles_whole(family, calls):
    stock, inputs = family()
    use_plugins(stock, "all,attention_8bit")
    torch.compiler.reset()
    torch.compile(stock, fullgraph=True, backend="aot_eager")(**inputs)
    assert [name for name, _ in calls].count("attention_8bit") == SITES[family]


@pytest.mark.gpu
@pytest.mark.parametrize("family", SITES)
def test_the_kernel_keeps_a_model_within_the_error_limit(family):
    model, inputs = family()
    exact = model(**inputs)[0]
    inputs = converted(model, inputs, torch.float16, "cuda")
    use_plugins(model, "all,attention_8bit")
    assert relative_error(model(**inputs)[0], exact) < 0.05
