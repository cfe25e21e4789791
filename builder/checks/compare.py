"""Decides whether results agree with the reference, and words the verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trt_fuse.builder.checks.scales import part_scales
from trt_fuse.builder.common.check_result import Check
from trt_fuse.builder.common.shapes import spell_shape
from trt_fuse.builder.common.signature import is_float

Defaults = Mapping[str, float]  # rtol, by the name of the type that a model computes in

# Two evaluations that round to the type a few times at most.
ROUNDING = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
# A whole network computed in the type. TensorRT multiplies FP32 matrices in TF32.
ACCUMULATED = {"float32": 1e-2, "float16": 3e-2, "bfloat16": 1e-1}
# Rounding moves some of a quantizer's results by a whole step, and later layers spread that.
QUANTIZED = {"int8": 1e-1, "float8": 2e-1}

SMALLEST_ATOL = 1e-6  # a loss near zero is a difference of numbers near one
MASK_FILL = -1e4  # and below: -10000, -65504, -1e9


@dataclass(frozen=True)
class Tolerance:
    """The user's choices. None leaves a bound to the type."""

    rtol: float | None = None
    atol: float | None = None

    def bounds(
        self,
        expected: NDArray[Any],
        relative: float,
        by_parts: bool = False,
        joined: Sequence[NDArray[Any]] = (),
    ) -> tuple[float, NDArray[Any]]:
        """Returns rtol, and an atol that broadcasts to `expected`.

        The default atol follows the scale of the tensor or, `by_parts`, of each of its parts.
        A mask's fill doesn't count as a scale.
        """
        rtol = relative if self.rtol is None else self.rtol
        if self.atol is not None:
            return rtol, np.asarray(self.atol)
        magnitudes = np.where(np.isfinite(expected) & (expected > MASK_FILL), np.abs(expected), 0)
        scale = part_scales(magnitudes, joined) if by_parts else magnitudes.max(initial=0)
        return rtol, np.maximum(rtol * scale, SMALLEST_ATOL)


