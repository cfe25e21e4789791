"""What a user is told about a model that TensorRT can't build, and about one that it warns of."""

import logging
import re

import numpy as np
import onnx
import pytest

import trt_fuse
from support.builder_models import parse, saved
from trt_fuse import InputError, TrtFuseError
from trt_fuse.builder.checks import checker
from trt_fuse.builder.common.backends import RTX, TENSORRT
from trt_fuse.builder.obstacles import remedies
from trt_fuse.builder.obstacles.survey import Survey
from trt_fuse.graph_passes.io.model_io import Model

RAW = re.compile(r"Assertion|Exception|Error\b|DLA|\.cpp|cudaError|cancel")


def failure(proto, folder, kind=TrtFuseError, **options):
    with pytest.raises(kind) as error:
        trt_fuse.build(saved(proto, folder), backend="rtx", **options)
    assert not RAW.search(str(error.value))
    assert not (folder / "model.engine").exists()
    return str(error.value)


def line_with(text, message):
    (line,) = (line for line in message.splitlines() if text in line)
    return line


def survey_of(graph, folder, **weights):
    return Survey(Model(parse(graph, 18, **weights), folder))


@pytest.mark.rtx
def test_one_message_lists_every_obstacle_before_the_model_is_run(tmp_path, monkeypatch):
    monkeypatch.setattr(checker, "run_baseline", lambda *_, **__: pytest.fail("the model ran"))
    proto = parse(
        """(float[4,4] x, bool c, int64[2,1] rows, float[2,4] new, float[2] size, int64[1] end,
            float[5000] scores)
        => (float a, float b, int64[2,?] found, float[4,4] added, float[?,?] shaped,
            float[?,4] head, float[4000] top, int64[4000] order) {
            a = Det(x)
            b = If(c) <then_branch = yes () => (float inner) { inner = Det(x) },
                       else_branch = no () => (float other) { other = custom.Det2(x) }>
            found = NonZero(x)
            added = ScatterND<reduction="add">(x, rows, new)
            sizes = Cast<to=7>(size)
            shaped = Reshape(x, sizes)
            head = Slice(x, zero, end, zero)
            top, order = TopK(scores, k)
        }""",
        18,
        zero=[0],
        k=[4000],
    )
    header = '<domain: "custom", opset_import: ["" : 18]>'
    proto.functions.append(onnx.parser.parse_function(f"{header} Det2 (m) => (d) {{ d = Det(m) }}"))
    message = failure(proto, tmp_path, InputError)
    assert "for 6 reasons" in message
    assert "Det (3 nodes, the first 'a_node')" in message
    assert "--backend tensorrt" in line_with("NonZero (node 'found_node')", message)
    assert "--backend" not in line_with("Det (", message)
    assert "reduction=add" in line_with("ScatterND (node 'added_node')", message)
    assert "INT64" in line_with("input 'size'", message)
    assert "Pass --inputs" in line_with("input 'end'", message)
    assert "3840: 4000" in line_with("TopK (node 'top_node')", message)


@pytest.mark.rtx
def test_a_dynamically_quantized_model_is_sent_to_its_float_file(tmp_path):
    graph = """(float[2,4] x) => (int32[2,4] y, int32[2,4] z, float[4,4] table) {
        table = DequantizeLinear(w, step, middle)
        q, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, w, zero)
        z = MatMulInteger(q, w, zero)
    }"""
    weights = {"w": np.eye(4, dtype=np.uint8), "step": np.float32(0.1), "middle": np.uint8(128)}
    message = failure(parse(graph, **weights), tmp_path, InputError)
    line = line_with("MatMulInteger (2 nodes, the first 'y_node')", message)
    assert "DynamicQuantizeLinear (node 'q_node')" in line
    assert "float file" in line


@pytest.mark.rtx
def test_a_node_that_the_parser_takes_is_not_listed(tmp_path):
    graph = """(float[1,9] x, float[3,3] m) => (int64[?] y, float d) {
        d = Det(m)
        shares = Softmax(x)
        most = ReduceMax<keepdims=0>(shares)
        count = Cast<to=7>(most)
        y = Range(zero, count, one)
    }"""
    message = failure(parse(graph, zero=0, one=1), tmp_path, InputError)
    assert message.startswith("TensorRT-RTX has no operator Det (node 'd_node').")
    assert "\n" not in message


@pytest.mark.rtx
def test_an_operator_that_parses_and_has_no_kernel_is_named(tmp_path):
    graph = "(float[1,4,4] b, float[1,1,4] s) => (int64[?,3] y) { y = NonMaxSuppression(b, s) }"
    line = line_with("NonMaxSuppression (node 'y_node')", failure(parse(graph), tmp_path))
    assert "--backend tensorrt" in line


