"""The swaps, against the unswapped models, with the operators in plain PyTorch on the CPU."""

import copy
import inspect
import pickle
from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from support.torch_models import scrambled, text_inputs, tiny_language_model, tiny_unet, unet_inputs
from trt_fuse import InputError
from trt_fuse.torch import use_plugins

UNET_SITES = {
    "transpose_layernorm": 4,
    "groupnorm": 21,
    "add_layernorm": 8,
    "geglu": 4,
    "pointwise": 17,
}

LLAMA_SITES = {"adaln": 2, "add_rmsnorm": 2, "qk_rope": 2}
LAYER_SITES = {"GPT2": {"add_layernorm": 2}, "Mistral": {}} | dict.fromkeys(
    ["Llama", "Qwen2", "Qwen3"], LLAMA_SITES
)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def swapped(model, fusions="all"):
    twin = copy.deepcopy(model)
    return twin, {name: count for name, count in use_plugins(twin, fusions).items() if count}


def counted(calls):
    return Counter(name.split("_with_")[0] for name, _ in calls)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("fusion", ["all", *UNET_SITES])
def test_a_unet_runs_each_site_and_agrees(fusion, layout, calls):
    stock, inputs = tiny_unet().to(memory_format=layout), unet_inputs(layout=layout)
    model, sites = swapped(stock, [fusion])
    assert sites == {name: n for name, n in UNET_SITES.items() if fusion in (name, "all")}
    assert_close(model(*inputs).sample, stock(*inputs).sample)
    doublings = {"swaps_multiply": 1} if layout == torch.channels_last else {}
    tails = {"add": 8, "swaps_add_bias": 4, **doublings} if sites.pop("pointwise", 0) else {}
    assert counted(calls) == sites | tails


def test_a_channels_last_unet_has_no_copy_or_needless_kernel(calls):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen[op.overloadpacket.__name__] += 1
            return op(*args, **kwargs or {})

    seen = Counter()
    model, _ = swapped(tiny_unet().to(torch.float16, memory_format=torch.channels_last))
    with Log():
        model(*unet_inputs(torch.float16, layout=torch.channels_last))
    assert seen["groupnorm"] == 21
    assert seen["mm"] == 4 * (1 + 3)  # each self-attention has one product for Q, K and V
    assert (seen["clone"], seen["native_layer_norm"], seen["div"]) == (0, 0, 1)  # 1: the timestep
    for name, (x, *others) in calls:
        if name in ("groupnorm", "transpose_layernorm"):
            assert x.is_contiguous(memory_format=torch.channels_last)
        else:
            assert all(t.is_contiguous() for t in (x, *others) if torch.is_tensor(t))


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"use_linear_projection": True}, {"transpose_layernorm": 0, "adaln": 4}),
        ({"transformer_layers_per_block": 2}, {"add_layernorm": 20, "geglu": 8}),
        ({"only_cross_attention": True, "resnet_skip_time_act": True}, {}),
        ({"act_fn": "mish"}, {"pointwise": 9}),
        ({"resnet_time_scale_shift": "scale_shift"}, {"pointwise": 9}),
        ({"mid_block_scale_factor": 2}, {"pointwise": 15}),
    ],
    ids=str,
)
def test_other_unets_agree(options, changes, calls):
    stock, inputs = tiny_unet(**options).to(memory_format=torch.channels_last), unet_inputs()
    model, sites = swapped(stock)
    assert sites == {name: count for name, count in (UNET_SITES | changes).items() if count}
    assert_close(model(*inputs).sample, stock(*inputs).sample)


def test_linear_glu_takes_the_projection_until_that_gets_a_hook(calls):
    stock, inputs = tiny_unet(transformer_layers_per_block=2), unet_inputs()
    model, sites = swapped(stock, "all,linear_glu")
    assert (sites["linear_glu"], "geglu" in sites) == (8, False)
    for unet in (stock, model):
        projection = unet.mid_block.attentions[0].transformer_blocks[1].ff.net[0].proj
        projection.register_forward_hook(lambda module, inputs, output: output + 1)
    assert_close(model(*inputs).sample, stock(*inputs).sample)
    expected = {"linear_glu": 7, "geglu": 1, "add_layernorm": sites["add_layernorm"]}
    assert counted(calls).items() >= expected.items()


def test_odd_sizes_and_a_controlnet_s_residuals_agree(calls):
    stock = tiny_unet().to(memory_format=torch.channels_last)
    sample, *others = unet_inputs(layout=torch.channels_last)
    inputs = (sample[:, :, 1:, 1:], *others)
    shapes = [(16, 7, 11)] * 2 + [(16, 4, 6), (32, 4, 6)]
    residuals = {
        "down_block_additional_residuals": [torch.randn(2, *shape) for shape in shapes],
        "mid_block_additional_residual": torch.randn(2, 32, 4, 6),
    }
    assert_close(*(m(*inputs, **residuals).sample for m in (swapped(stock)[0], stock)))


