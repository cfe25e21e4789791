"""Compares a match's types, axes, attributes and constants with those of the user's function."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from trt_fuse.graph_passes.ir import dims, dtypes
from trt_fuse.graph_passes.ir.definition import OLD_SOFTMAXES, is_redefined
from trt_fuse.graph_passes.ir.graph import Graph, Node, Value
from trt_fuse.graph_passes.ir.inference import default_attributes
from trt_fuse.graph_passes.match.patterns import Match, has_axes
from trt_fuse.graph_passes.match.site import Code
from trt_fuse.graph_passes.match.walks import CASTS, origin
from trt_fuse.graph_passes.user_ops.formula import Parameters, references


@dataclass
class Mismatch(Exception):
    code: Code
    reason: str


def captured(
    pattern: onnx.FunctionProto, match: Match, defaults: Parameters
) -> dict[str, int | float]:
    """Reads the parameters' values from the graph. `compare` rejects one that has two values."""
    users = {name: node for node in pattern.node for name in node.output}
    found: dict[str, Any] = {}
    for binding in match.bindings:
        user = users.get(binding.name)
        while user and binding.kind == "constant" and user.op_type in CASTS:
            user = users.get(user.input[0])
        for attribute in references(user) if user else ():
            if binding.kind == "op" and (node := binding.value.producer):
                found.setdefault(attribute.ref_attr_name, node.attrs.get(attribute.name))
            elif binding.kind == "constant" and user and user.op_type == "Constant":
                found.setdefault(attribute.ref_attr_name, binding.value.scalar)
    given = {name: value for name, value in found.items() if value is not None}
    return with_defaults(given, defaults)


def with_defaults(given: Mapping[str, Any], defaults: Parameters) -> dict[str, int | float]:
    """Validates parameters and adds defaults. Only numbers pass, so no text reaches a kernel."""
    parameters = dict(defaults)
    for name, value in given.items():
        if name not in defaults:
            raise Mismatch("operand", f"the kernel has no attribute {name!r}")
        kind = type(defaults[name])
        with np.errstate(over="ignore"):
            is_number = isinstance(value, int | float) and math.isfinite(np.float32(value))
        if not is_number or (kind is int and (value != int(value) or abs(value) >= 2**63)):
            raise Mismatch("operand", f"its {name} is not one finite {kind.__name__}")
        parameters[name] = kind(value)
    return parameters


def compare(body: Graph, match: Match, opset: int) -> None:
    """Raises Mismatch unless the graph, of `opset`, computes what the pattern's `body` does."""
    for binding in reversed(match.bindings):  # operands first, for the cause and not its effects
        ours, theirs = body.values[binding.name], binding.value
        if binding.kind == "constant":
            _compare_constants(ours, theirs)
        elif binding.kind == "op" and ours.producer and (node := theirs.made_by(ours.producer.op)):
            _compare_nodes(ours.producer, node, (body.context.opset, opset))
    for binding in reversed(match.bindings):
        if binding.kind != "constant" and origin(binding.value).constant is None:
            _compare_types(body.values[binding.name], binding.value)


def _compare_types(ours: Value, theirs: Value) -> None:
    """Compares types and shapes. An integer input may be wider, but not integer arithmetic."""
    are_floats = ours.dtype in dtypes.FLOATS and theirs.dtype in dtypes.FLOATS
    is_widened = ours.producer is None and dtypes.holds(theirs.dtype, ours.dtype)
    if not (are_floats or is_widened or theirs.dtype == ours.dtype):
        given, wanted = dtypes.name(theirs.dtype), dtypes.name(ours.dtype)
        raise Mismatch("dtype", f"{theirs.name!r} is {given} where the kernel has {wanted}")
    if dims.conflict(ours.shape, theirs.shape):
        given, wanted = dims.describe(theirs.shape), dims.describe(ours.shape)
        raise Mismatch("shape", f"{theirs.name!r} is {given} where the kernel has {wanted}")


