"""The 16-bit types that a model can be converted to."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray


@dataclass(frozen=True)
class Format:
    name: str
    onnx_type: int
    smallest_normal: float
    largest: float
    largest_exact_integer: int  # the next one has no value of its own

    @property
    def dtype(self) -> np.dtype[Any]:
        return onnx.helper.tensor_dtype_to_np_dtype(self.onnx_type)

    def overflows(self, peak: float) -> bool:
        return not peak <= self.largest

    def underflows(self, peak: float) -> bool:
        return 0 < peak < self.smallest_normal

    def __str__(self) -> str:
        return self.name.upper()


FP16 = Format("fp16", onnx.TensorProto.FLOAT16, 2**-14, (2 - 2**-10) * 2**15, 2048)
BF16 = Format("bf16", onnx.TensorProto.BFLOAT16, 2**-126, (2 - 2**-7) * 2**127, 256)
FORMATS = {each.name: each for each in (FP16, BF16)}
NARROW_TYPES = {each.onnx_type: each for each in FORMATS.values()}


def peak_of(values: NDArray[Any]) -> float:
    """The largest magnitude, or NaN if there is one. It makes no copy of the values."""
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))
