"""Bad input gets exit 2 and one message, with the cause and the remedy, and changes no file."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.builder_models import contents, each_backend, layer_norm, parse, saved
from trt_fuse.builder.artifacts.record import plan_backend, read_record
from trt_fuse.builder.common.backends import RTX, Backend

WHOLE = layer_norm().SerializeToString()
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 3438167540\n"


@pytest.fixture
def refused(cli, tmp_path):
    def run(words, cause, remedy):
        Path("model.engine").write_bytes(b"from before")
        before = contents(tmp_path)
        done = cli(*words)
        assert (done.status, done.out) == (2, "")
        assert re.fullmatch(f"error: .*{cause}.*{remedy}.*\n", done.err), done.err
        assert contents(tmp_path) == before

    return run


def with_data_at(location):
    model = layer_norm()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


FILES = {
    "empty": (b"", "the file is empty", "export it again"),
    "truncated": (WHOLE[: len(WHOLE) // 2], "truncated", "export it again"),
    "LFS pointer": (LFS, "Git LFS pointer", "git lfs pull"),
    "PyTorch": (b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "not an ONNX model", "xport"),
    "missing data": (with_data_at("weights.bin"), "weights.bin is missing", "Copy it there"),
    "data above": (with_data_at("../weights.bin"), "not a path inside", "beside the model"),
}


@pytest.mark.parametrize("command", ["build", "check", "fuse -o out", "expand -o out"])
@pytest.mark.parametrize(("content", "cause", "remedy"), FILES.values(), ids=FILES)
def test_a_bad_file(refused, command, content, cause, remedy):
    Path("model.onnx").write_bytes(content)
    refused([*command.split(), "model.onnx"], cause, remedy)


OPTIONS = {
    "": (r"dynamic input x \[n,12,3,5\]", "--opt-shapes 'x:<n>x12x3x5'"),
    "--opt-shapes x:two": ("cannot read 'x:two'", "Write shapes as"),
    "--opt-shapes y:2": ("'y', which is not an input", "Its inputs are: x"),
    "--opt-shapes x:2x12x3x6": (r"declares \[n,12,3,5\]", "Match its rank"),
    "--opt-shapes x:2x12x3x5 --max-shapes x:1x12x3x5": ("contradict", "min <= opt <= max"),
    "--fusions layernorm": ("no fusion named 'layernorm'", "transpose_layernorm"),
    "--rtol -1": ("--rtol is -1", "0 or more"),
    "--inputs absent.npz": ("Cannot read absent.npz", "numpy.savez"),
    "--inputs model.onnx": ("not valid JSON", "numpy.savez"),
}


@pytest.mark.parametrize("command", [pytest.param("build", marks=pytest.mark.rtx), "check"])
@pytest.mark.parametrize(("options", "message"), OPTIONS.items(), ids=list(OPTIONS))
def test_a_bad_option(refused, tmp_path, command, options, message):
    saved(layer_norm(batch="n"), tmp_path)
    refused([command, "model.onnx", *options.split()], *message)


BUILD_OPTIONS = {
    "--backend cuda": ("no backend named 'cuda'", "auto, tensorrt or rtx"),
    "-o model.onnx": ("it is the input model", "Choose another path"),
    "-o .": ("it is a folder", "name of a file"),
    "-o absent/x.engine": ("there is no folder", "Create it"),
    "--timing-cache model.engine": ("two outputs share", "Give each its own"),
}


@pytest.mark.rtx
@pytest.mark.parametrize(("options", "message"), BUILD_OPTIONS.items(), ids=list(BUILD_OPTIONS))
def test_a_bad_option_of_build(refused, tmp_path, options, message):
    saved(layer_norm(), tmp_path)
    refused(["build", "model.onnx", *options.split()], *message)


@each_backend
def test_operators_that_tensorrt_lacks_are_all_named(refused, tmp_path, backend):
    graph = """(float[2,2] x) => (float y) {
        square = custom.Mystery(x)
        y = Det(square)
    }"""
    words = ["build", saved(parse(graph), tmp_path), "--backend", backend]
    refused(words, r"no operator Mystery \(node 'square_node'\), Det \(node 'y_node'\)", "Export")


@each_backend
def test_a_use_of_an_operator_that_tensorrt_lacks(refused, tmp_path, backend):
    graph = """(float[1,1,n,8] x) => (float[1,1,?,4] y) {
        y = Resize<antialias=1, mode="linear">(x, "", scales) }"""
    model = saved(parse(graph, opset=18, scales=np.float32([1, 1, 0.5, 0.5])), tmp_path)
    words = ["build", model, "--backend", backend, "--profile", "x:1x1x8x8 max=x:1x1x16x8"]
    refused(words, r"Resize \(node 'y_node'\).*ntialias", "export")


def test_no_backend_installed(refused, tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "is_installed", lambda backend: False)
    refused(["build", saved(layer_norm(), tmp_path)], "is not installed", "tensorrt-rtx")


def test_a_file_that_is_no_engine(refused, tmp_path):
    words = ["check", saved(layer_norm(), tmp_path), "model.engine"]
    refused(words, "not a TensorRT engine", "trt-fuse build")


@pytest.mark.parametrize("words", ["", "bild", "build", "fuse model.onnx", "check m --rtol x"])
def test_bad_usage_exits_2(cli, words):
    done = cli(*words.split())
    assert done.status == 2
    assert "Usage: trt-fuse" in done.err


@pytest.mark.rtx
def test_a_folder_of_inputs_may_take_the_outputs_but_loses_no_file(cli, tmp_path):
    saved(parse("(float[2] x) => (float[2] y) { y = Relu(x) }"), tmp_path)
    feed = tmp_path / "first.json"
    feed.write_text('{"x": [1, -1]}')
    build = ("build", "model.onnx", "--backend=rtx", "--inputs=.")
    for command in [
        (*build, "-o", "first"),
        ("fuse", "model.onnx", "-o", "f.onnx", "--precision=fp16", "--inputs=.", "--report", feed),
    ]:
        done = cli(*command)
        assert (done.status, "first.json: it is an input" in done.err) == (2, True)
    assert feed.read_text() == '{"x": [1, -1]}'
    assert "passed: 1 output and 0 sites at the given inputs" in cli(*build).out


def test_an_engine_whose_name_leaves_no_room_for_a_record_has_none(tmp_path):
    engine = tmp_path / ("e" * 255)
    engine.write_bytes(b"vtrt")
    assert (plan_backend(engine), read_record(engine)) == (RTX, None)


@each_backend
def test_an_input_that_is_also_an_output_is_named(cli, tmp_path, backend):
    saved(parse("(float[2] x) => (float[2] x, float[2] y) { y = Relu(x) }"), tmp_path)
    done = cli("build", "model.onnx", "--backend", backend)
    assert (done.status, "'x' is both an input and an output" in done.err) == (2, True)
