"""Which nodes make a group, and why others don't."""

import numpy as np
import onnx
import pytest

from support.graphs import Outcome, assert_same_results, feed_for, model_of, ops_of
from trt_fuse.builder.checks.sites import plugin_attributes
from trt_fuse.graph_passes import FUSIONS, expand, fuse
from trt_fuse.graph_passes.pointwise.grouping import MAX_INPUTS, MAX_NODES, MAX_OUTPUTS
from trt_fuse.graph_passes.pointwise.programs import structure_of
from trt_fuse.graph_passes.view import open_view
from trt_fuse.plugins.jit import program

NAMED = (*FUSIONS, "pointwise")
X, Y = "float[N,4] x", "float[N,4] y"


def grouped(text, fusions=NAMED, sizes=None, **constants):
    model = model_of(text, 18, **constants)
    outcome = Outcome(*fuse(model, fusions))
    onnx.checker.check_model(outcome.fused.proto, full_check=True)
    assert_same_results(model, expand(outcome.fused), feed_for(model, sizes))
    return outcome


def members(outcome):
    return sorted(" ".join(sorted(site.replaces)) for site in outcome.report.fused)


def structure(body, signature=f"({X}, float[N,4] z) => ({Y})", **constants):
    fused, _ = fuse(model_of(f"{signature} {{ {body} }}", 18, **constants), ["pointwise"])
    return structure_of(open_view(fused).nodes[-1])


def test_the_limits_are_the_plugins():
    assert (MAX_INPUTS, MAX_OUTPUTS) == (
        program.MAX_POINTWISE_INPUTS,
        program.MAX_POINTWISE_OUTPUTS,
    )


def test_a_chain_becomes_one_node_without_its_scalars():
    outcome = grouped(
        f"""({X}, float[4] b) => ({Y}) {{
            a = Add(x, b) s = Sigmoid(a) m = Mul(a, s) y = Mul(m, two) }}"""
    )
    assert (outcome.ops, sorted(outcome.plugin.input)) == (["CompiledKernel"], ["b", "x"])
    assert not outcome.fused.proto.graph.initializer
    assert (outcome.report.fused[0].fusion, plugin_attributes(outcome.plugin)) == ("pointwise", {})


def test_a_scalar_that_adds_axes_stays_an_input():
    text = "(float[4] x) => (float[1,1,4] y) { m = Mul(x, c) y = Relu(m) }"
    assert sorted(grouped(text, c=np.float32([[[2]]])).plugin.input) == ["c", "x"]


@pytest.mark.parametrize("body", ["y = Relu(x)", "h = Cast<to=10>(x) y = Cast<to=1>(h)"])
def test_one_op_or_only_casts_are_left_to_tensorrt(body):
    outcome = grouped(f"({X}) => ({Y}) {{ {body} }}")
    assert (outcome.plugins, outcome.codes) == ([], [])


def test_an_intermediate_that_others_read_is_another_output():
    outcome = grouped(f"({X}) => ({Y}, float[N,4] z) {{ a = Exp(x) y = Neg(a) z = Softmax(a) }}")
    assert (sorted(outcome.plugin.output), outcome.ops[1:]) == (["a", "y"], ["Softmax"])


def test_a_path_through_another_op_splits_the_group():
    outcome = grouped(f"({X}) => ({Y}) {{ a = Exp(x) b = Neg(a) s = Softmax(b) y = Add(s, b) }}")
    assert (members(outcome), outcome.codes) == (["a b"], ["cycle"])


def test_two_groups_never_wait_for_each_other():
    outcome = grouped(
        f"""({X}, float[N,4] z) => ({Y}, float[N,4] w) {{
            a = Exp(x) b = Abs(z) s = Softmax(a) t = Softmax(b) y = Add(a, t) w = Add(b, s) }}"""
    )
    assert (len(outcome.plugins), outcome.codes) == (1, ["cycle"] * 2)


def test_a_smaller_tensor_joins_unless_it_must_be_written():
    body = "{ g = Sigmoid(b) m = Mul(x, g) y = Add(m, g) }"
    assert members(grouped(f"({X}, float[4] b) => ({Y}) {body}")) == ["g m y"]
    outcome = grouped(f"({X}, float[4] b) => ({Y}, float[4] g) {body}")
    assert (members(outcome), outcome.codes) == (["m y"], ["shape"])