SORT = "(float[n] x) => (float[?] y) { k = Shape(x)  y, order = TopK(x, k) }"
OUTER = "(float[n,1] x) => (float[?,?] y) { t = Transpose(x)  m = MatMul(x, t)  y = Softmax(m) }"
FOLD = "(float[n] x) => (float[?,4] y) { s = Constant<value_ints=[-1,4]>()  y = Reshape(x, s) }"
ENDS = {
    "sort": (SORT, "x:9", {"max_shapes": "x:5000"}, r"TopK \(node 'y_node'\).*3840: 5000.*max"),
    "volume": (OUTER, "x:9x1", {"max_shapes": "x:2000000x1"}, r"max shapes.*volume exceeds"),
    "reshape": (FOLD, "x:8", {"min_shapes": "x:3"}, r"min shapes.*y_node"),
}


@pytest.mark.rtx
@pytest.mark.parametrize(("graph", "opt", "end", "told"), ENDS.values(), ids=ENDS)
def test_an_end_of_the_profile_that_cannot_run_fails_the_build(
    tmp_path, monkeypatch, graph, opt, end, told
):
    monkeypatch.setattr(checker, "run_baseline", lambda *_, **__: pytest.fail("the model ran"))
    message = failure(parse(graph), tmp_path, opt_shapes=opt, **end)
    assert re.search(told, message, re.DOTALL)


@pytest.mark.rtx
def test_a_failed_rehearsal_alone_refuses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("trt_fuse.builder.steps.is_likely_to_fail", lambda *_: True)
    model = saved(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path)
    built = trt_fuse.build(model, backend="rtx")
    assert built.engine.read_bytes().startswith(RTX.plan_magic)
    assert built.checks[0].status == "passed"


@pytest.mark.rtx
def test_warnings_and_changed_types_reach_the_result_and_the_log_its_logger(tmp_path, caplog):
    graph = """(double[2] t, int64[2] ids, float[2] spare) => (double[2] y, int64[2] z) {
        y = Neg(t)
        z = Neg(ids)
    }"""
    with caplog.at_level(logging.DEBUG, "trt_fuse.tensorrt"):
        built = trt_fuse.build(saved(parse(graph), tmp_path), backend="rtx", check=False)
    assert built.warnings == (
        "Input 't' is float64 in the model and float32 in the engine. Pass it as float32.",
        "Output 'y' is float64 in the model and float32 in the engine. Read it as float32.",
        "TensorRT-RTX warns: Unused Input: spare.",
    )
    assert any(line.startswith("[V] ") and "y_node" in line for line in caplog.messages)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Cast<to=7>(v)  y = Reshape(x, s)", ["v"]),
        ("w = Floor(v)  y = Resize(x, , w)", ["v"]),
        ("s = Shape(v)  y = Reshape(x, s)", []),
        ("w = Softmax(v)  s = Cast<to=7>(w)  y = Reshape(x, s)", []),
        (
            """s = Cast<to=7>(v)
            y = If(c) <then_branch = a () => (float[?,?] p) { p = Expand(x, s) },
                       else_branch = b () => (float[?,?] q) { q = Neg(x) }>""",
            ["v"],
        ),
    ],
)
def test_inputs_whose_values_are_a_shape_are_found(tmp_path, body, expected):
    graph = f"(float[2,3] x, float[2] v, bool c) => (float[?,?] y) {{ {body} }}"
    assert list(survey_of(graph, tmp_path).shape_tensor_inputs) == expected


@pytest.mark.parametrize(("length", "expected"), [(3840, {}), (3841, {"y_node": 3841})])
def test_a_sort_is_long_only_over_the_limit(tmp_path, length, expected):
    assert survey_of(SORT, tmp_path).long_sorts({"x": (length,)}) == expected


@pytest.mark.parametrize(("other", "count"), [("ReduceSum<keepdims=0>", 1), ("Neg", 0)])
def test_branches_of_different_ranks_are_found(tmp_path, other, count):
    graph = f"""(float[2,3] x, bool c) => (float[] y) {{
        y = If(c) <then_branch = a () => (float[] p) {{ p = Abs(x) }},
                   else_branch = b () => (float[] q) {{ q = {other}(x) }}>
    }}"""
    assert len(list(survey_of(graph, tmp_path).uneven_branches())) == count


def test_the_other_backend_is_offered_only_on_tensorrt_rtx(tmp_path):
    (node,) = survey_of("(float[4] x) => (int64[1,?] y) { y = NonZero(x) }", tmp_path).nodes
    assert "--backend tensorrt" in remedies.for_missing_op(node, RTX)
    assert "--backend" not in remedies.for_missing_op(node, TENSORRT)
