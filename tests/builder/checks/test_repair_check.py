"""The graph check compares each repair with the model as the user gave it."""

import numpy as np
import onnx
import pytest

import trt_fuse
from support.builder_models import parse, saved
from trt_fuse import CheckError
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs import driver
from trt_fuse.graph_passes.repairs.rule import Fix, rule

W = np.random.default_rng(0).standard_normal((8, 8), np.float32) / 3
each_precision = pytest.mark.parametrize("precision", [None, "fp16"])


def replacing(op, rewrite):
    @rule("test", [op])
    def check(graph, node, profile):
        def apply():
            writer = Writer(graph, node)
            writer.replace(node.output, rewrite(writer, node.inputs[0]))

        return Fix("Rewrote it.", apply)

    return check


RIGHT = replacing("Abs", lambda writer, x: writer.op("Max", x, writer.op("Neg", x)))
WRONG = replacing("Abs", lambda writer, x: writer.op("Relu", x))
BROKEN = replacing("Abs", lambda writer, x: writer.op("Gather", x, writer.op("Size", x)))
MYSTERY = replacing("custom.Mystery", lambda writer, x: writer.op("Tanh", x))


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(body, rules, **options):
        monkeypatch.setattr(driver, "all_rules", lambda: rules)
        graph = f"(float[8,8] x) => (float[8,8] y) {{ a = MatMul(x, w) {body} }}"
        model = parse(graph, w=W, faint=np.float32(1e-6), gamma=np.ones(8, np.float32))
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        return trt_fuse.check(saved(model, tmp_path), **options)

    return check


@each_precision
def test_a_right_repair_passes_and_a_wrong_one_fails(check, precision):
    body = "b = Abs(a) y = MatMul(b, w)"
    graph = check(body, [RIGHT], precision=precision).checks[0]
    assert graph.status == "passed"
    assert graph.detail.count("The repairs agree with the original") == 1
    with pytest.raises(CheckError, match=r"after the repairs, the result of 'b_node'.* is off by"):
        check(body, [WRONG], precision=precision)


def test_a_wrong_repair_that_the_outputs_hide_fails(check):
    with pytest.raises(CheckError, match="the result of 'b_node'"):
        check("b = Abs(a) c = Mul(b, faint) y = Add(c, x)", [WRONG])


def test_a_repair_that_does_not_run_fails(check):
    with pytest.raises(CheckError, match="the original model runs, but the repaired one doesn't"):
        check("b = Abs(a) y = Add(b, x)", [BROKEN])


GPU_ONLY = "com.microsoft.BiasAdd"
UNRUNNABLE = {
    "Mystery": ("m = custom.Mystery(a)", MYSTERY),
    "BiasAdd": (
        f"m = {GPU_ONLY}(a, gamma, a)",
        replacing(GPU_ONLY, lambda writer, x: writer.op("Add", x, x)),
    ),
    "MultiHeadAttention": (
        "m = com.microsoft.MultiHeadAttention<num_heads=2>(a, a, a)",
        replacing("com.microsoft.MultiHeadAttention", lambda writer, x: writer.op("Tanh", x)),
    ),
}


@each_precision
@pytest.mark.parametrize("op", UNRUNNABLE)
def test_only_the_nodes_that_cannot_run_go_uncompared(check, op, precision):
    node, repair = UNRUNNABLE[op]
    body = f"{node} b = Abs(m) y = MatMul(b, w)"
    result = check(body, [repair, RIGHT], precision=precision)
    said = f"The repairs of {op} were not compared (1 in all, from 'm_node' on)"
    assert result.checks[0].status == "passed"
    assert said in result.checks[0].detail
    assert any(said in warning for warning in result.warnings)
    with pytest.raises(CheckError, match="the result of 'b_node'"):
        check(body, [repair, WRONG], precision=precision)


def test_a_node_that_cannot_run_takes_along_the_readers_that_were_repaired_with_it(tmp_path):
    model = parse(
        """(uint8[2,4] x) => (uint8[4,2] y) {
            s = SplitToSequence<keepdims=0>(x)
            y = ConcatFromSequence<axis=1, new_axis=1>(s)
        }"""
    )
    graph = trt_fuse.check(saved(model, tmp_path)).checks[0]
    assert "The repairs of SplitToSequence were not compared (2 in all" in graph.detail
