"""Writes small models as text, and compares them with their rewrites in ONNX Runtime."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

from trt_fuse.builder.checks.reference import Evaluator
from trt_fuse.builder.checks.sites import plugin_attributes
from trt_fuse.graph_passes import DOMAIN, FUSIONS, Report, expand, fuse
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.plugins.host import Layer, TensorSpec

LOSS_OPS = {"SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"}
_SHORTHAND = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "two": np.float32(2),
    "half": np.float32(0.5),
    "eps": np.float32(1e-3),
    "first": np.array([0]),
    "second": np.array([1]),
    "last": np.array([-1]),
}


def model_of(text, opset=17, *, functions="", ir_version=8, **constants):
    """`text` is a graph's signature and body. It may use the constants of _SHORTHAND."""
    imports = f'"" : {opset}' + ', "local" : 1' * ("local." in text)
    imports += f', "{DOMAIN}" : 1' * (f"{DOMAIN}." in text + functions)
    header = f"<ir_version: {ir_version}, opset_import: [{imports}]>"
    proto = onnx.parser.parse_model(f"{header} main {text} {functions}")
    read = {name for node in model_nodes(proto) for name in node.input}
    for name, values in (_SHORTHAND | constants).items():
        if name in read:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return Model(proto, Path())


def vector(*shape, dtype=np.float32, seed=1):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(dtype)


def run(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.proto.SerializeToString(), options).run(None, feed)


def feed_for(model, sizes=None, **given):
    """Random inputs. Integers are 0 to 2, and a dynamic axis is 3 unless `sizes` names it."""
    rng, feed = np.random.default_rng(0), {}
    for value in model.proto.graph.input:
        declared = value.type.tensor_type
        shape = [d.dim_value or (sizes or {}).get(d.dim_param, 3) for d in declared.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        values = rng.integers(0, 3, shape) if dtype.kind in "ib" else rng.normal(0, 2, shape)
        feed[value.name] = np.asarray(given.get(value.name, values), dtype)
    return feed


def assert_same_results(original, rewritten, feed):
    is_half = any(array.dtype == np.float16 for array in feed.values())
    tolerance = 1e-2 if is_half else 1e-4
    for got, want in zip(run(rewritten, feed), run(original, feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)


def assert_plugins_accept(fused, feeds):
    """Builds each site's real plugin for the tensors that reach it, from `feeds[0]` to the last."""
    sites = [node for node in fused.proto.graph.node if node.domain == DOMAIN]
    if not sites:
        return
    observed = onnx.ModelProto.FromString(fused.proto.SerializeToString())
    graph = observed.graph
    declared = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    stored = {
        t.name: onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims)
        for t in graph.initializer
    }
    declared |= stored
    names = {name for site in sites for name in (*site.input, *site.output)}
    shown = sorted(names - {value.name for value in graph.output})
    graph.output.extend(declared[name] for name in shown)
    evaluate = Evaluator(expand(Model(observed, fused.folder)))
    results = [evaluate(feed) for feed in feeds]

    def specs(names, result):
        types = (declared[name].type.tensor_type.elem_type for name in names)
        return [
            TensorSpec(result[name].shape, onnx.helper.tensor_dtype_to_np_dtype(elem_type))
            for name, elem_type in zip(names, types, strict=True)
        ]

    for site in sites:
        smallest, largest = (specs(site.input, results[index]) for index in (0, -1))
        layer = Layer(site.op_type, plugin_attributes(site), largest, smallest)
        assert layer.outputs == specs(site.output, results[-1]), site.name


def ops_of(model):
    return [node.op_type for node in model_nodes(model.proto)]


@dataclass
class Outcome:
    fused: Model
    report: Report

    @property
    def ops(self):
        return ops_of(self.fused)

    @property
    def plugins(self):
        return [node for node in model_nodes(self.fused.proto) if node.domain == DOMAIN]

    @property
    def plugin(self):
        (only,) = self.plugins
        return only

    @property
    def attributes(self):
        values = {a.name: onnx.helper.get_attribute_value(a) for a in self.plugin.attribute}
        return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}

    @property
    def codes(self):
        return [site.code for site in self.report.skipped]


def fuse_checked(model, sizes=None, *, fusions=FUSIONS, **given):
    """Fuses, and asserts what must hold for every model, equal results included."""
    before = model.proto.SerializeToString()
    outcome = Outcome(*fuse(model, fusions))
    plain = expand(outcome.fused)
    assert model.proto.SerializeToString() == before
    assert not LOSS_OPS & set(outcome.ops)
    assert [site.node for site in outcome.report.fused] == [node.name for node in outcome.plugins]
    for rewritten in (outcome.fused.proto, plain.proto):
        onnx.checker.check_model(rewritten, full_check=True)
        assert rewritten.graph.input == model.proto.graph.input
        assert rewritten.graph.output == model.proto.graph.output
    assert all(opset.domain != DOMAIN for opset in plain.proto.opset_import)
    feed = feed_for(model, sizes, **given)
    assert_same_results(expand(model), plain, feed)
    assert_plugins_accept(outcome.fused, [feed])
    return outcome


def assert_declined(model, code, words, sizes=None, **given):
    outcome = fuse_checked(model, sizes, **given)
    assert outcome.fused.proto == model.proto
    assert outcome.codes == [code]
    assert words in outcome.report.skipped[0].reason