def test_a_mask_is_obeyed(calls):
    stock, inputs = tiny_unet(), unet_inputs()
    mask = {"encoder_attention_mask": torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]])}
    assert_close(swapped(stock)[0](*inputs, **mask).sample, stock(*inputs, **mask).sample)


def test_autocast_is_left_to_pytorch(calls):
    stock, inputs = tiny_unet(), unet_inputs()
    with torch.autocast("cpu"):
        assert torch.equal(swapped(stock)[0](*inputs).sample, stock(*inputs).sample)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_hook_on_any_module_still_acts(when, calls):
    def shift(module, inputs, output):
        return output + 0.5 if torch.is_tensor(output) else output

    stock, inputs = tiny_unet(), unet_inputs(batch=1)
    names = [name for name, _ in stock.named_modules() if name.startswith("down_blocks.1.")]
    model = copy.deepcopy(stock)
    use_plugins(model)
    for name in names:
        hooks = [m.get_submodule(name).register_forward_hook(shift) for m in (stock, model)]
        if when == "before":
            use_plugins(model)
        assert_close(model(*inputs).sample, stock(*inputs).sample)
        for hook in hooks:
            hook.remove()


def tile_horizontally(unet):
    def wrapping(x, weight, bias):
        padded = torch.nn.functional.pad(x, (1, 1, 0, 0), mode="circular")
        return torch.nn.functional.conv2d(padded, weight, bias, padding=(1, 0))

    for block in unet.mid_block.resnets:
        block.conv1._conv_forward = block.conv2._conv_forward = wrapping


def change_a_class(unet):
    transformer = unet.mid_block.attentions[0]

    class Doubled(type(transformer)):
        def forward(self, x, *args, **kwargs):
            return super().forward(2 * x, *args, **kwargs)

    transformer.__class__ = Doubled


def scale_the_weights(unet):
    unet.load_state_dict({key: 1.1 * x for key, x in unet.state_dict().items()}, assign=True)


def scale_the_weights_unseen(unet):
    for parameter in unet.parameters():
        parameter.data *= 1.1


@pytest.mark.parametrize(
    "change", [tile_horizontally, change_a_class, scale_the_weights, scale_the_weights_unseen]
)
def test_a_change_after_the_swap_acts(change, calls):
    stock, inputs = tiny_unet(), unet_inputs()
    model, _ = swapped(stock)
    model(*inputs)
    change(stock)
    change(model)
    assert_close(model(*inputs).sample, stock(*inputs).sample)
    assert calls


def test_an_empty_list_restores_a_forward_that_was_wrapped_since(calls):
    norm, x = scrambled(torch.nn.GroupNorm(2, 4)), torch.randn(2, 4, 3)
    expected = 2 * norm(x)
    use_plugins(norm)
    inner = norm.forward
    norm.forward = lambda x: 2 * inner(x)
    use_plugins(norm, [])
    assert torch.equal(norm(x), expected)
    assert not calls


def test_subclasses_and_replaced_forwards_are_left_alone():
    class Doubled(torch.nn.GroupNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    replaced = torch.nn.GroupNorm(2, 4)
    replaced.forward = torch.relu
    model = torch.nn.Sequential(Doubled(2, 4), replaced, torch.nn.GroupNorm(2, 4, affine=False))
    assert use_plugins(model, "groupnorm") == {"groupnorm": 0}
    assert replaced.forward is torch.relu


def test_parameters_are_shared_and_an_empty_list_restores(calls):
    model, inputs = tiny_unet(), unet_inputs()
    before, expected = model.state_dict(keep_vars=True), model(*inputs).sample
    assert use_plugins(model) == use_plugins(model)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[key] is before[key] for key in before)
    assert use_plugins(model, []) == {}
    assert torch.equal(model(*inputs).sample, expected)
    assert not calls


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_swapped_and_has_its_own_weights(duplicate, calls):
    model, inputs = swapped(tiny_unet())[0], unet_inputs()
    expected, twin = model(*inputs).sample, duplicate(model)
    for parameter in model.parameters():
        parameter.zero_()
    calls.clear()
    assert torch.equal(twin(*inputs).sample, expected)
    assert counted(calls)["groupnorm"] == 21
    assert use_plugins(twin, "geglu") == {"geglu": 4}


@pytest.mark.slow
def test_a_unet_compiles_whole(calls):
    model, _ = swapped(tiny_unet().to(memory_format=torch.channels_last))
    inputs = unet_inputs(layout=torch.channels_last)
    actual = torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs).sample
    assert counted(calls)["groupnorm"] == 21
    assert_close(actual, model(*inputs).sample)


def test_an_unknown_release_keeps_its_blocks(monkeypatch):
    model = tiny_unet()
    monkeypatch.setattr("diffusers.__version__", "0.30.0")
    with pytest.warns(UserWarning, match="leaves the blocks of diffusers 0.30.0"):
        assert swapped(model)[1] == {"groupnorm": 21}


