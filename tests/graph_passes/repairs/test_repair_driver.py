"""The driver, with small rules of this file's own."""

import onnx
import pytest

from support.graphs import assert_same_results, feed_for, model_of, ops_of, vector
from trt_fuse.graph_passes import repair
from trt_fuse.graph_passes.ir.load import standard_opset
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs import driver
from trt_fuse.graph_passes.repairs.driver import all_rules, repair_for_tensorrt
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rule
from trt_fuse.graph_passes.report import Repair, Unrepaired


def replacing(graph, node, write, **options):
    def apply():
        writer = Writer(graph, node)
        writer.replace(node.output, write(writer, *node.inputs))

    return Fix(f"Rewrote {node.label}.", apply, **options)


@rule("sub", ["Sub"])
def sub_as_neg(graph, node, profile):
    if node.output.dtype != onnx.TensorProto.FLOAT:
        return Decline("it is not FP32") if node.output.dtype == onnx.TensorProto.DOUBLE else None
    return replacing(graph, node, lambda w, a, b: w.op("Add", a, w.op("Neg", b)))


@rule("neg", ["Neg"])
def neg_as_mul(graph, node, profile):
    return replacing(graph, node, lambda w, x: w.op("Mul", x, w.constant(-1, x.dtype)))


@rule("size", ["Size"])
def size_as_constant(graph, node, profile):
    size = profile.settled(graph, node.output).scalar
    return (
        Decline("it varies") if size is None else replacing(graph, node, lambda w, _: w.ints(size))
    )


@rule("abs", ["Abs"])
def abs_in_opset_19(graph, node, profile):
    return replacing(graph, node, lambda w, x: w.op("Max", x, w.op("Neg", x)), min_opset=19)


def repaired(model, *rules, shapes=None):
    before = model.proto.SerializeToString()
    result = repair_for_tensorrt(model, shapes, rules)
    assert model.proto.SerializeToString() == before
    onnx.checker.check_model(result.model.proto, full_check=True)
    assert_same_results(model, result.model, feed_for(model))
    return result


def test_the_modules_of_the_package_are_found():
    assert {"declarations", "mixed_concat", "node_order"} < {rule.kind for rule in all_rules()}


def test_a_sound_model_costs_one_view_and_no_copy(monkeypatch):
    views, open_view = [], driver.open_view
    monkeypatch.setattr(driver, "open_view", lambda *args: views.append(args) or open_view(*args))
    model = model_of("(float[N] x) => (float[N] y) { y = Relu(x) }")
    result = repair_for_tensorrt(model, ({"x": [2]}, {"x": [2]}))
    assert result.model is result.reference is model
    assert len(views) == 1


def test_one_repair_leads_to_the_next_and_an_unnamed_node_goes_by_its_output():
    model = model_of("(float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
    result = repaired(model, neg_as_mul, sub_as_neg)
    assert sorted(ops_of(result.model)) == ["Add", "Constant", "Mul"]
    assert result.repairs == (
        Repair("sub", "y", "Rewrote y."),
        Repair("neg", "y/Neg", "Rewrote y/Neg."),
    )
    assert result.reference is model
    assert result.warnings == ()


def test_the_reference_is_only_made_valid():
    model = model_of("(float[2] x) => (float[2] y) { y = Abs(h) h = Neg(x) }")
    result = repair_for_tensorrt(model, rules=[*all_rules(), neg_as_mul])
    assert ops_of(result.reference) == ["Neg", "Abs"]
    assert ops_of(result.model) == ["Constant", "Mul", "Abs"]
    assert [made.kind for made in result.repairs] == ["node_order", "neg"]
    assert (result.reference, list(result.warnings)) == repair(model)


def test_the_bodies_of_control_flow_are_repaired():
    model = model_of("""(float[2] x, bool c) => (float[2] y) {
        y = If(c) <
            then_branch = yes () => (float[2] a) { a = Neg(x) },
            else_branch = no () => (float[2] b) { b = Relu(x) }>
    }""")
    assert "Neg" not in ops_of(repaired(model, neg_as_mul).model)


def test_only_the_calls_that_need_a_repair_are_inlined():
    functions = '<domain: "local", opset_import: ["" : 17]> Minus (a, b) => (c) { c = Sub(a, b) }'
    text = """(float[2] x, int64[2] k, double[2] d) => (float[2] y, int64[2] m, double[2] e) {
        y = local.Minus(x, x) m = local.Minus(k, k) e = local.Minus(d, d)
    }"""
    result = repaired(model_of(text, functions=functions), sub_as_neg)
    assert [n.op_type for n in result.model.proto.graph.node] == ["Neg", "Add", "Minus", "Minus"]
    assert result.unrepaired == (Unrepaired("sub", "e/Sub", "Sub", "it is not FP32"),)


@pytest.mark.parametrize(
    ("declared", "ends", "is_repaired", "needs_profile"),
    [
        ("3", (3, 3), True, False),
        ("N", (3, 3), True, True),
        ("N", (1, 3), False, False),
        ("N", None, False, False),
    ],
)
def test_a_repair_that_uses_the_profile_says_so(declared, ends, is_repaired, needs_profile):
    model = model_of(f"(float[{declared},2] x) => (int64 y) {{ h = Relu(x) y = Size(h) }}")
    result = repaired(model, size_as_constant, shapes=ends and [{"x": [n, 2]} for n in ends])
    assert (bool(result.repairs), bool(result.needs_profile)) == (is_repaired, needs_profile)
    assert bool(result.unrepaired) != is_repaired


@pytest.mark.parametrize(("opset", "ir_version"), [(9, 3), (11, 6), (17, 8)])
def test_raising_the_opset_converts_the_other_nodes(opset, ir_version):
    text = """(float[2,3,100] x) => (float[2,100] y) {
        a = Abs(x) b = Mul(a, w) c = Softmax<axis=1>(b) y = ReduceMax<axes=[1], keepdims=0>(c)
    }"""
    model = model_of(text, opset, ir_version=ir_version, w=vector(100))
    feed = feed_for(model)
    if ir_version < 4:
        model.proto.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [100]))
    result = repair_for_tensorrt(model, rules=[abs_in_opset_19])
    onnx.checker.check_model(result.model.proto, full_check=True)
    assert_same_results(model, result.model, feed)
    assert standard_opset(result.model.proto.opset_import) == 19
    assert [value.name for value in result.model.proto.graph.input] == ["x"]
    assert [made.kind for made in result.repairs] == ["opset", "abs"]


def test_an_opset_out_of_reach_is_a_reason_to_decline():
    text = "(float[2] x) => (float[2] y) { a = Abs(x) y = NoSuchOp(a) }"
    model = model_of(text, 11)
    result = repair_for_tensorrt(model, rules=[abs_in_opset_19])
    assert result.model.proto == model.proto
    assert "needs opset 19" in result.unrepaired[0].reason


def test_domains_that_no_node_uses_are_dropped():
    model = model_of("(float[2] x) => (float[2] y) { y = Neg(x) }")
    model.proto.opset_import.add(domain="com.microsoft", version=1)
    assert [o.domain for o in repaired(model, neg_as_mul).model.proto.opset_import] == [""]
