"""Compiles the CompiledKernel nodes of a model, and stores the code in their attributes."""

from collections.abc import Mapping, Sequence

import onnx

from trt_fuse.builder.common.child import Progress, no_progress
from trt_fuse.builder.kernels.compile import compile_programs
from trt_fuse.builder.kernels.kernel import Kernel
from trt_fuse.errors import InputError
from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.io.proto_walk import model_nodes
from trt_fuse.graph_passes.ir.dtypes import to_numpy
from trt_fuse.graph_passes.ir.graph import Node
from trt_fuse.graph_passes.ir.order import arrange
from trt_fuse.graph_passes.pointwise import fusion as pointwise
from trt_fuse.graph_passes.pointwise.programs import program_of, structure_of
from trt_fuse.graph_passes.view import open_view
from trt_fuse.plugins.jit.program import Program

_NOT_CODE = (*compiled_node.ATTRIBUTES, "plugin_namespace", "plugin_version")


def embed_code(
    fused: Model,
    kernels: Sequence[Kernel] = (),
    cache: bool = True,
    progress: Progress = no_progress,
    portable: bool = False,
) -> tuple[str, ...]:
    """Adds the compiled code to a fused model, in place, and returns the cache's warnings.

    Code that the model already holds is replaced, never run.
    """
    if not any(map(compiled_node.is_compiled, model_nodes(fused.proto))):
        return ()
    graph = open_view(fused, [kernel.fusion for kernel in kernels])
    nodes = [n for part in graph.walk() for n in part.nodes if compiled_node.is_compiled(n.proto)]
    by_name = {kernel.name: kernel for kernel in kernels}
    programs = [_program(node, by_name) for node in nodes]
    warnings: list[str] = []
    compiled = compile_programs(programs, cache, progress, warn=warnings.append, portable=portable)
    for node, fields in zip(nodes, compiled, strict=True):
        attributes = node.proto.attribute
        arrange(attributes, [attribute for attribute in attributes if attribute.name in _NOT_CODE])
        attributes.extend(onnx.helper.make_attribute(*field) for field in fields.items())
    return tuple(dict.fromkeys(warnings))


def _program(node: Node, kernels: Mapping[str, Kernel]) -> Program:
    name, ranks = node.attrs["fusion"], [value.rank or 0 for value in node.inputs]
    if name == pointwise.NAME:
        return program_of(structure_of(node), ranks)
    if name not in kernels:
        raise InputError(
            f"Node {node.label!r} runs the kernel {name!r}, which isn't loaded. Pass its file with "
            "--kernels, or write the model in standard ONNX with `trt-fuse expand`."
        )
    inputs, outputs = ([to_numpy(v.dtype) for v in side] for side in (node.inputs, node.outputs))
    return kernels[name].program(node.proto, inputs, outputs, ranks)
