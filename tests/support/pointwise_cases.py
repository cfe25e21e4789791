"""Every elementwise op in each type, its hardest operands, and its result by NumPy or Python."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import onnx.defs
import pytest

from support.graphs import model_of
from trt_fuse.graph_passes.ir.dtypes import to_numpy
from trt_fuse.graph_passes.pointwise.candidates import is_inlined
from trt_fuse.graph_passes.pointwise.programs import function_structure
from trt_fuse.graph_passes.pointwise.structure import canonical
from trt_fuse.graph_passes.view import open_view

OPSET = min(29, onnx.defs.onnx_opset_version())
FLOATS = ("float", "float16", "bfloat16")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_TOLERANCE = {"float": 2e-6, "float16": 1.1e-3, "bfloat16": 8e-3}  # 16 bits: one step
_FP32_MAX = float(np.finfo(np.float32).max)

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def fp32(x):
    return x.astype(np.float32).astype(np.float64)


_AS_IN_NUMPY = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p"
_AS_IN_NUMPY += " Reciprocal Sign Sin Sinh Sqrt Tan Tanh"
_COMPARISONS = {
    "Equal(a, b)": lambda a, b: a == b,
    "Greater(a, b)": lambda a, b: a > b,
    "GreaterOrEqual(a, b)": lambda a, b: a >= b,
    "Less(a, b)": lambda a, b: a < b,
    "LessOrEqual(a, b)": lambda a, b: a <= b,
}
_ON_FLOATS = {f"{op}(a)": getattr(np, op.lower()) for op in _AS_IN_NUMPY.split()} | {
    "Add(a, b)": np.add,
    "Celu<alpha=2.0>(a)": lambda a: np.maximum(a, 0) + np.minimum(0, 2 * np.expm1(a / 2)),
    "Clip(a)": lambda a: np.clip(a, -_FP32_MAX, _FP32_MAX),
    "Clip(a, half, two)": lambda a: np.clip(a, 0.5, 2),
    "Clip(a, two, half)": lambda a: np.minimum(np.maximum(a, 2), 0.5),
    'Clip(a, "", two)': lambda a: np.clip(a, -_FP32_MAX, 2),
    "Div(a, b)": np.divide,
    "Div(a, three)": lambda a: a / 3,
    "Div(a, zero)": lambda a: a / 0,
    "Elu<alpha=0.5>(a)": lambda a: np.where(a < 0, 0.5 * np.expm1(a), a),
    "Erf(a)": erf,
    "GeGLU(a, b)": lambda a, b: gelu(a) * b,
    'GeGLU<approximate="tanh">(a, b)': lambda a, b: tanh_gelu(a) * b,
    "Gelu(a)": gelu,
    'Gelu<approximate="tanh">(a)': tanh_gelu,
    "HardSigmoid(a)": lambda a: np.clip(0.2 * a + 0.5, 0, 1),
    "HardSwish(a)": lambda a: a * np.clip(a / 6 + 0.5, 0, 1),
    "Identity(a)": lambda a: a,
    "IsInf(a)": np.isinf,
    "IsInf<detect_negative=0>(a)": np.isposinf,
    "IsInf<detect_positive=0>(a)": np.isneginf,
    "IsInf<detect_negative=0, detect_positive=0>(a)": lambda a: np.zeros(a.shape, bool),
    "IsNaN(a)": np.isnan,
    "LeakyRelu<alpha=-0.25>(a)": lambda a: np.where(a < 0, -0.25 * a, a),
    "Max(a, b, c)": lambda a, b, c: np.maximum(np.maximum(a, b), c),
    "Mean(a, b, c)": lambda a, b, c: fp32(fp32(a + b) + c) / 3,
    "Min(a, b)": np.minimum,
    "Mish(a)": lambda a: a * np.tanh(np.logaddexp(0, a)),
    "Mod(a, b)": np.mod,
    "Mod<fmod=1>(a, b)": np.fmod,
    "Mul(a, b)": np.multiply,
    "Neg(a)": np.negative,
    "PRelu(a, b)": lambda a, b: np.where(a < 0, a * b, a),
    "Pow(a, b)": np.power,
    "Relu(a)": lambda a: np.maximum(a, 0),
    "Round(a)": np.rint,
    "Selu<alpha=1.5, gamma=2.0>(a)": lambda a: 2 * np.where(a > 0, a, 1.5 * np.expm1(a)),
    "Shrink<bias=0.25>(a)": lambda a: np.select([a < -0.5, a > 0.5], [a + 0.25, a - 0.25]),
    "Sigmoid(a)": sigmoid,
    "Softplus(a)": lambda a: np.logaddexp(0, a),
    "Softsign(a)": lambda a: a / (1 + abs(a)),
    "Sub(a, b)": np.subtract,
    "Sum(a)": lambda a: a,
    "Sum(a, b, c)": lambda a, b, c: fp32(a + b) + c,
    "SwiGLU<alpha=2.0>(a, b)": lambda a, b: fp32(a * sigmoid(2 * a)) * b,
    "Swish<alpha=0.5>(a)": lambda a: a * sigmoid(0.5 * a),
    "ThresholdedRelu(a)": lambda a: np.where(a > 1, a, 0),
}
# These subtract from 1 in ONNX's own formula, so their error is absolute.
_CANCELLING = ("GeGLU", "Gelu", "HardS")
_KEEP_THE_SIGN_OF_ZERO = ("Abs", "Ceil", "Expm1", "Log1p", "Mod(", "Mul", "Neg", "Pow", "Round")
_CONSTANTS = {"zero": 0, "half": 0.5, "two": 2, "three": 3}


def _quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a, b):
    return pow(a, b, 2**64) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0


_ON_INTEGERS = {
    "Abs(a)": abs,
    "Add(a, b)": lambda a, b: a + b,
    "BitwiseAnd(a, b)": lambda a, b: a & b,
    "BitwiseNot(a)": lambda a: ~a,
    "BitwiseOr(a, b)": lambda a, b: a | b,
    "BitwiseXor(a, b)": lambda a, b: a ^ b,
    'BitShift<direction="LEFT">(a, b)': lambda a, b: a << b if 0 <= b < 64 else 0,
    'BitShift<direction="RIGHT">(a, b)': lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "Clip(a, two)": lambda a: max(a, 2),
    "Div(a, b)": _quotient,
    "Max(a, b)": max,
    "Min(a, b)": min,
    "Mod(a, b)": lambda a, b: a % b if b else 0,
    "Mod<fmod=1>(a, b)": lambda a, b: a - b * _quotient(a, b) if b else 0,
    "Mul(a, b)": lambda a, b: a * b,
    "Sign(a)": lambda a: (a > 0) - (a < 0),
    "Sub(a, b)": lambda a, b: a - b,
}
_ON_INDICES = {
    "Neg(a)": lambda a: -a,
    "PRelu(a, b)": lambda a, b: a * b if a < 0 else a,
    "Pow(a, b)": _power,
    "Relu(a)": lambda a: max(a, 0),
}
_ON_BOOLS = {
    "And(a, b)": np.logical_and,
    "Equal(a, b)": np.equal,
    "Not(a)": np.logical_not,
    "Or(a, b)": np.logical_or,
    "Xor(a, b)": np.logical_xor,
}


def code_of(name):
    return onnx.TensorProto.DataType.Value(name.upper())


def numpy_type(name):
    return to_numpy(code_of(name))


def _hard_values(name, count):
    """The fewer operands an op has, the more values each can take."""
    dtype = numpy_type(name)
    if name == "bool":
        return np.array([False, True])
    if name in INTEGERS:
        limits = np.iinfo(dtype)
        near = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 101, limits.max - 1, limits.max]
        return np.array(near + [max(-n - 1, limits.min) for n in near], dtype)
    sizes = [0, 0.5, 1, 1.5, 2.5, 3, 1e-6, 0.3, 100, np.inf, np.nan]
    sizes += [1e-40, 1e-20, 88, 90, 65504, 1e10, 3e38, *np.geomspace(1e-4, 30, 400)] * (count == 1)
    with np.errstate(over="ignore"):
        return np.array([sizes, np.negative(sizes)]).ravel().astype(dtype)


@dataclass(frozen=True)
class Case:
    node: str
    types: tuple[str, ...]  # of a, b and c
    result: str
    reference: Callable
    exponent: float | None = None

    def __str__(self):
        return f"{self.node} {','.join(self.types)}" + f" {self.exponent}" * bool(self.exponent)

    @property
    def op(self):
        return self.node.replace("<", "(").partition("(")[0]

    def model(self, opset=OPSET):
        inputs = ", ".join(f"{t}[n] {name}" for t, name in zip(self.types, "abc", strict=False))
        constants = _CONSTANTS | {"exponent": self.exponent or 0}
        typed = {k: np.array(v).astype(numpy_type(self.types[0])) for k, v in constants.items()}
        return model_of(f"({inputs}) => ({self.result}[n] y) {{ y = {self.node} }}", opset, **typed)

    @functools.cached_property
    def _placed(self):
        (node,) = open_view(self.model()).nodes
        return canonical([node], node.outputs, is_inlined)

    @functools.cached_property
    def structure(self):
        """By way of its definition, as in a fused model."""
        made = self._placed.structure
        inputs = [(to_numpy(dtype), ("n",)) for dtype in made.input_types]
        return function_structure(made.to_function(OPSET), inputs)

    def operands(self):
        columns = [_hard_values(name, len(self.types)) for name in self.types]
        return [grid.ravel() for grid in np.meshgrid(*columns)]

    def run(self, kernel, operands):
        """`kernel` takes and gives arrays in the types of the plugin's boundary."""
        pairs = zip(self._placed.inputs, self.structure.input_types, strict=True)
        (result,) = kernel([operands["abc".index(v.name)].astype(to_numpy(t)) for v, t in pairs])
        return result.astype(numpy_type(self.result))

    def check(self, kernel):
        operands = self.operands()
        actual = self.run(kernel, operands)
        wide = [
            a.astype(np.float64) if t in FLOATS else a
            for a, t in zip(operands, self.types, strict=True)
        ]
        with np.errstate(all="ignore"):
            expected = np.asarray(self.reference(*wide)).astype(actual.dtype)
        if self.result not in FLOATS:
            np.testing.assert_array_equal(actual, expected, str(self))
            return
        smallest = max(float(ml_dtypes.finfo(actual.dtype).smallest_subnormal), 1e-35)
        if self.node.startswith(_CANCELLING):
            smallest = 1e-6
        elif self.node.startswith(("Swi", "Mish")):
            smallest = max(smallest, 1e-33)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_allclose(
            actual, expected, _TOLERANCE[self.result], smallest, True, str(self)
        )
        if self.node.startswith(_KEEP_THE_SIGN_OF_ZERO):
            zeros = expected == 0
            assert (np.signbit(actual[zeros]) == np.signbit(expected[zeros])).all(), str(self)