def test_bad_arguments_are_refused():
    with pytest.raises(InputError, match="no fusion 'group_norm'"):
        use_plugins(torch.nn.ReLU(), ["group_norm"])
    with pytest.raises(InputError, match="pass its unet"):
        use_plugins(object())


def test_softmax_and_matmul_are_swapped_by_name_only(calls):
    nn, x = torch.nn, torch.randn(3, 4)
    stock = nn.Sequential(nn.Linear(4, 5, bias=False), nn.Linear(5, 6), nn.LogSoftmax(0))
    assert swapped(stock)[1] == {}
    model, sites = swapped(stock, "softmax, matmul")
    assert_close(model(x), stock(x))
    assert counted(calls) == sites == {"matmul": 1, "softmax": 1}


@pytest.mark.parametrize("family", LAYER_SITES)
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 5}], ids=str)
def test_a_language_model_keeps_its_logits_unless_told(family, options, calls):
    stock, inputs = tiny_language_model(family), text_inputs() | options
    expected, norms = stock(**inputs), LAYER_SITES[family]

    model, sites = swapped(stock)
    output = model(**inputs)
    assert counted(calls) == sites == norms | {"softmax_cross_entropy": 1}
    assert_close((output.loss, output.logits), (expected.loss, expected.logits))

    calls.clear()
    model, sites = swapped(stock, "all,linear_cross_entropy")
    output = model(**inputs)
    assert counted(calls) == sites == norms | {"linear_cross_entropy": 1}
    assert_close(output.loss, expected.loss)
    assert (type(output), set(output)) == (type(expected), set(expected) - {"logits"})


@pytest.mark.parametrize(
    "request_", [{"labels": None}, {"logits_to_keep": 0}, {"return_dict": False}]
)
def test_a_fused_head_gives_logits_that_are_asked_for(request_, calls):
    stock, inputs = tiny_language_model(), text_inputs() | request_ | {"use_cache": False}
    model, _ = swapped(stock, "linear_cross_entropy")
    assert_close(model(**inputs)[:], stock(**inputs)[:])


def test_generation_and_hidden_states_are_unchanged(calls):
    stock, inputs = tiny_language_model(), text_inputs()
    model, _ = swapped(stock, "all,linear_cross_entropy")
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
    options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False}
    tokens = [m.generate(inputs["input_ids"], **options) for m in (model, stock)]
    assert torch.equal(*tokens)
    assert_close(*(m(**inputs, output_hidden_states=True).hidden_states for m in (model, stock)))


def test_a_head_that_caps_its_logits_is_not_fused(calls):
    stock, inputs = tiny_language_model("Gemma2", final_logit_softcapping=1.0), text_inputs()
    model, sites = swapped(stock, "all,linear_cross_entropy")
    assert sites == {"softmax_cross_entropy": 1}
    assert_close(model(**inputs).loss, stock(**inputs).loss)


@pytest.mark.parametrize("fusions", ["all", "all,linear_cross_entropy"])
def test_cross_attention_and_a_biased_head_agree(fusions, calls):
    stock = tiny_language_model(add_cross_attention=True)
    stock.lm_head.bias = torch.nn.Parameter(torch.randn(50))
    inputs = text_inputs() | {"encoder_hidden_states": torch.randn(2, 3, 32)}
    assert_close(swapped(stock, fusions)[0](**inputs).loss, stock(**inputs).loss)
    assert len(calls) == 1


def test_a_loss_of_the_users_is_kept():
    model = tiny_language_model("Llama")
    model.loss_function = lambda logits, **_: logits.sum()
    assert swapped(model, "all,linear_cross_entropy")[1] == LLAMA_SITES


def test_an_empty_list_restores_a_loss_that_the_user_chose():
    from transformers.loss.loss_utils import ForCausalLMLoss

    model = tiny_language_model("Llama")
    model.loss_type, model.loss_function = "ForMaskedLM", ForCausalLMLoss
    assert use_plugins(model)["softmax_cross_entropy"] == 1
    use_plugins(model, [])
    assert model.loss_function is ForCausalLMLoss


@pytest.mark.slow
@pytest.mark.parametrize("fusions", ["all", "all,linear_cross_entropy"])
def test_gpt2_compiles_whole(fusions, calls):
    (model, sites), inputs = swapped(tiny_language_model(), fusions), text_inputs()
    actual = torch.compile(model, fullgraph=True, backend="aot_eager")(**inputs).loss
    assert counted(calls) == sites
    assert_close(actual, model(**inputs).loss)


def test_our_own_transformer_agrees(calls):
    from trt_fuse.models.transformer import Config, Transformer

    stock = scrambled(Transformer(Config(vocabulary=50, positions=9, width=16, heads=2, layers=2)))
    (model, sites), inputs = swapped(stock), text_inputs().values()
    assert_close(model(*inputs), stock(*inputs))
    assert counted(calls) == sites == {"add_layernorm": 4, "linear_cross_entropy": 1}