@pytest.mark.parametrize(("other", "groups"), [("N", ["a b y"]), ("M", ["a b"])])
def test_outputs_share_a_group_only_if_their_dynamic_axes_are_provably_equal(other, groups):
    text = f"""({X}, float[{other},4] z) => (float[N,4] b, float[?,4] y)
        {{ a = Exp(x) b = Neg(a) y = Max(b, z) }}"""
    assert members(grouped(text, sizes={"N": 1, "M": 5})) == groups


def test_groups_keep_within_the_limits():
    inputs = ", ".join(f"float[4] x{i}" for i in range(12))
    sums = " ".join(f"s{i + 1} = Add(s{i}, x{i})" for i in range(1, 12))
    wide = grouped(f"({inputs}) => (float[4] s12) {{ s1 = Relu(x0) {sums} }}")
    assert sorted(len(node.input) for node in wide.plugins) == [5, MAX_INPUTS]

    def chain(count, outputs):
        steps = " ".join(f"x{i + 1} = Tanh(x{i})" for i in range(count))
        listed = ", ".join(f"float[4] x{count - i}" for i in range(outputs))
        return grouped(f"(float[4] x0) => ({listed}) {{ {steps} }}")

    assert (len(chain(5, 5).plugin.output), chain(5, 5).codes) == (MAX_OUTPUTS, ["limit"])
    assert [len(site.replaces) for site in chain(300, 1).report.fused] == [44, MAX_NODES]
    names = ", ".join(f"x{i}" for i in range(12))
    assert grouped(f"({inputs}) => (float[4] y) {{ y = Sum({names}) }}").codes == ["limit"]


def test_a_reader_of_an_intermediates_shape_reads_the_input_instead():
    outcome = grouped(f"({X}) => ({Y}, int64[2] s) {{ a = Exp(x) s = Shape(a) y = Neg(a) }}")
    assert [list(node.input) for node in outcome.fused.proto.graph.node] == [["x"], ["x"]]
    assert list(outcome.plugin.output) == ["y"]


def test_shapes_and_constants_are_left_for_tensorrt_to_fold():
    outcome = grouped(
        f"""({X}, int64[1] n) => (float[?,4] y) {{
            a = Abs(n) b = Add(a, second) s = Slice(x, first, b)
            e = Exp(w) f = Neg(e) m = MatMul(s, f) y = MatMul(m, v) }}""",
        w=np.ones((4, 20), np.float32),
        v=np.ones((20, 4), np.float32),
    )
    assert (outcome.plugins, outcome.codes) == ([], [])


def test_an_unparsable_op_that_decides_a_shape_is_declined():
    text = (
        f"({X}, int64[1] n) => (float[?,4] y) {{ b = BitwiseOr(n, second) y = Slice(x, first, b) }}"
    )
    outcome = grouped(text, FUSIONS)
    assert (outcome.plugins, outcome.codes) == ([], ["shape"])


def test_doubles_are_declined():
    outcome = grouped("(double[4] x) => (double[4] y) { a = Abs(x) y = Neg(a) }")
    assert (outcome.plugins, outcome.codes) == ([], ["dtype"] * 2)


def test_a_mask_lives_inside_a_group():
    body = "m = Less(x, zero) a = Where(m, x, one) r = Exp(a) y = Where(m, r, x)"
    assert grouped(f"({X}) => ({Y}) {{ {body} }}").ops == ["CompiledKernel"]


def test_a_mask_at_the_boundary_leaves_only_its_own_nodes_out():
    body = "n = Not(m) w = Where(n, x, one) a = Exp(w) y = Neg(a)"
    outcome = grouped(f"({X}, bool[4] m) => ({Y}) {{ {body} }}")
    assert (outcome.ops, outcome.codes) == (["Not", "Where", "CompiledKernel"], ["dtype"] * 2)
    assert "'m' is BOOL" in outcome.report.skipped[0].reason


def test_narrow_tensors_are_cast_at_the_boundary_of_a_needed_group():
    text = "(uint8[N] a) => (bool[N] y) { b = BitwiseAnd(a, c) y = Equal(b, c) }"
    outcome = grouped(text, FUSIONS, c=np.uint8(2))
    assert outcome.ops == ["Cast", "CompiledKernel", "Cast"]


