"""Repairs as a user sees them: in the summary, the record, the cache and the file from `fuse`."""

import dataclasses
import json
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import trt_fuse
from support.builder_models import parse, saved
from trt_fuse.builder import steps
from trt_fuse.graph_passes.repairs.driver import all_rules, repair_for_tensorrt
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, Rule

SHAPES = ["--min-shapes", "x:1x4x8", "--opt-shapes", "x:1x16x8"]
RELU = "(float[64] x) => (float[64] y) { y = Relu(x) }"
SUMMARY = "Repaired: 2 squeeze_axes, first at a_node\n"


@pytest.fixture
def model(tmp_path):
    """Its Squeeze nodes have no axes, so what they do depends on the batch and the length."""
    text = """(float[N,T,8] x) => (float[T,8] y) {
        a = Squeeze(x) r = Relu(x) b = Squeeze(r) y = Add(a, b)
    }"""
    return saved(parse(text), tmp_path)


def add_rule(monkeypatch, check):
    rules = [*all_rules(), Rule("relu", ["Relu"], check)]
    monkeypatch.setattr(steps, "repair_for_tensorrt", partial(repair_for_tensorrt, rules=rules))


def input_dims(path):
    (value,) = onnx.load(path).graph.input
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


@pytest.mark.rtx
def test_a_build_names_its_repairs_alone_in_parallel_and_from_the_cache(cli, model):
    assert SUMMARY in cli("build", model, *SHAPES, "--backend", "rtx", "-j", "1").out
    record = json.loads(Path("model.engine.json").read_text())
    assert [(r["kind"], r["node"]) for r in record["repairs"]] == [
        ("squeeze_axes", "a_node"),
        ("squeeze_axes", "b_node"),
    ]
    again = trt_fuse.build(model, backend="rtx", min_shapes=SHAPES[1], opt_shapes=SHAPES[3])
    assert again.cache == "hit"
    assert list(map(dataclasses.asdict, again.repairs)) == record["repairs"]
    assert SUMMARY in cli("check", model, "model.engine").out


@pytest.mark.rtx
def test_check_repairs_for_the_engines_profile_and_not_for_its_own(model, monkeypatch):
    built = trt_fuse.build(model, backend="rtx", min_shapes=SHAPES[1], opt_shapes=SHAPES[3])
    asked = []

    def recorded(model, shapes, **keywords):
        asked.append(shapes)
        return repair_for_tensorrt(model, shapes, **keywords)

    monkeypatch.setattr(steps, "repair_for_tensorrt", recorded)
    assert trt_fuse.check(model, built.engine, opt_shapes="x:1x5x8").repairs == built.repairs
    assert asked == [({"x": (1, 4, 8)}, {"x": (1, 16, 8)})]


@pytest.mark.parametrize("words", [[], ["--precision", "bf16"]])
def test_fuse_ties_the_model_to_the_shapes_that_a_repair_used(cli, model, words):
    ended = cli("fuse", model, "-o", "fused.onnx", *SHAPES, *words)
    assert SUMMARY in ended.out
    assert "'a_node' holds only for the given shapes" in ended.err
    assert input_dims("fused.onnx") == [1, "T", 8]
    assert cli("check", "fused.onnx", "--opt-shapes", "x:1x5x8").status == 0
    ended = cli("check", "fused.onnx", "--opt-shapes", "x:1x1x8")
    assert (ended.status, "for shapes from x:1x4x8 to x:1x16x8" in ended.err) == (2, True)


def test_fuse_takes_the_shapes_of_inputs(cli, model):
    np.savez("inputs.npz", x=np.ones((1, 6, 8), np.float32))
    assert SUMMARY in cli("fuse", model, "-o", "fused.onnx", "--inputs", "inputs.npz").out
    assert input_dims("fused.onnx") == [1, 6, 8]


def test_without_shapes_fuse_says_what_it_left(cli, model):
    ended = cli("fuse", model, "-o", "fused.onnx")
    assert (ended.status, ended.err.count("was not repaired")) == (0, 1)
    assert "'a_node' (Squeeze), like 1 more," in ended.err


@pytest.mark.rtx
def test_a_build_that_succeeds_still_warns_of_what_was_not_repaired(tmp_path, monkeypatch):
    add_rule(monkeypatch, lambda *_: Decline("it is odd"))
    (warning,) = trt_fuse.build(saved(parse(RELU), tmp_path), backend="rtx", cache=False).warnings
    assert warning.startswith("Node 'y_node' (Relu) was not repaired")
    assert warning.endswith(": it is odd.")


def test_shapes_that_no_repair_used_leave_the_model_dynamic(cli, tmp_path):
    model = saved(parse("(float[N,T,8] x) => (float[N,T,8] y) { y = Relu(x) }"), tmp_path)
    assert cli("fuse", model, "-o", "fused.onnx", *SHAPES).err == ""
    assert onnx.load("fused.onnx") == onnx.load(model)


def test_a_wrong_repair_fails_the_graph_check(cli, tmp_path, monkeypatch):
    def wrong(graph, node, profile):
        return Fix("Made it Abs.", lambda: setattr(node.proto, "op_type", "Abs"))

    add_rule(monkeypatch, wrong)
    ended = cli("check", saved(parse(RELU), tmp_path))
    assert (ended.status, "The graph check failed" in ended.err) == (1, True)


@pytest.mark.rtx
def test_tensorrts_warnings_reach_the_record_once_and_verbose_shows_its_log(cli, tmp_path):
    text = "(double[1] timestep) => (float[1] y) { y = Cast<to=1>(timestep) }"
    ended = cli("build", saved(parse(text), tmp_path), "--backend", "rtx", "--verbose")
    warnings = json.loads(Path("model.engine.json").read_text())["warnings"]
    (warning,) = (text for text in warnings if "timestep" in text)
    assert ended.err.count(f"warning: {warning}\n") == 1
    assert "Parsing node" in ended.err
