"""The inputs on which a kernel is benchmarked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (it gives NumPy the name "bfloat16")
import numpy as np
import onnx
from numpy.typing import NDArray

from trt_fuse.errors import InputError
from trt_fuse.graph_passes.user_ops.agreement import Mismatch, with_defaults
from trt_fuse.graph_passes.user_ops.formula import Parameters, defaults_of


@dataclass(frozen=True, eq=False)
class Sample:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    given: NDArray[Any] | None = None

    def values(self, random: np.random.Generator) -> NDArray[Any]:
        if self.given is not None:
            return self.given
        return np.asarray(random.standard_normal(self.shape, np.float32)).astype(self.dtype)


@dataclass(frozen=True)
class Example:
    inputs: tuple[Sample, ...]
    parameters: Parameters


def read_example(given: object, function: onnx.FunctionProto) -> Example:
    names = list(function.input)
    if not isinstance(given, Mapping) or any(name not in given for name in names):
        raise InputError(f"Each example must be a dict with the inputs {', '.join(names)}.")
    others = {name: value for name, value in given.items() if name not in names}
    try:
        parameters = with_defaults(others, defaults_of(function))
    except Mismatch as mismatch:
        raise InputError(f"An example is invalid: {mismatch.reason}.") from None
    return Example(tuple(_sample(name, given[name]) for name in names), parameters)


def _sample(name: str, given: Any) -> Sample:
    match given:
        case np.ndarray() if given.size:
            return Sample(given.dtype, given.shape, given)
        case ("float32" | "float16" | "bfloat16" as dtype, [*shape]) if all(
            isinstance(size, int) and size > 0 for size in shape
        ):
            return Sample(np.dtype(dtype), tuple(shape))
    raise InputError(
        f"An example's {name} must be a NumPy array or, for random floats, a pair such as "
        '("float16", (8, 512)). It can\'t be empty.'
    )
