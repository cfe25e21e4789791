"""What isn't rewritten survives whole (NVIDIA/TensorRT#4091, onnx/onnx#7596)."""

import ml_dtypes
import onnx
import pytest

from support.graphs import fuse_checked, model_of, ops_of, vector
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import DOMAIN, expand, fuse, repair
from trt_fuse.graph_passes.io.model_io import Model

HEADER = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
FUNCTIONS = f"""
    {HEADER} Twice (a) => (b) {{ b = Add(a, a) }}
    {HEADER} Norm <e> (a, g, shift) => (b) {{
        b = LayerNormalization<epsilon: float = @e>(a, g, shift)
    }}
    {HEADER} Block (a, g) => (b) {{
        t = Transpose<perm=[0,2,1]>(a) n = local.Norm<e=0.5>(t, g) b = local.Twice(n)
    }}
"""
LOSS = f"""{HEADER} Loss <how> (a, k) => (b) {{
    b = SoftmaxCrossEntropyLoss<reduction: string = @how>(a, k)
}}"""
SITE = "t = Transpose<perm=[0,2,1]>(x) y = LayerNormalization(t, g)"


def annotated(body):
    text = f"""(float[2,4,4] x) => (float[4] z, float[2,4,4] y) {{
        wide = Cast<to=1>(narrow) z = local.Twice(wide) spare = Neg(x) {body}
    }}"""
    model = model_of(
        text, functions=FUNCTIONS, g=vector(4), narrow=vector(4, dtype=ml_dtypes.bfloat16)
    )
    proto = model.proto
    proto.doc_string, proto.producer_name, proto.model_version = "about", "exporter", 7
    for owner in (proto, proto.graph, proto.graph.node[0]):
        owner.metadata_props.add(key="licence", value="ours")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(vector(2), "never_read"))
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("wide", 1, [4], "noted"))
    return model


def test_a_model_with_no_match_is_unchanged_to_the_byte():
    model = annotated("y = LayerNormalization(x, g)")
    content = model.proto.SerializeToString()
    assert expand(fuse(repair(model)[0])[0]).proto.SerializeToString() == content


def test_only_the_site_changes():
    model = annotated(SITE)
    fused = fuse_checked(model).fused.proto
    assert fused.opset_import.pop() == onnx.helper.make_opsetid(DOMAIN, 1)
    for proto in (model.proto, fused):
        del proto.graph.node[3:]
        del proto.graph.value_info[1:]
    assert fused == model.proto


def test_plugin_tensors_are_declared():
    text = f"(float[N,4,3] u) => (float[N,3,4] z) {{ x = Neg(u) {SITE} z = Add(y, t) }}"
    outcome = fuse_checked(model_of(text, g=vector(4)))
    declared = {value.name: value for value in outcome.fused.proto.graph.value_info}
    assert set(declared) == {*outcome.plugin.input, *outcome.plugin.output}
    assert declared["t"] == onnx.helper.make_tensor_value_info("t", 1, ["N", 3, 4])


def test_the_report_names_the_plugin_and_what_it_replaces():
    _, report = fuse(annotated(SITE))
    site = {"fusion": "transpose_layernorm", "node": "y/TransposeLayerNorm", "replaces": ["t", "y"]}
    assert report.to_dict() == {"format_version": 1, "fused": [site], "skipped": []}


def test_only_the_chosen_fusions_run():
    model = annotated(SITE)
    assert fuse(model, ["softmax_cross_entropy"])[0] == model
    with pytest.raises(InputError, match=r"'layernorm'.*transpose_layernorm"):
        fuse(model, ["layernorm"])


def test_an_input_with_a_default_is_not_a_constant():
    text = """(float[2,4,3] x, float two) => (float[2,3,4] y) {
        t = Transpose<perm=[0,2,1]>(x) m = ReduceMean<axes=[2]>(t) d = Sub(t, m) q = Pow(d, two)
        v = ReduceMean<axes=[2]>(q) p = Add(v, eps) s = Sqrt(p) y = Div(d, s)
    }"""
    assert not fuse_checked(model_of(text), two=4).plugins


