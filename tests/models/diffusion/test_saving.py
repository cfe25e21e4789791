import numpy as np
import pytest

from trt_fuse.graph_passes.io.model_io import load_model, read_tensor

REASON = "the diffusion extra is not installed (scripts/setup diffusion)"
torch = pytest.importorskip("torch", reason=REASON)
pytest.importorskip("onnxscript", reason=REASON)


def test_large_weights_are_saved_whole_and_the_model_keeps_them(tmp_path):
    from trt_fuse.models.diffusion.saving import save_export

    layer = torch.nn.Linear(1024, 600, bias=False, dtype=torch.bfloat16).eval()
    weight = layer.weight.detach().float().numpy()
    x = torch.ones(2, 3, 1024, dtype=torch.bfloat16)
    save_export(torch.onnx.export(layer, (x,), dynamo=True, verbose=False), tmp_path / "m.onnx")

    model = load_model(tmp_path / "m.onnx")
    (stored,) = model.proto.graph.initializer
    values = read_tensor(stored, model.folder)
    assert values.dtype.name == "bfloat16"
    np.testing.assert_array_equal(values.astype(np.float32), weight.T)
    np.testing.assert_array_equal(layer.weight.detach().float().numpy(), weight)
