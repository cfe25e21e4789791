"""Writes an antialiased Resize as a weighted sum of neighbours along each axis.

Between known sizes the filter's taps and weights are constants. For each axis that changes:

    Gather the taps (..., out, taps, ...)  ->  Mul by the weights  ->  ReduceSum over the taps

A MatMul would do it in one node, but in TF32, and would spread an infinity over a whole row.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fuse.graph_passes.ir import dtypes
from trt_fuse.graph_passes.ir.evaluation import evaluate
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.writer import Writer
from trt_fuse.graph_passes.repairs.profile_shapes import ProfileShapes
from trt_fuse.graph_passes.repairs.rule import Decline, Fix, rewrite, rule

Floats = NDArray[np.float64]

_RADIUS = {"linear": 1, "cubic": 2}
_CROP = "tf_crop_and_resize"
_COORDINATE_MODES = (
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    _CROP,
)


@dataclass(frozen=True)
class _Axis:
    """An axis that is resampled."""

    index: int
    size: int
    new_size: int
    scale: float  # may differ from new_size / size, which is rounded
    start: float = 0.0  # of the region to crop, as a fraction
    end: float = 1.0


@rule("antialias", ["Resize"])
def antialias(graph: Graph, node: Node, profile: ProfileShapes) -> Fix | Decline | None:
    if not node.attrs.get("antialias"):
        return None
    mode, coordinates = node.attrs["mode"], node.attrs["coordinate_transformation_mode"]
    if mode == "nearest":
        return _without_antialias(graph, node, "nearest mode")
    if mode not in _RADIUS or coordinates not in _COORDINATE_MODES:
        return Decline(f"ONNX defines no antialiasing for mode {mode!r} with {coordinates!r}")
    if node.inputs[0].dtype not in dtypes.FLOATS:
        return Decline("runtimes round an interpolation of integers differently; resize in float")
    axes = _resampled_axes(graph, node, profile)
    if axes is None:
        scales = node.input(2)
        factors = None if scales is None else evaluate(graph, scales)
        if factors is not None and factors.size and (factors >= 1).all():
            return _without_antialias(graph, node, "upsampling")
        return Decline(
            "TensorRT has no antialiasing, and the filter can only be written out between known "
            "sizes; give the resized axes equal min and max shapes, or export with antialias=False"
        )

    def write(writer: Writer) -> list[Value]:
        x = node.inputs[0]
        y = writer.cast(x, dtypes.FP64 if x.dtype == dtypes.FP64 else dtypes.FP32)
        for axis in sorted(axes, key=lambda axis: axis.scale):  # shrink first, to move less data
            y = _resample(writer, y, axis, node.attrs)
        if coordinates == _CROP:
            y = _extrapolate(writer, y, axes, node.attrs["extrapolation_value"])
        return [writer.cast(y, x.dtype)]

    outcome = f"Wrote out its {mode} filter as weighted sums."
    return rewrite(graph, node, f"has antialias=1, which TensorRT lacks. {outcome}", write)


def _without_antialias(graph: Graph, node: Node, case: str) -> Fix:
    summary = f"has antialias=1, which does nothing in {case}. Cleared it."
    return rewrite(graph, node, summary, lambda w: w.copy(node, node.inputs, antialias=0).outputs)


def _resampled_axes(graph: Graph, node: Node, profile: ProfileShapes) -> list[_Axis] | None:
    """Returns the axes that change, or None unless all their sizes are known."""
    x, roi, scales, sizes = (node.input(index) for index in range(4))
    if x is None or not x.rank:
        return None
    listed = [axis % x.rank for axis in node.attrs.get("axes", range(x.rank))]
    regions = dict.fromkeys(listed, (0.0, 1.0))
    if node.attrs["coordinate_transformation_mode"] == _CROP:
        ends = None if roi is None else profile.values(graph, roi)
        if ends is None or ends.size != 2 * len(listed):
            return None
        regions = dict(zip(listed, map(tuple, ends.reshape(2, -1).T.tolist()), strict=True))

    found: list[_Axis] | None = None
    if sizes is not None and sizes.shape != (0,):
        policy = node.attrs["keep_aspect_ratio_policy"]
        found = _from_sizes(x, sizes, regions, policy) or _from_sizes(
            profile.settled(graph, x), profile.settled(graph, sizes), regions, policy
        )
    elif scales is not None and (factors := profile.values(graph, scales)) is not None:
        if factors.shape != (len(listed),):
            return None
        found = []
        for (axis, region), scale in zip(regions.items(), factors, strict=True):
            if scale == 1 and region == (0, 1):
                continue
            if (size := profile.size(graph, x, axis)) is None:
                return None
            # In FP32, as shape inference and runtimes compute it.
            found.append(_Axis(axis, size, int(np.float32(size) * scale), float(scale), *region))
    if found is None or any(min(axis.size, axis.new_size) < 1 for axis in found):
        return None
    return [axis for axis in found if (axis.scale, axis.start, axis.end) != (1, 0, 1)]


def _from_sizes(
    x: Value, sizes: Value, regions: dict[int, tuple[float, float]], policy: str
) -> list[_Axis] | None:
    """An axis may be dynamic if its new size is provably its own, as a batch's usually is."""
    if x.shape is None or sizes.data is None or sizes.data.shape != (len(regions),):
        return None
    found = []
    for (axis, region), new_size in zip(regions.items(), sizes.data.tolist(), strict=True):
        size = x.shape[axis]
        if isinstance(size, int) and isinstance(new_size, int) and size > 0:
            found.append(_Axis(axis, size, new_size, new_size / size, *region))
        elif size != new_size or region != (0, 1) or policy != "stretch":
            return None
    if policy == "stretch":
        return found
    scale = (min if policy == "not_larger" else max)(axis.scale for axis in found)
    return [_Axis(a.index, a.size, int(scale * a.size + 0.5), scale, a.start, a.end) for a in found]


