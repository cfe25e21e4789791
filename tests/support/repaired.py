"""Repairs small models, and proves the result in ONNX Runtime and with TensorRT-RTX's builder."""

import functools

import numpy as np
import onnx

from support.graphs import feed_for, run
from trt_fuse.builder.common.backends import RTX
from trt_fuse.builder.common.child import run_in_child
from trt_fuse.builder.trt.load_backend import import_tensorrt
from trt_fuse.graph_passes.repairs.driver import repair_for_tensorrt


def repaired(model, kind, shapes=None, sizes=None, **given):
    """Asserts that a repair of `kind` applies and keeps every value exactly. Returns the result."""
    result = repaired_unrun(model, kind, shapes)
    feed = feed_for(model, sizes, **given)
    for got, want in zip(run(result.model, feed), run(model, feed), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    return result


def repaired_unrun(model, kind, shapes=None):
    before = model.proto.SerializeToString()
    result = repair_for_tensorrt(model, shapes)
    assert model.proto.SerializeToString() == before
    assert kind in {repair.kind for repair in result.repairs}
    assert not result.unrepaired
    assert result.model.proto.graph.input == model.proto.graph.input
    onnx.checker.check_model(result.model.proto, full_check=True)
    return result


def assert_left_alone(model, shapes=None, *, because=None):
    """`because` is part of the reason that is given, if one must be."""
    result = repair_for_tensorrt(model, shapes)
    assert result.model.proto == model.proto
    reasons = [node.reason for node in result.unrepaired]
    assert any(because in reason for reason in reasons) if because else not reasons, reasons


def assert_rtx_builds(models, shapes=None):
    """Builds each of the named models after its repairs. An open size is 3, unless in `shapes`."""
    repairs = {name: repair_for_tensorrt(model, shapes).model for name, model in models.items()}
    contents = {name: model.proto.SerializeToString() for name, model in repairs.items()}
    failures = run_in_child(functools.partial(_failures, contents, shapes or ({}, {})))
    assert not failures, failures


def _failures(contents, shapes, progress):
    trt = import_tensorrt(RTX)
    logger, failures = trt.Logger(trt.Logger.ERROR), {}
    builder = trt.Builder(logger)
    for name, content in contents.items():
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        if not parser.parse(content):
            failures[name] = str(parser.get_error(0))
            continue
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            usual = [3 if size < 0 else size for size in tensor.shape]
            low, high = (end.get(tensor.name, usual) for end in shapes)
            profile.set_shape(tensor.name, low, high, high)
        config.add_optimization_profile(profile)
        if builder.build_serialized_network(network, config) is None:
            failures[name] = "the builder gave no plan"
    return failures
