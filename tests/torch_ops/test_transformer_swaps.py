"""The swaps for diffusion transformers and Llama-style models, against the unswapped models."""

import copy
from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode

from support.torch_transformers import (
    DIFFUSION,
    IMAGE,
    LANGUAGE,
    TEXT,
    WIDTH,
    converted,
    flux,
    flux2,
    llama,
    qwen2,
    qwen3,
    qwen_image,
    relative_error,
    sd3,
    wan,
)
from trt_fuse.torch import use_plugins

FUSIONS = ["adaln", "add_rmsnorm", "qk_rope", "linear_glu", "pointwise"]
SITES = {
    flux: {"adaln": 11, "qk_rope": 4, "pointwise": 4},
    flux2: {"adaln": 11, "qk_rope": 4, "linear_glu": 6},
    sd3: {"adaln": 13, "qk_rope": 4, "pointwise": 5},
    wan: {"adaln": 7, "qk_rope": 4, "pointwise": 2},
    qwen_image: {"adaln": 9, "qk_rope": 2, "pointwise": 4},
} | {f: {"adaln": 2, "add_rmsnorm": 2, "qk_rope": 2, "linear_glu": 2} for f in LANGUAGE}
families = pytest.mark.parametrize("family", SITES)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def swapped(model, fusions=FUSIONS):
    twin = copy.deepcopy(model)
    return twin, {name: count for name, count in use_plugins(twin, fusions).items() if count}


def assert_agree(model, stock, inputs):
    assert_close(model(**copy.deepcopy(inputs))[0], stock(**inputs)[0])


def counted(calls):
    return Counter(name.removesuffix("_with_sum") for name, _ in calls)


def operator_sites(sites):
    return {name: count for name, count in sites.items() if name != "pointwise"}


@families
@pytest.mark.parametrize("batch", [1, 2])
def test_each_site_runs_and_agrees(family, batch, calls):
    stock, inputs = family(batch)
    model, sites = swapped(stock)
    assert sites == SITES[family]
    assert_agree(model, stock, inputs)
    assert counted(calls) == operator_sites(sites)


@families
def test_each_fusion_works_alone_and_none_restores(family, calls):
    stock, inputs = family()
    model, expected = copy.deepcopy(stock), stock(**inputs)[0]
    for fusion, count in SITES[family].items():
        calls.clear()
        sites = use_plugins(model, fusion)
        needs_qk_rope = 2 * ((family, fusion) == (flux2, "linear_glu"))  # the single blocks'
        assert sites == {fusion: count - needs_qk_rope}
        assert_close(model(**inputs)[0], expected)
        assert counted(calls) == operator_sites(sites)
        assert list(model.state_dict()) == list(stock.state_dict())
    use_plugins(model, [])
    assert torch.equal(model(**inputs)[0], expected)


def check_in_16_bits(family, batch, dtype, device):
    stock, inputs = family(batch)
    exact = stock(**inputs)[0]
    inputs = converted(stock, inputs, dtype, device)
    output = swapped(stock)[0](**inputs)[0]
    assert output.dtype == dtype
    assert relative_error(output, exact) < 2 * relative_error(stock(**inputs)[0], exact)


@families
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_as_accurate_as_before(family, dtype, calls):
    check_in_16_bits(family, 1, dtype, "cpu")


@pytest.mark.gpu
@families
@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.bfloat16), (2, torch.float16)], ids=str)
def test_the_kernels_are_as_accurate_as_pytorchs(family, batch, dtype):
    check_in_16_bits(family, batch, dtype, "cuda")


