"""Writes a fused model in standard ONNX again."""

from collections.abc import Collection

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions.base import OLDEST_OPSET
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir.commit import commit
from trt_fuse.graph_passes.ir.graph import DOMAIN
from trt_fuse.graph_passes.ir.inline import inline
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.view import PLUGINS, copy_of, is_plugin, open_view


def expand(model: Model, only: Collection[str] | None = None) -> Model:
    """Replaces each plugin node, or `only` those so named, by its op's definition, in a copy."""
    if not any(map(is_plugin, model_nodes(model.proto))):
        return model
    model = copy_of(model)
    inline(model.proto, holding=is_plugin)
    graph = open_view(model)
    if graph.context.opset < OLDEST_OPSET:
        raise InputError(
            f"The model imports ONNX opset {graph.context.opset or 'none'}, and the definitions of "
            f"its plugins need {OLDEST_OPSET} or later. Fuse a newer export."
        )
    for part in graph.walk():
        for node in part.nodes:
            if (fusion := PLUGINS.get(node.op)) and (only is None or node.name in only):
                writer = Writer(part, node)
                writer.replace_outputs(node, fusion.define(writer, node))
    commit(graph)
    if not any(map(is_plugin, model_nodes(model.proto))):
        imports = model.proto.opset_import
        arrange(imports, [opset for opset in imports if opset.domain != DOMAIN])
    return model
