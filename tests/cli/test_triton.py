"""The repository for Triton Inference Server. Its config is parsed with Triton's own schema."""

import importlib.util
import json
import shlex
from pathlib import Path

import pytest
from google.protobuf import text_format

import trt_fuse
from support.builder_models import contents, each_backend, layer_norm, loss, parse, saved
from trt_fuse import InputError
from trt_fuse.builder.artifacts.record import read_record
from trt_fuse.builder.artifacts.triton_config import config_text
from trt_fuse.builder.common.profile import Profile
from trt_fuse.builder.trt.build_plan import Binding
from trt_fuse.cli.summary import show_serve_command


@pytest.fixture(scope="module")
def schema():
    """By its path, because importing its package would need gRPC."""
    package = Path(pytest.importorskip("tritonclient").__file__).parent
    spec = importlib.util.spec_from_file_location("schema", package / "grpc/model_config_pb2.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def tensors(schema, text):
    config = text_format.Parse(text, schema.ModelConfig())
    assert (config.backend, config.max_batch_size) == ("tensorrt", 0)
    return [
        [(t.name, schema.DataType.Name(t.data_type), list(t.dims), t.is_shape_tensor) for t in side]
        for side in (config.input, config.output)
    ]


@each_backend
def test_build_writes_a_repository_and_says_how_to_serve_it(cli, tmp_path, schema, backend):
    model = parse(
        """(float16[n,w] x, int64[2] shape, bool[1] flag) => (bfloat16[?,?] y, bool[1] other) {
            wide = Cast<to=16>(x)
            y = Reshape(wide, shape)
            other = Not(flag)
        }"""
    )
    Path("in.json").write_text(json.dumps({"x": [[1, 2, 3, 4]], "shape": [-1, 2], "flag": [True]}))
    options = ["--min-shapes=x:1x4", "--max-shapes=x:8x4", "--inputs=in.json", "--backend", backend]
    done = cli("build", saved(model, tmp_path), "--triton-repo=my models/new", *options)
    assert done.status == 0, done.err
    repository = tmp_path / "my models/new"
    files = contents(repository)
    assert tensors(schema, files.pop("model/config.pbtxt")) == [
        [
            ("x", "TYPE_FP16", [-1, 4], False),
            ("shape", "TYPE_INT64", [2], True),
            ("flag", "TYPE_BOOL", [1], False),
        ],
        [("y", "TYPE_BF16", [-1, -1], False), ("other", "TYPE_BOOL", [1], False)],
    ]
    assert files == {
        "model/1/model.plan": Path("model.engine").read_bytes(),
        "libtrt_fuse_plugins.so": trt_fuse.plugin_path().read_bytes(),
    }
    assert shlex.split(done.out.splitlines()[-1]) == [
        "tritonserver",
        f"--model-repository={repository}",
        f"--backend-config=tensorrt,plugins={repository}/libtrt_fuse_plugins.so",
    ]
    assert ("Triton can't load a plan from TensorRT-RTX" in done.err) == (backend == "rtx")

    first = (repository / "model/config.pbtxt").read_text()
    record = read_record(Path("model.engine"))
    second = config_text("second", record.bindings, record.profiles)
    assert second == first.replace('name: "model"', 'name: "second"') != first


def test_triton_chooses_among_several_profiles(schema):
    profiles = [Profile(*[{"x": (batch, 3)}] * 3) for batch in (1, 4)]
    text = config_text("m", [Binding("x", True, "int8", [-1, 3], False)], profiles)
    assert tensors(schema, text)[0] == [("x", "TYPE_INT8", [-1, 3], False)]
    (group,) = text_format.Parse(text, schema.ModelConfig()).instance_group
    assert group.profile == ["0", "1"]


def test_only_a_version_compatible_engine_is_served_with_host_code_allowed(capsys):
    for on in (False, True):
        show_serve_command({"triton_repo": Path("models"), "version_compatible": on})
        assert ("tensorrt,version-compatible=true" in capsys.readouterr().out) == on


def test_any_tensor_name_survives(schema):
    name = 'a "b"\\\n{é}'
    text = config_text("m", [Binding(name, False, "uint8", [3], False)], [Profile({}, {}, {})])
    assert tensors(schema, text) == [[], [(name, "TYPE_UINT8", [3], False)]]


@pytest.mark.parametrize(("dtype", "shape"), [("fp8", [1]), ("int8", [0, 2]), ("int8", [])])
def test_a_tensor_that_triton_would_reject_is_refused(dtype, shape):
    with pytest.raises(InputError, match=r"Triton can't serve .*'y'"):
        config_text("m", [Binding("y", False, dtype, shape, False)], [Profile({}, {}, {})])


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("model", "repository", "cause"),
    [
        (loss(), "new/deep", "can't serve the scalar 'loss'"),
        (layer_norm(batch="n"), "new/deep", "No shape is given"),
        (layer_norm(), "model.onnx", "Cannot write a Triton repository"),
        (layer_norm(), "a;b", "no semicolon"),
        (layer_norm(), "old", "holds version 2"),
    ],
)
def test_a_refusal_leaves_no_file_and_no_folder(cli, tmp_path, model, repository, cause):
    saved(model, tmp_path)
    Path("old/model/2").mkdir(parents=True)
    before = contents(tmp_path), set(tmp_path.rglob("*"))
    done = cli("build", "model.onnx", "--backend=rtx", "--triton-repo", repository)
    assert (done.status, cause in done.err) == (2, True), done.err
    assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before