@pytest.mark.parametrize(
    ("family", "config", "extras"),
    [
        (flux, {"guidance_embeds": True}, {"guidance": torch.tensor([3.5, 1.0])}),
        (flux, {"num_single_layers": 0}, {"return_dict": False}),
        (flux, {}, {"controlnet_block_samples": [torch.ones(2, IMAGE, WIDTH).cumsum(2)]}),
        (flux, {}, {"controlnet_single_block_samples": torch.ones(2, 2, IMAGE, WIDTH).cumsum(3)}),
        (flux, {}, {"joint_attention_kwargs": {"attention_mask": torch.eye(TEXT + IMAGE) < 1}}),
        (sd3, {"qk_norm": None, "dual_attention_layers": ()}, {"skip_layers": [1]}),
        (sd3, {"qk_norm": "layer_norm"}, {}),
        (wan, {"cross_attn_norm": False}, {}),
        (wan, {}, {"hidden_states": torch.arange(280.0).sin().reshape(2, 4, 1, 5, 7)}),
        (wan, {}, {"timestep": torch.arange(2.0 * IMAGE).reshape(2, IMAGE)}),
        (
            wan,
            {"image_dim": 8, "added_kv_proj_dim": WIDTH},
            {
                "encoder_hidden_states": torch.arange(2 * 512 * 24.0).sin().reshape(2, 512, 24),
                "encoder_hidden_states_image": torch.arange(48.0).sin().reshape(2, 3, 8),
            },
        ),
        (qwen_image, {}, {"encoder_hidden_states_mask": None}),
        (qwen_image, {"zero_cond_t": True}, {"img_shapes": [[(1, 2, 4), (1, 2, 2)]] * 2}),
        (llama, {"mlp_bias": True, "attention_bias": True}, {}),
        (llama, {"hidden_act": "gelu"}, {"position_ids": torch.arange(18).reshape(2, 9)}),
        (qwen2, {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}, {}),
    ],
)
def test_other_configurations_and_calls_agree(family, config, extras, calls):
    stock, inputs = family(**config)
    assert_agree(swapped(stock)[0], stock, inputs | extras)
    assert calls


@pytest.mark.parametrize("family", [flux, flux2, sd3, wan])
def test_fused_projections_agree(family, calls):
    stock, inputs = family()
    model, _ = swapped(stock)
    for version in (model, stock):
        version.fuse_qkv_projections()
        for name, parameter in version.named_parameters():
            if "qkv" in name or "_kv" in name:
                parameter.mul_(1.5)  # so that the separate projections would be wrong
    if family is sd3:  # whose fused processor can't run the second attention
        model.transformer_blocks, stock.transformer_blocks = (
            version.transformer_blocks[1:] for version in (model, stock)
        )
    assert_agree(model, stock, inputs)


