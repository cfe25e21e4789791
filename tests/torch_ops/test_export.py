"""Models on the CPU export as plugin nodes, whose definitions agree with plain PyTorch."""

import copy
from collections import Counter

import onnx
import onnxruntime
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

import trt_fuse
from support.torch_models import text_inputs, tiny_language_model, tiny_unet, tiny_vae, unet_inputs
from support.torch_ops import CASES, AllCases
from support.torch_transformers import flux, flux2, qwen3, sd3, wan
from trt_fuse.plugins.library import COMPILED_OP
from trt_fuse.plugins.ops import BY_PLUGIN
from trt_fuse.torch import use_plugins

exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def export(model, inputs, path, dynamo, batched=None):
    names = [f"input_{index}" for index in range(len(inputs))]
    options = {}
    if batched and dynamo:
        batch = torch.export.Dim("batch")
        options["dynamic_shapes"] = (tuple({0: batch} if yes else None for yes in batched),)
    elif batched:
        options["dynamic_axes"] = {
            n: {0: "batch"} for n, yes in zip(names, batched, strict=True) if yes
        }
    torch.onnx.export(model.eval(), inputs, path, input_names=names, dynamo=dynamo, **options)
    return Counter(n.op_type for n in onnx.load(path).graph.node if n.domain == "trt_fuse")


def run_expanded(path, inputs):
    plain = path.with_name("plain.onnx")
    trt_fuse.expand(path, plain)
    feed = {f"input_{index}": x.numpy() for index, x in enumerate(inputs)}
    return list(map(torch.tensor, onnxruntime.InferenceSession(plain).run(None, feed)))


@exporters
def test_every_operator_exports_with_a_dynamic_batch(dynamo, tmp_path):
    model, path = AllCases(), tmp_path / "model.onnx"
    batched = [yes for case in CASES for yes in case.batched()]
    plugins = export(model, model.inputs(), path, dynamo, batched)
    assert (set(plugins), plugins.total()) == ({*BY_PLUGIN, COMPILED_OP}, len(CASES))
    inputs = model.inputs(batch=4, seed=1)
    model.assert_right(run_expanded(path, inputs), inputs)


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, labels):
        mask = torch.ones_like(tokens)  # without one, transformers uses ops that TorchScript lacks
        return self.model(tokens, attention_mask=mask, labels=labels, use_cache=False).loss


def unet():
    return tiny_unet(), unet_inputs(), {"GroupNorm": 21, "TransposeLayerNorm": 4, "GeGLU": 4}


def vae():
    model = tiny_vae().to(memory_format=torch.channels_last)
    return model, (torch.randn(2, 3, 6, 10),), {"GroupNorm": 24}


def gpt2():
    plugins = {"AddLayerNorm": 2, "LinearCrossEntropy": 1}
    return Loss(tiny_language_model()), tuple(text_inputs().values()), plugins


@pytest.mark.slow
@pytest.mark.rtx
@exporters
@pytest.mark.parametrize("example", [unet, vae, gpt2])
def test_a_swapped_model_exports_and_builds(example, dynamo, tmp_path):
    (stock, inputs, plugins), path = example(), tmp_path / "model.onnx"
    model = copy.deepcopy(stock)
    use_plugins(model, "all,linear_cross_entropy")
    assert export(model, inputs, path, dynamo).items() >= plugins.items()
    expected = stock(*inputs)
    expected = getattr(expected, "sample", expected)
    torch.testing.assert_close(run_expanded(path, inputs), [expected], rtol=1e-4, atol=1e-4)
    trt_fuse.build(path, tmp_path / "model.engine", backend="rtx")
    assert (tmp_path / "model.engine").stat().st_size > 0


class ByName(torch.nn.Module):
    def __init__(self, model, names, **options):
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


@pytest.mark.slow
@exporters
@pytest.mark.parametrize("family", [flux, flux2, sd3, wan, qwen3])
def test_a_swapped_transformer_exports_each_site(family, dynamo, tmp_path):
    (model, named), path = family(), tmp_path / "model.onnx"
    options = {}
    if family is qwen3:  # padded at the end: the exporter changes a row that attends to nothing
        options["use_cache"], named["attention_mask"] = False, named["attention_mask"].flip(1)
    model, inputs = ByName(model, list(named), **options), tuple(named.values())
    expected = model(*inputs)
    sites = use_plugins(model, "adaln,add_rmsnorm,qk_rope,linear_glu")
    nodes = export(model, inputs, path, dynamo)
    assert {BY_PLUGIN[plugin].name: n for plugin, n in nodes.items()} == +Counter(sites)
    torch.testing.assert_close(run_expanded(path, inputs), [expected], rtol=1e-4, atol=1e-4)
