"""Computes small tensors ahead of time: constants in any spelling, and arithmetic on shapes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.evaluation import Array, has_at_most
from trt_fuse.graph_passes.ir.graph import Node

MAX_ELEMENTS = 64  # shapes, axes and scalars; weights are never read


def fold(node: Node) -> Array | None:
    """Returns the contents of the node's typed output, as far as they are known."""
    rule = _RULES.get(node.op)
    if rule is None or not has_at_most(node.output, MAX_ELEMENTS):
        return None
    try:
        with np.errstate(all="ignore"):
            result = rule(node)
            if result is None:
                return None
            result = np.asarray(result).reshape(node.output.shape)  # type: ignore[arg-type]
            if result.dtype == object and not all(isinstance(x, int) for x in result.flat):
                return result if node.output.dtype in dtypes.INDICES else None
            return result.astype(onnx.helper.tensor_dtype_to_np_dtype(node.output.dtype))
    except (IndexError, OverflowError, ValueError):
        return None  # the node fails when it runs, if it ever does


def _objects(items: Any) -> Array:
    return np.array(items, dtype=object)


def _shape(node: Node) -> Array | None:
    shape = node.inputs[0].shape
    if shape is None:
        return None
    if node.op == "Size":
        return _objects(dims.product(shape))
    return _objects(shape[node.attrs.get("start", 0) : node.attrs.get("end")])


def _gather(node: Node) -> Array | None:
    data, indices = node.inputs[0].data, node.inputs[1].constant
    if data is None or indices is None:
        return None
    return np.array(np.take(data, indices, node.attrs["axis"]), dtype=data.dtype)


def _slice(node: Node) -> Array | None:
    data = node.inputs[0].data
    if data is None or data.ndim != 1 or len(node.inputs) < 3:
        return None
    step = node.input(4)
    bounds = node.inputs[1].scalar, node.inputs[2].scalar, step.scalar if step else 1
    return None if None in bounds or bounds[2] < 1 else data[slice(*bounds)]


def _concat(node: Node) -> Array | None:
    if not all(has_at_most(value, MAX_ELEMENTS) for value in node.inputs):
        return None
    parts = [
        np.full(value.shape, None) if value.data is None else value.data  # type: ignore[arg-type]
        for value in node.inputs
    ]
    return np.concatenate([part.astype(object) for part in parts], node.attrs["axis"])


def _reduce_prod(node: Node) -> Array | None:
    data = node.inputs[0].data
    if data is None or node.axes != (0,) or data.ndim != 1 or node.output.dtype != dtypes.INT64:
        return None
    return _objects(_multiply(*data.tolist()))


def _multiply(*sizes: dims.Dim | None) -> dims.Dim | None:
    known = [size for size in sizes if isinstance(size, str) or (size is not None and size >= 0)]
    return dims.product(known) if len(known) == len(sizes) else None


def _add(*sizes: dims.Dim | None) -> dims.Dim | None:
    return None if _multiply(*sizes) is None else dims.total(filter(None, sizes))


def _divide(a: dims.Dim | None, b: dims.Dim | None) -> dims.Dim | None:
    if a is None or b is None or _multiply(a, b) is None:
        return None
    return a // b if isinstance(a, int) and isinstance(b, int) and b else dims.quotient(a, b)


def _arithmetic(node: Node) -> Array | None:
    a, b = (value.data for value in node.inputs)
    if a is None or b is None:
        return None
    symbolic = object in (a.dtype, b.dtype)
    if symbolic or (node.op == "Div" and node.output.dtype not in dtypes.FLOATS):
        on_dims: dict[str, Callable[..., Any]] = {"Add": _add, "Mul": _multiply, "Div": _divide}
        return _objects(np.frompyfunc(on_dims[node.op], 2, 1)(a, b)) if node.op in on_dims else None
    on_numbers = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
    return np.asarray(on_numbers[node.op](a, b))


def _equal(node: Node) -> Array | None:
    """Folds Equal, with which exporters test each size of an Expand against -1."""
    a, b = (value.data for value in node.inputs)
    if a is None or b is None:
        return None
    results = [_are_equal(*pair) for pair in np.broadcast(a.astype(object), b.astype(object))]
    return None if None in results else np.array(results, bool)


def _are_equal(a: Any, b: Any) -> bool | None:
    if a is None or b is None:
        return None
    if a == b or not (isinstance(a, str) or isinstance(b, str)):
        return bool(a == b)
    return False if any(not isinstance(size, str) and size < 0 for size in (a, b)) else None


def _where(node: Node) -> Array | None:
    condition, a, b = node.inputs[0].constant, node.inputs[1].data, node.inputs[2].data
    return None if condition is None or a is None or b is None else np.where(condition, a, b)


def _filled(node: Node) -> Array | None:
    data = node.inputs[0].data
    if node.op == "ConstantOfShape":
        fill = node.attrs.get("value", onnx.numpy_helper.from_array(np.zeros(1, np.float32)))
        is_inline = fill.data_location != onnx.TensorProto.EXTERNAL
        data = onnx.numpy_helper.to_array(fill).reshape(()) if is_inline else None
    shape: Any = node.output.shape
    return None if data is None else np.broadcast_to(data, shape)


def _sqrt(node: Node) -> Array | None:
    data = node.inputs[0].constant
    return None if data is None else np.sqrt(data)


_RULES: dict[str, Callable[[Node], Array | None]] = {
    **dict.fromkeys(
        ("Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze"),
        lambda node: node.inputs[0].data,
    ),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _arithmetic),
    **dict.fromkeys(("Shape", "Size"), _shape),
    **dict.fromkeys(("ConstantOfShape", "Expand"), _filled),
    "Equal": _equal,
    "Where": _where,
    "Sqrt": _sqrt,
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "ReduceProd": _reduce_prod,
}
