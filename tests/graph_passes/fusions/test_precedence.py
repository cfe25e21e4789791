"""Who gets the nodes that several fusions match."""

import onnx.parser
import pytest

from support.graphs import assert_same_results, feed_for, model_of, vector
from trt_fuse.graph_passes import FUSIONS, expand, fuse
from trt_fuse.graph_passes.fusions.compiled_node import add_compiled, compiled_fusion
from trt_fuse.graph_passes.match.patterns import find, op, tensor
from trt_fuse.graph_passes.match.site import Site

GLU = """p = MatMul(x, w) a, b = Split<axis=-1, num_outputs=2>(p) g = Gelu(b) y = Mul(a, g)"""
EVERYTHING = (*FUSIONS, "matmul", "linear_glu")


def users_fusion(name, pattern, inputs, body):
    header = f'<domain: "local", opset_import: ["" : 20]> F ({", ".join(inputs)}) => (y)'
    function = onnx.parser.parse_function(f"{header} {{ {body} }}")

    def site(node, match):
        def rewrite(writer, _):
            plugin = add_compiled(writer, name, function, operands)
            writer.replace(node.output, plugin.output)
            return plugin

        operands = [match[name] for name in inputs]
        return Site(node, match.nodes, operands, node.outputs, rewrite)

    def matches(graph):
        return [site(node, match) for node in graph.nodes if (match := find(pattern, node.output))]

    return compiled_fusion(name, matches, function)


def outcome(names, extra=(), outputs="float[N,4] y", more=""):
    text = f"(float[N,6] x) => ({outputs}) {{ {GLU} {more} }}"
    model = model_of(text, 20, w=vector(6, 8))
    fused, report = fuse(model, names, extra)
    assert_same_results(model, expand(fused), feed_for(model))
    return [s.fusion for s in report.fused], [(s.fusion, s.code) for s in report.skipped]


def test_an_opt_in_fusion_supersedes_default_and_opt_in_ones_only_when_named():
    assert outcome(EVERYTHING) == (["linear_glu"], [])
    assert outcome(EVERYTHING[:-1]) == (["matmul", "geglu"], [])


def test_a_superseded_fusion_keeps_its_other_sites():
    more = "q = Neg(x) z = MatMul(q, w)"
    fused, skipped = outcome(EVERYTHING, (), "float[N,4] y, float[N,8] z", more)
    assert (fused, skipped) == (["linear_glu", "matmul"], [])


def test_superseded_sites_come_back_when_the_larger_one_is_declined():
    fused, skipped = outcome(EVERYTHING, (), "float[N,4] y, float[N,8] p")
    assert (fused, skipped) == (["matmul", "geglu"], [("linear_glu", "outside_reader")])


@pytest.mark.parametrize("name", ["mine", "matmul"])
def test_a_users_kernel_keeps_a_part_of_a_larger_site(name):
    product = op("MatMul", tensor("x"), tensor("w"))
    mine = users_fusion(name, product, "xw", "y = MatMul(x, w)")
    assert outcome(EVERYTHING, [mine]) == ([name, "geglu"], [("linear_glu", "overlap")])


def test_a_users_kernel_that_is_declined_takes_nothing():
    gate = op("Gelu", op("Split", tensor("p"), output=1))
    body = "a, b = Split<axis=-1, num_outputs=2>(p) y = Gelu(b)"
    mine = users_fusion("mine", gate, "p", body)
    assert outcome(EVERYTHING, [mine]) == (["linear_glu"], [("mine", "outside_reader")])
