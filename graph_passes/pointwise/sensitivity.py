"""Finds the steps of a group that tolerate an error of a few FP32 roundings."""

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.pointwise.structure import Step, Structure
from trt_fuse.graph_passes.precision.formats import NARROW_TYPES

_STAIRS = ("Ceil", "Floor", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu")
_SELECTIONS = ("Abs", "BitCast", "Clip", "Identity", "Max", "Min", "Neg", "Relu", "Where")
_CORRECTLY_ROUNDED = (
    *_STAIRS,
    *_SELECTIONS,
    "Add",
    "Cast",
    "Div",
    "Mul",
    "Reciprocal",
    "Sqrt",
    "Sub",
)


def may_be_cheap(structure: Structure) -> list[bool]:
    """Returns whether each step may use fast math, as it feeds only continuous 16-bit results."""
    steps = structure.steps
    exact = {index for index in structure.outputs if steps[index].dtype not in NARROW_TYPES}
    for index, step in reversed(list(enumerate(steps))):
        if index in exact or _jumps(step):
            exact.update(step.operands)
    return [index not in exact for index in range(len(steps))]


def has_inexact_jump(structure: Structure) -> bool:
    """Whether an inexact value feeds a threshold, so that two correct results may differ widely."""
    computed: set[int] = set()
    for index, step in enumerate(structure.steps):
        if _jumps(step) and not computed.isdisjoint(step.operands):
            return True
        if step.dtype in dtypes.FLOATS and step.operands:
            is_exact = step.op in _CORRECTLY_ROUNDED and computed.isdisjoint(step.operands)
            computed.update(() if is_exact else [index])
    return False


def _jumps(step: Step) -> bool:
    return step.op in _STAIRS or step.dtype not in dtypes.FLOATS