@pytest.mark.parametrize("count", [8, 100])
def test_unpacking_bits_leaves_no_type_that_tensorrt_lacks(count):
    """Even where the operands of the shift are smaller than its result, and constant."""
    outcome = grouped(
        f"""(int32[N,1] packed) => (float[N,{count}] y) {{
            u = Cast<to=12>(packed) by = Cast<to=12>(shifts) s = BitShift<direction="RIGHT">(u, by)
            n = BitwiseAnd(s, low) y = Cast<to=1>(n) }}""",
        FUSIONS,
        shifts=np.arange(count, dtype=np.int32) % 32,
        low=np.uint32(15),
    )
    graph = outcome.fused.proto.graph
    assert set(outcome.ops) <= {"Constant", "CompiledKernel"}
    assert onnx.TensorProto.UINT32 not in {tensor.data_type for tensor in graph.initializer}


def test_an_unparsable_op_on_constants_alone_is_fused_too():
    text = "(int32[4] k) => (int32[4] y) { n = BitwiseOr(a, a) y = Add(k, n) }"
    assert grouped(text, FUSIONS, a=np.int32(6)).ops == ["CompiledKernel"]


def test_only_needed_groups_are_fused_unless_pointwise_is_named():
    text = f"""({X}, int32[4] k) => ({Y}, int32[4] z, double[4] d) {{
        a = Exp(x) y = Neg(a) n = BitwiseNot(k) z = Abs(n) c = Cast<to=11>(k) d = Neg(c) }}"""
    assert (members(grouped(text, FUSIONS)), grouped(text, FUSIONS).codes) == (["n z"], [])
    assert members(grouped(text, ["pointwise"])) == ["a y", "n z"]
    assert members(grouped(text, ["geglu"])) == members(grouped(text, [])) == []


def test_other_fusions_take_their_nodes_first():
    text = f"""({X}, float[N,4] z) => ({Y}) {{
        e = Exp(x) a = Neg(e) s = Add(a, z) y = LayerNormalization(s, g) }}"""
    outcome = grouped(text, g=np.ones(4, np.float32))
    assert members(outcome) == ["a e", "s y"]


def test_groups_are_found_in_bodies_and_functions():
    outcome = grouped(
        """(int32[4] k, bool c) => (int32[4] y) {
            n = BitwiseNot(k) a = Abs(n)
            y = If(c) <then_branch = t () => (int32[4] p) { p = local.Low(n) },
                else_branch = e () => (int32[4] q) { q = Neg(a) }> }""",
        FUSIONS,
        functions="""<domain: "local", opset_import: ["" : 18]>
            Low (a) => (b) { b = BitwiseOr(a, a) }""",
    )
    assert [len(node.output) for node in outcome.plugins] == [2, 1]
    assert not any(op.startswith("Bitwise") for op in ops_of(outcome.fused))


def test_fusing_again_changes_nothing():
    once = grouped(f"({X}) => ({Y}) {{ a = Exp(x) y = Neg(a) }}").fused
    assert fuse(once, NAMED)[0].proto == once.proto


@pytest.mark.parametrize(
    "body",
    [
        "q = Abs(x) p = Mul(z, two) y = Sub(p, q)",
        "a = Mul(two, x) b = Abs(z) y = Sub(a, b)",
        "c = Constant<value = float[1] {2}>() a = Mul(x, c) b = Abs(z) y = Sub(a, b)",
    ],
)
def test_other_spellings_share_a_structure(body):
    assert structure(body) == structure("a = Mul(x, two) b = Abs(z) y = Sub(a, b)")


def test_constants_types_attributes_and_wiring_all_count():
    nans = np.array([0x7FC00000, 0x7FC00001], np.uint32).view(np.float32)
    numbers = [*np.float32([0, -0.0, 1, np.nextafter(np.float32(1), np.float32(2))]), *nans]
    found = [structure("a = Add(x, c) y = Elu(a)", c=number) for number in numbers]
    assert found == [structure("a = Add(x, c) y = Elu(a)", c=number) for number in numbers]
    found += [
        structure("a = Add(x, one) y = Elu<alpha=2.0>(a)"),
        structure("a = Add(x, z) y = Elu(a)"),
        structure("a = Add(x, x) y = Elu(a)"),
        structure("a = Add(x, x) y = Elu(a)", "(float16[4] x) => (float16[4] y)"),
        structure("a = Elu(x) y = Sub(a, x)"),
        structure("a = Elu(x) y = Sub(x, a)"),
    ]
    assert len(set(found)) == len(found)