def test_external_weights_are_never_opened(tmp_path):
    model = model_of(f"(float[2,300,3] x) => (float[2,3,300] y) {{ {SITE} }}", g=vector(300))
    (gamma,) = model.proto.graph.initializer
    onnx.external_data_helper.set_external_data(gamma, "absent.data")
    gamma.ClearField("raw_data")
    fused, report = fuse(repair(Model(model.proto, tmp_path))[0])
    assert len(report.fused) == 1
    assert (expand(fused).proto.graph.initializer[0], fused.folder) == (gamma, tmp_path)


@pytest.mark.slow
def test_weights_over_2_gb_in_memory_are_never_serialised():
    model = model_of(f"(float[2,4,3] x) => (float[2,3,4] y) {{ {SITE} }}", g=vector(4))
    for index in range(3):
        table = model.proto.graph.initializer.add(name=f"table{index}", dims=[720 << 20])
        table.data_type, table.raw_data = onnx.TensorProto.UINT8, bytes(720 << 20)
    fused, report = fuse(repair(model)[0])
    assert len(report.fused) == 1
    assert [len(t.raw_data) for t in fused.proto.graph.initializer[1:]] == [720 << 20] * 3


def calling(body, functions=FUNCTIONS, outputs="float[2,4,4] y"):
    text = f"(float[2,4,4] x, int64[2,4] k) => ({outputs}) {{ {body} }}"
    return model_of(text, functions=functions, g=vector(4))


def test_only_the_calls_that_hold_a_site_are_inlined():
    model = calling("a = local.Block(x, g) y = local.Norm<e=0.25>(a, g, g)")
    outcome = fuse_checked(model, fusions=["transpose_layernorm"])
    proto = outcome.fused.proto
    assert [node.op_type for node in proto.graph.node][-3:] == [
        "TransposeLayerNorm",
        "Twice",
        "Norm",
    ]
    assert [function.name for function in proto.functions] == ["Twice", "Norm"]
    assert outcome.attributes["epsilon"] == 0.5


def test_a_site_that_crosses_into_a_function():
    model = calling("t = Transpose<perm=[0,2,1]>(x) y = local.Norm<e=0.25>(t, g, g)")
    assert fuse_checked(model).plugin.input == ["x", "g", "g"]


def test_a_near_miss_in_a_function_is_reported_and_not_inlined():
    model = calling("y = local.Block(x, g)", FUNCTIONS.replace("[0,2,1]", "[0,1,2]"))
    outcome = fuse_checked(model)
    assert (outcome.fused, outcome.codes) == (model, ["permutation"])


@pytest.mark.parametrize("fusions", [["softmax_cross_entropy"], []])
def test_losses_leave_functions(fusions):
    outer = f"""{HEADER} Outer (a, k) => (b) {{
        yes = Constant<value = bool {{1}}>()
        b = If(yes) <
            then_branch = one () => (float r) {{ r = local.Loss<how="sum">(a, k) }},
            else_branch = two () => (float r) {{ r = ReduceMax<keepdims=0>(a) }}>
    }}"""
    body = 'a = local.Outer(x, k) b = local.Outer(x, k) c = local.Loss<how="mean">(x, k)'
    model = calling(body, LOSS + outer, "float a, float b, float c")
    outcome = fuse_checked(model, fusions=fusions)
    assert (len(outcome.plugins), outcome.fused.proto.functions) == (3 * len(fusions), [])


def test_a_loss_in_a_function_that_nothing_calls():
    fused, _ = fuse(calling("y = local.Twice(x)", FUNCTIONS + LOSS), [])
    assert [function.name for function in fused.proto.functions] == ["Twice", "Norm", "Block"]


def test_float_labels_given_to_a_function_are_repaired():
    mended, warnings = repair(calling('y = local.Loss<how="sum">(x, x)', LOSS, "float y"))
    assert len(warnings) == 1
    assert "LogSoftmax" in ops_of(mended)


def test_a_loss_in_a_function_of_an_incompatible_opset_is_refused():
    model = calling('y = local.Loss<how="sum">(x, k)', LOSS.replace("17", "12"), "float y")
    with pytest.raises(InputError, match=r"'y' calls Loss.*opset 12"):
        fuse(model)