def test_an_ip_adapter_acts(calls):
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    stock, inputs = flux()
    model, adapter = swapped(stock)[0], FluxIPAdapterAttnProcessor(WIDTH, 8)
    for version in (model, stock):
        version.transformer_blocks[0].attn.set_processor(adapter)
    inputs["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(2, 4, 8)]}
    assert_agree(model, stock, inputs)


class Lora(torch.nn.Module):
    """Wraps a layer as PEFT does, which leaves the base layer's weight in view."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return self.base(x) + x[..., :1] / 4


@families
def test_a_lora_that_is_added_later_acts(family, calls):
    stock, inputs = family(1)
    model, sites = swapped(stock)
    for version in (model, stock):
        for name, module in list(version.named_modules()):
            if type(module) is torch.nn.Linear:
                version.set_submodule(name, Lora(module))
    assert_agree(model, stock, inputs)
    assert counted(calls)["qk_rope"] == sites["qk_rope"]


@pytest.mark.parametrize("family", [*DIFFUSION, qwen3])
@pytest.mark.slow
def test_a_hook_on_any_module_still_runs(family, calls):
    stock, inputs = family(1)
    model, seen = swapped(stock)[0], []
    for name, _ in stock.named_modules():
        for version in (stock, model):
            hook = version.get_submodule(name).register_forward_hook(
                lambda *_, version=version: seen.append(version)
            )
            version(**inputs)
            hook.remove()
        assert seen.count(model) == seen.count(stock), name


@pytest.mark.parametrize(("family", "name"), [(flux, "transformer_blocks.1"), (wan, "blocks.0")])
def test_a_block_that_is_wrapped_later_is_still_called(family, name, calls):
    stock, inputs = family()
    model, _ = swapped(stock)
    for block in (model.get_submodule(name), stock.get_submodule(name)):
        block.forward = lambda *args, inner=block.forward, **kwargs: torch.utils._pytree.tree_map(
            torch.sin, inner(*args, **kwargs)
        )
    assert_agree(model, stock, inputs)


@families
def test_training_and_autocast_are_left_to_pytorch(family, calls):
    stock, inputs = family(1)
    model, _ = swapped(stock)
    with torch.autocast("cpu"):
        assert torch.equal(model(**inputs)[0], stock(**inputs)[0])
    with torch.enable_grad():
        for version in (model, stock):
            version.train()(**inputs)[0].square().mean().backward()
    assert_close(*([p.grad for p in version.parameters()] for version in (model, stock)))
    assert not calls


@pytest.mark.parametrize("family", LANGUAGE)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_is_unchanged(family, cache, calls):
    stock, inputs = family()
    model, sites = swapped(stock)
    inputs |= {"max_new_tokens": 3, "min_new_tokens": 3, "cache_implementation": cache}
    inputs |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_close(model.generate(**inputs).logits, stock.generate(**inputs).logits)
    assert counted(calls) == {name: 3 * count for name, count in sites.items()}


def test_hidden_states_and_attentions_are_recorded(calls):
    stock, inputs = qwen3(attn_implementation="eager")
    inputs |= {"output_hidden_states": True, "output_attentions": True}
    expected = stock(**inputs)  # which leaves hooks on the layers
    model, sites = swapped(stock)
    actual = model(**inputs)
    assert sites == SITES[qwen3]
    assert_close(actual.hidden_states, expected.hidden_states)
    assert_close(actual.attentions, expected.attentions)


class Passes(TorchDispatchMode):
    """Counts the ops that write a tensor of at least `size` values, and their operands' copies."""

    def __init__(self, size):
        super().__init__()
        self.size, self.seen = size, Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        first = result[0] if isinstance(result, tuple | list) else result
        is_view = op.is_view or name in ("_unsafe_view", "new_empty")
        if torch.is_tensor(first) and first.numel() >= self.size and not is_view:
            self.seen[name] += 1
        if op.namespace == "trt_fuse":
            self.seen.update("copy" for x in args if torch.is_tensor(x) and not x.is_contiguous())
        return result


@pytest.mark.parametrize(
    ("family", "others"),
    # Where FLUX's streams meet. The GELUs are part of their products on a GPU.
    [(flux, {"addcmul": 1, "cat": 1, "gelu": 4}), (wan, {"gelu": 2})],
)
def test_little_but_products_and_operators_passes_over_the_tokens(family, others, calls):
    stock, inputs = family(1)
    if family is flux:
        inputs |= {"hidden_states": torch.randn(1, 96, 8), "img_ids": torch.zeros(96, 3)}
    else:
        inputs["hidden_states"] = torch.randn(1, 4, 2, 12, 16)
    model, _ = swapped(stock)
    inputs = converted(model, inputs, torch.bfloat16)
    with Passes(96 * WIDTH) as passes:
        model(**inputs)
    expected = ("addmm", "adaln", "qk_rope", "_scaled_dot_product")
    seen = {name: n for name, n in passes.seen.items() if not name.startswith(expected)}
    assert seen == others


@pytest.mark.slow
@families
def test_a_swapped_model_compiles_whole(family, calls):
    stock, inputs = family()
    model, sites = swapped(stock)
    torch.compiler.reset()
    assert_agree(torch.compile(model, fullgraph=True, backend="aot_eager"), stock, inputs)
    # Not the counts: the compiler drops a norm of the text whose result nothing reads.
    assert set(counted(calls)) == set(operator_sites(sites))
