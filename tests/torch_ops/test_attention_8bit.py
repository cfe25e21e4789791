"""What is particular to the operator `attention_8bit`: a mask of another type than the plugin's."""

import pytest

torch = pytest.importorskip("torch")

from support.torch_ops import in_float64, ops
from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.graph_passes import expand
from trt_fuse.graph_passes.io.model_io import load_model

NAMES = ["q", "k", "v", "mask"]


class Attend(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return ops.attention_8bit(q, k, v, mask, rotation="none")


def inputs_and_result():
    q, k, v = torch.randn(3, 2, 50, 4, 32, generator=torch.Generator().manual_seed(0))
    inputs = (q, k, v, torch.arange(50) < torch.tensor([[50], [20]]))
    return inputs, in_float64("attention_8bit", *inputs, rotation="none")[0].float()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
def test_a_boolean_mask_exports(dynamo, tmp_path):
    if dynamo:
        pytest.importorskip("onnxscript")
    (inputs, exact), path = inputs_and_result(), tmp_path / "model.onnx"
    torch.onnx.export(Attend().eval(), inputs, path, input_names=NAMES, dynamo=dynamo)
    feed = {name: x.numpy() for name, x in zip(NAMES, inputs, strict=True)}
    (y,) = Evaluator(expand(load_model(path)))(feed).values()
    torch.testing.assert_close(torch.tensor(y), exact)


@pytest.mark.gpu
def test_a_boolean_mask_hides_keys():
    inputs, exact = inputs_and_result()
    y = Attend()(*(x.cuda() for x in inputs)).cpu()
    assert (y - exact).norm() < 0.05 * exact.norm()
