"""Standard operators that are replaced by ONNX's function bodies."""

import functools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from support.graphs import feed_for, model_of, ops_of, vector
from support.parser_job import parsed
from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt

CASES = {
    "AffineGrid": (20, "(float[2,3,4] x) => (float[2,2,3,4,3] y) { y = AffineGrid(x, size) }"),
    "CenterCropPad": (
        18,
        "(float[5,2] x) => (float[3,4] y) { y = CenterCropPad<axes = [0,1]>(x, window) }",
    ),
    "LayerNormalization": (
        17,
        """(float[2,4] x) => (float[2,4] y, float[2,1] r) {
            y, mean, r = LayerNormalization(x, weight) }""",
    ),
    "SwiGLU": (28, "(float[n,4] x, float[n,4] u) => (float[n,4] y) { y = SwiGLU(x, u) }"),
    "Celu": (28, "(float16[n,4] x) => (float16[n,4] y) { y = Celu<alpha = 2.0>(x) }"),
    "SpaceToDepth": (
        28,
        """(float[1,2,4,4] x) => (float[1,8,2,2] y) {
            y = SpaceToDepth<blocksize = 2, mode = "CRD">(x) }""",
    ),
}
AVAILABLE = [op for op, (opset, _) in CASES.items() if opset <= onnx.defs.onnx_opset_version()]


def model_for(op):
    opset, text = CASES[op]
    return model_of(text, opset, size=[2, 1, 2, 3, 4], window=[3, 4], weight=vector(4))


def assert_same_values(original, rewritten):
    onnx.checker.check_model(rewritten.proto, full_check=True)
    feed = feed_for(original)
    results = (ReferenceEvaluator(m.proto).run(None, feed) for m in (rewritten, original))
    for got, wanted in zip(*results, strict=True):
        tolerance = 4e-3 if wanted.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("op", AVAILABLE)
def test_the_body_gives_the_operators_values(op):
    model = model_for(op)
    repaired = repair_for_tensorrt(model)
    assert repaired.repairs[0].kind == "function_body"
    assert {op, "If"}.isdisjoint(ops_of(repaired.model))
    assert_same_values(model, repaired.model)


@pytest.mark.rtx
def test_the_parser_imports_each_body():
    models = [repair_for_tensorrt(model_for(op)).model.proto for op in AVAILABLE]
    job = functools.partial(parsed, RTX, [model.SerializeToString() for model in models])
    assert dict(zip(AVAILABLE, run_in_child(job), strict=True)) == dict.fromkeys(AVAILABLE, True)


def test_statistics_that_nothing_reads_are_dropped_and_the_norm_stays():
    model = model_of(
        "(float[2,4] x) => (float[2,4] y) { y, mean = LayerNormalization<epsilon = 0.1>(x, w) }",
        w=vector(4),
    )
    repaired = repair_for_tensorrt(model).model
    assert [(n.op_type, n.output) for n in repaired.proto.graph.node] == [
        ("LayerNormalization", ["y"])
    ]
    assert_same_values(model, repaired)


def test_an_operator_that_the_parser_has_keeps_its_node():
    model = model_of("(float[2,4] x) => (float[2,4] y) { c = Celu(x) y = Gelu(c) }", 20)
    assert repair_for_tensorrt(model).model is model
