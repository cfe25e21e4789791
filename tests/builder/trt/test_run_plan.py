"""What the job that runs a plan does before and after the GPU."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from polygraphy.common import FormattedArray, TensorMetadata

import trt_fuse
from support.builder_models import layer_norm, saved
from trt_fuse import TrtFuseError
from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.trt.run_plan import RunJob, infer

pytestmark = pytest.mark.rtx


class EchoRunner:
    """Like Polygraphy's TrtRunner, returns raw bytes in a buffer that is too long and is reused."""

    def __init__(self, dtype):
        self.engine = SimpleNamespace(get_tensor_dtype=lambda name: dtype)
        self.buffer = np.zeros(256, np.uint8)

    def get_input_metadata(self, use_numpy_dtypes):
        return TensorMetadata().add("x", None, None)

    def infer(self, feed, check_inputs, return_raw_buffers):
        self.buffer[: feed["x"].array.size] = feed["x"].array
        return {"y": FormattedArray(self.buffer, feed["x"].shape)}


@pytest.mark.parametrize(
    ("engine_type", "x"),
    [
        ("BF16", np.array([[1.5, -3e30], [0, 2]], ml_dtypes.bfloat16)),
        ("HALF", np.arange(6, dtype=np.float16).reshape(2, 3).T),
        ("FLOAT", np.array([0.5, 3], np.float64)),
        ("INT64", np.array(2**40)),
        ("BOOL", np.zeros((0, 3), bool)),
    ],
)
def test_arrays_survive_as_raw_bytes(engine_type, x):
    import tensorrt_rtx as trt

    runner = EchoRunner(getattr(trt.DataType, engine_type))
    y = infer(trt, runner, {"x": x, "unused": x})["y"]
    runner.buffer[:] = 0xFF
    np.testing.assert_array_equal(y.astype(float), x.astype(float), strict=True)


def test_a_damaged_plan_is_an_error_and_not_a_crash(tmp_path):
    plan = trt_fuse.build(saved(layer_norm(), tmp_path), backend="rtx", check=False).engine
    plan.write_bytes(plan.read_bytes()[:1000])
    with pytest.raises(TrtFuseError, match=r"plan doesn't load|won't load the plan|CUDA runtime"):
        run_in_child(RunJob(RTX, plan, []))
