"""What the site check allows a pointwise group, which may round and compare on its way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from trt_fuse.builder.checks.compare import ROUNDING
from trt_fuse.graph_passes.fusions import compiled_node
from trt_fuse.graph_passes.io.model_io import Model
from trt_fuse.graph_passes.ir.dtypes import to_numpy
from trt_fuse.graph_passes.pointwise import fusion as pointwise
from trt_fuse.graph_passes.pointwise.programs import function_structure
from trt_fuse.graph_passes.pointwise.sensitivity import has_inexact_jump
from trt_fuse.graph_passes.precision.formats import NARROW_TYPES


@dataclass(frozen=True)
class Allowance:
    roundings: tuple[str, ...] = ()  # the 16-bit types that its Casts round to
    jumps: bool = False

    def precision(self, output: np.dtype[Any]) -> str:
        """The type whose tolerance applies."""
        return max((output.name, *self.roundings), key=lambda name: ROUNDING.get(name, 0))


def allowance_for(site: onnx.NodeProto, inputs: Sequence[NDArray[Any]]) -> Allowance:
    if not _is_group(site):
        return Allowance()
    tensors = [(array.dtype, array.shape) for array in inputs]
    structure = function_structure(compiled_node.definition_of(site), tensors)
    read = {structure.steps[n] for step in structure.steps for n in step.operands if n >= 0}
    types = {step.dtype for step in read if step.op == "Cast"} & NARROW_TYPES.keys()
    return Allowance(tuple(to_numpy(dtype).name for dtype in types), has_inexact_jump(structure))


def explicit_roundings(site: onnx.NodeProto, expanded: Model) -> dict[str, int]:
    """The results of a group's Casts to 16 bits, which the FP32 reference would leave exact."""
    casts = (n for n in expanded.proto.graph.node if n.op_type == "Cast" and _is_group(site))
    targets = {n.output[0]: a.i for n in casts for a in n.attribute if a.name == "to"}
    return {name: dtype for name, dtype in targets.items() if dtype in NARROW_TYPES}


def _is_group(site: onnx.NodeProto) -> bool:
    return compiled_node.is_compiled(site) and compiled_node.fusion_of(site) == pointwise.NAME