def _exactly(function):
    """With Python's integers, which are then wrapped."""

    def reference(*arrays):
        rows = zip(*(array.tolist() for array in arrays), strict=True)
        return np.array([int(function(*row)) % 2**64 for row in rows], np.uint64)

    return reference


def _family(table, names, wrap=lambda function: function):
    for (node, function), name in itertools.product(table.items(), names):
        count = sum(operand in ("a", "b", "c") for operand in node[:-1].split("(")[1].split(", "))
        is_test = node in _COMPARISONS or node.startswith("Is")
        yield Case(node, (name,) * count, "bool" if is_test else name, wrap(function))


def _truncated(target):
    limits = np.iinfo(
        {"uint32": "int64", "int64": "int64", "uint64": "uint64"}.get(target, "int32")
    )
    return lambda a: 0 if math.isnan(a) else min(max(a, limits.min), limits.max)


def _casts():
    for source, target in itertools.product((*FLOATS, *INTEGERS, "bool"), repeat=2):
        reference = fp32 if target in FLOATS else np.asarray
        if source in FLOATS and target in INTEGERS:
            reference = _exactly(_truncated(target))
        yield Case(f"Cast<to={code_of(target)}>(a)", (source,), target, reference)
    yield Case("CastLike(a, half)", ("float",), "float", np.asarray)
    yield Case("BitCast<to=6>(a)", ("float",), "int32", lambda a: np.float32(a).view(np.int32))
    yield Case("BitCast<to=1>(a)", ("uint32",), "float", lambda a: a.view(np.float32))
    yield Case("BitCast<to=2>(a)", ("int8",), "uint8", lambda a: a.view(np.uint8))


