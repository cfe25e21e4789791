"""The classes with which each `ops/OP/spec.py` describes its op to the rest of the Python code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_RANK = 8  # TensorRT's limit
FLOAT32_MAX = float(np.finfo(np.float32).max)
FP8_MAX = 448.0  # of E4M3
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


@dataclass(frozen=True)
class Attribute:
    """An attribute of a plugin node. It has the type of its default: int, float or str."""

    default: Any
    bounds: tuple[float, float] | None = None  # a number's lowest and highest value
    choices: tuple[str, ...] = ()
    requirement: str = ""  # the valid values in words, to follow "must be"

    def accepts(self, value: Any) -> bool:
        if self.bounds:
            return bool(self.bounds[0] <= value <= self.bounds[1])
        return not self.choices or value in self.choices


def choice(*choices: str, default: str) -> Attribute:
    return Attribute(default, choices=choices, requirement=" or ".join(map(repr, choices)))


def integer(default: int, lowest: int = INT32_MIN) -> Attribute:
    floor = f" of at least {lowest}" if lowest != INT32_MIN else ""
    return Attribute(default, (lowest, INT32_MAX), requirement=f"a 32-bit integer{floor}")


FLAG = Attribute(0, (0, 1), requirement="0 or 1")


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    """What an op's C++ plugin declares, and its float64 NumPy reference."""

    name: str  # of its folder, its fusion and its PyTorch operator
    plugin: str  # in TensorRT's registry; also the op type of its ONNX node
    attributes: Mapping[str, Attribute]
    min_rank: int  # of the first input
    # Takes the inputs by position and every attribute by keyword, and returns the outputs.
    reference: Callable[..., list[Array]]
    opt_in: bool = False  # whether `--fusions all` leaves it out
    max_rank: int = MAX_RANK
    # For a lossy op, the relative L2 error that it may have. Others are right to their rounding.
    error_limit: float | None = None

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: attribute.default for name, attribute in self.attributes.items()}

    @property
    def ranks(self) -> range:
        return range(self.min_rank, self.max_rank + 1)

    def evaluate(self, attributes: Mapping[str, Any], inputs: Sequence[Array]) -> list[Array]:
        """Runs the reference in float64. Attributes that aren't given have their defaults."""
        wide = [array if array.dtype.kind == "i" else array.astype(np.float64) for array in inputs]
        with np.errstate(all="ignore"):
            return self.reference(*wide, **{**self.defaults, **attributes})
