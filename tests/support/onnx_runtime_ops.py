"""Makes models of ONNX Runtime's own operators, and compares them with their repairs."""

from pathlib import Path

import numpy as np
import onnx

from support.graphs import run
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.commit import value_info
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt
from trt_fuse.graph_passes.view import open_view

_IN_THE_DEFAULT_DOMAIN = ("LayerNormalization", "SimplifiedLayerNormalization")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def int32(values):
    return np.array(values, np.int32)


def one_node(op, inputs, outputs="y", *, opset=17, dynamic=True, **attrs):
    """Returns a model and its feed.

    Each of `inputs` is None, an array, or an array and a letter for each axis that is dynamic, as
    in `(x, "BS.")`. `outputs` has a letter for each output, and "." for one that is left out.
    """
    feed, declared = {}, []
    names = ["" if given is None else f"in{index}" for index, given in enumerate(inputs)]
    for name, given in zip(names, inputs, strict=True):
        if name:
            array, axes = given if isinstance(given, tuple) else (given, "." * given.ndim)
            sizes = zip(axes, array.shape, strict=True)
            shape = [axis if dynamic and axis != "." else size for axis, size in sizes]
            dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            declared.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
            feed[name] = array
    results = [letter.strip(".") for letter in outputs]
    domain = "" if op in _IN_THE_DEFAULT_DOMAIN else "com.microsoft"
    node = onnx.helper.make_node(op, names, results, domain=domain, **attrs)
    untyped = [onnx.ValueInfoProto(name=name) for name in results if name]
    graph = onnx.helper.make_graph([node], "main", declared, untyped)
    imports = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return Model(onnx.helper.make_model(graph, opset_imports=imports, ir_version=10), Path()), feed


def standard(model):
    """Repairs the model, and asserts that valid ONNX is left. Declares the outputs' types."""
    repaired = repair_for_tensorrt(model)
    assert not repaired.unrepaired
    proto = repaired.model.proto
    assert [entry.domain for entry in proto.opset_import] == [""]
    values = open_view(repaired.model).values
    for output in proto.graph.output:
        if not output.HasField("type"):
            output.CopyFrom(value_info(values[output.name]))
    onnx.checker.check_model(proto, full_check=True)
    return repaired.model


def assert_close(got, want, tolerance=None):
    for ours, theirs in zip(got, want, strict=True):
        allowed = tolerance or (2e-2 if theirs.dtype == np.float16 else 1e-4)
        np.testing.assert_allclose(ours, theirs, rtol=allowed, atol=allowed, strict=True)


def assert_matches_kernel(model, feed, tolerance=None):
    """Compares the repair with ONNX Runtime's CPU kernel, and returns the repaired model."""
    repaired = standard(model)
    assert_close(run(repaired, feed), run(model, feed), tolerance)
    return repaired


def run_repaired(model, feed):
    return run(standard(model), feed)


def reason_for_declining(model):
    repaired = repair_for_tensorrt(model)
    assert repaired.model.proto.graph.node == model.proto.graph.node
    (declined,) = repaired.unrepaired
    return declined.reason
