"""Keeps a model's opset imports in step with its repairs."""

import onnx
import onnx.version_converter

from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir.inference import schema_of
from trt_fuse.graph_passes.ir.inline import inline
from trt_fuse.graph_passes.ir.load import standard_opset
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.view import without_weights

_CONVERTER_ERRORS = (
    RuntimeError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


def raise_opset(model: onnx.ModelProto, version: int) -> bool:
    """Converts `model` in place. Returns False, and leaves it alone, if ONNX can't convert it."""
    trial = without_weights(model)
    inline(trial, holding=lambda _: False, also=lambda _: True)  # the converter skips functions
    old = standard_opset(trial.opset_import)
    standard = {node.op_type for node in model_nodes(trial) if node.domain in ("", "ai.onnx")}
    if old and any(_since(op, old) != _since(op, version) for op in standard):
        try:
            trial = onnx.version_converter.convert_version(trial, version)
        except _CONVERTER_ERRORS:
            return False
    graph, stored = model.graph, {tensor.name for tensor in model.graph.initializer}
    graph.initializer.extend(t for t in trial.graph.initializer if t.name not in stored)
    del graph.node[:], model.functions[:], model.opset_import[:]
    graph.node.extend(trial.graph.node)
    model.functions.extend(trial.functions)
    model.opset_import.extend(o for o in trial.opset_import if o.domain not in ("", "ai.onnx"))
    model.opset_import.add(domain="", version=version)
    needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    # From IR version 4 on, an initializer that is listed as an input is no longer a constant.
    if model.ir_version < 4 <= needed:
        arrange(graph.input, [value for value in graph.input if value.name not in stored])
    model.ir_version = max(model.ir_version, needed)
    return True


def drop_unused_domains(model: onnx.ModelProto) -> None:
    """Removes the imports of other domains than ONNX's that no node or function is in."""
    used = {"", "ai.onnx", *(item.domain for item in (*model_nodes(model), *model.functions))}
    arrange(model.opset_import, [opset for opset in model.opset_import if opset.domain in used])


def _since(op: str, opset: int) -> int | None:
    schema = schema_of(op, opset)
    return None if schema is None else schema.since_version