class Comparison:
    """Gathers one check's tensors.

    With `by_parts`, the parts of a tensor that differ in scale get tolerances of their own.
    """

    def __init__(
        self,
        name: Literal["graph", "sites", "engine"],
        defaults: Mapping[str, float],
        tolerance: Tolerance,
        by_parts: bool = False,
    ) -> None:
        self._by_parts = by_parts
        self._name = name
        self._defaults = defaults
        self._tolerance = tolerance
        self._faults: list[str] = []
        self._finite = 0
        self._not_finite = 0
        self._flipped = 0
        self._jumped = 0
        self._largest_error = 0.0

    def fail(self, fault: str) -> None:
        self._faults.append(fault)

    def add(
        self,
        what: str,
        actual: NDArray[Any],
        expected: NDArray[Any],
        precision: str,
        jumps: bool = False,
        joined: Sequence[NDArray[Any]] = (),
    ) -> None:
        """`precision` names the type whose tolerance applies.

        With `jumps`, floats may fall on the other side of a threshold, as integers may.
        `joined` are the tensors that were concatenated into `expected`, if they are known.
        """
        if actual.shape != expected.shape:
            self.fail(
                f"{what} has shape {spell_shape(actual.shape)}, not {spell_shape(expected.shape)}"
            )
            return
        relative = self._defaults.get(precision, self._defaults["float32"])
        if not is_float(expected.dtype):
            self._add_discrete(what, actual, expected, relative)
            return
        expected = _saturated(expected, actual.dtype)
        wide = np.result_type(np.float32, *(_plain(a.dtype) for a in (actual, expected)))
        actual, expected = (np.atleast_1d(a).astype(wide, copy=False) for a in (actual, expected))

        finite = np.isfinite(expected)
        if jumps:
            rtol, atol = self._tolerance.bounds(expected, relative)
            jumped = ~np.isclose(actual, expected, rtol, atol, equal_nan=True)
            if np.count_nonzero(jumped) <= rtol * jumped.size:
                self._jumped += int(np.count_nonzero(jumped))
                actual = np.where(jumped, expected, actual)
        alike = np.where(
            finite,
            np.isfinite(actual),
            (actual == expected) | np.isnan(actual) & np.isnan(expected),
        )
        if not alike.all():
            index = int(alike.argmin())
            self.fail(
                f"{what} is {actual.flat[index]:.6g} where {expected.flat[index]:.6g} is expected "
                f"({np.count_nonzero(~alike):,} of {alike.size:,} values differ by NaN or infinity)"
            )
            return
        self._not_finite += int(np.count_nonzero(~finite))
        if finite.any():
            self._add_finite(what, actual, expected, finite, relative, joined)

    def verdict(self, scope: str) -> Check:
        """`scope` says what was compared, should all of it agree."""
        if self._faults:
            more = f" (and {len(self._faults) - 1} more)" if len(self._faults) > 1 else ""
            return Check(self._name, "failed", self._faults[0] + more)
        if not self._finite:
            return Check(
                self._name,
                "not run",
                "the original model gives no finite value to compare; pass real --inputs",
            )
        detail = f"{scope}; largest error {self._largest_error:.2g}"
        if self._flipped:
            detail += f"; {self._flipped:,} integers differ"
        if self._jumped:
            detail += f"; {self._jumped:,} values fall on the other side of a threshold"
        if self._not_finite:
            detail += f"; {self._not_finite:,} values are NaN or infinite, as in the original"
        return Check(self._name, "passed", detail)

    def _add_discrete(
        self, what: str, actual: NDArray[Any], expected: NDArray[Any], relative: float
    ) -> None:
        """Rounding flips an ArgMax or a threshold at a near tie, so a share of them may differ."""
        share = relative if self._tolerance.rtol is None else self._tolerance.rtol
        flipped = int(np.count_nonzero(actual != expected))
        self._finite += expected.size
        self._flipped += flipped
        if flipped > share * expected.size and not _are_rounded_levels(actual, expected, share):
            self.fail(
                f"{what} differs in {flipped:,} of {expected.size:,} values "
                f"(allowed: a share of --rtol {share:.3g})"
            )

    def _add_finite(
        self,
        what: str,
        actual: NDArray[Any],
        expected: NDArray[Any],
        finite: NDArray[Any],
        relative: float,
        joined: Sequence[NDArray[Any]],
    ) -> None:
        with np.errstate(all="ignore"):
            errors = np.where(finite, np.abs(actual - expected), 0)
        self._finite += int(np.count_nonzero(finite))
        self._largest_error = max(self._largest_error, float(errors.max()))
        if not errors.any():
            return
        rtol, atol = self._tolerance.bounds(expected, relative, self._by_parts, joined)
        with np.errstate(all="ignore"):
            wrong = (errors > atol) & (errors > rtol * np.abs(expected))
        if wrong.any():
            worst = np.unravel_index(np.where(wrong, errors, 0).argmax(), errors.shape)
            allowed = np.broadcast_to(atol, errors.shape)[worst]
            part = f" in its smaller part, at {spell_shape(map(int, worst))}"
            self.fail(
                f"{what} is off by up to {errors[worst]:.3g}{part * bool(allowed < atol.max())} "
                f"(allowed: --atol {allowed:.3g} or --rtol {rtol:.3g})"
            )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _are_rounded_levels(actual: NDArray[Any], expected: NDArray[Any], rtol: float) -> bool:
    """Whether these are 8-bit levels, such as pixels, of which a minority is one step off."""
    if expected.dtype not in (np.uint8, np.int8):
        return False
    steps = np.abs(actual.astype(np.int16) - expected)
    is_small = steps.max() == 1 and rtol * np.abs(expected.astype(np.int16)).max() >= 1
    return bool(is_small and steps.mean() < 1 / 3)


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """BF16 and FP8 promote with none of NumPy's own types."""
    return dtype if dtype.isbuiltin == 1 else np.dtype(np.float32)


def _saturated(expected: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A value that the result's type can't hold is expected as an infinity."""
    if dtype == expected.dtype or not is_float(dtype):
        return expected
    with np.errstate(over="ignore"):
        stored = expected.astype(dtype).astype(expected.dtype)
    return np.where(np.isinf(stored), stored, expected)