def _powers():
    for exponent in (-2, -1, -0.5, 0.5, 1, 2, 3, 4, 2.5):
        reference = functools.partial(lambda n, a: np.power(a, np.full_like(a, n)), exponent)
        yield Case("Pow(a, exponent)", ("float",), "float", reference, exponent)

    def by_parity(a, b):
        return np.where(b % 2, np.copysign(1, a), 1) * np.power(abs(a), b.astype(np.float64))

    def through_double(a, b):
        with np.errstate(all="ignore"):
            return _truncated("int64")(float(np.power(float(a), b)))

    yield Case("Pow(a, b)", ("float", "int64"), "float", by_parity)
    yield Case("Pow(a, b)", ("int64", "float"), "int64", _exactly(through_double))


_ALL_CASES = [
    *_family(_ON_FLOATS | _COMPARISONS, FLOATS),
    *_family(_ON_INTEGERS | _COMPARISONS, INTEGERS, _exactly),
    *_family(_ON_INDICES, ("int32", "int64"), _exactly),
    *_family(_ON_BOOLS, ["bool"]),
    *(Case("Where(a, b, c)", ("bool", t, t), t, np.where) for t in ("float", "int64", "bool")),
    *_casts(),
    *_powers(),
]
CASES = [case for case in _ALL_CASES if onnx.defs.has(case.op)]


def cases_of(op):
    if not onnx.defs.has(op):
        pytest.skip(f"onnx {onnx.__version__} has no {op}")
    cases = [case for case in CASES if case.op == op]
    assert cases
    return cases
