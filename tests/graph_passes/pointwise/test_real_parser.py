"""What makes a group needed, and what stands around it, by NVIDIA's real ONNX parser."""

import functools

import onnx
import pytest

from support.graphs import model_of
from support.parser_job import parsed
from support.pointwise_cases import CASES, code_of
from trt_fuse.builder.common.backends import RTX, TENSORRT
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.graph_passes import fuse
from trt_fuse.graph_passes.pointwise.ops import OPS, UNPARSABLE

each_backend = pytest.mark.parametrize(
    "backend",
    [pytest.param(b, marks=getattr(pytest.mark, b.name), id=b.name) for b in (RTX, TENSORRT)],
)


def verdicts(backend, protos):
    return run_in_child(functools.partial(parsed, backend, [p.SerializeToString() for p in protos]))


@each_backend
def test_the_parser_rejects_these_ops_in_every_type_and_no_others(backend):
    usual = {"float", "int32", "bool"}
    models = [case.model().proto for case in CASES if usual.issuperset(case.types)]
    taken = {
        model.graph.node[0].op_type
        for model, verdict in zip(models, verdicts(backend, models), strict=True)
        if verdict
    }
    assert OPS.keys() - taken - {"Swish"} == UNPARSABLE  # only newer parsers have Swish


@each_backend
def test_the_parser_takes_the_casts_at_a_groups_boundary(backend):
    models = []
    for name in ("bool", "uint8"):
        text = f"""({name}[4] a) => ({name}[4] y) {{
            w = Cast<to=6>(a) n = BitwiseNot(w) y = Cast<to={code_of(name)}>(n) }}"""
        proto = fuse(model_of(text, 18))[0].proto
        _, plugin, _ = proto.graph.node
        plugin.CopyFrom(onnx.helper.make_node("Abs", plugin.input, plugin.output))
        models.append(proto)
    assert verdicts(backend, models) == [True, True]
