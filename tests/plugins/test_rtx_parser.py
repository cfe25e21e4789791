"""From a pass to a creator, by way of NVIDIA's real ONNX parser."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.ops import OP_CASES
from trt_fuse import models
from trt_fuse.graph_passes import DOMAIN, FUSIONS, fuse
from trt_fuse.graph_passes.fusions.registry import ALL, OPT_IN
from trt_fuse.graph_passes.io.model_io import Model, load_model
from trt_fuse.plugins.host import Layer, TensorSpec
from trt_fuse.plugins.ops import BY_PLUGIN

pytestmark = pytest.mark.rtx

TESTS = Path(__file__).parents[1]


def fused_models():
    samples = [Model(proto, TESTS) for proto in (models.unet(), models.language_model())]
    exports = map(load_model, sorted(TESTS.glob("data/*.onnx")))
    fused = [fuse(model, FUSIONS)[0].proto for model in [*samples, *exports]]
    for op, cases in OP_CASES.items():
        fused += [fuse(model, [BY_PLUGIN[op].name])[0].proto for model in cases.unfused()]
    return fused


def sites_alone(model):
    """The parser stops at the first plugin that isn't created, so each node gets a model."""
    graph = model.graph
    declared = {value.name: value for value in [*graph.input, *graph.output, *graph.value_info]}
    for tensor in graph.initializer:
        declared[tensor.name] = onnx.helper.make_tensor_value_info(
            tensor.name, tensor.data_type, tensor.dims
        )
    for node in graph.node:
        if node.domain == DOMAIN:
            inputs, outputs = (
                [declared[n] for n in dict.fromkeys(s)] for s in (node.input, node.output)
            )
            site = onnx.helper.make_graph([node], "site", inputs, outputs)
            yield onnx.helper.make_model(
                site, opset_imports=model.opset_import, ir_version=model.ir_version
            )


def types_of(values):
    tensors = [value.type.tensor_type for value in values]
    return [
        (onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), len(tensor.shape.dim))
        for tensor in tensors
    ]


def test_the_parser_finds_each_plugin_and_delivers_fields_that_it_accepts(tmp_path):
    sites = [site for model in fused_models() for site in sites_alone(model)]
    job = tmp_path / "job.pickle"
    field_names = {fusion.op: list(fusion.attributes) for fusion in (*ALL, *OPT_IN)}
    job.write_bytes(pickle.dumps((field_names, [site.SerializeToString() for site in sites])))
    subprocess.run([sys.executable, TESTS / "support/forwarding_creator.py", job], check=True)
    requests = pickle.loads(job.read_bytes())

    assert {op for op, _, _ in requests} == set(BY_PLUGIN)
    for site, (op, layer_name, fields) in zip(sites, requests, strict=True):
        (node,) = site.graph.node
        assert (op, layer_name) == (node.op_type, node.name)
        typed = dict(zip(dict.fromkeys(node.input), types_of(site.graph.input), strict=True))
        # One extent on every axis fits every op, whatever the model's own are.
        extent = 2 * int(np.ravel(fields.get("groups", 1))[0])
        layer = Layer(
            op, fields, [TensorSpec((extent,) * typed[n][1], typed[n][0]) for n in node.input]
        )
        assert [(o.dtype, len(o.shape)) for o in layer.outputs] == types_of(site.graph.output)
        for attribute in node.attribute:
            if not attribute.name.startswith("plugin_"):
                written = onnx.helper.get_attribute_value(attribute)
                written = written.decode() if isinstance(written, bytes) else written
                np.testing.assert_equal(layer.serialized_fields[attribute.name], written)