def _compare_constants(ours: Value, theirs: Value) -> None:
    wanted, given = ours.constant, theirs.constant
    assert given is not None
    if wanted is None:
        raise Mismatch("operand", f"{theirs.name!r} is a constant, unlike the kernel's {ours.name}")
    if wanted.size == given.size == 1:
        wanted = wanted.reshape(given.shape)
    if wanted.shape != given.shape or not _are_equal(wanted, given, origin(theirs).dtype):
        reason = f"{theirs.name!r} is {_spell(given)} where the kernel has {_spell(wanted)}"
        raise Mismatch("operand", reason)


def _are_equal(wanted: Any, given: Any, stored_as: int) -> bool:
    """Whether two constants are equal once rounded to `stored_as`, and within 5% before that."""
    if stored_as not in dtypes.FLOATS:
        return bool(wanted.tolist() == given.tolist())
    narrow = stored_as if stored_as in dtypes.PLUGIN_FLOATS else dtypes.FP32
    dtype = onnx.helper.tensor_dtype_to_np_dtype(narrow)
    with np.errstate(all="ignore"):
        wanted, given = wanted.astype(np.float64), given.astype(np.float64)
        is_near = np.allclose(given, wanted, rtol=0.05, atol=0)
        return is_near and bool((wanted.astype(dtype) == given.astype(dtype)).all())


def _compare_nodes(ours: Node, theirs: Node, opsets: tuple[int, int]) -> None:
    if is_redefined(ours.op, opsets):
        raise Mismatch("opset", f"{ours.op} differs between opsets {opsets[0]} and {opsets[1]}")
    if has_axes(ours) and (ours.axes is None or ours.axes != theirs.axes):
        axes = f"{_spell(theirs.axes)} where the kernel has {_spell(ours.axes)}"
        raise Mismatch("axis", f"its {ours.op} has axes {axes}")
    if ours.op in ("Cast", "CastLike"):
        return  # the types tell
    if ours.op == "Split" and len(ours.outputs) != len(theirs.outputs):
        parts = f"{len(theirs.outputs)} parts where the kernel has {len(ours.outputs)}"
        raise Mismatch("operand", f"its Split has {parts}")
    wanted_attrs, given_attrs = _attributes(ours, opsets[0]), _attributes(theirs, opsets[1])
    for name in sorted(wanted_attrs.keys() | given_attrs.keys()):
        wanted, given = wanted_attrs.get(name), given_attrs.get(name)
        is_new_default = None in (wanted, given) and all(
            node.attrs.get(name) == default_attributes(node.op, opset).get(name)
            for node, opset in zip((ours, theirs), opsets, strict=True)
        )
        if wanted != given and not is_new_default:
            reason = (
                f"its {ours.op} has {name} {_spell(given)} where the kernel has {_spell(wanted)}"
            )
            raise Mismatch("axis" if name == "axis" else "operand", reason)


def _attributes(node: Node, opset: int) -> dict[str, Any]:
    """Returns the attributes with their defaults, and with `axis` counted from the front."""
    attrs = {
        name: _tensor(value) if isinstance(value, onnx.TensorProto) else value
        for name, value in node.attrs.items()
        if not (has_axes(node) and name in ("axes", "noop_with_empty_axes"))
    }
    rank = (node.output if node.op == "OneHot" else node.inputs[0]).rank
    if isinstance(axis := attrs.get("axis"), int) and rank:
        attrs["axis"] = axis = axis + rank * (axis < 0)
        if node.op in OLD_SOFTMAXES and opset < 13 and axis < rank - 1:
            attrs["axis"] = list(range(axis, rank))
    return attrs


def _tensor(tensor: onnx.TensorProto) -> object:
    is_inline = tensor.data_location != onnx.TensorProto.EXTERNAL
    return onnx.numpy_helper.to_array(tensor).tolist() if is_inline else "in a file"


def _spell(value: Any) -> str:
    value = value.squeeze().tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spell, value))}]"
    return f"{value:.7g}" if isinstance(value, float) else "unset" if value is None else str(value)
