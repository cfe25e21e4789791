"""What an Engine refuses before it touches the GPU."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import trt_fuse
from support.builder_models import layer_norm, saved
from support.released import released_engine
from trt_fuse import InputError
from trt_fuse.builder.common.backends import RTX, TENSORRT
from trt_fuse.builder.options import BuildOptions
from trt_fuse.builder.runtime.arguments import choose_profile, input_views, output_views
from trt_fuse.builder.runtime.cuda import stream_handle
from trt_fuse.builder.runtime.plan import Input
from trt_fuse.builder.runtime.provenance import Provenance, read_provenance
from trt_fuse.builder.trt.profiles import Ranges
from trt_fuse.plugins.gpu import Gpu

FP32 = np.dtype(np.float32)
INPUTS = {"x": Input(FP32, (1, 3), (4, 3)), "size": Input(FP32, (), (), on_host=True)}
PROFILE = Ranges({"x": ((1, 3), (2, 3), (4, 3)), "size": ((), (), ())})
GOOD = {"x": np.zeros((2, 3), FP32), "size": np.float32(2)}
T4 = Gpu("Tesla T4", (7, 5))
H100, L4 = Gpu("NVIDIA H100", (9, 0)), Gpu("NVIDIA L4", (8, 9))


def on_device(shape, address=4096, **fields):
    interface = {"shape": shape, "typestr": "<f4", "data": (address, False)}
    return SimpleNamespace(__cuda_array_interface__=interface | fields)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (GOOD["x"], "as a dict by name. The engine's are: x, size"),
        ({"x": GOOD["x"]}, "No array is given for the engine's input 'size'"),
        (GOOD | {"y": GOOD["x"]}, "no input 'y'. Its inputs are: x, size"),
        (GOOD | {"x": [[1, 2, 3]]}, "'x' is of type list"),
        (GOOD | {"x": np.zeros((2, 3))}, "'x' is float64, but the engine's is float32"),
        (GOOD | {"x": np.zeros((2, 3), ">f4")}, "'x' is >f4"),
        (GOOD | {"x": np.zeros((5, 3), FP32)}, r"\[5,3\], but the engine takes \[1,3\] to \[4,3\]"),
        (GOOD | {"x": np.zeros((0, 3), FP32)}, r"shape \[0,3\]"),
        (GOOD | {"x": np.zeros(3, FP32)}, r"shape \[3\]"),
        (GOOD | {"size": np.zeros(1, FP32)}, r"shape \[1\], but the engine takes \[\]\."),
        (GOOD | {"x": on_device((2, 3), strides=(4, 8))}, "not contiguous"),
        (GOOD | {"x": on_device((2, 3), mask=object())}, "has a mask"),
        (GOOD | {"size": on_device(())}, "'size' decide a shape"),
    ],
)
def test_a_wrong_input_is_named(arrays, message):
    with pytest.raises(InputError, match=message):
        views = input_views(arrays, INPUTS)
        choose_profile([PROFILE], {name: view.shape for name, view in views.items()}, {})


def test_inputs_that_no_profile_holds_get_a_reason_for_each():
    other = Ranges(PROFILE.shapes | {"x": ((5, 3),) * 3}, {"size": ((8,), (8,), (9,))})
    shapes, values = {"x": (5, 3), "size": ()}, {"size": np.array(8)}
    assert choose_profile([PROFILE, other], shapes, values) == 1
    values["size"] = np.array(2)
    with pytest.raises(InputError) as refusal:
        choose_profile([PROFILE, other], shapes, values)
    assert (
        "'x' has the shape [5,3], but profile 0 takes [1,3] to [4,3]; "
        "'size' has the values [2], but profile 1 takes [8] to [9]."
    ) in str(refusal.value)


def test_the_stride_of_an_axis_of_one_does_not_matter():
    view = input_views(GOOD | {"x": on_device((1, 3), strides=(0, 4), stream=7)}, INPUTS)["x"]
    assert (view.address, view.nbytes, view.stream) == (4096, 12, 7)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"w": GOOD["x"]}, "no output 'w'"),
        ({"y": np.zeros((3, 2), FP32)}, r"\[3,2\], but these inputs give \[2,3\]"),
        ({"y": np.zeros((2, 3), np.float16)}, "'y' is float16"),
        ({"y": np.zeros((3, 2), FP32).T}, "not contiguous"),
        ({"y": np.broadcast_to(GOOD["x"], (2, 3))}, "read-only"),
        ({"y": on_device((2, 3), data=(8192, True))}, "read-only"),
        ({"y": on_device((2, 3), 4096 + 20)}, "'y' shares memory with 'x'"),
        ({"y": on_device((2, 3), 4096 + 24), "z": on_device((2, 3), 4096 + 28)}, "'z' .* with 'y'"),
    ],
)
def test_a_wrong_output_is_named(out, message):
    inputs = input_views(GOOD | {"x": on_device((2, 3))}, INPUTS)
    with pytest.raises(InputError, match=message):
        output_views(out, dict.fromkeys("yz", FP32), dict.fromkeys("yz", (2, 3)), inputs)


def test_a_stream_is_a_handle_or_holds_one():
    holders = [SimpleNamespace(**{name: 77}) for name in ("cuda_stream", "ptr", "handle")]
    holders.append(SimpleNamespace(__cuda_stream__=lambda: (0, 77)))
    assert [stream_handle(stream) for stream in (0, 77, *holders)] == [1] + [77] * 5
    for stream in ("default", True, -1):
        with pytest.raises(InputError, match="Pass a stream"):
            stream_handle(stream)


@pytest.mark.parametrize(
    ("gpu", "version", "message"),
    [
        (L4, "10.16.1", r"for NVIDIA H100 (sm_90), and this is NVIDIA L4 (sm_89). Build it again"),
        (H100, "11.4.0", "by TensorRT 10.16.1, and this is 11.4.0. Build it again"),
        (L4, "11.4.0", "this is 11.4.0; it was built for NVIDIA H100"),
        (H100, "10.16.1", "TensorRT 10.16.1 won't load"),
    ],
)
def test_a_refused_plan_is_explained(tmp_path, gpu, version, message):
    assert message in str(Provenance(tmp_path, TENSORRT, "10.16.1", H100).refusal(gpu, version))


@pytest.mark.parametrize(
    ("backend", "options", "gpu", "version", "mismatch"),
    [
        (TENSORRT, {"hardware_compatible": True}, L4, "10.16.1", None),
        (TENSORRT, {"hardware_compatible": True}, T4, "10.16.1", "for Ampere and later"),
        (TENSORRT, {"hardware_compatible": True}, L4, "10.17.0", "this is 10.17.0"),
        (TENSORRT, {"version_compatible": True}, H100, "10.100.0", None),
        (TENSORRT, {"version_compatible": True}, H100, "10.9.0", "this is 10.9.0"),
        (TENSORRT, {"version_compatible": True}, L4, "10.17.0", "for NVIDIA H100"),
        (RTX, {}, L4, "10.16.1", None),
        (RTX, {}, T4, "10.16.1", "for Ampere and later"),
        (RTX, {"compute_capability": "75,86"}, T4, "10.16.1", None),
        (RTX, {"compute_capability": "75,120"}, L4, "10.16.1", "for sm_75, sm_120, and this"),
    ],
)
def test_the_options_decide_where_a_plan_loads(tmp_path, backend, options, gpu, version, mismatch):
    provenance = Provenance(tmp_path, backend, "10.16.1", H100, BuildOptions(**options))
    causes = provenance.mismatches(gpu, version)
    assert [mismatch in cause for cause in causes] == [True] if mismatch else not causes


@pytest.mark.parametrize(
    ("built", "loaded", "message"),
    [
        ({"version_compatible": True}, {}, "runs code that it holds.*allow_host_code=True"),
        ({}, {"weight_streaming_budget": 0}, "Build it with --weight-streaming"),
        ({"weight_streaming": True}, {"weight_streaming_budget": -1}, "'-1', which is not a size"),
        ({"weight_streaming": True}, {"weight_streaming_budget": True}, "not a size"),
    ],
)
def test_loading_options_must_suit_the_plan(tmp_path, built, loaded, message):
    with pytest.raises(InputError, match=message):
        trt_fuse.Engine(released_engine(tmp_path, options=built), **loaded)


def test_a_plan_of_tensorrt_rtx_is_refused_on_hopper(tmp_path):
    provenance = Provenance(tmp_path, RTX)
    provenance.require_runs_on(L4)
    with pytest.raises(InputError, match=r"doesn't run on NVIDIA H100.*--backend tensorrt"):
        provenance.require_runs_on(H100)


@pytest.mark.parametrize(("data", "message"), [(None, "Cannot read"), (b"", "not a TensorRT")])
def test_a_file_that_is_no_plan_is_refused(tmp_path, data, message):
    if data is not None:
        (tmp_path / "a.engine").write_bytes(data)
    with pytest.raises(InputError, match=message):
        trt_fuse.Engine(tmp_path / "a.engine")


@pytest.mark.rtx
def test_provenance_comes_from_the_record_of_a_real_build(tmp_path):
    import tensorrt_rtx

    plan = trt_fuse.build(saved(layer_norm(), tmp_path), backend="rtx", check=False).engine
    provenance = read_provenance(plan)
    assert (provenance.backend, provenance.version) == (RTX, tensorrt_rtx.__version__)

    path = tmp_path / f"{plan.name}.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"gpu": {"name": L4.name, "compute_capability": [8, 9]}}))
    assert read_provenance(plan).gpu == L4
    path.write_text(json.dumps(record | {"versions": None}))
    with pytest.raises(InputError, match="not a readable record"):
        trt_fuse.Engine(plan)
