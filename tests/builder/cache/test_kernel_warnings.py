import onnx
import pytest

import trt_fuse
from support.graphs import model_of


@pytest.mark.parametrize("command", ["fuse", "check"])
def test_a_cache_that_cannot_be_written_is_mentioned_once(command, tmp_path, monkeypatch):
    model = tmp_path / "model.onnx"
    body = "{ a = Abs(x) b = Neg(a) t = Transpose(b) c = Exp(t) y = Sqrt(c) }"
    onnx.save(model_of("(float[4,4] x) => (float[4,4] y)" + body).proto, model)
    monkeypatch.setenv("XDG_CACHE_HOME", str(model))
    output = [tmp_path / "fused.onnx"] if command == "fuse" else []
    (warning,) = getattr(trt_fuse, command)(model, *output, fusions="pointwise").warnings
    assert "The kernel was not cached" in warning
