"""A node that carries its definition, and calls of an op that only a fusion defines."""

import onnx.parser
import pytest

from support.graphs import assert_same_results, feed_for, model_of, ops_of
from trt_fuse.errors import InputError
from trt_fuse.graph_passes import expand, fuse
from trt_fuse.graph_passes.fusions.compiled_node import add_compiled, attributes_of, compiled_fusion
from trt_fuse.graph_passes.match.site import Site
from trt_fuse.graph_passes.user_ops.calls import write_out_calls

CALL = "(float[N,4] x) => (float[N,4] y) { y = local.Mine<alpha=0.5>(x) }"
CENTRED = """axes = Constant<value_ints=[1]>() m = ReduceMean(a, axes) d = Sub(a, m)
    b = Elu<alpha: float = @alpha>(d)"""
EXPECTED = """(float[N,4] x) => (float[N,4] y) {
    m = ReduceMean<axes=[1]>(x) d = Sub(x, m) y = Elu<alpha=0.5>(d) }"""


def fusion_of(body):
    header = '<domain: "local", opset_import: ["" : 18]> Mine <alpha: float = 1.0> (a) => (b)'
    function = onnx.parser.parse_function(f"{header} {{ {body} }}")

    def site(node):
        def rewrite(writer, _):
            plugin = add_compiled(writer, "mine", function, node.inputs, {"alpha": 0.5})
            writer.replace(node.output, plugin.output)
            return plugin

        return Site(node, [node], node.inputs, node.outputs, rewrite)

    return compiled_fusion("mine", lambda graph: map(site, graph.nodes), function)


@pytest.mark.parametrize("opset", [11, 17, 21])
def test_a_node_expands_by_itself_in_any_opset_that_can_spell_it(opset):
    fused, report = fuse(model_of(CALL, opset), extra=[fusion_of(CENTRED)])
    assert (ops_of(fused), report.fused[0].fusion) == (["CompiledKernel"], "mine")
    assert attributes_of(fused.proto.graph.node[0]) == {"alpha": 0.5}
    assert_same_results(model_of(EXPECTED), expand(fused), feed_for(fused))


def test_a_call_that_is_not_fused_is_written_in_standard_ops():
    model = model_of(CALL)
    plain = write_out_calls(model, [fusion_of(CENTRED)])
    assert_same_results(model_of(EXPECTED), plain, feed_for(model))


@pytest.mark.parametrize("op", ["Softmax", "Mish"])
def test_an_op_that_the_models_opset_lacks_or_reads_otherwise_is_refused(op):
    with pytest.raises(InputError, match=f"the {op} of its definition.*opset 12"):
        fuse(model_of(CALL, 12), extra=[fusion_of(f"b = {op}(a)")])
