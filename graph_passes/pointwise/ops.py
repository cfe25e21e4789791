"""The elementwise ops that a group can hold, and the types and attributes that each may have."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.graph import Node, Value
from trt_fuse.graph_passes.ir.inference import schema_of
from trt_fuse.graph_passes.match.site import Decline
from trt_fuse.plugins.spec import MAX_RANK

# A float is held as its bytes, so that NaN equals itself and -0 differs from 0.
Attributes = tuple[tuple[str, bytes | int | str], ...]
_Signature = Callable[[Sequence[int], int], bool]  # of the operands' types and the result's

_ON_BITS = ("BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
# What TensorRT's parser rejects, in every version.
UNPARSABLE = frozenset((*_ON_BITS, "Expm1", "GeGLU", "Log1p", "SwiGLU"))

_FLOATS, _INTEGERS, _BOOL = dtypes.PLUGIN_FLOATS, dtypes.INTEGERS, (dtypes.BOOL,)
_NUMBERS = (*_FLOATS, *_INTEGERS)
_ANY = (*_NUMBERS, *_BOOL)


def _keeps(types: Collection[int]) -> _Signature:
    return lambda given, result: result in types and set(given) == {result}


def _tests(types: Collection[int]) -> _Signature:
    return lambda given, result: given[0] in types and len({*given}) == 1 and result == dtypes.BOOL


def _converts(given: Sequence[int], result: int) -> bool:
    return given[0] in _ANY and result in _ANY


def _reinterprets(given: Sequence[int], result: int) -> bool:
    """Whether a BitCast is supported. 16-bit floats aren't, as kernels hold them in FP32."""
    types = (given[0], result)
    if not {dtypes.FP32, *_INTEGERS}.issuperset(types):
        return False
    return len({dtypes.to_numpy(dtype).itemsize for dtype in types}) == 1


def _raises(given: Sequence[int], result: int) -> bool:
    return given[0] == result and {*_NUMBERS}.issuperset(given)


def _selects(given: Sequence[int], result: int) -> bool:
    return result in _ANY and list(given) == [dtypes.BOOL, result, result]


_FAMILIES: dict[str, _Signature] = {
    "Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor GeGLU Gelu "
    "HardSigmoid HardSwish LeakyRelu Log Log1p Mean Mish Reciprocal Round Selu Shrink Sigmoid Sin "
    "Sinh Softplus Softsign Sqrt Sum SwiGLU Swish Tan Tanh ThresholdedRelu": _keeps(_FLOATS),
    "Abs Add Clip Div Max Min Mod Mul Neg PRelu Relu Sign Sub": _keeps(_NUMBERS),
    "BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor": _keeps(_INTEGERS),
    "And Not Or Xor": _keeps(_BOOL),
    "Identity": _keeps(_ANY),
    "Equal": _tests(_ANY),
    "Greater GreaterOrEqual Less LessOrEqual": _tests(_NUMBERS),
    "IsInf IsNaN": _tests(_FLOATS),
    "Cast CastLike": _converts,
    "BitCast": _reinterprets,
    "Pow": _raises,
    "Where": _selects,
}
OPS = {op: signature for ops, signature in _FAMILIES.items() for op in ops.split()}

_FLOAT_ATTRIBUTES = ("alpha", "beta", "bias", "gamma", "lambd")
_CHOICES: dict[str, tuple[int | str, ...]] = {
    "approximate": ("none", "tanh"),
    "detect_negative": (0, 1),
    "detect_positive": (0, 1),
    "direction": ("LEFT", "RIGHT"),
    "fmod": (0, 1),
}
# The result's type says the first, and the others concern only floats of 8 bits or fewer.
_IMPLIED = ("to", "round_mode", "saturate")


def operands(node: Node) -> list[Value]:
    """Returns the inputs whose elements the node reads. Those of Clip may be omitted ones."""
    return node.inputs[:1] if node.op == "CastLike" else node.inputs


def attributes(node: Node) -> Attributes:
    """Returns the attributes of a supported node, defaults included, in hashable form."""
    return tuple(
        (name, np.float32(value).tobytes() if name in _FLOAT_ATTRIBUTES else value)
        for name, value in sorted(node.attrs.items())
        if name not in _IMPLIED
    )


def require_supported(node: Node, opset: int) -> None:
    """Raises Decline unless a kernel can compute the node."""
    schema = schema_of(node.op, opset)
    if node.op not in OPS or schema is None:
        raise Decline(node, "opset", f"{node.op} is not an elementwise op of opset {opset}")
    if node.fault:
        raise Decline(node, "operand", f"{node.op} is invalid: {node.fault}")
    for name, value in node.attrs.items():
        is_free = name in _FLOAT_ATTRIBUTES or name in _IMPLIED
        if name not in schema.attributes or not (is_free or value in _CHOICES.get(name, ())):
            raise Decline(node, "operand", f"{node.op} can't have {name} = {value!r}")
    given = [value for value in operands(node) if value.name]
    if not given or (len(given) < len(operands(node)) and node.op != "Clip"):
        raise Decline(node, "operand", f"an operand of {node.op} is missing")
    if not OPS[node.op]([value.dtype for value in given], node.output.dtype):
        types = ", ".join(dtypes.name(value.dtype) for value in given)
        result = dtypes.name(node.output.dtype)
        raise Decline(node, "dtype", f"no kernel has {node.op} from {types} to {result}")
    for value in given:
        if value.rank not in range(MAX_RANK + 1):
            raise Decline(node, "shape", f"{value.name!r} has no known rank up to {MAX_RANK}")
    if node.output.shape != dims.broadcast(*(value.shape or () for value in given)):
        reason = f"{node.output.name!r} isn't known to have the broadcast shape of its operands"
        raise Decline(node, "shape", reason)
