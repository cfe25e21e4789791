"""What the job that runs a plan does before and after the GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from polygraphy.common import FormattedArray, TensorMetadata

import trt_fuse
from support.builder_models import layer_norm, saved
from trt_fuse import TrtFuseError
from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.common.child import JobFailed, no_progress, run_in_child
from trt_fuse.builder.trt import run_plan
from trt_fuse.builder.trt.profiles import Ranges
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
    y = infer(runner, {"x": x, "unused": x})["y"]
    runner.buffer[:] = 0xFF
    np.testing.assert_array_equal(y.astype(float), x.astype(float), strict=True)


def test_a_damaged_plan_is_an_error_and_not_a_crash(tmp_path):
    plan = trt_fuse.build(saved(layer_norm(), tmp_path), backend="rtx", check=False).engine
    plan.write_bytes(plan.read_bytes()[:1000])
    with pytest.raises(TrtFuseError, match=r"plan doesn't load|won't load the plan|CUDA runtime"):
        run_in_child(RunJob(RTX, plan, []))


def test_each_feed_runs_in_every_profile_that_holds_it(monkeypatch, tmp_path):
    """No plan loads without a GPU, so a runner is just its profile's index here."""
    engine = SimpleNamespace(streamable_weights_size=0)
    profiles = [Ranges({"x": ((1,), (4,), (8,))}), Ranges({"x": ((8,), (8,), (16,))})]
    monkeypatch.setattr(run_plan, "import_tensorrt", lambda backend: None)
    monkeypatch.setattr(run_plan, "open_engine", lambda *arguments: nullcontext(engine))
    monkeypatch.setattr(run_plan, "read_profiles", lambda trt, engine: profiles)
    monkeypatch.setattr(run_plan, "open_runner", lambda engine, profile: nullcontext(profile))
    monkeypatch.setattr(run_plan, "infer", lambda runner, feed: (runner, len(feed["x"])))

    def run(*sizes):
        return RunJob(RTX, tmp_path, [{"x": np.zeros(size)} for size in sizes])(no_progress)

    assert run(16, 8, 2) == [{1: (1, 16)}, {0: (0, 8), 1: (1, 8)}, {0: (0, 2)}]
    with pytest.raises(JobFailed, match="none of its profiles holds the inputs x:17"):
        run(2, 17)
