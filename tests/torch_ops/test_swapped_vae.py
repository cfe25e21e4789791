"""The swaps in VAEs and other models of images alone, against the unswapped models."""

import copy
from collections import Counter

import pytest

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")

from torch.utils._python_dispatch import TorchDispatchMode

from support.torch_models import scrambled, tiny_vae
from trt_fuse.torch import use_plugins

layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def with_twin(stock, fusions="all"):
    twin = copy.deepcopy(stock)
    use_plugins(twin, fusions)
    return stock, twin


def assert_agree(models, *inputs):
    expected, actual = (model(*inputs).sample for model in models)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def images(height=6, width=10, layout=torch.channels_last):
    return torch.randn(2, 3, height, width).to(memory_format=layout)


@layouts
@pytest.mark.parametrize("fusions", ["all", "groupnorm", "pointwise"])
@pytest.mark.parametrize("size", [(6, 10), (7, 5), (2, 3)], ids=str)
def test_a_vae_agrees(size, fusions, layout, calls):
    assert_agree(with_twin(tiny_vae().to(memory_format=layout), fusions), images(*size, layout))
    assert calls


def test_each_group_norm_is_one_site_and_one_call(calls):
    vae = tiny_vae()
    norms = sum(isinstance(module, torch.nn.GroupNorm) for module in vae.modules())
    assert use_plugins(vae, "groupnorm") == {"groupnorm": norms}
    vae(images())
    assert [name for name, _ in calls] == ["groupnorm"] * norms


def test_a_channels_last_vae_has_no_copy_or_lone_pass(calls):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = op.overloadpacket.__name__
            if name == "convolution":
                assert args[2] is None  # the bias
            if op.namespace == "aten" and not op.is_view:
                seen[name] += 1
            return op(*args, **kwargs or {})

    _, vae = with_twin(tiny_vae().to(torch.bfloat16, memory_format=torch.channels_last))
    seen, image = Counter(), images().bfloat16()
    with Log():
        vae.decoder(vae.encoder(image)[:, :4])
    others = {n: k for n, k in seen.items() if n not in ("convolution", "addmm", "_unsafe_view")}
    attention = "_scaled_dot_product_flash_attention_for_cpu"
    # The sums are each attention's residual and the downsampler's bias.
    assert others == {attention: 2, "add": 3, "new_ones": 1}
    for name, (x, *rest) in calls:
        if name == "groupnorm":
            assert x.is_contiguous(memory_format=torch.channels_last)
        else:
            assert all(tensor.is_contiguous() for tensor in (x, *rest))


def pad_circularly(vae):
    for module in vae.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"


def patch_convolutions(vae):
    for module in vae.modules():
        if isinstance(module, torch.nn.Conv2d):
            module._conv_forward = lambda *args, stock=module._conv_forward: stock(*args).tanh()


def rescale_attention(vae):
    vae.decoder.mid_block.attentions[0].rescale_output_factor = 2


@pytest.mark.parametrize(
    "change",
    [
        pad_circularly,
        patch_convolutions,
        rescale_attention,
        diffusers.AutoencoderKL.fuse_qkv_projections,
        diffusers.AutoencoderKL.enable_tiling,
        diffusers.AutoencoderKL.enable_slicing,
    ],
)
def test_a_change_after_the_swap_acts(change, calls):
    models = with_twin(tiny_vae().to(memory_format=torch.channels_last))
    for model in models:
        change(model)
    assert_agree(models, images(12, 10))


def test_a_hook_on_any_new_site_still_acts(calls):
    models, image = with_twin(tiny_vae().to(memory_format=torch.channels_last)), images(4, 4)
    for name, _ in models[0].named_modules():
        if name.count(".") and ".resnets" not in name:
            hooks = [
                model.get_submodule(name).register_forward_hook(lambda m, x, y: y.tanh())
                for model in models
            ]
            assert_agree(models, image)
            for hook in hooks:
                hook.remove()


def test_a_decoder_with_spatial_norms_agrees(calls):
    stock = scrambled(diffusers.VQModel(block_out_channels=(32,), norm_type="spatial"))
    assert_agree(with_twin(stock), images())


@layouts
def test_an_unconditional_unet_with_attention_agrees(layout, calls):
    stock = diffusers.UNet2DModel(
        block_out_channels=(16, 16),
        down_block_types=("AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    assert_agree(with_twin(scrambled(stock).to(memory_format=layout)), images(layout=layout), 5)


@pytest.mark.slow
def test_a_vae_compiles_whole(calls):
    stock, vae = with_twin(tiny_vae().to(memory_format=torch.channels_last))
    assert_agree([stock, torch.compile(vae, fullgraph=True, backend="aot_eager")], images())


@pytest.mark.gpu
@layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_swapped_vae_replays_as_accurately_as_the_stock_one(dtype, layout):
    def error(output):
        return ((output.sample.cpu().float() - exact).norm() / exact.norm()).item()

    stock, image = tiny_vae(), images(18, 31, layout)
    exact = stock(image).sample
    stock, vae = with_twin(stock.to("cuda", dtype, memory_format=layout))
    image = image.to("cuda", dtype)
    allowed = 2 * error(stock(image))
    assert error(vae(image)) < allowed
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = vae(image)
    graph.replay()
    assert error(output) < allowed