def _resample(writer: Writer, x: Value, axis: _Axis, attrs: dict[str, Any]) -> Value:
    centres = _centres(axis, attrs["coordinate_transformation_mode"])[:, None]
    stretch = max(1 / axis.scale, 1)  # antialiasing widens the filter only when downsampling
    reach = _RADIUS[attrs["mode"]] * stretch
    taps = np.floor(centres - reach) + 1 + np.arange(math.ceil(2 * reach))
    weights = _filter(np.abs(taps - centres) / stretch, attrs)
    if attrs["exclude_outside"]:
        weights[(taps < 0) | (taps >= axis.size)] = 0
    totals = weights.sum(1, keepdims=True)
    weights /= np.where(totals == 0, 1, totals)  # a crop may lie wholly outside the image

    gathered = writer.op("Gather", x, writer.ints(taps.clip(0, axis.size - 1)), axis=axis.index)
    weighted = writer.op("Mul", gathered, writer.constant(_along(weights, axis, x), x.dtype))
    return writer.along("ReduceSum", weighted, [axis.index + 1], keepdims=0)


def _extrapolate(writer: Writer, y: Value, axes: list[_Axis], fill: float) -> Value:
    """Fills the part of a crop that lies outside the image."""
    for axis in axes:
        centres = _centres(axis, _CROP)
        if (outside := (centres < 0) | (centres > axis.size - 1)).any():
            mask = writer.constant(_along(outside, axis, y), dtypes.BOOL)
            y = writer.op("Where", mask, writer.constant(fill, y.dtype), y)
    return y


def _along(array: NDArray[Any], axis: _Axis, x: Value) -> NDArray[Any]:
    """Shapes `array` to broadcast over the axes of `x` that follow `axis`."""
    return array.reshape(array.shape + (1,) * ((x.rank or 0) - axis.index - 1))


def _centres(axis: _Axis, mode: str) -> Floats:
    """Returns the position in the input of each element of the output."""
    index = np.arange(axis.new_size, dtype=np.float64)
    is_single, last = axis.new_size == 1, axis.size - 1
    if mode == "asymmetric":
        return index / axis.scale
    if mode == "align_corners":
        return index * last / max(axis.new_size - 1, 1)
    if mode == _CROP:
        fraction = index + 0.5 if is_single else index / (axis.new_size - 1)
        return (axis.start + fraction * (axis.end - axis.start)) * last
    if mode == "pytorch_half_pixel" and is_single:
        return index
    centres = (index + 0.5) / axis.scale - 0.5
    if mode == "half_pixel_symmetric":
        return centres + (axis.size - axis.new_size / axis.scale) / 2
    return centres


def _filter(distance: Floats, attrs: dict[str, Any]) -> Floats:
    """The triangle filter, or Keys' cubic."""
    if attrs["mode"] == "linear":
        return np.maximum(1 - distance, 0)
    a = attrs["cubic_coeff_a"]
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))
