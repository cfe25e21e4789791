import json
import re
from pathlib import Path

import onnx
import pytest

from support.builder_models import (
    damage_the_rewrite,
    each_backend,
    layer_norm,
    parse,
    saved,
    with_attribute,
)
from trt_fuse.builder.common.backends import Backend
from trt_fuse.install import install_command
from trt_fuse.models import language_model

TWO_INPUTS = "(float[?,3] a, float[?] b) => (float[?,3] y) { y = Add(a, b) }"


def domains(path):
    return {node.domain for node in onnx.load(path).graph.node}


def test_fuse_writes_the_model_and_the_report_and_expand_undoes_it(cli, tmp_path):
    options = ["--report", "r.json", "--fusions", "softmax_cross_entropy"]
    done = cli("fuse", saved(language_model(), tmp_path), "-o", "fused.onnx", *options)
    assert (done.status, done.err) == (0, "")
    assert done.out == "Fused: 1 softmax_cross_entropy\nWrote fused.onnx\n"
    (site,) = json.loads(Path("r.json").read_text())["fused"]
    plugins = [n.name for n in onnx.load("fused.onnx").graph.node if n.domain == "trt_fuse"]
    assert (site["fusion"], [site["node"]]) == ("softmax_cross_entropy", plugins)

    assert cli("expand", "fused.onnx", "-o", "plain.onnx").status == 0
    assert domains("plain.onnx") == {""}


def test_a_site_that_is_not_fused_comes_with_its_reason(cli, tmp_path):
    model = layer_norm(channels=12)
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", 1, [2, 5, 3, 12]))
    model.graph.node[0].attribute[0].ints[:] = [0, 2, 1, 3]
    done = cli("fuse", saved(model, tmp_path), "-o", "fused.onnx")
    assert done.status == 0
    assert re.search(r"Fused: nothing\nNot fused: transpose_layernorm at \w+: .*\[0, 2", done.out)


@each_backend
def test_build_then_check_name_every_check(cli, tmp_path, backend):
    built = cli(
        "build",
        saved(layer_norm(), tmp_path),
        "-o",
        "x.plan",
        "--backend",
        backend,
        "--fusions=all",
    )
    checked = cli("check", "model.onnx", "x.plan")
    for done in (built, checked):
        assert done.status == 0
        assert re.match(
            "Fused: 1 transpose_layernorm\n"
            "Graph check   passed: .+\n"
            "Sites check   (passed|not run): .+\n"
            "Engine check  (passed|not run): .+\n",
            done.out,
        )
    assert re.search(rf"Wrote x\.plan .* and x\.plan\.json\nBackend: {backend}", built.out)


def test_a_failed_check_exits_1_and_shows_all_three(cli, tmp_path, monkeypatch):
    damage_the_rewrite(monkeypatch, with_attribute("epsilon", 0.1))
    done = cli("check", saved(layer_norm(), tmp_path))
    assert done.status == 1
    assert re.fullmatch("Graph check   failed: .+\nSites check .+\nEngine check .+\n", done.out)
    assert re.fullmatch(r"error: The graph check failed: site '.+' .* is off by .*\n", done.err)
    assert cli("check", "model.onnx", "--atol", "1").status == 0


@pytest.mark.parametrize(
    "words",
    [
        ["model.onnx", "--opt-shapes", "a:2x3,b:3"],
        ["model.onnx", "--opt-shapes", "a:[2,3]", "b:[3]"],
        ["--opt-shapes", "a:[2,3]", "b:[3]", "model.onnx"],
        ["--opt-shapes=a:2x3,", "b:3", "model.onnx"],
        ["model.onnx", "--opt-shapes", "a:2x3", "--opt-shapes", "b:3"],
    ],
)
def test_shapes_in_one_word_or_several(cli, tmp_path, words):
    saved(parse(TWO_INPUTS), tmp_path)
    done = cli("check", *words)
    assert (done.status, done.err) == (0, "")
    assert "Graph check   passed" in done.out


def test_check_needs_no_backend(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "is_installed", lambda backend: False)
    assert "Graph check   passed" in cli("check", saved(layer_norm(), tmp_path)).out


def test_plugin_path_prints_the_library_and_nothing_else(cli):
    done = cli("plugin-path")
    assert (done.status, done.err) == (0, "")
    assert Path(done.out.removesuffix("\n")).read_bytes().startswith(b"\x7fELF")


@each_backend
def test_doctor_shows_a_backend_that_loads(cli, backend):
    done = cli("doctor")
    title = {"rtx": "TensorRT-RTX", "tensorrt": "TensorRT"}[backend]
    assert done.status == 0
    assert re.search(rf"^{title} +\d+\.\d+", done.out, re.MULTILINE)
    assert re.search("^build +will run", done.out, re.MULTILINE)


def test_doctor_finds_a_library_that_does_not_load(cli, monkeypatch, tmp_path):
    (tmp_path / "plugins.so").write_bytes(b"cut short")
    monkeypatch.setattr("trt_fuse.builder.doctor.library_path", lambda: tmp_path / "plugins.so")
    assert "won't run: the plugin library doesn't load" in cli("doctor").out


def test_doctor_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr(Backend, "is_installed", lambda backend: False)
    done = cli("doctor")
    assert done.status == 0
    assert f"not installed: {install_command('rtx')}" in done.out
    assert re.search("^build +won't run.*\ngraph check +will run", done.out, re.MULTILINE)
