"""`--outputs` cuts the model down before anything else looks at it."""

import json
from pathlib import Path

import onnx
import pytest

import trt_fuse
from support.builder_models import saved
from support.graphs import model_of, ops_of, vector
from support.heads import LOSS, head, loss_and_logits
from support.timed_builds import inject_latencies
from trt_fuse.graph_passes.ir.pruning import keep_outputs

SHAPES = "--opt-shapes=x:2x4x8"
LINEAR, PLAIN = "linear_cross_entropy", "softmax_cross_entropy"


@pytest.fixture
def model(tmp_path):
    return saved(loss_and_logits().proto, tmp_path)


def names(values):
    return [value.name for value in values]


def test_a_dropped_output_that_is_still_computed_keeps_its_declaration(tmp_path):
    model = model_of(
        """(float[b,5] x, int64[b] labels) => (float loss, float[b,5] logits) {
            logits = local.Unknown(x)
            loss = SoftmaxCrossEntropyLoss(logits, labels)
        }"""
    )
    result = trt_fuse.fuse(saved(model.proto, tmp_path), tmp_path / "fused.onnx", outputs="loss")
    assert [site.fusion for site in result.report.fused] == [PLAIN]


def test_a_tensor_with_two_writers_is_still_refused(tmp_path):
    body = "a = Relu(x) a = Neg(x) y = Abs(a) z = Exp(x)"
    model = model_of(f"(float[2] x) => (float[2] y, float[2] z) {{ {body} }}")
    with pytest.raises(trt_fuse.InputError, match="'a'"):
        trt_fuse.fuse(saved(model.proto, tmp_path), tmp_path / "fused.onnx", outputs="y")


def test_what_only_the_dropped_outputs_need_goes_and_the_rest_keeps_its_order():
    model = model_of(
        """(float[3] x, float[3] extra, float[3] spare, float[3] seen, bool flag)
            => (float[3] c, float[3] b, float[3] a) {
            a = Add(x, shared)
            scaled = Mul(extra, own)
            b = local.Sum(scaled, shared)
            inner = Relu(seen)
            c = If(flag) <then_branch = t () => (float[3] u) { u = Neg(inner) },
                          else_branch = e () => (float[3] v) { v = Neg(a) }>
        }""",
        functions='<domain: "local", opset_import: ["" : 17]> Sum (p, q) => (r) { r = Add(p, q) }',
        shared=vector(3),
        own=vector(3),
    )
    keep_outputs(model.proto, ["a", "c"])
    graph = model.proto.graph
    onnx.checker.check_model(model.proto, full_check=True)
    assert (names(graph.output), names(graph.initializer)) == (["c", "a"], ["shared"])
    assert names(graph.input) == ["x", "spare", "seen", "flag"]
    assert ops_of(model) == ["Add", "Relu", "If", "Neg", "Neg"]


def test_fuse_names_the_remedy_and_the_remedy_works(cli, model):
    done = cli("fuse", model, "-o", "fused.onnx")
    assert done.out.startswith(f"Fused: 1 {PLAIN}\nNot fused: {LINEAR}")
    assert "--outputs loss " in done.out
    done = cli("fuse", model, "-o", "fused.onnx", "--outputs", "loss")
    assert done.out == f"Fused: 1 {LINEAR}\nWrote fused.onnx\n"
    assert names(onnx.load("fused.onnx").graph.output) == ["loss"]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_plugin_gets_converted_operands(model, tmp_path, precision):
    options = {"outputs": ["loss"], "precision": precision, "opt_shapes": "x:2x4x8"}
    trt_fuse.fuse(model, tmp_path / "fused.onnx", **options)
    graph = onnx.load(tmp_path / "fused.onnx").graph
    (plugin,) = (node for node in graph.node if node.domain)
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    narrow = onnx.TensorProto.FLOAT16 if precision == "fp16" else onnx.TensorProto.BFLOAT16
    assert (plugin.op_type, [types[name] for name in plugin.input[:2]]) == (
        "LinearCrossEntropy",
        [narrow, narrow],
    )
    assert trt_fuse.check(model, **options).checks[0].status == "passed"


@pytest.mark.parametrize("command", [("fuse", "-o", "f.onnx"), ("build",), ("check",)])
@pytest.mark.parametrize(
    ("given", "words"),
    [("loss,lgits", "'lgits'. Pass --outputs some of: loss,logits."), (" ,", "names no output")],
)
def test_a_wrong_name_gets_the_right_ones(cli, model, tmp_path, command, given, words):
    done = cli(command[0], model, *command[1:], "--outputs", given)
    assert (done.status, list(tmp_path.iterdir())) == (2, [model])
    assert words in done.err


@pytest.mark.rtx
def test_an_engine_remembers_its_outputs_and_the_cache_tells_them_apart(cli, model):
    def build(outputs):
        assert cli("build", model, "--backend=rtx", SHAPES, "--outputs", outputs).status == 0
        record = json.loads(Path("model.engine.json").read_text())
        return record["outputs"], [b["name"] for b in record["bindings"]], record["cache"]

    assert build("logits") == (["logits"], ["x", "logits"], "miss")
    assert build("loss") == (["loss"], ["x", "labels", "loss"], "miss")
    assert build("loss, loss")[2] == "hit"
    done = cli("check", model, "model.engine")
    assert (done.status, done.out.splitlines()[0]) == (0, f"Fused: 1 {LINEAR}")
    done = cli("check", model, "model.engine", "--outputs=logits")
    assert (done.status, "built with the outputs loss" in done.err) == (2, True)


@pytest.mark.rtx
def test_each_of_several_builds_gets_the_outputs_or_is_refused(model, tmp_path):
    other = saved(
        model_of("(float[3] x) => (float[3] y) { y = Relu(x) }").proto, tmp_path, "b.onnx"
    )
    built, refused = trt_fuse.build_all(
        [model, other], outputs=iter(["loss"]), opt_shapes="x:2x4x8", backend="rtx", jobs=1
    )
    assert [site.fusion for site in built.report.fused] == [LINEAR]
    assert "some of: y." in str(refused)


@pytest.mark.rtx
@pytest.mark.slow
def test_selection_tries_the_lesser_loss_plugin_and_the_opt_in_fusions(cli, tmp_path, monkeypatch):
    layers = head(f"h = MatMul(x, square) logits = MatMul(h, w) {LOSS}", square=vector(8, 8) - 1)
    model = saved(layers.proto, tmp_path)
    latencies = {(): 10, (LINEAR,): 12, (PLAIN,): 9, (PLAIN, "matmul"): 8}
    inject_latencies(monkeypatch, latencies | {(LINEAR, "matmul"): 12, ("matmul",): 9.5})
    assert cli("build", model, "--backend=rtx", SHAPES).status == 0
    candidates = json.loads(Path("model.engine.json").read_text())["candidates"]
    assert [c["fusions"] for c in candidates if c["chosen"]] == [[PLAIN, "matmul"]]
