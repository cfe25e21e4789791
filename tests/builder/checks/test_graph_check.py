"""A rewrite that is wrong on purpose must fail the check (NVIDIA/TensorRT issue 4256)."""

import numpy as np
import onnx
import pytest

import trt_fuse
from support.builder_models import (
    damage_the_rewrite,
    layer_norm,
    loss,
    parse,
    saved,
    with_attribute,
)
from trt_fuse import CheckError, InputError


def swap_gamma_and_beta(graph, node):
    node.input[1], node.input[2] = node.input[2], node.input[1]


def swap_outputs(graph, node):
    node.output[0], node.output[1] = node.output[1], node.output[0]


def rename_output(graph, node):
    graph.node.append(onnx.helper.make_node("Identity", ["y"], ["renamed"]))
    graph.output[0].name = "renamed"


def add_input(graph, node):
    graph.input.append(onnx.helper.make_tensor_value_info("extra", onnx.TensorProto.FLOAT, [1]))


def square_loss():
    """Either axis could hold the classes, so a wrong one changes only values."""
    return loss(batch="7")


def transpose_logits(graph, node):
    graph.node.insert(0, onnx.helper.make_node("Transpose", [node.input[0]], ["transposed"]))
    node.input[0] = "transposed"


@pytest.mark.parametrize("dtype", ["float", "float16", "bfloat16"])
@pytest.mark.parametrize("make", [layer_norm, loss])
def test_a_right_rewrite_passes(tmp_path, make, dtype):
    result = trt_fuse.check(saved(make(dtype), tmp_path))
    graph, _, engine = result.checks
    assert len(result.report.fused) == 1
    assert graph.status == "passed"
    assert graph.detail.startswith("1 output and 1 site at opt shapes")
    assert (engine.status, engine.detail) == ("not run", "no engine was given")


WRONG = {
    "epsilon": (layer_norm, with_attribute("epsilon", 1e-3), "is off by"),
    "epsilon, FP16": (lambda: layer_norm("float16"), with_attribute("epsilon", 1e-2), "is off by"),
    "operands, BF16": (lambda: layer_norm("bfloat16"), swap_gamma_and_beta, "is off by"),
    "outputs swapped": (layer_norm, swap_outputs, "is off by"),
    "ignore_index": (loss, with_attribute("ignore_index", 3), "(loss)|'loss'"),
    "class axis": (square_loss, transpose_logits, "'loss' at opt shapes is off by"),
    "output renamed": (layer_norm, rename_output, r"outputs y \(FLOAT\) became renamed"),
    "input added": (layer_norm, add_input, "the inputs .* became .*extra"),
}


@pytest.mark.parametrize(("make", "damage", "fault"), WRONG.values(), ids=WRONG)
def test_a_wrong_rewrite_fails(tmp_path, monkeypatch, make, damage, fault):
    damage_the_rewrite(monkeypatch, damage)
    with pytest.raises(CheckError, match=f"The graph check failed: .*({fault})") as error:
        trt_fuse.check(saved(make(), tmp_path))
    assert [check.name for check in error.value.checks] == ["graph", "sites", "engine"]


def test_a_rewrite_that_cannot_even_be_expanded_is_a_failed_check(tmp_path, monkeypatch):
    damage_the_rewrite(monkeypatch, with_attribute("epsilon", -1.0))
    with pytest.raises(CheckError, match=r"The graph check failed: .*epsilon"):
        trt_fuse.check(saved(layer_norm(), tmp_path))


def test_a_fault_that_the_outputs_hide_is_found_at_its_site(tmp_path, monkeypatch):
    model = saved(layer_norm(branch_scale=1e-6), tmp_path)
    (site,) = trt_fuse.check(model).report.fused
    damage_the_rewrite(monkeypatch, swap_gamma_and_beta)
    with pytest.raises(CheckError, match=f"site '{site.node}'"):
        trt_fuse.check(model)


def test_a_fault_at_only_the_largest_shapes_is_found(tmp_path, monkeypatch):
    def drop_all_but_two_samples(graph, node):
        for name, value in (("zero", 0), ("two", 2)):
            graph.initializer.append(onnx.numpy_helper.from_array(np.int64([value]), name))
        graph.node[-1].output[0] = "whole"
        graph.node.append(onnx.helper.make_node("Slice", ["whole", "zero", "two"], ["y"]))

    damage_the_rewrite(monkeypatch, drop_all_but_two_samples)
    model = saved(layer_norm(batch="n"), tmp_path)
    shapes = {"min_shapes": "x:1x12x3x5", "opt_shapes": "x:2x12x3x5"}
    assert "at opt shapes, min shapes" in trt_fuse.check(model, **shapes).checks[0].detail
    with pytest.raises(CheckError, match=r"'y' at max shapes has shape \[2,3,5,12\], not \[3,"):
        trt_fuse.check(model, **shapes, max_shapes="x:3x12x3x5")


def test_the_users_inputs_and_tolerances_decide(tmp_path, monkeypatch):
    damage_the_rewrite(monkeypatch, with_attribute("epsilon", 1e-6))
    model, faint = saved(layer_norm(batch="n"), tmp_path), tmp_path / "faint.npz"
    np.savez(faint, x=np.random.default_rng(0).normal(0, 1e-3, (4, 12, 3, 5)))
    assert trt_fuse.check(model, opt_shapes="x:4x12x3x5").checks[0].status == "passed"
    with pytest.raises(CheckError, match="at the given inputs is off by"):
        trt_fuse.check(model, inputs=faint)
    assert trt_fuse.check(model, inputs=faint, atol=10).checks[0].status == "passed"


def test_a_fused_model_can_be_checked_again(tmp_path):
    trt_fuse.fuse(saved(loss(), tmp_path), tmp_path / "fused.onnx")
    again = trt_fuse.check(tmp_path / "fused.onnx")
    assert (len(again.report.fused), again.checks[0].status) == (1, "passed")
    assert not trt_fuse.check(tmp_path / "fused.onnx", fusions="none").report.fused


def test_inputs_that_the_original_refuses_are_bad_input(tmp_path):
    model = parse("(int64[1] i) => (float[1] y) { y = Gather(table, i) }", table=np.float32([1]))
    np.savez(tmp_path / "inputs.npz", i=[5])
    with pytest.raises(InputError, match="The original model fails on the given inputs"):
        trt_fuse.check(saved(model, tmp_path), inputs=tmp_path / "inputs.npz")


def test_shapes_that_the_original_refuses_are_bad_input(tmp_path):
    model = saved(parse("(float[n] x) => (float[3] y) { y = Reshape(x, s) }", s=[3]), tmp_path)
    with pytest.raises(InputError, match=r"can't run at the max shapes x:4: .*Pass --max-shapes"):
        trt_fuse.check(model, opt_shapes="x:3", max_shapes="x:4")


def test_with_no_reference_nothing_passes(tmp_path):
    model = saved(parse("(float[1] x) => (float[1] y) { y = custom.Mystery(x) }"), tmp_path)
    with pytest.raises(InputError, match=r"Nothing can be checked: ONNX Runtime .*Mystery"):
        trt_fuse.check(model)


def test_a_model_whose_nodes_share_a_name_is_checked(tmp_path):
    model = layer_norm()
    for node in model.graph.node:
        node.name = "same"
    graph = trt_fuse.check(saved(model, tmp_path)).checks[0]
    assert (graph.status, graph.detail[:19]) == ("passed", "1 output and 1 site")
