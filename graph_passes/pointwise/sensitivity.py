"""Which steps of a group can bear an error of a few FP32 roundings."""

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
    """For each step, whether all that it leads to is continuous, and stored in 16 bits."""
    steps = structure.steps
    exact = {index for index in structure.outputs if steps[index].dtype not in NARROW_TYPES}
    for index, step in reversed(list(enumerate(steps))):
        if index in exact or _jumps(step):
            exact.update(step.operands)
    return [index not in exact for index in range(len(steps))]


def has_inexact_jump(structure: Structure) -> bool:
    """Whether two right implementations may land on two sides of a threshold."""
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
